"""Builder functions that run along an axis step by step: running sums and recurrent layers."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tinyconv.errors import GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, layers, shapes
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import as_value, building
from tinyconv.ir import ops
from tinyconv.ir.dtypes import FLOATS, DType
from tinyconv.ir.ops.recurrence import GATES, Cell
from tinyconv.ir.sizes import is_dynamic

__all__ = ["cumsum", "gru", "lstm"]

WIDEST_ROW = 1024  # of the sums that run side by side


def _zeros(x: Value, shape: Sequence[int]) -> Value:
    return shapes.expand(x.graph.constant(0, x.dtype), shape)


def cumsum(x: Operand, dim: int, *, name: str | None = None) -> Value:
    """The running sum along the axis `dim`. Integers and booleans add up in int64."""
    with building("cumsum", name, x=x) as (step, (x,)):
        dim = arguments.axis(dim, max(x.ndim, 1))
        wide: DType = "float64" if x.dtype in FLOATS else "int64"  # as in torch
        terms, inner = functions.as_dtype(x, wide), math.prod(x.shape[dim + 1 :])
        if is_moved := is_dynamic(inner) or inner > WIDEST_ROW:
            terms, inner = shapes.transpose(terms, dim, -1), 1
        outer = math.prod(terms.shape[: -1 if is_moved else dim])
        rows = shapes.reshape(terms, (outer, x.shape[dim] if x.ndim else 1, inner))
        sums = step.add(ops.Recurrence("sum"), rows, _zeros(rows, (1, outer, inner)), part="sums")
        sums = shapes.reshape(sums, terms.shape)
        sums = shapes.transpose(sums, dim, -1) if is_moved else sums
        return step.finish(functions.like(sums, x.dtype if x.dtype in FLOATS else wide))


def recur(
    cell: Cell, x: Value, weights: Sequence[Operand], starts: Sequence[Operand], reverse: bool
) -> tuple[Value, ...]:
    """Every step's hidden state, and then each last state. Weights are as torch has them."""
    weight_ih, weight_hh, bias_ih, bias_hh = weights
    given = layers.given(weight_hh=weight_hh, bias_hh=bias_hh)
    with building(cell, None, x=x, **given) as (step, (x, weight, *bias)):
        if x.ndim != 3 or weight.ndim != 2 or weight.shape[0] != GATES[cell] * weight.shape[1]:
            raise GraphError(
                f"x has shape {x.shape} and weight_hh {weight.shape}; "
                f"they must be (batch, steps, inputs) and ({GATES[cell]} * size, size)"
            )
        x.graph.require(x.shape[1] > 0, "a recurrent layer needs at least one step")
        gates = layers.linear(shapes.flip(x, 1) if reverse else x, weight_ih, bias_ih)
        zeros = _zeros(gates, (x.shape[0], weight.shape[1]))
        first = [zeros if s is None else as_value(x.graph, s, gates.dtype) for s in starts]
        bias = bias or [_zeros(gates, weight.shape[:1])]
        operands = gates, shapes.stack(first), shapes.transpose(weight, 0, 1), *bias
        states = step.add(ops.Recurrence(cell), *operands, part="states")
        hidden, last = shapes.select(states, 0, 0), shapes.select(states, 2, -1)
        return shapes.flip(hidden, 1) if reverse else hidden, *last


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
    """One LSTM layer over (batch, steps, inputs): each step's output, the last h and the last c."""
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
    """One GRU layer over (batch, steps, inputs): each step's output, and the last h."""
    with building("gru", name, x=x) as (_, (x,)):
        return recur("gru", x, (weight_ih, weight_hh, bias_ih, bias_hh), (h0,), reverse)
