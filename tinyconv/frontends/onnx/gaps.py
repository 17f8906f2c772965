"""Fills the gaps of `onnx.reference`, for constant nodes that no converter takes.

It lacks some old ops, gives others their newest meaning, and rounds large integers in a few. Such a
node is either restated as one that the library does know, or computed here with NumPy.
"""

from __future__ import annotations

import numpy as np

from tinyconv.frontends.onnx.call import OnnxCall
from tinyconv.frontends.onnx.model import op_type
from tinyconv.frontends.onnx.protos import NodeProto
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
    return node, opset


def integer_range(call: OnnxCall) -> Array:
    """Computes Range on integers. It counts the steps exactly, where NumPy divides in float64."""
    start, limit, delta = call.inputs
    count = max(ceil_div(limit.item() - start.item(), delta.item()), 0)
    return np.asarray(start.reshape(()) + delta.reshape(()) * np.arange(count, dtype=start.dtype))
