"""Converters for torch's recurrent layers and sampling.

Importing this module adds them to the table in `aten`. Each takes its op's own arguments.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tinyconv.errors import UnsupportedError
from tinyconv.frontends.builder import functions, recurrent, sampling, shapes
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.builder.recurrent import Cell
from tinyconv.frontends.pytorch.aten import converts

# This has the kind of cell for each of torch's recurrent ops.
CELLS = {
    "lstm": Cell("lstm"),
    "gru": Cell("gru"),
    "rnn_tanh": Cell("rnn"),
    "rnn_relu": Cell("rnn", candidate=functions.relu),
}
# torch passes the options of `grid_sample` as positions in these.
SAMPLING_MODES = ("linear", "nearest", "cubic")
SAMPLING_PADDINGS = ("zeros", "border", "reflection")


def _recurrent_layers(
    cell: Cell,
    x: Value,
    start: Any,
    weights: Sequence[Any],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Value, ...]:
    """Converts a stack of recurrent layers. It returns the output, and then each final state.

    Each layer is one pass over the sequence, or two if it is bidirectional. `weights` has those of
    each pass in turn. `start` has a row for each pass, and for an LSTM is a pair of such tensors.
    """
    if not isinstance(has_biases, bool):  # That overload has one more argument before it.
        raise UnsupportedError("packed sequences are not supported; pad them to one length")
    if train and dropout and layers > 1:
        raise UnsupportedError("dropout is in training mode; call .eval() on the module first")
    directions = 2 if bidirectional else 1
    weights_per_pass = len(weights) // (layers * directions)
    initial_states = start if cell.kind == "lstm" else [start]
    final_states = []  # for each pass
    if batch_first:
        x = shapes.transpose(x, 0, 1)
    for layer in range(layers):
        outputs = []
        for direction in range(directions):
            number = layer * directions + direction
            parameters = list(weights[number * weights_per_pass : (number + 1) * weights_per_pass])
            if len(parameters) % 2:  # The layer has a `proj_size`.
                cell = replace(cell, projection=parameters.pop())
            if not has_biases:
                parameters += [None, None]
            starts = [state[number] for state in initial_states]
            output, *finals = recurrent.recur(cell, x, parameters, starts, reverse=direction == 1)
            outputs.append(output)
            final_states.append(finals)
        x = shapes.concat(outputs, 2) if bidirectional else outputs[0]
    if batch_first:
        x = shapes.transpose(x, 0, 1)
    return x, *map(shapes.stack, zip(*final_states, strict=True))


for _name, _cell in CELLS.items():
    converts(_name)(partial(_recurrent_layers, _cell))


@converts("tinyconv::recurrent")
def _recurrent_op(name: str, x: Value, starts: Any, *rest: Any) -> tuple[Value, ...]:
    """Converts the op that `recurrent_op` puts in the place of torch's own."""
    start = starts if name == "lstm" else starts[0]
    return _recurrent_layers(CELLS[name], x, start, *rest)


@converts("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def _grid_sampler(x: Any, grid: Any, mode: int, padding: int, align_corners: bool) -> Value:
    mode_name, padding_name = SAMPLING_MODES[mode], SAMPLING_PADDINGS[padding]
    return sampling.grid_sample(x, grid, mode_name, padding_name, align_corners)
