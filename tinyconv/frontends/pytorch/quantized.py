"""Converts torch's fake quantisation, and the quantising ops that its PT2E workflow inserts.

Each op has a per-channel form, and a per-tensor form that lacks the `axis` argument. `zero` is the
zero point, and `low` and `high` bound the quantised integers.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from tinyconv.errors import UnsupportedError
from tinyconv.frontends.builder import functions
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.builder.quantizing import dequantize_linear, quantize_linear
from tinyconv.frontends.pytorch.aten.registry import AtenConverter, converts
from tinyconv.ir.dtypes import DType, limits


def _quantize(x: Value, scale: Any, zero: Any, axis: Any, low: int, high: int, dtype: Any) -> Value:
    integers = quantize_linear(x, scale, zero, dtype, axis)
    return (
        integers if (low, high) == limits(integers.dtype) else functions.clip(integers, low, high)
    )


def _dequantize(
    x: Value, scale: Any, zero: Any, axis: Any, *_: Any, out_dtype: Any = None
) -> Value:
    return dequantize_linear(x, scale, 0 if zero is None else zero, out_dtype, axis)


def _fake_quantize(x: Value, scale: Any, zero: Any, axis: Any, low: int, high: int) -> Value:
    """Rounds x to the nearest quantised value, by quantising it to bytes and back."""
    dtype: DType = "int8" if low < 0 else "uint8"
    lowest, highest = limits(dtype)
    if low < lowest or high > highest:
        raise UnsupportedError(f"steps from {low} to {high} do not fit in a byte")
    integers = _quantize(x, scale, zero, axis, low, high, dtype)
    return dequantize_linear(integers, scale, zero, x.dtype, axis)


def _per_tensor(function: Any, x: Value, scale: Any, zero: Any, *rest: Any, **options: Any) -> Any:
    """Calls a per-channel converter with no axis."""
    return function(x, scale, zero, None, *rest, **options)


QUANTIZING: dict[str, AtenConverter] = {
    "quantized_decomposed::quantize_per_{}": _quantize,
    "quantized_decomposed::dequantize_per_{}": _dequantize,
    "fake_quantize_per_{}_affine": _fake_quantize,
}
for _name, _function in QUANTIZING.items():
    converts(_name.format("channel"))(_function)
    converts(_name.format("tensor"))(partial(_per_tensor, _function))
