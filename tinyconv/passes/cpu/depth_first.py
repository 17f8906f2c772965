"""Fuses chains of layers depth first, so that the values between them stay in one core's cache.

    %a = direct(%x, %v)    # task(h=4)          %a = direct(%x, %v)    # in %y, a fused tile
    %y = direct(%a, %w)    # task(h=7)    ->    %y = direct(%a, %w)    # task(h=8)

This is the pass `fuse_bands`. Each task of a chain's last layer first computes the region that it
needs of every earlier one, as with Halide's `compute_at`. That region is a *fused tile*: some
pixels or, before a depthwise layer, some channels. Tiles overlap where a window is wider than its
stride, so the traffic saved has to pay for the work repeated. A value that later kernels need too
is written whole, so its tiles must partition it. A chain may hold one fused reduction, and may end
in one that gives labels, as an argmax does.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import groupby, pairwise, product
from typing import NamedTuple

from tinyconv.cache import remembered
from tinyconv.errors import ScheduleError
from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.schedules import NO_SCHEDULES, Schedules, WrittenSchedule
from tinyconv.ir.sizes import ceil_div
from tinyconv.ir.target import Cpu
from tinyconv.ir.tiling import AnyTiling, RowTiling, Tiling
from tinyconv.passes.cpu.cost import Microkernel, byte_cost, kernel_cycles
from tinyconv.passes.cpu.fusible_chains import (
    FusibleKernel,
    FusibleLayer,
    Uses,
    find_chains,
    uses_in_chain,
)
from tinyconv.passes.cpu.problem import Block, CpuProblem
from tinyconv.passes.cpu.tiles import best_tiling, split_sizes, task_orders, tiling_of
from tinyconv.passes.graph.inlining import merge_kernels
from tinyconv.passes.graph.queries import is_reduction
from tinyconv.passes.graph.schedules import Requests

LONGEST_CHAIN = 4  # layers in one kernel
MOST_TASKS = 8  # for each thread, unless fewer would overflow the cache
LEAST_GAIN = 1.03  # A fused chain takes longer to compile, and its price is less certain.

Chain = tuple[tuple[FusibleLayer, Uses], ...]
"""The layers of one kernel, first to last, each with who else reads its result."""


class _PricedChain(NamedTuple):
    cycles: float
    tilings: list[AnyTiling | None]  # one for each layer; None keeps the one that it has


class _FusedTiles(NamedTuple):
    """What one task of a fused chain computes."""

    blocks: list[Block]  # of each layer
    bytes: int  # of the tiles that pass between the layers


def _result_bytes(layer: FusibleLayer, extents: Sequence[int]) -> int:
    return math.prod(extents) * layer.problem.result_size


def _writing_cycles(layer: FusibleLayer, cpu: Cpu) -> float:
    """Returns the cycles for a whole result to leave the cache. Its reader pays for one reading."""
    size = _result_bytes(layer, layer.shape)
    far = max(2 * byte_cost(size, cpu) - cpu.prices.l3_byte, 0)
    return size * (far + cpu.prices.written_byte) / cpu.threads


def _most_saved(layer: FusibleLayer, cpu: Cpu) -> float:
    """Returns the most cycles that fusion can save by keeping a layer's result in the cache."""
    reading = _result_bytes(layer, layer.shape) * (cpu.prices.l3_byte + cpu.prices.foreign_byte)
    return cpu.prices.fork + _writing_cycles(layer, cpu) + reading / cpu.threads


def _blocks_of_sum(kernels: Sequence[Microkernel], evenly: bool) -> Iterator[Block]:
    """Yields what a task may compute of a last layer that is a tiled sum, the largest first.

    `evenly` asks for blocks of equal size, even if that leaves each a short register tile. A fused
    reduction earlier in the chain needs those.
    """
    problem, tile, threads = kernels[-1].problem, kernels[-1].tile, kernels[-1].cpu.threads
    # Only pixels and groups are cut: tasks that cut other channels would all need the same input.
    units = dict.fromkeys(problem.pixels, 1)
    # A layer with no weights is too quick for the size of its register tile to matter.
    if problem.pixels and problem.weight:
        last = problem.pixels[-1]
        if not evenly or last.extent % tile.pixels == 0:
            units[last] = tile.pixels
    packed = [k.tile.channels for k in kernels if k.problem.weight and k.tile.across_channels]
    for axis in problem.contraction.groups:
        units[axis] = math.lcm(tile.lanes, *packed) if axis.name == tile.channel_axis else 1

    axes = [axis for axis in problem.divisible if axis in units]
    for sizes in product(*(split_sizes(axis.extent, units[axis], threads) for axis in axes)):
        yield problem.sizes | {axis.name: size for axis, size in zip(axes, sizes, strict=True)}


