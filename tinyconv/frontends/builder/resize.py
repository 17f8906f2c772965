"""Resizing, one axis at a time.

A short axis becomes a few gathers with constant weights, which are the fastest to run. Their tables
would grow with the data, so on a long one the kernel works out each cell's place.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from tinyconv.errors import GraphError, LimitError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder.functions import like
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.indexing import check_table, index_select
from tinyconv.frontends.builder.operands import building
from tinyconv.ir import ops
from tinyconv.ir.dtypes import FLOATS, DType, real
from tinyconv.ir.evaluate import Array
from tinyconv.ir.ops.resampling import TAPS, Interpolation
from tinyconv.ir.sizes import distance, is_dynamic, larger, scaled, smaller
from tinyconv.ir.tables import AffineSteps, Ratio, apply_steps, has_ratios, ratio

__all__ = ["interpolate"]

LONGEST_TABLE = 1 << 18

FILTERS: dict[str, Interpolation] = {
    **dict.fromkeys(["linear", "bilinear", "trilinear"], "linear"),
    **dict.fromkeys(["cubic", "bicubic"], "cubic"),
}
MOST_TAPS = 512  # each is an op


def _cubic(away: Array, a: float) -> Array:
    near = ((a + 2) * away - (a + 3)) * away**2 + 1
    far = a * (((away - 5) * away + 8) * away - 4)
    return np.asarray(np.where(away <= 1, near, far))


def resample(
    x: Value,
    dim: int,
    count: int,
    steps: AffineSteps,
    kind: Interpolation,
    cubic_a: float = -0.75,
    exclude_outside: bool = False,
) -> Value:
    """x at the places that `steps` make of 0 to `count` - 1, along one axis.

    Cells past an edge repeat it, or are left out.
    """
    size = x.shape[dim]
    probes = [0, 1 if is_dynamic(size) else size]
    may_stay = count == size and kind in TAPS and not has_ratios(steps)
    if may_stay and np.array_equal(apply_steps(steps, probes), probes):
        return x
    if is_dynamic(count, size) or has_ratios(steps) or count > LONGEST_TABLE:
        with building("resample", None, x=x) as (step, _):
            return step.add(ops.Resample(dim, count, steps, kind, cubic_a, exclude_outside), x)
    positions = apply_steps(steps, range(count))
    if kind not in TAPS:
        picks = np.clip(np.floor(positions) if kind == "floor" else np.ceil(positions), 0, size - 1)
        return index_select(x, dim, picks.astype(np.int64))
    cells = np.floor(positions).astype(np.int64) + np.array(TAPS[kind])[:, None]
    away = np.abs(cells - positions)
    weights = 1 - away if kind == "linear" else _cubic(away, cubic_a)
    if exclude_outside:
        weights = np.where((cells >= 0) & (cells < size), weights, 0)
        weights /= weights.sum(0)
    return _weighted(x, dim, cells, weights)


def antialiased(
    x: Value,
    dim: int,
    count: int,
    steps: AffineSteps,
    kind: Interpolation,
    cubic_a: float,
    exclude_outside: bool,
    widening: float | Ratio,
) -> Value:
    """`resample` with a filter that is `widening` times as wide, and so misses no cell."""
    if isinstance(widening, Ratio) or is_dynamic(count, x.shape[dim]):
        raise UnsupportedError(f"antialias needs fixed sizes, and axis {dim} is open")
    radius = len(TAPS[kind]) // 2
    if (taps := 2 * math.ceil(reach := radius * max(widening, 1))) > MOST_TAPS:
        raise LimitError(f"antialias would read {taps} cells for each; the most is {MOST_TAPS}")
    check_table(taps * count)
    positions = apply_steps(steps, range(count))
    cells = np.floor(positions - reach).astype(np.int64) + np.arange(1, taps + 1)[:, None]
    away = np.abs(cells - positions) / max(widening, 1)
    weights = (1 - away if kind == "linear" else _cubic(away, cubic_a)) * (away < radius)
    if exclude_outside:
        weights = np.where((cells >= 0) & (cells < x.shape[dim]), weights, 0)
    # A tap past the filter's end reads a cell inside it, or a NaN would spread too far.
    return _weighted(
        x,
        dim,
        np.where(weights, cells, np.floor(positions).astype(np.int64)),
        weights / weights.sum(0),
    )


def _weighted(x: Value, dim: int, cells: Array, weights: Array) -> Value:
    """Both have a row for each tap."""
    size, weights = x.shape[dim], weights.reshape(*cells.shape, *[1] * (x.ndim - 1 - dim))
    with building("resample", None, x=x) as (step, _):
        tables = (
            step.constant(row, real(x.dtype), "weight", is_parameter=False) for row in weights
        )
        taps = zip(np.clip(cells, 0, size - 1), tables, strict=True)
        terms: list[Value] = [index_select(x, dim, at) * weight for at, weight in taps]
        return like(reduce(operator.add, terms), x.dtype)


def _nearest(
    old: int, new: int, factor: float | None, exact: bool, given: DType, by_pixel: int
) -> AffineSteps:
    """The cells that torch picks depend on how it rounds, and so on which of its kernels runs.

    `by_pixel` is 1 for the one with float32 steps, which ignores a factor that leaves the size as
    it is or doubles it. With open sizes, the call decides that.
    """
    dtype = real("float32" if by_pixel == 1 else given)
    step = float(np.array(1 / factor, dtype)) if factor else ratio(old, new, dtype)
    if isinstance(step, float) and factor and not exact and (1 < factor < 1.5 or 2 < factor < 2.5):
        ignores = by_pixel * (1 - smaller(distance(new, old), distance(new, 2 * old), 1))
        above, below = step.as_integer_ratio()
        step = ratio(above + ignores * (old - above), below + ignores * (new - below), dtype)
    # It floors in float32, whatever the dtype.
    if not exact:
        return (1, 0, dtype), (step, 0, "float32")
    if by_pixel == 1:
        return (1, 0.5, "float64"), (step, 0, "float32")
    return (1, 0, dtype), (1, 0.5, dtype), (step, -0.5, dtype), (1, 0.5, "float32")


def corner_to_corner(old: int, new: int) -> AffineSteps:
    return ((ratio(old - 1, larger(new - 1, 1)), 0, "float64"),)


def centre_to_centre(step: float | Ratio, shift: float = 0) -> AffineSteps:
    return (1, 0.5, "float64"), (step, shift - 0.5, "float64")


def _sizes(x: Value, size: Any, scale_factor: Any) -> tuple[Sequence[int], Sequence[float | None]]:
    rank = x.ndim - 2
    if rank < 1 or 0 in x.shape[2:]:
        raise GraphError(f"x has shape {x.shape}; it must be (batch, channels, *size)")
    if (size is None) == (scale_factor is None):
        raise GraphError("give either size or scale_factor")
    if size is not None:
        return arguments.per_axis("size", size, rank, 1, may_be_dynamic=True), [None] * rank
    listed = scale_factor if arguments.is_sequence(scale_factor) else [scale_factor] * rank
    factors = [arguments.real("scale_factor", factor) for factor in listed]
    if len(factors) != rank or not all(
        0 < f < math.inf and (is_dynamic(n) or n * f >= 1)
        for n, f in zip(x.shape[2:], factors, strict=True)
    ):
        raise GraphError(
            f"scale_factor is {scale_factor!r}; it must leave a cell on each axis of {x.shape[2:]}"
        )
    return [scaled(n, f, "float64") for n, f in zip(x.shape[2:], factors, strict=True)], factors


def interpolate(
    x: Operand,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
    *,
    name: str | None = None,
) -> Value:
    """torch's resize, with the mode "nearest", "nearest-exact", "linear" or "cubic" in any rank."""
    with building("interpolate", name, x=x) as (step, (x,)):
        return step.finish(
            resize(
                x,
                size,
                scale_factor,
                mode,
                align_corners,
                recompute_scale_factor,
                antialias=antialias,
            )
        )


