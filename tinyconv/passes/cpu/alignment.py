"""The pass `align_channels`: starts each pixel on a cache line where that wastes little.

    %a: f32[1, 28, 56, 56] NHWC    ->    %a: f32[1, 28, 56, 56] NHWC aligned

A vector that lies across two lines costs two accesses. The pass also marks the values that have
tail padding: memory after them which a last, partial vector may read.
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.ir.dtypes import ITEM_SIZE
from tinyconv.ir.expr import CACHE_LINE
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.sizes import is_dynamic
from tinyconv.passes.cpu.problem import is_tail_padded
from tinyconv.passes.graph.queries import is_linear_map, is_staged

MOST_WASTE = 1 / 5  # of a pixel's bytes


def _can_align(network: Network, node: Node) -> bool:
    """Says whether a value is a channels-last image in the program's own memory."""
    shape, layout = node.type.shape, node.type.layout
    is_stored = node.kernel == node.name or node.is_fused_tile or is_staged(node)
    if not is_stored or is_linear_map(node) or node.name in network.output_layouts:
        return False
    return len(shape) > 2 and layout.order[-1] == 1 and not (layout.block or is_dynamic(shape[1]))


def align_channels(network: Network) -> Network:
    def aligned(node: Node) -> Node:
        type_ = node.type
        if is_tail_padded(network, node):
            type_ = replace(type_, tail_padded=True)
        if _can_align(network, node):
            pixel = type_.shape[1] * ITEM_SIZE[type_.dtype]
            type_ = replace(type_, aligned=0 < -pixel % CACHE_LINE <= MOST_WASTE * pixel)
        return replace(node, type=type_)

    return replace(network, nodes=tuple(map(aligned, network.nodes)))
