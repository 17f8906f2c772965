"""Runs a chain of layers band by band, where the values between them would leave the cache.

    %a = direct(%x, %v)    # task(h=4)          %a = direct(%x, %v)    # in %y, a band
    %y = direct(%a, %w)    # task(h=7)    ->    %y = direct(%a, %w)    # task(h=8)

Each task of the last layer first computes the box that it needs of every earlier one. Boxes overlap
where a kernel is wider than its stride, so the traffic saved has to pay for the work repeated.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from tinyconv.cache import remembered
from tinyconv.ir import ops
from tinyconv.ir.contraction import Contraction
from tinyconv.ir.expr import Load
from tinyconv.ir.formula import Formula
from tinyconv.ir.frozen import frozen
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import Var
from tinyconv.ir.target import Cpu
from tinyconv.ir.tiling import Tiling
from tinyconv.passes.cpu.cost import L3_BYTE, Microkernel, byte_cost
from tinyconv.passes.cpu.problem import Problem, describe
from tinyconv.passes.cpu.tiles import best_tiling, cuts
from tinyconv.passes.graph.fusion import is_reduction, is_staged, merge_kernels, roles

LONGEST_CHAIN = 3
NEW_ROW = 200  # cycles; each row of a band is a stream of its own to and from memory

Block = dict[str, int]


@frozen
class _Layer:
    """A kernel with one reduction. `reads` lead back from its sum to the layer before."""

    problem: Problem
    reads: tuple[Formula, ...]

    def input_box(self, block: Block) -> list[int]:
        sizes = list(block.values())
        for formula in self.reads:
            inputs = _inputs(formula)
            smaller = {a: Var(a.name, size) for a, size in zip(formula.axes, sizes, strict=True)}
            spans = [[i.substitute(smaller).bounds for i in x.indices] for x in inputs]
            sizes = [
                min(max(high for _, high in axis) - min(low for low, _ in axis) + 1, whole)
                for *axis, whole in zip(*spans, inputs[0].buffer.shape, strict=True)
            ]
        return sizes

    @property
    def has_window(self) -> bool:
        """Whether one pixel of its result reads more than one, or may read padding."""
        p = self.problem
        box = self.input_box(p.sizes | {axis.name: 1 for axis in p.pixels})
        return math.prod(box[2:]) > 1 or bool(p.guarded(False))

    def block_for(self, box: Sequence[int]) -> Block:
        """All channels of the pixels in a box of the result."""
        first, *_ = names = list(self.problem.sizes)
        positions = names[len(names) - len(box) + 2 :]
        return self.problem.sizes | dict(zip([first, *positions], [box[0], *box[2:]], strict=True))


def _inputs(formula: Formula) -> Sequence[Load]:
    return formula.reads(Contraction(formula).input.buffer.name)


def _bands(last: Microkernel) -> Iterator[Block]:
    p, tile = last.problem, last.tile
    sizes = (
        cuts(axis.extent, tile.pixels if axis is p.pixels[-1] else 1, last.cpu.threads)
        for axis in p.pixels
    )
    for band in product(*sizes):
        yield p.sizes | {axis.name: size for axis, size in zip(p.pixels, band, strict=True)}


def _needs_whole_rows(kernel: Microkernel, block: Block) -> bool:
    """Whether vectors run on from row to row, though the block has only a part of each."""
    later = () if kernel.tile.across_channels else kernel.tile.pixel_axes[1:]
    return any(block[axis] < kernel.problem.sizes[axis] for axis in later)


def _in_band(layers: Sequence[_Layer], tiling: Tiling) -> Tiling:
    """A box with a halo has borders of its own, and peeling those and padding too is too much."""
    padded = any(v.name in tiling.tile.pixel_axes for v in layers[0].problem.guarded(False))
    haloed = any(layer.has_window for layer in layers[1:])
    return replace(tiling, staged=True) if padded and haloed else tiling


@remembered
def _best(chain: tuple[_Layer, ...], cpu: Cpu) -> tuple[float, list[Tiling]]:
    """The cycles that a chain takes as one kernel, and the tilings of its layers."""
    cycles, tilings = zip(*(best_tiling(layer.problem, cpu) for layer in chain), strict=True)
    written = math.prod(chain[-1].problem.sizes.values()) * chain[-1].problem.item_size
    # A tiling's cycles count one reading from the third cache.
    handover = written * max(2 * byte_cost(written, cpu) - L3_BYTE, 0) / cpu.threads
    if len(chain) == 1:
        return cycles[0] + handover, list(tilings)

    tilings = tuple(_in_band(chain[number:], tiling) for number, tiling in enumerate(tilings))
    kernels = [
        Microkernel(layer.problem, cpu, tiling.tile, tiling.staged, tiling.depth)
        for layer, tiling in zip(chain, tilings, strict=True)
    ]
    weights = sum(k.problem.weight_bytes(k.problem.sizes) for k in kernels)
    best: tuple[float, list[Tiling]] = math.inf, []
    for band in _bands(kernels[-1]):
        blocks, held = [band], weights
        for reader, writer in zip(chain[:0:-1], chain[-2::-1], strict=True):
            blocks.insert(0, writer.block_for(box := reader.input_box(blocks[0])))
            held += math.prod(box) * reader.problem.item_size
        held += sum(k.scratch_bytes(block) for k, block in zip(kernels, blocks, strict=True))
        if 2 * held > cpu.l2 or any(map(_needs_whole_rows, kernels, blocks)):
            continue
        orders = [k.best_order(block) for k, block in zip(kernels, blocks, strict=True)]
        task = sum(map(Microkernel.task, kernels, blocks, orders))
        task += kernels[0].problem.x_cells(blocks[0]) * kernels[0].problem.item_size * L3_BYTE
        task += NEW_ROW * math.prod(band[axis.name] for axis in chain[-1].problem.pixels[:-1])
        if (total := kernels[-1].over_threads(band, task, weights) + handover) < best[0]:
            best = total, list(map(_with_task, tilings, blocks, orders))
    return best


def _with_task(tiling: Tiling, block: Block, channel_outer: bool) -> Tiling:
    task = tuple((axis, block[axis]) for axis, _ in tiling.task)
    return replace(tiling, task=task, channel_outer=channel_outer)


def _only_sum(members: Sequence[Node]) -> Node | None:
    """A kernel's reduction, if that is all that it assembles its result from."""
    sums = list(filter(is_reduction, members))
    pieces = (op.gaps + len(op.pieces) for n in members if isinstance(op := n.op, ops.Assemble))
    return sums[0] if len(sums) == 1 and max(pieces, default=1) == 1 else None


