"""How far along a signal each value is, and which cells of an operand a result reads.

    %y = conv(%x, stride=2, kernel 5, padding 2)      reads x from 2*i - 2 to 2*i + 2
                                                      has (t - 1)//2 cells ready after t of x

A clock is written in the signal's length. For a signal that goes on, that is its length so far.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable
from fractions import Fraction

from tinyconv.errors import UnsupportedError
from tinyconv.ir.frozen import cached_property, frozen
from tinyconv.ir.index import Atom, Division, Index, Lookup, Var, ceil_div
from tinyconv.ir.sizes import (
    LONGEST_AXIS,
    Function,
    Size,
    Symbol,
    apply_function,
    can_prove,
    content,
    is_dynamic,
    smaller,
    substitute,
)
from tinyconv.ir.tables import Ramp, Ratio

FAR = 1 << 36  # a length by which every bound has taken effect
FINEST = 1 << 16  # the largest denominator of a rate
WHOLE_AXIS = "it needs the whole axis, or its length"


def at(size: int, length: int) -> int:
    """`size` has no symbol but the signal's length."""
    return substitute(size, lambda _: length)


def rate_of(size: int) -> Fraction:
    return Fraction(at(size, 2 * FAR) - at(size, FAR), FAR).limit_denominator(FINEST)


def _never_falls(size: int) -> bool:
    def rises(atom: object) -> bool:
        if not isinstance(atom, Function):
            return True
        return all(map(_never_falls, atom.parts)) and not (
            atom.name == "//" and is_dynamic(atom.parts[1])
        )

    terms = size.terms if isinstance(size, Size) else ()
    for product, factor in terms:
        match product:
            case (Function(name="min" | "max") as bound,) if factor < 0:
                # t - min(t, 2) is the larger of t - t and t - 2.
                rest = size - factor * bound.size
                return all(_never_falls(rest + factor * part) for part in bound.parts)
    return all(len(p) == 1 and factor > 0 and rises(p[0]) for p, factor in terms if p)


def in_the_long_run(size: int) -> int:
    """Without the bounds that only a short signal meets: t - min(t, 2) is t - 2."""
    if not isinstance(size, Size):
        return size
    values = {atom: atom.size for atom in size.atoms}
    for atom in (atom for atom in size.atoms if isinstance(atom, Function)):
        parts = list(map(in_the_long_run, atom.parts))
        values[atom] = apply_function(atom.name, *parts)
        if atom.name in ("min", "max") and not all(map(is_dynamic, parts)):
            values[atom] = next(part for part in parts if at(part - values[atom], FAR) == 0)
    return sum(math.prod(map(values.__getitem__, p)) * factor for p, factor in size.terms)


@frozen
class Progress:
    """The sizes that tell a call where it is."""

    past: Symbol  # the steps of all earlier calls
    last: Symbol  # 1 if the signal ends with this one

    def ends(self, time: Symbol) -> int:
        """1 or 0. A signal with nothing in it has no end to pad."""
        return self.last.size * smaller(self.past.size + time.size, 1)


@frozen
class Clock:
    ready: int  # cells that later input cannot change, once the signal is `wakes` long
    whole: int  # cells of a signal that ends there
    wakes: int = 1

    def reaches(self, cells: int) -> int:
        """The shortest signal that has so many ready."""
        lengths = range(self.wakes, LONGEST_AXIS)
        return self.wakes + bisect_left(lengths, cells, key=lambda n: at(self.ready, n))

    def lag(self, period: int) -> int:
        """In steps of the input. `period` is a multiple of every stride on the way."""
        lengths, rate = range(self.wakes, self.wakes + period), rate_of(self.whole)
        lags = (math.ceil(n - at(self.ready, n) / rate) for n in lengths if rate)
        return max(self.wakes - 1, 0, *lags)


