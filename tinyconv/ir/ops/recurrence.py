"""Defines the one op whose loop carries values: running sums, and recurrent layers.

Each gate of a recurrent cell is the sum of two parts. The part from the input is an ordinary linear
layer over all steps, which comes before this op. The part from the hidden state is
`hidden @ weight + bias`, which the op computes step by step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Literal

import numpy as np

from tinyconv.ir.evaluate import Array, evaluate
from tinyconv.ir.expr import Buffer, Expr, Load, apply, select, substitute
from tinyconv.ir.formula import Axes, Formula
from tinyconv.ir.frozen import frozen
from tinyconv.ir.index import Index, IndexLike, Var, index
from tinyconv.ir.ops.base import Op, type_of
from tinyconv.ir.ops.elementwise import DEFINITIONS
from tinyconv.ir.ops.requirements import all_equal, require
from tinyconv.ir.types import Shape

__all__ = ["Recurrence", "RecurrentStep"]

Cell = Literal["sum", "tanh", "relu", "lstm", "gru", "gru_reset_first", "adjoint"]
# How many gates each kind of cell has.
GATES: dict[Cell, int] = {"sum": 1, "tanh": 1, "relu": 1, "lstm": 4, "gru": 3, "gru_reset_first": 3}
STATES = ("hidden", "memory")
sigmoid = DEFINITIONS["sigmoid"]

Gates = Callable[[int], Expr]
"""Gives one of the two parts of a gate, by the gate's number in torch's order."""


def _new_memory(from_input: Gates, from_hidden: Gates, memory: Expr) -> Expr:
    """Returns an LSTM's next cell state. Its gates are input, forget, candidate and output."""
    candidate = apply("tanh", from_input(2) + from_hidden(2))
    kept = sigmoid(from_input(1) + from_hidden(1)) * memory
    return kept + sigmoid(from_input(0) + from_hidden(0)) * candidate


def _new_hidden(
    cell: Cell,
    from_input: Gates,
    from_hidden: Gates,
    hidden: Expr,
    new_memory: Expr,
    after_reset: Expr | None = None,
) -> Expr:
    """Returns the next hidden state. A GRU's gates are reset, update and candidate.

    A GRU that resets before its product passes the candidate's hidden part as `after_reset`.
    """
    if cell == "lstm":
        return sigmoid(from_input(3) + from_hidden(3)) * apply("tanh", new_memory)
    if GATES[cell] == 1:
        return DEFINITIONS[cell](from_input(0) + from_hidden(0))
    if after_reset is None:
        after_reset = sigmoid(from_input(0) + from_hidden(0)) * from_hidden(2)
    candidate = apply("tanh", from_input(2) + after_reset)
    return candidate + sigmoid(from_input(1) + from_hidden(1)) * (hidden - candidate)


def _adjoint_step(
    row: Load, states: Sequence[Buffer], weight: Buffer
) -> Iterator[tuple[Buffer, Formula]]:
    """Yields the writes of one step of a recurrence's gradient, whose states are cotangents.

    The step's row of x starts with an addend for each state. Then comes a part for each state, with
    its slopes by the gates and by the states. `passes/gradients/recurrent.py` builds those rows.
    """
    width, size = weight.shape
    count = len(states)
    j, g, k = Var("j", size), Var("g", width), Var("k", width)
    gates, back = Buffer("gates", (width,), row.dtype), Buffer("back", (size,), row.dtype)

    def through(place: Index, element: IndexLike) -> Expr:
        """Sums, over the states, the slope at `place` in each one's part times its cotangent."""
        firsts = (count * size + number * (width + count * size) for number in range(count))
        pairs = zip(firsts, states, strict=True)
        terms = (
            row.buffer[*row.indices[:2], first + place] * state[element] for first, state in pairs
        )
        return reduce(Expr.__add__, terms)

    yield gates, Formula((g,), through(index(g), g % size))
    yield back, Formula((j,), gates[k] * weight[k, j], (k,), "add")
    # The memory goes first. An LSTM's old hidden state acts only through the gates.
    for number in reversed(range(count)):
        value: Expr = row.buffer[*row.indices[:2], j + number * size]
        if number == count - 1:
            value += through(j + width + number * size, j)
        yield states[number], Formula((j,), value if number else value + back[j])


