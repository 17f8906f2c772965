"""Converters for ONNX's recurrent layers, running sums, rankings and sampling."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinyconv.errors import UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, lookups, recurrent, sampling, shapes
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.onnx.call import OnnxCall, converts
from tinyconv.ir.ops.recurrence import Cell

# For each, where torch's gates are among its own, and its usual activations.
RECURRENT = {
    "RNN": ([0], ["tanh"]),
    "GRU": ([1, 0, 2], ["sigmoid", "tanh"]),
    "LSTM": ([0, 2, 3, 1], ["sigmoid", "tanh", "tanh"]),
}


def _cell(call: OnnxCall, directions: int) -> Cell:
    kind = call.node.op_type
    usual = RECURRENT[kind][1] * directions
    activations = [name.decode().lower() for name in call.get("activations", [])] or usual
    lengths = call[4]
    unusual = {
        "clip": call.get("clip") is not None,
        "input_forget": call.get("input_forget"),
        "peephole weights": isinstance(call[7], Value) or np.any(call[7]),
        "sequence_lens": isinstance(lengths, Value)
        or (lengths is not None and set(lengths.tolist()) != {call.x.shape[call.get("layout", 0)]}),
        "its activations": activations[: len(usual)] != usual and {*activations} != {"relu"},
    }
    if refused := [name for name, is_used in unusual.items() if is_used]:
        raise UnsupportedError(f"a recurrent layer with {refused[0]} is not supported")
    if kind == "RNN":
        return "relu" if "relu" in activations else "tanh"
    if "relu" in activations:
        raise UnsupportedError("a recurrent layer with its activations is not supported")
    is_usual_gru = call.get("linear_before_reset")
    return "lstm" if kind == "LSTM" else "gru" if is_usual_gru else "gru_reset_first"


@converts(*RECURRENT)
def _recurrent(call: OnnxCall) -> list[Value]:
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    reverses = ways[arguments.choice("direction", call.get("direction", "forward"), list(ways))]
    cell, size, is_batch_first = _cell(call, len(reverses)), call[2].shape[2], call.get("layout")
    rows = (np.array(RECURRENT[call.node.op_type][0])[:, None] * size + np.arange(size)).ravel()
    x, results = call.x if is_batch_first else shapes.transpose(call.x, 0, 1), []
    for way, reverse in enumerate(reverses):
        biases = [None if call[3] is None else call[3][way][rows + n * len(rows)] for n in (0, 1)]
        starts = [
            None if start is None else start[:, way] if is_batch_first else start[way]
            for start in (call[5], call[6])[: 1 + (cell == "lstm")]
        ]
        weights = call[1][way][rows], call[2][way][rows], *biases
        results.append(recurrent.recur(cell, x, weights, starts, reverse))
    outputs, *states = zip(*results, strict=True)
    y = shapes.stack(outputs, 2)
    y = y if is_batch_first else shapes.permute(y, (1, 2, 0, 3))
    return [y, *(shapes.stack(own, int(bool(is_batch_first))) for own in states)]


@converts("CumSum")
def _cumsum(call: OnnxCall) -> Value:
    x, dim = call.x, arguments.axis(np.ravel(call.need("axis", 1))[0], call.x.ndim)
    x = shapes.flip(x, dim) if call.get("reverse") else x
    if call.get("exclusive"):
        x = shapes.slice(shapes.pad(x, [0, 0] * (x.ndim - 1 - dim) + [1, 0]), dim, 0, -1)
    sums = functions.like(recurrent.cumsum(x, dim), x.dtype)
    return shapes.flip(sums, dim) if call.get("reverse") else sums


@converts("TopK")
def _topk(call: OnnxCall) -> Any:
    count = call.need("k", 1)
    count = count[0] if isinstance(count, list) else count
    return lookups.topk(call.x, count, call.get("axis", -1), call.get("largest", 1))


@converts("GridSample")
def _grid_sample(call: OnnxCall) -> Value:
    options = call.get("mode", "linear"), call.get("padding_mode", "zeros")
    return sampling.grid_sample(call.x, call.value(1), *options, call.get("align_corners"))
