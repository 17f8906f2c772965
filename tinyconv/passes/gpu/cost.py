"""Predicts the cycles that a reduction takes on a GPU under one tiling.

A kernel takes as long as the slowest of three: the work of its busiest processor, a block's chain
of waits, and its bytes in device memory. That work is in turn the slowest of arithmetic, shared
memory, instruction issue and L2. None hides the others fully, so "slowest" is a p-norm.
"""

from __future__ import annotations

import json
import math
from importlib.resources import files
from typing import NamedTuple

from tinyconv.ir.dtypes import ITEM_SIZE
from tinyconv.ir.index import ceil_div
from tinyconv.ir.target import ACCESS_BYTES, BANKS_BYTES, MATRIX_ROW_BYTES, MATRIX_ROWS, WARP, Gpu
from tinyconv.ir.tiling import BlockTiling, ThreadTiling
from tinyconv.passes.gpu.problem import Sizes

# Of one processor.
SCHEDULERS, REGISTERS, RESIDENT_THREADS, RESERVED_BYTES = 4, 65536, 2048, 1024
LOADS_IN_FLIGHT = 8


class Rates(NamedTuple):
    """Cycles for one of each thing, or factors on nominal ones. They are fitted to timings."""

    launch: float
    memory: float
    overlap: float  # the p of the norm
    l2_line: float
    matrix: float
    multiply_add: float
    fragment_read: float
    vector_read: float
    copied_line: float
    copy_issue: float
    held_issue: float
    gather_issue: float
    slab_issue: float
    warp_matrix: float
    warp_multiply_add: float
    warp_copy: float
    warp_step: float
    barrier: float
    async_trip: float
    held_trip: float
    inlined_trip: float
    start: float
    start_copy: float
    result_line: float
    result_round: float
    parts_launch: float
    parts_line: float
    parts_trip: float
    thread_step: float
    thread_line: float
    thread_trip: float


FITTED = Rates(**json.loads((files(__package__) / "rates.json").read_text(encoding="utf-8")))


class Footprint(NamedTuple):
    """Of one block."""

    shared_bytes: int
    registers: int  # for each thread, estimated
    copies: float  # asynchronous ones, for each thread and slab
    held: float  # words that a thread loads into registers for each slab
    is_async: bool  # the copy of the input


def _operand_size(sizes: Sizes, tiling: BlockTiling) -> int:
    return ITEM_SIZE[tiling.precision] if tiling.precision else sizes.item_size


