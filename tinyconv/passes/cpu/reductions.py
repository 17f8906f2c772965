"""The second half of a sum's schedule template: register tiles, inside the tasks of `tasks.py`.

    parallel for each task:                    some rows of pixels by some channels
        stage the input that the task reads
        for each register tile: sum its terms, then run the epilogue on the registers

A long sum, or one that is transformed or interleaved afterwards, collects in scratch instead,
one block of channels at a time, and its epilogue is a separate copy. This one template serves
every algorithm, and a `Tiling` holds its parameters.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tinyconv.ir.loops import LoopId, Plan
from tinyconv.ir.names import Namer
from tinyconv.ir.sizes import is_dynamic
from tinyconv.ir.tiling import Tiling
from tinyconv.passes.cpu.copies import schedule_copy, schedule_linear_maps
from tinyconv.passes.cpu.long_sums import (
    MOST_PARTIAL_SUMS,
    bound_blocks,
    count_steps,
    cut_dynamic_sum,
    cut_sum,
)
from tinyconv.passes.cpu.safeguards import schedule_safeguards
from tinyconv.passes.cpu.tasks import around_sum, task_loops
from tinyconv.passes.loop.schedule import Schedule
from tinyconv.passes.loop.tree import ids, innermost_nest


@dataclass(frozen=True)
class _TiledLoops:
    """Groups the loops of a nest that is cut into register tiles. Any group may be empty."""

    outer: list[LoopId]  # groups, and blocks of channels if those come first
    sweep: list[LoopId]  # from tile to tile
    rows: list[LoopId]  # this and the next two are the tile, with at most one loop each
    vectors: list[LoopId]
    lanes: list[LoopId]

    def tile(self, rows_first: bool) -> list[LoopId]:
        unrolled = self.rows + self.vectors if rows_first else self.vectors + self.rows
        return unrolled + self.lanes


def _split_each(
    schedule: Schedule, loops: list[LoopId], size: int, suffix: str
) -> tuple[Schedule, list[LoopId]]:
    """Splits each of these loops, and returns the new outer ones."""
    outer = [loop.suffixed(suffix) for loop in loops]
    for loop, new in zip(loops, outer, strict=True):
        schedule = schedule.split(loop, size, outer=new.name)
    return schedule, outer


def _cut_into_tiles(schedule: Schedule, stage: str, tiling: Tiling) -> tuple[Schedule, _TiledLoops]:
    """Splits a stage's loops by the register tile, and leaves their order to the caller."""
    tile, loops = tiling.tile, innermost_nest(schedule.kernel, stage)[0]
    pixel = [LoopId(stage, axis) for axis in tile.pixel_axes]
    lines = [LoopId(stage, axis) for axis in tiling.pixel_axes if axis not in tile.pixel_axes]
    channel = [LoopId(stage, tile.channel_axis)] if tile.channel_axis else []
    groups = [x.id for x in loops if not x.reduction and x.id not in pixel + lines + channel]

    schedule = schedule.in_order([loop for loop in ids(loops) if loop not in pixel] + pixel)
    if len(pixel) > 1:
        fused = Namer(tiling.over)("".join(tile.pixel_axes))
        schedule, pixel = schedule.fuse_as(fused, *pixel), [LoopId(stage, fused)]
    schedule, pixel_tiles = _split_each(schedule, pixel, tile.pixels, "tile")
    schedule, channel_tiles = _split_each(schedule, channel, tile.channels, "tile")
    rows, lanes = (pixel, channel) if tile.across_channels else (channel, pixel)
    schedule, vectors = _split_each(schedule, lanes, tile.lanes, "vector")
    outer, sweep = groups + channel_tiles, lines + pixel_tiles
    if not tiling.channel_outer:
        outer, sweep = sweep, outer
    return schedule, _TiledLoops(outer, sweep, rows, vectors, lanes)


def _mark_tile(schedule: Schedule, tiled: _TiledLoops) -> Schedule:
    if unrolled := tiled.rows + tiled.vectors:
        schedule = schedule.unroll(*unrolled)
    return schedule.vectorize(*tiled.lanes) if tiled.lanes else schedule


def _summing_order(tiled: _TiledLoops, tiling: Tiling) -> list[LoopId]:
    """Orders the tile's loops for the sum.

    The operands of the inner side stay in registers, so that side should be the shorter.
    """
    rows, vectors = tiling.tile.shape
    return tiled.tile(rows_first=rows >= vectors)


