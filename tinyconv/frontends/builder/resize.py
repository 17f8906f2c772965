"""Builds `interpolate`, and the importers' resizing ops, one axis at a time.

Element i of a resized axis reads x around a *source position*, which a chain of multiply-adds
(`AffineSteps`) makes of i. It is a weighted sum of the elements there, which are its *taps*.

On a short static axis, each tap is a gather from a constant table, which is the fastest to run. On
a long or dynamic one, the op `Resample` computes the positions and weights in the kernel.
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
from tinyconv.frontends.builder.functions import soft_cast
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.indexing import index_select
from tinyconv.frontends.builder.operands import building
from tinyconv.frontends.builder.sizes import as_sizes
from tinyconv.frontends.builder.takes import check_table
from tinyconv.ir import ops
from tinyconv.ir.dtypes import FLOATS, DType, real
from tinyconv.ir.evaluate import Array
from tinyconv.ir.ops.resampling import TAPS, Interpolation
from tinyconv.ir.sizes import distance, is_dynamic, larger, scaled, smaller
from tinyconv.ir.tables import AffineSteps, Ratio, apply_steps, has_ratios, ratio

__all__ = ["interpolate"]

LONGEST_TABLE = 1 << 18  # An axis that is resized to more elements than this uses `Resample`.

FILTERS: dict[str, Interpolation] = {
    **dict.fromkeys(["linear", "bilinear", "trilinear"], "linear"),
    **dict.fromkeys(["cubic", "bicubic"], "cubic"),
}
MOST_TAPS = 512  # the limit for antialiasing, in which each tap adds nodes to the graph


def _filter_weights(kind: Interpolation, distances: Array, cubic_a: float) -> Array:
    """Returns the weights of taps at some distances, by the triangle or by Keys' cubic kernel."""
    if kind == "linear":
        return 1 - distances
    near = ((cubic_a + 2) * distances - (cubic_a + 3)) * distances**2 + 1
    far = cubic_a * (((distances - 5) * distances + 8) * distances - 4)
    return np.asarray(np.where(distances <= 1, near, far))


def _is_identity(steps: AffineSteps, size: int) -> bool:
    """Tells whether each source position is its own index. Two points decide, as it is affine."""
    probes = [0, 1 if is_dynamic(size) else size]
    return not has_ratios(steps) and np.array_equal(apply_steps(steps, probes), probes)


def resample(
    x: Value,
    dim: int,
    count: int,
    steps: AffineSteps,
    kind: Interpolation,
    cubic_a: float = -0.75,
    exclude_outside: bool = False,
) -> Value:
    """Resizes the axis `dim` to `count` elements, read at the source positions of `steps`.

    `kind` interpolates between elements, or rounds the position to pick one. A tap beyond an edge
    reads the element at the edge. With `exclude_outside` it is dropped instead, and the other
    weights are scaled to add up to 1.
    """
    size = x.shape[dim]
    interpolates = kind in TAPS
    if interpolates and count == size and _is_identity(steps, size):
        return x
    if is_dynamic(count, size) or has_ratios(steps) or count > LONGEST_TABLE:
        with building("resample", None, x=x) as (step, _):
            return step.add(ops.Resample(dim, count, steps, kind, cubic_a, exclude_outside), x)
    positions = apply_steps(steps, range(count))
    if not interpolates:
        picks = np.clip(np.floor(positions) if kind == "floor" else np.ceil(positions), 0, size - 1)
        return index_select(x, dim, picks.astype(np.int64))
    indices = np.floor(positions).astype(np.int64) + np.array(TAPS[kind])[:, None]
    weights = _filter_weights(kind, np.abs(indices - positions), cubic_a)
    if exclude_outside:
        weights = np.where((indices >= 0) & (indices < size), weights, 0)
        weights /= weights.sum(0)
    return _sum_of_taps(x, dim, indices, weights)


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
    """Resizes as `resample` does, with a filter that is `widening` times as wide.

    When an axis shrinks by that factor, every element of x then contributes to the result.
    """
    if isinstance(widening, Ratio) or is_dynamic(count, x.shape[dim]):
        raise UnsupportedError(f"antialias needs fixed sizes, and axis {dim} is dynamic")
    widening = max(widening, 1)  # The filter does not narrow when an axis grows.
    radius = len(TAPS[kind]) // 2
    reach = radius * widening
    taps = 2 * math.ceil(reach)
    if taps > MOST_TAPS:
        raise LimitError(f"antialias would read {taps} elements for each; the most is {MOST_TAPS}")
    check_table(taps * count)
    positions = apply_steps(steps, range(count))
    indices = np.floor(positions - reach).astype(np.int64) + np.arange(1, taps + 1)[:, None]
    distances = np.abs(indices - positions) / widening
    weights = _filter_weights(kind, distances, cubic_a) * (distances < radius)
    if exclude_outside:
        weights = np.where((indices >= 0) & (indices < x.shape[dim]), weights, 0)
    # A tap of weight 0 reads the filter's centre. Since 0 * NaN is NaN, one would spread too far.
    indices = np.where(weights != 0, indices, np.floor(positions).astype(np.int64))
    return _sum_of_taps(x, dim, indices, weights / weights.sum(0))