def _vector(sizes: Sizes, size: int) -> int:
    """How many channels of the input one access takes."""
    return math.gcd(sizes.depth, ACCESS_BYTES // size) if sizes.feed.contiguous else 1


def footprint(sizes: Sizes, tiling: BlockTiling) -> Footprint:
    _, terms, taps, reach = sizes.product(tiling.slides)
    (height, width), (rows, columns), feed = tiling.block, tiling.own, sizes.feed
    size, slabs = _operand_size(sizes, tiling), ceil_div(terms, tiling.parts * tiling.slab)
    vector = _vector(sizes, size)
    is_async = vector > 1 and not feed.computed and (feed.rounded or size == sizes.item_size)
    patches, filters = (height + reach) * tiling.slab, taps * width * tiling.slab
    planes = min(tiling.stages, slabs)
    operands = (patches * (planes if is_async else min(2, slabs)) + filters * planes) * size
    sums = tiling.slices * height * width * sizes.item_size
    copies = (filters * size / ACCESS_BYTES + is_async * patches / vector) / tiling.threads
    held = 0 if is_async else patches / tiling.threads * sizes.item_size / 4
    if tiling.precision:
        own = rows * columns // WARP + (rows + columns) // 2
    else:
        own = rows * columns * size // 4 + 4 * (rows + columns)
    registers = int(30 + own + 2 * copies + 1.5 * held + 40 * (feed.loads > 1))
    return Footprint(max(operands, sums), registers, copies, held, is_async)


def _slowest(rates: Rates, *cycles: float) -> float:
    return float(sum(c**rates.overlap for c in cycles) ** (1 / rates.overlap))


def _in_memory(sizes: Sizes, size: int, gpu: Gpu, rates: Rates) -> float:
    weights = sizes.weighted * sizes.groups * sizes.channels * sizes.terms * size
    read = sizes.input_bytes * (size / sizes.item_size if sizes.feed.rounded else 1)
    return rates.memory * (read + weights + sizes.results * sizes.item_size) / gpu.memory_bytes


def _adding_parts(sizes: Sizes, parts: int, gpu: Gpu, rates: Rates) -> float:
    """The kernel that adds the parts of a split sum."""
    if parts == 1:
        return 0.0
    lines = (parts + 1) * sizes.results * sizes.item_size / BANKS_BYTES / gpu.processors
    trips = min(parts, 256) / LOADS_IN_FLIGHT
    return rates.parts_launch + rates.parts_line * lines + rates.parts_trip * trips


def _block_cycles(sizes: Sizes, tiling: BlockTiling, gpu: Gpu, rates: Rates) -> float:
    pixels, terms, taps, reach = sizes.product(tiling.slides)
    (height, width), (rows, columns), feed = tiling.block, tiling.own, sizes.feed
    size, used, warps = (
        _operand_size(sizes, tiling),
        footprint(sizes, tiling),
        tiling.threads // WARP,
    )
    tiles = ceil_div(pixels, height) * ceil_div(sizes.channels, width)
    blocks = ceil_div(sizes.groups * tiling.parts * tiles, gpu.processors)  # on the busiest
    slabs = ceil_div(terms, tiling.parts * tiling.slab)
    resident = min(
        min(RESIDENT_THREADS, REGISTERS // min(used.registers, 255)) // tiling.threads,
        gpu.shared_bytes // (used.shared_bytes + RESERVED_BYTES),
    )

    # For one slab: in cycles of the whole processor, and in instructions of one warp.
    products = height * width * tiling.slab * taps
    steps = (
        tiling.slab
        * taps
        * size
        / tiling.slices
        / (MATRIX_ROW_BYTES if tiling.precision else ACCESS_BYTES)
    )
    if tiling.precision:
        arithmetic = rates.matrix * products * size / 4 / gpu.matrix_multiply_adds
        multiplies, reads = steps * rows * columns / 128, steps * (rows + columns) / MATRIX_ROWS
        shared, alone = rates.fragment_read * reads * warps, rates.warp_matrix * multiplies
    else:
        rate = gpu.multiply_adds if size == 4 else gpu.double_multiply_adds
        arithmetic = rates.multiply_add * products / rate
        multiplies, reads = products / tiling.threads, steps * (rows + columns)
        shared, alone = rates.vector_read * reads * warps, rates.warp_multiply_add * multiplies
    source = size if feed.rounded else sizes.item_size
    patches = (height + reach) * tiling.slab * source / BANKS_BYTES
    filters = taps * width * tiling.slab * size / BANKS_BYTES
    each = rates.gather_issue if _vector(sizes, size) == 1 else rates.held_issue
    copying = rates.copy_issue * used.copies + each * used.held * feed.loads
    work = _slowest(
        rates,
        arithmetic,
        shared + rates.copied_line * (patches * feed.loads + filters),
        (multiplies + reads + copying + rates.slab_issue) * warps / SCHEDULERS,
        rates.l2_line * (patches + filters),
    )
    alone += rates.warp_copy * copying + rates.warp_step * steps + rates.barrier
    trip = rates.async_trip / (tiling.stages - 1) if used.is_async else rates.held_trip
    wait = _slowest(rates, alone, trip) + rates.inlined_trip * used.held * (feed.loads > 1)

    sums = tiling.slices * height * width * sizes.item_size
    work = slabs * work + rates.result_line * sums / BANKS_BYTES
    wait = slabs * wait + rates.start + rates.start_copy * copying
    wait += rates.result_round * sums / ACCESS_BYTES / tiling.threads
    waves = ceil_div(blocks, max(resident, 1))
    cycles = _slowest(rates, blocks * work, waves * wait, _in_memory(sizes, size, gpu, rates))
    return rates.launch + cycles + _adding_parts(sizes, tiling.parts, gpu, rates)


def _thread_cycles(sizes: Sizes, tiling: ThreadTiling, gpu: Gpu, rates: Rates) -> float:
    lanes, parts = ACCESS_BYTES // sizes.item_size, math.prod(tiling.parts)
    results = sizes.results // sizes.width * ceil_div(sizes.width, tiling.pixels) * tiling.pixels
    warps = ceil_div(ceil_div(results * parts, lanes * tiling.pixels * WARP), gpu.processors)
    steps = ceil_div(sizes.terms, parts)

    # A load takes a cycle for each line that it touches. Where channels share an input, each
    # pixel of a warp reads one element of another line.
    lines: float = ceil_div(WARP * lanes, sizes.channels) if sizes.channels > 1 else 4
    if sizes.weighted and sizes.channels == 1 and sizes.depth > 1:
        lines = WARP * lanes
    lines = lines * tiling.pixels / (2 if tiling.pixels > 1 else 1) + 4 * sizes.weighted
    work = warps * steps * (rates.thread_step + rates.thread_line * lines)
    trips = ceil_div(warps * WARP, RESIDENT_THREADS) * ceil_div(steps, LOADS_IN_FLIGHT)
    wait = trips * rates.thread_trip * (1 + 0.1 * tiling.pixels)
    cycles = _slowest(rates, work, wait, _in_memory(sizes, sizes.item_size, gpu, rates))
    return rates.launch + cycles + _adding_parts(sizes, parts, gpu, rates)


def cycles(
    sizes: Sizes, tiling: BlockTiling | ThreadTiling, gpu: Gpu, rates: Rates = FITTED
) -> float:
    if isinstance(tiling, BlockTiling):
        return _block_cycles(sizes, tiling, gpu, rates)
    return _thread_cycles(sizes, tiling, gpu, rates)