def _writes_pixels_in_place(problem: Problem, result: Node) -> bool:
    """Whether a box of the result's pixels is the same box of the sum's."""
    shape, sizes = result.type.shape, list(problem.sizes.values())
    same = len(shape) > 2 and sizes[:1] + sizes[2 - len(shape) :] == [shape[0], *shape[2:]]
    return same and not (problem.scattered or problem.maps)


def _chains(network: Network, cpu: Cpu) -> list[list[tuple[Node, _Layer]]]:
    """The longest runs of sums in which each is the only reader of the one before."""
    chains: dict[str, list[tuple[Node, _Layer]]] = {}
    for name, members in network.kernels.items():
        if (total := _only_sum(members)) is None or name in network.row_kernels:
            continue
        reads, source = [], total
        while source is total or is_staged(source):
            reads.append(network.formula(source))
            source = network[roles(source)[_inputs(reads[-1])[0].buffer.name]]
        layer = _Layer(describe(network, total), tuple(reads))
        follows = (
            source.name in chains
            and network.is_private(source)
            and network.readers(source)[0].inputs.count(source.name) == 1
            and source.type.size * layer.problem.item_size > cpu.l2 * cpu.threads // 2
            and _writes_pixels_in_place(chains[source.name][-1][1].problem, source)
        )
        chains[name] = [*(chains.pop(source.name) if follows else []), (total, layer)]
    return list(chains.values())


def _divide(layers: tuple[_Layer, ...], cpu: Cpu) -> list[list[Tiling]]:
    """The cheapest way to cut a run into kernels."""
    best: list[tuple[float, list[list[Tiling]]]] = [(0.0, [])]
    for end in range(1, len(layers) + 1):
        starts = range(max(end - LONGEST_CHAIN, 0), end)
        options = ((best[start], _best(layers[start:end], cpu)) for start in starts)
        totals = ((a + b, [*earlier, last]) for (a, earlier), (b, last) in options)
        best.append(min(totals, key=lambda option: option[0]))
    return best[-1][1]


def fuse_bands(network: Network, cpu: Cpu) -> Network:
    nodes, merged = dict(network.by_name), {}
    for chain in _chains(network, cpu):
        sums = iter(total for total, _ in chain)
        for tilings in _divide(tuple(layer for _, layer in chain), cpu):
            fused = [replace(next(sums), tiling=tiling) for tiling in tilings]
            nodes |= {total.name: total for total in fused}
            for total in fused[:-1]:
                assert total.kernel and fused[-1].kernel
                nodes[total.kernel] = replace(nodes[total.kernel], banded=True)
                merged[total.kernel] = fused[-1].kernel
    return merge_kernels(replace(network, nodes=tuple(nodes.values())), merged)
