"""The one schedule of every reduction, as its `Tiling` directs.

    parallel for each task:                    a band of pixels by some channels
        stage the input that the task reads
        for each register tile: sum its terms, then run the epilogue on the registers

A long sum, or one that is transformed or interleaved afterwards, collects in scratch instead,
one block of channels at a time, and its epilogue is a separate copy. Weights that come with
the call may be staged for each such block.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tinyconv.ir.index import ceil_div
from tinyconv.ir.loops import Body, Kernel, Plan, Statement
from tinyconv.ir.sizes import is_dynamic, size_hint
from tinyconv.ir.tiling import Tiling
from tinyconv.passes.cpu.copies import schedule_copy, schedule_linear_maps
from tinyconv.passes.cpu.safeguards import checks_of, place_checks, schedule_safeguards
from tinyconv.passes.loop import (
    cache_write,
    collapse,
    compute_at,
    compute_in_step,
    define,
    mark,
    reorder,
    share,
    skew,
    split,
    sum_widely,
)
from tinyconv.passes.loop.contiguity import innermost_nest
from tinyconv.passes.loop.nests import take_as_dot
from tinyconv.passes.loop.strides import step
from tinyconv.passes.loop.tree import axis_of, find_loop

MOST_PARTIAL_SUMS = 256  # are added in sequence; more get another level of blocks


@dataclass(frozen=True)
class _TiledLoops:
    """The loops of a nest cut into register tiles, outermost first."""

    outer: list[str]  # groups, and blocks of channels if those come first
    sweep: list[str]  # from tile to tile
    vectors: str
    rows: str
    lanes: str

    def inner(self, rows_first: bool) -> list[str]:
        pair = [self.rows, self.vectors] if rows_first else [self.vectors, self.rows]
        return [name for name in (*pair, self.lanes) if name]


def _cut_into_tiles(kernel: Kernel, owner: str, tiling: Tiling) -> tuple[Kernel, _TiledLoops]:
    tile = tiling.tile
    present = [var.name for var in innermost_nest(kernel, owner)[0]]
    spatial = [name for name in present if not find_loop(kernel, name).reduction]
    collapsed = [f"{owner}.{axis}" for axis in tile.pixel_axes]
    lines = [f"{owner}.{axis}" for axis in tiling.pixel_axes if axis not in tile.pixel_axes]
    channel = f"{owner}.{tile.channel_axis}" if tile.channel_axis else ""
    groups = [name for name in spatial if name not in (*collapsed, *lines, channel)]
    pixel = f"{owner}.{''.join(tile.pixel_axes)}" if collapsed else ""

    kernel = reorder(kernel, [name for name in present if name not in collapsed] + collapsed)
    if len(collapsed) > 1:
        kernel = collapse(kernel, collapsed, pixel)
    steps: dict[str, list[str]] = {"": []}
    for name, size in ((pixel, tile.pixels), (channel, tile.channels)):
        if name:
            kernel = split(kernel, name, size, f"{name}_tile")
            steps[name] = [f"{name}_tile"]
    rows, lanes = (pixel, channel) if tile.across_channels else (channel, pixel)
    if lanes:
        kernel = split(kernel, lanes, tile.lanes, f"{lanes}_vector")
    if tiling.channel_outer:
        outer, sweep = groups + steps[channel], lines + steps[pixel]
    else:
        outer, sweep = lines + steps[pixel], groups + steps[channel]
    return kernel, _TiledLoops(outer, sweep, lanes and f"{lanes}_vector", rows, lanes)


def _mark_tile(kernel: Kernel, tiled: _TiledLoops) -> Kernel:
    for name in tiled.inner(True):
        kernel = mark(kernel, name, "vector" if name == tiled.lanes else "unrolled")
    return kernel


def _moved(names: Sequence[str], owner: str) -> list[str]:
    return [f"{owner}.{axis_of(name)}" for name in names]


def _rows_first(tiling: Tiling) -> bool:
    """The operands of the inner side stay in registers, so that side should be the shorter."""
    rows, vectors = tiling.tile.shape
    return rows >= vectors


def _finish_in_registers(
    kernel: Kernel, plan: Plan, tiling: Tiling, total: str, task: str
) -> Kernel:
    kernel, tiled = _cut_into_tiles(kernel, plan.result, tiling)
    # With rows just outside the lanes, `vectorize` can transpose the tile on its way out.
    kernel = _mark_tile(reorder(kernel, tiled.outer + tiled.sweep + tiled.inner(False)), tiled)
    kernel = compute_in_step(kernel, total, [task, *tiled.outer, *tiled.sweep][-1])
    over = [f"{total}.{axis}" for axis in tiling.over]
    return reorder(kernel, over + _moved(tiled.inner(_rows_first(tiling)), total))


def cut_sum(
    kernel: Kernel, over: list[str], most: int, suffix: str
) -> tuple[Kernel, list[str], list[str]]:
    """Divide reduction loops into outer ones and inner ones with at most `most` steps."""
    for position in reversed(range(len(over))):
        name = over[position]
        extent = find_loop(kernel, name).var.extent
        if extent > most:
            if most == 1:
                return kernel, over[: position + 1], over[position + 1 :]
            even = (size for size in range(most, most // 2, -1) if extent % size == 0)
            kernel = split(
                kernel, name, next(even, ceil_div(extent, ceil_div(extent, most))), name + suffix
            )
            return kernel, [*over[:position], name + suffix], over[position:]
        most //= extent
    return kernel, [], over


def is_endless(kernel: Kernel, over: Sequence[str]) -> bool:
    return is_dynamic(*(find_loop(kernel, name).var.extent for name in over))


def cut_endless_sum(
    kernel: Kernel, over: list[str], most: int
) -> tuple[Kernel, list[str], list[str], Body]:
    """`cut_sum` for loops of open length, of which it cuts the innermost. See `share`."""
    place = max(n for n, name in enumerate(over) if is_endless(kernel, [name]))
    name, inner = over[place], over[place + 1 :]
    steps = math.prod(find_loop(kernel, loop).var.extent for loop in inner)
    if 2 * steps > most:
        kernel, blocks, terms = cut_sum(kernel, inner, most, "_block")
        return kernel, over[: place + 1] + blocks, terms, ()
    kernel, lets = share(kernel, name, most // steps, block := f"{name}_block")
    return kernel, [*over[:place], block], over[place:], lets


def _collect_in_scratch(kernel: Kernel, tiling: Tiling, total: str, depth: int) -> Kernel:
    kernel, tiled = _cut_into_tiles(kernel, total, tiling)
    over = [f"{total}.{axis}" for axis in tiling.over]
    levels: list[list[str]] = []
    if is_endless(kernel, over):
        kernel, blocks, terms, lets = cut_endless_sum(kernel, over, depth)
        inner = tiled.inner(_rows_first(tiling))
        kernel = reorder(kernel, tiled.outer + blocks + tiled.sweep + terms + inner)
        kernel = cache_write(_mark_tile(kernel, tiled), terms[0], f"{total}_tile")
        return sum_widely(define(kernel, blocks[-1], lets), total)
    kernel, blocks, terms = cut_sum(kernel, over, depth, "_block")
    while math.prod(find_loop(kernel, name).var.extent for name in blocks) > MOST_PARTIAL_SUMS:
        kernel, blocks, level = cut_sum(kernel, blocks, MOST_PARTIAL_SUMS, f"_{len(levels)}")
        levels.insert(0, level)
    middle = [name for level in levels for name in level]
    inner = tiled.inner(_rows_first(tiling))
    kernel = _mark_tile(
        reorder(kernel, tiled.outer + blocks + middle + tiled.sweep + terms + inner), tiled
    )
    for number, level in enumerate(levels):
        kernel = cache_write(kernel, level[0], f"{total}_part{number}", "scratch")
    return cache_write(kernel, terms[0], f"{total}_tile") if terms else kernel


def _divide_into_tasks(
    kernel: Kernel, plan: Plan, tiling: Tiling, threads: int
) -> tuple[Kernel, str]:
    """Also gives the innermost of the new loops, or nothing if there is only one result."""
    own, tile = [var.name for var in innermost_nest(kernel, plan.result)[0]], tiling.tile
    units = {tile.channel_axis: tile.channels}
    units |= dict.fromkeys(tile.pixel_axes, tile.pixels if len(tile.pixel_axes) == 1 else 1)
    extents = {
        axis: find_loop(kernel, f"{plan.result}.{axis}").var.extent for axis, _ in tiling.task
    }
    shared = [
        a for a, size in tiling.task if is_dynamic(extents[a]) and size > 1 and not plan.banded
    ]
    tasks, lets, weight = (
        [f"{plan.result}.{axis}_task" for axis in extents],
        tuple[Statement, ...](),
        None,
    )
    for (axis, size), task in reversed(list(zip(tiling.task, tasks, strict=True))):
        name, extent = f"{plan.result}.{axis}", extents[axis]
        if axis not in shared:
            kernel = split(
                kernel, name, extent if plan.banded and is_dynamic(extent) else size, task
            )
            continue
        # Whole rows stay whole a while longer, and a task then takes fewer of them.
        stretches = size >= size_hint(extent) and axis == shared[-1] != shared[0]
        multiple = math.gcd(ceil_div(size_hint(extent), size), threads)
        planned = size + size // 2 * stretches
        kernel, more = share(kernel, name, planned, task, units.get(axis, 1), multiple, weight)
        steps, lets = find_loop(kernel, task).var.extent, more + lets
        weight = (ceil_div(extent, steps), ceil_div(size_hint(extent), size_hint(steps)))
    kernel = reorder(kernel, tasks + own)
    for name in tasks:
        kernel = mark(kernel, name, "parallel")
    return (define(kernel, tasks[-1], lets), tasks[-1]) if tasks else (kernel, "")


def _block_channels(kernel: Kernel, plan: Plan, tiling: Tiling) -> tuple[Kernel, str]:
    """Make a task finish one tile's channels of one group at a time; also gives that loop."""
    own = [var.name for var in innermost_nest(kernel, plan.result)[0]]
    inner = (*tiling.pixel_axes, *plan.unrolled, tiling.tile.channel_axis)
    movable = own[:-1] if plan.unrolled else own  # linear maps run their vectors along the last
    groups = [name for name in movable if axis_of(name) not in inner]
    channel = f"{plan.result}.{tiling.tile.channel_axis}"
    kernel = split(kernel, channel, tiling.tile.channels, block := f"{channel}_block")
    return reorder(kernel, [*groups, block, *(n for n in own if n not in groups)]), block


