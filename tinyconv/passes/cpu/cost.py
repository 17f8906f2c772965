"""The cost model: cycles from counts of instructions and bytes. It times nothing.

A core is taken to issue multiply-adds and loads at the target's rates while data is in its first
cache. Each byte from further away adds the part of its transfer that prefetching does not hide.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from operator import itemgetter

from tinyconv.ir.expr import CACHE_LINE
from tinyconv.ir.frozen import cached_property
from tinyconv.ir.index import Condition, Var, ceil_div
from tinyconv.ir.target import Cpu
from tinyconv.ir.tiling import Tile
from tinyconv.passes.cpu.problem import Problem, staged_layout
from tinyconv.passes.cpu.unroll import MOST_STEPS

WAYS, WAY_BYTES = 8, 4096  # of the first cache; addresses a way apart share a set
CROWDED = 1.3  # how many times slower a tile is that needs more ways than that

SHORT_SUM = 32  # the core overlaps consecutive tiles when their sums are no longer than this


def byte_cost(working_set: float, cpu: Cpu) -> float:
    """For each byte of data that is read again and again. Other data takes half of each cache."""
    prices, cost = cpu.prices, 0.0
    for size, far in (
        (cpu.l1, prices.l2_byte),
        (cpu.l2, prices.l3_byte),
        (cpu.l3, prices.memory_byte),
    ):
        if 2 * working_set <= size:
            break
        cost += (far - cost) * min((working_set / size - 0.5) / prices.cache_edge, 1)
    return cost


def _parts(total: int, size: int) -> Iterator[tuple[int, int]]:
    """The sizes that cutting `total` gives, each with its count."""
    whole, rest = divmod(total, size)
    return ((part, count) for part, count in ((size, whole), (rest, 1)) if part and count)


@dataclass(frozen=True, eq=False)
class Microkernel:
    """A register tile applied to a problem, with its input staged or not."""

    problem: Problem
    cpu: Cpu
    tile: Tile
    staged: bool
    depth: int | None

    @cached_property
    def strides(self) -> dict[str, int | None]:
        p = self.problem
        is_free = self.staged and p.gathers < 2  # linear maps keep their channels last
        return p.x_strides(staged_layout(p.formula, self.tile, p.source) if is_free else p.source)

    @cached_property
    def shares_x(self) -> bool:
        """Whether all channels of the tile read the same input."""
        return self.strides.get(self.tile.channel_axis or "", 0) == 0

    @cached_property
    def x_load(self) -> float:
        """The load slots that one vector of x, or one broadcast element, takes."""
        tile = self.tile
        stride = self.strides.get(tile.vector_axis or "", 0)
        if stride is None or abs(stride) > 4:
            return 2.0 * tile.lanes
        if abs(stride) > 1:
            return 3.0 * abs(stride)
        if not tile.across_channels:
            return self.cpu.prices.sliding_load
        return 1.0 if stride else self.cpu.broadcast

    def most_rows(self, vectors: int) -> int:
        """How many rows of `vectors` accumulators fit in the registers, beside their operands."""
        dot = self.tile.dot

        def registers(rows: int) -> int:
            if self.shares_x:
                spare = 1 + (not dot.accumulates) if dot else 1 if self.cpu.fused else 3
                return rows * vectors + min(rows, vectors) + spare
            # Under unrolled taps, neighbouring pixels keep their inputs in registers too.
            return vectors * (2 * rows + 2) if self.tile.across_channels else rows * vectors + 2

        return sum(registers(rows) <= self.cpu.registers for rows in range(1, self.cpu.registers))

    @cached_property
    def _tile_cycles(self) -> Callable[[int, int], float]:
        return cache(self._count_tile_cycles)

    def _count_tile_cycles(self, pixels: int, channels: int) -> float:
        p, cpu, tile = self.problem, self.cpu, self.tile
        if tile.across_channels:
            channels = ceil_div(channels, tile.lanes)
        else:
            pixels = ceil_div(pixels, tile.lanes)
        sums = pixels * channels
        inputs = (pixels if self.shares_x else sums) * self.x_load * self._fresh_share(pixels)
        loads = inputs + (channels if p.weight else 0)
        step = max(
            sums * (tile.dot.slots if tile.dot else 1) / cpu.multiply_adds, loads / cpu.loads
        )
        step += (sums + loads) * cpu.prices.instruction
        # AVX-512 broadcasts within a multiply-add, if no other needs the same element.
        is_folded = tile.across_channels and self.shares_x and channels == 1 and cpu.registers > 16
        is_folded &= not tile.dot
        delaying = loads - inputs * is_folded * (1 - cpu.prices.folded_load)
        step += delaying * cpu.prices.load_delay * (2 if self._sums_across_lines else 1)
        step = max(step, cpu.latency if p.terms > SHORT_SUM else 0)
        step *= CROWDED if self._crowds_a_set(pixels) else 1
        visits = ceil_div(p.terms, self.depth) if self.depth else 1
        addressing = 2 * tile.shape[0] * (len(tile.pixel_axes) > 1)
        addressing *= 1 if set(p.open.axes).isdisjoint(tile.pixel_axes[1:]) else 2
        return p.terms * self.present * step + visits * (cpu.prices.tile + addressing + sums)

    def _fresh_share(self, pixels: int) -> float:
        """Of a depthwise tile's inputs, those that the tap before did not leave in registers."""
        tile, over = self.tile, self.problem.formula.over
        if self.shares_x or not (tile.across_channels and len(tile.pixel_axes) == 1 and over):
            return 1.0
        tap, pixel = self.strides[over[-1].name], self.strides[tile.pixel_axes[0]]
        if not (tap and pixel) or over[-1].extent > MOST_STEPS:
            return 1.0
        cells = {tap * k + pixel * row for k in range(over[-1].extent) for row in range(pixels)}
        return len(cells) / (over[-1].extent * pixels)

    def _crowds_a_set(self, rows: int) -> bool:
        """Whether the rows of a tile evict each other's input from the first cache."""
        p, tile = self.problem, self.tile
        if not tile.across_channels and p.formula.over and not self.staged:  # its terms are rows
            axis = max(p.formula.over, key=lambda axis: axis.extent)
            rows, apart = axis.extent, (self.strides[axis.name] or 1) * p.item_size
            return rows * math.gcd(apart, WAY_BYTES) > 4 * WAYS * WAY_BYTES
        if not (tile.across_channels and tile.pixel_axes):
            return False
        apart = (self.strides[tile.pixel_axes[-1]] or 1) * p.item_size
        return rows * math.gcd(apart, WAY_BYTES) > WAYS * WAY_BYTES

    @cached_property
    def present(self) -> float:
        """The share of the terms that is not skipped by a guard outside the tile."""
        share = 1.0
        guarded = self.problem.guarded(self.staged)
        for condition in self.problem.formula.term[0]:
            variables = condition.slack.variables
            if variables <= guarded and not any(v.name in self.tile.pixel_axes for v in variables):
                share *= _share_true(condition)
        return share

    def cycles(self, block: dict[str, int]) -> float:
        """For the multiply-adds of a block of results, with the operands in the first cache."""
        tile = self.tile
        pixels = math.prod(block[axis] for axis in tile.pixel_axes)
        channels = block.get(tile.channel_axis or "", 1)
        if not set(self.problem.open.axes).isdisjoint(tile.pixel_axes):
            # Tiles are always whole. Half of all calls are taken to have the typical remainder.
            # Tasks cut a single axis between tiles, so it has one remainder for all of them.
            run = self.problem.sizes[tile.pixel_axes[0]] if len(tile.pixel_axes) == 1 else pixels
            tiles = (ceil_div(run, tile.pixels) + (run + (tile.pixels - 1) / 2) / tile.pixels) / 2
            heights: Iterable[tuple[int, float]] = [(tile.pixels, tiles * pixels / run)]
        else:
            heights = _parts(pixels, tile.pixels)
        plane = sum(
            rows * columns * self._tile_cycles(height, width)
            for height, rows in heights
            for width, columns in _parts(channels, tile.channels)
        )
        return plane * math.prod(block.values()) / (pixels * channels)

    @cached_property
    def _staging(self) -> float:
        """Cycles for each vector of input that a task stages."""
        p, lanes, prices = self.problem, self.tile.lanes, self.cpu.prices
        if not self.staged:
            return 0.0
        layout = staged_layout(p.formula, self.tile, p.source)
        reordered = layout.order[-1:] != p.source.order[-1:] and not p.gathers
        cycles = prices.copy + prices.transpose * reordered
        cycles += prices.linear_map * max(p.gathers - 1, 0)
        row = layout.shape(p.x.buffer.shape)[-1] if layout.order else 1
        if p.dot and not reordered:
            cycles, lanes = cycles / p.dot.group, lanes * p.dot.group
        return cycles * ceil_div(row, lanes) * lanes / row

    def around(self, block: dict[str, int]) -> float:
        """For staging the input of a block and finishing its results."""
        p, across, prices = self.problem, self.tile.across_channels, self.cpu.prices
        reordered = across != p.channels_last or (p.scattered and not across)
        finish = prices.linear_map * p.maps + prices.copy * bool(self.depth)
        if not p.weaves(self.tile):
            by_element = p.scattered and not (p.channels_last or p.maps)
        elif p.channels_last:
            reordered, by_element = True, any(block[a.name] < a.extent for a in p.parts.channels)
        else:
            by_element = any(block[a.name] % (p.run * p.phases) for a in p.channels[-1:])
        finish += prices.transpose * (self.tile.lanes if by_element else reordered)
        cycles = self._staging * p.x_cells(block) + finish * math.prod(block.values())
        if p.weight_stages:
            preparing = prices.linear_map * (p.weight_stages - 1) or prices.transpose
            cycles += (prices.copy + preparing) * p.weight_bytes(block) / p.sum_size
        return cycles / self.tile.lanes

    def _broken_streams(self, block: dict[str, int], channel_outer: bool) -> float:
        """For touching only some channels of a pixel, or a few pixels of a plane, at a time.

        The prefetcher cannot follow such runs, and the lines at their ends are used in part.
        """
        p, tile = self.problem, self.tile
        if not (tile.channel_axis and tile.across_channels):
            return 0.0
        if not p.channels_last:
            runs = math.prod(block.values()) / tile.pixels * (not self.depth)
            return runs * CACHE_LINE * byte_cost(p.moved_bytes(p.sizes), self.cpu)
        whole = p.sizes[tile.channel_axis]
        run = min(tile.channels, whole) if channel_outer else block[tile.channel_axis]
        if run == whole:
            return 0.0
        runs = (math.prod(block.values()) + (not self.shares_x) * p.x_cells(block)) / run
        # What one task comes back to is near; what it leaves to another is not.
        reach = block if block[tile.channel_axis] == whole else p.sizes
        return (
            runs * CACHE_LINE * byte_cost(math.prod(reach.values()) * p.result_size * 2, self.cpu)
        )

    def _traffic_inside(self, block: dict[str, int], channel_outer: bool) -> float:
        """Within a task, one operand stays in the cache while the other streams past it."""
        p, cpu, tile = self.problem, self.cpu, self.tile
        x, weights = p.x_cells(block) * p.item_size, p.weight_bytes(block)
        channel_tiles = ceil_div(block.get(tile.channel_axis or "", 1), tile.channels)
        run = math.prod(block[axis] for axis in tile.pixel_axes)
        pixel_tiles = math.prod(block[axis.name] for axis in p.pixels) // run
        pixel_tiles *= ceil_div(run, tile.pixels)
        sums = math.prod(block.values()) * p.sum_size if self.depth else 0
        beside_x = x + sums / channel_tiles

        if channel_outer:
            held = (self.depth or p.terms) * tile.channels * p.sum_size
            x_passes = (
                channel_tiles
                if self.shares_x
                else math.prod(block[a.name] for a in p.parts.channels)
            )
        else:
            held, x_passes = weights, int(self.staged)
        traffic = weights * pixel_tiles * byte_cost(held, cpu)
        traffic += (x * x_passes + 2 * sums) * byte_cost(beside_x, cpu)
        traffic += self._broken_streams(block, channel_outer) * cpu.prices.broken_run
        return traffic * (cpu.prices.new_lines if self._sums_across_lines else 1)

    @cached_property
    def _sums_across_lines(self) -> bool:
        """Whether each term reads its input from a new cache line."""
        over, guarded = self.problem.over, self.problem.guarded(self.staged)
        inner = [axis for axis in over if axis not in guarded]  # guarded loops go outside these
        over = tuple(inner) if math.prod(axis.extent for axis in inner) > WAYS else over
        steps = [abs(self.strides[axis.name] or 0) for axis in over]
        nearest = min(filter(None, steps), default=0) / (
            self.tile.dot.group if self.tile.dot else 1
        )
        return self.tile.across_channels and not self.staged and nearest > self.tile.lanes

    def scratch_bytes(self, block: dict[str, int]) -> int:
        p, tile = self.problem, self.tile
        own = block if p.weaves(tile) else block | {tile.channel_axis or "": tile.channels}
        sums = math.prod(own.values())
        staged = p.x_cells(block) * min(p.gathers or self.staged, 2)
        weights = p.weight_bytes(own) if p.weight_stages else 0
        return staged * p.item_size + sums * bool(self.depth) * p.sum_size + weights

    def task(self, block: dict[str, int], *orders: bool) -> tuple[float, bool]:
        """Cycles for a whole block once its operands are near, and the better `channel_outer`."""
        prices, is_blocked = self.cpu.prices, self.depth and not self.problem.weaves(self.tile)
        orders = orders or ((True,) if is_blocked else (True, False))
        options = ((self._traffic_inside(block, order), order) for order in orders)
        traffic, order = min(options, key=itemgetter(0))
        spilled = max(self.scratch_bytes(block) - self.cpu.l2, 0)  # goes out and comes back
        work = self.cycles(block) + self.around(block) + 2 * prices.l3_byte * spilled
        return work + traffic + prices.task, order


