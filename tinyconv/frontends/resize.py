"""Resizing, one axis at a time, as a few gathers with constant weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, Literal

import numpy as np

from tinyconv.errors import GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import Operand, Value, building
from tinyconv.frontends.indexing import index_select
from tinyconv.ir.evaluate import Array

Filter = Literal["linear", "cubic"]

FILTERS: dict[str, Filter] = {
    **dict.fromkeys(["linear", "bilinear", "trilinear"], "linear"),
    **dict.fromkeys(["cubic", "bicubic"], "cubic"),
}


def _cubic(distance: Array, a: float) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.asarray(np.where(distance <= 1, near, far))


def resample(
    x: Value,
    dim: int,
    positions: Array,
    kind: Filter,
    cubic_a: float = -0.75,
    exclude_outside: bool = False,
) -> Value:
    """x at fractional `positions` along one axis. Cells past an edge repeat it, or are left out."""
    size = x.shape[dim]
    if np.array_equal(positions, np.arange(size)):
        return x
    offsets = np.arange(2) if kind == "linear" else np.arange(-1, 3)
    cells = np.floor(positions).astype(np.int64) + offsets[:, None]
    distance = np.abs(cells - positions)
    weights = 1 - distance if kind == "linear" else _cubic(distance, cubic_a)
    if exclude_outside:
        weights = np.where((cells >= 0) & (cells < size), weights, 0)
        weights /= weights.sum(0)
    weights = weights.reshape(*cells.shape, *[1] * (x.ndim - 1 - dim))
    with building("resample", None, x=x) as (step, _):
        tables = (step.constant(row, x.dtype, "weight", is_parameter=False) for row in weights)
        taps = zip(np.clip(cells, 0, size - 1), tables, strict=True)
        terms: list[Value] = [index_select(x, dim, at) * weight for at, weight in taps]
        return reduce(Value.__add__, terms)


def _nearest(
    old: int, new: int, factor: float | None, exact: bool, dtype: str, is_small: bool
) -> Array:
    """The cells that torch picks, which depend on how it rounds in this dtype."""
    if is_small:  # such images have a kernel of their own, with float32 steps and two shortcuts
        dtype, factor = "float32", None if not exact and new in (old, 2 * old) else factor
    step = np.array(1 / factor, dtype) if factor else np.array(old, dtype) / np.array(new, dtype)
    positions = (np.arange(new) + 0.5 * exact) * np.float64(step)
    # torch floors in float32, whatever the dtype.
    return np.minimum(np.floor(positions.astype(np.float32)), old - 1).astype(np.int64)


def _positions(old: int, new: int, factor: float | None, align_corners: bool) -> Array:
    if align_corners:
        return np.arange(new) * ((old - 1) / max(new - 1, 1))
    return (np.arange(new) + 0.5) * (1 / factor if factor else old / new) - 0.5


def _sizes(x: Value, size: Any, scale_factor: Any) -> tuple[Sequence[int], Sequence[float | None]]:
    rank = x.ndim - 2
    if rank < 1 or 0 in x.shape[2:]:
        raise GraphError(f"x has shape {x.shape}; it must be (batch, channels, *size)")
    if (size is None) == (scale_factor is None):
        raise GraphError("give either size or scale_factor")
    if size is not None:
        return arguments.per_axis("size", size, rank, 1), [None] * rank
    listed = scale_factor if arguments.is_sequence(scale_factor) else [scale_factor] * rank
    factors = [arguments.real("scale_factor", factor) for factor in listed]
    if len(factors) != rank or not all(
        1 <= n * f < math.inf for n, f in zip(x.shape[2:], factors, strict=True)
    ):
        raise GraphError(
            f"scale_factor is {scale_factor!r}; it must leave a cell on each axis of {x.shape[2:]}"
        )
    return [math.floor(n * f) for n, f in zip(x.shape[2:], factors, strict=True)], factors


def interpolate(
    x: Operand,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    *,
    name: str | None = None,
) -> Value:
    """torch's resize, with the mode "nearest", "nearest-exact", "linear" or "cubic" in any rank."""
    with building("interpolate", name, x=x) as (step, (x,)):
        mode = arguments.choice("mode", mode, ("nearest", "nearest-exact", *FILTERS))
        if align_corners and mode not in FILTERS:
            raise GraphError(f"align_corners does not apply to {mode!r}; leave it out")
        sizes, factors = _sizes(x, size, scale_factor)
        # The last axis goes first: it is the slow one to gather along, and x is smallest then.
        for dim in reversed(range(2, x.ndim)):
            old, new = x.shape[dim], sizes[dim - 2]
            factor = None if recompute_scale_factor else factors[dim - 2]
            if mode not in FILTERS:
                is_small = len(sizes) == 2 and sum(sizes) <= 128
                x = index_select(
                    x, dim, _nearest(old, new, factor, mode != "nearest", x.dtype, is_small)
                )
            elif old != new or FILTERS[mode] == "cubic":
                x = resample(
                    x, dim, _positions(old, new, factor, bool(align_corners)), FILTERS[mode]
                )
        return step.finish(x)
