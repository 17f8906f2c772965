"""The GPU's cost model: predicts the cycles that a reduction takes under one tiling.

A kernel takes as long as the slowest of three: the work of its busiest processor (SM), a block's
chain of waits, and its bytes in device memory. That work is in turn the slowest of arithmetic,
shared memory, instruction issue and L2. None hides the others fully, so "slowest" is a p-norm.

A *slab* is the terms of both operands that a block copies to shared memory at once. A *line* is the
bytes that shared memory or a cache moves in one cycle, and a *trip* is one wait for memory.
"""

from __future__ import annotations

import json
import math
from importlib.resources import files
from typing import NamedTuple

from tinyconv.ir.dtypes import ITEM_SIZE
from tinyconv.ir.sizes import ceil_div
from tinyconv.ir.target import ACCESS_BYTES, BANKS_BYTES, MATRIX_ROW_BYTES, MATRIX_ROWS, WARP, Gpu
from tinyconv.ir.tiling import BlockTiling, ThreadTiling
from tinyconv.passes.gpu.problem import ProductSizes

# What one processor has.
SCHEDULERS = 4
REGISTERS = 65536
RESIDENT_THREADS = 2048
RESERVED_BYTES = 1024  # of shared memory, which the driver takes for each block

WORD_BYTES = 4  # of a register
MOST_THREAD_REGISTERS = 255
LOADS_IN_FLIGHT = 8  # of one thread
MATRIX_RESULTS = 128  # of one instruction of the tensor cores: 16 by 8
LONGEST_ADDITION = 256  # parts that one thread adds, before that sum is split in its turn

# Registers of a thread that hold neither sums nor operands.
BASE_REGISTERS = 30
INLINED_LAYER_REGISTERS = 40


class Rates(NamedTuple):
    """Cycles for one of each thing, or factors on nominal ones.

    `benchmarks/gpu/refit.py` fits them to timings, and writes them to `rates.json`.
    """

    launch: float
    memory: float  # on the time at the device's bandwidth
    overlap: float  # the p of the norm
    # The throughput of a processor.
    l2_line: float
    matrix: float  # on the time at the tensor cores' peak
    multiply_add: float  # on the time at the other cores' peak
    fragment_read: float  # from shared memory, for tensor cores
    vector_read: float  # from shared memory, for other cores
    copied_line: float  # into shared memory
    # The instructions that a warp issues.
    copy_issue: float  # for an asynchronous copy
    held_issue: float  # for a word that is copied through registers
    gather_issue: float  # for such a word that is loaded alone
    slab_issue: float
    # The time that a warp would take alone.
    warp_matrix: float
    warp_multiply_add: float
    warp_copy: float
    warp_step: float
    barrier: float
    # The wait for a slab, by how it is copied.
    async_trip: float
    held_trip: float
    inlined_trip: float
    # The start and end of a block.
    start: float
    start_copy: float
    result_line: float
    result_round: float
    # The kernel that adds the parts of a split sum.
    parts_launch: float
    parts_line: float
    parts_trip: float
    # A `ThreadTiling`.
    thread_step: float
    thread_line: float
    thread_trip: float


FITTED = Rates(**json.loads((files(__package__) / "rates.json").read_text(encoding="utf-8")))


class BlockResources(NamedTuple):
    """What one thread block uses."""

    shared_bytes: int
    registers: int  # for each thread, estimated
    copies: float  # asynchronous ones, for each thread and slab
    held: float  # words that a thread copies through its registers, for each slab
    is_async: bool  # whether the input is copied asynchronously, as the weights always are


def _operand_size(sizes: ProductSizes, tiling: BlockTiling) -> int:
    """Returns the bytes of one element in shared memory."""
    return ITEM_SIZE[tiling.precision] if tiling.precision else sizes.item_size


