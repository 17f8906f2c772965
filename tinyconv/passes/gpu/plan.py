"""Chooses each reduction's tiling for a GPU, from counts of instructions, bytes and round trips.

    %y = [n, o, h, w] += ...    ->    %y = [n, o, h, w] += ...
                                          block(128 by 64), thread(8 by 8), slab 8

A kernel takes as long as the slowest of three: the instructions of its busiest processor, its
chain of waits for memory, and its bytes. Instruction counts are read off compiled kernels, and
rates and latencies are nominal; none has been fitted to timings.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from tinyconv.cache import remembered
from tinyconv.ir.expr import ITEM_SIZE, loads
from tinyconv.ir.formula import Axes, Formula, extents
from tinyconv.ir.frozen import cached_property, frozen
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import ceil_div, conjoin, within
from tinyconv.ir.target import ACCESS_BYTES, MOST_SHARED_BYTES, WARP, Gpu
from tinyconv.ir.tiling import BlockTiling, ThreadTiling
from tinyconv.passes.graph.fusion import is_reduction

# Of one processor.
SCHEDULERS, REGISTERS, RESIDENT_THREADS, L2_BYTES = 4, 65536, 1536, 32
LAUNCH, ROUND_TRIP = 3000, 500  # cycles
FETCH_INSTRUCTIONS = 12  # to address, test, load and store one vector of a slab
SLAB_INSTRUCTIONS = 36  # to count slabs, find the tap and swap the buffers
LOADS_IN_FLIGHT = 8

# Rounding error grows with a sum's length. Products vary in sign, so they can go on for longer.
LONGEST_SUM, LONGEST_PRODUCT_SUM = 256, 4096
ROW_PADDING = 4  # elements; puts the cells of a column in different banks
MOST_THREADS, MOST_FETCHED_VECTORS = 256, 4
WINDOW_PIXELS, WIDEST_WINDOW = 4, 16


@frozen
class Contraction:
    """A reduction, with the axes of its result sorted by the operands that they index."""

    formula: Formula

    @cached_property
    def channels(self) -> Axes:
        """Those along which only the weight changes."""
        weight, x = self.formula.weight, loads(self.formula.value)[0]
        own = weight.variables - x.variables if weight else frozenset()
        return tuple(axis for axis in self.formula.axes if axis in own or axis.name == "o")

    @cached_property
    def pixels(self) -> Axes:
        """Those along which the weight stays the same."""
        weighted = self.formula.weight.variables if self.formula.weight else frozenset()
        return tuple(a for a in self.formula.axes if a not in weighted and a not in self.channels)

    @cached_property
    def groups(self) -> Axes:
        return tuple(a for a in self.formula.axes if a not in self.pixels + self.channels)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The numbers of groups, pixels, channels and terms."""
        parts = self.groups, self.pixels, self.channels, self.formula.over
        return tuple(math.prod(extents(axes)) for axes in parts)

    @cached_property
    def item_size(self) -> int:
        return ITEM_SIZE[self.formula.value.dtype]

    @property
    def longest_sum(self) -> int:
        return LONGEST_PRODUCT_SUM if self.formula.weight else LONGEST_SUM

    @cached_property
    def bytes(self) -> int:
        operands = {load.buffer for load in loads(self.formula.value)}
        return sum(b.bytes for b in operands) + math.prod(self.formula.shape) * self.item_size

    @cached_property
    def slides(self) -> bool:
        """Whether neighbours on the last axis read mostly the same few cells, as in pooling."""
        formula, x = self.formula, loads(self.formula.value)[0]
        if self.sizes[2] > 1 or len(formula.axes) < 3 or not formula.over:
            return False
        pixel, tap, cell = formula.axes[-1], formula.over[-1], x.indices[-1]
        stride, dilation = cell.stride(pixel) or 0, cell.stride(tap) or 0
        span = stride * (WINDOW_PIXELS - 1) + dilation * (tap.extent - 1) + 1
        bounds = conjoin(within(x.indices, x.buffer.shape)) or ()
        return (
            cell.variables == {pixel, tap}
            and min(stride, dilation) > 0
            and span <= min(WIDEST_WINDOW, WINDOW_PIXELS * tap.extent - 1)
            and set(formula.term[0]) <= set(bounds)
            and loads(formula.term[1]) in ([x], [x, formula.weight])
        )


