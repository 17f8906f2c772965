"""Bounds inference: which elements of an operand a block of results reads.

    y[i] += x[2*i + k - 1]    with k in range(3)

    bound(2*i + k - 1, varying={k})       2*i - 1 to 2*i + 1
    region, in one step of `t`            9 elements from 8*t - 1, if i = 4*t + j and j varies too
    BlockFootprint                        n results read 3 + 2*(n - 1) elements
    SlidingWindow                         m elements are enough for m // 2 results

`bound` is the analysis: interval arithmetic on an index, in which some variables vary over their
whole ranges and the others stay symbolic. The rest puts its answer in the form that loop
transforms, the CPU's cost model and streaming each compute with.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from tinyconv.errors import UnsupportedError
from tinyconv.ir.expr import Load
from tinyconv.ir.frozen import frozen
from tinyconv.ir.index import Division, Index, Lookup, Var
from tinyconv.ir.sizes import (
    as_plain_int,
    can_prove,
    ceil_div,
    is_dynamic,
    larger,
    room_for,
    smaller,
)
from tinyconv.ir.tables import Ramp, Ratio

LARGEST_DENOMINATOR = 1 << 16  # of the fraction that stands for a float, such as a resize's scale


class Interval(NamedTuple):
    """The values from `(base + low) / scale` to `(base + high) / scale`, both included."""

    base: Index  # in the variables that stay symbolic; it has no constant
    low: int
    high: int
    scale: int = 1

    @property
    def start(self) -> Index:
        """The least whole number in it."""
        if self.scale == 1:
            return self.base + self.low
        return (self.base + (self.low + self.scale - 1)) // self.scale

    @property
    def extent(self) -> int:
        """The most whole numbers that it can hold."""
        width = self.high - self.low + 1
        return width if self.scale == 1 else ceil_div(width - self.scale, self.scale) + 1

    def rounded(self) -> Interval:
        """Returns an interval of scale 1 for its whole numbers. The base may gain a division."""
        first = self.start
        return Interval(Index(first.terms), first.constant, first.constant + self.extent - 1)

    def with_scale(self, scale: int) -> Interval:
        """Returns the same values, written over a multiple of the present scale."""
        if scale == self.scale:
            return self
        return self.times(scale // self.scale)._replace(scale=scale)

    def plus(self, other: Interval) -> Interval:
        scale = math.lcm(self.scale, other.scale)
        a, b = self.with_scale(scale), other.with_scale(scale)
        base = a.base + b.base if b.base.terms else a.base
        return Interval(base, a.low + b.low, a.high + b.high, scale)

    def times(self, factor: int, denominator: int = 1) -> Interval:
        low, high = (self.low, self.high) if as_plain_int(factor) >= 0 else (self.high, self.low)
        base = self.base * factor if self.base.terms else self.base
        return Interval(base, low * factor, high * factor, self.scale * denominator)

    def floor_divided(self, divisor: int) -> Interval:
        """Bounds `value // divisor`, which is at most `(divisor - 1) / divisor` below the ratio."""
        low = self.low - (divisor - 1) * self.scale
        return Interval(self.base, low, self.high, self.scale * divisor)


def _between(low: int, high: int, scale: int = 1) -> Interval:
    return Interval(Index(()), low, high, scale)


def _as_ratio(number: float | Ratio) -> tuple[int, int]:
    if isinstance(number, Ratio):
        raise UnsupportedError("its scale depends on the length")
    return Fraction(number).limit_denominator(LARGEST_DENOMINATOR).as_integer_ratio()


def _through_ramp(position: Interval, ramp: Ramp) -> Interval:
    """Bounds an entry of a ramp, which scales and shifts its position in floats and rounds down."""
    for factor, addend, _ in ramp.steps:
        shift, denominator = _as_ratio(addend)
        position = position.times(*_as_ratio(factor)).plus(_between(shift, shift, denominator))
    slopes = [slope for _, slope in position.base.terms]
    if not any(slope > 0 for slope in slopes):
        return position.plus(_between(-1, 2))
    # Floats can miss a whole number, by less than half the spacing of the exact values. Rounding
    # down takes off up to 1, and so does a position past the end, which reads the last element.
    spacings = position.scale // math.gcd(position.scale, position.low, *slopes)
    return position.plus(_between(-2, 0)).plus(_between(0, 1, 2 * spacings))


def _is_static(interval: Interval) -> bool:
    return not (is_dynamic(interval.low, interval.high) or interval.base.is_dynamic)


def _bound_atom(atom: Var | Division | Lookup, varying: frozenset[Var], affine: bool) -> Interval:
    if atom.variables.isdisjoint(varying) and (isinstance(atom, Var) or not affine):
        return Interval(Index(((atom, 1),)), 0, 0)
    if not atom.variables <= varying:
        match atom:
            case Division(dividend, divisor, remainder=False) if not affine:
                return bound(dividend, varying).floor_divided(divisor).rounded()
            case Division(dividend, int(divisor), remainder=False):
                return bound(dividend, varying, affine).floor_divided(divisor)
            case Lookup(Ramp() as ramp, position) if affine:
                if _is_static(interval := bound(position, varying, affine)):
                    return _through_ramp(interval, ramp)
    return _between(*atom.bounds)


def bound(position: Index, varying: frozenset[Var], affine: bool = False) -> Interval:
    """Returns an interval that holds an index while the `varying` variables take all their values.

    Its scale is 1, and its base keeps any divisions and lookups of the other variables. With
    `affine`, the base is only a sum of multiples of those variables, and so can be solved for them:
    `i // 2` lies between `(i - 1) / 2` and `i / 2`.
    """
    if position.variables <= varying:
        return _between(*position.bounds)
    total = _between(position.constant, position.constant)
    for atom, factor in position.terms:
        total = total.plus(_bound_atom(atom, varying, affine).times(factor))
    return total


def hull(
    positions: Iterable[Index], varying: frozenset[Var], affine: bool = False
) -> Interval | None:
    """Returns one interval that bounds several indices, or None unless they move together."""
    intervals = [bound(position, varying, affine) for position in dict.fromkeys(positions)]
    if len(intervals) == 1:
        return intervals[0]
    scale = math.lcm(*(interval.scale for interval in intervals))
    intervals = [interval.with_scale(scale) for interval in intervals]
    if len({interval.base for interval in intervals}) != 1:
        return None
    low = smaller(*(interval.low for interval in intervals))
    end = larger(*(interval.high + 1 for interval in intervals))
    return Interval(intervals[0].base, low, end - 1, scale)


class Range(NamedTuple):
    """Consecutive elements on one axis of a buffer."""

    start: Index
    extent: int


def region(accesses: Sequence[Load], varying: frozenset[Var]) -> list[Range]:
    """Returns the range on each axis that some accesses to one buffer touch as `varying` vary.

    A range may run into the padding. It is the whole axis wherever that is no longer, and wherever
    no fixed amount of memory would hold it.
    """
    ranges = []
    for axis, size in enumerate(accesses[0].buffer.shape):
        interval = hull((access.indices[axis] for access in accesses), varying)
        if (
            not interval
            or can_prove(interval.extent >= size)
            or is_dynamic(room_for(interval.extent))
        ):
            ranges.append(Range(Index(()), size))
        else:
            ranges.append(Range(interval.start, interval.extent))
    return ranges


class AxisFootprint(NamedTuple):
    """How much of one axis of an operand a block of results reads."""

    extent: int  # for a single result
    strides: tuple[tuple[str, int], ...]  # what one more result adds, on each axis of the results


@frozen
class BlockFootprint:
    """The extents of the region that a block of results reads, for a block of any size."""

    axes: tuple[AxisFootprint, ...]

    @staticmethod
    def of(reads: Sequence[Load], result_axes: Sequence[Var]) -> BlockFootprint:
        """Measures the `reads` of one operand, in a formula with static sizes.

        It starts from what all the results read, and takes off a stride for each result fewer. An
        axis that moves the reads unevenly, as through a division, takes nothing off.
        """
        variables = frozenset().union(*(read.variables for read in reads))
        axes = []
        for positions in zip(*(read.indices for read in reads), strict=True):
            everything = hull(positions, variables, affine=True)
            assert everything
            extent = everything.extent
            strides = []
            for axis in result_axes:
                if stride := abs(positions[0].stride(axis) or 0):
                    extent -= stride * (axis.extent - 1)
                    strides.append((axis.name, stride))
            axes.append(AxisFootprint(extent, tuple(strides)))
        return BlockFootprint(tuple(axes))

    def extents(self, block: Mapping[str, int]) -> list[int]:
        """Returns the extents, padding included, for a block with so many results on each axis."""
        extents = []
        for axis in self.axes:  # Plain loops, since the planner spends its time here.
            extent = axis.extent
            for name, stride in axis.strides:
                extent += stride * (block[name] - 1)
            extents.append(extent)
        return extents


@frozen
class SlidingWindow:
    """Says that result i reads from `(stride*i + low) / scale` to `(stride*i + high) / scale`."""

    stride: int
    low: int
    high: int
    scale: int = 1

    @staticmethod
    def of(positions: Sequence[Index], along: Var) -> SlidingWindow | None:
        """Returns None unless all the indices move forward with `along`, at one static pace."""
        others = frozenset().union(*(position.variables for position in positions)) - {along}
        interval = hull(positions, others, affine=True)
        if not (interval and _is_static(interval)):
            return None
        stride = interval.base.stride(along) or 0
        if stride <= 0:
            return None
        numbers = stride, interval.low, interval.high, interval.scale
        common = math.gcd(*numbers)
        return SlidingWindow(*(number // common for number in numbers))

    def first(self, result: int) -> int:
        """Returns the first element that a result reads."""
        return ceil_div(self.stride * result + self.low, self.scale)

    def end(self, results: int) -> int:
        """Returns the element after the last that the first so many results read."""
        return (self.stride * (results - 1) + self.high) // self.scale + 1

    def results(self, elements: int) -> int:
        """Returns how many results can be computed from the first so many elements."""
        return ceil_div(elements * self.scale - self.high, self.stride)
