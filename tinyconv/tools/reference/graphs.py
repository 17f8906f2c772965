"""Evaluates a graph as it was built, op by op, with torch.

This is the reference that `tc.compare` holds a compiled program to. It reads only the ops'
attributes, so that a mistake in an op's own shape rule or formula shows as a mismatch. Only an op
that has no case in `_apply` is evaluated through its formula.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from tinyconv.errors import UnsupportedError
from tinyconv.ir import ops
from tinyconv.ir.arrays import to_tensor
from tinyconv.ir.dtypes import FLOATS, DType, promoted
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.interpreter import Interpreter, Watcher
from tinyconv.ir.ops.routine import Routine
from tinyconv.ir.types import TensorType, length
from tinyconv.tools.reference import elementwise, layers, routines, unsigned
from tinyconv.tools.reference.formulas import formula_with_torch
from tinyconv.tools.reference.randomness import random_bits


def with_autograd(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    places: Sequence[int],
    cotangents: Sequence[Tensor],
) -> list[Tensor]:
    """Returns the gradients of `function` for the inputs at `places`, given its cotangents.

    If an argument requires a gradient, autograd can go through the results again.
    """
    is_nested = torch.is_grad_enabled() and any(x.requires_grad for x in (*inputs, *cotangents))
    with torch.inference_mode(False), torch.enable_grad():
        copies = [x.clone() for x in inputs]
        variables = [copies[place].requires_grad_() for place in places]
        pairs = zip(function(*copies), cotangents, strict=True)
        differentiable = [(y, dy.to(y.dtype)) for y, dy in pairs if y.requires_grad]
        if not differentiable:
            return list(map(torch.zeros_like, variables))
        results, seeds = zip(*differentiable, strict=True)
        gradients = torch.autograd.grad(
            results, variables, seeds, create_graph=is_nested, materialize_grads=True
        )
    return [x if is_nested else x.detach() for x in gradients]


def _pullback(op: ops.Pullback, dy: Tensor, others: list[Tensor]) -> Tensor:
    """Differentiates the forward op with autograd. Ones stand in for unneeded operands."""
    takes_first_maximum = len(others) > len(op.needs)
    if takes_first_maximum:
        return _evaluate_with_numpy(op, [dy, *others])
    needed = dict(zip(op.needs, others, strict=True))
    operands = [needed.get(number, dy.new_ones(shape)) for number, shape in enumerate(op.shapes)]
    return with_autograd(lambda *x: [_apply(op.of, list(x))], operands, [op.operand], [dy])[0]


def _weight_gradient(op: ops.WeightGradient, x: Tensor, dy: Tensor) -> Tensor:
    """Differentiates the convolution with autograd. It is linear, so any weight will do."""
    weight = x.new_ones(dy.shape[1], x.shape[1] // op.groups, *op.kernel)
    return with_autograd(lambda *pair: [layers.conv(op.conv, *pair)], [x, weight], [1], [dy])[0]


def _evaluate_with_numpy(op: ops.Op, operands: list[Tensor]) -> Tensor:
    """Runs the op's own evaluator, for a part of a gradient or algorithm that torch lacks."""
    return torch.tensor(op.evaluate(*(x.detach().numpy() for x in operands)))


def _formula_in_torch(op: ops.Op, operands: list[Tensor]) -> Tensor:
    """Evaluates an op that has no case in `_apply`, such as a user's or a new one.

    This checks the compiler, but it takes the op's own formula on trust.
    """
    if not op.has_formula:
        raise UnsupportedError(f"there is no torch reference for {op.label}")
    named = dict(zip(op.operand_names(len(operands)), operands, strict=True))
    if isinstance(op, ops.Compute):
        return formula_with_torch(op.definition, named)
    types = (
        TensorType.plain(tuple(x.shape), cast(DType, str(x.dtype).removeprefix("torch.")))
        for x in operands
    )
    return formula_with_torch(op.formula_for(*types), named)


def apply_with_torch(node: Node, operands: list[Tensor]) -> Tensor:
    """Computes one node from its operands."""
    if unsigned.is_needed(operands):
        return unsigned.apply(node.op, operands, _apply)
    return _apply(node.op, operands)