@frozen
class RecurrentStep(Op):
    """Computes the pointwise part of all steps of a recurrence at once, for its gradient.

    The operands are the gates' parts from the input and from the hidden state, and the states
    before each step.
    """

    cell: Cell

    roles = ("x", "own", "before")

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[2]

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        state, n, t, j = axes
        x, product, before = operands

        def gates(of: Buffer) -> Gates:
            return lambda gate: of[n, t, j + gate * j.extent]

        from_input, from_hidden = gates(x), gates(product)
        memory = before[state.extent - 1, n, t, j]
        new_memory = _new_memory(from_input, from_hidden, memory) if self.cell == "lstm" else memory
        hidden = _new_hidden(self.cell, from_input, from_hidden, before[0, n, t, j], new_memory)
        return Formula(axes, select([state < 1], hidden, new_memory))


@frozen
class Recurrence(Op):
    """Runs a cell over a sequence, and gives the states after each step.

    x is (rows, steps, gates * size), and holds the gates' parts from the input. `start` is (states,
    rows, size), and the result (states, rows, steps, size). The weight is (size, gates * size),
    with the gates in torch's order. A sum has no weight and no bias. An "adjoint" is a linear cell
    with a transposed weight, which `passes/gradients` explains.
    """

    cell: Cell

    roles = ("x", "start", "weight", "bias")
    has_formula = False
    needs_own_loops = True
    is_sequential = True

    @property
    def takes_integers(self) -> bool:  # type: ignore[override]
        return self.cell == "sum"

    def shape(self, *shapes: Shape) -> Shape:
        (rows, steps, width), start, *weights = shapes
        if self.cell == "adjoint":
            return start[0], rows, steps, start[2]
        size = width // GATES[self.cell]
        expected = (2 if self.cell == "lstm" else 1, rows, size)
        problem = f"the first state has shape {start}; it must be {expected}"
        require(len(start) == len(expected), problem)
        require(all_equal(start, expected), problem)
        needed = [] if self.cell == "sum" else [(size, width), (width,)]
        require(weights == needed, f"the weights have shapes {weights}; they must be {needed}")
        return expected[0], rows, steps, size

    def step(self, n: Var, t: Var, *operands: Buffer) -> Iterator[tuple[Buffer, Formula]]:
        """Yields the buffers that step t of row n writes, in order, each with its formula.

        The buffers named in `STATES` keep their values from one step to the next.
        """
        x, start, *weights = operands
        size = start.shape[-1]
        j, k = Var("j", size), Var("k", size)
        hidden, memory, reset = (Buffer(b, (size,), x.dtype) for b in ("hidden", "memory", "reset"))

        def product(name: str, state: Buffer, first: int, count: int) -> tuple[Buffer, Formula]:
            """Multiplies a state by the weights of `count` gates, from the gate `first` on."""
            g = Var("g", count * size)
            term = state[k] * weights[0][k, g + first * size]
            return Buffer(name, (g.extent,), x.dtype), Formula((g,), term, (k,), "add")

        def from_input(gate: int) -> Expr:
            return x[n, t, j + gate * size]

        if self.cell == "sum":
            yield hidden, Formula((j,), hidden[j] + from_input(0))
            return
        if self.cell == "adjoint":
            yield from _adjoint_step(x[n, t, 0], [hidden, memory][: start.shape[0]], weights[0])
            return
        # If the reset comes first, the last gate's product has to wait for the other two gates.
        resets_first = self.cell == "gru_reset_first"
        gates, formula = product("gates", hidden, 0, 2 if resets_first else GATES[self.cell])
        yield gates, formula

        def from_hidden(gate: int) -> Expr:
            return gates[j + gate * size] + weights[1][j + gate * size]

        after_reset = None
        if resets_first:
            yield reset, Formula((j,), sigmoid(from_input(0) + from_hidden(0)) * hidden[j])
            last, formula = product("last", reset, 2, 1)
            yield last, formula
            after_reset = last[j] + weights[1][j + 2 * size]
        if self.cell == "lstm":
            yield memory, Formula((j,), _new_memory(from_input, from_hidden, memory[j]))
        new = _new_hidden(self.cell, from_input, from_hidden, hidden[j], memory[j], after_reset)
        yield hidden, Formula((j,), new)

    def evaluate(self, *arrays: Array) -> Array:
        values = dict(zip(self.roles, arrays, strict=False))
        result = np.empty(self.shape(*(array.shape for array in arrays)), arrays[0].dtype)
        n, t = Var("n", result.shape[1]), Var("t", result.shape[2])
        writes = list(self.step(n, t, *(type_of(x).logical(name) for name, x in values.items())))
        for row, step in np.ndindex(n.extent, t.extent):
            if not step:
                values |= zip(STATES, arrays[1][:, row], strict=False)
            for buffer, formula in writes:
                value = substitute(formula.value, {n: row, t: step})
                values[buffer.name] = evaluate(replace(formula, value=value), values)
            result[:, row, step] = [values[name] for name in STATES[: len(result)]]
        return result
