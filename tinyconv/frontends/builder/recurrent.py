"""Builds recurrent layers, as scans.

The input's share of the gates needs no state, so one product computes it for all steps, before the
loop. A step then has one more product, for the whole batch, and the gates' arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from tinyconv.errors import GraphError
from tinyconv.frontends.builder import control, functions, layers, shapes
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import as_value, building, without_none
from tinyconv.ir.ops.requirements import all_equal
from tinyconv.ir.types import Shape

__all__ = ["gru", "lstm"]

Activation = Callable[[Value], Value]
GATES = {"rnn": 1, "gru": 3, "lstm": 4}


@dataclass(frozen=True, eq=False)
class Cell:
    """Describes one step of a recurrent layer. The defaults are torch's, as is the gates' order."""

    kind: Literal["rnn", "gru", "lstm"]
    gate: Activation = functions.sigmoid
    candidate: Activation = functions.tanh  # the only one of a plain RNN
    output: Activation = functions.tanh  # of an LSTM's memory
    resets_first: bool = False  # a GRU's reset gate comes before its product, and not after
    forgets_input: bool = False  # an LSTM's forget gate is 1 less its input gate
    peepholes: Sequence[Operand] = ()  # from its memory to its input, forget and output gates
    projection: Operand = None  # a weight that makes its hidden state of its output

    def step(self, x: Value, states: list[Value], weight: Value, bias: Value | None) -> list[Value]:
        """Returns the next states, given the input's share of the gates."""
        if self.kind == "gru":
            return [self._gru_step(x, states[0], weight, bias)]
        gates = layers.linear(states[0], weight, bias) + x
        return self._lstm_step(gates, states[1]) if self.kind == "lstm" else [self.candidate(gates)]

    def _gru_step(self, x: Value, hidden: Value, weight: Value, bias: Value | None) -> Value:
        x_reset, x_update, x_new = shapes.chunk(x, 3, 1)
        if self.resets_first:
            of_gates, of_new = shapes.split(weight, 2 * hidden.shape[1])
            reset, update = shapes.chunk(layers.linear(hidden, of_gates), 2, 1)
            new = layers.linear(self.gate(x_reset + reset) * hidden, of_new)
        else:
            reset, update, new = shapes.chunk(layers.linear(hidden, weight, bias), 3, 1)
            new = self.gate(x_reset + reset) * new
        candidate = self.candidate(x_new + new)
        return candidate + self.gate(x_update + update) * (hidden - candidate)

    def _lstm_step(self, gates: Value, memory: Value) -> list[Value]:
        def opened(gate: Value, peephole: int, seen: Value) -> Value:
            return self.gate(gate + seen * self.peepholes[peephole] if self.peepholes else gate)

        input_gate, forget_gate, candidate, output_gate = shapes.chunk(gates, 4, 1)
        taken = opened(input_gate, 0, memory)
        kept = 1 - taken if self.forgets_input else opened(forget_gate, 1, memory)
        memory = kept * memory + taken * self.candidate(candidate)
        hidden = opened(output_gate, 2, memory) * self.output(memory)
        if self.projection is not None:
            hidden = layers.linear(hidden, self.projection)
        return [hidden, memory]


def _first_state(x: Value, start: Operand, shape: Shape) -> Value:
    if start is None:
        return shapes.expand(x.graph.constant(0, x.dtype), shape)
    start = as_value(x.graph, start, x.dtype)
    problem = f"a first state is {start.node.type}; it must be {x.dtype}, of shape {shape}"
    is_alike = start.ndim == len(shape) and start.dtype == x.dtype
    x.graph.require([is_alike, *all_equal(start.shape, shape)], problem)
    return shapes.as_shape(start, shape)


