"""Chooses a `Tiling` for each reduction on a CPU: the one that the cost model finds cheapest.

    %y = [n, o, h, w] += ...    ->    %y = [n, o, h, w] += ...
                                          task(h=4, w=56, o=64), tile(6 of h*w by 16 of o, 8 lanes)

This is the pass `plan_tiles`. A tiling has two levels: the block of results that one parallel task
computes, and inside it the register tile. Register tiles are ranked first, on the whole problem,
and only the best few are tried with each block. Ties go to the earlier candidate, so the order in
which candidates are listed matters.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product
from operator import attrgetter, itemgetter
from typing import NamedTuple

from tinyconv.cache import remembered
from tinyconv.errors import ScheduleError
from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.formula import Axes, extents
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import Var, index
from tinyconv.ir.schedules import NO_SCHEDULES, Schedules, Steps, WrittenSchedule, arguments_of
from tinyconv.ir.sizes import ceil_div
from tinyconv.ir.target import Cpu
from tinyconv.ir.tiling import Tile, Tiling
from tinyconv.ir.types import Layout
from tinyconv.passes.cpu.cost import Microkernel, kernel_cycles
from tinyconv.passes.cpu.problem import Block, CpuProblem, describe_reduction
from tinyconv.passes.graph.layout import with_layout
from tinyconv.passes.graph.queries import is_reduction
from tinyconv.passes.graph.schedules import Requests, among

# Rounding error grows with a sum's length, so a longer sum than this goes in parts of DEPTH terms.
LONGEST_SUM = 640
DEPTH = 256

# Limits on a register tile, which is rows of vectors.
MOST_ROWS = 14
MOST_POINTER_ROWS = 8  # where each row needs a pointer of its own
MOST_VECTORS = 4
MOST_PEELED_TAPS = 9  # Peeling makes a copy of the code for each tap that can fall on a border.

# Limits on the search.
MOST_INSIDE_TO_SKIP = 0.75  # If more of the terms than this meet no padding, skipping gains little.
FINALISTS = 4  # register tiles that are tried with each block
NEAR = 2.4  # A block is tried if its number of tasks is within this factor of the best so far.
THICKEST = 8  # steps of an outer pixel axis, in a block that cuts the next axis too


class PricedTiling(NamedTuple):
    cycles: float
    tiling: Tiling


class _TilingOption(NamedTuple):
    """A point of the search. Only those that are returned are turned into a `Tiling`."""

    cycles: float
    kernel: Microkernel
    block: Block
    channel_outer: bool
    weights_outer: bool

    def tiling(self) -> Tiling:
        return tiling_of(self.kernel, self.block, self.channel_outer, self.weights_outer)


def _has_few_border_taps(problem: CpuProblem, pixel: Var) -> bool:
    """Whether the taps that can fall outside the input along `pixel` are few enough to peel."""
    guard, _ = problem.formula.term
    for condition in guard:
        tested = condition.slack.variables
        taps = tested.intersection(problem.formula.over)
        if pixel in tested and any(tap.extent > MOST_PEELED_TAPS for tap in taps):
            return False
    return True


def _contiguous_pixels(problem: CpuProblem) -> Axes:
    """Returns the pixel axes but the batch, if a vector can run from one row into the next.

    For that the rows must follow each other in memory, both in the input and in the result.
    """
    if problem.scattered or problem.channels_last:
        return ()
    x = problem.x
    axes = tuple(a for a in problem.pixels if not any(a in i.variables for i in x.indices[:1]))
    sizes = zip(x.indices, x.buffer.shape, strict=True)
    whole = [position for position, size in sizes if position.bounds == (0, size - 1)]
    if any(axis.name in problem.dynamic.axes or index(axis) not in whole for axis in axes):
        return ()
    return axes


def _is_much_padding(problem: CpuProblem) -> bool:
    """Whether so many of a product's terms meet the padding that it may pay to skip them."""
    return problem.weight is not None and problem.share_inside <= MOST_INSIDE_TO_SKIP


