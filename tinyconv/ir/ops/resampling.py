"""Resizing along one axis, with each cell's place worked out by the kernel."""

from __future__ import annotations

from functools import reduce
from typing import Literal

import numpy as np

from tinyconv.ir.expr import Buffer, Cast, Expr, apply, number, select
from tinyconv.ir.formula import Axes, Formula
from tinyconv.ir.frozen import frozen
from tinyconv.ir.index import Index, Var, evenly_spaced, lookup, within
from tinyconv.ir.ops.base import Op, require
from tinyconv.ir.sizes import LONGEST_AXIS, is_dynamic
from tinyconv.ir.tables import Ramp, Ratio, Steps, has_ratios
from tinyconv.ir.types import Shape

Kind = Literal["floor", "ceil", "linear", "cubic"]
TAPS = {"linear": (0, 1), "cubic": (-1, 0, 1, 2)}
MOST_CELLS_TRIED = 1 << 20  # to see whether the cells picked are just i // n


def _value(factor: float | Ratio) -> Expr | float:
    if not isinstance(factor, Ratio):
        return factor
    quotient = number(factor.numerator, "float64") / factor.denominator
    return Cast(Cast(quotient, factor.dtype), "float64")


@frozen
class Resample(Op):
    """Cell i of the result is x at the place that `steps` make of i. The edges repeat for ever."""

    dim: int
    size: int
    steps: Steps
    kind: Kind
    cubic_a: float = -0.75
    exclude_outside: bool = False  # the cells past an edge take no part

    uses_length_only_at_edge = True

    @property
    def takes_integers(self) -> bool:  # type: ignore[override]
        return self.kind not in TAPS

    def shape(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        require(
            0 <= self.dim < len(x) and x[self.dim] > 0, f"x of shape {x} lacks an axis {self.dim}"
        )
        require(not is_dynamic(self.size) or self.size > 0, "the result would be empty")
        return *x[: self.dim], self.size, *x[self.dim + 1 :]

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        (x,), along = operands, axes[self.dim]
        last = x.shape[self.dim] - 1

        def read(cell: Index) -> Expr:
            return x[*axes[: self.dim], cell, *axes[self.dim + 1 :]]

        def floor(low: int, high: int) -> Index:
            return lookup(Ramp(self.steps, (low, high)), along)

        if self.kind not in TAPS:
            return Formula(axes, read(self._nearest(along, last)))
        # Two cells past an edge, every tap reads the edge itself.
        start = floor(-2, last + 1)
        place: Expr = Cast(along + 0, "float64")
        for factor, addend, _ in self.steps:
            place = place * _value(factor) + _value(addend)
        fraction: Expr = Cast(place - Cast(start, "float64"), x.dtype)
        fraction = apply("min", apply("max", fraction, 0.0), 1.0)
        weights = {tap: self._weight(tap, fraction) for tap in TAPS[self.kind]}
        if self.exclude_outside:
            weights = {
                tap: select(within([start + tap], [last + 1]), weight, 0.0)
                for tap, weight in weights.items()
            }
        terms = (read(floor(-tap, last - tap) + tap) * weight for tap, weight in weights.items())
        value = reduce(Expr.__add__, terms)
        return Formula(
            axes, value / reduce(Expr.__add__, weights.values()) if self.exclude_outside else value
        )

    def _nearest(self, along: Var, last: int) -> Index:
        sign, ramp = 1, Ramp(self.steps, (0, last))
        if self.kind == "ceil":
            sign, ramp = -1, Ramp((*self.steps, (-1.0, 0.0, "float64")), (-last, 0))
        count, tried = self.size, ramp
        if is_dynamic(count, last):
            count, tried = (
                MOST_CELLS_TRIED,
                Ramp(ramp.steps, (min(sign, 0) * LONGEST_AXIS, max(sign, 0) * LONGEST_AXIS)),
            )
        if 0 < count <= MOST_CELLS_TRIED and not has_ratios(self.steps):
            even = evenly_spaced(sign * tried.at(np.arange(count)), along)
            if even is not None and not within([even], [last + 1]):
                return even
        return lookup(ramp, along) * sign

    def _weight(self, tap: int, fraction: Expr) -> Expr:
        distance, a = tap - fraction if tap > 0 else fraction - tap, self.cubic_a
        if self.kind == "linear":
            return 1.0 - distance
        if tap in (0, 1):
            return ((a + 2) * distance - (a + 3)) * distance * distance + 1
        return a * (((distance - 5) * distance + 8) * distance - 4)
