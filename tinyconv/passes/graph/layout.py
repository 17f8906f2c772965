"""Chooses how each kernel's result lies in memory.

    %a: f32[1, 64, 56, 56] = direct(%x, %w)     ->    %a: f32[1, 64, 56, 56] NHWC = direct(%x, %w)

This is the pass `assign_layout`. Formulas index logically, and a kernel can read and write any
layout. So no conversion is ever a node of its own: between layers there is none, and for inputs and
outputs the first and last kernels do it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.contraction import Contraction
from tinyconv.ir.expr import loads
from tinyconv.ir.formula import Formula
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.ops.routine import Routine
from tinyconv.ir.sizes import ceil_div, size_hint
from tinyconv.ir.target import Target
from tinyconv.ir.types import Layout, TensorType
from tinyconv.passes.graph.queries import is_indirect_sum, is_inlined, is_reduction, roles, row_axis

# Channels-last suits small images and every stride, so it wins unless it leaves many lanes idle.
ENOUGH_LANES_IN_USE = 0.8


def _lanes_in_use(size: int, lanes: int) -> float:
    """Returns the share of lanes that hold data, if vectors run along an axis of this size."""
    elements = max(size_hint(size), 1)
    return elements / (ceil_div(elements, lanes) * lanes)


def preferred_layout(value: TensorType, target: Target, option: str) -> Layout:
    """Returns an image's layout when nothing else decides. `option` is as for `assign_layout`."""
    rank = len(value.shape)
    if option == "auto" and rank > 2 and value.size:
        lanes = target.lanes(value.dtype)
        by_channel = _lanes_in_use(value.shape[1], lanes)
        by_width = _lanes_in_use(value.shape[-1], lanes)
        option = "NHWC" if by_channel >= ENOUGH_LANES_IN_USE * by_width else "NCHW"
    return Layout.channels_last(rank) if option == "NHWC" else Layout.plain(rank)


def input_layout(node: Node) -> Layout | None:
    """Returns the layout in which the caller passes a value, or None if it is no input."""
    return node.type.layout if isinstance(node.op, ops.Input) else None


def output_layout(network: Network, node: Node) -> Layout | None:
    """Returns the layout in which the caller receives a value, or None if it is no output."""
    return network.output_layouts.get(node.name)


def with_layout(node: Node, layout: Layout) -> Node:
    return replace(node, type=replace(node.type, layout=layout))


def _like_its_operand(network: Network, node: Node, types: dict[str, TensorType]) -> Layout | None:
    """Returns the layout in which `node` walks through its main operand in order, if any."""
    formula = network.formula(node)
    source = max(loads(formula.value), key=lambda load: len(load.variables), default=None)
    if source is None:
        return None
    long_axes = sum(size not in (0, 1) for size in formula.shape)
    if len(source.variables.difference(formula.over)) < long_axes:
        return None  # The operand is broadcast.
    stored = types[roles(node)[source.buffer.name]]
    indices = stored.layout.indices(source.indices)
    # For each axis of the result, these are the operand's dimensions in memory that it indexes.
    dims = [[dim for dim, i in enumerate(indices) if axis in i.variables] for axis in formula.axes]
    if any(len(indexed) > 1 for indexed in dims):
        return None
    # An axis of size 1 indexes nothing and can go anywhere, so it goes first.
    return Layout(tuple(sorted(range(len(dims)), key=dims.__getitem__)))


def _channels_of_product(formula: Formula) -> int | None:
    """Returns the channel axis of a product's result, counted from the end as a negative number."""
    second_factor = Contraction(formula).factors[-1]
    weighted = [axis for axis in formula.axes if axis in second_factor.variables]
    candidates = weighted or [axis for axis in formula.axes if axis.extent == 1]
    return formula.axes.index(candidates[-1]) - len(formula.axes) if candidates else None


