"""Lays out the operands of each reduction as its tiling wants them.

    %y = [o, w] += x[c, w + kw - 1] * weight[o, c, kw] if 0 <= w + kw - 1 < 56
        ->    %y.padded: NWC = [c, w] = x[c, w - 1] if 0 <= w - 1 < 56 else 0
              %y.packed: order(0, 1, 2, 16 of 0) = [o, kw, c] = weight[o, c, kw]
              %y = [o, w] += x[c, w + kw] * weight[o, kw, c]

`stage_inputs` adds the padded copy, which removes the bounds checks from the inner loop.
`pack_weights` puts the weights in the order in which they are read. Packing is an ordinary node:
it folds if the weights are constant, and otherwise runs on every call.
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.ir.expr import IDENTITY, Expr, Load, loads, map_loads, select
from tinyconv.ir.formula import Axes, Formula, tensor_axes
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import conjoin, within
from tinyconv.ir.tiling import Tiling
from tinyconv.ir.types import Layout
from tinyconv.passes.graph.constants import fold
from tinyconv.passes.graph.fusion import is_staged
from tinyconv.passes.graph.layout import with_layout
from tinyconv.passes.graph.rewriter import Rewriter, rewrite
from tinyconv.passes.plan.problem import staged_layout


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


def _stage(rewriter: Rewriter, node: Node) -> Node | None:
    if not (isinstance(node.tiling, Tiling) and node.tiling.staged):
        return None
    formula = rewriter.open(node)
    source = rewriter.source(loads(formula.value)[0])
    layout = staged_layout(formula, node.tiling.tile, source.type.layout)
    if is_staged(source):
        rewriter.put(with_layout(source, layout))
        return None
    return rewriter.redefine(node, read_padded(rewriter, formula, layout))


def stage_inputs(network: Network) -> Network:
    return rewrite(network, _stage)


def _pack(rewriter: Rewriter, node: Node) -> Node | None:
    if not isinstance(tiling := node.tiling, Tiling):
        return None
    formula, tile = rewriter.open(node), tiling.tile
    if formula.weight is None:
        return None
    by_name = {axis.name: axis for axis in formula.weight.variables}
    others = [axis.name for axis in formula.axes if axis.name != tile.channel_axis]
    # Each task reads one stretch: axes that tasks divide, the channel block, then the rest.
    divided = [name for name in others if name in dict(tiling.task)]
    order = [*divided, tile.channel_axis, *(n for n in others if n not in divided), *tiling.over]
    axes = tuple(by_name[name] for name in order if name in by_name)

    block = None
    if tile.channel_axis in by_name:
        block = axes.index(by_name[tile.channel_axis]), tile.channels
    return rewriter.redefine(node, read_packed(rewriter, formula, axes, block))


def pack_weights(network: Network) -> Network:
    return rewrite(network, _pack)
