"""Builder functions that run along an axis step by step: running sums and recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence

from tinyconv.errors import GraphError
from tinyconv.frontends.builder import layers, shapes
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import as_value, building, without_none
from tinyconv.ir import ops
from tinyconv.ir.ops.recurrence import GATES, Cell

__all__ = ["gru", "lstm"]


def _zeros(x: Value, shape: Sequence[int]) -> Value:
    return shapes.expand(x.graph.constant(0, x.dtype), shape)


def recur(
    cell: Cell, x: Value, weights: Sequence[Operand], starts: Sequence[Operand], reverse: bool
) -> tuple[Value, ...]:
    """Adds one recurrent layer. Returns the hidden state of every step, then each final state.

    `weights` is torch's (weight_ih, weight_hh, bias_ih, bias_hh). `starts` has the first value of
    each state, or None for zeros.
    """
    weight_ih, weight_hh, bias_ih, bias_hh = weights
    parameters = without_none(weight_hh=weight_hh, bias_hh=bias_hh)
    with building(cell, None, x=x, **parameters) as (step, (x, weight, *bias)):
        if x.ndim != 3 or weight.ndim != 2 or weight.shape[0] != GATES[cell] * weight.shape[1]:
            raise GraphError(
                f"x has shape {x.shape} and weight_hh {weight.shape}; "
                f"they must be (batch, steps, inputs) and ({GATES[cell]} * size, size)"
            )
        x.graph.require(x.shape[1] > 0, "a recurrent layer needs at least one step")
        # The input's share of the gates needs no state, so one product computes it for all steps.
        gates = layers.linear(shapes.flip(x, 1) if reverse else x, weight_ih, bias_ih)
        zeros = _zeros(gates, (x.shape[0], weight.shape[1]))
        first = [zeros if s is None else as_value(x.graph, s, gates.dtype) for s in starts]
        if not bias:
            bias = [_zeros(gates, weight.shape[:1])]
        operands = gates, shapes.stack(first), shapes.transpose(weight, 0, 1), *bias
        states = step.add(ops.Recurrence(cell), *operands, part="states")
        # `states` is (state, batch, step, size), and state 0 is the hidden one.
        hidden = shapes.select(states, 0, 0)
        final_states = shapes.select(states, 2, -1)
        if reverse:
            hidden = shapes.flip(hidden, 1)
        return hidden, *final_states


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
        return recur("lstm", x, (weight_ih, weight_hh, bias_ih, bias_hh), (h0, c0), reverse)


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
        return recur("gru", x, (weight_ih, weight_hh, bias_ih, bias_hh), (h0,), reverse)
