"""Defines resizing along one axis, by picking the nearest element or by interpolating.

A resize of several axes is a chain of these ops. The kernel works out each source position, so no
table depends on the size, which can be dynamic.
"""

from __future__ import annotations

from functools import reduce
from typing import Literal

import numpy as np

from tinyconv.ir.expr import Buffer, Convert, Expr, apply, number, select
from tinyconv.ir.formula import Axes, Formula
from tinyconv.ir.frozen import frozen
from tinyconv.ir.index import Index, Var, evenly_spaced, index, lookup, within
from tinyconv.ir.ops.base import Op
from tinyconv.ir.ops.requirements import require
from tinyconv.ir.sizes import LONGEST_AXIS, is_dynamic
from tinyconv.ir.tables import AffineSteps, Ramp, Ratio, has_ratios
from tinyconv.ir.types import Shape

__all__ = ["Resample"]

Interpolation = Literal["floor", "ceil", "linear", "cubic"]
# The elements that an interpolation reads, counted from the one at or before the source position.
TAPS = {"linear": (0, 1), "cubic": (-1, 0, 1, 2)}
# So many positions are computed, to see whether those picked follow a rule such as i // 2.
MOST_POSITIONS_TRIED = 1 << 20


def _as_expr(factor: float | Ratio) -> Expr | float:
    """Returns a number as it is, and a ratio of sizes as an expression with its rounding."""
    if not isinstance(factor, Ratio):
        return factor
    quotient = number(factor.numerator, "float64") / factor.denominator
    return Convert(Convert(quotient, factor.dtype), "float64")


@frozen
class Resample(Op):
    """Resizes the axis `dim` to `size` elements.

    Element i of the result is x at the position that `steps`, a chain of multiply-adds, makes of i.
    `kind` says how a position between two elements is read. Beyond an edge, the element at the edge
    repeats.
    """

    dim: int
    size: int
    steps: AffineSteps
    kind: Interpolation
    cubic_a: float = -0.75  # the parameter of Keys's cubic kernel
    exclude_outside: bool = False  # taps past an edge take no part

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
        (x,) = operands
        along = axes[self.dim]
        last = x.shape[self.dim] - 1

        def read(position: Index) -> Expr:
            return x[*axes[: self.dim], position, *axes[self.dim + 1 :]]

        def floor(low: int, high: int) -> Index:
            """Rounds the source position down, and clamps it between two limits."""
            return lookup(Ramp(self.steps, (low, high)), along)

        if self.kind not in TAPS:
            return Formula(axes, read(self._nearest(along, last)))
        # Two elements past an edge, every tap reads the edge itself.
        start = floor(-2, last + 1)
        place: Expr = Convert(index(along), "float64")
        for factor, addend, _ in self.steps:
            place = place * _as_expr(factor) + _as_expr(addend)
        fraction: Expr = Convert(place - Convert(start, "float64"), x.dtype)
        fraction = apply("min", apply("max", fraction, 0.0), 1.0)
        weights = {tap: self._weight(tap, fraction) for tap in TAPS[self.kind]}
        if self.exclude_outside:
            weights = {
                tap: select(within([start + tap], [last + 1]), weight, 0.0)
                for tap, weight in weights.items()
            }
        terms = (read(floor(-tap, last - tap) + tap) * weight for tap, weight in weights.items())
        value = reduce(Expr.__add__, terms)
        if self.exclude_outside:
            value /= reduce(Expr.__add__, weights.values())
        return Formula(axes, value)

    def _nearest(self, along: Var, last: int) -> Index:
        """Returns the index of the element to pick, as plain arithmetic where that is the same."""
        if self.kind == "ceil":  # ceil(x) is -floor(-x)
            sign = -1
            ramp = Ramp((*self.steps, (-1.0, 0.0, "float64")), (-last, 0))
        else:
            sign = 1
            ramp = Ramp(self.steps, (0, last))

        count, tried = self.size, ramp
        if is_dynamic(count, last):  # The rule must hold for an axis of any length.
            count = MOST_POSITIONS_TRIED
            tried = Ramp(ramp.steps, (0, LONGEST_AXIS) if sign > 0 else (-LONGEST_AXIS, 0))
        if 0 < count <= MOST_POSITIONS_TRIED and not has_ratios(self.steps):
            rule = evenly_spaced(sign * tried.at(np.arange(count)), along)
            # `within` gives no condition if the index is known to lie inside.
            if rule is not None and not within([rule], [last + 1]):
                return rule
        return lookup(ramp, along) * sign

    def _weight(self, tap: int, fraction: Expr) -> Expr:
        """Returns the weight of a tap, for a position that lies `fraction` past tap 0."""
        distance = tap - fraction if tap > 0 else fraction - tap
        a = self.cubic_a
        if self.kind == "linear":
            return 1.0 - distance
        if tap in (0, 1):
            return ((a + 2) * distance - (a + 3)) * distance * distance + 1
        return a * (((distance - 5) * distance + 8) * distance - 4)
