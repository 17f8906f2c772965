"""Gives the reference's version of convolutions, pools, padding and other layers, in torch.

Each function takes an op and its operands, and reads only the op's attributes. Padding rules are
worked out afresh here, so that a mistake in an op's own shape rule shows as a mismatch.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tinyconv.ir import ops
from tinyconv.ir.tables import Ratio


def _functional(name: str, rank: int) -> Callable[..., Tensor]:
    """Returns the function of `torch.nn.functional` for a rank, such as `conv2d`."""
    return getattr(functional, f"{name}{rank}d")  # type: ignore[no-any-return]


def _last_axis_first(pairs: Sequence[tuple[int, int]]) -> list[int]:
    return [amount for pair in reversed(pairs) for amount in pair]


def _axis_padding(padding: Any, axis: int, same: int, full: int) -> tuple[int, int]:
    """Returns the padding before and after one axis, given the totals for "same" and "full"."""
    if not isinstance(padding, str):
        amount = padding[axis]
        return amount if isinstance(amount, tuple) else (amount, amount)
    total = {"valid": 0, "full": full}.get(padding, same)
    before = max(0, math.ceil(total / 2) if padding == "same_lower" else total // 2)
    return before, total - before


def conv(op: ops.Conv, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    pairs = []
    for axis, (size, taps) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        reach = op.dilation[axis] * (taps - 1)  # from the first tap to the last
        same = max(0, reach - (size - 1) % op.stride[axis])
        pairs.append(_axis_padding(op.padding, axis, same, 2 * reach))
    x = pad(x, [(0, 0), (0, 0), *pairs], op.padding_mode, 0.0)
    return _functional("conv", len(pairs))(x, weight, bias, op.stride, 0, op.dilation, op.groups)


def conv_transpose(
    op: ops.ConvTranspose, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Computes the uncropped result, and then crops or extends each axis to its size."""
    rank = len(op.stride)
    y = _functional("conv_transpose", rank)(
        x, weight, None, op.stride, 0, 0, op.groups, op.dilation
    )
    for axis in range(rank):
        full = y.shape[2 + axis]
        extra = op.output_padding[axis] if op.output_padding else 0
        same = full + extra - x.shape[2 + axis] * op.stride[axis]
        before, after = _axis_padding(op.padding, axis, same, full=0)
        size = op.output_size[axis] if op.output_size else full + extra - before - after
        extension = [0, 0] * (rank - 1 - axis) + [0, max(0, before + size - full)]
        y = functional.pad(y, extension).narrow(2 + axis, before, size)
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


def pad(x: Tensor, pads: Sequence[tuple[int, int]], mode: str, value: float) -> Tensor:
    if mode == "constant":
        return torch.constant_pad_nd(x, _last_axis_first(pads), value)
    shape = [size + sum(pair) for size, pair in zip(x.shape, pads, strict=True)]
    if 0 in shape:
        return x.new_empty(shape)  # torch refuses an empty result in these modes.
    for axis, pair in enumerate(pads):
        if any(pair):  # It pads one axis at a time, since these modes take only some ranks.
            rows = x.movedim(axis, -1)
            padded = functional.pad(rows.reshape(-1, 1, rows.shape[-1]), pair, mode)
            x = padded.reshape(*rows.shape[:-1], padded.shape[-1]).movedim(-1, axis)
    return x


def max_pool(op: ops.MaxPool, x: Tensor) -> Tensor:
    kernel, stride, padding, dilation, ceil_mode = astuple(op)
    pool = _functional("max_pool", len(kernel))
    y: Tensor = pool(x, kernel, stride, padding, dilation, ceil_mode)
    if not (x.requires_grad and max(dilation) > 1):
        return y
    # For a window that lies wholly in the padding, torch's backward writes outside its array.
    # So this pads explicitly, with a stride to spare for `ceil_mode`, and crops the result.
    pads = [(amount, amount + step) for amount, step in zip(padding, stride, strict=True)]
    whole: Tensor = pool(pad(x, pads, "constant", -math.inf), kernel, stride, 0, dilation)
    return whole[tuple(map(slice, y.shape))]


