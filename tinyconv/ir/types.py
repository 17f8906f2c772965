"""Defines the type of a graph value: its logical shape, its dtype and how it lies in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinyconv.ir.dtypes import FORMATS, ITEM_SIZE, DType, Narrow, teach_numpy
from tinyconv.ir.evaluate import Array
from tinyconv.ir.expr import Buffer
from tinyconv.ir.frozen import frozen
from tinyconv.ir.index import Index, IndexLike, index
from tinyconv.ir.sizes import ceil_div, is_dynamic

Shape = tuple[int, ...]


@frozen
class Span:
    """Stands for a `range` whose start or length is dynamic. Build one with `span`."""

    start: int
    step: int
    count: int

    def __repr__(self) -> str:
        step = "" if self.step == 1 else f", {self.step}"
        return f"range({self.start}, {self.start + self.step * self.count}{step})"


AxisRange = range | Span
"""Evenly spaced positions along one axis."""


def span(start: int, step: int, count: int) -> AxisRange:
    """Returns `count` positions from `start` on: as a `range`, unless they are dynamic."""
    if is_dynamic(start, count):
        return Span(start, step, count)
    return range(start, start + step * count, step)


def length(positions: AxisRange) -> int:
    return positions.count if isinstance(positions, Span) else len(positions)


@frozen
class Layout:
    """Says how a tensor lies in memory. `order` lists its logical axes from the outermost in.

    With `block = (axis, size)`, that axis is split: it counts blocks, and a new innermost axis
    counts the elements of a block, as in NCHW16c. The last block is filled up. The last `inner`
    axes of `order` lie inside even the new axis.
    """

    order: tuple[int, ...]
    block: tuple[int, int] | None = None
    inner: int = 0

    @staticmethod
    def plain(rank: int) -> Layout:
        return Layout(tuple(range(rank)))

    @staticmethod
    def channels_last(rank: int) -> Layout:
        return Layout((0, *range(2, rank), 1)) if rank > 2 else Layout.plain(rank)

    @staticmethod
    def with_innermost(rank: int, axis: int) -> Layout:
        return Layout((*(other for other in range(rank) if other != axis), axis))

    def shape(self, logical: Shape) -> Shape:
        """Returns the shape in memory of a tensor with this logical shape."""
        if not self.block:
            return tuple(logical[axis] for axis in self.order)
        blocked, size = self.block
        outer = (ceil_div(logical[a], size) if a == blocked else logical[a] for a in self.order)
        return self._with_block(list(outer), size)

    def _with_block(self, outer: list[Any], block: Any) -> tuple[Any, ...]:
        """Inserts the entry for the block's own axis among those for the axes of `order`."""
        place = len(outer) - self.inner
        return *outer[:place], block, *outer[place:]

    def indices(self, logical: Sequence[IndexLike]) -> tuple[Index, ...]:
        """Returns the indices in memory of the element with these logical indices."""
        indices = list(map(index, logical))
        if not self.block:
            return tuple(indices[axis] for axis in self.order)
        blocked, size = self.block
        outer = (indices[a] // size if a == blocked else indices[a] for a in self.order)
        return self._with_block(list(outer), indices[blocked] % size)

    def store(self, array: Array) -> Array:
        """Arranges a logical array as it lies in memory: as a view, unless a block is filled."""
        if not self.block:
            return array.transpose(self.order)
        blocked, size = self.block
        filler = -array.shape[blocked] % size
        if filler:
            array = np.pad(array, [(0, filler if a == blocked else 0) for a in range(array.ndim)])
        split = array.reshape(*array.shape[:blocked], -1, size, *array.shape[blocked + 1 :])
        # The split moves each later axis on by one.
        order = [axis + 1 if axis > blocked else axis for axis in self.order]
        return split.transpose(self._with_block(order, blocked + 1))

    def load(self, stored: Array, logical: Shape) -> Array:
        """Returns the logical array that `store` made `stored` from."""
        places = [self.order.index(axis) for axis in range(len(logical))]
        if not self.block:
            return stored.transpose(places)
        blocked, _ = self.block
        block_last = np.moveaxis(stored, -1 - self.inner, -1)
        split = block_last.transpose(*places[: blocked + 1], len(logical), *places[blocked + 1 :])
        joined = split.reshape(*logical[:blocked], -1, *logical[blocked + 1 :])
        return joined[tuple(map(slice, logical))]  # This drops the last block's filler.

    def __str__(self) -> str:
        rank = len(self.order)
        if rank in (3, 4, 5) and self == Layout.channels_last(rank):
            return f"N{'DHW'[5 - rank :]}C"
        axes = list(map(str, self.order))
        if self.block:
            blocked, size = self.block
            axes = list(self._with_block(axes, f"{size} of {blocked}"))
        return f"order({', '.join(axes)})"


@frozen
class TensorType:
    """Describes a graph value. Its shape is logical: channels first, whatever the layout."""

    shape: Shape
    dtype: DType
    layout: Layout
    # These three mean what they do on a `Buffer`.
    storage: Narrow | None = None
    aligned: bool = False
    tail_padded: bool = False

    def __post_init__(self) -> None:
        teach_numpy(self.dtype)

    @staticmethod
    def plain(shape: Sequence[int], dtype: DType) -> TensorType:
        return TensorType(tuple(shape), dtype, Layout.plain(len(shape)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dynamic(self) -> bool:
        return is_dynamic(*self.shape)

    @property
    def bytes(self) -> int:
        return self.size * ITEM_SIZE[self.dtype]

    def logical(self, name: str) -> Buffer:
        """Returns the buffer that formulas index."""
        return Buffer(name, self.shape, self.dtype)

    def physical(self, name: str) -> Buffer:
        """Returns the buffer that loop nests index."""
        shape = self.layout.shape(self.shape)
        return Buffer(
            name,
            shape,
            self.dtype,
            storage=self.storage,
            aligned=self.aligned,
            tail_padded=self.tail_padded,
        )

    def __str__(self) -> str:
        text = f"{FORMATS[self.dtype].short}[{', '.join(map(str, self.shape))}]"
        if self.storage:
            text += f" as {self.storage}"
        if self.aligned:
            text += " aligned"
        if self.tail_padded:
            text += " tail_padded"
        if self.layout != Layout.plain(len(self.shape)):
            text += f" {self.layout}"
        return text
