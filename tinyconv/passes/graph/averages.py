"""Moves an average ahead of the pointwise convolution before it, which then has fewer pixels.

    %c = conv(%x, %w)             ->    %y.early = avg_pool(%x, 2)
    %y = avg_pool(%c, 2)                %y = conv(%y.early, %w)

Both are linear, and a true average leaves the bias as it is. The products are no longer those of
the definition, so it is off wherever Winograd's algorithm is.
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.graph import Binding, Network, Node
from tinyconv.ir.sizes import size_hint
from tinyconv.passes.graph.rewriter import Rewriter, rewrite


def _averages_pixels(node: Node) -> bool:
    match node.op:
        case ops.AvgPool(padding=padding, count_include_pad=counted, divisor_override=None):
            return not (counted and any(padding))
        case ops.Reduce("mean", dims, True, 1):
            return min(dims, default=0) > 1 and len(node.inputs) == 1
    return isinstance(node.op, ops.AdaptivePool) and node.op.kind == "avg"


def _swap(rewriter: Rewriter, node: Node) -> Node | None:
    if not _averages_pixels(node) or not isinstance(
        op := (conv := rewriter.operands(node)[0]).op, ops.Conv
    ):
        return None
    x, weight, *_ = rewriter.operands(conv)
    is_pointwise = {*weight.type.shape[2:], *op.stride} == {1} and not any(
        map(any, op.pads(x.type.shape, weight.type.shape))
    )
    is_private = rewriter.old.is_private(rewriter.old[conv.name])
    shrinks = 0 < 2 * size_hint(node.type.size) <= size_hint(conv.type.size)
    if not (is_pointwise and is_private and shrinks) or weight.binding == Binding.CONSTANT:
        return None
    inputs = (rewriter.add(node.op, x, part="early").name, *conv.inputs[1:])
    return replace(
        conv, name=node.name, type=node.type, inputs=inputs, folded=conv.folded + node.layers
    )


def average_early(network: Network, may_reorder: bool) -> Network:
    applies = may_reorder and any(map(_averages_pixels, network.nodes))
    return rewrite(network, _swap) if applies else network
