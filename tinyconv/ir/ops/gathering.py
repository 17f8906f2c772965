"""Defines indexing by the values of a tensor, and the two ops from which a sort is built.

A sort is two reductions and a gather. `Rank` counts the elements that precede each one, `Unrank`
inverts that permutation, and `Gather` applies it.
"""

from __future__ import annotations

from collections.abc import Sequence

from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.expr import Buffer, Convert, Expr, IndirectLoad, apply
from tinyconv.ir.formula import Axes, Formula
from tinyconv.ir.frozen import frozen
from tinyconv.ir.index import Index, Var, index
from tinyconv.ir.ops.base import Op
from tinyconv.ir.ops.elementwise import read_broadcast
from tinyconv.ir.ops.requirements import require
from tinyconv.ir.types import Shape, TensorType

__all__ = ["Gather", "Rank", "Unrank"]


@frozen
class Gather(Op):
    """Computes `x[positions]`, where the positions are further operands that broadcast to `to`.

    `follows` has an entry for each axis of x. A number names the axis of the result that indexes
    it, and None means that the next operand does.
    """

    to: Shape
    follows: tuple[int | None, ...]
    wraps: bool = True  # a negative position counts from the end
    checked: bool = True  # otherwise whoever made the positions has kept them in range

    needs_own_loops = True
    reads_indirectly = True

    def operand_names(self, count: int) -> Sequence[str]:
        return ["x", *(f"at{number}" for number in range(count - 1))]

    def infer(self, *types: TensorType) -> TensorType:
        x, *positions = types
        require(len(positions) == self.follows.count(None), "an axis lacks its positions")
        for dtype in (operand.dtype for operand in positions):
            require(dtype == "int64", f"the indices are {dtype}; they must be integers")
        for size, dim in zip(x.shape, self.follows, strict=True):
            needed = 1 if dim is None else self.to[dim]
            require(size >= needed, f"x has shape {x.shape}, too small for a result of {self.to}")
        return TensorType.plain(self.to, x.dtype)

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        x = operands[0]
        positions = iter(operands[1:])

        def position(dim: int | None, size: int) -> Index | Expr:
            if dim is not None:
                return index(axes[dim])
            at = read_broadcast(next(positions), axes)
            return apply("where", apply("lt", at, 0), at + size, at) if self.wraps else at

        at = tuple(map(position, self.follows, x.shape))
        return Formula(axes, IndirectLoad(x, at, self.checked))


@frozen
class Rank(Op):
    """Counts the elements that precede each one in a stable sort of the last axis.

    NaN is the largest. The operand `places` holds 0, 1, 2, ..., and breaks ties.
    """

    descending: bool

    roles = ("x", "places")

    def infer(self, *types: TensorType) -> TensorType:
        return TensorType.plain(types[0].shape, "int32")

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        x, places = operands
        k = Var("k", axes[-1].extent)

        def may_precede(first: Expr, second: Expr) -> Expr:
            high, low = (first, second) if self.descending else (second, first)
            in_order = apply("le", low, high)
            if x.dtype in FLOATS:
                return apply("or", in_order, apply("ne", high, high))
            return in_order

        element, rival = x[axes], x[*axes[:-1], k]
        # A rival that stands earlier wins a tie, and one that stands later must win outright.
        wins_or_ties = may_precede(rival, element)
        wins = apply("xor", may_precede(element, rival), True)
        precedes = apply("where", apply("lt", places[k], places[axes[-1]]), wins_or_ties, wins)
        return Formula(axes, Convert(precedes, "int32"), (k,), "add")


@frozen
class Unrank(Op):
    """Finds where on the last axis each of the first `count` ranks is, given a `Rank`'s result.

    The operand `places` holds 0, 1, 2, ...
    """

    count: int

    roles = ("x", "places")
    takes_integers = True

    def shape(self, *shapes: Shape) -> Shape:
        size = shapes[0][-1]
        require(self.count <= size, f"k is {self.count}, but the axis has only {size} elements")
        return *shapes[0][:-1], self.count

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        ranks, places = operands
        k = Var("k", ranks.shape[-1])
        has_rank = apply("eq", ranks[*axes[:-1], k], places[axes[-1]])
        return Formula(axes, apply("where", has_rank, places[k], 0), (k,), "add")
