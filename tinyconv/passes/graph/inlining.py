"""Inlines the kernels that have no reduction, such as a pad or an activation, into their readers.

    %p = pad(%x)                       %p = pad(%x)         # in %y
    %c = im2col(%p)    # in %y   ->    %c = im2col(%p)      # in %y
    %y = gemm(%c, %w)                  %y = gemm(%c, %w)

The reader may be a staged copy, a fused reduction, or another kernel without a reduction. It then
computes each element where it needs it, so the value is never stored.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.expr import Load, subexpressions
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import Var
from tinyconv.ir.sizes import size_hint
from tinyconv.passes.graph.queries import (
    is_inlined,
    is_safeguard,
    is_staged,
    roles,
    times_read,
)

# Inlining repeats a value for each use. These limit the expression's size, as `inlined_size`
# counts it, and how many times each element may be computed.
LARGEST_GATHER = 256
MOST_RECOMPUTATION = 4


def fuse_gathers(network: Network, into_rows: bool = True, into_copies: bool = True) -> Network:
    """Merges each kernel without a reduction into the one kernel that reads it, if that pays.

    `into_rows` lets that reader be a fused reduction, and `into_copies` a staged copy.
    """
    is_plain = {name: all(map(is_inlined, nodes)) for name, nodes in network.kernels.items()}
    fused_reductions = network.fused_reductions if into_rows else set()
    merged: dict[str, str] = {}
    sizes: dict[str, int] = {}  # of each inlined node's whole expression

    for node in network.nodes:
        if not (node.kernel and is_plain[node.kernel] and node.type.size):
            continue
        size = inlined_size(network, node, sizes)
        if node.kernel != node.name:
            sizes[node.name] = size
        elif kernel := _row_kernel_for(network, node, size, fused_reductions):
            merged[node.name] = kernel
        elif network.has_one_reader(node):
            (reader,) = network.readers(node)
            if reader.kernel is None:  # A stream's queue or a region reads it.
                continue
            is_copy = is_staged(reader) and not is_safeguard(reader)
            can_inline = is_plain[reader.kernel] or (into_copies and is_copy)
            if can_inline and _is_affordable(network, node, size, reader):
                merged[node.name] = reader.kernel
                sizes[node.name] = size
    return merge_kernels(network, merged)


def _is_affordable(network: Network, node: Node, size: int, reader: Node) -> bool:
    """Tells whether inlining a node keeps its reader small, and repeats little work."""
    if size * times_read(network, reader, node.name) > LARGEST_GATHER:
        return False
    if isinstance(reader.op, ops.Concat):  # However large it is, it reads each element once.
        return True
    return size_hint(reader.type.size) <= MOST_RECOMPUTATION * size_hint(node.type.size)


def _row_kernel_for(
    network: Network, node: Node, size: int, fused_reductions: set[str]
) -> str | None:
    """Returns the fused reduction, if any, that alone reads a node and can afford to compute it."""
    readers = network.readers(node)
    kernels = {reader.kernel for reader in readers}
    if len(kernels) != 1 or not kernels <= fused_reductions or node.name in network.results:
        return None
    if size * sum(times_read(network, reader, node.name) for reader in readers) > LARGEST_GATHER:
        return None
    is_view = isinstance(network.formula(node).value, Load) and len(network.kernels[node.name]) == 1
    # The kernel makes about one step for each element of its largest operand.
    steps = max(size_hint(x.type.size) for reader in readers for x in network.operands(reader))
    if is_view or steps <= MOST_RECOMPUTATION * size_hint(node.type.size):
        return kernels.pop()
    return None


def inlined_size(network: Network, node: Node, sizes: dict[str, int]) -> int:
    """Estimates the size of a node's expression, given the `sizes` of its inlined operands."""
    operands = roles(node)
    size = 1
    for part in subexpressions(network.formula(node).value):
        if isinstance(part, Load):
            # Each division repeats its dividend, in every index that is substituted into it.
            divisions = sum(type(atom) is not Var for i in part.indices for atom, _ in i.terms)
            size += sizes.get(operands[part.buffer.name], 0) * (1 + divisions)
        size += 1
    return size


def merge_kernels(network: Network, into: Mapping[str, str]) -> Network:
    """Makes each kernel that is a key of `into` part of the later kernel that it maps to.

    The keys must come in the network's order.
    """
    final: dict[str, str] = {}
    for name, reader in reversed(list(into.items())):
        final[name] = final.get(reader, reader)
    nodes = (replace(n, kernel=final[n.kernel]) if n.kernel in final else n for n in network.nodes)
    return replace(network, nodes=tuple(nodes))
