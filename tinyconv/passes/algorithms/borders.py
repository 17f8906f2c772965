"""Leaves out the results whose windows hold only padding, as around a padded 1x1 convolution.

%y = conv(%x, %w, %b, padding=3)    ->    %y.live = conv(%x, %w)
                                          %y = pad(%y.live, 3) + %b
"""

from __future__ import annotations

import math
from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.ops.convolution import spans
from tinyconv.ir.sizes import ceil_div, is_dynamic
from tinyconv.passes.algorithms.geometry import Geometry
from tinyconv.passes.graph.padding import UNPADDED
from tinyconv.passes.graph.rewriter import Rewriter, rewrite

# Trimming costs a copy, and `peel` skips most sums of padding anyway. So it must leave out this
# share of the results, and save so many terms for each result.
LEAST_DEAD_SHARE = 0.25
LEAST_SAVED_TERMS = 200


def _trim(rewriter: Rewriter, node: Node) -> Node | None:
    """Computes only the *live* results of a convolution, whose windows meet the input."""
    op = node.op
    if not isinstance(op, ops.Conv):
        return None
    x, weight, *_ = rewriter.operands(node)
    has_dynamic_extent = is_dynamic(*x.type.shape[2:], *node.type.shape[2:])
    if has_dynamic_extent or rewriter.old.has_dynamic_attributes(node):
        return None

    conv = Geometry(rewriter, node, op)
    live = []  # on each axis, the range of live results
    pads = []  # and the padding that gives just those
    for w, span in zip(conv.windows, spans(weight.type.shape[2:], op.dilation), strict=True):
        first = max(ceil_div(w.before - span + 1, w.stride), 0)
        live.append(range(first, min(ceil_div(w.before + w.size, w.stride), w.position.extent)))
        before = w.before - first * w.stride
        pads.append((before, (len(live[-1]) - 1) * w.stride + span - w.size - before))

    dead_share = 1 - math.prod(map(len, live)) / max(math.prod(conv.shape[2:]), 1)
    saved_terms = dead_share * math.prod(weight.type.shape[1:])
    if not LEAST_DEAD_SHARE <= dead_share < 1 or saved_terms < LEAST_SAVED_TERMS:
        return None
    inner = rewriter.add(replace(op, padding=tuple(pads)), x, weight, part="live")
    around = tuple((r.start, size - r.stop) for r, size in zip(live, conv.shape[2:], strict=True))
    return conv.add_bias(rewriter.add(ops.Pad(UNPADDED + around), inner))


def trim_borders(network: Network) -> Network:
    return rewrite(network, _trim)
