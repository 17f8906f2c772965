"""Answers an early pass's questions about the kernels and layouts that later passes will make.

The way to ask is `after_layout`, which runs the real passes on a copy and so cannot drift from
them. It needs convolutions that are lowered. The other functions serve passes whose own decisions
those later passes depend on, such as the choice of an algorithm. They only estimate, from the rules
that `assign_layout` itself uses, and a wrong estimate costs speed but never correctness.
"""

from __future__ import annotations

from tinyconv.ir import ops
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.sizes import size_hint
from tinyconv.ir.target import Target
from tinyconv.ir.types import Layout
from tinyconv.passes.graph.epilogues import fuse_epilogues
from tinyconv.passes.graph.layout import assign_layout, output_layout, preferred_layout


def after_layout(network: Network, target: Target, option: str) -> Network:
    """Returns the network as `fuse_epilogues` and `assign_layout` will leave it.

    Nodes keep their names, so a caller looks up a node's kernel and layout by name.
    """
    return assign_layout(fuse_epilogues(network), target, option)


def layout_after_epilogue(network: Network, node: Node) -> Layout | None:
    """Estimates the layout that the caller imposes on the kernel of `node`, if there is one.

    There is if the elementwise ops after `node`, which will be its epilogue, end in an output.
    """
    last = node
    while network.has_one_reader(last) and isinstance(network.readers(last)[0].op, ops.Elementwise):
        (last,) = network.readers(last)
    return output_layout(network, last) if last.type.shape == node.type.shape else None


def estimate_layouts(network: Network, target: Target) -> dict[str, Layout]:
    """Estimates the layout of each value of a network whose convolutions are not yet lowered.

    A convolution's result takes the preferred layout, and most other ops follow their largest
    operand.
    """
    layouts: dict[str, Layout] = {}
    for node in network.nodes:
        rank = len(node.type.shape)
        same_rank = [x for x in network.operands(node) if len(x.type.shape) == rank]
        if isinstance(node.op, ops.Conv | ops.ConvTranspose):
            layouts[node.name] = preferred_layout(node.type, target, "auto")
        elif isinstance(node.op, ops.Linear | ops.Matmul | ops.Reshape) or not same_rank:
            layouts[node.name] = node.type.layout
        else:
            largest = max(same_rank, key=lambda operand: size_hint(operand.type.size))
            order = layouts[largest.name].order
            if isinstance(node.op, ops.Permute):
                order = tuple(map(node.op.dims.index, order))
            layouts[node.name] = Layout(order)
    return layouts
