"""The CPU's cost model: predicts cycles from counts of instructions and bytes. It times nothing.

A core is taken to issue multiply-adds and loads at the target's rates while data is in its first
cache. Each byte from further away adds the part of its transfer that prefetching does not hide.
A `Microkernel` prices one task on one core, and `kernel_cycles` prices all the tasks on all cores.
The constants in `cpu.prices` are fitted to timings by `benchmarks/refit.py`.

In this file `p` is the problem, and a *step* adds one term to every accumulator of a register tile.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from tinyconv.ir.expr import CACHE_LINE
from tinyconv.ir.frozen import cached_property
from tinyconv.ir.index import Var
from tinyconv.ir.sizes import ceil_div
from tinyconv.ir.target import Cpu
from tinyconv.ir.tiling import Tile
from tinyconv.passes.cpu.problem import Block, BlockCounts, CpuProblem, share_true, staged_layout
from tinyconv.passes.cpu.unroll import MOST_STEPS

# The first cache is set associative: addresses that are WAY_BYTES apart share a set of WAYS lines.
WAYS = 8
WAY_BYTES = 4096
CONFLICT_SLOWDOWN = 1.3  # for a tile that needs more lines of one set than that

SHORT_SUM = 32  # The core overlaps consecutive tiles when their sums are no longer than this.
WIDEST_SHUFFLE = 4  # A vector with a longer stride is gathered element by element.
FIXED_SHARE = 0.25  # of a task's cycles, which a smaller task at the far edge takes all the same


def byte_cost(working_set: float, cpu: Cpu) -> float:
    """Returns the cycles for each byte of a working set that is read again and again.

    The price rises to that of the next level as the set outgrows half of a cache, since other data
    takes the other half.
    """
    cost = 0.0
    for size, next_level in cpu.caches:
        if 2 * working_set <= size:
            break
        missed = (working_set / size - 0.5) / cpu.prices.cache_edge
        cost += (next_level - cost) * (missed if missed < 1 else 1)
    return cost


def _pieces(total: int, size: int) -> list[tuple[int, float]]:
    """Cuts `total` into pieces of `size` and a remainder. Returns each size with its count."""
    whole, rest = divmod(total, size)
    pieces: list[tuple[int, float]] = [(size, whole)] if whole else []
    if rest:
        pieces.append((rest, 1))
    return pieces


@dataclass(frozen=True, eq=False)
class Microkernel:
    """A register tile applied to a problem. It prices any block of results that a task computes."""

    problem: CpuProblem
    cpu: Cpu
    tile: Tile
    staged: bool  # whether each task first copies the input that it reads
    depth: int | None  # terms between visits to a total in scratch; None finishes in registers
    # The cycles of each size of tile, by its pixels and channels, once they have been counted.
    _tile_cycles: dict[tuple[int, int], float] = field(default_factory=dict, init=False)

    # How the tile reads its input.

    @cached_property
    def strides(self) -> dict[str, int | None]:
        """How many elements each axis steps through x, or through its copy if it is staged."""
        p = self.problem
        # A second gather is a linear map, and those keep their channels last.
        if self.staged and p.gathers < 2:
            return p.x_strides(staged_layout(p.formula, self.tile, p.source, p.dynamic.terms))
        return p.x_strides(p.source)

    @cached_property
    def shares_x(self) -> bool:
        """Whether all channels of the tile read the same input. A depthwise tile's do not."""
        return self.strides.get(self.tile.channel_axis or "", 0) == 0

    @cached_property
    def _x_load_slots(self) -> float:
        """The load slots that one vector of x, or one broadcast element, takes."""
        tile = self.tile
        stride = self.strides.get(tile.vector_axis or "", 0)
        if stride is None or abs(stride) > WIDEST_SHUFFLE:
            return 2.0 * tile.lanes  # a load and an insert for each lane
        if abs(stride) > 1:
            return 3.0 * abs(stride)  # a load and shuffles for each vector that it spans
        if not tile.across_channels:
            return self.cpu.prices.sliding_load
        return 1.0 if stride else self.cpu.broadcast

    @cached_property
    def _reads_new_lines(self) -> bool:
        """Whether each step reads its input from another cache line than the step before."""
        if self.staged or not self.tile.across_channels:
            return False
        over, guarded = self.problem.over, self.problem.guarded(self.staged)
        inner = tuple(axis for axis in over if axis not in guarded)  # Guarded loops go outside.
        if math.prod(axis.extent for axis in inner) > WAYS:
            over = inner
        strides = (abs(self.strides[axis.name] or 0) for axis in over)
        nearest = min(filter(None, strides), default=0)
        group = self.tile.dot.group if self.tile.dot else 1
        return nearest / group > self.tile.lanes

    def _loaded_share(self, pixels: int) -> float:
        """Returns the share of a tile's inputs that no earlier tap has left in registers.

        It is below 1 only for a depthwise tile whose last axis of taps is unrolled.
        """
        tile, over = self.tile, self.problem.formula.over
        if self.shares_x or not (tile.across_channels and len(tile.pixel_axes) == 1 and over):
            return 1.0
        taps = over[-1].extent
        tap_stride, pixel_stride = self.strides[over[-1].name], self.strides[tile.pixel_axes[0]]
        if not (tap_stride and pixel_stride) or taps > MOST_STEPS:
            return 1.0
        offsets = {tap_stride * k + pixel_stride * i for k in range(taps) for i in range(pixels)}
        return len(offsets) / (taps * pixels)

    def _has_set_conflicts(self, pixels: int) -> bool:
        """Whether the rows of x that a tile reads evict each other from the first cache."""
        p, tile = self.problem, self.tile
        if tile.across_channels and tile.pixel_axes:
            rows, axis, ways = pixels, tile.pixel_axes[-1], WAYS
        elif not tile.across_channels and p.formula.over and not self.staged:
            # Each term reads a row. They are read in turn, so it takes more of them to hurt.
            longest = max(p.formula.over, key=lambda axis: axis.extent)
            rows, axis, ways = longest.extent, longest.name, 4 * WAYS
        else:
            return False
        bytes_apart = (self.strides[axis] or 1) * p.item_size
        return rows * math.gcd(bytes_apart, WAY_BYTES) > ways * WAY_BYTES

    # Registers and scratch.

    def _registers(self, rows: int, vectors: int) -> int:
        """Returns the registers for a tile's accumulators and the operands of one step."""
        if not self.shares_x:
            # Under unrolled taps, neighbouring pixels keep their inputs in registers too.
            return vectors * (2 * rows + 2) if self.tile.across_channels else rows * vectors + 2
        # The operands of the shorter side stay in registers, while the others pass through spares.
        if self.tile.dot:
            spares = 1 if self.tile.dot.accumulates else 2
        else:
            spares = 1 if self.cpu.fused else 3
        return rows * vectors + min(rows, vectors) + spares

    def most_rows(self, vectors: int) -> int:
        """Returns how many rows of `vectors` accumulators fit in the registers."""
        rows = 0
        while self._registers(rows + 1, vectors) <= self.cpu.registers:
            rows += 1
        return rows

    def scratch_bytes(self, block: Block) -> int:
        """Returns a task's scratch memory: its staged input, partial sums and prepared weights."""
        p, tile = self.problem, self.tile
        copies = min(p.gathers, 2) if p.gathers else int(self.staged)
        total = copies * p.counts(block).x_elements * p.item_size if copies else 0
        if not (self.depth or p.weight_stages):
            return total
        # Sums and weights are kept for one tile's channels at a time, if they can be.
        at_once = block if self._interleaves else block | {tile.channel_axis or "": tile.channels}
        if self.depth:
            total += math.prod(at_once.values()) * p.sum_size
        if p.weight_stages:
            total += p.weight_bytes(at_once)
        return total

    # Instructions.

    @cached_property
    def _computed_share(self) -> float:
        """The share of the terms that no guard outside the tile skips."""
        share = 1.0
        guard, _ = self.problem.formula.term
        guarded = self.problem.guarded(self.staged)
        for condition in guard:
            variables = condition.slack.variables
            if variables <= guarded and not any(v.name in self.tile.pixel_axes for v in variables):
                share *= share_true(condition)
        return share

    def _step_cycles(self, pixels: int, channels: int) -> float:
        """Returns the cycles of one step, for a tile of so many registers on each side."""
        p, cpu, tile = self.problem, self.cpu, self.tile
        sums = pixels * channels
        x_vectors = pixels if self.shares_x else sums
        x_loads = x_vectors * self._x_load_slots * self._loaded_share(pixels)
        loads = x_loads + (channels if p.weight else 0)
        multiply_adds = sums * (tile.dot.slots if tile.dot else 1)
        step = max(multiply_adds / cpu.multiply_adds, loads / cpu.loads)
        step += (sums + loads) * cpu.prices.instruction

        # Some cores broadcast within a multiply-add, if no other needs the same element.
        broadcasts_once = tile.across_channels and self.shares_x and channels == 1
        if broadcasts_once and cpu.folds_broadcasts and not tile.dot:
            loads -= x_loads * (1 - cpu.prices.folded_load)
        step += loads * cpu.prices.load_delay * (2 if self._reads_new_lines else 1)
        if p.terms > SHORT_SUM:  # Each accumulator waits for its own last step.
            step = max(step, cpu.latency)
        return step * CONFLICT_SLOWDOWN if self._has_set_conflicts(pixels) else step

    def _count_tile_cycles(self, pixels: int, channels: int) -> float:
        """Returns the cycles for the whole sums of a register tile of this size."""
        p, tile = self.problem, self.tile
        if tile.across_channels:
            channels = ceil_div(channels, tile.lanes)
        else:
            pixels = ceil_div(pixels, tile.lanes)
        arithmetic = p.terms * self._computed_share * self._step_cycles(pixels, channels)

        # The tile starts, and stores its accumulators, once for each part of the sum.
        parts = ceil_div(p.terms, self.depth) if self.depth else 1
        addressing = 0
        if len(tile.pixel_axes) > 1:  # Each row divides its place to find its address.
            rows, _ = tile.shape
            addressing = rows * (4 if p.is_dynamic_on(tile.pixel_axes[1:]) else 2)
        return arithmetic + parts * (self.cpu.prices.tile + addressing + pixels * channels)

    def _dynamic_tile_count(self, pixels: int) -> float:
        """Returns the average number of tiles for so many pixels of a dynamic axis.

        Such tiles are always whole. Half of all calls are taken to have the size hint's remainder,
        and the others any remainder.
        """
        tile = self.tile
        # Tasks cut a single axis between tiles, so it has one remainder for all of them.
        run = self.problem.sizes[tile.pixel_axes[0]] if len(tile.pixel_axes) == 1 else pixels
        at_hint = ceil_div(run, tile.pixels)
        on_average = (run + (tile.pixels - 1) / 2) / tile.pixels
        return (at_hint + on_average) / 2 * pixels / run

    @cached_property
    def _has_dynamic_pixels(self) -> bool:
        return self.problem.is_dynamic_on(self.tile.pixel_axes)

    def cycles(self, block: Block) -> float:
        """Returns the cycles for a block's multiply-adds, with the operands in the first cache."""
        tile = self.tile
        pixels = math.prod(map(block.__getitem__, tile.pixel_axes))
        channels = block.get(tile.channel_axis or "", 1)
        if self._has_dynamic_pixels:
            heights = [(tile.pixels, self._dynamic_tile_count(pixels))]
        else:
            heights = _pieces(pixels, tile.pixels)
        plane = 0.0
        widths = _pieces(channels, tile.channels)
        for height, rows in heights:
            for width, columns in widths:
                if (height, width) not in self._tile_cycles:
                    self._tile_cycles[height, width] = self._count_tile_cycles(height, width)
                plane += rows * columns * self._tile_cycles[height, width]
        return plane * math.prod(block.values()) / (pixels * channels)

    @cached_property
    def _staging_cycles(self) -> float:
        """The cycles for each vector of input that a task stages."""
        if not self.staged:
            return 0.0
        p, lanes, prices = self.problem, self.tile.lanes, self.cpu.prices
        layout = staged_layout(p.formula, self.tile, p.source, p.dynamic.terms)
        transposes = layout.order[-1:] != p.source.order[-1:] and not p.gathers
        cycles = prices.copy
        if transposes:
            cycles += prices.transpose
        cycles += prices.linear_map * max(p.gathers - 1, 0)
        if p.dot and not transposes:  # A vector holds more of its narrow elements.
            cycles /= p.dot.group
            lanes *= p.dot.group
        row = layout.shape(p.x.buffer.shape)[-1] if layout.order else 1
        return cycles * ceil_div(row, lanes) * lanes / max(row, 1)  # A sum may have no terms.

    @cached_property
    def _interleaves(self) -> bool:
        return self.problem.interleaves(self.tile)

    def _finishing_cycles(self, block: Block) -> float:
        """Returns the cycles for each vector of sums on its way to the result."""
        p, tile, prices = self.problem, self.tile, self.cpu.prices
        transposes = tile.across_channels != p.channels_last
        transposes |= p.scattered and not tile.across_channels
        if not self._interleaves:
            by_element = p.scattered and not (p.channels_last or p.maps)
        elif p.channels_last:
            transposes = True
            by_element = any(block[axis.name] < axis.extent for axis in p.contraction.channels)
        else:
            by_element = any(block[axis.name] % (p.run * p.phases) for axis in p.channels[-1:])

        cycles = prices.linear_map * p.maps
        if self.depth:
            cycles += prices.copy
        if by_element:
            cycles += prices.transpose * tile.lanes
        elif transposes:
            cycles += prices.transpose
        return cycles

    def overhead(self, block: Block) -> float:
        """Returns the cycles for staging a block's operands and finishing its results."""
        p, prices = self.problem, self.cpu.prices
        cycles = self._finishing_cycles(block) * math.prod(block.values())
        if self.staged:
            cycles += self._staging_cycles * p.counts(block).x_elements
        if p.weight_stages:
            # One stage only transposes the weights, and any further ones are linear maps.
            maps = p.weight_stages - 1
            preparing = prices.linear_map * maps if maps else prices.transpose
            cycles += (prices.copy + preparing) * p.weight_bytes(block) / p.sum_size
        return cycles / self.tile.lanes

    # Traffic.

    @cached_property
    def _far_byte_cost(self) -> float:
        """The price of a byte of the result whose line no task has touched lately."""
        p = self.problem
        if p.channels_last:
            return byte_cost(p.whole.results * p.result_size * 2, self.cpu)
        return byte_cost(p.whole.moved_bytes, self.cpu)

    def _short_run_cycles(self, block: Block, counts: BlockCounts, channel_outer: bool) -> float:
        """Prices touching only some channels of a pixel, or a few pixels of a plane, at a time.

        The prefetcher cannot follow such runs, and the lines at their ends are used in part.
        """
        p, tile = self.problem, self.tile
        if not (tile.channel_axis and tile.across_channels):
            return 0.0
        if not p.channels_last:
            if self.depth:  # The sums reach the result from scratch, in long runs.
                return 0.0
            runs = counts.results / tile.pixels
            return runs * CACHE_LINE * self._far_byte_cost
        channels = p.sizes[tile.channel_axis]
        run = min(tile.channels, channels) if channel_outer else block[tile.channel_axis]
        if run == channels:
            return 0.0
        elements = counts.results
        if not self.shares_x:
            elements += counts.x_elements
        # A line that the same task comes back to is near. One that it leaves to another is not.
        if block[tile.channel_axis] < channels:
            return elements / run * CACHE_LINE * self._far_byte_cost
        return elements / run * CACHE_LINE * byte_cost(counts.results * p.result_size * 2, self.cpu)

    def _traffic_cycles(self, block: Block, orders: Sequence[bool]) -> tuple[float, bool]:
        """Prices a task's traffic, as one operand stays in the cache and the other streams past.

        `orders` are values of `channel_outer`. It returns the first of the cheapest, too.
        """
        p, cpu, tile = self.problem, self.cpu, self.tile
        counts = p.counts(block)
        x_bytes = counts.x_elements * p.item_size
        sum_bytes = counts.results * p.sum_size if self.depth else 0
        channel_tiles = ceil_div(block.get(tile.channel_axis or "", 1), tile.channels)
        run = math.prod(map(block.__getitem__, tile.pixel_axes))
        pixel_tiles = counts.pixels // run * ceil_div(run, tile.pixels)
        streamed_cost = byte_cost(x_bytes + sum_bytes / channel_tiles, cpu)

        best = math.inf, True
        for channel_outer in orders:
            if not channel_outer:
                live_weights = counts.weight_bytes
                x_passes = int(self.staged)  # `kernel_cycles` prices the first reading.
            else:
                live_weights = min(self.depth or p.terms, p.terms) * tile.channels * p.sum_size
                if self.shares_x:
                    x_passes = channel_tiles
                else:
                    x_passes = math.prod([block[axis.name] for axis in p.contraction.channels])
            traffic = counts.weight_bytes * pixel_tiles * byte_cost(live_weights, cpu)
            traffic += (x_bytes * x_passes + 2 * sum_bytes) * streamed_cost
            traffic += self._short_run_cycles(block, counts, channel_outer) * cpu.prices.broken_run
            if self._reads_new_lines:
                traffic *= cpu.prices.new_lines
            if traffic < best[0]:
                best = traffic, channel_outer
        return best

    def task_cycles(self, block: Block, channel_outer: bool | None = None) -> tuple[float, bool]:
        """Returns the cycles of a task whose operands are near, and the order of its loops.

        That order is `channel_outer` if it is given, and otherwise the cheaper one.
        """
        if channel_outer is not None:
            orders = [channel_outer]
        elif self.depth and not self._interleaves:
            orders = [True]  # The sums are kept in scratch for one tile's channels at a time.
        else:
            orders = [True, False]
        traffic, order = self._traffic_cycles(block, orders)
        prices = self.cpu.prices
        spilled = max(self.scratch_bytes(block) - self.cpu.l2, 0)  # It goes out and comes back.
        work = self.cycles(block) + self.overhead(block) + 2 * prices.l3_byte * spilled
        return work + traffic + prices.task, order


