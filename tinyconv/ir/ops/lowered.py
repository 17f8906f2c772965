"""Defines the ops that algorithms and streams are rewritten into. Only passes create them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tinyconv.errors import GraphError
from tinyconv.ir.dtypes import DotProduct
from tinyconv.ir.evaluate import Array, Grid
from tinyconv.ir.expr import Buffer, gathers
from tinyconv.ir.formula import Axes, Formula, extents
from tinyconv.ir.frozen import cached_property, frozen
from tinyconv.ir.index import Index, within
from tinyconv.ir.ops.base import Input, Op
from tinyconv.ir.ops.requirements import require
from tinyconv.ir.types import Shape, TensorType

__all__ = ["Compute", "InsertSlices", "Queue", "SliceMap"]


@frozen
class Compute(Op):
    """An op whose formula is an attribute, like TVM's `te.compute`.

    Algorithms are made of these: gathers, small linear maps, contractions and biases.
    """

    kind: str  # its label in dumps, such as "im2col"
    definition: Formula
    operands: tuple[Buffer, ...]  # the buffers that the formula reads, in the operands' order
    staged: bool = False  # it is stored in scratch in its reader's kernel, instead of inlined
    unrolled: tuple[str, ...] = ()  # short axes on which each index has arithmetic of its own
    dot: DotProduct | None = None  # the instruction that sums it; the last axis counts its groups
    safeguard: bool = False  # it checks the result of a fast algorithm, or stands in for it

    @property
    def label(self) -> str:
        return self.kind

    @cached_property
    def reads_indirectly(self) -> bool:
        return bool(gathers(self.definition.value))

    @property
    def needs_own_loops(self) -> bool:  # type: ignore[override]
        return self.reads_indirectly

    def operand_names(self, count: int) -> Sequence[str]:
        return [operand.name for operand in self.operands]

    def infer(self, *types: TensorType) -> TensorType:
        buffers = tuple(map(TensorType.logical, types, self.operand_names(len(types))))
        if buffers != self.operands:
            raise GraphError(f"the formula reads {self.operands}, not {buffers}")
        return TensorType.plain(self.definition.shape, self.definition.value.dtype)

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        return self.definition


@frozen
class SliceMap:
    """Sends an operand's element at `axes` to the result's element at `at`, if that exists."""

    axes: Axes
    at: tuple[Index, ...]


@frozen
class InsertSlices(Op):
    """Writes its operands into disjoint, strided slices of one result of shape `to`.

    That joins the groups, tiles or phases of an algorithm. It loops over its operands' elements and
    not over its result's, so it has no formula.
    """

    to: Shape
    pieces: tuple[SliceMap, ...]  # one for each operand
    gaps: bool = False  # whether some elements of the result are in no slice; they are zero
    crops: bool = True  # whether some elements of an operand may fall outside the result

    takes_integers = True
    has_formula = False
    needs_own_loops = True

    def operand_names(self, count: int) -> Sequence[str]:
        return [f"piece{number}" for number in range(count)]

    def shape(self, *shapes: Shape) -> Shape:
        expected = tuple(extents(piece.axes) for piece in self.pieces)
        require(shapes == expected, f"the slices have shapes {expected}, not {shapes}")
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
    """A window on a stream's history: on all that its calls have written to one output.

    The history runs along the outermost axis of the layout, and is zero beyond both ends. If the
    window includes elements of the current call, the output's value is this op's operand.
    """

    source: str  # the output's name
    first: int  # the position in the whole signal at which the window starts
    done: int  # how many elements along that axis earlier calls gave

    @property
    def attributes(self) -> str:
        return f"from {self.first} with {self.done} done"
