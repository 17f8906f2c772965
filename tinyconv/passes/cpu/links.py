"""Finds runs of kernels that could be one, and follows a box of pixels back through each."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from tinyconv.ir import ops
from tinyconv.ir.binding import at_size_hints
from tinyconv.ir.contraction import Contraction
from tinyconv.ir.expr import Apply, subexpressions
from tinyconv.ir.formula import Formula
from tinyconv.ir.frozen import cached_property, frozen
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import Var, index
from tinyconv.ir.loops import accesses
from tinyconv.ir.sizes import is_dynamic, size_hint
from tinyconv.ir.types import Shape
from tinyconv.passes.cpu.problem import Problem, Reach, describe
from tinyconv.passes.graph.fusion import (
    is_inlined,
    is_reduction,
    is_safeguard,
    is_staged,
    pointwise_operands,
    roles,
)
from tinyconv.passes.loop.placement import counted_by
from tinyconv.passes.loop.rows import find_rows
from tinyconv.passes.loop.strides import main_load
from tinyconv.passes.lowering import kernel_operands, lower_kernel

CHEAP, POLYNOMIAL = ("add", "sub", "mul", "max", "min", "if_positive", "abs"), 12  # instructions

Block = dict[str, int]


@frozen
class Layer:
    """A kernel with one sum, or one of rows, whose `problem` then only says what each row reads."""

    problem: Problem
    is_rows: bool
    gathers: tuple[Formula, ...]  # lead back from the sum to the layer before
    shape: Shape  # of the result
    counters: tuple[tuple[Var, int] | None, ...]  # as `counted_by` gives for each of its axes
    finishing: int = 0  # roughly, the instructions of its epilogue
    fills: bool = True  # whether `partitions_input` could hold at all sizes, if it does at these
    aligns: bool = True  # whether a box can start anywhere on an open axis

    @cached_property
    def _reaches(self) -> list[tuple[list[str], Reach, Shape]]:
        found = []
        for formula in (self.problem.formula, *self.gathers):
            reads = formula.reads((x := Contraction(formula).input.buffer).name)
            found.append(([axis.name for axis in formula.axes], Reach.of(formula, reads), x.shape))
        return found

    def input_box(self, block: Block) -> list[int]:
        box = list(block.values())
        for names, reach, whole in self._reaches:
            box = list(map(min, reach.box(dict(zip(names, box, strict=True))), whole))
        return box

    def result_box(self, block: Block) -> list[int]:
        axes = zip(self.shape, self.counters, strict=True)
        return [min(block[c[0].name] * c[1], whole) if c else whole for whole, c in axes]

    def block_for(self, box: Sequence[int]) -> tuple[Block, bool] | None:
        """What computes a box of the result, and whether it computes no more than that."""
        block, is_exact = dict(self.problem.sizes), True
        for cells, whole, counter in zip(box, self.shape, self.counters, strict=True):
            if cells < whole:
                if not counter:
                    return None
                axis, unit = counter
                is_exact &= cells % unit == 0
                steps = (cells + 2 * unit - 2) // unit if cells % unit else cells // unit
                block[axis.name] = min(steps, axis.extent)
        return block, is_exact

    @cached_property
    def partitions_input(self) -> bool:
        """Whether blocks that lie edge to edge read boxes that do, and leave nothing out."""
        p = self.problem
        steps = math.prod(axis.extent for axis in p.formula.axes if axis in p.x.variables)
        cells = p.x_cells(dict.fromkeys(p.sizes, 1))
        is_filled = [i.bounds for i in p.x.indices] == [(0, size - 1) for size in p.x.buffer.shape]
        is_forward = all(type(a) is Var and f > 0 for i in p.x.indices for a, f in i.terms)
        return (
            self.fills
            and is_filled
            and is_forward
            and steps * cells == p.x.buffer.size
            and not self.gathers
        )


class Link(NamedTuple):
    layer: Layer
    kernel: str
    source: str  # the value that its input comes from
    readers: frozenset[str]  # the nodes that read that as its input


def _rows_link(network: Network, members: Sequence[Node]) -> Link | None:
    if any(x.type.is_dynamic for node in members for x in (node, *network.operands(node))):
        return None
    kernel, result = lower_kernel(network, members, "trial"), members[-1]
    if len(network.written_by(members)) > 1 or not (found := find_rows(kernel)):
        return None
    rows, sweeps = found
    x, y = main_load(sweeps[0].store.value, sweeps[-1].store.target), sweeps[-1].store.target
    if x.buffer == y.buffer:
        return None
    source = network[kernel_operands(members)[kernel.parameters.index(x.buffer)]]
    reads = {a.indices for _, store in sweeps for a in accesses((store,)) if a.buffer == x.buffer}
    at, columns = [], []
    for dim, size in enumerate(source.type.shape):
        position, *others = {read[source.type.layout.order.index(dim)] for read in reads}
        is_row = not others and position.variable in rows
        columns += [] if is_row else [Var(f"k{dim}", size)]
        at.append(position if is_row else index(columns[-1]))
    written = [y.indices[result.type.layout.order.index(dim)] for dim in range(len(y.indices))]
    if {*map(index, rows)} - ({*at} & {*written}):
        return None
    formula = Formula(tuple(rows), source.type.logical("x")[*at], tuple(columns), "add")
    problem = Problem(
        formula, source.type.layout, 0, False, 0, (), False, False, result=result.type.dtype
    )
    counters = tuple((var, 1) if (var := i.variable) and var in rows else None for i in written)
    layer = Layer(problem, True, (), result.type.shape, counters)
    return Link(layer, result.name, source.name, frozenset(node.name for node in members))


def _sum_link(network: Network, members: Sequence[Node]) -> Link | None:
    sums, result = list(filter(is_reduction, members)), members[-1]
    assembles = [node.op for node in members if isinstance(node.op, ops.InsertSlices)]
    if len(sums) != 1 or any(op.gaps or len(op.pieces) > 1 for op in assembles):
        return None
    reader, gathers, problem = sums[0], [], describe(network, sums[0])
    source = network[roles(reader)[problem.x.buffer.name]]
    while is_staged(source):
        gathers.append(formula := network.formula(reader := source))
        source = network[roles(reader)[Contraction(formula).input.buffer.name]]
    axes = (formula := network.formula(sums[0])).axes
    if (
        problem.weight_stages
        or problem.open.sum
        or any(axis.name in problem.open.axes for axis in problem.channels)
    ):
        return None
    piece = assembles[-1].pieces[0] if assembles else ops.SliceMap(axes, tuple(map(index, axes)))
    own = dict(zip(piece.axes, axes, strict=True)) if len(assembles) < 2 else {}
    found = [counted_by(piece.at, dim) for dim in range(len(piece.at))]
    divisible = {axis.name for axis in problem.divisible}
    counters = ((own[c[0]], c[1]) if c and c[0] in own else None for c in found)
    known = tuple(c if c and c[0].name in divisible else None for c in counters)
    epilogue = (n for n in members if is_inlined(n) and not is_safeguard(n))
    parts = (e for n in epilogue for e in subexpressions(network.formula(n).value))
    finishing = sum(1 if e.function in CHEAP else POLYNOMIAL for e in parts if isinstance(e, Apply))
    layer = Layer(problem, False, tuple(gathers), result.type.shape, known, finishing)
    if network.is_dynamic:
        x, sizes = Contraction(formula).input, zip(found, result.type.shape, strict=True)
        fills = [i.bounds for i in x.indices] == [(0, size - 1) for size in x.buffer.shape]
        aligns = all(c and c[1] == 1 and c[0].extent == n for c, n in sizes if is_dynamic(n))
        layer = replace(at_size_hints(layer), fills=fills, aligns=aligns)
    readers = [reader.name] if reader.inputs.count(source.name) == 1 else []
    return Link(layer, result.name, source.name, frozenset(readers))


def find_runs(network: Network, least_bytes: int) -> list[list[Link]]:
    """The longest runs in which each kernel's input is the result of the one before."""
    runs: dict[str, list[Link]] = {}
    rows = network.row_kernels
    for name, members in network.kernels.items():
        if link := (_rows_link if name in rows else _sum_link)(network, members):
            follows = link.readers and size_hint(network[link.source].type.bytes) >= least_bytes
            runs[name] = [*(runs.pop(link.source, []) if follows else []), link]
    return list(runs.values())