def resize(
    x: Value,
    size: Any,
    scale_factor: Any,
    mode: str,
    align_corners: bool | None,
    recompute_scale_factor: bool | None = None,
    channels_last: bool = False,
    antialias: bool = False,
) -> Value:
    """`channels_last` is how torch holds x, which changes the cells that it takes for nearest."""
    mode = arguments.choice("mode", mode, ("nearest", "nearest-exact", *FILTERS))
    if (align_corners or antialias) and mode not in FILTERS:
        option = "antialias" if antialias else "align_corners"
        raise GraphError(f"{option} does not apply to {mode!r}; leave it out")
    if mode in FILTERS and x.dtype not in FLOATS:
        raise UnsupportedError(f"{mode!r} does not resize {x.dtype}; convert it to a float first")
    sizes, factors = _sizes(x, size, scale_factor)
    is_small = smaller(larger(129 - sum(sizes), 0), 1) if len(sizes) == 2 else 0
    by_pixel = 1 if channels_last and x.shape[1] > 3 else is_small
    # The last axis goes first: it is the slow one to gather along, and x is smallest then.
    for dim in reversed(range(2, x.ndim)):
        old, new = x.shape[dim], sizes[dim - 2]
        factor = None if recompute_scale_factor else factors[dim - 2]
        if mode not in FILTERS:
            steps = _nearest(old, new, factor, mode != "nearest", x.dtype, by_pixel)
            x = resample(x, dim, new, steps, "floor")
        elif antialias and old != new:
            # Even with align_corners, torch counts from the centres of the cells.
            step = 1 / factor if factor else ratio(old, new)
            step = ratio((old - 1) * (new != 1), larger(new - 1, 1)) if align_corners else step
            x = antialiased(x, dim, new, centre_to_centre(step), FILTERS[mode], -0.5, True, step)
        elif not antialias and (old != new or FILTERS[mode] == "cubic"):
            steps = centre_to_centre(1 / factor if factor else ratio(old, new))
            x = resample(
                x, dim, new, corner_to_corner(old, new) if align_corners else steps, FILTERS[mode]
            )
    return x