def _blocks_of_rows(problem: CpuProblem, threads: int) -> Iterator[Block]:
    """Yields the blocks that evenly divide the rows of a last layer that is a fused reduction."""
    axes = problem.divisible
    divisors = [
        [size for size in split_sizes(axis.extent, 1, threads) if axis.extent % size == 0]
        for axis in axes
    ]
    for sizes in product(*divisors):
        yield problem.sizes | {axis.name: size for axis, size in zip(axes, sizes, strict=True)}


def _suits(kernel: Microkernel, block: Block) -> bool:
    """Whether a block keeps whole the rows that vectors run through, and the packed weights."""
    tile, problem = kernel.tile, kernel.problem
    sizes, channels = problem.sizes, tile.channel_axis
    if not tile.across_channels and any(block[a] < sizes[a] for a in tile.pixel_axes[1:]):
        return False
    if channels and block[channels] < sizes[channels] and (problem.weight or kernel.depth):
        return block[channels] % tile.channels == 0
    return True


def _infer_tiles(chain: Chain, last_block: Block) -> _FusedTiles | None:
    """Works back from a block of the last layer to what a task computes of each earlier one.

    Returns None if some layer cannot be computed in such tiles.
    """
    last, _ = chain[-1]
    tasks = last.problem.tasks(last_block)
    tiles = {len(chain) - 1: last.result_extents(last_block)}
    blocks = [last_block]
    tile_bytes = 0
    is_disjoint = True  # whether the tiles of every layer so far lie edge to edge
    for place in reversed(range(len(chain) - 1)):
        layer, uses = chain[place]
        reader, _ = chain[place + 1]
        read = reader.input_extents(blocks[0])
        tile = read
        for later in uses.epilogues:
            tile = list(map(max, tile, tiles[later]))
        tiles[place] = tile
        covering = layer.block_for(tile)
        if covering is None:
            return None
        block, is_exact = covering
        is_disjoint &= reader.partitions_input and layer.aligns and is_exact and tile == read
        if uses.outside or layer.is_fused_reduction:  # Its tiles must then partition its result.
            if not is_disjoint or math.prod(map(ceil_div, layer.shape, tile)) != tasks:
                return None
            if layer.is_fused_reduction and tasks * math.prod(tile) != math.prod(layer.shape):
                return None  # A fused reduction cannot have a smaller last tile.
        blocks.insert(0, block)
        tile_bytes += _result_bytes(layer, tile)
    return _FusedTiles(blocks, tile_bytes)


def _microkernel(layer: FusibleLayer, later: Sequence[FusibleLayer], cpu: Cpu) -> Microkernel:
    """Returns the register tile of a layer that is fused with `later` ones: its best when alone."""
    problem = layer.problem
    tiling = best_tiling(problem, cpu).tiling
    # A tile with a halo has borders of its own. Peeling both those and the layer's padding would
    # make too much code, so the input is then staged if it can be.
    is_padded = any(axis.name in tiling.tile.pixel_axes for axis in problem.guarded(False))
    has_halo = not all(reader.partitions_input for reader in later)
    staged = tiling.staged or (is_padded and has_halo and problem.may_stage)
    return Microkernel(problem, cpu, tiling.tile, staged, tiling.depth)


def _chain_cycles(
    chain: Chain, blocks: Sequence[Block], task: float, cpu: Cpu, weights_outer: bool
) -> float:
    """Returns the cycles of a whole kernel whose sums take `task` cycles for one block of each."""
    last, _ = chain[-1]
    work = []
    for (layer, _), block in zip(chain, blocks, strict=True):
        work.append((layer.problem, block))
        vectors = math.prod(layer.result_extents(block)) / cpu.lanes(layer.problem.x.dtype)
        task += vectors * layer.epilogue_instructions * cpu.prices.epilogue
    if len(chain) > 1:
        rows = math.prod(blocks[-1][axis.name] for axis in last.problem.pixels[:-1])
        task += cpu.prices.new_row * rows
    written = [layer for layer, uses in chain[:-1] if uses.outside] + [last]
    largest = max((layer.problem for layer in written), key=lambda problem: problem.result_bytes)
    cycles = kernel_cycles(work, task, cpu, weights_outer, largest)
    return cycles + sum(_writing_cycles(layer, cpu) for layer in written)


