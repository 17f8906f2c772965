"""Has two passes on concatenations. `fuse_concats`, a late one for the CPU, lets the layers before
a concatenation write straight into it:

    %a = conv(%x, %v)                %a = conv(%x, %v)    # in the kernel of %y
    %b = conv(%x, %w)         ->     %b = conv(%x, %w)    # in the kernel of %y
    %y = concat(%a, %b)              %y = insert_slices: y[c] = a[c], y[c + 64] = b[c]

A part that cannot be written in place, such as a skip connection that others read too, would still
be copied. So a concatenation that has such a part and one reader is left for `fuse_gathers` to move
into that reader.

`group_concats`, an early pass for every target, makes a tree of a wide concatenation, since compile
time is superlinear in a kernel's parts. DenseNet's concatenations share prefixes, and so groups.
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.formula import tensor_axes
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import index
from tinyconv.passes.graph.inlining import merge_kernels
from tinyconv.passes.graph.queries import is_reduction
from tinyconv.passes.graph.rewriter import Rewriter, rewrite

MOST_PARTS = 8  # A concatenation of more becomes a tree.
MOST_WRITERS = 16  # One kernel writes at most so many parts, those of inner concatenations too.


def group_concats(network: Network) -> Network:
    """Makes a tree of each concatenation that has more than `MOST_PARTS` parts."""
    groups: dict[tuple[object, ...], Node] = {}

    def joined(rewriter: Rewriter, op: ops.Concat, parts: list[Node]) -> Node:
        """Concatenates some parts, unless an earlier concatenation has grouped the same."""
        key = (op, *(part.name for part in parts))
        if key not in groups:
            groups[key] = rewriter.add(op, *parts, part="group")
        return groups[key]

    def tree(rewriter: Rewriter, op: ops.Concat, parts: list[Node]) -> list[Node]:
        """Returns fewer parts with the same elements: whole groups, and then the parts left."""
        if len(parts) <= MOST_PARTS:
            return parts
        grouped = len(parts) - len(parts) % MOST_PARTS
        starts = range(0, grouped, MOST_PARTS)
        whole = [joined(rewriter, op, parts[start : start + MOST_PARTS]) for start in starts]
        return tree(rewriter, op, whole) + parts[grouped:]

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        if not isinstance(node.op, ops.Concat) or len(node.inputs) <= MOST_PARTS:
            return None
        parts = tree(rewriter, node.op, rewriter.operands(node))
        return replace(node, inputs=tuple(part.name for part in parts))

    is_wide = (isinstance(n.op, ops.Concat) and len(n.inputs) > MOST_PARTS for n in network.nodes)
    return rewrite(network, rule) if any(is_wide) else network


def _as_insert_slices(concat: Node, parts: list[Node], dim: int) -> Node:
    """Rewrites a concatenation to loop over its parts, and not over its result."""
    slices = []
    start = 0
    for part in parts:
        axes = tensor_axes(part.type.shape)
        at = tuple(axis + start if d == dim else index(axis) for d, axis in enumerate(axes))
        slices.append(ops.SliceMap(axes, at))
        start += part.type.shape[dim]
    op = ops.InsertSlices(concat.type.shape, tuple(slices), crops=False)
    return replace(concat, op=op, inputs=tuple(part.name for part in parts))


def fuse_concats(network: Network) -> Network:
    """Merges the kernels that compute the parts of a concatenation into its kernel."""
    nodes = dict(network.by_name)
    merged: dict[str, str] = {}
    # Only a kernel with a sum gains, since any other is inlined into the concatenation anyway.
    parts_written_by = {
        name: 1
        for name, members in network.kernels.items()
        if any(map(is_reduction, members)) and name not in network.fused_reductions
    }
    for node in network.nodes:
        is_alone_in_kernel = network.kernels.get(node.name) == [node]
        if not (isinstance(node.op, ops.Concat) and is_alone_in_kernel):
            continue
        parts = [part for part in network.operands(node) if part.type.size]
        in_place = [
            part.name
            for part in parts
            if part.name in parts_written_by
            and network.has_one_reader(part)
            and node.inputs.count(part.name) == 1
        ]
        count = len(parts) + sum(parts_written_by[name] - 1 for name in in_place)
        is_left_to_its_reader = len(in_place) < len(parts) and network.has_one_reader(node)
        if in_place and count <= MOST_WRITERS and not is_left_to_its_reader:
            nodes[node.name] = _as_insert_slices(node, parts, node.op.dim)
            merged |= dict.fromkeys(in_place, node.name)
            parts_written_by[node.name] = count
    return merge_kernels(replace(network, nodes=tuple(nodes.values())), merged)
