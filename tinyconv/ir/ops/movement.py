"""Defines the ops that only move elements: pads, flips, reshapes, slices and their kin."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations
from typing import Literal

from tinyconv.ir.evaluate import Array
from tinyconv.ir.expr import Buffer, Const, Expr, select
from tinyconv.ir.formula import Axes, Formula
from tinyconv.ir.frozen import frozen
from tinyconv.ir.index import Index, flatten, lookup, row_major, unflatten, within
from tinyconv.ir.ops.base import Op
from tinyconv.ir.ops.elementwise import broadcast_shape, read_broadcast
from tinyconv.ir.ops.requirements import agreed, all_equal, equal, require
from tinyconv.ir.sizes import (
    LARGE,
    can_prove,
    distance,
    holds,
    is_dynamic,
    larger,
    smaller,
    upper_bound,
)
from tinyconv.ir.types import AxisRange, Shape, length

__all__ = ["Concat", "Expand", "Flip", "Pad", "Permute", "Reshape", "Slice", "Take"]

PadMode = Literal["constant", "reflect", "replicate", "circular"]
Pads = tuple[tuple[int, int], ...]
"""The elements to add before and after each axis, first axis first."""

# A constant that is broadcast to more elements than this is not written out.
LARGEST_BROADCAST = 1 << 16


def check_pad_mode(mode: PadMode, sizes: Shape, pads: Pads) -> None:
    """Requires that the pads fit their mode. As in torch, none reflects or wraps twice."""
    for size, pair in zip(sizes, pads, strict=True):
        if mode == "reflect":
            widest = larger(size - 1, 0)
        elif mode == "circular":
            widest = size
        else:  # An edge can be repeated any number of times, unless the axis is empty.
            widest = smaller(size, 1) * upper_bound(larger(*pair))
        require(
            mode == "constant" or larger(*pair) <= widest,
            f"{mode} padding {pair} is too wide for an axis of size {size}; at most {widest} fits",
        )


def read_extended(x: Buffer, at: Sequence[Index], mode: PadMode, axis: int = 0) -> Expr:
    """Reads `x` as if it went on beyond its edges, by reflecting, replicating or wrapping.

    It handles the axes from `axis` on. The earlier indices must lie inside already.
    """
    if axis == len(at):
        return x[tuple(at)]
    position, size = at[axis], x.shape[axis]

    def read(source: Index) -> Expr:
        return read_extended(x, [*at[:axis], source, *at[axis + 1 :]], mode, axis + 1)

    # These are the positions to read where `position` lies before the start, and after the end.
    before, after = {
        "reflect": (-position, 2 * size - 2 - position),
        "replicate": (Index(()), Index((), size - 1)),
        "circular": (position + size, position - size),
    }[mode]
    value = read(position)
    for inside, source in [(position >= 0, before), (position < size, after)]:
        if inside.decided is not True:
            value = select([inside], value, read(source))
    return value


class Movement(Op):
    """The base class of the ops that only copy elements, and so take any dtype."""

    takes_integers = True
    moves_elements = True


@frozen
class Pad(Movement):
    """Extends every axis; a negative amount crops it."""

    pads: Pads
    mode: PadMode = "constant"
    value: float = 0.0

    uses_length_only_at_edge = True

    def shape(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        check_pad_mode(self.mode, self._source_shape(x), self.pads)
        for size, (before, after) in zip(x, self.pads, strict=True):
            require(
                size + smaller(before, 0) + smaller(after, 0) >= 0,
                f"padding {(before, after)} crops more than an axis of size {size} has",
            )
        return tuple(size + sum(pair) for size, pair in zip(x, self.pads, strict=True))

    @property
    def may_crop(self) -> bool:
        return not all(can_prove(amount >= 0) for pair in self.pads for amount in pair)

    def _source_shape(self, x: Shape) -> Shape:
        """Returns the shape that the padding is taken from.

        torch wraps what is left after cropping, but reflects the whole axis.
        """
        if self.mode != "circular":
            return x
        return tuple(
            n + smaller(a, 0) + smaller(b, 0) for n, (a, b) in zip(x, self.pads, strict=True)
        )

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        (x,) = operands
        at = [axis - before for axis, (before, _) in zip(axes, self.pads, strict=True)]
        if 0 in x.shape:
            return Formula(axes, Const(self.value, x.dtype))
        if self.mode == "constant":
            return Formula(axes, select(within(at, x.shape), x[tuple(at)], self.value))
        if self.mode == "circular" and self.may_crop:
            crops = [larger(-before, 0) for before, _ in self.pads]
            wrapped = zip(at, crops, self._source_shape(x.shape), strict=True)
            return Formula(axes, x[tuple((i - crop) % size + crop for i, crop, size in wrapped)])
        return Formula(axes, read_extended(x, at, self.mode))


@frozen
class Flip(Movement):
    """Reverses the axes `dims`."""

    dims: tuple[int, ...]

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        at = (a.extent - 1 - a if dim in self.dims else a for dim, a in enumerate(axes))
        return Formula(axes, operands[0][tuple(at)])


@frozen
class Reshape(Movement):
    """Gives the same elements, in row-major order, the shape `to`."""

    to: Shape

    def shape(self, *shapes: Shape) -> Shape:
        have, want = math.prod(shapes[0]), math.prod(self.to)
        require(equal(have, want), f"{shapes[0]} has {have} elements, but {self.to} has {want}")
        require([size >= 0 for size in self.to], f"{self.to} has a negative size")
        return self.to

    def _refined(self, x: Shape) -> Shape:
        """Rewrites the dynamic sizes of `x` as products of consecutive sizes of the result.

        A reshape of h to (h//2, 2) requires h to be 2*(h//2), and in that form the indices
        simplify. If the products do not account for all the elements, it returns `x`.
        """
        runs = combinations(range(len(self.to) + 1), 2)
        products = [math.prod(self.to[start:end]) for start, end in runs]

        def as_product(size: int) -> int:
            for product in filter(is_dynamic, products):
                if can_prove(product <= size) and upper_bound(size - product) < LARGE:
                    return product
            return size

        refined = tuple(map(as_product, x))
        return refined if math.prod(refined) == math.prod(self.to) else x

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        (x,) = operands
        shape = x.shape if math.prod(x.shape) == math.prod(self.to) else self._refined(x.shape)
        return Formula(axes, x[unflatten(flatten(axes, row_major(self.to)), shape)])

    def evaluate(self, *arrays: Array) -> Array:
        return arrays[0].reshape(self.to)


@frozen
class Concat(Movement):
    """Joins its operands along the axis `dim`."""

    dim: int

    uses_length_only_at_edge = True

    def operand_names(self, count: int) -> Sequence[str]:
        return [f"part{number}" for number in range(count)]

    def shape(self, *shapes: Shape) -> Shape:
        problem = f"shapes {', '.join(map(str, shapes))} may differ only on axis {self.dim}"
        require(len(set(map(len, shapes))) == 1, problem)
        axes = enumerate(zip(*shapes, strict=True))
        return tuple(sum(n) if dim == self.dim else agreed(n, problem) for dim, n in axes)

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        parts = [part for part in operands if part.shape[self.dim]]
        starts = [0, *accumulate(part.shape[self.dim] for part in parts)]
        along = axes[self.dim]

        def search(first: int, end: int) -> Expr:
            """Selects among `parts[first:end]` by bisection."""
            middle = (first + end) // 2
            if middle == first:
                return parts[first][*axes[: self.dim], along - starts[first], *axes[self.dim + 1 :]]
            return select([along < starts[middle]], search(first, middle), search(middle, end))

        return Formula(axes, search(0, len(parts)))


@frozen
class Permute(Movement):
    """Reorders axes: axis i of the result is axis `dims[i]` of the operand."""

    dims: tuple[int, ...]

    def shape(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        require(
            sorted(self.dims) == list(range(len(x))),
            f"dims {self.dims} must name each axis of {x} once",
        )
        return tuple(x[dim] for dim in self.dims)

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        return Formula(axes, operands[0][tuple(axes[self.dims.index(d)] for d in range(len(axes)))])


@frozen
class Expand(Movement):
    """Broadcasts its operand to the shape `to`."""

    to: Shape
    stretched: tuple[
        int, ...
    ] = ()  # the axes of `to` on which a dynamic size is repeated if it is 1

    def stretched_sizes(self, x: Shape) -> dict[int, int]:
        """Returns the operand's size on each stretched axis, unless a number has replaced it."""
        sizes = {axis: x[axis - len(self.to)] for axis in self.stretched}
        return {axis: n for axis, n in sizes.items() if is_dynamic(n) and n != self.to[axis]}

    def shape(self, *shapes: Shape) -> Shape:
        x = list(shapes[0])
        for axis, size in self.stretched_sizes(shapes[0]).items():
            misfit = smaller(distance(size, 1), distance(size, self.to[axis]))
            require(misfit <= 0, f"{size} must be 1 or {self.to[axis]}, to broadcast to {self.to}")
            x[axis - len(self.to)] = 1
        whole = broadcast_shape(tuple(x), self.to)
        problem = f"{shapes[0]} is larger than {self.to}"
        require(len(whole) == len(self.to), problem)
        require(all_equal(whole, self.to), problem)
        require([size >= 0 for size in self.to], f"{self.to} has a negative size")
        return self.to

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        (x,) = operands
        at = list(read_broadcast(x, axes).indices)
        for axis, size in self.stretched_sizes(x.shape).items():
            at[axis - len(self.to)] = axes[axis] * holds(size - 2)
        return Formula(axes, x[tuple(at)])


@frozen
class Slice(Movement):
    """Keeps an evenly spaced range of each axis."""

    cells: tuple[AxisRange, ...]  # the range that is kept of each axis

    def shape(self, *shapes: Shape) -> Shape:
        for kept, size in zip(self.cells, shapes[0], strict=True):
            if count := length(kept):
                ends = kept.start, kept.start + kept.step * (count - 1)
                slack = smaller(*ends, *(size - 1 - end for end in ends))
                # Either both ends lie inside the axis, or a dynamic count turns out to be zero.
                require(larger(slack, -count) >= 0, f"an axis of size {size} lacks {kept}")
        return tuple(map(length, self.cells))

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        at = (kept.start + kept.step * axis for kept, axis in zip(self.cells, axes, strict=True))
        return Formula(axes, operands[0][tuple(at)])


@dataclass(frozen=True, eq=False)
class Take(Movement):
    """Computes `x[indices]` for constant indices, with a result of shape `to`.

    Each axis of x has an array of positions that broadcasts to `to`, or else a tuple of strides:
    how far a step along each axis of the result moves along this one.
    """

    to: Shape
    indices: tuple[Array | tuple[int, ...], ...]

    @property
    def attributes(self) -> str:
        return ", ".join(
            f"steps {i}" if isinstance(i, tuple) else f"table {i.shape}" for i in self.indices
        )

    def shape(self, *shapes: Shape) -> Shape:
        for table, size in zip(self.indices, shapes[0], strict=True):
            if not isinstance(table, tuple) and table.size:
                require(size > int(table.max()), f"an axis of size {size} lacks {table.max()}")
        require([size >= 0 for size in self.to], f"{self.to} has a negative size")
        return self.to

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        def position(table: Array | tuple[int, ...]) -> Index:
            if isinstance(table, tuple):
                return flatten(axes, table)
            varying = [
                axis if size > 1 else 0 for axis, size in zip(axes, table.shape, strict=True)
            ]
            return lookup(table, flatten(varying, row_major(table.shape)))

        return Formula(axes, operands[0][tuple(map(position, self.indices))])
