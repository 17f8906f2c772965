"""Lets the layers before a concatenation write straight into it.

    %a = direct(%x, %v)              %a = direct(%x, %v)    # in %y
    %b = direct(%x, %w)       ->     %b = direct(%x, %w)    # in %y
    %y = concat(%a, %b)              %y = assemble: y[c] = a[c], y[c + 64] = b[c]

A part that others read too, such as a skip connection, would still be copied. So a concatenation
that has such a part and one reader is left for `fuse_gathers` to move into that reader.
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.formula import tensor_axes
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import index
from tinyconv.passes.graph.fusion import is_reduction, merge_kernels


def _assemble(concat: Node, parts: list[Node], dim: int) -> Node:
    pieces, start = [], 0
    for part in parts:
        axes = tensor_axes(part.type.shape)
        at = tuple(axis + start if d == dim else index(axis) for d, axis in enumerate(axes))
        pieces.append(ops.Piece(axes, at))
        start += part.type.shape[dim]
    op = ops.Assemble(concat.type.shape, tuple(pieces))
    return replace(concat, op=op, inputs=tuple(part.name for part in parts))


def fuse_concats(network: Network) -> Network:
    nodes = dict(network.by_name)
    merged: dict[str, str] = {}
    sums = {name for name, members in network.kernels.items() if any(map(is_reduction, members))}
    for node in network.nodes:
        if not (isinstance(node.op, ops.Concat) and network.kernels.get(node.name) == [node]):
            continue
        parts = [part for part in network.operands(node) if part.type.size]
        own = [
            part.name
            for part in parts
            if part.name in sums and network.is_private(part) and node.inputs.count(part.name) == 1
        ]
        if own and (len(own) == len(parts) or not network.is_private(node)):
            nodes[node.name] = _assemble(node, parts, node.op.dim)
            merged |= dict.fromkeys(own, node.name)
            sums.add(node.name)
    return merge_kernels(replace(network, nodes=tuple(nodes.values())), merged)
