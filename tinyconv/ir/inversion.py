"""Solves the indices of a read for its variables, so that a gradient gathers and never scatters.

    x[2*p + k - 1], for p < 8 and k < 3, reads the cell w when, for some j < 2,
        p = (w + 1)//2 - j    and    k = (w + 1)%2 + 2*j    are in range

What arithmetic cannot solve gets an inverse table. At open sizes it stays as a test of each term.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import numpy as np

from tinyconv.ir.evaluate import Grid
from tinyconv.ir.formula import Axes, extents
from tinyconv.ir.index import (
    Condition,
    Division,
    Index,
    IndexLike,
    Var,
    ceil_div,
    index,
    lookup,
    signed,
    unflatten,
    within,
)
from tinyconv.ir.sizes import is_dynamic, larger, size_hint, smaller

LARGEST_TABLE = 1 << 24
MOST_SPLITS = 4


class Inverse:
    """`values` has each variable in terms of the cell's axes and `free`, where `guard` holds."""

    def __init__(self, variables: Axes, guard: Iterable[Condition]) -> None:
        # A prefix keeps their names apart from those of the cell's axes.
        self.values = {var: index(Var(f"k{var.name}", var.extent)) for var in variables}
        self.free = [var for value in self.values.values() for var in value.variables]
        self.guard = [condition.substitute(self.values) for condition in guard]
        self._gap = Index()  # what the equation in hand wants to be zero

    def equate(self, position: Index, cell: Var) -> None:
        self._gap = position.substitute(self.values) - cell
        for _ in range(MOST_SPLITS):
            if not self._split():
                break
        if not (self._tabulate() or self._pivot()):
            self.guard += [self._gap >= 0, self._gap <= 0]

    def narrow(self) -> None:
        """Leave out the steps of a free variable that a test of it alone rejects."""
        for number in range(len(self.guard)):
            match (slack := self.guard[number].slack).terms:
                case ((Var() as var, 1 | -1 as sign),) if var in self.free:
                    first = -slack.constant if sign > 0 else 0
                    end = var.extent if sign > 0 else smaller(var.extent, slack.constant + 1)
                    steps = Var(var.name, larger(end - first, 1))
                    self._assign({var: steps + first}, steps)

    def _assign(self, values: Mapping[Var, IndexLike], *new: Var) -> None:
        self.values = {var: value.substitute(values) for var, value in self.values.items()}
        self.guard = [condition.substitute(values) for condition in self.guard]
        self.guard += within(list(values.values()), extents(list(values)))
        self.free = [var for var in self.free if var not in values]
        self.free += [var for var in new if var.extent != 1]
        self._gap = self._gap.substitute(values)

    def _steps(self, position: Index) -> list[tuple[Var, int]]:
        """The free variables that move an index evenly, the longest first."""
        found = [(var, step) for var in self.free if (step := position.stride(var))]
        return sorted(found, key=lambda pair: -size_hint(pair[0].extent))

    def _split(self) -> bool:
        """Make variables of the quotient and the remainder of one division."""
        for atom, _ in self._gap.terms:
            if not isinstance(atom, Division):
                continue
            for var in (var for var, step in self._steps(atom.dividend) if step == 1):
                low, high = (bound // atom.divisor for bound in atom.dividend.bounds)
                whole, rest = Var(f"{var}q", high - low + 1), Var(f"{var}r", atom.divisor)
                dividend = (whole + low) * atom.divisor + rest
                self._assign({var: dividend - (atom.dividend - var)}, whole, rest)
                return True
        return False

    def _tabulate(self) -> bool:
        """List, for each cell, the steps that read it."""
        known, own = self._gap.separate(frozenset(self.free))
        variables = tuple(var for var in self.free if var in own.variables)
        low, high = (-known).bounds
        if (
            all(isinstance(atom, Var) for atom, _ in own.terms)
            or len(variables) < len(own.variables)
            or self._gap.is_dynamic
            or is_dynamic(steps := math.prod(extents(variables)), low, high)
            or steps > LARGEST_TABLE
        ):
            return False
        cells = np.broadcast_to(Grid(variables, {}).index(own), extents(variables)).ravel() - low
        readers = np.flatnonzero((cells >= 0) & (cells <= high - low))
        readers = readers[cells[readers].argsort(kind="stable")]
        counts = np.bincount(cells[readers], minlength=high - low + 1)
        turn, cell = Var(f"{variables[0]}t", max(int(counts.max()), 1)), -known - low
        if len(counts) * turn.extent > LARGEST_TABLE:
            return False
        table = np.zeros((len(counts), turn.extent), np.int64)
        table[np.arange(turn.extent) < counts[:, None]] = readers
        reader = unflatten(lookup(table, cell * turn.extent + turn), extents(variables))
        self._assign(dict(zip(variables, reader, strict=True)), turn)
        self.guard.append(turn < lookup(counts, cell))
        return True

    def _pivot(self) -> bool:
        if not (steps := self._steps(self._gap)):
            return False
        var, stride = steps[0]
        tap = next((other for other, step in steps if step == 1), None)
        for window, step in steps:
            if tap and signed(step) > 1 and (window == var or size_hint(tap.extent - step) <= 0):
                # Of the windows that overlap a cell, each has just one tap on it.
                reach = window * step + tap - self._gap
                turn = Var(f"{tap}t", ceil_div(tap.extent, step))
                self._assign({window: reach // step - turn, tap: reach % step + turn * step}, turn)
                return True
        wanted = (var * stride - self._gap) * (-1 if signed(stride) < 0 else 1)
        self.guard.append(wanted % abs(stride) < 1)
        self._assign({var: wanted // abs(stride)})
        return True