def recur(
    cell: Cell,
    x: Value,
    weights: Sequence[Operand],
    starts: Sequence[Operand],
    reverse: bool,
    lengths: Value | None = None,
) -> tuple[Value, ...]:
    """Adds one layer over (steps, batch, inputs). Returns all hidden states, then each last state.

    `weights` is torch's (weight_ih, weight_hh, bias_ih, bias_hh). `starts` has the first value of
    each state, or None for zeros. Past its length, a row keeps its states and gives zeros.
    """
    weight_ih, weight_hh, bias_ih, bias_hh = weights
    given = {"x": x, "weight_hh": weight_hh, **without_none(bias_ih=bias_ih, bias_hh=bias_hh)}
    with building(cell.kind, None, **given) as (_, values):
        x, weight, *biases = values
        count = GATES[cell.kind]
        size = weight.shape[0] // count if weight.ndim == 2 else 0
        width = size if cell.projection is None else cell.projection.shape[0]
        if x.ndim != 3 or weight.shape != (count * size, width):
            raise GraphError(
                f"x has {x.ndim} axes and weight_hh has shape {weight.shape}; they must be 3 and "
                f"({count} * size, size)"
            )
        for bias in biases:
            if bias.shape != weight.shape[:1]:
                raise GraphError(f"a bias has shape {bias.shape}; it must be {weight.shape[:1]}")

        # The state's bias joins the input's, unless a reset gate scales it.
        is_scaled = cell.kind == "gru" and not cell.resets_first and bias_hh is not None
        own_bias = biases.pop() if is_scaled else None
        gates = layers.linear(x, weight_ih, sum(biases[1:], biases[0]) if biases else None)
        if gates.shape[2] != count * size:
            raise GraphError(f"weight_ih has {gates.shape[2]} rows, and weight_hh {count * size}")
        steps, batch, _ = gates.shape
        first = [
            _first_state(gates, start, (batch, features))
            for start, features in zip(starts, (width, size), strict=False)
        ]
        sequences = [gates]
        if lengths is not None:
            places = shapes.reshape(shapes.iota(x.graph, steps), (steps, 1, 1))
            sequences.append(places < shapes.reshape(lengths, (batch, 1)))

        def trace(inputs: list[Value]) -> list[Value]:
            states, (row, *is_inside) = inputs[: len(first)], inputs[len(first) :]
            following = cell.step(row, states, weight, own_bias)
            if not is_inside:
                return [*following, following[0]]
            pairs = [*zip(following, states, strict=True), (following[0], 0)]
            return [functions.where(is_inside[0], *pair) for pair in pairs]

        if steps == 1:  # A model that is called frame by frame needs no loop.
            *last, hidden = trace([*first, *(shapes.squeeze(x, 0) for x in sequences)])
            return shapes.unsqueeze(hidden, 0), *last
        *last, hidden = control.add_scan(trace, first, sequences, steps, bool(reverse))
        return hidden, *last


def _batch_first(
    cell: Cell, x: Value, weights: Sequence[Operand], starts: Sequence[Operand], reverse: bool
) -> tuple[Value, ...]:
    if x.ndim != 3:
        raise GraphError(f"x has shape {x.shape}; it must be (batch, steps, inputs)")
    hidden, *last = recur(cell, shapes.transpose(x, 0, 1), weights, starts, reverse)
    return shapes.transpose(hidden, 0, 1), *last


def lstm(
    x: Operand,
    weight_ih: Operand,
    weight_hh: Operand,
    bias_ih: Operand = None,
    bias_hh: Operand = None,
    *,
    h0: Operand = None,
    c0: Operand = None,
    reverse: bool = False,
    name: str | None = None,
) -> tuple[Value, ...]:
    """Runs an LSTM layer over (batch, steps, inputs). Returns all outputs, the last h and last c.

    The weights are those of `torch.nn.LSTM`: `weight_ih` is (4 * size, inputs), and `weight_hh` is
    (4 * size, size). `h0` and `c0` are (batch, size), and zero by default. With `reverse`, the
    layer starts at the last step.
    """
    with building("lstm", name, x=x) as (_, (x,)):
        weights = weight_ih, weight_hh, bias_ih, bias_hh
        return _batch_first(Cell("lstm"), x, weights, (h0, c0), reverse)


def gru(
    x: Operand,
    weight_ih: Operand,
    weight_hh: Operand,
    bias_ih: Operand = None,
    bias_hh: Operand = None,
    *,
    h0: Operand = None,
    reverse: bool = False,
    name: str | None = None,
) -> tuple[Value, ...]:
    """Runs a GRU layer over (batch, steps, inputs). Returns all outputs, and the last h.

    The weights are those of `torch.nn.GRU`: `weight_ih` is (3 * size, inputs), and `weight_hh` is
    (3 * size, size). `h0` is (batch, size), and zero by default. With `reverse`, the layer starts
    at the last step.
    """
    with building("gru", name, x=x) as (_, (x,)):
        weights = weight_ih, weight_hh, bias_ih, bias_hh
        return _batch_first(Cell("gru"), x, weights, (h0,), reverse)
