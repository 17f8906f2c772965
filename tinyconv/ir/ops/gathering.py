"""Ops whose reads depend on the data: indexing by values, and the two halves of a sort."""

from __future__ import annotations

from collections.abc import Sequence

from tinyconv.ir import expr
from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.expr import Buffer, Cast, Expr, apply
from tinyconv.ir.formula import Axes, Formula
from tinyconv.ir.frozen import frozen
from tinyconv.ir.index import Index, Var, index
from tinyconv.ir.ops.base import Op, require
from tinyconv.ir.ops.elementwise import read_broadcast
from tinyconv.ir.types import Shape, TensorType


@frozen
class Gather(Op):
    """`x[positions]`. Each axis of x follows an axis of the result, or else the next operand."""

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
        for own in positions:
            require(own.dtype == "int64", f"the indices are {own.dtype}; they must be integers")
        for size, dim in zip(x.shape, self.follows, strict=True):
            needed = 1 if dim is None else self.to[dim]
            require(size >= needed, f"x has shape {x.shape}, too small for a result of {self.to}")
        return TensorType.plain(self.to, x.dtype)

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        x, given = operands[0], iter(operands[1:])

        def position(dim: int | None, size: int) -> Index | Expr:
            if dim is not None:
                return index(axes[dim])
            at = read_broadcast(next(given), axes)
            return apply("where", apply("lt", at, 0), at + size, at) if self.wraps else at

        at = tuple(map(position, self.follows, x.shape))
        return Formula(axes, expr.Gather(x, at, self.checked))


@frozen
class Rank(Op):
    """How many cells of the last axis come before each, when it is sorted. NaN is the largest.

    `places` counts along that axis, and decides between equals.
    """

    descending: bool

    roles = ("x", "places")

    def infer(self, *types: TensorType) -> TensorType:
        return TensorType.plain(types[0].shape, "int32")

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        (x, places), k = operands, Var("k", axes[-1].extent)

        def may_lead(*pair: Expr) -> Expr:
            one, other = pair if self.descending else pair[::-1]
            holds = apply("le", other, one)
            return apply("or", holds, apply("ne", one, one)) if x.dtype in FLOATS else holds

        own, rival = x[axes], x[*axes[:-1], k]
        sides = may_lead(rival, own), apply("xor", may_lead(own, rival), True)
        is_first = apply("where", apply("lt", places[k], places[axes[-1]]), *sides)
        return Formula(axes, Cast(is_first, "int32"), (k,), "add")


@frozen
class Unrank(Op):
    """Where on the last axis each of the first `count` ranks is."""

    count: int

    roles = ("x", "places")
    takes_integers = True

    def shape(self, *shapes: Shape) -> Shape:
        size = shapes[0][-1]
        require(self.count <= size, f"k is {self.count}, but the axis has only {size} cells")
        return *shapes[0][:-1], self.count

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        (x, places), k = operands, Var("k", operands[0].shape[-1])
        is_it = apply("eq", x[*axes[:-1], k], places[axes[-1]])
        return Formula(axes, apply("where", is_it, places[k], 0), (k,), "add")
