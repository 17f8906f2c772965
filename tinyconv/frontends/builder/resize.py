"""Resizing, one axis at a time.

A short axis becomes a few gathers with constant weights, which are the fastest to run. Their tables
would grow with the data, so on a long one the kernel works out each cell's place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from tinyconv.errors import GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder.graph import Operand, Value, building
from tinyconv.frontends.builder.indexing import index_select
from tinyconv.ir import ops
from tinyconv.ir.dtypes import DType
from tinyconv.ir.evaluate import Array
from tinyconv.ir.ops.resampling import TAPS, Kind
from tinyconv.ir.tables import Steps, follow

LONGEST_TABLE = 1 << 18

FILTERS: dict[str, Kind] = {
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
    count: int,
    steps: Steps,
    kind: Kind,
    cubic_a: float = -0.75,
    exclude_outside: bool = False,
) -> Value:
    """x at the places that `steps` make of 0 to `count` - 1, along one axis.

    Cells past an edge repeat it, or are left out.
    """
    size = x.shape[dim]
    if count == size and np.array_equal(follow(steps, [0, size]), [0, size]) and kind in TAPS:
        return x
    if count > LONGEST_TABLE:
        with building("resample", None, x=x) as (step, _):
            return step.add(ops.Resample(dim, count, steps, kind, cubic_a, exclude_outside), x)
    positions = follow(steps, range(count))
    if kind not in TAPS:
        picks = np.clip(np.floor(positions) if kind == "floor" else np.ceil(positions), 0, size - 1)
        return index_select(x, dim, picks.astype(np.int64))
    cells = np.floor(positions).astype(np.int64) + np.array(TAPS[kind])[:, None]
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
    old: int, new: int, factor: float | None, exact: bool, dtype: DType, by_pixel: bool
) -> Steps:
    """The cells that torch picks depend on how it rounds, and so on which of its kernels runs."""
    if by_pixel:  # this one has float32 steps and two shortcuts
        dtype, factor = "float32", None if not exact and new in (old, 2 * old) else factor
    step = np.array(1 / factor, dtype) if factor else np.array(old, dtype) / np.array(new, dtype)
    # It floors in float32, whatever the dtype.
    if not exact:
        return (1, 0, dtype), (float(step), 0, "float32")
    if by_pixel:
        return (1, 0.5, "float64"), (float(step), 0, "float32")
    return (1, 0, dtype), (1, 0.5, dtype), (float(step), -0.5, dtype), (1, 0.5, "float32")


def corner_to_corner(old: int, new: int) -> Steps:
    return (((old - 1) / max(new - 1, 1), 0, "float64"),)


def centre_to_centre(step: float, shift: float = 0) -> Steps:
    return (1, 0.5, "float64"), (step, shift - 0.5, "float64")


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
        return step.finish(
            resize(x, size, scale_factor, mode, align_corners, recompute_scale_factor)
        )


def resize(
    x: Value,
    size: Any,
    scale_factor: Any,
    mode: str,
    align_corners: bool | None,
    recompute_scale_factor: bool | None = None,
    channels_last: bool = False,
) -> Value:
    """`channels_last` is how torch holds x, which changes the cells that it takes for nearest."""
    mode = arguments.choice("mode", mode, ("nearest", "nearest-exact", *FILTERS))
    if align_corners and mode not in FILTERS:
        raise GraphError(f"align_corners does not apply to {mode!r}; leave it out")
    sizes, factors = _sizes(x, size, scale_factor)
    by_pixel = (len(sizes) == 2 and sum(sizes) <= 128) or (channels_last and x.shape[1] > 3)
    # The last axis goes first: it is the slow one to gather along, and x is smallest then.
    for dim in reversed(range(2, x.ndim)):
        old, new = x.shape[dim], sizes[dim - 2]
        factor = None if recompute_scale_factor else factors[dim - 2]
        if mode not in FILTERS:
            steps = _nearest(old, new, factor, mode != "nearest", x.dtype, by_pixel)
            x = resample(x, dim, new, steps, "floor")
        elif old != new or FILTERS[mode] == "cubic":
            steps = centre_to_centre(1 / factor if factor else old / new)
            x = resample(
                x, dim, new, corner_to_corner(old, new) if align_corners else steps, FILTERS[mode]
            )
    return x