def _apply(op: ops.Op, operands: list[Tensor]) -> Tensor:
    if not operands:
        return _formula_in_torch(op, operands)
    x, *others = operands
    match op:
        case ops.Conv():
            return layers.conv(op, x, *others)
        case ops.ConvTranspose():
            return layers.conv_transpose(op, x, *others)
        case ops.Linear():
            return functional.linear(x, *others)
        case ops.Elementwise(name, parameters):
            function = elementwise.elementwise_function(name)
            if function is not None:
                return function(*operands, *parameters)
        case ops.Prelu():
            return functional.prelu(x, *others)
        case ops.BatchNorm():
            return layers.batch_norm(op, x, *others)
        case ops.MaxPool():
            return layers.max_pool(op, x if x.is_floating_point() else x.double())
        case ops.AvgPool():
            return layers.avg_pool(op, x)
        case ops.AdaptivePool(kind, size):
            return layers.adaptive_pool(kind, size, x)
        case ops.Reduce():
            return layers.reduce(op, x, *others)
        case ops.Matmul():
            return x @ others[0]
        case ops.Permute(dims):
            return x.permute(dims)
        case ops.Expand(shape):
            return x.expand(shape)
        case ops.Slice(ranges):
            for dim, kept in enumerate(ranges):
                x = x.index_select(dim, kept.start + kept.step * torch.arange(length(kept)))
            return x
        case ops.Take():
            return layers.take(op, x)
        case ops.Resample():
            return layers.resample_last_axis(op, x.movedim(op.dim, -1)).movedim(-1, op.dim)
        case ops.Pad(pads, mode, value):
            return layers.pad(x, pads, mode, value)
        case ops.Flip(dims):
            return x.flip(dims)
        case ops.Concat(dim):
            return torch.cat(operands, dim)
        case ops.Reshape(shape):
            return x.reshape(shape)
        case ops.Gather():
            return layers.gather(op, x, others)
        case ops.RandomBits():
            return random_bits(op, x)
        case ops.MaxPoolIndices():
            return layers.max_pool_indices(op, x.shape[2:], others[0])
        case ops.GatherReduce():
            return layers.gather_reduce(op, x, others)
        case ops.CountTrue():
            return x.sum()
        case Routine() if (result := routines.routine(op, *operands)) is not None:
            return result
        case ops.FirstMaximum() | ops.InsertSlices():
            return _evaluate_with_numpy(op, operands)
        case ops.Cast():
            return elementwise.cast(op, x)
        case ops.Pullback():
            return _pullback(op, x, others)
        case ops.WeightGradient():
            return _weight_gradient(op, x, *others)
    return _formula_in_torch(op, operands)


def values_with_torch(
    network: Network,
    inputs: Sequence[Tensor],
    dtype: DType,
    apply: Callable[[Node, list[Tensor]], Tensor] = apply_with_torch,
    watch: Watcher | None = None,
) -> dict[str, Tensor]:
    """Returns every node's value by name, with floats in `dtype` or their own if that is wider.

    The inputs are in the caller's layouts. `apply` computes each node that has operands. A value
    in a region is that of its last run, if it has any.
    """
    network = network.fitted([tuple(x.shape) for x in inputs])

    def widened(value: Tensor, value_dtype: DType) -> Tensor:
        if value_dtype in FLOATS:
            value_dtype = promoted([dtype, value_dtype])
        return value.to(getattr(torch, value_dtype))

    def compute(node: Node, operands: list[Tensor]) -> Tensor:
        if isinstance(node.op, ops.Constant):
            value = to_tensor(node.op.array.copy())
        elif isinstance(node.op, ops.RandomKey):
            value = to_tensor(node.op.evaluate())
        elif isinstance(node.op, ops.Arange):
            value = node.op.start + node.op.step * torch.arange(node.op.count)
        else:
            value = apply(node, operands)
        return widened(value, node.type.dtype)

    def stack(rows: list[Tensor], empty: TensorType) -> Tensor:
        return torch.stack(rows) if rows else widened(torch.empty(empty.shape), empty.dtype)

    channels_first = {}
    for node, x in zip(network.inputs, inputs, strict=True):
        order = node.type.layout.order
        moved = x.movedim(tuple(range(len(order))), order)
        channels_first[node.name] = widened(moved, node.type.dtype)
    values: dict[str, Tensor] = {}

    def keep(node: Node, value: Tensor) -> None:
        values[node.name] = value
        if watch:
            watch(node, value)

    outermost = Interpreter(compute, stack, keep).values(network, channels_first)
    return values | outermost


def run_with_torch(
    network: Network,
    inputs: Sequence[Tensor],
    dtype: DType,
    apply: Callable[[Node, list[Tensor]], Tensor] = apply_with_torch,
) -> list[Tensor]:
    """Returns the network's outputs, in the caller's layouts."""
    values = values_with_torch(network, inputs, dtype, apply)
    return [values[output.value].permute(output.layout.order) for output in network.outputs]
