"""Chooses each reduction's tiling for a GPU: the one that the cost model finds cheapest.

%y = [n, o, h, w] += ...    ->    %y = [n, o, h, w] += ...
                                      block(128 by 64), thread(8 by 8), 3 slabs of 16
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product

from tinyconv.cache import remembered
from tinyconv.ir import ops
from tinyconv.ir.binding import at_size_hints
from tinyconv.ir.dtypes import ITEM_SIZE, Narrow
from tinyconv.ir.expr import loads
from tinyconv.ir.formula import Axes, Formula
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import ceil_div
from tinyconv.ir.target import ACCESS_BYTES, MATRIX_ROW_BYTES, MATRIX_ROWS, WARP, Gpu
from tinyconv.ir.tiling import BlockTiling, ThreadTiling
from tinyconv.passes.gpu.cost import RESERVED_BYTES, cycles, footprint
from tinyconv.passes.gpu.narrowing import may_be_narrow
from tinyconv.passes.gpu.problem import WINDOW_PIXELS, Feed, Problem, Sizes
from tinyconv.passes.graph.fusion import is_inlined, is_reduction, roles
from tinyconv.passes.steering import UNDECIDED, among

# Rounding error grows with a sum's length. Products vary in sign, so they can go on for longer.
LONGEST_SUM, LONGEST_PRODUCT_SUM = 256, 4096
MOST_THREADS, MOST_REGISTERS, MOST_COPIES, MOST_HELD = 256, 240, 16, 36
MOST_UNROLLED_PRODUCTS = 3072  # of one thread, in one slab
PLAIN = Feed()

Priced = tuple[float, BlockTiling | ThreadTiling]


def _shapes(sizes: Sizes, precision: Narrow | None) -> Iterator[BlockTiling]:
    """Blocks, each dealt out as squarely as can be to a few numbers of warps or threads."""
    lanes = ACCESS_BYTES // sizes.item_size
    sides = (16, 32, 64) if precision else (lanes, 2 * lanes)
    least = MATRIX_ROWS if precision else lanes
    most_rows = max(2 * sizes.pixels - 1, 2048 // sizes.channels, MATRIX_ROWS)
    fewest_rows = least if sizes.pixels <= 256 else MATRIX_ROWS
    heights = [n for n in (4, 8, 16, 32, 64, 128, 256) if fewest_rows <= n <= most_rows]
    widths = [
        n for n in (2, 4, 8, 16, 32, 64, 128, 256) if n == least or least < n < 2 * sizes.channels
    ]
    for height, width in product(heights, widths):
        owns = [(r, c) for r, c in product(sides, sides) if r <= height and c <= width]
        squarest = {r * c: (r, c) for r, c in sorted(owns, key=lambda own: (-max(own), own[0]))}
        for own, slices in product(squarest.values(), (1, 2, 4, 8, 16, 32)):
            tiling = BlockTiling((height, width), own, 0, slices=slices, precision=precision)
            # Small blocks are for small layers, where more threads shorten the chain of waits.
            most = MOST_THREADS * (2 if height * width <= 512 else 1)
            if 2 * WARP <= tiling.threads <= most and (slices == 1 or height * width <= 4096):
                yield tiling


def _with_slabs(shape: BlockTiling, sizes: Sizes, gpu: Gpu) -> Iterator[BlockTiling]:
    size = ITEM_SIZE[shape.precision] if shape.precision else sizes.item_size
    step = shape.slices * (MATRIX_ROW_BYTES if shape.precision else ACCESS_BYTES) // size
    depths = (2, 3, 4) if gpu.has_tensor_cores else (2,)
    for slides, slab in product({False, bool(sizes.slide)}, (step << n for n in range(4))):
        _, terms, taps, _ = sizes.product(slides)
        unrolled = 0 if shape.precision else math.prod(shape.own) * taps * slab // shape.slices
        is_wasteful = slab >= 2 * terms and slab * size > max(step * size, MATRIX_ROW_BYTES)
        if (
            MATRIX_ROW_BYTES <= slab * size <= 1024
            and unrolled <= MOST_UNROLLED_PRODUCTS
            and not is_wasteful
        ):
            for stages in (n for n in depths if n == 2 or n <= ceil_div(terms, slab)):
                yield replace(shape, slab=slab, stages=stages, slides=slides)


def _with_parts(tiling: BlockTiling, sizes: Sizes, gpu: Gpu) -> Iterator[BlockTiling]:
    """As few as accuracy allows, and more while processors would be idle."""
    pixels, terms, _, _ = sizes.product(tiling.slides)
    tiles = ceil_div(pixels, tiling.block[0]) * ceil_div(sizes.channels, tiling.block[1])
    longest = LONGEST_PRODUCT_SUM * tiling.slices * (16 if tiling.precision else 1)
    slabs, fewest = ceil_div(terms, tiling.slab), ceil_div(sizes.terms, longest)
    counts = (fewest * n for n in (1, 2, 3, 4, 6, 8, 12, 16, 32, 64))
    useful = (n for n in counts if n == fewest or n * sizes.groups * tiles <= 4 * gpu.processors)
    for parts in dict.fromkeys(ceil_div(slabs, ceil_div(slabs, n)) for n in useful):
        yield replace(tiling, parts=parts)


def _fits(tiling: BlockTiling, sizes: Sizes, gpu: Gpu) -> bool:
    used = footprint(sizes, tiling)
    return (
        used.shared_bytes <= gpu.shared_bytes - 2 * RESERVED_BYTES
        and used.registers <= MOST_REGISTERS / ceil_div(tiling.threads, MOST_THREADS)
        and used.copies <= MOST_COPIES
        and used.held <= MOST_HELD / (2 if sizes.feed.loads > 1 else 1)
    )


def _block_tilings(problem: Problem, gpu: Gpu) -> Iterator[BlockTiling]:
    sizes = problem.sizes
    if not (sizes.weighted and problem.channels):
        return
    precision = gpu.precision if problem.formula.value.dtype == "float32" else None
    for shape in _shapes(sizes, precision):
        for tiling in _with_slabs(shape, sizes, gpu):
            if _fits(tiling, sizes, gpu):
                yield from _with_parts(tiling, sizes, gpu)


def _parts_on_each_axis(over: Axes, wanted: int) -> tuple[int, ...]:
    """About `wanted` parts in all, taken from the last axis first; never a part for each term."""
    parts = []
    for axis in reversed(over):
        even = (n for n in range(wanted, 2 * wanted) if axis.extent % n == 0)
        parts.append(min(axis.extent, next(even, wanted)))
        wanted = ceil_div(wanted, parts[-1])
    return tuple(reversed(parts))


def _thread_tilings(problem: Problem) -> Iterator[ThreadTiling]:
    over, terms = at_size_hints(problem.formula.over), problem.sizes.terms
    if terms <= (LONGEST_PRODUCT_SUM if problem.sizes.weighted else LONGEST_SUM):
        yield ThreadTiling()
        if problem.shares_a_window and problem.has_lone_input:
            yield ThreadTiling(WINDOW_PIXELS)
    for steps in (8, 32, LONGEST_SUM // 2):
        if terms > 2 * steps:
            parts = _parts_on_each_axis(over, ceil_div(terms, steps))
            if math.prod(parts) < terms:
                yield ThreadTiling(1, parts)


def priced_tilings(formula: Formula, gpu: Gpu, feed: Feed = PLAIN) -> list[Priced]:
    """Every tiling that fits, after the cycles that it takes."""
    problem = Problem(formula, feed if gpu.has_tensor_cores else feed._replace(computed=True))
    blocks = list(_block_tilings(problem, gpu))
    threads = [] if feed.loads > 1 and blocks else list(_thread_tilings(problem))
    tilings: list[BlockTiling | ThreadTiling] = [*threads, *blocks]
    return [(cycles(problem.sizes, tiling, gpu), tiling) for tiling in tilings]


@remembered
def best_gpu_tiling(formula: Formula, gpu: Gpu, feed: Feed = PLAIN) -> Priced:
    return min(priced_tilings(formula, gpu, feed), key=lambda option: option[0])


def feed_of(network: Network, node: Node) -> Feed:
    """A forecast, since fusion and layouts come later. A wrong one costs only speed."""
    if not (problem := Problem(network.formula(node))).weight:
        return PLAIN
    x = problem.input
    source = network[roles(node)[x.buffer.name]]
    rounded, computed, taps = may_be_narrow(network, source), False, 1
    while source.inputs and is_inlined(source) and network.is_private(source):
        reads = loads(network.formula(source).value)
        main = max(reads, key=lambda load: len(load.variables), default=None)
        if main is None or isinstance(source.op, ops.Concat):
            break
        if isinstance(source.op, ops.Compute):
            taps = max(taps, len({load for load in reads if load.buffer == main.buffer}))
        source, computed = network[roles(source)[main.buffer.name]], True
    # Pointwise ops after a private result belong to the kernel that makes it.
    computed &= taps > 1 or isinstance(source.op, ops.Input) or not network.is_private(source)
    is_given = isinstance(source.op, ops.Input)
    last = source.type.layout.order[-1:] if is_given and source.type.shape == x.buffer.shape else ()
    summed = set(network.formula(node).over[:1])
    contiguous = all(
        x.indices[axis].variables & summed or x.buffer.shape[axis] == 1 for axis in last
    )
    return Feed(contiguous, computed, rounded and not computed and not is_given, taps)


def ranked_gpu_tilings(
    network: Network, node: Node, gpu: Gpu
) -> dict[str, BlockTiling | ThreadTiling]:
    priced = priced_tilings(network.formula(node), gpu, feed_of(network, node))
    return {str(tiling): tiling for _, tiling in sorted(priced, key=lambda option: option[0])}


def plan_gpu_tiles(network: Network, gpu: Gpu, wanted: Mapping[str, str] = UNDECIDED) -> Network:
    def plan(node: Node) -> Node:
        if not is_reduction(node) or node.tiling:
            return node
        _, tiling = best_gpu_tiling(network.formula(node), gpu, feed_of(network, node))
        if text := wanted.get(node.name):
            tiling = among(ranked_gpu_tilings(network, node, gpu), text, node.name) or tiling
        return replace(node, tiling=tiling)

    return replace(network, nodes=tuple(map(plan, network.nodes)))