def _skew_points(kernel: Kernel, stage: str, small: Sequence[str]) -> Kernel:
    """The planes of a linear map's points are used together, so they must not share cache sets."""
    if (store := innermost_nest(kernel, stage)[1]) is None:
        return kernel
    variables = enumerate(position.variable for position in store.target.indices)
    points = [dim for dim, var in variables if var and axis_of(var.name) in small]
    return skew(kernel, stage, points[-1]) if points else kernel


def _around_sum(plan: Plan) -> tuple[Sequence[str], str, Sequence[str]]:
    assert plan.reduction
    stages = [stage for stage in plan.stages if stage not in plan.weights + plan.safeguards]
    position = stages.index(plan.reduction)
    return stages[:position], plan.reduction, stages[position + 1 :]


def _weaves(kernel: Kernel, plan: Plan, tiling: Tiling) -> bool:
    """Whether channels far apart in the sum are neighbours in the result, so all must be ready."""
    variables, store = innermost_nest(kernel, plan.result)
    channel = next((v for v in variables if axis_of(v.name) == tiling.tile.channel_axis), None)
    if not (store and channel) or plan.unrolled:
        return False
    steps = {
        v: step(store.target, v) for v in variables if axis_of(v.name) not in tiling.pixel_axes
    }
    is_split = store.target.offset.stride(channel) is None
    return steps[channel] > 1 and (is_split or min(steps.values()) == 1)