def _finish_in_registers(schedule: Schedule, plan: Plan, tiling: Tiling, total: str) -> Schedule:
    """Tiles the result's loops, and computes each tile's whole sum just before its epilogue."""
    schedule, tiled = _cut_into_tiles(schedule, plan.result, tiling)
    # With rows just outside the lanes, `vectorize` can transpose the tile on its way out.
    schedule = schedule.in_order(tiled.outer + tiled.sweep + tiled.tile(rows_first=False))
    site = (task_loops(plan) + tiled.outer + tiled.sweep)[-1]
    schedule = _mark_tile(schedule, tiled).compute_in_step(total, site)
    names = [*tiling.over, *(loop.name for loop in _summing_order(tiled, tiling))]
    return schedule.in_order([LoopId(total, name) for name in names])


def _collect_in_scratch(schedule: Schedule, tiling: Tiling, total: str) -> Schedule:
    """Tiles the sum's own loops, and adds a tile's registers to scratch after each block."""
    schedule, tiled = _cut_into_tiles(schedule, total, tiling)
    over, depth = [LoopId(total, axis) for axis in tiling.over], tiling.depth or MOST_PARTIAL_SUMS
    has_dynamic_length = is_dynamic(count_steps(schedule, over))
    levels: list[list[LoopId]] = []  # of blocks of blocks, outermost first
    if has_dynamic_length:
        schedule, blocks, terms = cut_dynamic_sum(schedule, over, depth)
    else:
        schedule, blocks, terms = cut_sum(schedule, over, depth, "block")
        while count_steps(schedule, blocks) > MOST_PARTIAL_SUMS:
            suffix = f"level{len(levels)}"
            schedule, blocks, level = cut_sum(schedule, blocks, MOST_PARTIAL_SUMS, suffix)
            levels.insert(0, level)

    middle = [loop for level in levels for loop in level]
    order = tiled.outer + blocks + middle + tiled.sweep + terms + _summing_order(tiled, tiling)
    schedule = _mark_tile(schedule.in_order(order), tiled)
    for number, level in enumerate(levels):
        schedule = schedule.cache_write(level[0], f"part{number}", "scratch")
    if terms:
        schedule = schedule.cache_write(terms[0], "tile")
    return bound_blocks(schedule, blocks) if has_dynamic_length else schedule


def _pad_points(schedule: Schedule, stage: str, small_axes: Sequence[str]) -> Schedule:
    """Keeps the planes of a linear map's points, which are used together, in other cache sets."""
    loops, store = innermost_nest(schedule.kernel, stage)
    points = {loop.var for loop in loops if loop.id.name in small_axes}
    indices = store.target.indices if store else ()
    dims = [dim for dim, position in enumerate(indices) if position.variable in points]
    return schedule.pad_stride(stage, dims[-1]) if dims else schedule


def _schedule_operand(
    schedule: Schedule, stages: Sequence[str], plan: Plan, lanes: int
) -> Schedule:
    """Schedules the stages that prepare one operand: a copy, and any linear maps after it."""
    if len(stages) > 1:
        schedule = _pad_points(schedule, stages[-1], plan.unrolled)
        schedule = schedule_linear_maps(schedule, stages[-1], stages[1:-1], plan.unrolled, lanes)
    return schedule_copy(schedule, stages[0], lanes) if stages else schedule


def schedule_task(schedule: Schedule, plan: Plan, tiling: Tiling) -> Schedule:
    """Schedules all that one task of a plan does."""
    (before, total, after), lanes = around_sum(plan), tiling.tile.lanes
    if tiling.tile.dot:
        schedule = schedule.tensorize("dot", innermost_nest(schedule.kernel, total)[0][-1].id)
    if tiling.task and not tiling.depth:
        schedule = _finish_in_registers(schedule, plan, tiling, total)
    else:
        schedule = _collect_in_scratch(_pad_points(schedule, total, plan.unrolled), tiling, total)
        if after:
            schedule = schedule_linear_maps(schedule, plan.result, after, plan.unrolled, lanes)
            schedule = schedule_safeguards(schedule, plan, lanes)
        else:
            schedule = schedule_copy(schedule, plan.result, lanes)
    schedule = _schedule_operand(schedule, before, plan, lanes)
    return _schedule_operand(schedule, plan.weights, plan, lanes)
