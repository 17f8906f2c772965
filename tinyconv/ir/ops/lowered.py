"""The ops that algorithms and streams are rewritten into. Only passes create them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tinyconv.ir.dtypes import DotProduct
from tinyconv.ir.evaluate import Array, Grid
from tinyconv.ir.expr import Buffer
from tinyconv.ir.formula import Axes, Formula, extents
from tinyconv.ir.frozen import frozen
from tinyconv.ir.index import Index, within
from tinyconv.ir.ops.base import Input, Op, require
from tinyconv.ir.types import Shape, TensorType


@frozen
class Compute(Op):
    """A formula spelled out: a gather, a small linear map, a contraction or a bias."""

    kind: str
    definition: Formula
    operands: tuple[Buffer, ...]
    staged: bool = False  # gets scratch in its reader's kernel, where others would be inlined
    unrolled: tuple[str, ...] = ()  # short axes on which each step has its own arithmetic
    dot: DotProduct | None = None  # the instruction whose groups the last axis of the sum counts
    safeguard: bool = False  # it checks the result of a fast algorithm, or stands in for it

    @property
    def label(self) -> str:
        return self.kind

    def operand_names(self, count: int) -> Sequence[str]:
        return [operand.name for operand in self.operands]

    def infer(self, *types: TensorType) -> TensorType:
        given = tuple(map(TensorType.logical, types, self.operand_names(len(types))))
        require(given == self.operands, f"the formula reads {self.operands}, not {given}")
        return TensorType.plain(self.definition.shape, self.definition.value.dtype)

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        return self.definition


@frozen
class SliceMap:
    """The element of an operand at `axes` goes to the result's element `at`, if it has one."""

    axes: Axes
    at: tuple[Index, ...]


@frozen
class InsertSlices(Op):
    """Lays its operands into disjoint, strided views of one result: groups, tiles or phases."""

    to: Shape
    pieces: tuple[SliceMap, ...]
    gaps: bool = False  # whether some elements belong to no piece; they are zero
    crops: bool = True  # whether some elements of a piece may have no place

    takes_integers = True
    has_formula = False
    needs_own_loops = True

    def operand_names(self, count: int) -> Sequence[str]:
        return [f"piece{number}" for number in range(count)]

    def shape(self, *shapes: Shape) -> Shape:
        expected = tuple(extents(piece.axes) for piece in self.pieces)
        require(shapes == expected, f"the pieces have shapes {expected}, not {shapes}")
        return self.to

    def evaluate(self, *arrays: Array) -> Array:
        result = np.zeros(self.to, arrays[0].dtype)
        for piece, array in zip(self.pieces, arrays, strict=True):
            grid = Grid(piece.axes, {})
            inside = np.broadcast_to(grid.holds(within(piece.at, self.to)), array.shape)
            at = (np.broadcast_to(grid.index(i), array.shape)[inside] for i in piece.at)
            result[tuple(at)] = array[inside]
        return result


@frozen
class Queue(Input):
    """A stretch of all that the calls of a stream give to one output, with zeros around that.

    It runs along the outermost axis of its layout. If it includes cells of this call, the output's
    value is its operand.
    """

    source: str  # the output's name
    first: int
    done: int  # the cells that earlier calls gave

    @property
    def attributes(self) -> str:
        return f"from {self.first} with {self.done} done"
