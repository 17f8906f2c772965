"""The first half of a sum's schedule template: parallel tasks, and the stages inside them.

    for h, w, c: padded[h, w, c] = ...                for h_task in parallel(14):
    for o, h, w, ...: sum[o, h, w] += ...     ->          for h, w, c: padded[h, w, c] = ...
    for o, h, w: y[o, h, w] = ...                         for o, h, w, ...: sum[o, h, w] += ...
                                                          for o, h, w: y[o, 4*h_task + h, w] = ...

`reductions.py` then cuts each task into register tiles.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tinyconv.ir.loops import Kernel, LoopId, Plan
from tinyconv.ir.sizes import ceil_div, is_dynamic, size_hint
from tinyconv.ir.tiling import RowTiling, Tiling
from tinyconv.passes.cpu.safeguards import checks_of, place_checks
from tinyconv.passes.loop.schedule import Schedule
from tinyconv.passes.loop.strides import step
from tinyconv.passes.loop.tree import ids, innermost_nest


class AroundSum(NamedTuple):
    """Names the stages on the way from a layer's input to its result."""

    before: Sequence[str]  # a padded copy, and Winograd's input transform
    total: str
    after: Sequence[str]  # Winograd's output transform


def around_sum(plan: Plan) -> AroundSum:
    assert plan.reduction
    stages = [stage for stage in plan.stages if stage not in plan.weights + plan.safeguards]
    place = stages.index(plan.reduction)
    return AroundSum(stages[:place], plan.reduction, stages[place + 1 :])


def task_loops(plan: Plan) -> list[LoopId]:
    """Identifies the parallel loops that a plan's tiling gives its result, outermost first."""
    assert isinstance(plan.tiling, Tiling | RowTiling)
    return [LoopId(plan.result, axis).suffixed("task") for axis, _ in plan.tiling.task]


def _hoist_tasks(schedule: Schedule, plan: Plan, inner: list[LoopId]) -> Schedule:
    tasks = task_loops(plan)
    return schedule.in_order(tasks + inner).parallelize(*tasks) if tasks else schedule


def divide_rows(schedule: Schedule, plan: Plan, tiling: RowTiling) -> Schedule:
    """Divides the result of a fused reduction that ends a chain of layers."""
    inner = ids(innermost_nest(schedule.kernel, plan.result)[0])
    for task, (axis, size) in zip(task_loops(plan), tiling.task, strict=True):
        schedule = schedule.split(task.sibling(axis), size, outer=task.name)
    return _hoist_tasks(schedule, plan, inner)


def _divide_result(schedule: Schedule, plan: Plan, tiling: Tiling, threads: int) -> Schedule:
    """Splits each of the result's loops by the task's size. A dynamic one is split evenly."""
    loops, tile, tasks = (
        innermost_nest(schedule.kernel, plan.result)[0],
        tiling.tile,
        task_loops(plan),
    )
    extents = {loop.id.name: loop.extent for loop in loops}
    units = {tile.channel_axis: tile.channels}
    units |= dict.fromkeys(tile.pixel_axes, tile.pixels if len(tile.pixel_axes) == 1 else 1)
    even_axes = [axis for axis, size in tiling.task if is_dynamic(extents[axis]) and size > 1]
    even_tasks: list[LoopId] = []  # outermost first
    for task, (axis, size) in reversed(list(zip(tasks, tiling.task, strict=True))):
        loop, extent = task.sibling(axis), extents[axis]
        if plan.is_fused_tile and is_dynamic(
            extent
        ):  # The last layer's task has bounded it already.
            schedule = schedule.split(loop, None, outer=task.name)
        elif axis not in even_axes:
            schedule = schedule.split(loop, size, outer=task.name)
        else:
            multiple = math.gcd(ceil_div(size_hint(extent), size), threads)
            if size >= size_hint(extent) and len(even_axes) > 1 and axis == even_axes[-1]:
                size += size // 2  # Whole rows stay whole longer, and a task takes fewer of them.
            beside = even_tasks[0] if even_tasks else None
            unit = units.get(axis, 1)
            schedule = schedule.split_evenly(loop, size, task.name, unit, multiple, beside)
            even_tasks.insert(0, task)
    schedule = _hoist_tasks(schedule, plan, ids(loops))
    for task in even_tasks:
        schedule = schedule.place_bounds(task, tasks[-1])
    return schedule


def _interleaves_channels(kernel: Kernel, plan: Plan, tiling: Tiling) -> bool:
    """Says whether channels far apart in the sum are neighbours in the result.

    That is so for the phases of a transposed convolution. All of them must then be ready together.
    """
    loops, store = innermost_nest(kernel, plan.result)
    channel = next((loop.var for loop in loops if loop.id.name == tiling.tile.channel_axis), None)
    if not (store and channel) or plan.unrolled:
        return False
    others = [loop.var for loop in loops if loop.id.name not in tiling.pixel_axes]
    is_divided = store.target.offset.stride(channel) is None
    is_any_contiguous = any(step(store.target, var) == 1 for var in others)
    return step(store.target, channel) > 1 and (is_divided or is_any_contiguous)


def _block_channels(schedule: Schedule, plan: Plan, tiling: Tiling, block: LoopId) -> Schedule:
    """Makes a task finish one tile's channels of one group at a time, in the new loop `block`."""
    loops, tile = ids(innermost_nest(schedule.kernel, plan.result)[0]), tiling.tile
    inner_axes = (*tiling.pixel_axes, *plan.unrolled, tile.channel_axis)
    movable = (
        loops[:-1] if plan.unrolled else loops
    )  # Linear maps run their vectors along the last.
    groups = [loop for loop in movable if loop.name not in inner_axes]
    schedule = schedule.split(
        block.sibling(str(tile.channel_axis)), tile.channels, outer=block.name
    )
    return schedule.in_order([*groups, block, *(loop for loop in loops if loop not in groups)])


def make_tasks(schedule: Schedule, plan: Plan, tiling: Tiling, threads: int) -> Schedule:
    """Divides a plan's result into tasks, and moves the stages that feed it into those."""
    layer_checks, tile_checks = checks_of(schedule.kernel, plan)
    once_a_task = [*around_sum(plan).before, *tile_checks]
    schedule = _divide_result(schedule, plan, tiling, threads)
    if not tiling.task:
        return schedule
    task = site = task_loops(plan)[-1]
    is_buffered = tiling.depth and tiling.tile.across_channels
    if is_buffered and not _interleaves_channels(schedule.kernel, plan, tiling):
        site = LoopId(plan.result, f"{tiling.tile.channel_axis}_block")
        schedule = _block_channels(schedule, plan, tiling, site)
    for stage in reversed(plan.stages):
        if stage not in (*layer_checks, *tile_checks[:-1]):
            schedule = schedule.compute_at(stage, task if stage in once_a_task else site)
        if stage in tile_checks[-1:]:
            schedule = place_checks(schedule, tile_checks)
    return schedule
