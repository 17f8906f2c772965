"""Lays out the operands of each reduction as its tiling wants them.

    %y = [o, w] += x[c, w + kw - 1] * weight[o, c, kw] if 0 <= w + kw - 1 < 56
        ->    %y.padded: NWC = [c, w] = x[c, w - 1] if 0 <= w - 1 < 56 else 0
              %y.packed: order(0, 1, 2, 16 of 0) = [o, kw, c] = weight[o, c, kw]
              %y = [o, w] += x[c, w + kw] * weight[o, kw, c]

`stage_inputs` adds the padded copy, which removes the bounds checks from the inner loop.
`pack_weights` puts the weights in the order in which they are read. Packing is an ordinary node:
it folds if the weights are constant, and otherwise runs on every call. `align_channels` starts
each pixel on a cache line where that wastes little, since a vector across two lines costs two. It
also marks the values that have room after them.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tinyconv.ir.contraction import Contraction
from tinyconv.ir.dtypes import ITEM_SIZE
from tinyconv.ir.expr import CACHE_LINE, Load
from tinyconv.ir.formula import Formula, extents
from tinyconv.ir.graph import Binding, Network, Node
from tinyconv.ir.sizes import is_dynamic, size_hint
from tinyconv.ir.tiling import Steps, Tile, Tiling
from tinyconv.passes.cpu.problem import has_room, staged_layout
from tinyconv.passes.graph.fusion import is_linear_map, is_staged
from tinyconv.passes.graph.layout import with_layout
from tinyconv.passes.graph.operands import read_packed, read_padded
from tinyconv.passes.graph.rewriter import Rewriter, rewrite
from tinyconv.passes.graph.schedules import pack_as_asked, stage_as_asked

MOST_FILLING = 1 / 5
LEAST_PACKED_READS = 64


def _stage(rewriter: Rewriter, node: Node) -> Node | None:
    if isinstance(node.tiling, Steps):
        return stage_as_asked(rewriter, node, node.tiling)
    if not (isinstance(node.tiling, Tiling) and node.tiling.staged):
        return None
    formula = rewriter.open(node)
    source = rewriter.source(Contraction(formula).input)
    layout = staged_layout(formula, node.tiling.tile, source.type.layout)
    if is_staged(source):
        rewriter.put(source if is_linear_map(source) else with_layout(source, layout))
        return None
    return rewriter.redefine(node, read_padded(rewriter, formula, layout))


def stage_inputs(network: Network) -> Network:
    return rewrite(network, _stage)


def _is_ready(rewriter: Rewriter, formula: Formula, weight: Load, tile: Tile) -> bool:
    """Whether the weights are staged, or come with the call and are read too seldom to pack."""
    source = rewriter.source(weight)
    if source.binding < Binding.INPUT or is_staged(source) or tile.dot:
        return is_staged(source)
    offset = source.type.physical("weight")[source.type.layout.indices(weight.indices)].offset
    along = [offset.stride(axis) for axis in formula.axes if axis.name == tile.vector_axis]
    reuses = size_hint(math.prod(extents(Contraction(formula).pixels)))
    return along in ([0], [1]) and reuses < LEAST_PACKED_READS and not source.type.is_dynamic


def _pack(rewriter: Rewriter, node: Node) -> Node | None:
    if isinstance(tiling := node.tiling, Steps):
        return pack_as_asked(rewriter, node, tiling)
    if not isinstance(tiling, Tiling):
        return None
    formula, tile = rewriter.open(node), tiling.tile
    if (weight := Contraction(formula).weight) is None or _is_ready(
        rewriter, formula, weight, tile
    ):
        return None
    by_name = {axis.name: axis for axis in weight.variables}
    others = [axis.name for axis in formula.axes if axis.name != tile.channel_axis]
    # Each task reads one stretch: axes that tasks divide, the channel block, then the rest.
    divided = [name for name in others if name in dict(tiling.task)]
    order = [*divided, tile.channel_axis, *(n for n in others if n not in divided), *tiling.over]
    group = formula.over[-1:] if tile.dot else ()
    axes = (*(by_name[name] for name in order if name in by_name), *group)

    block = None
    if tile.channel_axis in by_name:
        block = axes.index(by_name[tile.channel_axis]), tile.channels
    return rewriter.redefine(node, read_packed(rewriter, formula, axes, block, len(group)))


def pack_weights(network: Network) -> Network:
    return rewrite(network, _pack)


def align_channels(network: Network) -> Network:
    def aligned(node: Node) -> Node:
        type_ = replace(node.type, tail_padded=True) if has_room(network, node) else node.type
        is_stored = node.kernel == node.name or node.banded or is_staged(node)
        is_image = len(type_.shape) > 2 and type_.layout.order[-1] == 1 and not type_.layout.block
        is_image = is_image and not is_dynamic(type_.shape[1])
        if not (is_stored and is_image) or is_linear_map(node) or node.name in network.results:
            return replace(node, type=type_)
        pixel = type_.shape[1] * ITEM_SIZE[type_.dtype]
        is_cheap = 0 < -pixel % CACHE_LINE <= MOST_FILLING * pixel
        return replace(node, type=replace(type_, aligned=is_cheap))

    return replace(network, nodes=tuple(map(aligned, network.nodes)))
