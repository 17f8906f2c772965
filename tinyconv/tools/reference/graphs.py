"""Evaluates a graph as it was built, with `torch.nn.functional`.

It reads only the ops' attributes. Padding rules are worked out afresh here, so that a mistake in
an op's own shape rule or formula shows as a mismatch. Only an op that has no case here is
evaluated through its formula.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from tinyconv.errors import UnsupportedError
from tinyconv.ir import ops
from tinyconv.ir.arrays import to_tensor
from tinyconv.ir.dtypes import FLOATS, HALVES, DType, promoted
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.tables import Ratio
from tinyconv.ir.types import TensorType, length
from tinyconv.tools.reference.formulas import formula_with_torch

# Every other elementwise op has the name of a function of torch's.
ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "copy": torch.clone,
    "hardsigmoid": lambda x: functional.relu6(x + 3) / 6,  # torch's own has no second gradient
    "detach": torch.detach,
    "centered": lambda x, center, scale: (x - center) * scale,
    "root": lambda x, order: x.where(x != 0, 1).pow(1 / order).where(x != 0, 0),
    "power": torch.pow,
    "where": lambda condition, x, other: torch.where(condition > 0, x, other),
    "trunc_divide": lambda x, y: _dividing(partial(torch.div, rounding_mode="trunc"), x, y),
    "floor_divide": lambda x, y: _dividing(torch.floor_divide, x, y),
    "remainder": lambda x, y: _dividing(torch.remainder, x, y),
    "fmod": lambda x, y: _dividing(torch.fmod, x, y),
    "quantize_linear": lambda x, scale, zero: _quantize(x, scale, zero),
    "dequantize_linear": lambda x, scale, zero: (x.long() - zero) * scale,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


def _elementwise(name: str) -> Callable[..., Tensor] | None:
    """Finds the counterpart in torch of an elementwise op, if there is one."""
    return ELEMENTWISE.get(name) or getattr(torch, name, None) or getattr(functional, name, None)


def _dividing(function: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    """torch refuses an integer divisor of 0."""
    return function(x, y) if x.is_floating_point() else function(x, y + (y == 0)) * (y != 0)


def _quantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    ends = torch.iinfo(zero.dtype)
    return ((x / scale).round() + zero).nan_to_num(ends.min).clamp(ends.min, ends.max)


def _cast(op: ops.Cast, x: Tensor) -> Tensor:
    if op.dtype in FLOATS:
        return x.to(getattr(torch, op.dtype)) if op.dtype in HALVES and op.rounds else x
    if x.is_floating_point() and op.dtype != "bool":  # torch leaves these undefined
        fits_int32 = torch.iinfo(getattr(torch, op.dtype)).max < 2**31
        wide = torch.iinfo(torch.int32 if fits_int32 else torch.int64)
        fits = (x := x.double().nan_to_num()) < wide.max + 1.0
        x = x.clamp(float(wide.min)).where(fits, 0).long().where(fits, wide.max)
    return x.to(getattr(torch, op.dtype))


def _of_rank(name: str, rank: int) -> Callable[..., Tensor]:
    return getattr(functional, f"{name}{rank}d")  # type: ignore[no-any-return]


def _last_axis_first(pairs: Sequence[tuple[int, int]]) -> list[int]:
    return [amount for pair in reversed(pairs) for amount in pair]


def _pair(padding: Any, axis: int, same: int, full: int) -> tuple[int, int]:
    """One axis's padding, given the totals that "same" and "full" ask for."""
    if not isinstance(padding, str):
        return padding[axis] if isinstance(padding[axis], tuple) else (padding[axis],) * 2
    total = {"valid": 0, "full": full}.get(padding, same)
    before = max(0, math.ceil(total / 2) if padding == "same_lower" else total // 2)
    return before, total - before


def _conv(op: ops.Conv, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    pairs = []
    for axis, (size, taps) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        reach, stride = op.dilation[axis] * (taps - 1), op.stride[axis]
        same = max(0, reach - (size - 1) % stride)
        pairs.append(_pair(op.padding, axis, same, 2 * reach))
    x = _pad(x, [(0, 0), (0, 0), *pairs], op.padding_mode, 0.0)
    return _of_rank("conv", len(pairs))(x, weight, bias, op.stride, 0, op.dilation, op.groups)


def _conv_transpose(
    op: ops.ConvTranspose, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    rank = len(op.stride)
    y = _of_rank("conv_transpose", rank)(x, weight, None, op.stride, 0, 0, op.groups, op.dilation)
    for axis in range(rank):
        full, extra = y.shape[2 + axis], op.output_padding[axis] if op.output_padding else 0
        before, after = _pair(
            op.padding, axis, full + extra - x.shape[2 + axis] * op.stride[axis], 0
        )
        size = op.output_size[axis] if op.output_size else full + extra - before - after
        extension = [0, 0] * (rank - 1 - axis) + [0, max(0, before + size - full)]
        y = functional.pad(y, extension).narrow(2 + axis, before, size)
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


def _pad(x: Tensor, pads: Sequence[tuple[int, int]], mode: str, value: float) -> Tensor:
    if mode == "constant":
        return torch.constant_pad_nd(x, _last_axis_first(pads), value)
    if 0 in (shape := [size + sum(pair) for size, pair in zip(x.shape, pads, strict=True)]):
        return x.new_empty(shape)  # torch refuses an empty result in these modes
    for axis, pair in enumerate(pads):
        if any(pair):  # one axis at a time, since torch takes only some ranks in these modes
            rows = x.movedim(axis, -1)
            padded = functional.pad(rows.reshape(-1, 1, rows.shape[-1]), pair, mode)
            x = padded.reshape(*rows.shape[:-1], padded.shape[-1]).movedim(-1, axis)
    return x


def _max_pool(op: ops.MaxPool, x: Tensor) -> Tensor:
    kernel, stride, padding, dilation, ceil_mode = astuple(op)
    pool = _of_rank("max_pool", len(kernel))
    y: Tensor = pool(x, kernel, stride, padding, dilation, ceil_mode)
    if not (x.requires_grad and max(dilation) > 1):
        return y
    # For a window that lies wholly in the padding, torch's backward writes outside its array.
    pads = [(pad, pad + step) for pad, step in zip(padding, stride, strict=True)]
    whole: Tensor = pool(_pad(x, pads, "constant", -math.inf), kernel, stride, 0, dilation)
    return whole[tuple(map(slice, y.shape))]


def _avg_pool(op: ops.AvgPool, x: Tensor) -> Tensor:
    options = op.ceil_mode, op.count_include_pad, op.divisor_override
    if len(op.kernel_size) == 3 and any(map(int.__lt__, x.shape[2:], op.kernel_size)):
        # In 3-D alone, torch refuses an input that fills a window only with its padding.
        sizes = op.kernel_size, op.stride, op.padding
        pool = _of_rank("avg_pool", 2)
        planes = pool(x.flatten(1, 2), *(part[1:] for part in sizes), *options)
        columns = torch.unflatten(planes.flatten(2), 1, x.shape[1:3])
        down = ((part[0], rest) for part, rest in zip(sizes, (1, 1, 0), strict=True))
        y = pool(columns, *down, *options[:2], op.divisor_override and 1)
        return torch.unflatten(y, 3, planes.shape[2:])
    if len(op.kernel_size) > 1:
        pool = _of_rank("avg_pool", len(op.kernel_size))
        return pool(x, op.kernel_size, op.stride, op.padding, *options)
    # As 2-D, since the 1-D form has no divisor_override.
    window = (1, *op.kernel_size), (1, *op.stride), (0, *op.padding)
    return functional.avg_pool2d(x.unsqueeze(2), *window, *options).squeeze(2)


def _positions(index: Any, shape: Sequence[int]) -> Tensor:
    if not isinstance(index, tuple):
        return torch.tensor(index)
    sizes = [size if step else 1 for size, step in zip(shape, index, strict=True)]
    return torch.arange(sum(map(operator.mul, sizes, index)) + 1).as_strided(sizes, index)


def _resample(op: ops.Resample, x: Tensor) -> Tensor:
    """Along the last axis."""
    places, last = torch.arange(op.size, dtype=torch.float64), x.shape[-1] - 1
    for factor, addend, dtype in op.steps:
        assert not isinstance(factor, Ratio) and not isinstance(addend, Ratio)
        places = (places * factor + addend).to(getattr(torch, dtype)).double()
    if op.kind in ("floor", "ceil"):
        return x[..., getattr(places, op.kind)().long().clamp(0, last)]
    cells = places.floor().long() + torch.arange(-1, 3)[:, None]
    d, a = (cells - places).abs(), op.cubic_a
    if op.kind == "linear":
        cells, weights = cells[1:3], 1 - d[1:3]
    else:
        near, far = (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4)
        weights = torch.where(d <= 1, near, far)
    if op.exclude_outside:
        weights = weights * (cells == cells.clamp(0, last))
        weights = weights / weights.sum(0)
    return (x[..., cells.clamp(0, last)] * weights.to(x.dtype)).sum(-2)


def _gather(op: ops.Gather, x: Tensor, positions: list[Tensor]) -> Tensor:
    key = []
    for size, dim in zip(x.shape, op.follows, strict=True):
        if dim is None:
            at = positions.pop(0)
            at = at + size * (at < 0) * op.wraps
            key.append(at.where((at >= 0) & (at < size), 0))
        else:
            key.append(torch.arange(op.to[dim]).reshape(-1, *[1] * (len(op.to) - 1 - dim)))
    return x[tuple(key)].expand(op.to)


def _recurrence(op: ops.Recurrence, x: Tensor, start: Tensor, *weights: Tensor) -> Tensor:
    if op.cell == "sum":
        return (start[0, :, None] + x.cumsum(1))[None]
    weight, bias = weights
    states, found = list(start), []
    for given in x.unbind(1):
        own = states[0] @ weight + bias
        if op.cell == "lstm":
            i, f, g, o = (given + own).chunk(4, 1)
            memory = f.sigmoid() * states[1] + i.sigmoid() * g.tanh()
            states = [o.sigmoid() * memory.tanh(), memory]
        elif op.cell in ("tanh", "relu"):
            states = [getattr(given + own, op.cell)()]
        else:
            r, z, _ = (given + own).sigmoid().chunk(3, 1)
            kept = (r * states[0]) @ weight + bias if op.cell != "gru" else r.tile(3) * own
            states = [(1 - z) * (given + kept).chunk(3, 1)[2].tanh() + z * states[0]]
        found.append(torch.stack(states))
    return torch.stack(found, 2)


def with_autograd(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    places: Sequence[int],
    cotangents: Sequence[Tensor],
) -> list[Tensor]:
    """The gradients of the inputs at some places. Autograd can go through them again."""
    is_nested = torch.is_grad_enabled() and any(x.requires_grad for x in (*inputs, *cotangents))
    with torch.inference_mode(False), torch.enable_grad():
        own = [x.clone() for x in inputs]
        wanted = [own[place].requires_grad_() for place in places]
        pairs = zip(function(*own), cotangents, strict=True)
        seeds = [(y, dy.to(y.dtype)) for y, dy in pairs if y.requires_grad]
        if not seeds:
            return list(map(torch.zeros_like, wanted))
        results, given = zip(*seeds, strict=True)
        found = torch.autograd.grad(results, wanted, given, None, is_nested, materialize_grads=True)
    return [x if is_nested else x.detach() for x in found]


def _pullback(op: ops.Pullback, dy: Tensor, others: list[Tensor]) -> Tensor:
    needed = dict(zip(op.needs, others[len(others) - len(op.needs) :], strict=True))
    operands = [needed.get(n, dy.new_ones(shape)) for n, shape in enumerate(op.shapes)]
    if len(others) > len(op.needs) or isinstance(op.of, ops.RecurrentStep):
        return _by_formula(op, [dy, *others])
    return with_autograd(lambda *x: [_apply(op.of, list(x))], operands, [op.operand], [dy])[0]


def _by_formula(op: ops.Op, operands: list[Tensor]) -> Tensor:
    """For the parts of a gradient or of an algorithm that torch has no counterpart of."""
    return torch.tensor(op.evaluate(*(x.detach().numpy() for x in operands)))


def _weight_gradient(op: ops.WeightGradient, x: Tensor, dy: Tensor) -> Tensor:
    weight = x.new_ones(dy.shape[1], x.shape[1] // op.groups, *op.kernel)
    return with_autograd(lambda *own: [_conv(op.conv, *own)], [x, weight], [1], [dy])[0]


def _reduce(op: ops.Reduce, x: Tensor, center: Tensor | None = None) -> Tensor:
    terms = x if center is None else x - center
    terms = terms * terms if op.power == 2 else terms
    if op.gradient != "first":
        return getattr(terms, op.kind)(op.dims, op.keepdim) if op.dims else terms
    for dim in sorted(op.dims, reverse=True):
        terms = terms.max(dim, op.keepdim).values
    return terms


def _batch_norm(op: ops.BatchNorm, x: Tensor, *parameters: Tensor) -> Tensor:
    mean, variance, weight, bias = parameters
    if not (mean.requires_grad or variance.requires_grad):
        return torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, op.eps, False)
    return ((x.movedim(1, -1) - mean) * (variance + op.eps).rsqrt() * weight + bias).movedim(-1, 1)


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
    return _apply(node.op, operands)


def _apply(op: ops.Op, operands: list[Tensor]) -> Tensor:
    x, *others = operands
    match op:
        case ops.Conv():
            return _conv(op, x, *others)
        case ops.ConvTranspose():
            return _conv_transpose(op, x, *others)
        case ops.Linear():
            return functional.linear(x, *others)
        case ops.Elementwise(name, parameters) if function := _elementwise(name):
            return function(*operands, *parameters)
        case ops.Prelu():
            return functional.prelu(x, *others)
        case ops.BatchNorm():
            return _batch_norm(op, x, *others)
        case ops.MaxPool():
            return _max_pool(op, x if x.is_floating_point() else x.double())
        case ops.AvgPool():
            return _avg_pool(op, x)
        case ops.AdaptivePool(kind, size):
            return _of_rank(f"adaptive_{kind}_pool", len(size))(x, size)
        case ops.Reduce():
            return _reduce(op, x, *others)
        case ops.Matmul():
            return x @ others[0]
        case ops.Permute(dims):
            return x.permute(dims)
        case ops.Expand(shape):
            return x.expand(shape)
        case ops.Slice(cells):
            for dim, kept in enumerate(cells):
                x = x.index_select(dim, kept.start + kept.step * torch.arange(length(kept)))
            return x
        case ops.Take(shape, indices):
            return x[tuple(_positions(index, shape) for index in indices)].expand(shape)
        case ops.Resample():
            return _resample(op, x.movedim(op.dim, -1)).movedim(-1, op.dim)
        case ops.Pad(pads, mode, value):
            return _pad(x, pads, mode, value)
        case ops.Flip(dims):
            return x.flip(dims)
        case ops.Concat(dim):
            return torch.cat(operands, dim)
        case ops.Reshape(shape):
            return x.reshape(shape)
        case ops.Gather():
            return _gather(op, x, others)
        case ops.Rank(descending):
            return x.argsort(dim=-1, descending=descending, stable=True).argsort(-1)
        case ops.Unrank(count):
            return x.argsort(-1)[..., :count]
        case ops.FirstMaximum() | ops.Recurrence("adjoint") | ops.InsertSlices():
            return _by_formula(op, operands)
        case ops.Recurrence():
            return _recurrence(op, x, *others)
        case ops.Cast():
            return _cast(op, x)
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
) -> dict[str, Tensor]:
    """Every value by name, in `dtype` or a wider one. Inputs are in the caller's layouts."""
    network = network.fitted([tuple(x.shape) for x in inputs])
    given = dict(zip((node.name for node in network.inputs), inputs, strict=True))
    values: dict[str, Tensor] = {}
    for node in network.nodes:
        if isinstance(node.op, ops.Input):
            order = node.type.layout.order
            value = given[node.name].movedim(tuple(range(len(order))), order)
        elif isinstance(node.op, ops.Constant):
            value = to_tensor(node.op.array.copy())
        elif isinstance(op := node.op, ops.Arange):
            value = op.start + op.step * torch.arange(op.count)
        else:
            value = apply(node, [values[name] for name in node.inputs])
        own = node.type.dtype
        values[node.name] = value.to(
            getattr(torch, promoted([dtype, own]) if own in FLOATS else own)
        )
    return values


def run_with_torch(network: Network, inputs: Sequence[Tensor], dtype: DType) -> list[Tensor]:
    """The results, in the caller's layouts."""
    values = values_with_torch(network, inputs, dtype)
    return [values[output.value].permute(output.layout.order) for output in network.outputs]
