"""Chooses how each kernel's result lies in memory.

    %a: f32[1, 64, 56, 56] = direct(%x, %w)     ->    %a: f32[1, 64, 56, 56] NHWC = direct(%x, %w)

Formulas index logically, and a kernel can read and write any layout. So no conversion is ever a
node of its own: between layers there is none, and at the edges the first and last kernels do it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.contraction import Contraction
from tinyconv.ir.expr import loads
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import ceil_div
from tinyconv.ir.sizes import size_hint
from tinyconv.ir.target import Target
from tinyconv.ir.types import Layout, TensorType
from tinyconv.passes.graph.fusion import is_inlined, is_reduction, roles

# Channels-last suits small images and every stride, so it wins unless it leaves many lanes idle.
ENOUGH_LANES_IN_USE = 0.8


def preferred_layout(value: TensorType, target: Target, option: str) -> Layout:
    rank, lanes = len(value.shape), target.lanes(value.dtype)

    def lanes_in_use(size: int) -> float:
        return (cells := max(size_hint(size), 1)) / (ceil_div(cells, lanes) * lanes)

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
        n not in (0, 1) for n in formula.shape
    ):
        return None
    stored = types[operands[source.buffer.name]]
    indices = stored.layout.indices(source.indices)
    depths = [[d for d, i in enumerate(indices) if axis in i.variables] for axis in formula.axes]
    if any(len(found) > 1 for found in depths):
        return None
    # An axis of size 1 can go anywhere, so it goes first.
    return Layout(tuple(sorted(range(len(depths)), key=depths.__getitem__)))


def channel_dim(network: Network, members: Sequence[Node], places: dict[str, int]) -> int | None:
    """The axis of a kernel's result on which its product lays the channels.

    `places` gains the same for each node, counted from the end.
    """
    for node in members:
        known = [(n, places[name]) for n, name in enumerate(node.inputs) if name in places]
        if is_reduction(node) and (factors := Contraction(network.formula(node)).factors):
            axes = network.formula(node).axes
            weighted = [a for a in axes if a in factors[-1].variables]
            for axis in (weighted or [a for a in axes if a.extent == 1])[-1:]:
                places[node.name] = axes.index(axis) - len(axes)
        elif known and isinstance(node.op, ops.InsertSlices):
            piece = node.op.pieces[known[0][0]]
            for place, position in enumerate(piece.at, -len(piece.at)):
                if piece.axes[known[0][1]] in position.variables:
                    places.setdefault(node.name, place)  # later axes may take phases from it
        elif known and -known[0][1] <= len(node.type.shape):
            places[node.name] = known[0][1]
    last = members[-1]
    return places[last.name] + len(last.type.shape) if last.name in places else None


def _is_split(node: Node) -> bool:
    """Whether it makes the parts of a sum, which a later kernel adds."""
    return getattr(node.tiling, "parts", 1) not in (1, ())


def _is_over_rows(network: Network, node: Node) -> bool:
    return is_reduction(node) and Contraction(network.formula(node)).is_over_rows


def assign_layout(network: Network, target: Target, option: str) -> Network:
    """`option` is "auto", "NCHW" or "NHWC". Inputs and outputs keep the caller's layouts."""
    types = {node.name: node.type for node in network.nodes}
    required = {output.value: output.layout for output in network.outputs}
    stored, of_parts = dict[str, TensorType](), dict[str, int]()
    for name, members in network.kernels.items():
        layout = preferred_layout(types[name], target, option)
        channels = channel_dim(network, members, places := dict(of_parts))
        stages = [member for member in members if not is_inlined(member)]
        if isinstance(members[0].op, ops.Recurrence):
            layout = Layout.plain(len(layout.order))
        elif any(map(_is_split, stages)):
            of_parts |= {name: places[name]} if name in places else {}
            plain = Layout.plain(len(layout.order))
            layout = _like_its_operand(network, network[name], types) or plain
        elif option == "auto" and channels is not None:
            layout = layout if channels == 1 else Layout.plain(len(layout.order))
        elif (
            option == "auto" and types[name].size and all(_is_over_rows(network, n) for n in stages)
        ):
            # With nothing to gain from a conversion, keep the order of the data. A permute is free.
            for member in members:
                own = preferred_layout(member.type, target, option)
                layout = _like_its_operand(network, member, types) or own
                types[member.name] = replace(member.type, layout=layout)
        for result in network.written_by(members):
            own = layout if result.name == name else types[result.name].layout
            types[result.name] = stored[result.name] = replace(
                result.type, layout=required.get(result.name, own)
            )
    nodes = (replace(n, type=stored[n.name]) if n.name in stored else n for n in network.nodes)
    return replace(network, nodes=tuple(nodes))
