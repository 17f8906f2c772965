"""Moves an average ahead of the pointwise convolution before it, which then has fewer pixels.

    %c = conv(%x, %w)             ->    %y.early = avg_pool(%x, 2)
    %y = avg_pool(%c, 2)                %y = conv(%y.early, %w)

Both are linear, and a true average leaves the bias as it is. The products are no longer those of
the definition, so `winograd=False` turns this pass off too.
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.graph import BindingTime, Network, Node
from tinyconv.ir.sizes import size_hint
from tinyconv.passes.graph.rewriter import Rewriter, rewrite


def averages_pixels(node: Node) -> bool:
    """Tells whether a node is a true average over spatial axes, which counts no padding."""
    match node.op:
        case ops.AvgPool(padding=padding, count_include_pad=counted, divisor_override=None):
            return not (counted and any(padding))
        case ops.Reduce("mean", dims, keepdim=True, power=1):
            return min(dims, default=0) > 1 and len(node.inputs) == 1
    return isinstance(node.op, ops.AdaptivePool) and node.op.kind == "avg"


def _is_pointwise_conv(rewriter: Rewriter, node: Node) -> bool:
    """Tells whether a node is a convolution with one tap, no stride and no padding."""
    if not isinstance(node.op, ops.Conv):
        return False
    x, weight, *_ = rewriter.operands(node)
    is_padded = any(map(any, node.op.pads(x.type.shape, weight.type.shape)))
    return {*weight.type.shape[2:], *node.op.stride} == {1} and not is_padded


def _swap(rewriter: Rewriter, node: Node) -> Node | None:
    """Swaps an average with the convolution before it, if that at least halves the pixels."""
    if not averages_pixels(node):
        return None
    conv = rewriter.operands(node)[0]
    if not (_is_pointwise_conv(rewriter, conv) and rewriter.old.has_one_reader(conv)):
        return None
    x, weight, *_ = rewriter.operands(conv)
    shrinks = 0 < 2 * size_hint(node.type.size) <= size_hint(conv.type.size)
    is_designed = weight.binding == BindingTime.CONSTANT  # Its results must stay exact.
    if is_designed or not shrinks:
        return None
    inputs = (rewriter.add(node.op, x, part="early").name, *conv.inputs[1:])
    return replace(
        conv, name=node.name, type=node.type, inputs=inputs, folded=conv.folded + node.layers
    )


def average_early(network: Network, may_reorder: bool) -> Network:
    """Moves averages ahead of pointwise convolutions, if sums may be reordered."""
    applies = may_reorder and any(map(averages_pixels, network.nodes))
    return rewrite(network, _swap) if applies else network
