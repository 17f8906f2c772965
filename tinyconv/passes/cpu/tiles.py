"""Chooses a `Tiling` for each reduction: the cheapest of those that fit the target.

    %y = [n, o, h, w] += ...    ->    %y = [n, o, h, w] += ...
                                          task(h=4, w=56, o=64), tile(6 of h*w by 16 of o, 8 lanes)

Register tiles are ranked first, on the whole problem; only the best few are tried with each way
of dividing it into tasks.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product

from tinyconv.cache import remembered
from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.formula import extents
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import Var, ceil_div, index
from tinyconv.ir.target import Cpu
from tinyconv.ir.tiling import Tile, Tiling
from tinyconv.ir.types import Layout
from tinyconv.passes.cpu.cost import Microkernel, kernel_cycles
from tinyconv.passes.cpu.problem import Problem, describe
from tinyconv.passes.graph.fusion import is_reduction
from tinyconv.passes.graph.layout import with_layout
from tinyconv.passes.steering import UNDECIDED, among

# Rounding error grows with a sum's length, so a longer one than this goes in blocks of DEPTH.
LONGEST_SUM, DEPTH = 640, 256
FINALISTS = 4
NEAR = 2.4  # times more or fewer tasks
THICKEST = 8  # steps of an outer axis in a band that also cuts the next
MOST_ROWS, MOST_WRAPPING_ROWS, MOST_VECTORS = 14, 8, 4  # a row that wraps needs its own pointer
MOST_PEELED_TAPS = 9

Option = tuple[float, tuple[Microkernel, dict[str, int], bool, bool]]


def _pixel_choices(p: Problem, across_channels: bool, staged: bool) -> Iterator[tuple[Var, ...]]:
    """The axes that a tile's pixels can run along: the last, or several collapsed."""
    last, guarded = p.pixels[-1:], p.guarded(staged)
    if guarded.isdisjoint(last):
        yield last
    elif across_channels:
        # Peeling makes a case for each tap that can fall on a border.
        tests = (c.slack.variables for c in p.formula.term[0] if last[0] in c.slack.variables)
        taps = frozenset().union(*tests) & set(p.formula.over)
        if staged or all(tap.extent <= MOST_PEELED_TAPS for tap in taps):
            yield last
    else:
        yield ()
    if across_channels:
        run = [axis for axis in p.pixels if p.weight and not guarded]
    else:  # a vector can cross from row to row only if the rows follow each other in memory
        whole = [
            i
            for i, size in zip(p.x.indices, p.x.buffer.shape, strict=True)
            if i.bounds == (0, size - 1)
        ]
        run = [a for a in p.pixels if all(a not in i.variables for i in p.x.indices[:1])]
        is_dynamic = any(axis.name in p.open.axes for axis in run)
        if (
            is_dynamic
            or p.scattered
            or p.channels_last
            or any(index(axis) not in whole for axis in run)
        ):
            run = []
    if len(run) > 1:
        yield tuple(run)


def _sizes(extent: int, most: int) -> set[int]:
    """The largest size, and smaller ones that leave less of a remainder."""
    fewest = ceil_div(extent, most)
    return {min(most, extent), *(ceil_div(extent, count) for count in (fewest, fewest + 1))}


def _shapes(p: Problem, unit: Microkernel) -> Iterator[Microkernel]:
    """Ways to fill the registers with a tile on the same axes as `unit`."""
    tile, across = unit.tile, unit.tile.across_channels
    sizes = math.prod(p.sizes[a] for a in tile.pixel_axes), p.sizes.get(tile.channel_axis or "", 1)
    height, width = sizes if across else sizes[::-1]
    is_clamped = not (unit.staged or p.open.has_room) and not set(p.open.axes).isdisjoint(
        tile.pixel_axes
    )
    most_rows = (
        MOST_WRAPPING_ROWS if across and (len(tile.pixel_axes) > 1 or is_clamped) else MOST_ROWS
    )
    most_vectors = MOST_VECTORS * (2 if height < 3 else 1)
    for vectors in range(1, min(most_vectors, ceil_div(width, tile.lanes)) + 1):
        fitting = min(most_rows, unit.most_rows(vectors))
        for rows in sorted(_sizes(height, fitting)) if fitting else []:
            pixels, channels = (rows, vectors * tile.lanes)[:: 1 if across else -1]
            yield replace(unit, tile=replace(tile, pixels=pixels, channels=channels))