def max_pool_indices(op: ops.MaxPoolIndices, size: Sequence[int], x: Tensor) -> Tensor:
    """Returns torch's indices of the maxima, for a result of `size`."""
    rank = len(size)
    x = x if x.is_floating_point() else x.double()
    if isinstance(op.of, ops.AdaptivePool):
        return _functional("adaptive_max_pool", rank)(x, size, return_indices=True)[1]
    # torch limits a pool's padding, so this pads x itself. To keep the padding from winning a tie
    # with -inf, it pools the elements' ranks, which are positive.
    kernel, stride, before, dilation, _ = astuple(op.of)
    ranks = torch.unique(x.detach().nan_to_num(0, math.inf, -math.inf), return_inverse=True)[1] + 1
    geometry = zip(before, size, stride, kernel, dilation, strict=True)
    pads = [(amount, n * s + k * d) for amount, n, s, k, d in geometry]
    padded = pad(ranks.double().where(~x.isnan(), math.nan), pads, "constant", 0)
    found = _functional("max_pool", rank)(padded, kernel, stride, 0, dilation, return_indices=True)
    places = torch.arange(math.prod(x.shape[2:])).reshape(x.shape[2:])
    kept = tuple(map(slice, (*x.shape[:2], *size)))
    return pad(places, pads, "constant", 0).flatten()[found[1][kept]]


def avg_pool(op: ops.AvgPool, x: Tensor) -> Tensor:
    rank = len(op.kernel_size)
    options = op.ceil_mode, op.count_include_pad, op.divisor_override
    if rank == 1:  # It runs as 2-D, since torch's 1-D form has no divisor_override.
        window = (1, *op.kernel_size), (1, *op.stride), (0, *op.padding)
        return functional.avg_pool2d(x.unsqueeze(2), *window, *options).squeeze(2)
    if rank == 3 and any(map(operator.lt, x.shape[2:], op.kernel_size)):
        return _avg_pool3d_in_two_steps(op, x)
    return _functional("avg_pool", rank)(x, op.kernel_size, op.stride, op.padding, *options)


def _avg_pool3d_in_two_steps(op: ops.AvgPool, x: Tensor) -> Tensor:
    """Pools each plane, and then along the depth.

    In 3-D alone, torch refuses an input that fills a window only with its padding.
    """
    pool = _functional("avg_pool", 2)
    options = op.ceil_mode, op.count_include_pad
    plane_window = op.kernel_size[1:], op.stride[1:], op.padding[1:]
    planes = pool(x.flatten(1, 2), *plane_window, *options, op.divisor_override)

    columns = torch.unflatten(planes.flatten(2), 1, x.shape[1:3])  # (batch, channel, depth, area)
    depth_window = (op.kernel_size[0], 1), (op.stride[0], 1), (op.padding[0], 0)
    divisor = 1 if op.divisor_override else None  # The first step has applied an override.
    y = pool(columns, *depth_window, *options, divisor)
    return torch.unflatten(y, 3, planes.shape[2:])


def adaptive_pool(kind: str, size: Sequence[int], x: Tensor) -> Tensor:
    return _functional(f"adaptive_{kind}_pool", len(size))(x, size)


def batch_norm(op: ops.BatchNorm, x: Tensor, *parameters: Tensor) -> Tensor:
    mean, variance, weight, bias = parameters
    if not (mean.requires_grad or variance.requires_grad):
        return torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, op.eps, False)
    # torch's own has no gradient for the statistics.
    return ((x.movedim(1, -1) - mean) * (variance + op.eps).rsqrt() * weight + bias).movedim(-1, 1)


def product(x: Tensor, dims: Sequence[int], keepdim: bool) -> Tensor:
    """Multiplies over several axes, where torch's `prod` takes only one."""
    for dim in sorted(dims, reverse=True):
        x = x.prod(dim, keepdim)
    return x


