"""Says what the cotangent of a node gives to each of its operands.

`cotangent_of` has rules for the ops whose gradient is better written with other ops: that of a
convolution is a transposed one, which has fast algorithms. Every other op gets a `Pullback`.
Throughout, `dy` is the node's cotangent, `number` picks the operand, and None stands for zeros.
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.errors import UnsupportedError
from tinyconv.ir import ops
from tinyconv.ir.dtypes import HALVES, DType
from tinyconv.ir.graph import Node
from tinyconv.ir.ops.convolution import spans
from tinyconv.ir.ops.elementwise import QUANTIZING
from tinyconv.ir.types import Shape, span
from tinyconv.passes.gradients.scattering import of_gather, of_resample, of_scatter, of_take
from tinyconv.passes.gradients.sweep import Sweep


def _per_channel_sum(sweep: Sweep, x: Node) -> Node | None:
    """Sums over all axes but the channels, as the gradient of a broadcast does."""
    shape = x.type.shape
    per_channel = (shape[1], *[1] * (len(shape) - 2))
    total = sweep.pullback(ops.Expand(shape), [per_channel], 0, x)
    return None if total is None else sweep.reshape(total, shape[1:2])


def _gradient_algorithm(algorithm: str) -> str:
    """Returns the algorithm for the gradients of a layer that has `algorithm`.

    A layer that names its algorithm has Winograd's gradients only if it names Winograd's.
    """
    return algorithm if algorithm in ("auto", "winograd") else "direct"


def _input_gradient(sweep: Sweep, op: ops.Conv, x: Shape, weight: Node, dy: Node) -> Node:
    """Adds the transposed convolution that gives the cotangent of an input of shape `x`."""
    reaches = spans(weight.type.shape[2:], op.dilation)
    crops = []
    for dim, (before, _) in enumerate(op.pads(x, weight.type.shape)):
        full = (dy.type.shape[2 + dim] - 1) * op.stride[dim] + reaches[dim]
        # The crop at the end is negative if the input has elements that no window reached.
        crops.append((before, full - before - x[2 + dim]))
    transposed = ops.ConvTranspose(op.stride, tuple(crops), op.dilation, groups=op.groups)
    if op.algorithm != "auto":
        of_phases = _gradient_algorithm(op.algorithm)
        transposed = replace(transposed, algorithm="subpixel", phase_algorithm=of_phases)
    return sweep.add(transposed, dy, weight)


def _weight_gradient(sweep: Sweep, op: ops.Conv, x: Node, weight: Node, dy: Node) -> Node:
    kernel = weight.type.shape[2:]
    pads = op.pads(x.type.shape, weight.type.shape)
    algorithm = _gradient_algorithm(op.algorithm)
    gradient = ops.WeightGradient(kernel, op.stride, pads, op.dilation, op.groups, algorithm)
    return sweep.add(gradient, x, dy)


def _of_convolution(sweep: Sweep, node: Node, number: int, dy: Node) -> Node | None:
    """Differentiates a convolution, a transposed one or a weight gradient.

    All three are derivatives of one product of an input, a weight and a result. So the gradients of
    each are the other two.
    """
    op = node.op
    first, second, *_ = sweep.operands(node)
    match op, number:
        case ops.Conv(), 0:
            return _input_gradient(sweep, op, first.type.shape, second, dy)
        case ops.Conv(), 1:
            return _weight_gradient(sweep, op, first, second, dy)
        case ops.ConvTranspose(), 0 | 1:
            pads = op.pads(first.type.shape, second.type.shape)
            named = op.phase_algorithm if op.algorithm == "subpixel" else op.algorithm
            conv = ops.Conv(
                op.stride, pads, op.dilation, op.groups, algorithm=_gradient_algorithm(named)
            )
            if number == 0:
                return sweep.add(conv, dy, second)
            return _weight_gradient(sweep, conv, dy, second, first)
        case ops.WeightGradient(), 0:
            return _input_gradient(sweep, op.conv, first.type.shape, dy, second)
        case ops.WeightGradient(), 1:
            return sweep.add(op.conv, first, dy)
    return _per_channel_sum(sweep, dy)  # The operand is the bias.


def _of_batch_norm(sweep: Sweep, node: Node, number: int, dy: Node) -> Node | None:
    """Differentiates a batch norm, so that its four parameters share two sums over the batch."""
    assert isinstance(node.op, ops.BatchNorm)
    role = node.op.roles[number]
    x, mean, variance, weight, _ = sweep.operands(node)
    spread = (*mean.type.shape, *[1] * (len(x.type.shape) - 2))  # It broadcasts against x.
    inverse = sweep.apply("rsqrt", sweep.apply("add", variance, node.op.eps))
    scale = sweep.apply("mul", weight, inverse)
    if role == "x":
        return sweep.apply("mul", dy, sweep.reshape(scale, spread))
    if role in ("running_mean", "bias"):
        total = _per_channel_sum(sweep, dy)
        if total is None or role == "bias":
            return total
        return sweep.apply("mul", total, sweep.apply("neg", scale))

    # This is the sum of dy * (x - mean) for each channel.
    center = sweep.reshape(mean, spread)
    moment = sweep.pullback(ops.Elementwise("centered"), [x, center, spread], 2, dy)
    assert moment
    of_weight = sweep.apply("mul", sweep.reshape(moment, mean.type.shape), inverse)
    if role == "weight":
        return of_weight
    by_variance = sweep.apply("mul", sweep.apply("mul", scale, inverse), -0.5)
    return sweep.apply("mul", of_weight, by_variance)


def _of_even_maximum(sweep: Sweep, node: Node, op: ops.Reduce, dy: Node) -> Node:
    """Differentiates a maximum so that equal maxima share the gradient."""
    (x,) = sweep.operands(node)
    kept = [1 if dim in op.dims else size for dim, size in enumerate(x.type.shape)]
    is_top = sweep.add(ops.Cast(x.type.dtype), sweep.apply("eq", x, sweep.reshape(node, kept)))
    count = sweep.add(ops.Reduce("sum", op.dims, keepdim=True), is_top)
    return sweep.apply("mul", sweep.apply("div", sweep.reshape(dy, kept), count), is_top)


def _of_product(sweep: Sweep, x: Node, op: ops.Reduce, dy: Node) -> Node:
    """Differentiates a product: each factor gets the product of the others, with no division by 0.

    A lone zero among the others stays a factor of that, so that second gradients are right too.
    """
    kept = [1 if dim in op.dims else size for dim, size in enumerate(x.type.shape)]
    is_zero = sweep.apply("eq", x, 0)

    def sum_of_others(terms: Node) -> Node:
        return sweep.apply("sub", sweep.add(ops.Reduce("sum", op.dims, True), terms), terms)

    nonzero = sweep.apply("where", is_zero, 1, x)
    others = sweep.apply("div", sweep.add(replace(op, keepdim=True), nonzero), nonzero)
    zero_count = sum_of_others(sweep.add(ops.Cast(x.type.dtype), is_zero))
    lone_zero = sum_of_others(sweep.apply("where", is_zero, x, 0))
    zeros = sweep.apply("where", sweep.apply("eq", zero_count, 1), lone_zero, 0)
    zeros = sweep.apply("where", sweep.apply("eq", zero_count, 0), 1, zeros)
    return sweep.apply("mul", sweep.reshape(dy, kept), sweep.apply("mul", others, zeros))


def _of_stretch(sweep: Sweep, op: ops.Expand, x: Shape, dy: Node) -> Node | None:
    """Differentiates an `Expand`, which sums over a stretched axis in the calls where it is 1."""
    for axis, size in op.stretched_sizes(x).items():
        total = sweep.add(ops.Reduce("sum", (axis,), keepdim=True), dy)
        pads = tuple((0, size - n if dim == axis else 0) for dim, n in enumerate(op.to))
        is_repeated = sweep.apply("eq", sweep.add(ops.Arange(size, 0, 1, "int64")), 1)
        dy = sweep.apply("where", is_repeated, total, sweep.add(ops.Pad(pads), dy))
    return sweep.pullback(ops.Expand(dy.type.shape), [x], 0, dy)


def _of_extension(sweep: Sweep, op: ops.Pad, x: Node, dy: Node | None) -> Node | None:
    """Differentiates a pad that reflects, replicates or wraps.

    It takes one axis at a time, or each corner would be a case of its own.
    """
    for dim, pair in enumerate(op.pads):
        if dy and any(pair):
            pads = tuple(pair if axis == dim else (0, 0) for axis in range(len(op.pads)))
            shape = (*x.type.shape[: dim + 1], *dy.type.shape[dim + 1 :])
            dy = sweep.pullback(replace(op, pads=pads), [shape], 0, dy)
    return dy


def _of_gathered_source(sweep: Sweep, node: Node, op: ops.GatherReduce, dy: Node) -> Node | None:
    """Differentiates a `GatherReduce` in two steps: back to its terms, and through their gather."""
    operands = sweep.operands(node)
    first = [sweep.add(ops.FirstMaximum(op), node, *operands)] if op.combine == "max" else []
    of_terms = replace(op, follows=tuple(range(len(op.to))))
    terms = sweep.pullback(of_terms, [op.to, *operands[op.first_factor :]], 0, dy, *first)
    gather = sweep.add(op.gather, *operands[: op.first_factor])
    return terms and cotangent_of(sweep, gather, 0, terms)


def _soft_cast(sweep: Sweep, dy: Node, dtype: DType) -> Node:
    """Casts a cotangent with no promise to round. So a way to a half and back comes to nothing."""
    if dy.type.dtype in HALVES and dy.op == ops.Cast(dy.type.dtype, rounds=False):
        (wide,) = sweep.operands(dy)
        if wide.type.dtype == dtype:
            return wide
    return sweep.add(ops.Cast(dtype, rounds=False), dy)


def cotangent_of(sweep: Sweep, node: Node, number: int, dy: Node) -> Node | None:
    """Returns what a node's cotangent `dy` adds to that of its operand `number`."""
    operands = sweep.operands(node)
    x = operands[number].type
    match op := node.op:
        case ops.InsertSlices():
            raise UnsupportedError("it is part of an algorithm; differentiate the graph as built")
        case ops.Elementwise(function) if function in QUANTIZING:
            raise UnsupportedError("it is quantised; differentiate the float graph")
        case ops.Conv() | ops.ConvTranspose() | ops.WeightGradient():
            return _of_convolution(sweep, node, number, dy)
        case ops.BatchNorm():
            return _of_batch_norm(sweep, node, number, dy)
        case ops.GatherReduce() if number == 0:
            return _of_gathered_source(sweep, node, op, dy)
        case ops.Gather():
            return of_gather(sweep, node, op, dy)
        case ops.Take():
            return of_take(sweep, node, op, dy)
        case ops.Resample():
            return of_resample(sweep, node, op, dy)
        case ops.Scatter():
            return of_scatter(sweep, node, op, number, dy)
        case ops.Cumsum():
            return sweep.add(replace(op, reverse=not op.reverse), dy)
        case ops.Elementwise("relu"):
            # Its result is positive where its operand is, and the next layer saves that anyway.
            operands = [node]
        case ops.Elementwise("power", (exponent,)) if exponent < 0:
            # The chain rule through the reciprocal would overflow early, and give NaN at 0.
            slope = sweep.add(ops.Elementwise("power", (exponent - 1,)), *operands)
            return sweep.apply("mul", dy, sweep.apply("mul", slope, exponent))
        case ops.Cast():
            return _soft_cast(sweep, dy, x.dtype)
        case ops.Reshape():
            return sweep.reshape(dy, x.shape)
        case ops.Permute(dims):
            return sweep.add(ops.Permute(tuple(map(dims.index, range(len(dims))))), dy)
        case ops.Expand() if op.stretched:
            return _of_stretch(sweep, op, x.shape, dy)
        case ops.Flip():
            return sweep.add(op, dy)
        case ops.Concat(dim):
            start = sum(part.type.shape[dim] for part in operands[:number])
            kept = (span(start if axis == dim else 0, 1, n) for axis, n in enumerate(x.shape))
            return sweep.add(ops.Slice(tuple(kept)), dy)
        case ops.Pad() if op.mode != "constant":
            return _of_extension(sweep, op, operands[0], dy)
        case ops.Reduce(gradient="none"):
            return None
        case ops.Reduce("prod"):
            return _of_product(sweep, operands[0], op, dy)
        case ops.Reduce("amax", gradient="even"):
            return _of_even_maximum(sweep, node, op, dy)
        case ops.Reduce(dims=dims, power=2) if number and _is_mean(operands[1], operands[0], dims):
            return None  # Deviations from the mean add up to nothing.
    if op.formula_for(*(operand.type for operand in operands)).combine == "max":
        first = sweep.add(ops.FirstMaximum(op), node, *operands)
        return sweep.pullback(op, operands, number, dy, first)
    return sweep.pullback(op, operands, number, dy)


def _is_mean(center: Node, x: Node, dims: tuple[int, ...]) -> bool:
    """Tells whether `center` is the mean of `x` over the axes `dims`."""
    return center.op == ops.Reduce("mean", dims, keepdim=True) and center.inputs == (x.name,)