def make_tasks(kernel: Kernel, plan: Plan, tiling: Tiling, threads: int) -> tuple[Kernel, str]:
    """Divide the result, and move its stages into the tasks; also gives their innermost loop."""
    whole, by_tile = checks_of(kernel, plan)
    before = [*_around_sum(plan)[0], *by_tile]
    kernel, task = _divide_into_tasks(kernel, plan, tiling, threads)
    site = task
    if tiling.depth and tiling.tile.across_channels and not _weaves(kernel, plan, tiling):
        kernel, site = _block_channels(kernel, plan, tiling)
    for stage in reversed(plan.stages):
        if task and stage not in (*whole, *by_tile[:-1]):
            kernel = compute_at(kernel, stage, task if stage in before else site)
        if stage in by_tile[-1:]:
            kernel = place_checks(kernel, by_tile)
    return kernel, task


def schedule_task(kernel: Kernel, plan: Plan, tiling: Tiling, task: str) -> Kernel:
    (before, total, after), result, tile = _around_sum(plan), plan.result, tiling.tile
    if tile.dot:
        kernel = take_as_dot(kernel, innermost_nest(kernel, total)[0][-1].name, tile.dot)
    if tiling.depth or not task:
        kernel = _skew_points(kernel, total, plan.unrolled)
        kernel = _collect_in_scratch(kernel, tiling, total, tiling.depth or MOST_PARTIAL_SUMS)
        if after:
            kernel = schedule_linear_maps(kernel, result, after, plan.unrolled, tile.lanes)
            kernel = schedule_safeguards(kernel, plan, tile.lanes)
        else:
            kernel = schedule_copy(kernel, result, tile.lanes)
    else:
        kernel = _finish_in_registers(kernel, plan, tiling, total, task)

    for chain in filter(None, (before, plan.weights)):
        if len(chain) > 1:
            kernel = _skew_points(kernel, chain[-1], plan.unrolled)
            kernel = schedule_linear_maps(kernel, chain[-1], chain[1:-1], plan.unrolled, tile.lanes)
        kernel = schedule_copy(kernel, chain[0], tile.lanes)
    return kernel
