"""Converts the ONNX ops that sample an image at positions that the data gives."""

from __future__ import annotations

import math

from tinyconv.errors import GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import roi, sampling
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.onnx.call import OnnxCall, converts
from tinyconv.frontends.onnx.windows import conv_options, explicit_pads
from tinyconv.ir.ops.requirements import equal


@converts("RoiAlign")
def _roi_align(call: OnnxCall) -> Value:
    name = "coordinate_transformation_mode"
    default = "half_pixel" if call.opset >= 16 else "output_half_pixel"
    coordinates = arguments.choice(
        name, call.get(name, default), ("half_pixel", "output_half_pixel")
    )
    mode = arguments.choice("mode", call.get("mode", "avg"), ("avg", "max"))
    return roi.align_boxes(
        call.x,
        roi.Boxes(call.value(1), call.value(2)),
        (call.get("output_height", 1), call.get("output_width", 1)),
        call.get("spatial_scale", 1.0),
        call.get("sampling_ratio", 0),
        aligned=coordinates == "half_pixel",
        combine="add" if mode == "avg" else "max",
    )


@converts("MaxRoiPool")
def _max_roi_pool(call: OnnxCall) -> Value:
    bins = call.need("pooled_shape")
    return roi.roi_pool(call.x, call.value(1), bins, call.get("spatial_scale", 1.0))


@converts("DeformConv")
def _deform_conv(call: OnnxCall) -> Value:
    x, weight, offset = call.x, call[1], call[2]
    options = conv_options(call)
    groups = options.pop("groups")
    x.graph.require(
        equal(x.shape[1], groups * weight.shape[1]),
        f"group is {groups}, but x is {x.shape} and the weight {weight.shape}",
    )
    offset_groups = call.get("offset_group", 1)
    if offset.shape[1] != offset_groups * math.prod(weight.shape[2:]) * (x.ndim - 2):
        raise GraphError(f"offset_group is {offset_groups}, but the offsets are {offset.shape}")
    pads = explicit_pads(call)
    return sampling.deform_conv(x, offset, weight, call[3], padding=pads, mask=call[4], **options)