def _channels_of(network: Network, node: Node, known: dict[str, int]) -> int | None:
    """Returns the channel axis of a node, counted from the end, given those `known` so far."""
    if is_reduction(node) and Contraction(network.formula(node)).factors:
        return _channels_of_product(network.formula(node))
    operand = next((place for place, name in enumerate(node.inputs) if name in known), None)
    if operand is None:
        return None
    dim = known[node.inputs[operand]]
    if isinstance(node.op, ops.InsertSlices):
        piece = node.op.pieces[operand]
        # It is the first axis that the channels index. Later ones take phases from them.
        places = enumerate(piece.at, start=-len(piece.at))
        return next((place for place, i in places if piece.axes[dim] in i.variables), None)
    return dim if -dim <= len(node.type.shape) else None


def channel_dim(network: Network, members: Sequence[Node], known: dict[str, int]) -> int | None:
    """Returns the axis of a kernel's result on which its product lays the channels, if it has one.

    `known` maps values to their channel axes, counted from the end, and gains those of the members.
    """
    for node in members:
        dim = _channels_of(network, node, known)
        if dim is not None:
            known[node.name] = dim
    result = members[-1]
    return known[result.name] + len(result.type.shape) if result.name in known else None


def _is_split(node: Node) -> bool:
    """Whether a node makes the parts of a sum, which a later kernel adds."""
    return getattr(node.tiling, "parts", 1) not in (1, ())


def _is_over_rows(network: Network, node: Node) -> bool:
    return is_reduction(node) and Contraction(network.formula(node)).is_over_rows


def _rows_innermost(network: Network, stages: Sequence[Node], result: TensorType) -> Layout | None:
    """Returns the layout in which a kernel that is an indirect sum writes whole vectors."""
    if len(stages) != 1 or not is_indirect_sum(stages[0]):
        return None
    formula = network.formula(stages[0])
    row = row_axis(formula)
    return Layout.with_innermost(len(result.shape), formula.axes.index(row)) if row else None


def assign_layout(network: Network, target: Target, option: str) -> Network:
    """Gives a layout to each value that a kernel writes to memory.

    `option` is "auto", "NCHW" or "NHWC". Inputs and outputs keep the caller's layouts.
    """
    types = {node.name: node.type for node in network.nodes}  # as later kernels will find them
    stored: dict[str, TensorType] = {}
    channels_of_parts: dict[str, int] = {}  # for the kernels that add the parts of split sums
    for name, members in network.kernels.items():
        layout = preferred_layout(types[name], target, option)
        plain = Layout.plain(len(layout.order))
        known = dict(channels_of_parts)
        channels = channel_dim(network, members, known)
        stages = [member for member in members if not is_inlined(member)]
        if isinstance(op := members[0].op, Routine) and op.layout_from is not None:
            given = types[members[0].inputs[op.layout_from]].layout
            layout = Layout(given.order) if len(given.order) == len(plain.order) else plain
        elif members[0].op.is_routine:
            layout = plain
        elif any(map(_is_split, stages)):
            if name in known:
                channels_of_parts[name] = known[name]
            layout = _like_its_operand(network, network[name], types) or plain
        elif option == "auto" and (rows := _rows_innermost(network, stages, types[name])):
            layout = rows
        elif option == "auto" and channels is not None:
            if channels != 1:  # It is no image, as with a linear layer on a sequence.
                layout = plain
        elif (
            option == "auto" and types[name].size and all(_is_over_rows(network, n) for n in stages)
        ):
            # With nothing to gain from a conversion, keep the order of the data. A permute is free.
            for member in members:
                layout = _like_its_operand(network, member, types) or preferred_layout(
                    member.type, target, option
                )
                types[member.name] = replace(member.type, layout=layout)
        for result in network.written_by(members):
            chosen = layout if result.name == name else types[result.name].layout
            chosen = output_layout(network, result) or chosen
            types[result.name] = stored[result.name] = replace(result.type, layout=chosen)
    nodes = (replace(n, type=stored[n.name]) if n.name in stored else n for n in network.nodes)
    return replace(network, nodes=tuple(nodes))