def _pixel_choices(problem: CpuProblem, across_channels: bool, staged: bool) -> Iterator[Axes]:
    """Yields the axes that a tile's pixels can run along: one, none, or several collapsed."""
    last = problem.pixels[-1:]
    guarded = problem.guarded(staged)
    if guarded.isdisjoint(last):
        yield last
    elif not across_channels:
        yield ()
    elif staged or _has_few_border_taps(problem, last[0]):
        yield last

    # In a tiny image, a tile along the batch meets the padding all at once, and skips those terms.
    first = problem.pixels[:1]
    can_skip = across_channels and guarded and guarded.isdisjoint(first)
    if can_skip and first != last and _is_much_padding(problem):
        yield first

    if across_channels:
        collapsed = problem.pixels if problem.weight and not guarded else ()
    else:
        collapsed = _contiguous_pixels(problem)
    if len(collapsed) > 1:
        yield collapsed


def _row_counts(extent: int, most: int) -> list[int]:
    """Returns the most rows that a tile can have, and fewer that leave less of a remainder."""
    tiles = ceil_div(extent, most)
    return sorted({min(most, extent), ceil_div(extent, tiles), ceil_div(extent, tiles + 1)})


def _register_tiles(unit: Microkernel) -> Iterator[Microkernel]:
    """Yields the ways to fill the registers with a tile on the same axes as the 1 by 1 `unit`."""
    problem, tile = unit.problem, unit.tile
    pixels = math.prod(problem.sizes[axis] for axis in tile.pixel_axes)
    channels = problem.sizes.get(tile.channel_axis or "", 1)
    height, width = (pixels, channels) if tile.across_channels else (channels, pixels)

    # A row needs its own pointer if the tile wraps round, or if it is clamped to a dynamic end.
    can_overrun = unit.staged or problem.dynamic.tail_padded
    is_clamped = not can_overrun and problem.is_dynamic_on(tile.pixel_axes)
    needs_pointers = tile.across_channels and (len(tile.pixel_axes) > 1 or is_clamped)
    most_rows = MOST_POINTER_ROWS if needs_pointers else MOST_ROWS
    most_vectors = 2 * MOST_VECTORS if height < 3 else MOST_VECTORS

    for vectors in range(1, min(most_vectors, ceil_div(width, tile.lanes)) + 1):
        fitting_rows = min(most_rows, unit.most_rows(vectors))
        if not fitting_rows:
            continue
        for rows in _row_counts(height, fitting_rows):
            if tile.across_channels:
                filled = replace(tile, pixels=rows, channels=vectors * tile.lanes)
            else:
                filled = replace(tile, pixels=vectors * tile.lanes, channels=rows)
            yield Microkernel(problem, unit.cpu, filled, unit.staged, unit.depth)


def _needs_staging(problem: CpuProblem, tile: Tile) -> bool:
    """Whether a tile can read only a padded copy of the input, and not the input itself."""
    if problem.dot:
        # The elements of one dot product must be neighbours, and must all exist.
        last = problem.formula.over[-1]
        if problem.x_strides(problem.source)[last.name] != 1 or last in problem.guarded(False):
            return True
    dynamic = problem.dynamic
    if not tile.across_channels and tile.vector_axis in dynamic.axes and not dynamic.tail_padded:
        return True  # The last vector would read past the end.
    if tile.across_channels and all(axis.extent == 1 for axis in problem.contraction.channels):
        return False  # A depthwise tile tests its columns as it goes. A copy would double its time.
    # Borders that only a call knows are too many to peel.
    return not set(dynamic.bordered).isdisjoint(tile.pixel_axes)


def _stagings(problem: CpuProblem) -> list[bool]:
    """Returns the values of `staged` to try: whether each task first copies its input."""
    if problem.gathers:
        return [True]
    if not problem.may_stage:
        return [False]
    return [True] if problem.absorbs and not _is_much_padding(problem) else [False, True]


