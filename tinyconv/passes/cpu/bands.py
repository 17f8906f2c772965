"""Runs a chain of layers band by band, so that the values between them stay with one core.

    %a = direct(%x, %v)    # task(h=4)          %a = direct(%x, %v)    # in %y, a band
    %y = direct(%a, %w)    # task(h=7)    ->    %y = direct(%a, %w)    # task(h=8)

Each task of the last layer first computes the box that it needs of every earlier one: some pixels
or, before a depthwise layer, some channels. Boxes overlap where a kernel is wider than its stride,
so the traffic saved has to pay for the work repeated. A value that later kernels need too is
written whole, which takes boxes that lie edge to edge. A chain may end in rows that give labels,
as an argmax does.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import groupby, product

from tinyconv.cache import remembered
from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.graph import Network
from tinyconv.ir.index import ceil_div
from tinyconv.ir.target import Cpu
from tinyconv.ir.tiling import AnyTiling, RowTiling, Steps, Tiling
from tinyconv.passes.cpu.cost import Microkernel, byte_cost, kernel_cycles
from tinyconv.passes.cpu.links import Block, Layer, Link, Uses, find_runs, uses
from tinyconv.passes.cpu.problem import Problem
from tinyconv.passes.cpu.tiles import best_tiling, cuts, task_orders, tiling_of
from tinyconv.passes.graph.fusion import is_reduction, merge_kernels
from tinyconv.passes.loop.tree import axis_of

LONGEST_CHAIN = 4
MOST_TASKS = 8  # for each thread, unless fewer would overflow the cache
LEAST_GAIN = 1.03  # a chain takes longer to compile, and its price is less certain

Chain = tuple[tuple[Layer, Uses], ...]
Priced = tuple[float, list[AnyTiling | None]]  # cycles, and a tiling for each layer but one of rows


def _bytes(layer: Layer, box: Sequence[int]) -> int:
    return math.prod(box) * layer.problem.result_size


def _writing(layer: Layer, cpu: Cpu) -> float:
    """Cycles for a whole result to leave the cache. Its reader pays for one reading."""
    size = _bytes(layer, layer.shape)
    far = max(2 * byte_cost(size, cpu) - cpu.prices.l3_byte, 0)
    return size * (far + cpu.prices.written_byte) / cpu.threads


def _handover(layer: Layer, cpu: Cpu) -> float:
    """The most that a chain can save by keeping a result to itself."""
    reading = _bytes(layer, layer.shape) * (cpu.prices.l3_byte + cpu.prices.foreign_byte)
    return cpu.prices.fork + _writing(layer, cpu) + reading / cpu.threads


def _bands(kernels: Sequence[Microkernel], evenly: bool) -> Iterator[Block]:
    """What a task of the last layer may compute, the largest first."""
    p, tile, threads = kernels[-1].problem, kernels[-1].tile, kernels[-1].cpu.threads
    units = {axis: tile.pixels if axis is p.pixels[-1] else 1 for axis in p.pixels}
    if evenly:  # as a kernel of rows needs, even if that leaves each band a short tile
        units = {axis: 1 if axis.extent % unit else unit for axis, unit in units.items()}
    for axis in set(p.parts.groups) & set(p.divisible):
        packed = (k.tile.channels for k in kernels if k.problem.weight and k.tile.across_channels)
        units[axis] = math.lcm(tile.lanes, *packed) if axis.name == tile.channel_axis else 1
    axes = [axis for axis in p.divisible if axis in units]
    # A layer with no weights is too quick for the size of its tile to matter.
    sizes = (cuts(a.extent, units[a] if p.weight or a in p.channels else 1, threads) for a in axes)
    for band in product(*sizes):
        yield p.sizes | {axis.name: size for axis, size in zip(axes, band, strict=True)}


def _even_bands(p: Problem, threads: int) -> Iterator[Block]:
    """For a last layer of rows."""
    sizes = ([n for n in cuts(a.extent, 1, threads) if a.extent % n == 0] for a in p.divisible)
    for band in product(*sizes):
        yield p.sizes | {axis.name: size for axis, size in zip(p.divisible, band, strict=True)}


def _suits(kernel: Microkernel, block: Block) -> bool:
    """Whether the block keeps whole the rows that vectors run through, and the packed weights."""
    tile, p = kernel.tile, kernel.problem
    cut = {axis for axis, size in p.sizes.items() if block[axis] < size}
    if not tile.across_channels and cut.intersection(tile.pixel_axes[1:]):
        return False
    is_blocked = tile.channel_axis in cut and bool(p.weight or kernel.depth)
    return not (is_blocked and block[tile.channel_axis or ""] % tile.channels)


def _blocks(chain: Chain, band: Block) -> tuple[list[Block], int] | None:
    """What each layer computes for a band of the last, and the bytes of the boxes between."""
    last = chain[-1][0]
    tasks = last.problem.tasks(band)
    boxes = {len(chain) - 1: last.result_box(band)}
    blocks, held, abut = [band], 0, True
    for place in reversed(range(len(chain) - 1)):
        (layer, used), reader = chain[place], chain[place + 1][0]
        wanted = [reader.input_box(blocks[0]), *(boxes[later] for later in used.epilogues)]
        box = boxes[place] = [max(sizes) for sizes in zip(*wanted, strict=True)]
        if not (found := layer.block_for(box)):
            return None
        abut &= reader.partitions_input and layer.aligns and found[1] and box == wanted[0]
        count = math.prod(map(ceil_div, layer.shape, box))
        is_even = count * math.prod(box) == math.prod(layer.shape)
        if (used.outside or layer.is_rows) and not (abut and count == tasks):
            return None
        if layer.is_rows and not is_even:
            return None
        blocks.insert(0, found[0])
        held += _bytes(layer, box)
    return blocks, held


def _microkernel(layers: Sequence[Layer], cpu: Cpu) -> Microkernel:
    """A box with a halo has borders of its own, and peeling those and padding too is too much."""
    p = layers[0].problem
    tiling = best_tiling(p, cpu)[1]
    padded = any(axis.name in tiling.tile.pixel_axes for axis in p.guarded(False))
    haloed = not all(layer.partitions_input for layer in layers[1:])
    return Microkernel(p, cpu, tiling.tile, tiling.staged or (padded and haloed), tiling.depth)


def price(
    chain: Chain, blocks: Sequence[Block], task: float, cpu: Cpu, weights_outer: bool
) -> float:
    """Cycles for a kernel whose sums take `task` cycles for a block of each."""
    work = [(layer.problem, block) for (layer, _), block in zip(chain, blocks, strict=True)]
    for (layer, _), block in zip(chain, blocks, strict=True):
        cells = math.prod(layer.result_box(block)) / cpu.lanes(layer.problem.x.dtype)
        task += cells * layer.finishing * cpu.prices.epilogue
    if len(chain) > 1:
        task += cpu.prices.new_row * math.prod(blocks[-1][a.name] for a in work[-1][0].pixels[:-1])
    written = [layer for layer, used in chain[:-1] if used.outside] + [chain[-1][0]]
    largest = max((layer.problem for layer in written), key=lambda p: p.result_bytes)
    cycles = kernel_cycles(work, task, cpu, weights_outer, largest)
    return cycles + sum(_writing(layer, cpu) for layer in written)


def given_price(chain: Chain, tilings: Sequence[Tiling], cpu: Cpu) -> float:
    """For a kernel of sums that has been planned."""
    blocks, task = [], 0.0
    for (layer, _), t in zip(chain, tilings, strict=True):
        blocks.append((p := layer.problem).sizes | dict(t.task))
        task += Microkernel(p, cpu, t.tile, t.staged, t.depth).task(blocks[-1], t.channel_outer)[0]
    cut = next((axis for axis, size in t.task if size < p.sizes[axis]), None)
    return price(chain, blocks, task, cpu, any(axis.name == cut for axis in p.channels))


@lru_cache
def _alone(layer: Layer, cpu: Cpu) -> Priced:
    if layer.is_rows:  # its arithmetic costs the same in a chain
        reading = layer.problem.x.buffer.bytes * cpu.prices.l3_byte / cpu.threads
        return cpu.prices.fork + reading + _writing(layer, cpu), [None]
    tiling = best_tiling(layer.problem, cpu)[1]
    return given_price(((layer, Uses()),), [tiling], cpu), [tiling]


@remembered
def _together(chain: Chain, cpu: Cpu) -> Priced:
    layers, best = [layer for layer, _ in chain], (math.inf, list[AnyTiling | None]())
    p, last = layers[-1].problem, layers[-1]
    if (last.is_rows and p.result in FLOATS) or sum(layer.is_rows for layer in layers) > 1:
        return best
    sums = [place for place, layer in enumerate(layers) if not layer.is_rows]
    kernels = [_microkernel(layers[place:], cpu) for place in sums]
    bands = (
        _even_bands(p, cpu.threads) if last.is_rows else _bands(kernels, len(sums) < len(layers))
    )

    @cache
    def task_of(kernel: Microkernel, sizes: tuple[int, ...]) -> tuple[float, bool]:
        return kernel.task(dict(zip(kernel.problem.sizes, sizes, strict=True)))

    most = math.inf
    counted = ((p.tasks(band), band) for band in bands)
    for tasks, band in sorted(counted, key=lambda option: option[0]):
        if tasks > most:
            break
        if not (p.divisible and (found := _blocks(chain, band))):
            continue
        blocks, held = [found[0][place] for place in sums], found[1]
        held += sum(map(Microkernel.scratch_bytes, kernels, blocks))
        if 2 * held > cpu.l2 or not all(map(_suits, kernels, blocks)):
            continue
        most = min(most, max(4 * tasks, MOST_TASKS * cpu.threads))
        own = map(task_of, kernels, (tuple(block.values()) for block in blocks))
        cycles, orders = zip(*own, strict=True)
        for weights_outer in task_orders(p, band):
            if (total := price(chain, found[0], sum(cycles), cpu, weights_outer)) < best[0]:
                tilings = map(tiling_of, kernels, blocks, orders, [weights_outer] * len(kernels))
                best = total, [None if layer.is_rows else next(tilings) for layer in layers]
                if last.is_rows:
                    task = tuple((axis_of(a.name), band[a.name]) for a in p.divisible)
                    best[1][-1] = RowTiling(p.tasks(dict.fromkeys(band, 1)), p.terms, task)
    return best


def _divide(
    network: Network, run: Sequence[Link], order: dict[str, int], cpu: Cpu
) -> list[list[AnyTiling | None]]:
    """The cheapest way to cut a run into kernels."""
    best: list[tuple[float, list[list[AnyTiling | None]]]] = [(0.0, [])]
    for end, link in enumerate(run, 1):
        cycles, tilings = _alone(link.layer, cpu)
        best.append((best[-1][0] + cycles, [*best[-1][1], tilings]))
        for start in reversed(range(max(end - LONGEST_CHAIN, 0), end - 1)):
            if (used := uses(network, links := run[start:end], order)) is None:
                continue
            apart = sum(_alone(x.layer, cpu)[0] for x in links)
            if apart < LEAST_GAIN * (apart - sum(_handover(x.layer, cpu) for x in links[:-1])):
                break
            cycles, tilings = _together(
                tuple(zip((x.layer for x in links), used, strict=True)), cpu
            )
            if cycles > apart:
                break  # a longer chain would only be held back by this part
            if (total := best[start][0] + cycles * LEAST_GAIN) < best[end][0]:
                best[end] = total, [*best[start][1], tilings]
    return best[-1][1]


def _free_runs(network: Network, cpu: Cpu, decided: Container[str]) -> Iterator[list[Link]]:
    def is_free(link: Link) -> bool:
        members = network.kernels[link.kernel]
        return not any(n.name in decided or isinstance(n.tiling, Steps) for n in members)

    for run in find_runs(network, cpu.l1):
        yield from (list(links) for free, links in groupby(run, is_free) if free)


def fuse_bands(network: Network, cpu: Cpu, decided: Container[str] = ()) -> Network:
    """The `decided` sums keep their tilings, and so their own kernels."""
    nodes, merged = dict(network.by_name), {}
    order = {name: place for place, name in enumerate(network.kernels)}
    for run in _free_runs(network, cpu, decided):
        links = iter(run)
        for tilings in _divide(network, run, order, cpu):
            *earlier, last = names = [next(links).kernel for _ in tilings]
            for name, tiling in zip(names, tilings, strict=True):
                total = next(filter(is_reduction, network.kernels[name]))
                nodes[total.name] = replace(total, tiling=tiling or total.tiling)
            for name in earlier:
                nodes[name], merged[name] = replace(nodes[name], banded=True), last
    return merge_kernels(replace(network, nodes=tuple(nodes.values())), merged)
