"""The one op with a loop that carries values: running sums, and the cells of recurrent layers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import numpy as np

from tinyconv.ir.evaluate import Array, evaluate
from tinyconv.ir.expr import Buffer, Expr, apply, substitute
from tinyconv.ir.formula import Formula
from tinyconv.ir.frozen import frozen
from tinyconv.ir.index import Var
from tinyconv.ir.ops.base import Op, equal, require, type_of
from tinyconv.ir.ops.elementwise import DEFINITIONS
from tinyconv.ir.types import Shape

Cell = Literal["sum", "tanh", "relu", "lstm", "gru", "gru_reset_first"]
GATES: dict[Cell, int] = {"sum": 1, "tanh": 1, "relu": 1, "lstm": 4, "gru": 3, "gru_reset_first": 3}
sigmoid = DEFINITIONS["sigmoid"]


@frozen
class Recurrence(Op):
    """x is (rows, steps, gates * size), and holds each step's input as the gates see it.

    `start` is (states, rows, size), and the result (states, rows, steps, size). The weight is
    (size, gates * size), with the gates in torch's order. A sum has no weight and no bias.
    """

    cell: Cell

    roles = ("x", "start", "weight", "bias")

    @property
    def takes_integers(self) -> bool:  # type: ignore[override]
        return self.cell == "sum"

    @property
    def states(self) -> tuple[str, ...]:
        return ("hidden", "memory") if self.cell == "lstm" else ("hidden",)

    def shape(self, *shapes: Shape) -> Shape:
        (rows, steps, width), start, *weights = shapes
        size = width // GATES[self.cell]
        wanted = (len(self.states), rows, size)
        same = [claim for pair in zip(start, wanted, strict=True) for claim in equal(*pair)]
        require(same, f"the first state has shape {start}; it must be {wanted}")
        needed = [] if self.cell == "sum" else [(size, width), (width,)]
        require(weights == needed, f"the weights have shapes {weights}; they must be {needed}")
        return len(self.states), rows, steps, size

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
        is_late = self.cell == "gru_reset_first"
        yield (gates := product("gates", hidden, 0, GATES[self.cell] - is_late))

        def own(gate: int) -> Expr:
            return gates[0][j + gate * size] + weights[1][j + gate * size]

        def gate(number: int) -> Expr:
            return sigmoid(given(number) + own(number))

        if self.cell == "lstm":
            new = apply("tanh", given(2) + own(2))
            yield memory, Formula((j,), gate(1) * memory[j] + gate(0) * new)
            yield hidden, Formula((j,), gate(3) * apply("tanh", memory[j]))
        elif GATES[self.cell] == 1:
            yield hidden, Formula((j,), DEFINITIONS[self.cell](given(0) + own(0)))
        else:
            if is_late:
                yield reset, Formula((j,), gate(0) * hidden[j])
                yield (last := product("last", reset, 2, 1))
            kept = last[0][j] + weights[1][j + 2 * size] if is_late else gate(0) * own(2)
            new = apply("tanh", given(2) + kept)
            yield hidden, Formula((j,), new + gate(1) * (hidden[j] - new))

    def evaluate(self, *arrays: Array) -> Array:
        values = dict(zip(self.roles, arrays, strict=False))
        result = np.empty(self.shape(*(array.shape for array in arrays)), arrays[0].dtype)
        n, t = Var("n", result.shape[1]), Var("t", result.shape[2])
        writes = list(self.step(n, t, *(type_of(x).logical(name) for name, x in values.items())))
        for row, step in np.ndindex(n.extent, t.extent):
            if not step:
                values |= zip(self.states, arrays[1][:, row], strict=True)
            for buffer, own in writes:
                value = substitute(own.value, {n: row, t: step})
                values[buffer.name] = evaluate(
                    Formula(own.axes, value, own.over, own.combine), values
                )
            result[:, row, step] = [values[name] for name in self.states]
        return result
