"""Chooses how each kernel's result lies in memory.

    %a: f32[1, 64, 56, 56] = direct(%x, %w)     ->    %a: f32[1, 64, 56, 56] NHWC = direct(%x, %w)

Formulas index logically, and a kernel can read and write any layout. So no conversion is ever a
node of its own: between layers there is none, and at the edges the first and last kernels do it.
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.ir.expr import loads
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import ceil_div
from tinyconv.ir.target import Target
from tinyconv.ir.types import Layout, TensorType
from tinyconv.passes.graph.fusion import is_inlined, roles

# Channels-last suits small images and every stride, so it wins unless it leaves many lanes idle.
ENOUGH_LANES_IN_USE = 0.8

MATRIX_PRODUCTS = ("linear", "matmul")  # their channels are the last axis already
PARTIAL_SUMS = "parts"  # the kind of the first half of a split reduction


def preferred_layout(value: TensorType, target: Target, option: str) -> Layout:
    rank, lanes = len(value.shape), target.lanes(value.dtype)

    def lanes_in_use(size: int) -> float:
        return size / (ceil_div(size, lanes) * lanes)

    if option == "auto" and rank > 2 and value.size:
        by_channel, by_width = lanes_in_use(value.shape[1]), lanes_in_use(value.shape[-1])
        option = "NHWC" if by_channel >= ENOUGH_LANES_IN_USE * by_width else "NCHW"
    return Layout.channels_last(rank) if option == "NHWC" else Layout.plain(rank)


def with_layout(node: Node, layout: Layout) -> Node:
    return replace(node, type=replace(node.type, layout=layout))


def _like_its_operand(network: Network, node: Node, types: dict[str, TensorType]) -> Layout | None:
    """The layout in which `node` walks through its largest operand in order, if there is one."""
    formula, operands = network.formula(node), roles(node)
    source = max(loads(formula.value), key=lambda load: len(load.variables), default=None)
    if source is None or len(source.variables - set(formula.over)) < sum(
        n > 1 for n in formula.shape
    ):
        return None
    stored = types[operands[source.buffer.name]]
    indices = stored.layout.indices(source.indices)
    depths = [[d for d, i in enumerate(indices) if axis in i.variables] for axis in formula.axes]
    if any(len(found) > 1 for found in depths):
        return None
    # An axis of size 1 can go anywhere, so it goes first.
    return Layout(tuple(sorted(range(len(depths)), key=depths.__getitem__)))


def assign_layout(network: Network, target: Target, option: str) -> Network:
    """`option` is "auto", "NCHW" or "NHWC". Inputs and outputs keep the caller's layouts."""
    types = {node.name: node.type for node in network.nodes}
    required = {output.value: output.layout for output in network.outputs}
    for name, members in network.kernels.items():
        layout = preferred_layout(types[name], target, option)
        kinds = {member.op.label for member in members if not is_inlined(member)}
        if PARTIAL_SUMS in kinds:
            plain = Layout.plain(len(layout.order))
            layout = _like_its_operand(network, network[name], types) or plain
        elif option == "auto" and not kinds.isdisjoint(MATRIX_PRODUCTS):
            layout = Layout.plain(len(layout.order))
        elif option == "auto" and kinds <= {"reduce"} and types[name].size:
            # With nothing to gain from a conversion, keep the order of the data. A permute is free.
            for member in members:
                own = preferred_layout(member.type, target, option)
                layout = _like_its_operand(network, member, types) or own
                types[member.name] = replace(member.type, layout=layout)
        types[name] = replace(types[name], layout=required.get(name, layout))
    nodes = (replace(n, type=types[n.name]) if n.kernel == n.name else n for n in network.nodes)
    return replace(network, nodes=tuple(nodes))
