"""Converts the ops of quantised ONNX models.

An op on quantised integers becomes its float op, between a dequantisation and a quantisation:

    QLinearConv(x, w)   ->   quantize(conv(dequantize(x), dequantize(w)))

The pass `fold_quantization` later turns that pattern back into integer arithmetic. These ops list
each quantised operand as three inputs in a row: its integers, its scale and its zero point.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tinyconv.errors import UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, logic, matrices, reducing, shapes
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.builder.operands import as_value, building
from tinyconv.frontends.builder.quantizing import dequantize_linear, quantize_linear
from tinyconv.frontends.onnx.call import CONVERTERS, OnnxCall, converts
from tinyconv.frontends.onnx.protos import TensorProto, dtype_of
from tinyconv.ir import ops
from tinyconv.ir.dtypes import BYTES, INTEGERS, holds, real
from tinyconv.ir.ops.requirements import all_equal
from tinyconv.ir.sizes import ceil_div

MICROSOFT = "com.microsoft."


def is_weight(operand: Any) -> bool:
    """Tells whether a constant is a quantised weight, which must stay bytes for the passes."""
    return operand.ndim > 1 and str(operand.dtype) in BYTES


def _for_each_element(call: OnnxCall, position: int) -> Value:
    """Repeats a scale or a zero point that has an entry for each block along the node's axis."""
    x, blocks, size = call.x, call.value(position), call.need("block_size")
    dim = arguments.axis(call.get("axis", 1), x.ndim)
    shape = [ceil_div(n, size) if axis == dim else n for axis, n in enumerate(x.shape)]
    call.graph.require(
        [blocks.ndim == x.ndim, *all_equal(blocks.shape, shape)],
        f"blocks of {size} need parameters of shape {tuple(shape)}, and not {blocks.shape}",
    )
    before, after = shape[: dim + 1], shape[dim + 1 :]
    repeated = shapes.expand(shapes.unsqueeze(blocks, dim + 1), (*before, size, *after))
    return shapes.slice(shapes.flatten(repeated, dim, dim + 1), dim, 0, x.shape[dim])


def _by_blocks(function: str, call: OnnxCall, x: Value, codes: Any) -> Value:
    """Applies a quantising op whose parameters differ by block. `codes` is the integers' dtype."""
    scale = functions.soft_cast(_for_each_element(call, 1), real(x.dtype))
    zero = call.graph.constant(0, codes) if call[2] is None else _for_each_element(call, 2)
    if zero.dtype not in INTEGERS or not holds("int32", zero.dtype):
        raise UnsupportedError(f"the zero point is {zero.dtype}; it must be an integer")
    with building(function, None, x=x) as (step, _):
        return step.add(ops.Elementwise(function), x, scale, zero)


def _quantized(x: Value, scale: Any, zero: Any, axis: int = 1, dtype: Any = "uint8") -> Value:
    """Quantises x to the dtype of the zero point, or to `dtype` if there is none."""
    dtype = dtype if zero is None else zero.dtype
    return quantize_linear(x, scale, 0 if zero is None else zero, dtype, axis)


def _dequantized_input(call: OnnxCall, first: int, axis: int = 1, dtype: Any = "float32") -> Value:
    """Dequantises the input at `first`, which its scale and zero point follow."""
    x, scale, zero = (call[first + n] for n in range(3))
    return dequantize_linear(
        as_value(call.graph, x), scale, 0 if zero is None else zero, dtype, axis
    )


@converts("QuantizeLinear", f"{MICROSOFT}QuantizeLinear")
def _quantize(call: OnnxCall) -> Value:
    dtype = dtype_of(call.get("output_dtype") or TensorProto.UINT8)
    if call.get("block_size"):
        return _by_blocks("quantize_linear", call, functions.soft_cast(call.x, "float32"), dtype)
    return _quantized(call.x, call[1], call[2], call.get("axis", 1), dtype)


@converts("DequantizeLinear", f"{MICROSOFT}DequantizeLinear")
def _dequantize(call: OnnxCall) -> Value:
    output_dtype = call.get("output_dtype")
    dtype = dtype_of(output_dtype) if output_dtype else call[1].dtype
    if call.get("block_size"):
        wide = _by_blocks("dequantize_linear", call, call.x, call.x.dtype)
        return functions.soft_cast(wide, arguments.dtype(dtype))
    return _dequantized_input(call, 0, call.get("axis", 1), dtype)


@converts("DynamicQuantizeLinear")
def _quantize_dynamically(call: OnnxCall) -> tuple[Value, ...]:
    """Quantises x to uint8 by its own range, widened to hold 0. Returns the parameters too."""
    low = functions.clip(reducing.amin(call.x), max=0)
    span = functions.clip(reducing.amax(call.x), 0) - low
    scale = functions.where(span > 0, span / 255, 1.0)
    zero = quantize_linear(-low, scale)
    return quantize_linear(call.x, scale, zero), scale, zero