def _vector_choices(problem: CpuProblem) -> list[tuple[str | None, bool]]:
    """Returns each channel axis that a tile can take, with whether its vectors run along it."""
    if problem.dot:
        axes, directions = problem.contraction.channels[-1:], [True]
    elif problem.has_linear_maps:  # Those run along the last channel axis.
        axes, directions = problem.channels[-1:], [True]
    else:
        axes, directions = problem.channels, [True, False]
    if not axes:
        return [(None, False)]
    return [(axis.name, across_channels) for axis in axes for across_channels in directions]


def _depths(problem: CpuProblem, tile: Tile) -> list[int | None]:
    """Returns the values of `Tiling.depth` to try. With None, the sums never leave registers."""
    stores_whole_vectors = not problem.scattered or (
        tile.across_channels and problem.channels_last and problem.run % tile.lanes == 0
    )
    needs_scratch = problem.has_linear_maps or not stores_whole_vectors or problem.interleaves(tile)
    if problem.dynamic.terms:
        return [DEPTH]
    if problem.terms <= LONGEST_SUM:
        return [problem.terms if needs_scratch else None]
    # Integers do not round, so their long sums need not be split.
    is_exact = problem.formula.value.dtype not in FLOATS
    return [DEPTH, None] if is_exact and not needs_scratch else [DEPTH]


def _microkernels(problem: CpuProblem, cpu: Cpu) -> Iterator[Microkernel]:
    """Yields every register tile that suits the problem, with its input staged and not."""
    lanes = cpu.lanes(problem.x.dtype)
    stagings = _stagings(problem)
    for (channel_axis, across_channels), staged in product(_vector_choices(problem), stagings):
        for pixel_axes in _pixel_choices(problem, across_channels, staged):
            names = tuple(axis.name for axis in pixel_axes)
            tile = Tile(names, 1, channel_axis, 1, across_channels, lanes, problem.dot)
            if not staged and True in stagings and _needs_staging(problem, tile):
                continue
            for depth in _depths(problem, tile):
                yield from _register_tiles(Microkernel(problem, cpu, tile, staged, depth))


@lru_cache
def split_sizes(extent: int, unit: int, threads: int) -> Sequence[int]:
    """Returns multiples of `unit` that cut `extent` into nearly equal parts, the largest first.

    The number of parts is one that the threads share evenly, or the size is a small divisor.
    """
    units = ceil_div(extent, unit)
    counts = {1, units}
    for doublings in range(units.bit_length()):
        counts.update((threads << doublings, 3 * threads << doublings))
    sizes = {ceil_div(units, count) for count in counts}
    sizes.update(size for size in range(1, 9) if units % size == 0)
    return sorted({min(size * unit, extent) for size in sizes}, reverse=True)


def _pixel_blocks(kernel: Microkernel) -> Iterator[Block]:
    """Yields a task's extents on the pixel axes: one step of the outer ones, and part of the next.

    An axis that is left out stays whole.
    """
    problem, threads = kernel.problem, kernel.cpu.threads
    pixels = problem.pixels
    if not pixels:
        yield {}
    for place, axis in enumerate(pixels):
        unit = kernel.tile.pixels if axis is pixels[-1] else 1
        outer = {earlier.name: 1 for earlier in pixels[:place]}
        sizes = split_sizes(axis.extent, unit, threads)
        for size in sizes:
            yield outer | {axis.name: size}

        if place and kernel.staged and problem.overlaps(pixels[place - 1]):
            # Several steps of the axis before, in one task, stage the input they share only once.
            before = pixels[place - 1]
            thick = [n for n in split_sizes(before.extent, 1, threads) if 1 < n <= THICKEST]
            for steps, size in product(thick, sizes[1:]):
                yield outer | {before.name: steps, axis.name: size}

        thinnest = problem.sizes | outer | {axis.name: 1}
        if problem.maps:
            working_set = kernel.scratch_bytes(thinnest)
        else:
            working_set = problem.counts(thinnest).x_elements * problem.item_size
        if working_set < kernel.cpu.l1 and math.prod(extents(pixels[: place + 1])) >= 4 * threads:
            return  # Cutting the next axis too would only add overhead.


