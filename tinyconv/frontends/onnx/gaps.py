"""Fills the gaps of `onnx.reference`, for constant nodes that no converter takes.

It lacks some old ops, gives others their newest meaning, and rounds large integers in a few. Such a
node is either restated as one that the library does know, or computed here with NumPy.
"""

from __future__ import annotations

import math
from itertools import product

import numpy as np

from tinyconv.frontends.onnx.call import OnnxCall
from tinyconv.frontends.onnx.model import op_type
from tinyconv.frontends.onnx.protos import AttributeProto, NodeProto
from tinyconv.ir.evaluate import Array
from tinyconv.ir.sizes import ceil_div

# Maps an op to the standard op that means the same, and the first opset in which that is so.
EQUIVALENTS = {
    "Scatter": ("ScatterElements", 11),
    "DequantizeLinear": ("DequantizeLinear", 19),
    "com.microsoft.DequantizeLinear": ("DequantizeLinear", 21),
    "com.microsoft.QuantizeLinear": ("QuantizeLinear", 21),
    "com.microsoft.Gelu": ("Gelu", 20),
    "com.microsoft.Trilu": ("Trilu", 14),
}


def restated(node: NodeProto, opset: int) -> tuple[NodeProto, int]:
    """Returns a node and an opset at which `onnx.reference` computes what `node` means."""
    replacement = NodeProto()
    replacement.CopyFrom(node)
    if op_type(node) in EQUIVALENTS:
        replacement.op_type, first_opset = EQUIVALENTS[op_type(node)]
        replacement.domain = ""
        return replacement, max(opset, first_opset)
    if op_type(node) == "RoiAlign" and opset < 16:  # That opset changed the default.
        replacement.attribute.add(
            name="coordinate_transformation_mode",
            type=AttributeProto.STRING,
            s=b"output_half_pixel",
        )
        return replacement, 16
    return node, opset


def integer_range(call: OnnxCall) -> Array:
    """Computes Range on integers. It counts the steps exactly, where NumPy divides in float64."""
    start, limit, delta = call.inputs
    count = max(ceil_div(limit.item() - start.item(), delta.item()), 0)
    return np.asarray(start.reshape(()) + delta.reshape(()) * np.arange(count, dtype=start.dtype))


def _bins(first: int, last: int, count: int) -> list[slice]:
    """Cuts the positions `first` to `last` into `count` bins, which overlap if they must."""
    width = np.float32(max(last - first + 1, 1)) / np.float32(count)
    edges = width * np.arange(count + 1, dtype=np.float32)
    return [
        slice(max(first + math.floor(edges[n]), 0), max(first + math.ceil(edges[n + 1]), 0))
        for n in range(count)
    ]


def max_roi_pool(call: OnnxCall) -> Array:
    """Computes MaxRoiPool: the maximum in each bin of each region, or 0 for an empty bin."""
    x, regions = call.inputs
    height, width = call.need("pooled_shape")
    result = np.zeros((len(regions), x.shape[1], height, width), x.dtype)
    for number, region in enumerate(regions):
        # A region is (batch item, left, top, right, bottom). Halves round away from zero.
        corners = region[1:] * np.float32(call.get("spatial_scale", 1.0))
        left, top, right, bottom = map(int, corners + np.copysign(0.5, corners))
        rows, columns = _bins(top, bottom, height), _bins(left, right, width)
        for row, column in product(range(height), range(width)):
            window = x[int(region[0]), :, rows[row], columns[column]]
            if window.size:
                result[number, :, row, column] = window.max((1, 2))
    return result