@frozen
class Uses:
    """Who needs a layer's result, besides the next layer of its chain."""

    outside: bool = False
    epilogues: tuple[int, ...] = ()  # the places in the chain of those that add it, or the like


def uses(network: Network, chain: Sequence[Link], order: dict[str, int]) -> list[Uses] | None:
    """None if one kernel cannot serve them all. `order` numbers the kernels."""
    places, found = {link.kernel: place for place, link in enumerate(chain)}, []
    for link, following in pairwise(chain):
        outside, epilogues = link.kernel in network.results, []
        for reader in network.readers(network[link.kernel]):
            if not reader.kernel:  # a stream's queue
                return None
            if reader.name in following.readers:
                continue
            if reader.kernel not in places:
                outside = True
                if order[reader.kernel] < order[chain[-1].kernel]:
                    return None
            elif _is_in_epilogue(network, reader, link.kernel):
                epilogues.append(places[reader.kernel])
            else:
                return None
        if outside and epilogues:
            return None
        found.append(Uses(outside, tuple(epilogues)))
    return [*found, Uses()]


def _is_in_epilogue(network: Network, reader: Node, name: str) -> bool:
    assert reader.kernel
    is_after = not is_staged(reader) and reader.kernel not in network.row_kernels
    is_alike = reader.type.shape == network[reader.kernel].type.shape
    return is_after and is_alike and name in pointwise_operands(network, reader)