def _convert_as(op_type: str, call: OnnxCall, *operands: Any) -> Value:
    """Runs the converter of a standard op on other operands, with this node's attributes."""
    result: Value = CONVERTERS[op_type](replace(call, inputs=list(operands)))
    return result


def _bias(call: OnnxCall, bias: Any, x_scale: Any, weight_scale: Any) -> Value | None:
    """Dequantises an int32 bias, whose scale is the product of the operands' scales."""
    if bias is None:
        return None
    return dequantize_linear(as_value(call.graph, bias), x_scale * weight_scale, axis=-1)


@converts("QLinearConv", f"{MICROSOFT}QLinearConvTranspose")
def _conv(call: OnnxCall) -> Value:
    op_type = call.node.op_type.removeprefix("QLinear")
    x_scale, weight_scale, y_scale, y_zero, bias = (call[n] for n in (1, 4, 6, 7, 8))
    output_channel_axis = 0 if op_type == "Conv" else 1
    x = _dequantized_input(call, 0)
    weight = _dequantized_input(call, 3, output_channel_axis)
    y = _convert_as(op_type, call, x, weight, _bias(call, bias, x_scale, weight_scale))
    return _quantized(y, y_scale, y_zero)


@converts("QLinearMatMul")
def _matmul(call: OnnxCall) -> Value:
    x = _dequantized_input(call, 0, axis=-2)
    weight = _dequantized_input(call, 3, axis=-1)
    return _quantized(matrices.matmul(x, weight), scale=call[6], zero=call[7], axis=-2)


@converts(f"{MICROSOFT}QGemm")
def _gemm(call: OnnxCall) -> Value:
    """Converts QGemm, whose result stays a float if it has no scale."""
    x_scale, weight_scale, bias, y_scale, y_zero = (call[n] for n in (1, 4, 6, 7, 8))
    weight = _dequantized_input(call, 3, axis=0 if call.get("transB") else 1)
    bias = _bias(call, bias, x_scale * np.float32(call.get("alpha", 1.0)), weight_scale)
    y = _convert_as("Gemm", call, _dequantized_input(call, 0), weight, bias)
    return y if y_scale is None else _quantized(y, y_scale, y_zero)


def _with_one_operand(op_type: str, call: OnnxCall) -> Value:
    """Converts ONNX Runtime's quantised form of the standard unary op `op_type`."""
    if call.get("channels_last"):
        raise UnsupportedError("channels_last is not supported; save the model without that")
    y = _convert_as(
        op_type, replace(call, opset=call.get("opset", call.opset)), _dequantized_input(call, 0)
    )
    return _quantized(y, scale=call[3], zero=call[4], dtype=call[0].dtype)


for _op_type in ("GlobalAveragePool", "AveragePool", "Sigmoid", "LeakyRelu", "Softmax"):
    converts(f"{MICROSOFT}QLinear{_op_type}")(partial(_with_one_operand, _op_type))


@converts(f"{MICROSOFT}QLinearAdd", f"{MICROSOFT}QLinearMul")
def _with_two_operands(call: OnnxCall) -> Value:
    function = functions.add if call.node.op_type == "QLinearAdd" else functions.mul
    y = function(_dequantized_input(call, 0), _dequantized_input(call, 3))
    return _quantized(y, scale=call[6], zero=call[7], dtype=call[0].dtype)


@converts(f"{MICROSOFT}QLinearConcat")
def _concat(call: OnnxCall) -> Value:
    parts = [_dequantized_input(call, n) for n in range(2, len(call.inputs), 3)]
    return _quantized(shapes.concat(parts, call.need("axis")), scale=call[0], zero=call[1])


@converts("ConvInteger", "MatMulInteger")
def _with_integer_sums(call: OnnxCall) -> Value:
    """Converts a product of integers less their zero points, which gives int32 sums.

    It computes in float64, which holds the sums exactly. The int8 kernels are of no use here,
    since the zero points are mostly known only at run time.
    """
    if call.node.op_type == "ConvInteger":
        op_type, zero_point_axes = "Conv", (1, 0)
    else:
        op_type, zero_point_axes = "MatMul", (-2, -1)
    operands = []
    for position, axis in enumerate(zero_point_axes):
        zero = 0 if call[position + 2] is None else call[position + 2]
        operands.append(dequantize_linear(call.value(position), 1, zero, "float64", axis))
    sums = logic.round(_convert_as(op_type, call, *operands))
    # Going through int64 makes a sum that overflows wrap round.
    return functions.cast(functions.cast(sums, "int64"), "int32")
