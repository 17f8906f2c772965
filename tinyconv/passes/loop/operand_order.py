"""Works out the operand layouts that `stage_input()` and `pack_weights()` ask for by default.

    split("o", 16).reorder("o", "h", "w", "kh", "kw", "c", "o.i").vectorize("o.i")
        ->    weight[o // 16, kh, kw, c, o % 16]

Both follow the schedule's final loops, but the graph passes need them before there is a kernel. So
the steps are tried here on a bare nest with the sum's axes.
"""

from __future__ import annotations

import math
from contextlib import suppress
from typing import NamedTuple

from tinyconv.errors import ScheduleError
from tinyconv.ir.contraction import Contraction
from tinyconv.ir.expr import Buffer, Const
from tinyconv.ir.formula import Formula, extents
from tinyconv.ir.index import Var
from tinyconv.ir.loops import For, Kernel, Store, stores
from tinyconv.ir.schedules import Steps
from tinyconv.ir.sizes import is_dynamic
from tinyconv.passes.loop.nests import textbook_nest
from tinyconv.passes.loop.schedule import Schedule
from tinyconv.passes.loop.tree import loops_around

SUM = "sum"
CHANNELS = 1  # the axis of an input that goes last if no vector runs along another


class _FinalLoop(NamedTuple):
    """Describes a loop of the scheduled sum."""

    loop: For
    axes: list[Var]  # the formula's axes that it moves along
    is_in_tile: bool  # whether it runs over the results that are summed together


def _final_loops(formula: Formula, steps: Steps) -> list[_FinalLoop]:
    axes = formula.axes + formula.over
    # The target has an index for every axis, which shows what the steps make of each.
    target = Buffer(SUM, extents(axes), "float32", "scratch")[axes]
    body = textbook_nest(
        SUM, formula.axes, formula.over, Store(target, Const(1.0, "float32"), "add")
    )
    schedule = Schedule.of(Kernel(SUM, (), body)).on(SUM)
    for step in steps:
        with suppress(ScheduleError):  # The bare nest lacks the other stages that a step may name.
            schedule = schedule.take(step)
    (store,) = stores(schedule.kernel.body)
    outside = len(schedule.state.outside_sum(SUM))
    positions = list(zip(axes, store.target.indices, strict=True))
    return [
        _FinalLoop(
            loop,
            [axis for axis, position in positions if loop.var in position.variables],
            depth >= outside and not loop.reduction,
        )
        for depth, loop in enumerate(loops_around(schedule.kernel.body, store) or [])
    ]


def input_order(formula: Formula, steps: Steps) -> tuple[int, ...]:
    """Orders the axes of a staged input, with the one that vectors run along last."""
    indices, innermost = Contraction(formula).input.indices, _final_loops(formula, steps)[-1]
    lanes = innermost.axes[-1:] if innermost.loop.kind == "vector" else []
    along = (dim for dim, position in enumerate(indices) if position.variables.intersection(lanes))
    last = next(along, CHANNELS)
    return tuple(sorted(range(len(indices)), key=lambda dim: dim == last))


def weight_order(formula: Formula, steps: Steps) -> tuple[tuple[str, ...], tuple[str, int] | None]:
    """Returns the arguments of `pack_weights` that follow the loops.

    Axes come in the order of their first loops. The last that goes on inside the tile gets a block.
    """
    weight = Contraction(formula).weight
    if weight is None:
        return (), None
    moves = [(axis, final) for final in _final_loops(formula, steps) for axis in final.axes]
    moves = [(axis, final) for axis, final in moves if axis in weight.variables]
    # An axis that no loop shows, as under `split_evenly`, goes first.
    unseen = [axis for axis in formula.axes + formula.over if axis in weight.variables]
    seen = list(dict.fromkeys(axis for axis, _ in moves))
    order = tuple(axis.name for axis in [*(a for a in unseen if a not in seen), *seen])
    in_tile = [(axis, final.loop.extent) for axis, final in moves if final.is_in_tile]
    if not in_tile:
        return order, None
    blocked = in_tile[-1][0]
    size = math.prod(extent for axis, extent in in_tile if axis == blocked)
    if is_dynamic(size, blocked.extent):
        return order, None
    return order, (blocked.name, min(size, blocked.extent))
