"""Converts ONNX's recurrent layers and sampling."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinyconv.errors import UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import recurrent, sampling, shapes
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.onnx.call import OnnxCall, converts
from tinyconv.ir.ops.recurrence import Cell

# ONNX stacks a layer's gates in another order than torch. This is the place of each of torch's.
GATE_ORDER = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}
DEFAULT_ACTIVATIONS = {
    "RNN": ["tanh"],
    "GRU": ["sigmoid", "tanh"],
    "LSTM": ["sigmoid", "tanh", "tanh"],
}
# For each value of `direction`, this says whether each pass over the sequence runs backwards.
RUNS_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _refuse_unusual_options(call: OnnxCall) -> None:
    """Raises if a recurrent layer uses a feature that no cell of tinyconv's has."""
    lengths, peepholes = call[4], call[7]
    if lengths is None:
        has_short_sequences = False
    elif isinstance(lengths, Value):
        has_short_sequences = True
    else:
        time_axis = call.get("layout", 0)
        has_short_sequences = set(lengths.tolist()) != {call.x.shape[time_axis]}
    options = {
        "clip": call.get("clip") is not None,
        "input_forget": call.get("input_forget"),
        "peephole weights": isinstance(peepholes, Value) or np.any(peepholes),
        "sequence_lens": has_short_sequences,
    }
    for name, is_used in options.items():
        if is_used:
            raise UnsupportedError(f"a recurrent layer with {name} is not supported")


def _cell(call: OnnxCall, directions: int) -> Cell:
    """Returns the kind of cell that a recurrent layer's op and activations ask for."""
    op_type = call.node.op_type
    defaults = DEFAULT_ACTIVATIONS[op_type] * directions
    activations = [name.decode().lower() for name in call.get("activations", [])] or defaults
    has_defaults = activations[: len(defaults)] == defaults
    if op_type == "RNN" and (has_defaults or set(activations) == {"relu"}):
        return "relu" if "relu" in activations else "tanh"
    if not has_defaults or "relu" in activations:
        raise UnsupportedError("a recurrent layer with its activations is not supported")
    if op_type == "LSTM":
        return "lstm"
    return "gru" if call.get("linear_before_reset") else "gru_reset_first"


def _weights(call: OnnxCall, direction: int) -> tuple[Any, Any, Any, Any]:
    """Returns one direction's input weight, hidden weight and two biases, in torch's order."""
    input_weight, hidden_weight, bias = call[1], call[2], call[3]
    hidden_size = hidden_weight.shape[2]
    gates = np.array(GATE_ORDER[call.node.op_type])
    rows = (gates[:, None] * hidden_size + np.arange(hidden_size)).ravel()
    input_bias = hidden_bias = None
    if bias is not None:  # It holds the two biases end to end.
        input_bias = bias[direction][rows]
        hidden_bias = bias[direction][rows + len(rows)]
    return input_weight[direction][rows], hidden_weight[direction][rows], input_bias, hidden_bias


def _initial_state(state: Any, direction: int, is_batch_first: bool) -> Any:
    if state is None:
        return None
    return state[:, direction] if is_batch_first else state[direction]


@converts(*GATE_ORDER)
def _recurrent(call: OnnxCall) -> list[Value]:
    """Returns a recurrent layer's output at every step, and then its final states.

    x is (time, batch, features), or (batch, time, features) if `layout` is 1.
    """
    name = arguments.choice("direction", call.get("direction", "forward"), list(RUNS_BACKWARDS))
    _refuse_unusual_options(call)
    cell = _cell(call, len(RUNS_BACKWARDS[name]))
    is_batch_first = bool(call.get("layout"))
    initial_states = [call[5], call[6]] if cell == "lstm" else [call[5]]
    x = call.x if is_batch_first else shapes.transpose(call.x, 0, 1)

    results = []
    for direction, is_backwards in enumerate(RUNS_BACKWARDS[name]):
        starts = [_initial_state(state, direction, is_batch_first) for state in initial_states]
        results.append(recurrent.recur(cell, x, _weights(call, direction), starts, is_backwards))
    outputs, *final_states = zip(*results, strict=True)
    y = shapes.stack(outputs, 2)  # (batch, time, direction, hidden)
    if not is_batch_first:
        y = shapes.permute(y, (1, 2, 0, 3))
    direction_axis = 1 if is_batch_first else 0
    return [y, *(shapes.stack(state, direction_axis) for state in final_states)]


@converts("GridSample")
def _grid_sample(call: OnnxCall) -> Value:
    options = call.get("mode", "linear"), call.get("padding_mode", "zeros")
    return sampling.grid_sample(call.x, call.value(1), *options, call.get("align_corners"))