def planned_cycles(chain: Chain, tilings: Sequence[Tiling], cpu: Cpu) -> float:
    """Returns the cycles of a kernel of tiled sums, given the tiling of each."""
    blocks = []
    task = 0.0
    for (layer, _), tiling in zip(chain, tilings, strict=True):
        block = layer.problem.sizes | dict(tiling.task)
        kernel = Microkernel(layer.problem, cpu, tiling.tile, tiling.staged, tiling.depth)
        task += kernel.task_cycles(block, tiling.channel_outer)[0]
        blocks.append(block)
    last = chain[-1][0].problem
    outermost_cut = next((axis for axis, size in tilings[-1].task if size < last.sizes[axis]), None)
    weights_outer = any(axis.name == outermost_cut for axis in last.channels)
    return _chain_cycles(chain, blocks, task, cpu, weights_outer)


@lru_cache
def _alone(layer: FusibleLayer, cpu: Cpu) -> _PricedChain:
    """Prices a layer as a kernel of its own."""
    if layer.is_fused_reduction:
        # A fused reduction's arithmetic costs the same in a chain, so it is left out of both.
        reading = layer.problem.x.buffer.bytes * cpu.prices.l3_byte / cpu.threads
        return _PricedChain(cpu.prices.fork + reading + _writing_cycles(layer, cpu), [None])
    tiling = best_tiling(layer.problem, cpu).tiling
    return _PricedChain(planned_cycles(((layer, Uses()),), [tiling], cpu), [tiling])


def _row_tiling(problem: CpuProblem, block: Block) -> RowTiling:
    """Returns the tiling of a fused reduction that ends a chain, with `block` in each task."""
    task = tuple((axis.name, block[axis.name]) for axis in problem.divisible)
    return RowTiling(math.prod(problem.sizes.values()), problem.terms, task)


@remembered
def _together(chain: Chain, cpu: Cpu) -> _PricedChain:
    """Prices a chain as one kernel, with its best fused tiles. It costs infinity if none fit."""
    best = _PricedChain(math.inf, [])
    layers = [layer for layer, _ in chain]
    last = layers[-1]
    sums = [place for place, layer in enumerate(layers) if not layer.is_fused_reduction]
    fused_reductions = len(layers) - len(sums)
    ends_in_float_rows = last.is_fused_reduction and last.problem.result in FLOATS
    if fused_reductions > 1 or ends_in_float_rows or not last.problem.divisible:
        return best
    kernels = [_microkernel(layers[place], layers[place + 1 :], cpu) for place in sums]
    if last.is_fused_reduction:
        last_blocks = _blocks_of_rows(last.problem, cpu.threads)
    else:
        last_blocks = _blocks_of_sum(kernels, evenly=fused_reductions > 0)

    @cache
    def task_cycles(kernel: Microkernel, sizes: tuple[int, ...]) -> tuple[float, bool]:
        return kernel.task_cycles(dict(zip(kernel.problem.sizes, sizes, strict=True)))

    most_tasks = math.inf
    for last_block in sorted(last_blocks, key=last.problem.tasks):
        tasks = last.problem.tasks(last_block)
        if tasks > most_tasks:
            break
        tiles = _infer_tiles(chain, last_block)
        if tiles is None:
            continue
        blocks = [tiles.blocks[place] for place in sums]
        working_set = tiles.bytes + sum(map(Microkernel.scratch_bytes, kernels, blocks))
        if 2 * working_set > cpu.l2 or not all(map(_suits, kernels, blocks)):
            continue
        # Once a tile fits the cache, much smaller ones only repeat more work.
        most_tasks = min(most_tasks, max(4 * tasks, MOST_TASKS * cpu.threads))

        priced = map(task_cycles, kernels, (tuple(block.values()) for block in blocks))
        cycles, channel_outers = zip(*priced, strict=True)
        for weights_outer in task_orders(last.problem, last_block):
            total = _chain_cycles(chain, tiles.blocks, sum(cycles), cpu, weights_outer)
            if total >= best.cycles:
                continue
            best = _PricedChain(total, [None] * len(layers))
            for n, place in enumerate(sums):
                tiling = tiling_of(kernels[n], blocks[n], channel_outers[n], weights_outer)
                best.tilings[place] = tiling
            if last.is_fused_reduction:
                best.tilings[-1] = _row_tiling(last.problem, last_block)
    return best


