"""Makes a reduction read a padded copy of its input, or its weights in another order."""

from __future__ import annotations

from dataclasses import replace

from tinyconv.ir.expr import IDENTITY, Expr, Load, loads, map_loads, select
from tinyconv.ir.formula import Axes, Formula, tensor_axes
from tinyconv.ir.index import conjoin, within
from tinyconv.ir.types import Layout
from tinyconv.passes.graph.constants import fold
from tinyconv.passes.graph.layout import with_layout
from tinyconv.passes.graph.rewriter import Rewriter


def _reading(formula: Formula, value: Expr, new: Load) -> Formula:
    """`formula` with `value` as its term, in which `new` takes the place of its namesake."""
    role = new.buffer.name
    return replace(formula, value=map_loads(value, lambda x: new if x.buffer.name == role else x))


def read_padded(rewriter: Rewriter, formula: Formula, layout: Layout) -> Formula:
    """`formula` without its bounds checks, reading a padded copy of its input."""
    assert formula.combine
    guard, term = formula.term
    x, filler = loads(term)[0], IDENTITY[formula.combine]
    spans = [position.bounds for position in x.indices]
    axes = tensor_axes([high - low + 1 for low, high in spans])
    cell = x.buffer[tuple(axis + low for axis, (low, _) in zip(axes, spans, strict=True))]
    copy = Formula(axes, select(within(cell.indices, x.buffer.shape), cell, filler))
    padded = with_layout(rewriter.compute("padded", copy, staged=True), layout)
    padded = rewriter.put(replace(padded, kernel=rewriter.current.kernel))

    shifted = tuple(position - low for position, (low, _) in zip(x.indices, spans, strict=True))
    in_range = conjoin(within(x.indices, x.buffer.shape)) or ()
    value = select([condition for condition in guard if condition not in in_range], term, filler)
    return _reading(formula, value, rewriter.read(padded, x.buffer.name)[shifted])


def read_packed(
    rewriter: Rewriter, formula: Formula, axes: Axes, block: tuple[int, int] | None = None
) -> Formula:
    """`formula` reading a copy of its weights whose axes are `axes`."""
    assert formula.weight
    packed = rewriter.compute("packed", Formula(axes, formula.weight))
    packed = with_layout(packed, Layout(tuple(range(len(axes))), block))
    packed = rewriter.put(fold(rewriter, packed) or replace(packed, kernel=packed.name))
    return _reading(formula, formula.value, rewriter.read(packed, "weight")[axes])
