"""Makes a reduction read a padded copy of its input, or its weights in another order."""

from __future__ import annotations

from dataclasses import replace

from tinyconv.ir.contraction import Contraction
from tinyconv.ir.dtypes import IDENTITY
from tinyconv.ir.expr import replaced, select
from tinyconv.ir.formula import Axes, Formula, tensor_axes
from tinyconv.ir.index import conjoin, within
from tinyconv.ir.types import Layout
from tinyconv.passes.graph.constants import fold
from tinyconv.passes.graph.layout import with_layout
from tinyconv.passes.graph.rewriter import Rewriter


def read_padded(rewriter: Rewriter, formula: Formula, layout: Layout) -> Formula:
    """`formula` without its bounds checks, reading a padded copy of its input."""
    assert formula.combine
    guard, term = formula.term
    x, filler = Contraction(formula).input, IDENTITY[formula.combine]
    spans = [position.bounds for position in x.indices]
    axes = tensor_axes([high - low + 1 for low, high in spans])
    cell = x.buffer[tuple(axis + low for axis, (low, _) in zip(axes, spans, strict=True))]
    copy = Formula(axes, select(within(cell.indices, x.buffer.shape), cell, filler))
    padded = with_layout(rewriter.compute("padded", copy, staged=True), layout)
    padded = rewriter.put(replace(padded, kernel=rewriter.current.kernel))

    shifted = tuple(position - low for position, (low, _) in zip(x.indices, spans, strict=True))
    in_range = conjoin(within(x.indices, x.buffer.shape)) or ()
    value = select([condition for condition in guard if condition not in in_range], term, filler)
    new = rewriter.read(padded, x.buffer.name)[shifted]
    return replace(formula, value=replaced(value, x, new))


def read_packed(
    rewriter: Rewriter,
    formula: Formula,
    axes: Axes,
    block: tuple[int, int] | None = None,
    inner: int = 0,
) -> Formula:
    """`formula` reading a copy of its weights whose axes are `axes`."""
    weight = Contraction(formula).weight
    assert weight
    packed = rewriter.compute("packed", Formula(axes, weight))
    packed = with_layout(packed, Layout(tuple(range(len(axes))), block, inner))
    folded = None if rewriter.old.has_sizes(packed) else fold(rewriter, packed)
    packed = rewriter.put(folded or replace(packed, kernel=packed.name))
    new = rewriter.read(packed, weight.buffer.name)[axes]
    return replace(formula, value=replaced(formula.value, weight, new))