def clock_of(whole: int, possible: Iterable[int], wakes: int) -> Clock:
    """Each of `possible` is a number of cells for which one operand is ready."""
    possible = list(possible)
    if not any(can_prove(cells <= whole) for cells in possible):
        possible.append(limit := whole if _never_falls(whole) else in_the_long_run(whole))
        if not (_never_falls(limit) and can_prove(limit <= whole)):
            raise UnsupportedError(f"a longer signal can make its length, {whole}, shorter")
    unit = math.gcd(*map(content, possible))
    clock = Clock(unit * smaller(*(cells // unit for cells in possible)), whole, wakes)
    return clock if at(clock.ready, wakes) > 0 else Clock(clock.ready, whole, clock.reaches(1))


@frozen
class Reach:
    """Result i reads cells from `slope*i + low` to `slope*i + high`."""

    slope: Fraction
    low: Fraction
    high: Fraction

    @staticmethod
    def of(slope: Fraction | int, low: Fraction | int, high: Fraction | int) -> Reach:
        return Reach(Fraction(slope), Fraction(low), Fraction(high))

    def __add__(self, other: Reach) -> Reach:
        return Reach(self.slope + other.slope, self.low + other.low, self.high + other.high)

    def __mul__(self, factor: Fraction | int) -> Reach:
        return Reach(self.slope * factor, *sorted((self.low * factor, self.high * factor)))

    @cached_property
    def _integers(self) -> tuple[int, int, int, int]:
        parts = self.slope, self.low, self.high
        unit = math.lcm(*(part.denominator for part in parts))
        return int(self.slope * unit), int(self.low * unit), int(self.high * unit), unit

    def first(self, result: int) -> int:
        slope, low, _, unit = self._integers
        return ceil_div(slope * result + low, unit)

    def end(self, results: int) -> int:
        """After the last cell that so many results read."""
        slope, _, high, unit = self._integers
        return (slope * (results - 1) + high) // unit + 1

    def results(self, cells: int) -> int:
        """How many can be computed from so many cells."""
        slope, _, high, unit = self._integers
        return ceil_div(cells * unit - high, slope)


def _fraction(number: float | Ratio) -> Fraction:
    if isinstance(number, Ratio):
        raise UnsupportedError("its scale depends on the length")
    return Fraction(number).limit_denominator(FINEST)


def _reach_of_atom(atom: Atom, along: Var) -> Reach:
    match atom:
        case Var() if atom == along:
            return Reach.of(1, 0, 0)
        case Division(dividend, int(by), False) if along in atom.variables:
            return (_reach(dividend, along) + Reach.of(0, 1 - by, 0)) * Fraction(1, by)
        case Lookup(Ramp(steps), position) if along in atom.variables:
            reach = _reach(position, along)
            for factor, addend, _ in steps:
                reach = reach * _fraction(factor) + Reach.of(0, *[_fraction(addend)] * 2)
            # Floating point can miss a whole number, and a cell past the end reads the last one.
            slack = Fraction(1, 2 * math.lcm(reach.slope.denominator, reach.low.denominator))
            return reach + (Reach.of(0, -2, slack) if reach.slope > 0 else Reach.of(0, -1, 2))
    if is_dynamic(*atom.bounds):
        raise UnsupportedError(WHOLE_AXIS)
    return Reach.of(0, *atom.bounds)


def _reach(position: Index, along: Var) -> Reach:
    if is_dynamic(position.constant, *(factor for _, factor in position.terms)):
        raise UnsupportedError(WHOLE_AXIS)
    start = Reach.of(0, position.constant, position.constant)
    return sum((_reach_of_atom(atom, along) * factor for atom, factor in position.terms), start)


def reach_of(positions: Iterable[Index], along: Var) -> Reach:
    """Raises UnsupportedError unless they all move forward with `along`, at one pace."""
    found = [_reach(position, along) for position in positions]
    if len({reach.slope for reach in found}) > 1 or found[0].slope <= 0:
        raise UnsupportedError(WHOLE_AXIS)
    return Reach(found[0].slope, min(r.low for r in found), max(r.high for r in found))
