"""Makes a sum read a padded copy of its input, or its weights in another order.

These carry out the steps `stage_input` and `pack_weights`, for both targets.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tinyconv.errors import ScheduleError
from tinyconv.ir.contraction import Contraction
from tinyconv.ir.dtypes import IDENTITY
from tinyconv.ir.expr import replaced, select
from tinyconv.ir.formula import Formula, tensor_axes
from tinyconv.ir.index import conjoin, within
from tinyconv.ir.types import Layout
from tinyconv.passes.graph.constants import fold_lazily
from tinyconv.passes.graph.layout import with_layout
from tinyconv.passes.graph.rewriter import Rewriter


def read_padded(rewriter: Rewriter, formula: Formula, layout: Layout) -> Formula:
    """Returns `formula` without its bounds checks, reading a padded copy of its input."""
    assert formula.combine
    guard, term = formula.term
    x, filler = Contraction(formula).input, IDENTITY[formula.combine]
    lowest = [position.bounds[0] for position in x.indices]
    axes = tensor_axes([high - low + 1 for low, high in (i.bounds for i in x.indices)])
    element = x.buffer[tuple(axis + low for axis, low in zip(axes, lowest, strict=True))]
    copy = Formula(axes, select(within(element.indices, x.buffer.shape), element, filler))
    padded = with_layout(rewriter.compute("padded", copy, staged=True), layout)
    padded = rewriter.put(replace(padded, kernel=rewriter.current.kernel))

    shifted = tuple(position - low for position, low in zip(x.indices, lowest, strict=True))
    in_range = conjoin(within(x.indices, x.buffer.shape)) or ()
    value = select([condition for condition in guard if condition not in in_range], term, filler)
    new = rewriter.read(padded, x.buffer.name)[shifted]
    return replace(formula, value=replaced(value, x, new))


def read_packed(
    rewriter: Rewriter,
    formula: Formula,
    order: Sequence[str],
    block: tuple[str, int] | None = None,
    inner: int = 0,
) -> Formula:
    """Returns `formula` reading a copy of its weights, whose axes are those named in `order`.

    `block` is an axis and how many of its steps go innermost, but for the last `inner` axes. The
    copy folds into a lazy constant if it can, and otherwise is a kernel that each call runs.
    """
    weight = Contraction(formula).weight
    if weight is None:
        name = rewriter.current.name
        raise ScheduleError(f"pack_weights(): the sum {name!r} has no weights that could be packed")
    by_name = {axis.name: axis for axis in formula.axes + formula.over if axis in weight.variables}
    if sorted(order) != sorted(by_name):
        raise ScheduleError(f"pack_weights(): the order must list each of {list(by_name)} once")
    axes = tuple(by_name[name] for name in order)
    blocked = (order.index(block[0]), block[1]) if block else None
    packed = rewriter.compute("packed", Formula(axes, weight))
    packed = with_layout(packed, Layout(tuple(range(len(axes))), blocked, inner))
    folded = None if rewriter.old.has_dynamic_attributes(packed) else fold_lazily(rewriter, packed)
    packed = rewriter.put(folded or replace(packed, kernel=packed.name))
    new = rewriter.read(packed, weight.buffer.name)[axes]
    return replace(formula, value=replaced(formula.value, weight, new))
