"""What the GPU's planner reads from a reduction's formula, and from the nodes that feed it."""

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

WINDOW_PIXELS, WIDEST_WINDOW = 4, 16


class Feed(NamedTuple):
    """How the input of a product will reach shared memory."""

    contiguous: bool = True  # neighbouring channels lie side by side
    computed: bool = False  # an activation is applied on the way
    rounded: bool = True  # it can be stored in the precision of the product
    loads: int = 1  # for each element; an inlined depthwise layer takes one for each tap


class Slide(NamedTuple):
    """Taps on the last axis that read the same cells as neighbouring pixels do."""

    taps: int
    reach: int  # from the first tap's cell to the last one's
    pitch: int  # cells in a padded row; a row's last taps may read the next row's padding


class Sizes(NamedTuple):
    """All that the cost model needs to know, in plain numbers."""

    groups: int
    pixels: int
    channels: int
    terms: int
    depth: int  # the terms on the sum's first axis: input channels
    width: int  # pixels on the last axis
    item_size: int
    input_bytes: int
    weighted: bool
    slide: Slide | None
    feed: Feed

    @property
    def results(self) -> int:
        return self.groups * self.pixels * self.channels

    def product(self, slides: bool) -> tuple[int, int, int, int]:
        """As a matrix product: its rows and terms, and the taps and reach of each of those."""
        if not (slides and self.slide):
            return self.pixels, self.terms, 1, 0
        taps, reach, pitch = self.slide
        return self.pixels // self.width * pitch, self.terms // taps, taps, reach


@frozen
class Problem(Contraction):
    """A reduction as a matrix product. One with a single channel keeps an axis for it."""

    feed: Feed = Feed()

    @cached_property
    def channels(self) -> Axes:
        single = tuple(axis for axis in self.formula.axes if axis.extent == 1 and self.weight)
        return Contraction(self.formula).channels or single[-1:]

    @cached_property
    def groups(self) -> Axes:
        return Contraction(self.formula).groups if self.weight else ()

    @cached_property
    def sizes(self) -> Sizes:
        """With the typical values of open ones."""
        exact = self.exact_sizes
        slide = exact.slide and Slide(*map(size_hint, exact.slide))
        numbers = {
            name: max(size_hint(n), 1) for name, n in exact._asdict().items() if is_dynamic(n)
        }
        return exact._replace(slide=slide)._replace(**numbers)  # type: ignore[arg-type]

    @cached_property
    def exact_sizes(self) -> Sizes:
        formula = self.formula
        parts = self.groups, self.pixels, self.channels, formula.over
        groups, pixels, channels, terms = (math.prod(extents(axes)) for axes in parts)
        depth, width = math.prod(extents(formula.over[:1])), math.prod(extents(self.pixels[-1:]))
        size, read = ITEM_SIZE[formula.value.dtype], self.input.buffer.bytes
        is_product = self.weight is not None
        return Sizes(
            groups,
            pixels,
            channels,
            terms,
            depth,
            width,
            size,
            read,
            is_product,
            self._slide,
            self.feed,
        )

    @cached_property
    def _steps(self) -> tuple[int, int] | None:
        """Stride and dilation, if the last pixel axis and the last tap make a plain window."""
        formula, x = self.formula, self.input
        if len(formula.axes) < 3 or not formula.over or not x.indices:
            return None
        pixel, tap, (*others, cell) = formula.axes[-1], formula.over[-1], x.indices
        stride, dilation = cell.stride(pixel) or 0, cell.stride(tap) or 0
        guard, term = formula.term
        is_plain = (
            cell.variables == {pixel, tap}
            and all(index.variables.isdisjoint(cell.variables) for index in others)
            and not is_dynamic(stride, dilation, tap.extent)
            and min(stride, dilation) > 0
            and set(guard) <= set(conjoin(within(x.indices, x.buffer.shape)) or ())
            and (term == x or term == Apply("mul", (x, self.weight or x)))
        )
        return (stride, dilation) if is_plain else None

    @property
    def _slide(self) -> Slide | None:
        if not (self._steps and self._steps[0] == 1 and self.formula.axes[-1] in self.pixels):
            return None
        taps, width = self.formula.over[-1].extent, self.formula.shape[-1]
        reach, (first, last) = self._steps[1] * (taps - 1), self.input.indices[-1].bounds
        padding = smaller(-first, last + 1 - self.input.buffer.shape[-1], reach)
        return Slide(taps, reach, width + reach - larger(padding, 0))

    @property
    def shares_a_window(self) -> bool:
        """Whether neighbours on the last axis read mostly the same few cells, as in pooling."""
        if not self._steps or self.sizes.channels > 1:
            return False
        (stride, dilation), taps = self._steps, self.formula.over[-1].extent
        span = stride * (WINDOW_PIXELS - 1) + dilation * (taps - 1) + 1
        return span <= min(WIDEST_WINDOW, WINDOW_PIXELS * taps - 1)
