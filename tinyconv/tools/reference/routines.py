"""Evaluates the routines with torch, from their attributes alone."""

from __future__ import annotations

from itertools import product

import torch
from torch import Tensor

from tinyconv.ir import ops
from tinyconv.ir.ops.routine import Routine

REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def _as_number(x: Tensor) -> Tensor:
    """Widens booleans and short integers, for which torch lacks some ops."""
    return x if x.is_floating_point() else x.long()


def _search(op: ops.SearchSorted, x: Tensor, values: Tensor) -> Tensor:
    """Counts the elements that each value goes after. NaN is the largest."""
    rows = _as_number(x) if x.ndim == 1 else _as_number(x).unsqueeze(-2)
    values = _as_number(values).unsqueeze(-1)
    if op.right:
        return ((rows <= values) | values.isnan()).sum(-1)
    return (~(rows >= values) & ~rows.isnan()).sum(-1)


def _cumsum(op: ops.Cumsum, x: Tensor) -> Tensor:
    size = x.shape[op.dim]
    x = x.flip(op.dim) if op.reverse else x
    if op.exclusive and size:
        x = torch.cat([torch.zeros_like(x.narrow(op.dim, 0, 1)), x], op.dim).narrow(op.dim, 0, size)
    sums = _as_number(x).cumsum(op.dim)
    return sums.flip(op.dim) if op.reverse else sums


def _scatter(op: ops.Scatter, x: Tensor, src: Tensor, *positions: Tensor) -> Tensor:
    """Scatters into the flattened x. A write that is out of range is left out."""
    remaining = iter(positions)
    offsets = torch.zeros(src.shape, dtype=torch.int64)
    inside = torch.ones(src.shape, dtype=torch.bool)
    for size, dim in zip(x.shape, op.follows, strict=True):
        if dim is None:
            index = next(remaining)
            index = index.where(index >= 0, index + size) if op.wraps else index
        else:
            index = torch.arange(src.shape[dim]).reshape(-1, *[1] * (src.ndim - 1 - dim))
        offsets, inside = offsets * size + index, inside & (index >= 0) & (index < size)
    flat, at, values = _as_number(x).flatten(), offsets[inside], _as_number(src)[inside]
    if op.update == "set":
        return flat.scatter(0, at, values).reshape(x.shape)
    return flat.scatter_reduce(0, at, values, REDUCTIONS[op.update]).reshape(x.shape)


def _suppress(
    boxes: Tensor, order: Tensor, counts: Tensor, threshold: Tensor, limit: Tensor, *groups: Tensor
) -> Tensor:
    """Lets each kept box strike out the later ones that it overlaps."""
    result = torch.zeros(order.shape, dtype=torch.bool)
    for image, class_ in product(*map(range, counts.shape)):
        listed = order[image, class_, : max(int(counts[image, class_]), 0)]
        low, high = boxes[image, listed].detach().chunk(2, 1)
        group = groups[0][image, listed] if groups else torch.zeros(len(listed))
        areas, is_alive = (high - low).prod(1), torch.ones(len(listed), dtype=torch.bool)
        for i in range(len(listed)):
            if is_alive[i]:
                shared = (high.minimum(high[i]) - low.maximum(low[i])).clamp(min=0).prod(1)
                overlaps = (shared / (areas + areas[i] - shared) > threshold) & (group == group[i])
                is_alive[i + 1 :] &= ~overlaps[i + 1 :]
        result[image, class_, : len(listed)] = is_alive & (is_alive.cumsum(0) <= limit)
    return result


def routine(op: Routine, x: Tensor, *others: Tensor) -> Tensor | None:
    """Computes a routine, or returns None for one that is not known here."""
    match op:
        case ops.Argsort(dim, count, descending):
            order = _as_number(x).argsort(dim=dim, descending=descending, stable=True)
            return order.narrow(dim, 0, count)
        case ops.SearchSorted():
            return _search(op, x, *others)
        case ops.Cumsum():
            return _cumsum(op, x)
        case ops.Scatter():
            return _scatter(op, x, *others)
        case ops.TruePositions(count):
            return torch.nonzero_static(x, size=count, fill_value=0)[:, 0]
        case ops.SuppressOverlaps():
            return _suppress(x, *others)
    return None
