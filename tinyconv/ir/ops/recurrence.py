"""The one op with a loop that carries values: running sums, and the cells of recurrent layers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Literal

import numpy as np

from tinyconv.ir.evaluate import Array, evaluate
from tinyconv.ir.expr import Buffer, Expr, Load, apply, select, substitute
from tinyconv.ir.formula import Axes, Formula
from tinyconv.ir.frozen import frozen
from tinyconv.ir.index import Index, IndexLike, Var
from tinyconv.ir.ops.base import Op, equal, require, type_of
from tinyconv.ir.ops.elementwise import DEFINITIONS
from tinyconv.ir.types import Shape

Cell = Literal["sum", "tanh", "relu", "lstm", "gru", "gru_reset_first", "adjoint"]
GATES: dict[Cell, int] = {"sum": 1, "tanh": 1, "relu": 1, "lstm": 4, "gru": 3, "gru_reset_first": 3}
STATES = ("hidden", "memory")
sigmoid = DEFINITIONS["sigmoid"]

Gates = Callable[[int], Expr]


def _new_memory(given: Gates, own: Gates, memory: Expr) -> Expr:
    new = apply("tanh", given(2) + own(2))
    return sigmoid(given(1) + own(1)) * memory + sigmoid(given(0) + own(0)) * new


def _new_hidden(
    cell: Cell, given: Gates, own: Gates, hidden: Expr, new_memory: Expr, kept: Expr | None = None
) -> Expr:
    if cell == "lstm":
        return sigmoid(given(3) + own(3)) * apply("tanh", new_memory)
    if GATES[cell] == 1:
        return DEFINITIONS[cell](given(0) + own(0))
    new = apply("tanh", given(2) + (kept or sigmoid(given(0) + own(0)) * own(2)))
    return new + sigmoid(given(1) + own(1)) * (hidden - new)


def _adjoint_step(
    row: Load, states: Sequence[Buffer], weight: Buffer
) -> Iterator[tuple[Buffer, Formula]]:
    """A row has the states' addends, then each one's slopes by the gates and by the states."""
    (width, size), count = weight.shape, len(states)
    j, g, k = Var("j", size), Var("g", width), Var("k", width)
    gates, back = Buffer("gates", (width,), row.dtype), Buffer("back", (size,), row.dtype)

    def through(place: Index, cell: IndexLike) -> Expr:
        firsts = (count * size + number * (width + count * size) for number in range(count))
        pairs = zip(firsts, states, strict=True)
        terms = (
            row.buffer[*row.indices[:2], first + place] * state[cell] for first, state in pairs
        )
        return reduce(Expr.__add__, terms)

    yield gates, Formula((g,), through(g + 0, g % size))
    yield back, Formula((j,), gates[k] * weight[k, j], (k,), "add")
    # The memory goes first. An LSTM's old hidden state acts only through the gates.
    for number in reversed(range(count)):
        value: Expr = row.buffer[*row.indices[:2], j + number * size]
        if number == count - 1:
            value += through(j + width + number * size, j)
        yield states[number], Formula((j,), value if number else value + back[j])


@frozen
class Step(Op):
    """The pointwise part of every step of a recurrence, given the states before each."""

    cell: Cell

    roles = ("x", "own", "before")

    def shape(self, *shapes: Shape) -> Shape:
        return shapes[2]

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        (state, n, t, j), (x, product, before) = axes, operands

        def gates(of: Buffer) -> Gates:
            return lambda gate: of[n, t, j + gate * j.extent]

        given, own, memory = gates(x), gates(product), before[state.extent - 1, n, t, j]
        new_memory = _new_memory(given, own, memory) if self.cell == "lstm" else memory
        hidden = _new_hidden(self.cell, given, own, before[0, n, t, j], new_memory)
        return Formula(axes, select([state < 1], hidden, new_memory))


@frozen
class Recurrence(Op):
    """x is (rows, steps, gates * size), and holds each step's input as the gates see it.

    `start` is (states, rows, size), and the result (states, rows, steps, size). The weight is
    (size, gates * size), with the gates in torch's order. A sum has no weight and no bias.
    An "adjoint" is a linear cell with a transposed weight, which `passes/gradients` explains.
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
        wanted = (1 + (self.cell == "lstm"), rows, size)
        same = [claim for pair in zip(start, wanted, strict=True) for claim in equal(*pair)]
        require(same, f"the first state has shape {start}; it must be {wanted}")
        needed = [] if self.cell == "sum" else [(size, width), (width,)]
        require(weights == needed, f"the weights have shapes {weights}; they must be {needed}")
        return wanted[0], rows, steps, size

    def step(self, n: Var, t: Var, *operands: Buffer) -> Iterator[tuple[Buffer, Formula]]:
        """What step t of row n writes, in order. The states keep their cells between steps."""
        x, start, *weights = operands
        size = start.shape[-1]
        j, k = Var("j", size), Var("k", size)
        hidden, memory, reset = (Buffer(b, (size,), x.dtype) for b in ("hidden", "memory", "reset"))

        def product(name: str, state: Buffer, first: int, count: int) -> tuple[Buffer, Formula]:
            g = Var("g", count * size)
            term = state[k] * weights[0][k, g + first * size]
            return Buffer(name, (g.extent,), x.dtype), Formula((g,), term, (k,), "add")

        def given(gate: int) -> Expr:
            return x[n, t, j + gate * size]

        if self.cell == "sum":
            yield hidden, Formula((j,), hidden[j] + given(0))
            return
        if self.cell == "adjoint":
            yield from _adjoint_step(x[n, t, 0], [hidden, memory][: start.shape[0]], weights[0])
            return
        is_late = self.cell == "gru_reset_first"
        yield (gates := product("gates", hidden, 0, GATES[self.cell] - is_late))

        def own(gate: int) -> Expr:
            return gates[0][j + gate * size] + weights[1][j + gate * size]

        kept = None
        if is_late:
            yield reset, Formula((j,), sigmoid(given(0) + own(0)) * hidden[j])
            yield (last := product("last", reset, 2, 1))
            kept = last[0][j] + weights[1][j + 2 * size]
        if self.cell == "lstm":
            yield memory, Formula((j,), _new_memory(given, own, memory[j]))
        yield hidden, Formula((j,), _new_hidden(self.cell, given, own, hidden[j], memory[j], kept))

    def evaluate(self, *arrays: Array) -> Array:
        values = dict(zip(self.roles, arrays, strict=False))
        result = np.empty(self.shape(*(array.shape for array in arrays)), arrays[0].dtype)
        n, t = Var("n", result.shape[1]), Var("t", result.shape[2])
        writes = list(self.step(n, t, *(type_of(x).logical(name) for name, x in values.items())))
        for row, step in np.ndindex(n.extent, t.extent):
            if not step:
                values |= zip(STATES, arrays[1][:, row], strict=False)
            for buffer, own in writes:
                value = substitute(own.value, {n: row, t: step})
                values[buffer.name] = evaluate(
                    Formula(own.axes, value, own.over, own.combine), values
                )
            result[:, row, step] = [values[name] for name in STATES[: len(result)]]
        return result
