"""Sorts a reduction's operands and axes by the part that they play, read from what indexes what.

    [n, g, o, w] += x[n, g, c, w + k] * weight[g, o, c, k]

The weight is the factor that can be packed ahead. Channels (o) index only it, pixels (n, w) never
do, and groups (g) index both. In a batched matrix product these are the N, M and batch axes. Both
planners read a formula this way, and no name plays a part.
"""

from __future__ import annotations

import math

from tinyconv.ir.expr import Apply, Convert, Expr, Load, loads, rounds
from tinyconv.ir.formula import Axes, Formula, extents
from tinyconv.ir.frozen import cached_property, frozen
from tinyconv.ir.index import within
from tinyconv.ir.sizes import size_hint


def _as_load(factor: Expr) -> Load | None:
    """Returns the load under any casts and roundings, or None if there is something else."""
    while (isinstance(factor, Convert) or rounds(factor)) and factor.children:
        (factor,) = factor.children
    return factor if isinstance(factor, Load) else None


def _is_in_bounds(load: Load) -> bool:
    return not within(load.indices, load.buffer.shape)


def can_be_packed(load: Load) -> bool:
    """Whether a copy with an axis for each variable of a load needs no guard, and is no larger."""
    if not _is_in_bounds(load):
        return False
    packed_size = math.prod(variable.extent for variable in load.variables)
    return size_hint(packed_size - load.buffer.size) <= 0


@frozen
class Contraction:
    """A reduction seen as a matrix product. Pooling and the like have no weight."""

    formula: Formula

    @cached_property
    def factors(self) -> tuple[Load, ...]:
        """The two operands whose products it adds, or else none."""
        _, term = self.formula.term
        match term:
            case Apply("mul", (left, right)) if self.formula.combine == "add":
                first, second = _as_load(left), _as_load(right)
                if first and second and first.buffer != second.buffer:
                    return first, second
        return ()

    @cached_property
    def weight(self) -> Load | None:
        """The factor that can be packed.

        If both can, it is the second, where `lower_conv` puts the operand that is known earlier.
        """
        return next(filter(can_be_packed, reversed(self.factors)), None)

    @cached_property
    def input(self) -> Load:
        """The load, other than the weight, that the most axes index."""
        others = (load for load in loads(self.formula.value) if load != self.weight)
        return max(others, key=lambda load: len(load.variables))

    @cached_property
    def channels(self) -> Axes:
        """The axes of the result that index the weight and not the input."""
        if not self.weight:
            return ()
        weight_only = self.weight.variables - self.input.variables
        return tuple(axis for axis in self.formula.axes if axis in weight_only)

    @cached_property
    def groups(self) -> Axes:
        """The axes of the result that index both operands.

        With no weight, they are those that index the input's channels: its second axis, or its only
        one.
        """
        indices = self.input.indices
        if self.weight:
            shared = self.weight.variables & self.input.variables
        elif indices:
            shared = indices[min(1, len(indices) - 1)].variables
        else:
            return ()
        return tuple(axis for axis in self.formula.axes if axis in shared)

    @cached_property
    def pixels(self) -> Axes:
        """The other axes of the result, along which the weights are reused."""
        return tuple(a for a in self.formula.axes if a not in self.channels + self.groups)

    @cached_property
    def taps(self) -> Axes:
        """The axes of the sum that move along the input together with a pixel: its window."""
        spatial = (i.variables for i in self.input.indices if i.variables & set(self.pixels))
        windows = frozenset().union(*spatial)
        return tuple(axis for axis in self.formula.over if axis in windows)

    @property
    def has_lone_input(self) -> bool:
        """Whether a padded copy of the input can stand in for it, and for the tests of bounds."""
        guard, term = self.formula.term
        if guard and not (self.factors or _as_load(term)):
            return False  # Reading padding would not make the term vanish.
        others = (load for load in loads(self.formula.value) if load != self.input)
        return all(load.buffer != self.input.buffer and _is_in_bounds(load) for load in others)

    @property
    def reads_each_element_once(self) -> bool:
        """Whether it has no product, no guard, and one term for each element of its input."""
        formula = self.formula
        guard, _ = formula.term
        if self.factors or guard or not loads(formula.value):
            return False
        return self.input.buffer.size == math.prod(extents(formula.axes + formula.over))

    @property
    def is_over_rows(self) -> bool:
        """Whether it reduces whole axes, as opposed to windows or the terms of a product."""
        if not self.reads_each_element_once:
            return False
        # In a window, such as x[2*i + k], the term with the largest factor is not summed.
        over = frozenset(self.formula.over)
        leading = (i.terms[0][0] for i in self.input.indices if i.variables & over)
        return all(atom.variables <= over for atom in leading)