def _channel_blocks(kernel: Microkernel) -> list[Block]:
    """Returns a task's extents on the tile's channel axis, the largest first."""
    problem, tile = kernel.problem, kernel.tile
    if not tile.channel_axis:
        return [{}]
    units = {tile.channels}
    if problem.run and problem.interleaves(tile):
        units.add(math.lcm(tile.channels, problem.run * problem.phases))
    extent = problem.sizes[tile.channel_axis]
    sizes = {size for unit in units for size in split_sizes(extent, unit, kernel.cpu.threads)}
    return [{tile.channel_axis: size} for size in sorted(sizes, reverse=True)]


def _blocks(kernel: Microkernel) -> Iterator[Block]:
    """Yields what one task may compute: some pixels, some channels, and one group or all."""
    problem = kernel.problem
    one_group = {axis.name: 1 for axis in problem.channels if axis.name != kernel.tile.channel_axis}
    group_blocks = [one_group, {}] if one_group else [{}]
    choices = product(_pixel_blocks(kernel), _channel_blocks(kernel), group_blocks)
    for pixels, channels, groups in choices:
        yield problem.sizes | pixels | channels | groups


def task_orders(problem: CpuProblem, block: Block) -> list[bool]:
    """Returns the values of `weights_outer` to try. Order matters only if both sides are cut."""
    counts = problem.counts(block)
    cuts_pixels, cuts_channels = counts.pixel_blocks > 1, counts.tasks > counts.pixel_blocks
    return [False, True] if cuts_pixels and cuts_channels else [cuts_channels]


def tiling_of(
    kernel: Microkernel, block: Block, channel_outer: bool, weights_outer: bool
) -> Tiling:
    """Returns the `Tiling` for a register tile and a task's block.

    `channel_outer` orders the loops inside a task, and `weights_outer` those over the tasks: if
    either is set, its loops over channels go outside those over pixels.
    """
    problem = kernel.problem
    pixels = [(axis.name, block[axis.name]) for axis in problem.pixels]
    channels = [(axis.name, block[axis.name]) for axis in problem.channels]
    # A dynamic axis with a size hint of 1, such as the batch, gets a task for each step.
    batches = [(name, 1) for name in problem.dynamic.axes if problem.sizes[name] == 1]
    task = channels + batches + pixels if weights_outer else batches + pixels + channels

    guarded = problem.guarded(kernel.staged)

    def outer_first(axis: Var) -> tuple[bool, bool, int]:
        """Puts guarded axes outside the others, and then long strides outside short ones."""
        return axis.extent > 1, axis not in guarded, -abs(kernel.strides[axis.name] or 0)

    return Tiling(
        task=tuple(task),
        tile=kernel.tile,
        pixel_axes=tuple(axis.name for axis in problem.pixels),
        channel_outer=channel_outer,
        over=tuple(axis.name for axis in sorted(problem.over, key=outer_first)),
        depth=kernel.depth,
        staged=kernel.staged,
    )


def _finalists(problem: CpuProblem, cpu: Cpu) -> list[Microkernel]:
    """Returns the register tiles that are worth trying with each block."""
    whole = problem.sizes
    ranked = sorted(_microkernels(problem, cpu), key=lambda k: k.cycles(whole) + k.overhead(whole))
    # This ranking knows nothing of the caches, so the best of each family goes on too.
    best_of_family = {}
    for kernel in reversed(ranked[: 6 * FINALISTS]):
        wraps = kernel.staged and len(kernel.tile.pixel_axes) > 1
        best_of_family[kernel.staged, kernel.tile.across_channels, wraps] = kernel
    return list(dict.fromkeys([*ranked[:FINALISTS], *best_of_family.values()]))


