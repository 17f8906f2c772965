"""Converters for torch's fake quantisation, and for the quantising ops of PT2E."""

from __future__ import annotations

from functools import partial
from typing import Any

from tinyconv.errors import UnsupportedError
from tinyconv.frontends.builder import functions
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.builder.quantizing import dequantize_linear, quantize_linear
from tinyconv.frontends.pytorch.aten.registry import AtenConverter, converts
from tinyconv.ir.dtypes import limits


def _quantize(x: Value, scale: Any, zero: Any, axis: Any, low: int, high: int, dtype: Any) -> Value:
    cells = quantize_linear(x, scale, zero, dtype, axis)
    return cells if (low, high) == limits(cells.dtype) else functions.clip(cells, low, high)


def _dequantize(
    x: Value, scale: Any, zero: Any, axis: Any, *_: Any, out_dtype: Any = None
) -> Value:
    return dequantize_linear(x, scale, 0 if zero is None else zero, out_dtype, axis)


def _fake_quantize(x: Value, scale: Any, zero: Any, axis: Any, low: int, high: int) -> Value:
    if low < -128 or high - min(low, 0) > 255 or (low < 0 and high > 127):
        raise UnsupportedError(f"steps from {low} to {high} do not fit in a byte")
    cells = _quantize(x, scale, zero, axis, low, high, "int8" if low < 0 else "uint8")
    return dequantize_linear(cells, scale, zero, x.dtype, axis)


def _per_tensor(function: Any, x: Value, scale: Any, zero: Any, *rest: Any, **options: Any) -> Any:
    return function(x, scale, zero, None, *rest, **options)


QUANTIZING: dict[str, AtenConverter] = {
    "quantized_decomposed::quantize_per_{}": _quantize,
    "quantized_decomposed::dequantize_per_{}": _dequantize,
    "fake_quantize_per_{}_affine": _fake_quantize,
}
for _name, _function in QUANTIZING.items():
    converts(_name.format("channel"))(_function)
    converts(_name.format("tensor"))(partial(_per_tensor, _function))
