"""Converters for torch's recurrent layers, running sums, rankings, sampling and quantising."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from tinyconv.errors import UnsupportedError
from tinyconv.frontends.builder import functions, lookups, recurrent, sampling, shapes
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.builder.quantizing import dequantize_linear, quantize_linear
from tinyconv.frontends.pytorch.aten import Converter, converts
from tinyconv.ir.dtypes import limits
from tinyconv.ir.ops.recurrence import Cell


def _layers(
    cell: Cell,
    x: Value,
    start: Any,
    weights: Sequence[Any],
    has_biases: bool,
    count: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Value, ...]:
    if not isinstance(has_biases, bool):
        raise UnsupportedError("packed sequences are not supported; pad them to one length")
    if train and dropout and count > 1:
        raise UnsupportedError("dropout is in training mode; call .eval() on the module first")
    each, ways = 4 if has_biases else 2, 1 + bidirectional
    if len(weights) != each * count * ways:
        raise UnsupportedError("proj_size is not supported")
    x, finals = x if batch_first else shapes.transpose(x, 0, 1), []
    for layer in range(count):
        outputs = []
        for number in range(layer * ways, (layer + 1) * ways):
            own = [*weights[number * each : (number + 1) * each], None, None][:4]
            starts = [state[number] for state in (start if cell == "lstm" else [start])]
            y, *last = recurrent.recur(cell, x, own, starts, reverse=number % ways == 1)
            outputs.append(y)
            finals.append(last)
        x = shapes.concat(outputs, 2) if bidirectional else y
    x = x if batch_first else shapes.transpose(x, 0, 1)
    return x, *map(shapes.stack, zip(*finals, strict=True))


CELLS: dict[str, Cell] = {"lstm": "lstm", "gru": "gru", "rnn_tanh": "tanh", "rnn_relu": "relu"}
for _name, _cell in CELLS.items():
    converts(_name)(partial(_layers, _cell))


@converts("tinyconv::recurrent")
def _whole_layers(name: str, x: Value, starts: Any, *rest: Any) -> tuple[Value, ...]:
    return _layers(CELLS[name], x, starts if name == "lstm" else starts[0], *rest)


@converts("cumsum")
def _cumsum(x: Value, dim: int, dtype: Any = None) -> Value:
    return recurrent.cumsum(x if dtype is None else functions.as_dtype(x, dtype), dim)


@converts("topk")
def _topk(x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if not x.ndim:
        return [shapes.reshape(part, ()) for part in lookups.topk(shapes.flatten(x), 1)]
    return lookups.topk(x, k, dim, largest)


@converts("sort")
def _sort(x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    return _topk(x, x.shape[dim] if x.ndim else 1, dim, descending)


@converts("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def _grid_sampler(x: Any, grid: Any, mode: int, padding: int, align_corners: bool) -> Value:
    names = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]
    return sampling.grid_sample(x, grid, *names, align_corners)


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


QUANTIZING: dict[str, Converter] = {
    "quantized_decomposed::quantize_per_{}": _quantize,
    "quantized_decomposed::dequantize_per_{}": _dequantize,
    "fake_quantize_per_{}_affine": _fake_quantize,
}
for _name, _function in QUANTIZING.items():
    converts(_name.format("channel"))(_function)
    converts(_name.format("tensor"))(partial(_per_tensor, _function))
