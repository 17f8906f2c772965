"""Chooses how each kernel's result lies in memory.

    %a: f32[1, 64, 56, 56] = direct(%x, %w)     ->    %a: f32[1, 64, 56, 56] NHWC = direct(%x, %w)

Formulas index logically, and a kernel can read and write any layout. So no conversion is ever a
node of its own: between layers there is none, and at the edges the first and last kernels do it.
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import ceil_div
from tinyconv.ir.target import Cpu
from tinyconv.ir.types import Layout, TensorType
from tinyconv.passes.graph.fusion import is_inlined, is_reduction

# Channels-last suits small images and every stride, so it wins unless it leaves many lanes idle.
ENOUGH_LANES_IN_USE = 0.8


def preferred_layout(value: TensorType, cpu: Cpu, option: str) -> Layout:
    rank, lanes = len(value.shape), cpu.lanes(value.dtype)

    def lanes_in_use(size: int) -> float:
        return size / (ceil_div(size, lanes) * lanes)

    if option == "auto" and rank > 2 and value.size:
        by_channel, by_width = lanes_in_use(value.shape[1]), lanes_in_use(value.shape[-1])
        option = "NHWC" if by_channel >= ENOUGH_LANES_IN_USE * by_width else "NCHW"
    return Layout.channels_last(rank) if option == "NHWC" else Layout.plain(rank)


def with_layout(node: Node, layout: Layout) -> Node:
    return replace(node, type=replace(node.type, layout=layout))


def assign_layout(network: Network, cpu: Cpu, option: str) -> Network:
    """`option` is "auto", "NCHW" or "NHWC". Inputs and outputs keep the caller's layouts."""
    nodes = dict(network.by_name)
    required = {output.value: output.layout for output in network.outputs}
    for name, members in network.kernels.items():
        result = nodes[name].type
        rank = len(result.shape)
        layout = preferred_layout(result, cpu, option)
        if option == "auto" and all(map(is_inlined, members)):
            # With nothing to gain from a conversion, follow the largest operand.
            operands = (nodes[n].type for m in members for n in m.inputs if nodes[n].kernel != name)
            alike = [operand for operand in operands if len(operand.shape) == rank]
            layout = max(alike, key=lambda t: t.size).layout if alike else Layout.plain(rank)
        elif option == "auto" and any(m.op.label == "linear" for m in members if is_reduction(m)):
            layout = Layout.plain(rank)  # its channels are the last axis already
        nodes[name] = with_layout(nodes[name], required.get(name, layout))
    return replace(network, nodes=tuple(nodes.values()))