def _needs_staging(p: Problem, tile: Tile) -> bool:
    """Borders that only a call knows are too many to peel, and a last vector needs room.

    A depthwise tile can test its columns as it goes, and would take as long again to copy them.
    """
    if p.dot:  # its operands must be neighbours, and all there
        last = p.formula.over[-1]
        if p.x_strides(p.source)[last.name] != 1 or last in p.guarded(False):
            return True
    overruns = not (tile.across_channels or p.open.has_room) and tile.vector_axis in p.open.axes
    can_test = tile.across_channels and all(axis.extent == 1 for axis in p.parts.channels)
    return overruns or not (can_test or set(p.open.bordered).isdisjoint(tile.pixel_axes))


def _microkernels(p: Problem, cpu: Cpu) -> Iterator[Microkernel]:
    lanes = cpu.lanes(p.x.dtype)
    stagings = [True] if p.gathers or p.absorbs else [False, True]
    stagings = stagings if p.gathers or (p.parts.has_lone_input and p.open.may_stage) else [False]
    # Linear maps run along the last channel axis.
    is_mapped = p.maps or p.weight_stages
    channels: list[str | None] = [a.name for a in (p.channels[-1:] if is_mapped else p.channels)]
    if p.dot:
        channels = [axis.name for axis in p.parts.channels[-1:]]
    directions = [False] if not channels else [True] if is_mapped or p.dot else [True, False]
    for channel, across, staged in product(channels or [None], directions, stagings):
        lands_whole = not p.scattered or (across and p.channels_last and p.run % lanes == 0)
        for pixel_axes in _pixel_choices(p, across, staged):
            names = tuple(axis.name for axis in pixel_axes)
            tile = Tile(names, 1, channel, 1, across, lanes, p.dot)
            if not staged and True in stagings and _needs_staging(p, tile):
                continue
            is_buffered = is_mapped or not lands_whole or p.weaves(tile)
            depth = (
                DEPTH if p.terms > LONGEST_SUM or p.open.sum else p.terms if is_buffered else None
            )
            yield from _shapes(p, Microkernel(p, cpu, tile, staged, depth))
            if depth and p.formula.value.dtype not in FLOATS and not (is_buffered or p.open.sum):
                yield from _shapes(p, Microkernel(p, cpu, tile, staged, None))


def cuts(extent: int, unit: int, threads: int) -> list[int]:
    """Sizes, in whole units, that cut `extent` into nearly equal parts."""
    units = ceil_div(extent, unit)
    counts = {1, units} | {
        count << shift for count in (threads, 3 * threads) for shift in range(units.bit_length())
    }
    sizes = {ceil_div(units, count) for count in counts} | {
        s for s in range(1, 9) if units % s == 0
    }
    return sorted({min(size * unit, extent) for size in sizes}, reverse=True)


def _blocks(kernel: Microkernel) -> Iterator[dict[str, int]]:
    """What one task may compute: a band of pixels, some channels, and one or all groups."""
    p, tile, threads = kernel.problem, kernel.tile, kernel.cpu.threads
    bands: list[dict[str, int]] = [] if p.pixels else [{}]
    for number, axis in enumerate(p.pixels):
        unit = tile.pixels if axis is p.pixels[-1] else 1
        outer = {earlier.name: 1 for earlier in p.pixels[:number]}
        sizes = cuts(axis.extent, unit, threads)
        bands += [outer | {axis.name: size} for size in sizes]
        if number and kernel.staged and p.overlaps(before := p.pixels[number - 1]):
            # Several slices in a task stage the input that they share only once.
            thick = (t for t in cuts(before.extent, 1, threads) if 1 < t <= THICKEST)
            bands += [
                outer | {before.name: t, axis.name: size} for t in thick for size in sizes[1:]
            ]
        line = p.sizes | outer | {axis.name: 1}
        held = kernel.scratch_bytes(line) if p.maps else p.x_cells(line) * p.item_size
        if held < kernel.cpu.l1 and math.prod(extents(p.pixels[: number + 1])) >= 4 * threads:
            break  # finer bands would only add overhead
    panels: list[dict[str, int]] = [{}]
    if name := tile.channel_axis:
        units = {
            tile.channels,
            math.lcm(tile.channels, p.run * p.phases if p.weaves(tile) and p.run else 1),
        }
        sizes = sorted({size for unit in units for size in cuts(p.sizes[name], unit, threads)})
        panels = [{name: size} for size in reversed(sizes)]
    groups = {axis.name: 1 for axis in p.channels if axis.name != tile.channel_axis}
    for band, panel, group in product(bands, panels, [groups, {}] if groups else [{}]):
        yield p.sizes | band | panel | group


