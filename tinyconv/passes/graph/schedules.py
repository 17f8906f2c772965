"""Puts users' schedules on their sums, and lays out the operands as those ask.

%y = [n, o, w] += ...    ->    %y = [n, o, w] += ...
                                   Steps(steps=(('split', 'o', 16), ('vectorize', 'o.i')))
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from tinyconv.errors import ScheduleError
from tinyconv.ir import ops
from tinyconv.ir.binding import symbols_in
from tinyconv.ir.contraction import Contraction
from tinyconv.ir.formula import Formula, extents
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.schedules import Schedule
from tinyconv.ir.tiling import Steps
from tinyconv.ir.types import Layout
from tinyconv.passes.graph.fusion import is_reduction, is_staged
from tinyconv.passes.graph.operands import read_packed, read_padded
from tinyconv.passes.graph.rewriter import Rewriter

MOST_RESULTS_OF_A_THREAD = 1024


def sum_of(network: Network, layer: str) -> Node:
    """The one sum of a layer, in a graph whose convolutions are lowered."""
    sums = [node for node in network.nodes if layer in node.layers and is_reduction(node)]
    if len(sums) != 1:
        raise ScheduleError(f"a schedule is for one sum, and this layer has {len(sums)}")
    (node,), formula = sums, network.formula(sums[0])
    if sizes := symbols_in(formula):
        raise ScheduleError(f"a schedule needs fixed sizes, and {next(iter(sizes))} is open")
    if not formula.axes or 0 in extents(formula.axes + formula.over):
        raise ScheduleError("its sum is empty or has no axes, so there are no loops to schedule")
    if isinstance(node.op, ops.Compute) and node.op.dot:
        raise ScheduleError(f"only the planner schedules the instruction {node.op.dot.name}")
    return node


def schedule_of(formula: Formula, tiling: Steps | None = None) -> Schedule:
    return Schedule.of(formula.axes, formula.over, tiling.steps if tiling else ())


def check_schedule(formula: Formula, tiling: Steps, on_gpu: bool) -> None:
    schedule, parts = schedule_of(formula, tiling), Contraction(formula)
    if schedule.packs and not parts.weight:
        raise ScheduleError("pack_weights(): this sum has no weights that could be packed")
    if schedule.site is not None and (on_gpu or not parts.has_lone_input):
        why = "it is for the CPU" if on_gpu else "no padded copy can stand in for this sum's input"
        raise ScheduleError(f"stage_input(): {why}")
    if on_gpu and (cells := math.prod(x.extent for x in schedule.tile)) > MOST_RESULTS_OF_A_THREAD:
        raise ScheduleError(
            f"a thread would hold {cells:,} sums, and the most is {MOST_RESULTS_OF_A_THREAD:,}; "
            f"move some of {', '.join(loop.name for loop in schedule.tile)} outside the sum"
        )


def attach_schedules(network: Network, schedules: Mapping[str, Steps], on_gpu: bool) -> Network:
    nodes = dict(network.by_name)
    for layer, tiling in schedules.items():
        node = sum_of(network, layer)
        check_schedule(network.formula(node), tiling, on_gpu)
        nodes[node.name] = replace(node, tiling=tiling)
    return replace(network, nodes=tuple(nodes.values()))


def stage_as_asked(rewriter: Rewriter, node: Node, tiling: Steps) -> Node | None:
    """Innermost in the copy is the axis that vectors run along, or else the channels."""
    formula = rewriter.open(node)
    schedule, x = schedule_of(formula, tiling), Contraction(formula).input
    if schedule.site is None or is_staged(rewriter.source(x)):
        return None
    lanes = schedule.axes_of(schedule.loops[-1])[-1:] if schedule.loops[-1].kind == "vector" else []
    along = (n for n, at in enumerate(x.indices) if any(v.name in lanes for v in at.variables))
    last = next(along, 1)
    order = sorted(range(len(x.indices)), key=lambda dim: dim == last)
    return rewriter.redefine(node, read_padded(rewriter, formula, Layout(tuple(order))))


def pack_as_asked(rewriter: Rewriter, node: Node, tiling: Steps) -> Node | None:
    """Axes come in the order of their first loops. One whose steps go on inside gets a block."""
    formula = rewriter.open(node)
    schedule, weight = schedule_of(formula, tiling), Contraction(formula).weight
    if not (schedule.packs and weight) or is_staged(rewriter.source(weight)):
        return None
    by_name = {axis.name: axis for axis in weight.variables}
    met = (axis for loop in schedule.loops for axis in schedule.axes_of(loop) if axis in by_name)
    order = list(dict.fromkeys(met))
    inside = [(a, x.extent) for x in schedule.tile for a in schedule.axes_of(x) if a in by_name]
    block = None
    if inside:
        name = inside[-1][0]
        cells = math.prod(extent for axis, extent in inside if axis == name)
        block = order.index(name), min(cells, by_name[name].extent)
    axes = tuple(by_name[name] for name in order)
    return rewriter.redefine(node, read_packed(rewriter, formula, axes, block))
