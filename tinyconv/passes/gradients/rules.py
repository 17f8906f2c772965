"""What a node's cotangent gives to each of its operands."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate

from tinyconv.errors import UnsupportedError
from tinyconv.ir import ops
from tinyconv.ir.graph import Node
from tinyconv.ir.ops.convolution import spans
from tinyconv.ir.ops.elementwise import QUANTIZING
from tinyconv.ir.types import Shape, span
from tinyconv.passes.gradients.recurrent import through_steps
from tinyconv.passes.gradients.sweep import Sweep


def _per_channel_sum(sweep: Sweep, x: Node) -> Node | None:
    shape = x.type.shape
    spread = ops.Expand(shape), [(shape[1], *[1] * (len(shape) - 2))]
    total = sweep.pullback(*spread, 0, x)
    return total and sweep.reshape(total, shape[1:2])


def _like(algorithm: str) -> str:
    """A layer that names its algorithm has Winograd's gradients only if it names Winograd's."""
    return algorithm if algorithm in ("auto", "winograd") else "direct"


def _input_gradient(sweep: Sweep, op: ops.Conv, x: Shape, weight: Node, dy: Node) -> Node:
    kernel = weight.type.shape
    geometry = dy.type.shape[2:], op.stride, spans(kernel[2:], op.dilation), x[2:]
    # Cells that no window reached extend the result.
    crops = tuple(
        (before, (steps - 1) * stride + reach - before - size)
        for steps, stride, reach, size, (before, _) in zip(
            *geometry, op.pads(x, kernel), strict=True
        )
    )
    transposed = ops.ConvTranspose(op.stride, crops, op.dilation, groups=op.groups)
    if op.algorithm != "auto":
        transposed = replace(transposed, algorithm="subpixel", phase_algorithm=_like(op.algorithm))
    return sweep.add(transposed, dy, weight)


def _weight_gradient(sweep: Sweep, op: ops.Conv, x: Node, weight: Node, dy: Node) -> Node:
    kernel, pads = weight.type.shape[2:], op.pads(x.type.shape, weight.type.shape)
    attributes = kernel, op.stride, pads, op.dilation, op.groups, _like(op.algorithm)
    return sweep.add(ops.WeightGradient(*attributes), x, dy)


def _of_convolution(sweep: Sweep, node: Node, number: int, dy: Node) -> Node | None:
    """All three ops are derivatives of one product, of an input, a weight and a result."""
    op, (first, second, *_) = node.op, sweep.operands(node)
    match op, number:
        case ops.Conv(), 0:
            return _input_gradient(sweep, op, first.type.shape, second, dy)
        case ops.Conv(), 1:
            return _weight_gradient(sweep, op, first, second, dy)
        case ops.ConvTranspose(), 0 | 1:
            pads = op.pads(first.type.shape, second.type.shape)
            named = op.phase_algorithm if op.algorithm == "subpixel" else op.algorithm
            conv = ops.Conv(op.stride, pads, op.dilation, op.groups, algorithm=_like(named))
            if number == 0:
                return sweep.add(conv, dy, second)
            return _weight_gradient(sweep, conv, dy, second, first)
        case ops.WeightGradient(), 0:
            return _input_gradient(sweep, op.conv, first.type.shape, dy, second)
        case ops.WeightGradient(), 1:
            return sweep.add(op.conv, first, dy)
    return _per_channel_sum(sweep, dy)


def _of_batch_norm(sweep: Sweep, node: Node, number: int, dy: Node) -> Node | None:
    """All four parameters share two sums."""
    assert isinstance(node.op, ops.BatchNorm)
    x, mean, variance, weight, _ = sweep.operands(node)
    spread = (*mean.type.shape, *[1] * (len(x.type.shape) - 2))
    inverse = sweep.apply("rsqrt", sweep.apply("add", variance, node.op.eps))
    scale = sweep.apply("mul", weight, inverse)
    if number == 0:
        return sweep.apply("mul", dy, sweep.reshape(scale, spread))
    if number in (1, 4):
        total = _per_channel_sum(sweep, dy)
        return total and (
            total if number == 4 else sweep.apply("mul", total, sweep.apply("neg", scale))
        )
    centre = sweep.reshape(mean, spread)
    moment = sweep.pullback(ops.Elementwise("centered"), [x, centre, spread], 2, dy)
    assert moment
    of_weight = sweep.apply("mul", sweep.reshape(moment, mean.type.shape), inverse)
    if number == 3:
        return of_weight
    return sweep.apply(
        "mul", of_weight, sweep.apply("mul", sweep.apply("mul", scale, inverse), -0.5)
    )


def _of_even_maximum(sweep: Sweep, node: Node, op: ops.Reduce, dy: Node) -> Node:
    """Equal maxima share the gradient."""
    (x,) = sweep.operands(node)
    kept = [1 if dim in op.dims else size for dim, size in enumerate(x.type.shape)]
    is_top = sweep.add(ops.Cast(x.type.dtype), sweep.apply("eq", x, sweep.reshape(node, kept)))
    count = sweep.add(ops.Reduce("sum", op.dims, True), is_top)
    return sweep.apply("mul", sweep.apply("div", sweep.reshape(dy, kept), count), is_top)


def _of_extension(sweep: Sweep, op: ops.Pad, x: Node, dy: Node | None) -> Node | None:
    """One axis at a time, or each corner would be a case of its own."""
    for dim, pair in enumerate(op.pads):
        if dy and any(pair):
            pads = tuple(pair if axis == dim else (0, 0) for axis in range(len(op.pads)))
            shape = (*x.type.shape[: dim + 1], *dy.type.shape[dim + 1 :])
            dy = sweep.pullback(replace(op, pads=pads), [shape], 0, dy)
    return dy


def cotangent_of(sweep: Sweep, node: Node, number: int, dy: Node) -> Node | None:
    """None stands for zeros."""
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
        case ops.Recurrence():
            return through_steps(sweep, node, number, dy)
        case ops.Elementwise("relu"):  # its result tells as much, and the next layer keeps that
            operands = [node]
        case ops.Elementwise("power", (exponent,)) if exponent < 0:
            # The chain rule through the reciprocal would overflow early, and give NaN at 0.
            slope = sweep.add(ops.Elementwise("power", (exponent - 1,)), *operands)
            return sweep.apply("mul", dy, sweep.apply("mul", slope, exponent))
        case ops.Cast():
            return sweep.add(ops.Cast(x.dtype, rounds=False), dy)
        case ops.Reshape():
            return sweep.reshape(dy, x.shape)
        case ops.Permute(dims):
            return sweep.add(ops.Permute(tuple(map(dims.index, range(len(dims))))), dy)
        case ops.Flip():
            return sweep.add(op, dy)
        case ops.Concat(dim):
            starts = list(accumulate((part.type.shape[dim] for part in operands), initial=0))
            cells = (span(starts[number] * (a == dim), 1, n) for a, n in enumerate(x.shape))
            return sweep.add(ops.Slice(tuple(cells)), dy)
        case ops.Pad() if op.mode != "constant":
            return _of_extension(sweep, op, operands[0], dy)
        case ops.Reduce(gradient="none"):
            return None
        case ops.Reduce("amax", gradient="even"):
            return _of_even_maximum(sweep, node, op, dy)
        case ops.Reduce(_, dims, _, 2) if number and _is_mean(operands[1], operands[0], dims):
            return None  # deviations from the mean add up to nothing
    if op.formula_for(*(operand.type for operand in operands)).combine == "max":
        first = sweep.add(ops.FirstMaximum(op), node, *operands)
        return sweep.pullback(op, operands, number, dy, first)
    return sweep.pullback(op, operands, number, dy)


def _is_mean(center: Node, x: Node, dims: tuple[int, ...]) -> bool:
    return center.op == ops.Reduce("mean", dims, True) and center.inputs == (x.name,)