def _sum_of_taps(x: Value, dim: int, indices: Array, weights: Array) -> Value:
    """Adds up a weighted gather along `dim` for each tap. Both tables are (taps, new size)."""
    indices = np.clip(indices, 0, x.shape[dim] - 1)
    weights = weights.reshape(indices.shape + (1,) * (x.ndim - 1 - dim))
    with building("resample", None, x=x) as (step, _):
        terms: list[Value] = []
        for tap_indices, tap_weights in zip(indices, weights, strict=True):
            weight = step.constant(tap_weights, real(x.dtype), "weight", is_parameter=False)
            terms.append(index_select(x, dim, tap_indices) * weight)
        return soft_cast(reduce(operator.add, terms), x.dtype)


def _uses_pixel_kernel(x: Value, sizes: Sequence[int], channels_last: bool) -> int:
    """Tells which of its two CPU kernels torch runs for a nearest resize: 1 for that by pixels.

    It takes that one for channels-last tensors of over 3 channels, and for images whose new height
    and width add up to 128 or less. With dynamic sizes the answer is a size too, worth 0 or 1.
    """
    if channels_last and x.shape[1] > 3:
        return 1
    return smaller(larger(129 - sum(sizes), 0), 1) if len(sizes) == 2 else 0


def _nearest_steps(
    old: int, new: int, factor: float | None, exact: bool, x_dtype: DType, by_pixel: int
) -> AffineSteps:
    """Returns source positions whose floors are the elements that torch's nearest resize picks.

    Those depend on how torch rounds, and so on its kernel. `by_pixel` is `_uses_pixel_kernel`, and
    `exact` is the mode "nearest-exact".
    """
    dtype = real("float32" if by_pixel == 1 else x_dtype)
    step = float(np.array(1 / factor, dtype)) if factor else ratio(old, new, dtype)
    # The kernel by pixels ignores a factor if the size stays or doubles, and steps by old / new.
    may_ignore_factor = factor is not None and (1 < factor < 1.5 or 2 < factor < 2.5)
    if may_ignore_factor and not exact and isinstance(step, float):
        # The sizes may be dynamic, so arithmetic chooses in the place of `if`: `ignores` is 0 or 1.
        ignores = by_pixel * (1 - smaller(distance(new, old), distance(new, 2 * old), 1))
        numerator, denominator = step.as_integer_ratio()
        numerator += ignores * (old - numerator)
        denominator += ignores * (new - denominator)
        step = ratio(numerator, denominator, dtype)
    # torch floors in float32, whatever the dtype, so the last step rounds to that.
    if not exact:
        return (1, 0, dtype), (step, 0, "float32")
    if by_pixel == 1:
        return (1, 0.5, "float64"), (step, 0, "float32")
    return (1, 0, dtype), (1, 0.5, dtype), (step, -0.5, dtype), (1, 0.5, "float32")


