"""Estimates how a product's input will reach shared memory, for the GPU's planner to price.

`fuse_gathers`, `assign_layout` and `narrow_values` settle that. They work on the copies that a
tiling brings, so they cannot be run before the tiling is chosen, as `graph/lookahead.py` would. A
wrong estimate costs only speed.
"""

from __future__ import annotations

from typing import NamedTuple

from tinyconv.ir import ops
from tinyconv.ir.contraction import Contraction
from tinyconv.ir.expr import loads
from tinyconv.ir.graph import Network, Node
from tinyconv.passes.gpu.narrowing import will_be_narrow
from tinyconv.passes.gpu.problem import Feed
from tinyconv.passes.graph.layout import input_layout
from tinyconv.passes.graph.queries import is_inlined, roles


class _Origin(NamedTuple):
    """The stored value from which an operand will be computed."""

    node: Node
    loads: int  # of it, for each element of the operand


def _origin(network: Network, operand: Node) -> _Origin:
    """Follows an operand back through the nodes that can be inlined into their only reader."""
    node, most_loads = operand, 1
    while node.inputs and is_inlined(node) and network.has_one_reader(node):
        reads = loads(network.formula(node).value)
        main = max(reads, key=lambda load: len(load.variables), default=None)
        if main is None or isinstance(node.op, ops.Concat):
            break
        if isinstance(node.op, ops.Compute):  # An inlined depthwise layer loads once for each tap.
            taps = {load for load in reads if load.buffer == main.buffer}
            most_loads = max(most_loads, len(taps))
        node = network[roles(node)[main.buffer.name]]
    return _Origin(node, most_loads)


def feed_of(network: Network, node: Node) -> Feed:
    """Estimates how the input of the reduction `node` will be read."""
    contraction = Contraction(network.formula(node))
    if not contraction.weight:
        return Feed()
    x = contraction.input
    operand = network[roles(node)[x.buffer.name]]
    origin = _origin(network, operand)
    layout = input_layout(origin.node)

    # Pointwise ops after a private result become the epilogue of the kernel that makes it.
    is_epilogue = origin.loads == 1 and layout is None and network.has_one_reader(origin.node)
    computed = origin.node is not operand and not is_epilogue

    # The compiler's own layouts are taken to have the summed channels innermost.
    contiguous = True
    if layout and layout.order and origin.node.type.shape == x.buffer.shape:
        innermost = layout.order[-1]
        is_summed = not x.indices[innermost].variables.isdisjoint(contraction.formula.over[:1])
        contiguous = is_summed or x.buffer.shape[innermost] == 1

    rounded = not computed and layout is None and will_be_narrow(network, operand)
    return Feed(contiguous, computed, rounded, origin.loads)
