"""Converts ONNX's recurrent layers and sampling."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, recurrent, sampling, shapes
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.builder.recurrent import Activation, Cell
from tinyconv.frontends.onnx.call import OnnxCall, converts

# ONNX stacks a layer's gates in another order than torch. This is the place of each of torch's.
GATE_ORDER = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}
DEFAULT_ACTIVATIONS = {
    "RNN": ["tanh"],
    "GRU": ["sigmoid", "tanh"],
    "LSTM": ["sigmoid", "tanh", "tanh"],
}
# Each activation takes x and its parameters, whose defaults follow it: alpha, and then beta.
ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (functions.relu, ()),
    "tanh": (functions.tanh, ()),
    "sigmoid": (functions.sigmoid, ()),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "leakyrelu": (functions.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: functions.where(x > alpha, x, 0), (1.0,)),
    "scaledtanh": (lambda x, alpha, beta: functions.tanh(x * beta) * alpha, (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: functions.clip(x * alpha + beta, 0, 1), (0.2, 0.5)),
    "elu": (functions.elu, (1.0,)),
    "softsign": (lambda x: x / (abs(x) + 1), ()),
    "softplus": (functions.softplus, ()),
}
# For each value of `direction`, this says whether each pass over the sequence runs backwards.
RUNS_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _activations(call: OnnxCall, directions: int) -> Iterator[Activation]:
    """Yields each direction's activations in turn. Each takes the next parameters that it needs."""
    defaults = DEFAULT_ACTIVATIONS[call.node.op_type] * directions
    names = [name.decode().lower() for name in call.get("activations", [])] or defaults
    if len(names) < len(defaults):
        raise GraphError(f"it has {len(names)} activations, and needs {len(defaults)}")
    given = [iter(call.get(f"activation_{letter}", [])) for letter in ("alpha", "beta")]

    def activation(name: str) -> Activation:
        if name not in ACTIVATIONS:
            raise UnsupportedError(f"the activation {name!r} is not supported")
        function, fallbacks = ACTIVATIONS[name]
        parameters = list(map(next, given, fallbacks))
        return lambda x: function(x, *parameters)

    return map(activation, names)


def _cell(call: OnnxCall, direction: int, activations: Iterator[Activation]) -> Cell:
    """Returns the cell of one direction, which takes the next of the `activations`."""
    limit = call.get("clip")

    def clipped(function: Activation) -> Activation:
        return function if limit is None else lambda x: function(functions.clip(x, -limit, limit))

    first = clipped(next(activations))
    if call.node.op_type == "RNN":
        return Cell("rnn", candidate=first)
    second = clipped(next(activations))
    if call.node.op_type == "GRU":
        return Cell("gru", first, second, resets_first=not call.get("linear_before_reset"))
    peepholes: tuple[Value, ...] = ()
    if isinstance(call[7], Value) or np.any(call[7]):
        to_input, to_output, to_forget = shapes.chunk(call.value(7)[direction], 3)
        peepholes = to_input, to_forget, to_output
    # As in ONNX Runtime, `clip` limits the gates and not the memory.
    output, forgets_input = next(activations), bool(call.get("input_forget"))
    return Cell("lstm", first, second, output, forgets_input=forgets_input, peepholes=peepholes)


def _lengths(call: OnnxCall, steps: int) -> Value | None:
    """Returns the length of each sequence in the batch, or None if all are known to be whole."""
    lengths = call[4]
    if lengths is None or (not isinstance(lengths, Value) and set(lengths.tolist()) == {steps}):
        return None
    return call.value(4)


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
    activations = _activations(call, len(RUNS_BACKWARDS[name]))
    is_batch_first = bool(call.get("layout"))
    initial_states = [call[5], call[6]] if call.node.op_type == "LSTM" else [call[5]]
    x = shapes.transpose(call.x, 0, 1) if is_batch_first else call.x
    lengths = _lengths(call, x.shape[0])

    results = []
    for direction, is_backwards in enumerate(RUNS_BACKWARDS[name]):
        cell, weights = _cell(call, direction, activations), _weights(call, direction)
        starts = [_initial_state(state, direction, is_batch_first) for state in initial_states]
        results.append(recurrent.recur(cell, x, weights, starts, is_backwards, lengths))
    outputs, *last_states = zip(*results, strict=True)
    y = shapes.stack(outputs, 1)  # (time, direction, batch, hidden)
    last = [shapes.stack(state) for state in last_states]
    if lengths is not None:  # As in ONNX Runtime, an empty sequence ends with zeros.
        last = [functions.where(shapes.reshape(lengths, (x.shape[1], 1)) > 0, s, 0) for s in last]
    if is_batch_first:
        return [shapes.permute(y, (2, 0, 1, 3)), *(shapes.transpose(s, 0, 1) for s in last)]
    return [y, *last]


@converts("GridSample")
def _grid_sample(call: OnnxCall) -> Value:
    options = call.get("mode", "linear"), call.get("padding_mode", "zeros")
    return sampling.grid_sample(call.x, call.value(1), *options, call.get("align_corners"))