def _search(problem: CpuProblem, cpu: Cpu) -> Iterator[_TilingOption]:
    """Yields each tiling that is worth pricing, with its cycles."""
    best_cycles = math.inf
    best_tasks = 0
    for kernel in _finalists(problem, cpu):
        if kernel.cycles(problem.sizes) > best_cycles * cpu.threads:
            continue  # Its arithmetic alone takes longer than the best tiling so far.
        blocks = [(problem.tasks(block), block) for block in _blocks(kernel)]
        # The best size of task changes little from tile to tile.
        near = [(n, block) for n, block in blocks if best_tasks <= NEAR * n <= NEAR**2 * best_tasks]
        for tasks, block in near or blocks:
            task, channel_outer = kernel.task_cycles(block)
            for weights_outer in task_orders(problem, block):
                cycles = kernel_cycles([(problem, block)], task, cpu, weights_outer, problem)
                best_cycles, best_tasks = min((best_cycles, best_tasks), (cycles, tasks))
                yield _TilingOption(cycles, kernel, block, channel_outer, weights_outer)


@remembered
def best_tiling(problem: CpuProblem, cpu: Cpu) -> PricedTiling:
    """Returns the cheapest tiling, with the cycles that it takes."""
    best = min(_search(problem, cpu), key=attrgetter("cycles"))
    return PricedTiling(best.cycles, best.tiling())


def ranked_tilings(network: Network, node: Node, cpu: Cpu) -> dict[str, Tiling]:
    """Returns a reduction's tilings by their text, in the order in which the tuner tries them.

    The cheapest comes first, but each register tile has one turn before any has its second.
    """
    options = sorted(_search(describe_reduction(network, node), cpu), key=attrgetter("cycles"))
    turns: Counter[Microkernel] = Counter()
    ranked = []
    for option in options:
        ranked.append((turns[option.kernel], option.tiling()))
        turns[option.kernel] += 1
    return {str(tiling): tiling for _, tiling in sorted(ranked, key=itemgetter(0))}


def sum_layout_steps(network: Network, node: Node) -> Steps:
    """Returns the steps that say how a tiled sum is stored: as written, or as planned."""
    if isinstance(node.tiling, WrittenSchedule):
        return node.tiling.own_steps
    if not (isinstance(node.tiling, Tiling) and node.tiling.tile.across_channels):
        return ()
    # The axis of the vectors goes innermost.
    axes, lanes = network.formula(node).axes, node.tiling.tile.channel_axis
    return (
        ("store_sum", tuple(sorted(range(len(axes)), key=lambda dim: axes[dim].name == lanes))),
    )


def _plan(network: Network, node: Node, cpu: Cpu, requests: Requests) -> Node:
    if not is_reduction(node):
        return node
    if not node.tiling:
        title = requests.tiling(node)
        tiling = among(ranked_tilings(network, node, cpu), title, node.name) if title else None
        tiling = tiling or best_tiling(describe_reduction(network, node), cpu).tiling
        node = replace(node, tiling=tiling)
    arguments = arguments_of(sum_layout_steps(network, node), "store_sum")
    if not arguments:
        return node
    if len(arguments[0]) != len(node.type.shape):
        raise ScheduleError(f"store_sum(): the sum {node.name!r} has {len(node.type.shape)} axes")
    is_result = node.kernel == node.name  # It then has its layout already.
    return node if is_result else with_layout(node, Layout(arguments[0]))


def plan_tiles(network: Network, cpu: Cpu, schedules: Schedules = NO_SCHEDULES) -> Network:
    """Gives a tiling to each reduction that has neither one nor a written schedule."""
    requests = Requests(schedules)
    return replace(network, nodes=tuple(_plan(network, n, cpu, requests) for n in network.nodes))
