"""Converters for quantised files. An op on integers is its float op between the quantising two."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx

from tinyconv.errors import UnsupportedError
from tinyconv.frontends.builder import functions, logic, reductions, shapes
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.builder.operands import as_value
from tinyconv.frontends.builder.quantizing import dequantize_linear, quantize_linear
from tinyconv.frontends.onnx.call import CONVERTERS, OnnxCall, converts
from tinyconv.ir.dtypes import BYTES

MICROSOFT = "com.microsoft."


def is_weight(operand: Any) -> bool:
    """One that stays bytes, for `fold_quantization` to find."""
    return operand.ndim > 1 and str(operand.dtype) in BYTES


def _check_unblocked(call: OnnxCall) -> None:
    if call.get("block_size"):
        raise UnsupportedError("a scale for each block is not supported; use one for each channel")


def _quantized(x: Value, scale: Any, zero: Any, axis: int = 1, dtype: Any = "uint8") -> Value:
    dtype = dtype if zero is None else zero.dtype
    return quantize_linear(x, scale, 0 if zero is None else zero, dtype, axis)


def _real(call: OnnxCall, first: int, axis: int = 1, dtype: Any = "float32") -> Value:
    """Dequantises the input at `first`, which its scale and zero point follow."""
    x, scale, zero = (call[first + n] for n in range(3))
    return dequantize_linear(
        as_value(call.graph, x), scale, 0 if zero is None else zero, dtype, axis
    )


@converts("QuantizeLinear", f"{MICROSOFT}QuantizeLinear")
def _quantize(call: OnnxCall) -> Value:
    _check_unblocked(call)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(call.get("output_dtype") or onnx.TensorProto.UINT8)
    return _quantized(call.x, call[1], call[2], call.get("axis", 1), dtype)


@converts("DequantizeLinear", f"{MICROSOFT}DequantizeLinear")
def _dequantize(call: OnnxCall) -> Value:
    _check_unblocked(call)
    wanted = call.get("output_dtype")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(wanted) if wanted else call[1].dtype
    return _real(call, 0, call.get("axis", 1), dtype)


@converts("DynamicQuantizeLinear")
def _quantize_dynamically(call: OnnxCall) -> tuple[Value, ...]:
    low = functions.clip(reductions.amin(call.x), max=0)
    span = functions.clip(reductions.amax(call.x), 0) - low
    scale = functions.where(span > 0, span / 255, 1.0)
    zero = quantize_linear(-low, scale)
    return quantize_linear(call.x, scale, zero), scale, zero


def _as(kind: str, call: OnnxCall, *operands: Any) -> Value:
    """What the standard op makes of other operands, with this node's attributes."""
    result: Value = CONVERTERS[kind](replace(call, inputs=list(operands)))
    return result


def _bias(call: OnnxCall, bias: Any, x_scale: Any, weight_scale: Any) -> Value | None:
    if bias is None:
        return None
    return dequantize_linear(as_value(call.graph, bias), x_scale * weight_scale, axis=-1)


@converts("QLinearConv", f"{MICROSOFT}QLinearConvTranspose")
def _conv(call: OnnxCall) -> Value:
    kind = call.node.op_type.removeprefix("QLinear")
    x, weight = _real(call, 0), _real(call, 3, int(kind != "Conv"))
    y = _as(kind, call, x, weight, _bias(call, call[8], call[1], call[4]))
    return _quantized(y, call[6], call[7])


@converts("QLinearMatMul")
def _matmul(call: OnnxCall) -> Value:
    x, weight = _real(call, 0, -2), _real(call, 3, -1)
    return _quantized(reductions.matmul(x, weight), call[6], call[7], -2)


@converts(f"{MICROSOFT}QGemm")
def _gemm(call: OnnxCall) -> Value:
    weight = _real(call, 3, 1 - call.get("transB", 0))
    bias = _bias(call, call[6], call[1] * np.float32(call.get("alpha", 1.0)), call[4])
    y = _as("Gemm", call, _real(call, 0), weight, bias)
    return y if call[7] is None else _quantized(y, call[7], call[8])


def _with_one_operand(kind: str, call: OnnxCall) -> Value:
    if call.get("channels_last"):
        raise UnsupportedError("channels_last is not supported; save the model without that")
    y = _as(kind, replace(call, opset=call.get("opset", call.opset)), _real(call, 0))
    return _quantized(y, call[3], call[4], dtype=call[0].dtype)


for _kind in ("GlobalAveragePool", "AveragePool", "Sigmoid", "LeakyRelu", "Softmax"):
    converts(f"{MICROSOFT}QLinear{_kind}")(partial(_with_one_operand, _kind))


@converts(f"{MICROSOFT}QLinearAdd", f"{MICROSOFT}QLinearMul")
def _with_two_operands(call: OnnxCall) -> Value:
    function = functions.add if call.node.op_type == "QLinearAdd" else functions.mul
    y = function(_real(call, 0), _real(call, 3))
    return _quantized(y, call[6], call[7], dtype=call[0].dtype)


@converts(f"{MICROSOFT}QLinearConcat")
def _concat(call: OnnxCall) -> Value:
    parts = [_real(call, n) for n in range(2, len(call.inputs), 3)]
    return _quantized(shapes.concat(parts, call.need("axis")), call[0], call[1])


@converts("ConvInteger", "MatMulInteger")
def _with_integer_sums(call: OnnxCall) -> Value:
    """In float64, which holds them exactly. Their zero points are mostly known only in a call."""
    is_conv = call.node.op_type == "ConvInteger"
    operands = (
        dequantize_linear(as_value(call.graph, x), 1, 0 if zero is None else zero, "float64", axis)
        for x, zero, axis in zip(
            call.inputs, (call[2], call[3]), (1, 0) if is_conv else (-2, -1), strict=False
        )
    )
    sums = _as("Conv" if is_conv else "MatMul", call, *operands)
    return functions.cast(functions.cast(logic.round(sums), "int64"), "int32")  # to wrap round