def _misplaced_share(axis: Var, block: Block, tasks: int, threads: int) -> float:
    """Returns the share of a thread's pixels that an even division would give to another thread.

    The kernels before and after are taken to divide `axis` evenly, so those pixels change cores.
    """
    size = block[axis.name]
    whole, part = divmod(tasks // threads * ceil_div(axis.extent, size), tasks)
    misplaced = abs((whole + part / tasks) * size - axis.extent / threads)
    if part:  # Two threads share a block of pixels.
        misplaced += size / 2
    return min(misplaced * threads / axis.extent, 1 - 1 / threads)


def kernel_cycles(
    layers: Sequence[tuple[CpuProblem, Block]],
    task: float,
    cpu: Cpu,
    weights_outer: bool,
    written: CpuProblem,
) -> float:
    """Returns the cycles until the last thread finishes a kernel of one or more fused layers.

    Each task computes the given block of each layer, in `task` cycles if its operands are near.
    Threads take runs of tasks. With `weights_outer` those cover some channels of all pixels, so
    the threads divide the weights. Otherwise they divide the pixels, as most kernels around do.
    `written` is the layer with the largest result that later kernels read.
    """
    prices, threads = cpu.prices, cpu.threads
    first, first_block = layers[0]
    p, block = layers[-1]
    counts = p.counts(block)
    tasks, pixel_blocks = counts.tasks, counts.pixel_blocks
    # These are bytes: of one task, and of all.
    x = first.counts(first_block).x_elements * first.item_size
    all_x = first.whole.x_elements * first.item_size
    weights = all_weights = 0.0
    for layer, part in layers:
        weights += layer.counts(part).weight_bytes / layer.weight_growth
        all_weights += layer.whole.weight_bytes / layer.weight_growth

    # From task to task, one operand is read once and the other again and again.
    sharers: float  # the threads that work on the same pixels
    if weights_outer:
        first_reads = prices.l3_byte * min(all_x * threads / (x * tasks), 1)
        task += x * max(byte_cost(all_x, cpu), first_reads)
        reread = 1 - all_weights / (weights * tasks) if weights else 0
        task += weights * byte_cost(weights + x, cpu) * (1 + prices.read_again * reread)
        sharers = min(threads, tasks // pixel_blocks)
    else:
        task += x * prices.l3_byte + weights * byte_cost(all_weights + x, cpu)
        sharers = threads / min(threads, pixel_blocks)
    moved = counts.moved_bytes
    if 2 * moved > cpu.l2 and not p.gathers:  # That is too much to prefetch a task ahead.
        task += moved * byte_cost(moved * tasks, cpu)

    # Tasks at the far edges are smaller, though not cheaper in full proportion.
    covered = tasks * counts.results
    task *= (1 - FIXED_SHARE) * p.whole.results / covered + FIXED_SHARE
    is_parallel = tasks > 1 and threads > 1
    if is_parallel:
        # Cores do not run evenly, so on average one waits for a part of another's last task.
        work = (ceil_div(tasks, threads) + prices.uneven) * task + prices.fork
    else:
        work = tasks * task

    # Cache lines pass between cores, there and back, unless the next kernel divides them alike.
    if is_parallel and written.channels_last and written.pixels:
        thread_bytes = min(all_x, x * tasks / threads) + 2 * written.result_bytes / threads
        if sharers > 1:
            foreign = thread_bytes * (1 - 1 / sharers)
        else:
            misplaced = _misplaced_share(p.pixels[0], block, tasks, threads)
            foreign = thread_bytes * misplaced + first.halo * all_x
        work += foreign * prices.foreign_byte

    # Weights arrive from memory during the tasks that read them first.
    arrival = max(all_weights / sharers, weights) * prices.memory_byte
    meanwhile = work if weights_outer else min(tasks / pixel_blocks * task, work)
    return work + arrival - min(arrival, meanwhile) * (1 - prices.not_overlapped)
