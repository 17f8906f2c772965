"""Converters for torch's recurrent layers, running sums, rankings and sampling."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from tinyconv.errors import UnsupportedError
from tinyconv.frontends.builder import functions, lookups, recurrent, sampling, shapes
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.pytorch.aten import converts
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
