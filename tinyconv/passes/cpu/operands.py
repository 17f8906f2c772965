"""The passes `stage_inputs` and `pack_weights`, which lay out the operands of each sum.

    %y = [o, w] += x[c, w + kw - 1] * weight[o, c, kw] if 0 <= w + kw - 1 < 56
        ->    %y.padded: NWC = [c, w] = x[c, w - 1] if 0 <= w - 1 < 56 else 0
              %y.packed: order(0, 1, 2, 16 of 0) = [o, kw, c] = weight[o, c, kw]
              %y = [o, w] += x[c, w + kw] * weight[o, kw, c]

The padded copy removes the bounds checks from the inner loop, and packing puts the weights in the
order in which they are read. Each pass carries out one graph step of a schedule: the one that was
written, or else the one that the planner's tiling calls for.
"""

from __future__ import annotations

import math

from tinyconv.errors import ScheduleError
from tinyconv.ir import ops
from tinyconv.ir.contraction import Contraction
from tinyconv.ir.expr import Load
from tinyconv.ir.formula import extents
from tinyconv.ir.graph import BindingTime, Network, Node
from tinyconv.ir.schedules import Steps, WrittenSchedule, arguments_of
from tinyconv.ir.sizes import is_dynamic, size_hint
from tinyconv.ir.tiling import Tile, Tiling
from tinyconv.ir.types import Layout
from tinyconv.passes.cpu.problem import dynamic_terms, staged_layout
from tinyconv.passes.graph.layout import with_layout
from tinyconv.passes.graph.operands import read_packed, read_padded
from tinyconv.passes.graph.queries import is_linear_map, is_safeguard, is_staged, roles
from tinyconv.passes.graph.rewriter import Rewriter, rewrite
from tinyconv.passes.loop.operand_order import input_order, weight_order

LEAST_PACKED_READS = 64  # of each weight that comes with a call; fewer do not repay packing it


def _source(network: Network, node: Node, operand: Load) -> Node:
    return network[roles(node)[operand.buffer.name]]


def staging_steps(network: Network, node: Node) -> Steps:
    """Returns the steps that `stage_inputs` reads for a node."""
    if isinstance(node.tiling, WrittenSchedule):
        return node.tiling.own_steps
    if not (isinstance(node.tiling, Tiling) and node.tiling.staged):
        return ()
    formula = network.formula(node)
    source = _source(network, node, Contraction(formula).input)
    if is_linear_map(source):  # Its algorithm has laid it out.
        return ()
    layout = staged_layout(formula, node.tiling.tile, source.type.layout, dynamic_terms(formula))
    return (("stage_input", None, layout.order),)


def _stage(rewriter: Rewriter, node: Node) -> Node | None:
    steps = staging_steps(rewriter.old, node)
    arguments = arguments_of(steps, "stage_input", (None, None))
    if arguments is None:
        return None
    formula, order = rewriter.open(node), arguments[1]
    x = Contraction(formula).input
    if order is not None and len(order) != len(x.indices):
        raise ScheduleError(f"stage_input(): the input of {node.name!r} has {len(x.indices)} axes")
    if is_staged(source := rewriter.source(x)):  # The algorithm gathers the input already.
        if order is not None and not is_linear_map(source):
            rewriter.put(with_layout(source, Layout(order)))
        return None
    if not Contraction(formula).has_lone_input:
        raise ScheduleError(f"stage_input(): no padded copy can stand in for {node.name!r}'s input")
    layout = Layout(input_order(formula, steps) if order is None else order)
    return rewriter.redefine(node, read_padded(rewriter, formula, layout))


def stage_inputs(network: Network) -> Network:
    return rewrite(network, _stage)


def _is_worth_packing(network: Network, node: Node, weight: Load, tile: Tile) -> bool:
    """Says no for weights that come with the call, suit the vectors, and are seldom read."""
    source, formula = _source(network, node, weight), network.formula(node)
    in_tile = (axis for axis in weight.variables if axis.name == tile.channel_axis)
    # The last tile of a dynamic axis is computed whole, so it needs the copy's filler.
    if source.binding < BindingTime.INPUT or tile.dot or is_dynamic(*extents(list(in_tile))):
        return True
    offset = source.type.physical("weight")[source.type.layout.indices(weight.indices)].offset
    strides = [offset.stride(axis) for axis in formula.axes if axis.name == tile.vector_axis]
    reads = size_hint(math.prod(extents(Contraction(formula).pixels)))
    return strides not in ([0], [1]) or reads >= LEAST_PACKED_READS


def packing_steps(network: Network, node: Node) -> Steps:
    """Returns the steps that `pack_weights` reads for a node."""
    if isinstance(tiling := node.tiling, WrittenSchedule):
        return tiling.own_steps
    if not isinstance(tiling, Tiling):
        return ()
    formula, tile = network.formula(node), tiling.tile
    weight = Contraction(formula).weight
    if weight is None or is_staged(_source(network, node, weight)):
        return ()
    if not _is_worth_packing(network, node, weight, tile):
        return ()
    # Each task reads one stretch: the axes that tasks divide, the channel block, then the rest.
    others = [axis.name for axis in formula.axes if axis.name != tile.channel_axis]
    divided = [name for name in others if name in dict(tiling.task)]
    whole = [name for name in others if name not in divided]
    group = [formula.over[-1].name] if tile.dot else []
    names = {axis.name for axis in weight.variables}
    order = (*divided, tile.channel_axis, *whole, *tiling.over, *group)
    block = (tile.channel_axis, tile.channels) if tile.channel_axis in names else None
    return (("pack_weights", tuple(name for name in order if name in names), block),)


def _pack_for_fallback(rewriter: Rewriter, node: Node) -> Node | None:
    """Puts the outputs side by side in the weights that come with a call, for a safeguard's sum.

    Gradients are uneven enough that a layer may take that sum for most of its tiles.
    """
    formula = rewriter.open(node)
    weight, lanes = Contraction(formula).weight, formula.axes[-1:]
    if weight is None or not weight.variables.intersection(lanes):
        return None
    source = rewriter.source(weight)
    if source.binding < BindingTime.INPUT or is_staged(source):
        return None
    order = [*formula.axes[:-1], *formula.over, *lanes]
    names = [axis.name for axis in order if axis in weight.variables]
    return rewriter.redefine(node, read_packed(rewriter, formula, names))


def _pack(rewriter: Rewriter, node: Node) -> Node | None:
    if is_safeguard(node):
        return _pack_for_fallback(rewriter, node)
    steps = packing_steps(rewriter.old, node)
    arguments = arguments_of(steps, "pack_weights", (None, None))
    if arguments is None:
        return None
    formula = rewriter.open(node)
    weight = Contraction(formula).weight
    if weight and is_staged(rewriter.source(weight)):  # The algorithm prepares them in each task.
        return None
    order, block = weight_order(formula, steps) if arguments[0] is None else arguments
    # The elements that one dot product takes stay side by side, inside any block.
    has_dot = isinstance(node.op, ops.Compute) and node.op.dot is not None
    inner = 1 if has_dot and order[-1:] == (formula.over[-1].name,) else 0
    if inner and block and block[0] == order[-1]:
        inner = 0
    return rewriter.redefine(node, read_packed(rewriter, formula, order, block, inner))


def pack_weights(network: Network) -> Network:
    return rewrite(network, _pack)
