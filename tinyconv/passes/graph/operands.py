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

from tinyconv.ir import ops
from tinyconv.ir.expr import IDENTITY, Expr, Load, loads, map_loads, select
from tinyconv.ir.formula import Formula, tensor_axes
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import conjoin, within
from tinyconv.ir.types import Layout
from tinyconv.passes.graph.constants import fold
from tinyconv.passes.graph.fusion import is_staged, roles
from tinyconv.passes.graph.layout import with_layout
from tinyconv.passes.graph.rewriter import Rewriter, rewrite
from tinyconv.passes.plan.problem import staged_layout


def _operand(rewriter: Rewriter, node: Node, load: Load) -> Node:
    source = rewriter.nodes[roles(node)[load.buffer.name]]
    rewriter.read(source, load.buffer.name)
    return source


def _reading(node: Node, op: ops.Compute, value: Expr, new: Load, source: Node) -> Node:
    """`node` with `value` as its term, in which `new` reads `source` in place of an operand."""
    role = new.buffer.name
    value = map_loads(value, lambda load: new if load.buffer.name == role else load)
    buffers = tuple(new.buffer if buffer.name == role else buffer for buffer in op.operands)
    op = replace(op, definition=replace(op.definition, value=value), operands=buffers)
    return replace(node, op=op, inputs=tuple((roles(node) | {role: source.name}).values()))


def _stage(rewriter: Rewriter, node: Node) -> Node | None:
    if not (node.tiling and node.tiling.staged and isinstance(op := node.op, ops.Compute)):
        return None
    formula = op.definition
    assert formula.combine
    guard, term = formula.term
    x = loads(term)[0]
    source = _operand(rewriter, node, x)
    layout = staged_layout(formula, node.tiling.tile, source.type.layout)
    if is_staged(source):
        rewriter.put(with_layout(source, layout))
        return None

    spans = [position.bounds for position in x.indices]
    axes = tensor_axes([high - low + 1 for low, high in spans])
    cell = x.buffer[tuple(axis + low for axis, (low, _) in zip(axes, spans, strict=True))]
    filler = IDENTITY[formula.combine]
    copy = Formula(axes, select(within(cell.indices, x.buffer.shape), cell, filler))
    padded = rewriter.compute("padded", copy, staged=True)
    padded = rewriter.put(replace(with_layout(padded, layout), kernel=node.kernel))

    shifted = tuple(position - low for position, (low, _) in zip(x.indices, spans, strict=True))
    in_range = conjoin(within(x.indices, x.buffer.shape)) or ()
    value = select([condition for condition in guard if condition not in in_range], term, filler)
    return _reading(node, op, value, padded.type.logical(x.buffer.name)[shifted], padded)


def stage_inputs(network: Network) -> Network:
    return rewrite(network, _stage)


def _pack(rewriter: Rewriter, node: Node) -> Node | None:
    if not (node.tiling and isinstance(op := node.op, ops.Compute)):
        return None
    formula, tile = op.definition, node.tiling.tile
    if (weight := formula.weight) is None:
        return None
    _operand(rewriter, node, weight)
    by_name = {axis.name: axis for axis in weight.variables}
    others = [axis.name for axis in formula.axes if axis.name != tile.channel_axis]
    # Each task reads one stretch: axes that tasks divide, the channel block, then the rest.
    divided = [name for name in others if name in dict(node.tiling.task)]
    order = [
        *divided,
        tile.channel_axis,
        *(n for n in others if n not in divided),
        *node.tiling.over,
    ]
    axes = tuple(by_name[name] for name in order if name in by_name)

    block = None
    if tile.channel_axis in by_name:
        block = axes.index(by_name[tile.channel_axis]), tile.channels
    packed = rewriter.compute("packed", Formula(axes, weight))
    packed = with_layout(packed, Layout(tuple(range(len(axes))), block))
    packed = rewriter.put(fold(rewriter, packed) or replace(packed, kernel=packed.name))
    return _reading(node, op, formula.value, packed.type.logical(weight.buffer.name)[axes], packed)


def pack_weights(network: Network) -> Network:
    return rewrite(network, _pack)