def kernel_cycles(
    layers: Sequence[tuple[Problem, dict[str, int]]],
    task: float,
    cpu: Cpu,
    weights_outer: bool,
    written: Problem,
) -> float:
    """Until the last thread finishes, if each task takes `task` cycles for a block of each layer.

    Threads take runs of tasks. With `weights_outer` those cover some channels of all pixels, so
    the threads divide the weights. Otherwise they divide the pixels, as most kernels around do.
    `written` is the layer with the largest result that later kernels read.
    """
    (head, start), (p, block), prices, threads = layers[0], layers[-1], cpu.prices, cpu.threads
    bands = math.prod(ceil_div(axis.extent, block[axis.name]) for axis in p.pixels)
    tasks = p.tasks(block)
    x, all_x = head.x_cells(start) * p.item_size, head.totals[0]
    weights = sum(layer.weight_bytes(own) / layer.weight_growth for layer, own in layers)
    all_weights = sum(layer.totals[1] / layer.weight_growth for layer, _ in layers)

    # From task to task, one operand is read once and the other again and again.
    if weights_outer:
        first_reads = prices.l3_byte * min(all_x * threads / (x * tasks), 1)
        task += x * max(byte_cost(all_x, cpu), first_reads)
        again = 1 - all_weights / (weights * tasks) if weights else 0
        task += weights * byte_cost(weights + x, cpu) * (1 + prices.read_again * again)
        sharers: float = min(threads, tasks // bands)
    else:
        task += x * prices.l3_byte + weights * byte_cost(all_weights + x, cpu)
        sharers = threads / min(threads, bands)
    moved = p.moved_bytes(block)
    if 2 * moved > cpu.l2 and not p.gathers:  # too much to prefetch a task ahead
        task += moved * byte_cost(moved * tasks, cpu)

    # Tasks at the far edges are smaller, though not cheaper in full proportion.
    task *= 0.75 * math.prod(p.sizes.values()) / (tasks * math.prod(block.values())) + 0.25
    # Cores do not run evenly, so on average one waits for a part of another's last task.
    forks = tasks > 1 and threads > 1
    work = (ceil_div(tasks, threads) + prices.uneven * forks) * task + prices.fork * forks
    # Lines that pass between cores, there and back.
    if forks and written.channels_last and written.pixels:
        own = min(all_x, x * tasks / threads) + 2 * written.result_bytes / threads
        if sharers > 1:
            work += own * (1 - 1 / sharers) * prices.foreign_byte
        else:
            stray = _stray(p.pixels[0], block, tasks, threads)
            work += (own * stray + head.halo * all_x) * prices.foreign_byte
    # Weights arrive from memory during the tasks that read them first.
    cold = max(all_weights / sharers, weights) * prices.memory_byte
    meanwhile = work if weights_outer else min(tasks / bands * task, work)
    return work + cold - min(cold, meanwhile) * (1 - prices.not_overlapped)


def _stray(axis: Var, block: dict[str, int], tasks: int, threads: int) -> float:
    """Of a thread's pixels, the share that an even division would give to another."""
    size = block[axis.name]
    whole, part = divmod(tasks // threads * ceil_div(axis.extent, size), tasks)
    off = abs((whole + part / tasks) * size - axis.extent / threads) + size / 2 * bool(part)
    return min(off * threads / axis.extent, 1 - 1 / threads)


def _share_true(condition: Condition) -> float:
    """How often a condition holds, if its atoms are evenly spread; 1 if counting takes long."""
    totals = [condition.slack.constant]
    for atom, factor in condition.slack.terms:
        low, high = atom.bounds
        if len(totals) * (high - low) > 1024:
            return 1.0
        totals = [total + factor * step for total in totals for step in range(low, high + 1)]
    return sum(total >= 0 for total in totals) / len(totals)