def _access_width(sizes: ProductSizes, operand_size: int) -> int:
    """Returns how many channels of the input one access takes."""
    return math.gcd(sizes.depth, ACCESS_BYTES // operand_size) if sizes.feed.contiguous else 1


def block_resources(sizes: ProductSizes, tiling: BlockTiling) -> BlockResources:
    """Estimates the shared memory of a block, and the registers and copies of its threads."""
    _, terms, taps, reach = sizes.product(tiling.slides)
    height, width = tiling.block
    rows, columns = tiling.own
    feed, threads = sizes.feed, tiling.threads
    size = _operand_size(sizes, tiling)
    access_width = _access_width(sizes, size)
    needs_no_rounding = feed.rounded or size == sizes.item_size
    is_async = access_width > 1 and not feed.computed and needs_no_rounding

    # The elements of one slab, and how many slabs are in shared memory at once.
    inputs = (height + reach) * tiling.slab
    weights = taps * width * tiling.slab
    slabs = ceil_div(terms, tiling.parts * tiling.slab)
    weight_stages = min(tiling.stages, slabs)
    input_stages = weight_stages if is_async else min(2, slabs)
    operand_bytes = (inputs * input_stages + weights * weight_stages) * size
    sum_bytes = tiling.slices * height * width * sizes.item_size  # They reuse the same memory.

    weight_copies = weights * size / ACCESS_BYTES
    if is_async:
        copies = (weight_copies + inputs / access_width) / threads
        held = 0.0
    else:
        copies = weight_copies / threads
        held = inputs / threads * sizes.item_size / WORD_BYTES

    # A thread keeps its sums, and the operands of one step.
    if tiling.precision:
        tile_registers = rows * columns // WARP + (rows + columns) // 2
    else:
        tile_registers = rows * columns * size // WORD_BYTES + 4 * (rows + columns)
    registers = BASE_REGISTERS + tile_registers + 2 * copies + 1.5 * held
    if feed.loads > 1:
        registers += INLINED_LAYER_REGISTERS
    return BlockResources(max(operand_bytes, sum_bytes), int(registers), copies, held, is_async)


def _slowest(rates: Rates, *cycles: float) -> float:
    """Returns the time of several things that mostly overlap."""
    return float(sum(c**rates.overlap for c in cycles) ** (1 / rates.overlap))


def _memory_cycles(sizes: ProductSizes, operand_size: int, gpu: Gpu, rates: Rates) -> float:
    """Returns the cycles to read each operand from device memory once, and write the result."""
    weights = sizes.groups * sizes.channels * sizes.terms * operand_size if sizes.weighted else 0
    inputs = sizes.input_bytes * (operand_size / sizes.item_size if sizes.feed.rounded else 1)
    return rates.memory * (inputs + weights + sizes.results * sizes.item_size) / gpu.memory_bytes


def _addition_cycles(sizes: ProductSizes, parts: int, gpu: Gpu, rates: Rates) -> float:
    """Returns the cycles of the kernel that adds the parts of a split sum."""
    if parts == 1:
        return 0.0
    lines = (parts + 1) * sizes.results * sizes.item_size / BANKS_BYTES / gpu.processors
    trips = min(parts, LONGEST_ADDITION) / LOADS_IN_FLIGHT
    return rates.parts_launch + rates.parts_line * lines + rates.parts_trip * trips


def _slab_cycles(
    sizes: ProductSizes, tiling: BlockTiling, used: BlockResources, gpu: Gpu, rates: Rates
) -> tuple[float, float, float]:
    """Prices one slab of one block.

    Returns the cycles for which it busies a processor, the cycles from its start to the next
    slab's, and the instructions with which a warp copies it.
    """
    _, _, taps, reach = sizes.product(tiling.slides)
    height, width = tiling.block
    rows, columns = tiling.own
    feed, threads = sizes.feed, tiling.threads
    size = _operand_size(sizes, tiling)
    warps = threads // WARP

    # `steps`, `multiplies` and `reads` count instructions of one warp.
    products = height * width * tiling.slab * taps
    slice_bytes = tiling.slab * taps * size / tiling.slices
    if tiling.precision:
        steps = slice_bytes / MATRIX_ROW_BYTES
        multiplies = steps * rows * columns / MATRIX_RESULTS
        reads = steps * (rows + columns) / MATRIX_ROWS
        arithmetic = rates.matrix * products * size / WORD_BYTES / gpu.matrix_multiply_adds
        shared_reads = rates.fragment_read * reads * warps
        warp_alone = rates.warp_matrix * multiplies
    else:
        steps = slice_bytes / ACCESS_BYTES
        multiplies = products / threads
        reads = steps * (rows + columns)
        peak = gpu.multiply_adds if size == WORD_BYTES else gpu.double_multiply_adds
        arithmetic = rates.multiply_add * products / peak
        shared_reads = rates.vector_read * reads * warps
        warp_alone = rates.warp_multiply_add * multiplies

    stored_size = size if feed.rounded else sizes.item_size
    input_lines = (height + reach) * tiling.slab * stored_size / BANKS_BYTES
    weight_lines = taps * width * tiling.slab * size / BANKS_BYTES
    word_issue = rates.gather_issue if _access_width(sizes, size) == 1 else rates.held_issue
    copying = rates.copy_issue * used.copies + word_issue * used.held * feed.loads
    shared_memory = shared_reads + rates.copied_line * (input_lines * feed.loads + weight_lines)
    issue = (multiplies + reads + copying + rates.slab_issue) * warps / SCHEDULERS
    l2 = rates.l2_line * (input_lines + weight_lines)
    work = _slowest(rates, arithmetic, shared_memory, issue, l2)

    warp_alone += rates.warp_copy * copying + rates.warp_step * steps + rates.barrier
    trip = rates.async_trip / (tiling.stages - 1) if used.is_async else rates.held_trip
    wait = _slowest(rates, warp_alone, trip)
    if feed.loads > 1:
        wait += rates.inlined_trip * used.held
    return work, wait, copying


def _block_cycles(sizes: ProductSizes, tiling: BlockTiling, gpu: Gpu, rates: Rates) -> float:
    rows, terms, _, _ = sizes.product(tiling.slides)
    height, width = tiling.block
    threads = tiling.threads
    used = block_resources(sizes, tiling)

    # One block.
    slab_work, slab_wait, copying = _slab_cycles(sizes, tiling, used, gpu, rates)
    slabs = ceil_div(terms, tiling.parts * tiling.slab)
    sum_bytes = tiling.slices * height * width * sizes.item_size
    work = slabs * slab_work + rates.result_line * sum_bytes / BANKS_BYTES
    wait = slabs * slab_wait + rates.start + rates.start_copy * copying
    wait += rates.result_round * sum_bytes / ACCESS_BYTES / threads

    # The busiest processor runs its blocks in waves, of as many as can be resident.
    tiles = ceil_div(rows, height) * ceil_div(sizes.channels, width)
    blocks = ceil_div(sizes.groups * tiling.parts * tiles, gpu.processors)
    thread_limit = min(RESIDENT_THREADS, REGISTERS // min(used.registers, MOST_THREAD_REGISTERS))
    resident = min(
        thread_limit // threads, gpu.shared_bytes // (used.shared_bytes + RESERVED_BYTES)
    )
    waves = ceil_div(blocks, max(resident, 1))

    memory = _memory_cycles(sizes, _operand_size(sizes, tiling), gpu, rates)
    kernel = _slowest(rates, blocks * work, waves * wait, memory)
    return rates.launch + kernel + _addition_cycles(sizes, tiling.parts, gpu, rates)


def _lines_in_step(sizes: ProductSizes, tiling: ThreadTiling) -> float:
    """Returns the cache lines that a warp touches for one term. A load takes a cycle for each."""
    results = WARP * (ACCESS_BYTES // sizes.item_size)
    vector_lines = WARP * ACCESS_BYTES // BANKS_BYTES  # if each thread loads the next vector
    lines: float
    if sizes.channels > 1:  # Channels share an input, so each pixel reads one element of a line.
        lines = ceil_div(results, sizes.channels)
    elif sizes.weighted and sizes.depth > 1:  # Every result reads a line of its own.
        lines = results
    else:
        lines = vector_lines
    if tiling.pixels > 1:  # Neighbouring pixels share about half of their loads.
        lines = lines * tiling.pixels / 2
    return lines + vector_lines if sizes.weighted else lines


def _thread_cycles(sizes: ProductSizes, tiling: ThreadTiling, gpu: Gpu, rates: Rates) -> float:
    parts = math.prod(tiling.parts)
    padded_width = ceil_div(sizes.width, tiling.pixels) * tiling.pixels
    results = sizes.results // sizes.width * padded_width
    results_in_warp = ACCESS_BYTES // sizes.item_size * tiling.pixels * WARP
    warps = ceil_div(ceil_div(results * parts, results_in_warp), gpu.processors)  # on the busiest
    steps = ceil_div(sizes.terms, parts)

    work = warps * steps * (rates.thread_step + rates.thread_line * _lines_in_step(sizes, tiling))
    trips = ceil_div(warps * WARP, RESIDENT_THREADS) * ceil_div(steps, LOADS_IN_FLIGHT)
    wait = trips * rates.thread_trip * (1 + 0.1 * tiling.pixels)  # Each pixel adds loads to a trip.
    kernel = _slowest(rates, work, wait, _memory_cycles(sizes, sizes.item_size, gpu, rates))
    return rates.launch + kernel + _addition_cycles(sizes, parts, gpu, rates)


def cycles(
    sizes: ProductSizes, tiling: BlockTiling | ThreadTiling, gpu: Gpu, rates: Rates = FITTED
) -> float:
    """Predicts the cycles of a reduction, with its launch and the addition of its parts."""
    if isinstance(tiling, BlockTiling):
        return _block_cycles(sizes, tiling, gpu, rates)
    return _thread_cycles(sizes, tiling, gpu, rates)
