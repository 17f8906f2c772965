"""Defines indexing by the values of a tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tinyconv.ir.expr import Buffer, Expr, IndirectLoad, apply
from tinyconv.ir.formula import Axes, Formula
from tinyconv.ir.frozen import frozen
from tinyconv.ir.index import Index, index
from tinyconv.ir.ops.base import Op
from tinyconv.ir.ops.elementwise import broadcast_shape, read_broadcast
from tinyconv.ir.ops.requirements import all_equal, require
from tinyconv.ir.sizes import smaller
from tinyconv.ir.types import Shape, TensorType

__all__ = ["Gather"]


def check_positions(
    positions: Sequence[TensorType], follows: Sequence[int | None], to: Shape
) -> None:
    """Requires integers that broadcast to the shape `to`, for each axis that follows none."""
    require(len(positions) == follows.count(None), "an axis lacks its positions")
    for at in positions:
        require(at.dtype == "int64", f"the indices are {at.dtype}; they must be integers")
        problem = f"the indices have shape {at.shape}, which does not broadcast to {to}"
        require(len(at.shape) <= len(to) and all_equal(broadcast_shape(at.shape, to), to), problem)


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
        check_positions(positions, self.follows, self.to)
        for size, dim in zip(x.shape, self.follows, strict=True):
            # An axis may be empty only if nothing is read from it.
            needed = smaller(math.prod(self.to), 1) if dim is None else self.to[dim]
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