def tiling_of(
    kernel: Microkernel, block: dict[str, int], channel_outer: bool, weights_outer: bool
) -> Tiling:
    p = kernel.problem
    order = p.channels + p.pixels if weights_outer else p.pixels + p.channels
    guarded = p.guarded(kernel.staged)

    def outer_first(axis: Var) -> tuple[bool, bool, int]:
        return axis.extent > 1, axis not in guarded, -abs(kernel.strides[axis.name] or 0)

    task = [(axis.name, block[axis.name]) for axis in order]
    # An open axis that is typically 1 long, such as the batch, gets a task for each step.
    place = len(p.channels) * weights_outer
    task[place:place] = [(name, 1) for name in p.open.axes if p.sizes[name] == 1]
    over = tuple(axis.name for axis in sorted(p.over, key=outer_first))
    pixels = tuple(axis.name for axis in p.pixels)
    return Tiling(
        tuple(task), kernel.tile, pixels, channel_outer, over, kernel.depth, kernel.staged
    )


def options(problem: Problem, cpu: Cpu) -> Iterator[Option]:
    """The cycles of each tiling worth pricing, and what `tiling_of` makes it from."""
    whole = problem.sizes
    ranked = sorted(_microkernels(problem, cpu), key=lambda k: k.cycles(whole) + k.around(whole))
    # The best of each family goes on too, since this ranking knows nothing of the caches.
    families = {
        (k.staged, k.tile.across_channels, k.staged and len(k.tile.pixel_axes) > 1): k
        for k in reversed(ranked[: 6 * FINALISTS])
    }
    best, usual = math.inf, 0
    for kernel in dict.fromkeys([*ranked[:FINALISTS], *families.values()]):
        if kernel.cycles(whole) > best * cpu.threads:
            continue
        counted = [(problem.tasks(block), block) for block in _blocks(kernel)]
        # The best size of task changes little from tile to tile.
        near = [option for option in counted if usual <= NEAR * option[0] <= NEAR * NEAR * usual]
        for tasks, block in near or counted:
            task, channel_outer = kernel.task(block)
            for weights_outer in task_orders(problem, block):
                cycles = kernel_cycles([(problem, block)], task, cpu, weights_outer, problem)
                best, usual = min((best, usual), (cycles, tasks))
                yield cycles, (kernel, block, channel_outer, weights_outer)


def task_orders(p: Problem, block: dict[str, int]) -> list[bool]:
    """The values of `weights_outer` that make a difference."""
    cut = [any(block[axis.name] < axis.extent for axis in side) for side in (p.pixels, p.channels)]
    return [False, True] if all(cut) else [cut[1]]


@remembered
def best_tiling(problem: Problem, cpu: Cpu) -> tuple[float, Tiling]:
    """The cycles that the best tiling takes, and that tiling."""
    cycles, choice = min(options(problem, cpu), key=lambda option: option[0])
    return cycles, tiling_of(*choice)


def ranked_tilings(network: Network, node: Node, cpu: Cpu) -> dict[str, Tiling]:
    """By their text. Each register tile has its best turn before any has its second."""
    turns, ranked = Counter[Microkernel](), list[tuple[int, Tiling]]()
    for _, choice in sorted(options(describe(network, node), cpu), key=lambda option: option[0]):
        ranked.append((turns[choice[0]], tiling_of(*choice)))
        turns[choice[0]] += 1
    return {str(tiling): tiling for _, tiling in sorted(ranked, key=lambda pair: pair[0])}


def _plan(network: Network, node: Node, cpu: Cpu, wanted: str | None) -> Node:
    if not is_reduction(node) or node.tiling:
        return node
    problem = describe(network, node)
    own = among(ranked_tilings(network, node, cpu), wanted, node.name) if wanted else None
    tiling = own or best_tiling(problem, cpu)[1]
    if node.kernel != node.name and tiling.tile.across_channels:
        names = list(problem.sizes)
        order = sorted(range(len(names)), key=lambda dim: names[dim] == tiling.tile.channel_axis)
        node = with_layout(node, Layout(tuple(order)))
    return replace(node, tiling=tiling)


def plan_tiles(network: Network, cpu: Cpu, wanted: Mapping[str, str] = UNDECIDED) -> Network:
    nodes = (_plan(network, node, cpu, wanted.get(node.name)) for node in network.nodes)
    return replace(network, nodes=tuple(nodes))