def reduce(op: ops.Reduce, x: Tensor, center: Tensor | None = None) -> Tensor:
    terms = x if center is None else x - center
    if op.power == 2:
        terms = terms * terms
    if op.kind == "prod":
        return product(terms, op.dims, op.keepdim)
    if op.kind == "amax" and 0 in (x.shape[dim] for dim in op.dims):  # torch refuses this.
        is_float, is_bool = x.is_floating_point(), x.dtype == torch.bool
        lowest = -torch.inf if is_float else 0 if is_bool else torch.iinfo(x.dtype).min
        return terms.sum(op.dims, op.keepdim) + lowest
    if op.gradient != "first":
        return getattr(terms, op.kind)(op.dims, op.keepdim) if op.dims else terms
    # `max` gives the whole gradient to the first maximum, where `amax` shares it among ties.
    for dim in sorted(op.dims, reverse=True):
        terms = terms.max(dim, op.keepdim).values
    return terms


def take(op: ops.Take, x: Tensor) -> Tensor:
    return x[tuple(_positions(index, op.to) for index in op.indices)].expand(op.to)


def _positions(index: Any, shape: Sequence[int]) -> Tensor:
    """Returns one index of a `Take` as a tensor. It is a table, or a stride for each axis."""
    if not isinstance(index, tuple):
        return torch.tensor(index)
    sizes = [size if step else 1 for size, step in zip(shape, index, strict=True)]
    return torch.arange(sum(map(operator.mul, sizes, index)) + 1).as_strided(sizes, index)


def gather(op: ops.Gather, x: Tensor, positions: Sequence[Tensor]) -> Tensor:
    """Indexes x by tensors of positions. One that is out of range reads element 0."""
    remaining = iter(positions)
    key = []
    for size, result_axis in zip(x.shape, op.follows, strict=True):
        if result_axis is None:
            index = next(remaining)
            if op.wraps:
                index = index.where(index >= 0, index + size)
            key.append(index.where((index >= 0) & (index < size), 0))
        else:
            later_axes = len(op.to) - 1 - result_axis
            key.append(torch.arange(op.to[result_axis]).reshape(-1, *[1] * later_axes))
    return x[tuple(key)].expand(op.to)


def gather_reduce(op: ops.GatherReduce, x: Tensor, others: Sequence[Tensor]) -> Tensor:
    """Gathers all the terms, multiplies or masks them by each factor, and reduces the taps."""
    count = op.follows.count(None)
    terms = gather(op.gather, x, others[:count])
    masks = [factor for factor in others[count:] if factor.dtype == torch.bool]
    for weight in (factor for factor in others[count:] if factor.dtype != torch.bool):
        terms = terms * weight
    for mask in masks:
        terms = terms.where(mask, 0.0 if op.combine == "add" else -torch.inf)
    terms = terms.flatten(-op.taps)
    return terms.sum(-1) if op.combine == "add" else terms.max(-1).values


def resample_last_axis(op: ops.Resample, x: Tensor) -> Tensor:
    """Samples the last axis at the op's positions. Taps beyond an edge read the edge."""
    last = x.shape[-1] - 1
    positions = torch.arange(op.size, dtype=torch.float64)
    for factor, addend, dtype in op.steps:
        assert not isinstance(factor, Ratio) and not isinstance(addend, Ratio)
        positions = (positions * factor + addend).to(getattr(torch, dtype)).double()
    if op.kind in ("floor", "ceil"):
        return x[..., getattr(positions, op.kind)().long().clamp(0, last)]

    taps = positions.floor().long() + torch.arange(-1, 3)[:, None]  # the four around each position
    distance = (taps - positions).abs()
    if op.kind == "linear":
        taps = taps[1:3]
        weights = 1 - distance[1:3]
    else:  # This is Keys's cubic convolution kernel.
        a = op.cubic_a
        near = (a + 2) * distance**3 - (a + 3) * distance**2 + 1
        far = a * (distance**3 - 5 * distance**2 + 8 * distance - 4)
        weights = torch.where(distance <= 1, near, far)
    if op.exclude_outside:
        weights = weights * (taps == taps.clamp(0, last))
        weights = weights / weights.sum(0)
    return (x[..., taps.clamp(0, last)] * weights.to(x.dtype)).sum(-2)
