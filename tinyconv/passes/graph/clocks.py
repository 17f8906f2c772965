"""Counts, for streaming, how many elements of a value are final after some of a signal has come.

    %y = conv(%x, stride=2, kernel 5, padding 2)      has (t - 1)//2 elements ready after t of x,
                                                      and (t + 1)//2 in all if the signal ends there

A value's *clock* holds those two counts. Each is a dynamic size whose only symbol is the signal's
length, which for a signal that goes on is its length so far.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable
from fractions import Fraction

from tinyconv.errors import UnsupportedError
from tinyconv.ir.footprint import LARGEST_DENOMINATOR
from tinyconv.ir.frozen import frozen
from tinyconv.ir.sizes import (
    LONGEST_AXIS,
    Size,
    SizeFunction,
    Symbol,
    apply_function,
    can_prove,
    content,
    is_dynamic,
    larger,
    smaller,
    substitute,
)
from tinyconv.ir.types import Shape

FAR = 1 << 36  # a length so great that every `min` and `max` in a size has settled on one side


def time_axes(shape: Shape, time: Symbol) -> list[int]:
    """Returns the axes whose sizes depend on the signal's length."""
    return [a for a, size in enumerate(shape) if isinstance(size, Size) and time in size.symbols]


def at_length(size: int, length: int) -> int:
    """Evaluates a size, whose only symbol is the signal's length, at a given length."""
    return substitute(size, lambda _: length)


def rate_of(size: int) -> Fraction:
    """Returns how much a size grows with each step of a long signal."""
    growth = at_length(size, 2 * FAR) - at_length(size, FAR)
    return Fraction(growth, FAR).limit_denominator(LARGEST_DENOMINATOR)


def _atom_never_falls(atom: Symbol | SizeFunction) -> bool:
    if not isinstance(atom, SizeFunction):
        return True
    has_growing_divisor = atom.name == "//" and is_dynamic(atom.parts[1])
    return not has_growing_divisor and all(map(_never_falls, atom.parts))


def _never_falls(size: int) -> bool:
    """Whether the form of a size shows that a longer signal cannot make it smaller."""
    if not isinstance(size, Size):
        return True
    for atoms, factor in size.terms:
        match atoms:
            case (SizeFunction(name="min" | "max") as extreme,) if factor < 0:
                # t - min(t, 2) is the larger of t - t and t - 2.
                rest = size - factor * extreme.size
                return all(_never_falls(rest + factor * part) for part in extreme.parts)
    return all(
        len(atoms) == 1 and factor > 0 and _atom_never_falls(atoms[0])
        for atoms, factor in size.terms
        if atoms
    )


def _in_the_long_run(size: int) -> int:
    """Returns a size without the limits that only a short signal meets: t - min(t, 2) is t - 2."""
    if not isinstance(size, Size):
        return size
    values = {atom: atom.size for atom in size.atoms}
    for atom in size.atoms:
        if not isinstance(atom, SizeFunction):
            continue
        parts = [_in_the_long_run(part) for part in atom.parts]
        values[atom] = apply_function(atom.name, *parts)
        if atom.name in ("min", "max") and not all(map(is_dynamic, parts)):
            values[atom] = next(part for part in parts if at_length(part - values[atom], FAR) == 0)
    return sum(math.prod(values[atom] for atom in atoms) * factor for atoms, factor in size.terms)


@frozen
class StreamPosition:
    """The dynamic sizes that tell a call where it is in the signal."""

    past: Symbol  # the steps of all earlier calls
    last: Symbol  # 1 if the signal ends with this call, and otherwise 0

    def ends(self, time: Symbol) -> int:
        """Returns a size that is 1 if a chunk of `time` steps ends a signal, and otherwise 0.

        A signal with nothing in it has no end to pad, so it gives 0.
        """
        return self.last.size * smaller(self.past.size + time.size, 1)


@frozen
class Clock:
    """How many elements a value has on its time axis, in terms of the signal's length."""

    ready: int  # those that later input cannot change
    whole: int  # all of them, if the signal ends at that length
    warm_up: int = 1  # the length from which `ready` holds; before it, none are ready

    def length_for(self, elements: int) -> int:
        """Returns the length of the shortest signal that has so many elements ready."""
        lengths = range(self.warm_up, LONGEST_AXIS)
        return self.warm_up + bisect_left(lengths, elements, key=lambda n: at_length(self.ready, n))

    def ready_after(self, steps: int, unit: int) -> int:
        """Returns how many groups of `unit` elements are ready after so many steps, even few."""
        ready = self.ready // unit
        if self.warm_up == 1 and not at_length(ready, 0):
            return at_length(ready, steps)
        is_warm = smaller(larger(steps - self.warm_up + 1, 0), 1)
        return at_length(ready, steps) * is_warm

    def lag(self, period: int) -> int:
        """Returns the most steps of the input by which the ready elements trail it.

        `period` is a multiple of every stride on the way, so the lag repeats after it.
        """
        rate = rate_of(self.whole)
        lengths = range(self.warm_up, self.warm_up + period) if rate else ()
        lags = (math.ceil(n - at_length(self.ready, n) / rate) for n in lengths)
        return max(self.warm_up - 1, 0, *lags)


def clock_of(whole: int, limits: Iterable[int], warm_up: int) -> Clock:
    """Returns the clock of a value that has `whole` elements in the end.

    Each of `limits` counts the elements for which one operand is ready.
    """
    limits = list(limits)
    if not any(can_prove(limit <= whole) for limit in limits):
        # The value's own length is a limit too, but an element that was ready must stay so.
        length = whole if _never_falls(whole) else _in_the_long_run(whole)
        if not (_never_falls(length) and can_prove(length <= whole)):
            raise UnsupportedError(f"a longer signal can make its length, {whole}, shorter")
        limits.append(length)
    # A common factor stays outside the `min`, where later passes can see it.
    unit = math.gcd(*map(content, limits))
    clock = Clock(unit * smaller(*(limit // unit for limit in limits)), whole, warm_up)
    if at_length(clock.ready, warm_up) > 0:
        return clock
    return Clock(clock.ready, whole, clock.length_for(1))