def _cheapest_division(
    network: Network, chain: Sequence[FusibleKernel], order: dict[str, int], cpu: Cpu
) -> list[_PricedChain]:
    """Cuts a long chain into the kernels that cost the least, by dynamic programming."""
    # The best cycles for the first n layers are at place n, and so is the last of their kernels.
    cycles = [0.0]
    last_kernels = [_PricedChain(0.0, [])]
    for end in range(1, len(chain) + 1):
        alone = _alone(chain[end - 1].layer, cpu)
        cycles.append(cycles[-1] + alone.cycles)
        last_kernels.append(alone)
        for start in reversed(range(max(end - LONGEST_CHAIN, 0), end - 1)):
            uses = uses_in_chain(network, chain[start:end], order)
            if uses is None:
                continue
            layers = [member.layer for member in chain[start:end]]
            apart = sum(_alone(layer, cpu).cycles for layer in layers)
            at_best = apart - sum(_most_saved(layer, cpu) for layer in layers[:-1])
            if apart < LEAST_GAIN * at_best:
                break
            fused = _together(tuple(zip(layers, uses, strict=True)), cpu)
            if fused.cycles > apart:
                break  # A longer chain would only be held back by this part.
            total = cycles[start] + fused.cycles * LEAST_GAIN
            if total < cycles[end]:
                cycles[end] = total
                last_kernels[end] = fused
    division, end = [], len(chain)
    while end:
        division.append(last_kernels[end])
        end -= len(last_kernels[end].tilings)
    return division[::-1]


def _sum_of(network: Network, member: FusibleKernel) -> Node:
    return next(filter(is_reduction, network.kernels[member.kernel]))


def _written_chains(network: Network, order: dict[str, int]) -> Iterator[list[FusibleKernel]]:
    """Yields the chains that the steps `fuse_tiles` ask for, having checked that they are such."""
    written = (n.tiling.steps for n in network.nodes if isinstance(n.tiling, WrittenSchedule))
    wanted = [s[1:] for steps in dict.fromkeys(written) for s in steps if s[0] == "fuse_tiles"]
    chains = find_chains(network, 0) if wanted else []
    taken: set[str] = set()
    for sums in dict.fromkeys(wanted):
        members = [m for chain in chains for m in chain if _sum_of(network, m).name in sums]
        is_chain = tuple(_sum_of(network, m).name for m in members) == sums and len(sums) > 1
        is_chain &= all(b.source == a.kernel and b.readers for a, b in pairwise(members))
        if not is_chain or taken.intersection(sums) or not uses_in_chain(network, members, order):
            raise ScheduleError(
                f"fuse_tiles(): {list(sums)} must be the sums of layers that each read the one "
                "before, with no other reader that one kernel could not serve"
            )
        tilings = {_sum_of(network, m).tiling for m in members if not m.layer.is_fused_reduction}
        owners = {t.steps if isinstance(t, WrittenSchedule) else None for t in tilings}
        if len(owners) != 1 or None in owners:
            raise ScheduleError(f"fuse_tiles(): this one schedule must select each of {list(sums)}")
        taken.update(sums)
        yield members


def _free_chains(
    network: Network, cpu: Cpu, requests: Requests, taken: Container[str]
) -> Iterator[list[FusibleKernel]]:
    """Yields the network's chains, cut wherever a user or the tuner has scheduled a kernel."""

    def is_free(member: FusibleKernel) -> bool:
        total = _sum_of(network, member)
        is_scheduled = isinstance(total.tiling, WrittenSchedule) or requests.tiling(total)
        return not is_scheduled and member.kernel not in taken

    for chain in find_chains(network, cpu.l1):
        for free, members in groupby(chain, is_free):
            if free:
                yield list(members)


def fuse_bands(network: Network, cpu: Cpu, schedules: Schedules = NO_SCHEDULES) -> Network:
    """Merges the chains that schedules ask for, and any others that should then run faster.

    The planner tiles its own chains anew.
    """
    nodes = dict(network.by_name)
    order = {name: place for place, name in enumerate(network.kernels)}
    fused = list(_written_chains(network, order))
    taken = {member.kernel for chain in fused for member in chain}
    for chain in _free_chains(network, cpu, Requests(schedules), taken):
        members = iter(chain)
        for _, tilings in _cheapest_division(network, chain, order, cpu):
            fused.append([next(members) for _ in tilings])
            for member, tiling in zip(fused[-1], tilings, strict=True):
                total = _sum_of(network, member)
                nodes[total.name] = replace(total, tiling=tiling or total.tiling)
    merged_into = {}
    for *earlier, last in fused:
        for member in earlier:
            nodes[member.kernel] = replace(nodes[member.kernel], is_fused_tile=True)
            merged_into[member.kernel] = last.kernel
    return merge_kernels(replace(network, nodes=tuple(nodes.values())), merged_into)
