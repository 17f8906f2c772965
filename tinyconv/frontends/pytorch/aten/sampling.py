"""Converts torchvision's ops that sample an image at positions that the data gives."""

from __future__ import annotations

from tinyconv.frontends.builder import roi, sampling
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.pytorch.aten.registry import converts


@converts("torchvision::roi_align")
def _roi_align(
    x: Operand, boxes: Operand, scale: float, height: int, width: int, ratio: int, aligned: bool
) -> Value:
    return roi.roi_align(x, boxes, (height, width), scale, ratio, aligned)


@converts("torchvision::roi_pool")
def _roi_pool(x: Operand, boxes: Operand, scale: float, height: int, width: int) -> tuple[Value]:
    return (roi.roi_pool(x, boxes, (height, width), scale),)


@converts("torchvision::deform_conv2d")
def _deform_conv(
    x: Operand,
    weight: Operand,
    offset: Operand,
    mask: Operand,
    bias: Operand,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
) -> Value:
    geometry = (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    return sampling.deform_conv(x, offset, weight, bias, *geometry, mask if use_mask else None)
