"""Chooses each reduction's tiling on a GPU: the one that the cost model finds cheapest.

    %y = [n, o, h, w] += ...    ->    %y = [n, o, h, w] += ...
                                          block(128 by 64), thread(8 by 8), 3 slabs of 16

This is the GPU's `plan_tiles`, and it prices every candidate. Under a `BlockTiling`, a thread block
computes a tile of a matrix product, and copies its operands to shared memory a *slab* of terms at a
time. Under a `ThreadTiling`, each thread reads the terms of its own results from device memory.
Either may split a long sum into *parts* (split-K), which a second kernel adds.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from operator import itemgetter

from tinyconv.cache import remembered
from tinyconv.ir.binding import at_size_hints
from tinyconv.ir.dtypes import ITEM_SIZE, Narrow
from tinyconv.ir.formula import Axes, Formula
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.schedules import NO_SCHEDULES, Schedules
from tinyconv.ir.sizes import ceil_div
from tinyconv.ir.target import ACCESS_BYTES, MATRIX_ROW_BYTES, MATRIX_ROWS, WARP, Gpu
from tinyconv.ir.tiling import BlockTiling, ThreadTiling
from tinyconv.passes.gpu.cost import RESERVED_BYTES, block_resources, cycles
from tinyconv.passes.gpu.feed import feed_of
from tinyconv.passes.gpu.problem import WINDOW_PIXELS, Feed, GpuProblem, ProductSizes
from tinyconv.passes.graph.queries import is_reduction
from tinyconv.passes.graph.schedules import Requests, among

# Rounding error grows with a sum's length. Products vary in sign, so they can go on for longer.
LONGEST_SUM = 256
LONGEST_PRODUCT_SUM = 4096

# The candidates for a block.
BLOCK_PIXELS = (4, 8, 16, 32, 64, 128, 256)
BLOCK_CHANNELS = (2, 4, 8, 16, 32, 64, 128, 256)
WARP_SIDES = (16, 32, 64)  # of one warp's tile, on tensor cores
SLICES = (1, 2, 4, 8, 16, 32)  # groups of threads that share each slab's terms
PART_FACTORS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)  # times the fewest parts that accuracy allows

MOST_THREADS = 256  # in a block
SMALL_BLOCK = 512  # results; such a block may have twice the threads
LARGEST_SLICED_BLOCK = 4096  # results
LONGEST_SLAB_BYTES = 1024  # of one row

# Limits for one thread. All but the first are for one slab.
MOST_REGISTERS = 240
MOST_COPIES = 16  # asynchronous ones
MOST_HELD = 36  # words that pass through registers on their way to shared memory
MOST_UNROLLED_PRODUCTS = 3072

PLAIN = Feed()  # a contiguous input that is copied as it is

PricedGpuTiling = tuple[float, BlockTiling | ThreadTiling]
"""Cycles, and the tiling that takes them."""


def _squarest_tiles(sides: Sequence[int], height: int, width: int) -> list[tuple[int, int]]:
    """Returns, for each area, the squarest tile of a thread or warp that fits in a block."""
    tiles = [(r, c) for r, c in product(sides, sides) if r <= height and c <= width]
    tiles.sort(key=lambda tile: (-max(tile), tile[0]))  # The last of each area stays.
    return list({rows * columns: (rows, columns) for rows, columns in tiles}.values())


def _block_shapes(sizes: ProductSizes, precision: Narrow | None) -> Iterator[BlockTiling]:
    """Yields each block with each way to deal it out to threads or warps. It has no slab yet."""
    lanes = ACCESS_BYTES // sizes.item_size
    sides = WARP_SIDES if precision else (lanes, 2 * lanes)
    shortest_side = MATRIX_ROWS if precision else lanes
    # A block is less than twice as long as the product, unless it would then be very small.
    most_rows = max(2 * sizes.pixels - 1, 2048 // sizes.channels, MATRIX_ROWS)
    fewest_rows = shortest_side if sizes.pixels <= BLOCK_PIXELS[-1] else MATRIX_ROWS
    most_columns = max(2 * sizes.channels - 1, shortest_side)
    heights = [n for n in BLOCK_PIXELS if fewest_rows <= n <= most_rows]
    widths = [n for n in BLOCK_CHANNELS if shortest_side <= n <= most_columns]

    for height, width in product(heights, widths):
        # Small blocks are for small layers, where more threads shorten the chain of waits.
        most_threads = 2 * MOST_THREADS if height * width <= SMALL_BLOCK else MOST_THREADS
        slicings = SLICES if height * width <= LARGEST_SLICED_BLOCK else (1,)
        for tile, slices in product(_squarest_tiles(sides, height, width), slicings):
            tiling = BlockTiling((height, width), tile, 0, slices=slices, precision=precision)
            if 2 * WARP <= tiling.threads <= most_threads:
                yield tiling


def _with_slabs(shape: BlockTiling, sizes: ProductSizes, gpu: Gpu) -> Iterator[BlockTiling]:
    """Yields a block with each length of slab, and each number of slabs in flight."""
    item_size = ITEM_SIZE[shape.precision] if shape.precision else sizes.item_size
    # The shortest slab gives each slice one instruction's worth of terms.
    step = shape.slices * (MATRIX_ROW_BYTES if shape.precision else ACCESS_BYTES) // item_size
    for slides in (False, True) if sizes.slide else (False,):
        matrices = sizes.product(slides)
        for slab in (step, 2 * step, 4 * step, 8 * step):
            if not MATRIX_ROW_BYTES <= slab * item_size <= LONGEST_SLAB_BYTES:
                continue
            products = math.prod(shape.own) * matrices.taps * slab // shape.slices
            if not shape.precision and products > MOST_UNROLLED_PRODUCTS:
                continue
            could_be_shorter = slab > step and slab * item_size > MATRIX_ROW_BYTES
            if could_be_shorter and slab >= 2 * matrices.terms:
                continue
            # Only devices with tensor cores copy asynchronously, as more than two stages need.
            most_stages = min(ceil_div(matrices.terms, slab), 4) if gpu.has_tensor_cores else 2
            for stages in range(2, max(most_stages, 2) + 1):
                yield replace(shape, slab=slab, stages=stages, slides=slides)


def longest_gemm_sum(slices: int, precision: Narrow | None) -> int:
    """Returns how many terms one block of a matrix product can add accurately."""
    # An instruction of the tensor cores adds about 16 terms in one rounding.
    return LONGEST_PRODUCT_SUM * slices * (16 if precision else 1)


def _with_parts(tiling: BlockTiling, sizes: ProductSizes, gpu: Gpu) -> Iterator[BlockTiling]:
    """Yields a tiling in as few parts as accuracy allows, and in more while processors idle."""
    matrices = sizes.product(tiling.slides)
    height, width = tiling.block
    blocks = sizes.groups * ceil_div(matrices.rows, height) * ceil_div(sizes.channels, width)
    fewest = ceil_div(sizes.terms, longest_gemm_sum(tiling.slices, tiling.precision))
    slabs = ceil_div(matrices.terms, tiling.slab)
    counts = (fewest * factor for factor in PART_FACTORS)
    useful = (n for n in counts if n == fewest or n * blocks <= 4 * gpu.processors)
    # Each part is a whole number of slabs, and none is empty.
    for parts in dict.fromkeys(ceil_div(slabs, ceil_div(slabs, n)) for n in useful):
        yield replace(tiling, parts=parts)


def _fits(tiling: BlockTiling, sizes: ProductSizes, gpu: Gpu) -> bool:
    """Whether a block stays within shared memory, and each thread within its limits."""
    used = block_resources(sizes, tiling)
    return (
        used.shared_bytes <= gpu.shared_bytes - 2 * RESERVED_BYTES
        and used.registers <= MOST_REGISTERS / ceil_div(tiling.threads, MOST_THREADS)
        and used.copies <= MOST_COPIES
        and used.held <= MOST_HELD / (2 if sizes.feed.loads > 1 else 1)
    )


def _block_tilings(problem: GpuProblem, gpu: Gpu) -> Iterator[BlockTiling]:
    """Yields every block tiling that fits. A reduction that is no matrix product has none."""
    sizes = problem.sizes
    if not (sizes.weighted and problem.channels):
        return
    precision = gpu.precision if problem.formula.value.dtype == "float32" else None
    for shape in _block_shapes(sizes, precision):
        for tiling in _with_slabs(shape, sizes, gpu):
            if _fits(tiling, sizes, gpu):
                yield from _with_parts(tiling, sizes, gpu)


def _parts_on_each_axis(over: Axes, count: int) -> tuple[int, ...]:
    """Splits the axes of a sum into about `count` parts in all, starting with the last axis."""
    parts = []
    for axis in reversed(over):
        divisors = (n for n in range(count, 2 * count) if axis.extent % n == 0)
        parts.append(min(axis.extent, next(divisors, count)))
        count = ceil_div(count, parts[-1])
    return tuple(reversed(parts))


def _thread_tilings(problem: GpuProblem) -> Iterator[ThreadTiling]:
    """Yields the whole sum in one thread, if that is accurate, and then sums split into parts."""
    terms = problem.sizes.terms
    if terms <= (LONGEST_PRODUCT_SUM if problem.sizes.weighted else LONGEST_SUM):
        yield ThreadTiling()
        if problem.shares_a_window and problem.has_lone_input:
            yield ThreadTiling(WINDOW_PIXELS)
    over = at_size_hints(problem.formula.over)
    for terms_in_part in (8, 32, LONGEST_SUM // 2):
        if terms > 2 * terms_in_part:
            parts = _parts_on_each_axis(over, ceil_div(terms, terms_in_part))
            if math.prod(parts) < terms:
                yield ThreadTiling(1, parts)


def priced_tilings(formula: Formula, gpu: Gpu, feed: Feed = PLAIN) -> list[PricedGpuTiling]:
    """Returns every tiling that fits a reduction, each after the cycles that it takes."""
    if not gpu.has_tensor_cores:  # It has no asynchronous copies, so inputs go through registers.
        feed = feed._replace(computed=True)
    problem = GpuProblem(formula, feed)
    tilings: list[BlockTiling | ThreadTiling] = list(_block_tilings(problem, gpu))
    # Without shared memory, each reader of an inlined depthwise layer would compute it again.
    if not (tilings and feed.loads > 1):
        tilings = [*_thread_tilings(problem), *tilings]
    return [(cycles(problem.sizes, tiling, gpu), tiling) for tiling in tilings]


@remembered
def best_gpu_tiling(formula: Formula, gpu: Gpu, feed: Feed = PLAIN) -> PricedGpuTiling:
    """Returns the cheapest tiling of a reduction, after the cycles that it takes."""
    return min(priced_tilings(formula, gpu, feed), key=itemgetter(0))


def ranked_gpu_tilings(
    network: Network, node: Node, gpu: Gpu
) -> dict[str, BlockTiling | ThreadTiling]:
    """Returns a reduction's tilings by their text, the cheapest first."""
    priced = priced_tilings(network.formula(node), gpu, feed_of(network, node))
    return {str(tiling): tiling for _, tiling in sorted(priced, key=itemgetter(0))}


def plan_gpu_tiles(network: Network, gpu: Gpu, schedules: Schedules = NO_SCHEDULES) -> Network:
    """Gives a tiling to each reduction that has neither one nor a written schedule."""
    requests = Requests(schedules)

    def plan(node: Node) -> Node:
        if not is_reduction(node) or node.tiling:
            return node
        _, tiling = best_gpu_tiling(network.formula(node), gpu, feed_of(network, node))
        if title := requests.tiling(node):
            tiling = among(ranked_gpu_tilings(network, node, gpu), title, node.name) or tiling
        return replace(node, tiling=tiling)

    return replace(network, nodes=tuple(map(plan, network.nodes)))
