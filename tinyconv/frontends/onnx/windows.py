"""Converters for convolutions, pools and resizing."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, layers, logic, resize, shapes
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.dynamic_sizes import Quotient
from tinyconv.frontends.onnx.call import OnnxCall, converts
from tinyconv.ir.dtypes import FLOATS, limits
from tinyconv.ir.ops.convolution import spans
from tinyconv.ir.ops.resampling import Interpolation
from tinyconv.ir.sizes import can_prove, ceil_div, is_dynamic, larger, scaled, smaller
from tinyconv.ir.tables import AffineSteps, ratio

Pairs = list[tuple[int, int]]


def pad_pairs(pairs: Sequence[tuple[int, int]]) -> list[int]:
    """As torch's list, last axis first."""
    return [amount for pair in reversed(pairs) for amount in pair]


def _each_axis(call: OnnxCall, name: str, default: int) -> tuple[int, ...]:
    return arguments.per_axis(name, call.get(name) or default, call.x.ndim - 2, default)


def _auto_pad(call: OnnxCall) -> str:
    rules = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    return arguments.choice("auto_pad", call.get("auto_pad") or "NOTSET", rules)


def _halves(call: OnnxCall, totals: Sequence[int]) -> Pairs:
    upper = _auto_pad(call) == "SAME_UPPER"
    befores = (larger(total // 2 if upper else total - total // 2, 0) for total in totals)
    return [(before, total - before) for before, total in zip(befores, totals, strict=True)]


def _explicit_pads(call: OnnxCall) -> Pairs:
    rank = call.x.ndim - 2
    pads = (call.get("pads") if _auto_pad(call) == "NOTSET" else None) or [0] * 2 * rank
    return list(zip(pads[:rank], pads[rank:], strict=True))


def _pads(call: OnnxCall, reach: Sequence[int]) -> Pairs:
    if not _auto_pad(call).startswith("SAME"):
        return _explicit_pads(call)
    geometry = zip(call.x.shape[2:], _each_axis(call, "strides", 1), reach, strict=True)
    return _halves(
        call, [larger(0, (ceil_div(n, s) - 1) * s + span - n) for n, s, span in geometry]
    )


def _options(call: OnnxCall) -> dict[str, Any]:
    if tuple(call.get("kernel_shape") or call[1].shape[2:]) != tuple(call[1].shape[2:]):
        raise GraphError(
            f"kernel_shape is {call.get('kernel_shape')}, but the weight is {call[1].shape}"
        )
    stride, dilation = _each_axis(call, "strides", 1), _each_axis(call, "dilations", 1)
    return {"stride": stride, "dilation": dilation, "groups": call.get("group", 1)}


@converts("Conv")
def _conv(call: OnnxCall) -> Value:
    options = _options(call)
    pads = _pads(call, spans(call[1].shape[2:], options["dilation"]))
    return layers.conv(call[0], call[1], call[2], padding=pads, **options)


@converts("ConvTranspose")
def _conv_transpose(call: OnnxCall) -> Value:
    options, extra, size = _options(call), _each_axis(call, "output_padding", 0), call.x.shape[2:]
    wanted, pads = call.get("output_shape"), _explicit_pads(call)
    if wanted or _auto_pad(call).startswith("SAME"):
        wanted = (
            wanted[-len(size) :] if wanted else list(map(operator.mul, size, options["stride"]))
        )
        reach = spans(call[1].shape[2:], options["dilation"])
        geometry = zip(size, options["stride"], reach, extra, wanted, strict=True)
        pads = _halves(
            call, [(n - 1) * s + span + more - out for n, s, span, more, out in geometry]
        )
    crops = [(before, larger(after, 0)) for before, after in pads]
    if crops == pads:
        return layers.conv_transpose(
            call[0], call[1], call[2], padding=pads, output_padding=extra, **options
        )
    # No tap reaches the cells by which the result grows, but the bias does.
    y = layers.conv_transpose(call[0], call[1], padding=crops, output_padding=extra, **options)
    y = shapes.pad(y, pad_pairs([(0, larger(-after, 0)) for _, after in pads]))
    return y if call[2] is None else y + per_channel(call[2], y)


def per_channel(operand: Any, x: Value) -> Any:
    shape = (-1, *[1] * (x.ndim - 2))
    return shapes.reshape(operand, shape) if isinstance(operand, Value) else operand.reshape(shape)


@converts("MaxPool", "AveragePool")
def _pool(call: OnnxCall) -> Value:
    x, kernel = call.x, call.need("kernel_shape")
    stride, dilation = _each_axis(call, "strides", 1), _each_axis(call, "dilations", 1)
    reach = spans(kernel, dilation)
    pads = _pads(call, reach)
    ceil_mode = bool(call.get("ceil_mode")) and _auto_pad(call) == "NOTSET"
    is_max, counts_pads = call.node.op_type == "MaxPool", bool(call.get("count_include_pad"))
    if not is_max and max(dilation) > 1:
        raise UnsupportedError("an average pool cannot be dilated")
    if all(
        before == after and not is_dynamic(after) and after <= k // 2
        for (before, after), k in zip(pads, kernel, strict=True)
    ):
        padding = [before for before, _ in pads]
        if is_max:
            return layers.max_pool(x, kernel, stride, padding, dilation, ceil_mode)
        return layers.avg_pool(x, kernel, stride, padding, ceil_mode, counts_pads)

    # Padding that torch's pools cannot express is written out, up to the end of the last window.
    written, counted = [], []
    for size, span, s, (before, after) in zip(x.shape[2:], reach, stride, pads, strict=True):
        room = size + before + after - span
        last = smaller(ceil_div(room, s), (size + before - 1) // s) if ceil_mode else room // s
        written.append((before, end := last * s + span - size - before))
        counted.append(
            (size + before + after, (0, end - after)) if counts_pads else (size, written[-1])
        )
    lowest = -math.inf if x.dtype in FLOATS else limits(x.dtype)[0]
    x = shapes.pad(x, pad_pairs(written), value=lowest if is_max else 0)
    if is_max:
        return layers.max_pool(x, kernel, stride, 0, dilation)
    ones = x.graph.constant(1, x.dtype)
    ones = shapes.expand(ones, (1, 1, *(size for size, _ in counted)))
    ones = shapes.pad(ones, pad_pairs([pair for _, pair in counted]))
    totals, counts = (
        layers.avg_pool(part, kernel, stride, divisor_override=1) for part in (x, ones)
    )
    return totals / counts


def _positions(rule: str, old: int, new: int, scale: float | None) -> AffineSteps:
    """Where in the input each output cell lies. Without a scale, the sizes give it."""
    step = 1 / scale if scale else ratio(old, new)
    half_pixel = resize.centre_to_centre(step)
    several = smaller(larger(new - 1, 0), 1)
    to_start: AffineSteps = ((ratio(several, 1), 0, "float64"),)  # for a result of one cell
    rules: dict[str, AffineSteps] = {
        "half_pixel": half_pixel,
        "half_pixel_symmetric": half_pixel,
        "pytorch_half_pixel": half_pixel + to_start * (several != 1),
        "align_corners": resize.corner_to_corner(old, new),
        "asymmetric": ((step, 0, "float64"),),
        "tf_half_pixel_for_nn": resize.centre_to_centre(step, 0.5),
    }
    if rule == "half_pixel_symmetric" and scale:
        if is_dynamic(old, new):
            raise UnsupportedError(f"{rule} with a scale needs a fixed size, and {old} is open")
        return resize.centre_to_centre(step, (old - new / scale) / 2)
    if rule not in rules:
        raise UnsupportedError(
            f"coordinate_transformation_mode is {rule!r}; choose from {', '.join(rules)}"
        )
    return rules[rule]


def _nearest(positions: AffineSteps, rule: str) -> tuple[AffineSteps, Interpolation]:
    rules: dict[str, tuple[float, Interpolation]] = {
        "round_prefer_floor": (-0.5, "ceil"),
        "round_prefer_ceil": (0.5, "floor"),
        "floor": (0, "floor"),
        "ceil": (0, "ceil"),
    }
    shift, kind = rules[arguments.choice("nearest_mode", rule, list(rules))]
    # Scales are float32, so a position that should be whole or half may only be so in float32.
    return (*positions, (1, 0, "float32"), (1, shift, "float32")), kind


def _scaled_size(size: int, scale: float | Quotient) -> tuple[int, float | None]:
    """Runtimes multiply in float32, but that must not change the size of an axis left alone."""
    if isinstance(scale, Quotient):
        raise UnsupportedError("a scale depends on an open size; give Resize its sizes instead")
    with np.errstate(over="raise"):
        if not 0 < scale < math.inf:
            raise GraphError(f"a scale is {scale}; it must be positive")
        return size if scale == 1 else scaled(size, scale, "float32"), scale


def _sizes_and_scales(call: OnnxCall, old: Sequence[int]) -> list[tuple[int, float | None]]:
    sizes = call.get("sizes", None, 3)
    if not sizes:
        scales = call.need("scales", 2 if call.opset > 10 else 1)
        return [_scaled_size(n, s) for n, s in zip(old, scales, strict=True)]
    if any(can_prove(size < 1) for size in sizes):
        raise GraphError(f"the sizes are {sizes}; they must be positive")
    if (policy := call.get("keep_aspect_ratio_policy", "stretch")) == "stretch":
        return [
            (new, None if is_dynamic(new, n) else new / n)
            for new, n in zip(sizes, old, strict=True)
        ]
    if is_dynamic(*sizes, *old):
        raise UnsupportedError(f"keep_aspect_ratio_policy needs fixed sizes, not {tuple(old)}")
    scales = [new / n for new, n in zip(sizes, old, strict=True)]
    scale = min(scales) if policy == "not_larger" else max(scales)
    return [(int(scale * n + 0.5), scale) for n in old]


@converts("Resize", "Upsample")
def _resize(call: OnnxCall) -> Value:
    x, is_old = call.x, call.opset < 11
    dtype = x.dtype
    mode = arguments.choice("mode", call.get("mode", "nearest"), ("nearest", *resize.FILTERS))
    rule = call.get("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel")
    if call.get("height_scale") is not None:
        dims, scales = [2, 3], [call.get("height_scale"), call.get("width_scale")]
        targets = [_scaled_size(n, s) for n, s in zip(x.shape[2:], scales, strict=True)]
    else:
        dims = [arguments.axis(dim, x.ndim) for dim in call.get("axes") or range(x.ndim)]
        targets = _sizes_and_scales(call, [x.shape[dim] for dim in dims])
    for dim, (new, scale) in sorted(zip(dims, targets, strict=True), reverse=True):
        positions = _positions(rule, x.shape[dim], new, scale)
        if new == x.shape[dim] and scale in (1, None):
            continue
        if mode == "nearest":
            default = (
                "round_prefer_floor" if not is_old else "floor" if (scale or 1) >= 1 else "ceil"
            )
            x = resize.resample(
                x, dim, new, *_nearest(positions, call.get("nearest_mode", default))
            )
            continue
        kind, size = resize.FILTERS[mode], x.shape[dim]
        x = x if x.dtype in FLOATS else functions.cast(x, "float64")
        cubic = call.get("cubic_coeff_a", -0.75), bool(call.get("exclude_outside"))
        if call.get("antialias") and (scale < 1 if scale else not can_prove(new >= size)):
            widening = 1 / scale if scale else ratio(size, new)
            x = resize.antialiased(x, dim, new, positions, kind, *cubic, widening)
        else:
            x = resize.resample(x, dim, new, positions, kind, *cubic)
    return x if x.dtype == dtype else logic.saturated(logic.round(x), dtype)
