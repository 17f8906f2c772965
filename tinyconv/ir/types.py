"""The type of a graph value: its logical shape, its dtype and how it lies in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinyconv.ir.dtypes import FORMATS, ITEM_SIZE, DType, Narrow, teach_numpy
from tinyconv.ir.evaluate import Array
from tinyconv.ir.expr import Buffer
from tinyconv.ir.frozen import frozen
from tinyconv.ir.index import Index, IndexLike, ceil_div, index
from tinyconv.ir.sizes import is_dynamic

Shape = tuple[int, ...]


@frozen
class Span:
    """A `range` whose start or length is open. Build one with `span`."""

    start: int
    step: int
    count: int

    def __repr__(self) -> str:
        step = f", {self.step}" * (self.step != 1)
        return f"range({self.start}, {self.start + self.step * self.count}{step})"


Cells = range | Span


def span(start: int, step: int, count: int) -> Cells:
    if is_dynamic(start, count):
        return Span(start, step, count)
    return range(start, start + step * count, step)


def length(cells: Cells) -> int:
    return cells.count if isinstance(cells, Span) else len(cells)


@frozen
class Layout:
    """The logical axes from outermost to innermost.

    With `block = (axis, size)` that axis counts blocks, and a new innermost one counts the
    elements of a block. The last block is filled up. The last `inner` axes lie inside even that.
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

    def shape(self, logical: Shape) -> Shape:
        if not self.block:
            return tuple(logical[axis] for axis in self.order)
        blocked, size = self.block
        outer = (ceil_div(logical[a], size) if a == blocked else logical[a] for a in self.order)
        return self._with_block(list(outer), size)

    def _with_block(self, outer: list[Any], block: Any) -> tuple[Any, ...]:
        return *outer[: len(outer) - self.inner], block, *outer[len(outer) - self.inner :]

    def indices(self, logical: Sequence[IndexLike]) -> tuple[Index, ...]:
        indices = list(map(index, logical))
        if not self.block:
            return tuple(indices[axis] for axis in self.order)
        blocked, size = self.block
        outer = (indices[a] // size if a == blocked else indices[a] for a in self.order)
        return self._with_block(list(outer), indices[blocked] % size)

    def store(self, array: Array) -> Array:
        """A logical array as it lies in memory; a view where no block needs filling."""
        if not self.block:
            return array.transpose(self.order)
        blocked, size = self.block
        if filler := -array.shape[blocked] % size:
            array = np.pad(array, [(0, filler * (a == blocked)) for a in range(array.ndim)])
        split = array.reshape(*array.shape[:blocked], -1, size, *array.shape[blocked + 1 :])
        return split.transpose(
            self._with_block([a + (a > blocked) for a in self.order], blocked + 1)
        )

    def load(self, stored: Array, logical: Shape) -> Array:
        """The inverse of `store`."""
        places = [self.order.index(axis) for axis in range(len(logical))]
        if not self.block:
            return stored.transpose(places)
        after, stored = self.block[0] + 1, np.moveaxis(stored, -1 - self.inner, -1)
        split = stored.transpose(*places[:after], len(logical), *places[after:])
        joined = split.reshape(*logical[: after - 1], -1, *logical[after:])
        return joined[tuple(map(slice, logical))]

    def __str__(self) -> str:
        rank = len(self.order)
        if rank in (3, 4, 5) and self == Layout.channels_last(rank):
            return f"N{'DHW'[5 - rank :]}C"
        axes = list(map(str, self.order))
        block = self.block and self._with_block(axes, f"{self.block[1]} of {self.block[0]}")
        return f"order({', '.join(block or axes)})"


@frozen
class TensorType:
    shape: Shape
    dtype: DType
    layout: Layout
    storage: Narrow | None = None  # as for a `Buffer`
    aligned: bool = False  # likewise
    tail_padded: bool = False  # likewise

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
        """The buffer that formulas index."""
        return Buffer(name, self.shape, self.dtype)

    def physical(self, name: str) -> Buffer:
        """The buffer that loop nests index."""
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
        text += f" as {self.storage}" * bool(self.storage) + " aligned" * self.aligned
        text += " tail_padded" * self.tail_padded
        return text if self.layout == Layout.plain(len(self.shape)) else f"{text} {self.layout}"
