"""The part that each operand and axis plays in a reduction, read from what indexes what.

    [n, g, o, w] += x[n, g, c, w + k] * weight[g, o, c, k]

The weight is the factor that can be packed ahead. Channels (o) index only it, pixels (n, w) never
do, and groups (g) index both. No name plays a part.
"""

from __future__ import annotations

import math

from tinyconv.ir.expr import Apply, Cast, Expr, Load, loads, rounds
from tinyconv.ir.formula import Axes, Formula, extents
from tinyconv.ir.frozen import cached_property, frozen
from tinyconv.ir.index import within
from tinyconv.ir.sizes import size_hint


def _uncast(factor: Expr) -> Load | None:
    while (isinstance(factor, Cast) or rounds(factor)) and factor.children:
        (factor,) = factor.children
    return factor if isinstance(factor, Load) else None


def _is_inside(load: Load) -> bool:
    return not within(load.indices, load.buffer.shape)


def can_be_packed(load: Load) -> bool:
    """Whether a copy with an axis for each of its variables needs no guard, and is no larger."""
    return (
        _is_inside(load)
        and size_hint(math.prod(extents([*load.variables])) - load.buffer.size) <= 0
    )


@frozen
class Contraction:
    formula: Formula

    @cached_property
    def factors(self) -> tuple[Load, ...]:
        """The two operands whose products it adds, or else none."""
        match self.formula.term[1]:
            case Apply("mul", (first, second)) if self.formula.combine == "add":
                one, other = _uncast(first), _uncast(second)
                if one and other and one.buffer != other.buffer:
                    return one, other
        return ()

    @cached_property
    def weight(self) -> Load | None:
        """If either factor would do, the second: `lower_conv` puts the one known earlier there."""
        return next(filter(can_be_packed, reversed(self.factors)), None)

    @cached_property
    def input(self) -> Load:
        """Of the other operands, the one that the most axes index."""
        others = (load for load in loads(self.formula.value) if load != self.weight)
        return max(others, key=lambda load: len(load.variables))

    @cached_property
    def channels(self) -> Axes:
        own = self.weight.variables - self.input.variables if self.weight else frozenset()
        return tuple(axis for axis in self.formula.axes if axis in own)

    @cached_property
    def groups(self) -> Axes:
        """With no weight, those that index the input's own channels, as in pooling."""
        if self.weight:
            shared = self.weight.variables & self.input.variables
        else:
            shared = frozenset().union(*(i.variables for i in self.input.indices[:2][-1:]))
        return tuple(axis for axis in self.formula.axes if axis in shared)

    @cached_property
    def pixels(self) -> Axes:
        return tuple(a for a in self.formula.axes if a not in self.channels + self.groups)

    @cached_property
    def taps(self) -> Axes:
        """The axes of the sum that move along the input together with a pixel."""
        moved = (i.variables for i in self.input.indices if i.variables & set(self.pixels))
        windows = frozenset().union(*moved)
        return tuple(axis for axis in self.formula.over if axis in windows)

    @property
    def has_lone_input(self) -> bool:
        """Whether a padded copy of the input can stand in for it, and for the tests of bounds."""
        guard, term = self.formula.term
        if guard and not (self.factors or _uncast(term)):  # padding would not make the term vanish
            return False
        others = (load for load in loads(self.formula.value) if load != self.input)
        return all(load.buffer != self.input.buffer and _is_inside(load) for load in others)

    @property
    def reads_each_cell_once(self) -> bool:
        formula = self.formula
        is_plain = not (self.factors or formula.term[0]) and bool(loads(formula.value))
        cells = math.prod(extents(formula.axes + formula.over))
        return is_plain and self.input.buffer.size == cells

    @property
    def is_over_rows(self) -> bool:
        """Whether it reduces whole axes, as opposed to windows or the terms of a product."""
        over = frozenset(self.formula.over)
        if not self.reads_each_cell_once:
            return False
        steps = (i.terms[0][0].variables for i in self.input.indices if i.variables & over)
        return all(largest <= over for largest in steps)