def corner_to_corner(old: int, new: int) -> AffineSteps:
    """Returns the source positions that align the first elements, and the last: `align_corners`."""
    return ((ratio(old - 1, larger(new - 1, 1)), 0, "float64"),)


def centre_to_centre(step: float | Ratio, shift: float = 0) -> AffineSteps:
    """Returns the half-pixel source positions, `(i + 0.5) * step - 0.5 + shift`."""
    return (1, 0.5, "float64"), (step, shift - 0.5, "float64")


def _sizes_and_factors(
    x: Value, size: Any, scale_factor: Any
) -> tuple[Sequence[int], Sequence[float | None]]:
    """Returns each spatial axis's new size, and its scale factor if the caller gave one."""
    rank = x.ndim - 2
    if rank < 1 or 0 in x.shape[2:]:
        raise GraphError(f"x has shape {x.shape}; it must be (batch, channels, *size)")
    if (size is None) == (scale_factor is None):
        raise GraphError("give either size or scale_factor")
    if size is not None:
        size = as_sizes(x.graph, "size", size, 1)
        return arguments.per_axis("size", size, rank, 1, may_be_dynamic=True), [None] * rank

    def is_valid(old: int, factor: float) -> bool:
        return 0 < factor < math.inf and (is_dynamic(old) or old * factor >= 1)

    old_sizes = x.shape[2:]
    listed = scale_factor if arguments.is_sequence(scale_factor) else [scale_factor] * rank
    factors = [arguments.real("scale_factor", factor) for factor in listed]
    if len(factors) != rank or not all(map(is_valid, old_sizes, factors)):
        raise GraphError(
            f"scale_factor is {scale_factor!r}; "
            f"it must leave an element on each axis of {old_sizes}"
        )
    sizes = [scaled(old, factor, "float64") for old, factor in zip(old_sizes, factors, strict=True)]
    return sizes, factors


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
    """Resizes the spatial axes of (batch, channels, *size) to `size`, or by `scale_factor`.

    The arguments are those of torch's `interpolate`. `mode` is "nearest", "nearest-exact", "linear"
    or "cubic", in any rank. torch's "bilinear", "trilinear" and "bicubic" work too.
    """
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
    """Does the work of `interpolate`, for it and for the torch importer.

    `channels_last` says how torch holds x in memory, which changes what "nearest" picks.
    """
    mode = arguments.choice("mode", mode, ("nearest", "nearest-exact", *FILTERS))
    if (align_corners or antialias) and mode not in FILTERS:
        option = "antialias" if antialias else "align_corners"
        raise GraphError(f"{option} does not apply to {mode!r}; leave it out")
    if mode in FILTERS and x.dtype not in FLOATS:
        raise UnsupportedError(f"{mode!r} does not resize {x.dtype}; convert it to a float first")
    sizes, factors = _sizes_and_factors(x, size, scale_factor)
    by_pixel = _uses_pixel_kernel(x, sizes, channels_last)
    # The last axis goes first: it is the slow one to gather along, and x is smallest then.
    for dim in reversed(range(2, x.ndim)):
        old, new = x.shape[dim], sizes[dim - 2]
        factor = None if recompute_scale_factor else factors[dim - 2]
        if mode not in FILTERS:
            steps = _nearest_steps(old, new, factor, mode == "nearest-exact", x.dtype, by_pixel)
            x = resample(x, dim, new, steps, "floor")
            continue
        kind = FILTERS[mode]
        if old == new and (antialias or kind == "linear"):
            continue  # torch leaves such an axis alone, whatever the factor.
        step = 1 / factor if factor else ratio(old, new)
        if antialias:
            if align_corners:
                step = ratio(0 if new == 1 else old - 1, larger(new - 1, 1))
            # Even with align_corners, torch counts from the centres of the elements here.
            steps = centre_to_centre(step)
            x = antialiased(
                x, dim, new, steps, kind, cubic_a=-0.5, exclude_outside=True, widening=step
            )
        else:
            steps = corner_to_corner(old, new) if align_corners else centre_to_centre(step)
            x = resample(x, dim, new, steps, kind)
    return x
