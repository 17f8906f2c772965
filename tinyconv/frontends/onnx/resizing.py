"""Converts ONNX's Resize and Upsample, as one resampling for each axis that changes.

A node's attributes decide where in the input each output element lies. That map is kept as
`AffineSteps`, which round as ONNX's runtimes do, so that the same pixel is the nearest.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, logic, resize, sizes
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.dynamic_sizes import Quotient
from tinyconv.frontends.onnx.call import OnnxCall, converts
from tinyconv.frontends.onnx.size_arithmetic import as_data
from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.ops.resampling import Interpolation
from tinyconv.ir.sizes import can_prove, is_dynamic, larger, scaled, smaller
from tinyconv.ir.tables import AffineSteps, Ratio, apply_steps, ratio

CROP = "tf_crop_and_resize"


class _AxisResize(NamedTuple):
    """Says what one axis is resized to."""

    size: int
    scale: float | None  # None if it is dynamic
    step: float | Ratio | None = None  # the inverse of a scale that is computed at run time


def _positions(rule: str, old: int, target: _AxisResize) -> AffineSteps:
    """Returns the map from an output index to its position in the input, by ONNX's `rule`.

    Without a scale, the ratio of the axis's sizes is the scale.
    """
    new, scale, step = target
    step = step or (1 / scale if scale else ratio(old, new))
    half_pixel = resize.centre_to_centre(step)
    # Where the result has one element, "pytorch_half_pixel" multiplies its position by 0.
    has_several = smaller(larger(new - 1, 0), 1)
    pytorch_half_pixel = half_pixel
    if has_several != 1:
        pytorch_half_pixel += ((ratio(has_several, 1), 0, "float64"),)
    rules: dict[str, AffineSteps] = {
        "half_pixel": half_pixel,
        "half_pixel_symmetric": half_pixel,
        "pytorch_half_pixel": pytorch_half_pixel,
        "align_corners": resize.corner_to_corner(old, new),
        "asymmetric": ((step, 0, "float64"),),
        "tf_half_pixel_for_nn": resize.centre_to_centre(step, 0.5),
    }
    if rule == "half_pixel_symmetric" and (scale or target.step):
        if not scale or is_dynamic(old, new):
            raise UnsupportedError(f"{rule} with a scale needs fixed sizes, not {old} to {new}")
        return resize.centre_to_centre(step, (old - new / scale) / 2)
    if rule not in rules:
        raise UnsupportedError(
            f"coordinate_transformation_mode is {rule!r}; choose from {', '.join([*rules, CROP])}"
        )
    return rules[rule]


def _crop_positions(call: OnnxCall, number: int, old: int, new: int) -> AffineSteps:
    """Returns that map for "tf_crop_and_resize", on the axis with this number among the node's."""
    if is_dynamic(old, new) or not call.items("sizes", 3):
        raise UnsupportedError(f"{CROP} needs fixed sizes, and takes no scales")
    region = call.need("roi", 1)
    start, end = (region[number + half] * (old - 1) for half in (0, len(region) // 2))
    # Rounding to float32 keeps a position that should be at an edge from lying just outside.
    if new == 1:
        return ((0, (start + end) / 2, "float32"),)
    return ((end - start) / (new - 1), start, "float64"), (1, 0, "float32")


def _nearest(positions: AffineSteps, rule: str) -> tuple[AffineSteps, Interpolation]:
    """Returns shifted positions, and the way to round them, that pick ONNX's nearest element."""
    rules: dict[str, tuple[float, Interpolation]] = {
        "round_prefer_floor": (-0.5, "ceil"),
        "round_prefer_ceil": (0.5, "floor"),
        "floor": (0, "floor"),
        "ceil": (0, "ceil"),
    }
    shift, kind = rules[arguments.choice("nearest_mode", rule, list(rules))]
    # Scales are float32, so a position that should be whole or half may only be so in float32.
    return (*positions, (1, 0, "float32"), (1, shift, "float32")), kind


def _measured_axis(size: Value, scale: Value, hint: int) -> _AxisResize:
    """Reads a new size from the data, and its float32 scale as an exact ratio of two sizes."""
    # Both stay below `LONGEST_AXIS` for any scale from 2**-16 to 2**16.
    denominator = functions.where(scale < 1, 1 << 39, 1 << 23)
    numerator = functions.where(scale > 0, functions.cast(scale * denominator, "int64"), -1)
    step = ratio(sizes.measure(denominator), sizes.measure(numerator))
    return _AxisResize(sizes.measure(functions.cast(size, "int64"), hint), None, step)


def _scaled_size(size: int, scale: float | Value) -> _AxisResize:
    """Resizes an axis by a scale.

    Runtimes multiply in float32, but that must not change the size of an axis whose scale is 1.
    """
    if isinstance(scale, Value):
        return _measured_axis(scale * size, scale, size)
    with np.errstate(over="raise"):
        if not 0 < scale < math.inf:
            raise GraphError(f"a scale is {scale}; it must be positive")
        return _AxisResize(size if scale == 1 else scaled(size, scale, "float32"), scale)


def _sizes_and_scales(call: OnnxCall, old: Sequence[int]) -> list[_AxisResize]:
    """Returns what becomes of axes of sizes `old`, by the node's `sizes` or else its `scales`."""
    given = call.items("sizes", 3)
    if not given:
        position = 2 if call.opset > 10 else 1
        scales = [
            as_data(call.graph, call[position])[n] if isinstance(scale, Quotient) else scale
            for n, scale in enumerate(call.items("scales", position) or call.need("scales"))
        ]
        return [_scaled_size(n, s) for n, s in zip(old, scales, strict=True)]
    pairs = [
        (sizes.measure(new) if isinstance(new, Value) else new, n)
        for new, n in zip(given, old, strict=True)
    ]
    if any(can_prove(new < 1) for new, _ in pairs):
        raise GraphError(f"the sizes are {given}; they must be positive")
    policy = call.get("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return [_AxisResize(new, None if is_dynamic(new, n) else new / n) for new, n in pairs]
    if any(is_dynamic(*pair) for pair in pairs):
        pick = functions.minimum if policy == "not_larger" else functions.maximum
        computed = reduce(pick, (call.graph.constant(new) / n for new, n in pairs))
        return [_measured_axis(computed * n + 0.5, computed, new) for new, n in pairs]
    scale = (min if policy == "not_larger" else max)(new / n for new, n in pairs)
    return [_AxisResize(int(scale * n + 0.5), scale) for n in old]


def _resized_axes(call: OnnxCall, x: Value) -> dict[int, _AxisResize]:
    """Returns the new size and the scale of each axis that the node names."""
    if call.get("height_scale") is not None:  # This is Upsample before opset 7.
        dims = [2, 3]
        scales = [call.get("height_scale"), call.get("width_scale")]
        targets = [_scaled_size(n, scale) for n, scale in zip(x.shape[2:], scales, strict=True)]
    else:
        dims = [arguments.axis(dim, x.ndim) for dim in call.get("axes") or range(x.ndim)]
        targets = _sizes_and_scales(call, [x.shape[dim] for dim in dims])
    return dict(zip(dims, targets, strict=True))


def _nearest_mode(call: OnnxCall, old: int, target: _AxisResize) -> str:
    """Returns how positions are rounded. Before opset 11, that depends on the scale."""
    if call.opset >= 11:
        default = "round_prefer_floor"
    elif target.scale is None:
        problem = "before opset 11, a scale that is computed at run time must be at least 1"
        call.graph.require(target.size >= old, problem)
        default = "floor"
    elif target.scale >= 1:
        default = "floor"
    else:
        default = "ceil"
    return str(call.get("nearest_mode", default))


def _interpolate(
    call: OnnxCall, x: Value, dim: int, target: _AxisResize, positions: AffineSteps, mode: str
) -> Value:
    """Resamples one axis with a linear or cubic filter. Integers become float64."""
    old = x.shape[dim]
    new, scale, _ = target
    if x.dtype not in FLOATS:
        x = functions.cast(x, "float64")
    kind = resize.FILTERS[mode]
    cubic_a = call.get("cubic_coeff_a", -0.75)
    exclude_outside = bool(call.get("exclude_outside"))
    may_shrink = scale < 1 if scale else not can_prove(new >= old)
    if call.get("antialias") and may_shrink:
        widening = 1 / scale if scale else ratio(old, new)
        return resize.antialiased(x, dim, new, positions, kind, cubic_a, exclude_outside, widening)
    return resize.resample(x, dim, new, positions, kind, cubic_a, exclude_outside)


@converts("Resize", "Upsample")
def _resize(call: OnnxCall) -> Value:
    """Resamples the axes from last to first. Interpolated integers are rounded once, at the end."""
    x = call.x
    dtype = x.dtype
    mode = arguments.choice("mode", call.get("mode", "nearest"), ("nearest", *resize.FILTERS))
    default_rule = "asymmetric" if call.opset < 11 else "half_pixel"
    rule = call.get("coordinate_transformation_mode", default_rule)
    targets = _resized_axes(call, x)
    masks = []  # Each is False where a crop leaves the input along one axis.
    for dim, target in sorted(targets.items(), reverse=True):
        if rule == CROP:
            positions = _crop_positions(call, list(targets).index(dim), x.shape[dim], target.size)
            sources = apply_steps(positions, range(target.size))
            is_inside = (sources >= 0) & (sources <= x.shape[dim] - 1)
            masks.append(is_inside.reshape(-1, *[1] * (x.ndim - 1 - dim)))
        else:
            positions = _positions(rule, x.shape[dim], target)
            if target.size == x.shape[dim] and target.scale in (1, None):
                continue
        if mode == "nearest":
            positions, rounding = _nearest(positions, _nearest_mode(call, x.shape[dim], target))
            x = resize.resample(x, dim, target.size, positions, rounding)
        else:
            x = _interpolate(call, x, dim, target, positions, mode)
    for is_inside in masks:
        if not is_inside.all():
            x = functions.where(is_inside, x, call.get("extrapolation_value", 0.0))
    return x if x.dtype == dtype else logic.saturated(logic.round(x), dtype)
