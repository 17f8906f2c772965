"""Describes a reduction to the GPU's planner and cost model, as a batched matrix product.

For each group, the rows of the product are pixels, its columns are channels, and it sums over
terms. A convolution is an implicit GEMM: its terms are the input channels times the taps.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tinyconv.ir.contraction import Contraction
from tinyconv.ir.dtypes import ITEM_SIZE
from tinyconv.ir.expr import Apply
from tinyconv.ir.formula import Axes, extents
from tinyconv.ir.frozen import cached_property, frozen
from tinyconv.ir.index import conjoin, within
from tinyconv.ir.sizes import is_dynamic, larger, size_hint, smaller

# A thread may compute so many neighbouring pixels, from a window of the input in its registers.
WINDOW_PIXELS = 4
WIDEST_WINDOW = 16  # elements


class Feed(NamedTuple):
    """How the input of a product will reach shared memory."""

    contiguous: bool = True  # neighbouring channels lie side by side
    computed: bool = False  # an activation is applied on the way
    rounded: bool = True  # it can be stored in the precision of the product
    loads: int = 1  # for each element; an inlined depthwise layer takes one for each tap


class Slide(NamedTuple):
    """The taps on the last axis, where they read the same elements as neighbouring pixels do.

    One copy of a row of the input in shared memory then serves them all, each at its own offset.
    """

    taps: int
    reach: int  # from the first tap's element to the last one's
    pitch: int  # elements in a padded row; a row's last taps may read the next row's padding


class MatrixShape(NamedTuple):
    """The left matrix of a product, as blocks copy it to shared memory."""

    rows: int
    terms: int
    taps: int  # how many products share each copied element; 1 unless the taps slide
    reach: int  # the further rows that a block copies for those


class ProductSizes(NamedTuple):
    """All that the cost model needs to know of a reduction, in plain numbers."""

    groups: int
    pixels: int
    channels: int
    terms: int
    depth: int  # the terms on the sum's first axis: input channels
    width: int  # pixels on the last axis
    item_size: int  # of a sum
    input_bytes: int
    weighted: bool  # whether it is a product with a weight, and not pooling or the like
    slide: Slide | None
    feed: Feed

    @property
    def results(self) -> int:
        return self.groups * self.pixels * self.channels

    def product(self, slides: bool) -> MatrixShape:
        """Returns the shape of the matrix product, with or without sliding taps.

        With them, the rows include the padding, and the terms leave out the last axis of taps.
        """
        if not (slides and self.slide):
            return MatrixShape(self.pixels, self.terms, 1, 0)
        taps, reach, pitch = self.slide
        return MatrixShape(self.pixels // self.width * pitch, self.terms // taps, taps, reach)


def _count(axes: Axes) -> int:
    return math.prod(extents(axes))


@frozen
class GpuProblem(Contraction):
    """A reduction as a matrix product, with the way in which its input arrives."""

    feed: Feed = Feed()

    @cached_property
    def channels(self) -> Axes:
        """The columns of the product. With a single one, they are the last axis of extent 1."""
        single = tuple(axis for axis in self.formula.axes if axis.extent == 1 and self.weight)
        return Contraction(self.formula).channels or single[-1:]

    @cached_property
    def groups(self) -> Axes:
        """The batch axes of the product. With no weight, every axis counts as pixels."""
        return Contraction(self.formula).groups if self.weight else ()

    @cached_property
    def exact_sizes(self) -> ProductSizes:
        """Its sizes, of which some may be dynamic."""
        return ProductSizes(
            groups=_count(self.groups),
            pixels=_count(self.pixels),
            channels=_count(self.channels),
            terms=_count(self.formula.over),
            depth=_count(self.formula.over[:1]),
            width=_count(self.pixels[-1:]),
            item_size=ITEM_SIZE[self.formula.value.dtype],
            input_bytes=self.input.buffer.bytes,
            weighted=self.weight is not None,
            slide=self._slide,
            feed=self.feed,
        )

    @cached_property
    def sizes(self) -> ProductSizes:
        """Its sizes, with each dynamic one at its size hint."""
        exact = self.exact_sizes
        slide = exact.slide and Slide(*map(size_hint, exact.slide))
        hints = {name: max(size_hint(n), 1) for name, n in exact._asdict().items() if is_dynamic(n)}
        return exact._replace(slide=slide)._replace(**hints)  # type: ignore[arg-type]

    @cached_property
    def _stride_and_dilation(self) -> tuple[int, int] | None:
        """Those of the window on the last axis, or None if the reduction has no plain one."""
        formula, x = self.formula, self.input
        if len(formula.axes) < 3 or not formula.over or not x.indices:
            return None
        pixel, tap = formula.axes[-1], formula.over[-1]
        *others, column = x.indices
        if column.variables != {pixel, tap} or any(i.variables & column.variables for i in others):
            return None
        stride, dilation = column.stride(pixel) or 0, column.stride(tap) or 0
        if is_dynamic(stride, dilation, tap.extent) or min(stride, dilation) <= 0:
            return None
        guard, term = formula.term
        tests_only_bounds = set(guard) <= set(conjoin(within(x.indices, x.buffer.shape)) or ())
        is_plain_term = term in (x, Apply("mul", (x, self.weight or x)))
        return (stride, dilation) if tests_only_bounds and is_plain_term else None

    @property
    def _slide(self) -> Slide | None:
        if not self._stride_and_dilation or self.formula.axes[-1] not in self.pixels:
            return None
        stride, dilation = self._stride_and_dilation
        if stride != 1:
            return None
        taps, width = self.formula.over[-1].extent, self.formula.shape[-1]
        reach = dilation * (taps - 1)
        first, last = self.input.indices[-1].bounds
        # The zeros after one row are also those before the next.
        shared_padding = smaller(-first, last + 1 - self.input.buffer.shape[-1], reach)
        return Slide(taps, reach, width + reach - larger(shared_padding, 0))

    @property
    def shares_a_window(self) -> bool:
        """Whether neighbours on the last axis read mostly the same few elements, as in pooling."""
        if not self._stride_and_dilation or self.sizes.channels > 1:
            return False
        stride, dilation = self._stride_and_dilation
        taps = self.formula.over[-1].extent
        span = stride * (WINDOW_PIXELS - 1) + dilation * (taps - 1) + 1
        return span <= min(WIDEST_WINDOW, WINDOW_PIXELS * taps - 1)
