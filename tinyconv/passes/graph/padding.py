"""Puts every convolution's padding in one form: a (before, after) count of zeros for each axis.

Here the kernel has 3 taps, so 'same' means (1, 1), to which the `pad` adds its (1, 0):

    %p = pad(%x, pads=(..., (1, 0)))      ->    %y = conv(%x, %w, padding=((2, 1),))
    %y = conv(%p, %w, padding='same')

Padding with anything but zeros, such as a reflection, becomes a `pad` node before the convolution.
A transposed convolution's pairs absorb its `output_padding`. A `pad` node is folded only if it adds
zeros and does not crop, and never into a transposed convolution.
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.ops.movement import Pads
from tinyconv.passes.graph.rewriter import Rewriter, rewrite

UNPADDED: Pads = ((0, 0), (0, 0))  # the pads of the batch and the channels


def _spatial_zeros(op: ops.Op) -> Pads | None:
    """Returns the spatial pads of an op that only adds zeros there, or else None."""
    match op:
        case ops.Pad(pads, "constant", 0) if pads[:2] == UNPADDED and not op.may_crop:
            return pads[2:]
    return None


def _canonicalize(rewriter: Rewriter, node: Node) -> Node | None:
    """Resolves a convolution's padding, and folds the zero pads before it into that."""
    op = node.op
    if not isinstance(op, ops.Conv | ops.ConvTranspose):
        return None
    x, weight, *_ = rewriter.operands(node)
    pads = op.pads(x.type.shape, weight.type.shape)
    if isinstance(op, ops.ConvTranspose):
        return replace(node, op=replace(op, padding=pads, output_padding=None, output_size=None))

    if op.padding_mode != "constant" and any(map(any, pads)):
        x = rewriter.add(ops.Pad(UNPADDED + pads, op.padding_mode), x)
        pads = ((0, 0),) * len(pads)
    while more := _spatial_zeros(x.op):
        pads = tuple(
            (before + more_before, after + more_after)
            for (before, after), (more_before, more_after) in zip(pads, more, strict=True)
        )
        # For reports, the node lists the user's layers whose work it takes over: here the pad's.
        node = replace(node, folded=node.folded + x.layers)
        (x,) = rewriter.operands(x)
    op = replace(op, padding=pads, padding_mode="constant")
    return replace(node, op=op, inputs=(x.name, *node.inputs[1:]))


def canonicalize_padding(network: Network) -> Network:
    return rewrite(network, _canonicalize)