def _adding_parts(problem: Contraction, parts: int, gpu: Gpu) -> float:
    """Cycles for writing the parts of a split sum, and for the kernel that adds them."""
    if parts == 1:
        return 0.0
    traffic = 2 * parts * math.prod(problem.formula.shape) * problem.item_size
    waits = ROUND_TRIP * ceil_div(min(parts, LONGEST_SUM), LOADS_IN_FLIGHT)
    return LAUNCH + max(traffic / (L2_BYTES * gpu.processors), waits)


def _block_cycles(problem: Contraction, tiling: BlockTiling, gpu: Gpu) -> float:
    groups, pixels, channels, terms = problem.sizes
    (height, width), (rows, columns), size = tiling.block, tiling.thread, problem.item_size
    blocks = groups * tiling.parts * ceil_div(pixels, height) * ceil_div(channels, width)
    slabs = ceil_div(terms, tiling.parts * tiling.slab)
    slab_bytes = (height + width) * tiling.slab * size
    registers = (rows * columns + 2 * (rows + columns)) * size // 4 + 40
    resident = min(RESIDENT_THREADS, REGISTERS // registers) // tiling.threads
    on_busiest = ceil_div(blocks, gpu.processors)

    # For one warp and one term, in cycles of the whole processor.
    rate = gpu.multiply_adds if size == 4 else gpu.double_multiply_adds
    reads = (rows + columns) * size / ACCESS_BYTES
    fetches = slab_bytes / ACCESS_BYTES / tiling.threads / tiling.slab
    overhead = FETCH_INSTRUCTIONS * fetches + SLAB_INSTRUCTIONS / tiling.slab
    issue = (rows * columns + reads + overhead) / SCHEDULERS
    arithmetic, shared = max(rows * columns * WARP / rate, issue), 2 * reads + 8 * fetches
    term = max(arithmetic, shared) + 0.3 * min(arithmetic, shared)  # they overlap, but not fully

    warps = tiling.threads // WARP
    slab = max(warps * tiling.slab * term, slab_bytes / L2_BYTES)
    # A scheduler with one warp has nothing to run while that waits for shared memory.
    stalls = 1 + 0.4 * SCHEDULERS / max(warps * min(resident, on_busiest), SCHEDULERS)
    alone = ROUND_TRIP + 0.5 * SCHEDULERS * tiling.slab * issue
    waves = ceil_div(on_busiest, resident)
    cycles = max(on_busiest * slabs * slab * stalls, waves * slabs * alone)
    cycles += waves * 2 * ROUND_TRIP + on_busiest * height * width * size / L2_BYTES
    cycles = max(cycles, problem.bytes / gpu.memory_bytes) + 0.01 * cycles
    return LAUNCH + cycles + _adding_parts(problem, tiling.parts, gpu)


def _block_tilings(problem: Contraction, gpu: Gpu) -> Iterator[BlockTiling]:
    _, pixels, channels, terms = problem.sizes
    if not (problem.formula.weight and problem.channels and pixels > 1):
        return
    lanes, size = gpu.lanes(problem.formula.value.dtype), problem.item_size
    heights = [n for n in (16, 32, 64, 128, 256) if n < 2 * pixels or n <= 128]
    widths = [n for n in (4, 8, 16, 32, 64, 128) if n < 2 * channels or n == 4]
    sides = (lanes, 2 * lanes)
    for height, width, rows, columns, slab in product(heights, widths, sides, sides, (8, 16, 32)):
        tiling = BlockTiling((height, width), (rows, columns), slab)
        shared = 2 * slab * (height + width + 2 * ROW_PADDING) * size
        fetched = (height + width) * slab * size // ACCESS_BYTES
        if (
            columns <= width
            and WARP <= tiling.threads <= MOST_THREADS
            and shared <= MOST_SHARED_BYTES
            and fetched <= (MOST_FETCHED_VECTORS + 1) * tiling.threads
        ):
            fewest = ceil_div(terms, problem.longest_sum)
            slabs = ceil_div(terms, slab)
            counts = (fewest * n for n in (1, 2, 3, 4, 6, 8, 12, 16, 32, 64))
            for parts in dict.fromkeys(ceil_div(slabs, ceil_div(slabs, n)) for n in counts):
                yield replace(tiling, parts=parts)


def _thread_cycles(problem: Contraction, tiling: ThreadTiling, gpu: Gpu) -> float:
    _, _, channels, terms = problem.sizes
    lanes, parts = gpu.lanes(problem.formula.value.dtype), math.prod(tiling.parts)
    results = math.prod(problem.formula.shape)
    if tiling.pixels > 1:
        width = problem.formula.shape[-1]
        results = results // width * ceil_div(width, tiling.pixels) * tiling.pixels
    warps = ceil_div(results * parts, lanes * tiling.pixels * WARP)
    on_busiest = ceil_div(warps, gpu.processors)
    steps = ceil_div(terms, parts)

    # A load takes a cycle for each line that it touches. Where channels share an input, each
    # pixel of a warp reads one element of another line.
    x_lines = ceil_div(WARP * lanes, channels) if problem.channels and channels > 1 else 4
    if problem.formula.weight and not problem.groups and channels == 1:
        x_lines = WARP * lanes
    reused = 0.5 if tiling.pixels > 1 else 1
    step = 2 + x_lines * tiling.pixels * reused + 4 * bool(problem.formula.weight)
    waits = ceil_div(on_busiest * WARP, RESIDENT_THREADS) * ceil_div(steps, LOADS_IN_FLIGHT)
    cycles = max(on_busiest * steps * step, waits * ROUND_TRIP * (1 + 0.1 * tiling.pixels))
    cycles = max(cycles, problem.bytes / gpu.memory_bytes) + 0.01 * cycles
    return LAUNCH + cycles + _adding_parts(problem, parts, gpu)


def _parts_on_each_axis(over: Axes, wanted: int) -> tuple[int, ...]:
    """About `wanted` parts in all, taken from the last axis first; never a part for each term."""
    parts = []
    for axis in reversed(over):
        even = (n for n in range(wanted, 2 * wanted) if axis.extent % n == 0)
        parts.append(min(axis.extent, next(even, wanted)))
        wanted = ceil_div(wanted, parts[-1])
    return tuple(reversed(parts))


def _thread_tilings(problem: Contraction) -> Iterator[ThreadTiling]:
    over, terms = problem.formula.over, problem.sizes[3]
    if terms <= problem.longest_sum:
        yield ThreadTiling()
        if problem.slides:
            yield ThreadTiling(WINDOW_PIXELS)
    for steps in (8, 32, LONGEST_SUM // 2):
        if terms > 2 * steps:
            parts = _parts_on_each_axis(over, ceil_div(terms, steps))
            if math.prod(parts) < terms:
                yield ThreadTiling(1, parts)


def priced_tilings(formula: Formula, gpu: Gpu) -> list[tuple[float, BlockTiling | ThreadTiling]]:
    """Every tiling that fits, after the cycles that it takes."""
    problem = Contraction(formula)
    return [
        *((_thread_cycles(problem, t, gpu), t) for t in _thread_tilings(problem)),
        *((_block_cycles(problem, t, gpu), t) for t in _block_tilings(problem, gpu)),
    ]


@remembered
def best_gpu_tiling(formula: Formula, gpu: Gpu) -> tuple[float, BlockTiling | ThreadTiling]:
    return min(priced_tilings(formula, gpu), key=lambda option: option[0])


def plan_gpu_tiles(network: Network, gpu: Gpu) -> Network:
    def plan(node: Node) -> Node:
        if not is_reduction(node):
            return node
        return replace(node, tiling=best_gpu_tiling(network.formula(node), gpu)[1])

    return replace(network, nodes=tuple(map(plan, network.nodes)))
