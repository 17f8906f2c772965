"""Finds the chains of kernels that depth-first fusion could merge, and describes each kernel to it.

A kernel can join a chain if it holds one tiled sum, or is a fused reduction such as a norm. Its
`FusibleLayer` maps between the three shapes that bounds inference passes back along a chain:

    a tile of the result  --block_for-->  a block of sums  --input_extents-->  a tile of the input
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from tinyconv.ir import ops
from tinyconv.ir.binding import at_size_hints
from tinyconv.ir.contraction import Contraction
from tinyconv.ir.expr import Apply, Load, subexpressions
from tinyconv.ir.footprint import BlockFootprint
from tinyconv.ir.formula import Axes, Formula
from tinyconv.ir.frozen import cached_property, frozen
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import Var, index
from tinyconv.ir.loops import accesses
from tinyconv.ir.scalar_functions import SCALAR_FUNCTIONS
from tinyconv.ir.sizes import is_dynamic, size_hint
from tinyconv.ir.types import Shape
from tinyconv.passes.cpu.problem import Block, CpuProblem, describe_reduction
from tinyconv.passes.graph.queries import (
    is_inlined,
    is_reduction,
    is_safeguard,
    is_staged,
    pointwise_operands,
    roles,
)
from tinyconv.passes.loop.placement import counted_by
from tinyconv.passes.loop.row_sweeps import find_rows, with_plain_totals
from tinyconv.passes.loop.strides import main_load
from tinyconv.passes.lowering.kernels import kernel_operands, lower_kernel

AxisCounter = tuple[Var, int] | None
"""The axis of a sum that alone steps through an axis of the result, and the elements in a step."""


def _spans_buffer(load: Load) -> bool:
    """Whether each index runs from the first element of its axis to the last, and no further."""
    return [i.bounds for i in load.indices] == [(0, size - 1) for size in load.buffer.shape]


class _InputStage(NamedTuple):
    """One formula on the way from a layer's sums back to its input."""

    axes: list[str]  # of its result
    footprint: BlockFootprint
    operand_shape: Shape


@frozen
class FusibleLayer:
    """The geometry and costs of a kernel, at the size hints. Equal layers share one cached plan."""

    problem: CpuProblem  # for a fused reduction, it only says what each row reads
    is_fused_reduction: bool  # whether it is a fused reduction, and not one tiled sum
    gathers: tuple[Formula, ...]  # the stages that lead back from the sum to the layer before
    shape: Shape  # of the result
    counters: tuple[AxisCounter, ...]  # for each axis of the result; None where tasks cannot cut it
    epilogue_instructions: int = 0  # roughly, for each vector of the result
    spans_input: bool = True  # whether it reads its input from end to end at every dynamic size
    aligns: bool = True  # whether a tile can start anywhere on a dynamic axis

    @cached_property
    def _input_stages(self) -> list[_InputStage]:
        stages = []
        for formula in (self.problem.formula, *self.gathers):
            operand = Contraction(formula).input.buffer
            footprint = BlockFootprint.of(formula.reads(operand.name), formula.axes)
            stages.append(_InputStage([a.name for a in formula.axes], footprint, operand.shape))
        return stages

    def input_extents(self, block: Block) -> list[int]:
        """Returns the extents of the region of the layer's input that a block of sums reads."""
        (_, footprint, operand_shape), *gathers = self._input_stages
        extents = list(map(min, footprint.extents(block), operand_shape))
        for axes, footprint, operand_shape in gathers:
            padded = footprint.extents(dict(zip(axes, extents, strict=True)))
            extents = list(map(min, padded, operand_shape))
        return extents

    def result_extents(self, block: Block) -> list[int]:
        """Returns the extents of the region of the layer's result that a block of sums makes."""
        extents = list(self.shape)
        for dim, counter in enumerate(self.counters):
            if counter:
                axis, unit = counter
                extents[dim] = min(block[axis.name] * unit, extents[dim])
        return extents

    def block_for(self, extents: Sequence[int]) -> tuple[Block, bool] | None:
        """Returns the block that makes a region of the result, and whether it makes no more.

        Returns None if the region cuts an axis that no axis of the sum counts.
        """
        block = dict(self.problem.sizes)
        is_exact = True
        for extent, size, counter in zip(extents, self.shape, self.counters, strict=True):
            if extent >= size:
                continue
            if not counter:
                return None
            axis, unit = counter
            if extent % unit:  # At worst the region starts on the last element of a step.
                steps = (extent + 2 * unit - 2) // unit
                is_exact = False
            else:
                steps = extent // unit
            block[axis.name] = min(steps, axis.extent)
        return block, is_exact

    @cached_property
    def partitions_input(self) -> bool:
        """Whether blocks that partition the sums read regions that partition the input."""
        problem, x = self.problem, self.problem.x
        if self.gathers or not (self.spans_input and _spans_buffer(x)):
            return False
        terms = (term for position in x.indices for term in position.terms)
        moves_forward = all(isinstance(atom, Var) and factor > 0 for atom, factor in terms)
        windows = math.prod(axis.extent for axis in problem.formula.axes if axis in x.variables)
        window_size = problem.counts(dict.fromkeys(problem.sizes, 1)).x_elements
        return moves_forward and windows * window_size == x.buffer.size


class FusibleKernel(NamedTuple):
    """A layer with its place in the network."""

    layer: FusibleLayer
    kernel: str  # the name of its result
    source: str  # the value that its input comes from
    readers: frozenset[str]  # the nodes of the kernel that read `source` as that input


def _from_fused_reduction(network: Network, members: Sequence[Node]) -> FusibleKernel | None:
    """Describes a fused reduction, if its sizes are static and it makes one result row by row."""
    if any(x.type.is_dynamic for node in members for x in (node, *network.operands(node))):
        return None
    if len(network.written_by(members)) > 1:
        return None
    kernel, result = with_plain_totals(lower_kernel(network, members, "trial")), members[-1]
    structure = find_rows(kernel)
    if not structure:
        return None
    rows, sweeps = structure
    y = sweeps[-1].store.target
    x = main_load(sweeps[0].store.value, y)
    if x.buffer == y.buffer:
        return None
    source = network[kernel_operands(members)[kernel.parameters.index(x.buffer)]]

    # Lowered indices are in the order of memory. Put them back in logical order, and take a row to
    # read the whole of each axis that no one row variable indexes.
    reads = {a.indices for _, store in sweeps for a in accesses((store,)) if a.buffer == x.buffer}
    read_at, columns = [], []
    for dim, size in enumerate(source.type.shape):
        position, *others = {read[source.type.layout.order.index(dim)] for read in reads}
        if others or position.variable not in rows:
            columns.append(Var(f"k{dim}", size))
            position = index(columns[-1])
        read_at.append(position)
    written_at = [y.indices[result.type.layout.order.index(dim)] for dim in range(len(y.indices))]
    if not all(index(row) in read_at and index(row) in written_at for row in rows):
        return None

    # A tiling names axes as a formula does, without their stage.
    axes = {x.var: Var(x.id.name, x.extent) for x in kernel.loops.values() if x.var in rows}
    element = source.type.logical("x")[*read_at].at(axes)
    formula = Formula(tuple(axes[row] for row in rows), element, tuple(columns), "add")
    problem = CpuProblem(formula, source.type.layout, result=result.type.dtype)
    variables = (position.variable for position in written_at)
    counters = tuple((axes[var], 1) if var in axes else None for var in variables)
    layer = FusibleLayer(problem, True, (), result.type.shape, counters)
    return FusibleKernel(layer, result.name, source.name, frozenset(n.name for n in members))


def _epilogue_instructions(network: Network, members: Sequence[Node]) -> int:
    count = 0
    for node in members:
        if is_inlined(node) and not is_safeguard(node):
            parts = subexpressions(network.formula(node).value)
            count += sum(SCALAR_FUNCTIONS[e.function].cost for e in parts if isinstance(e, Apply))
    return count


def _counters(piece: ops.SliceMap, axes: Axes, problem: CpuProblem) -> tuple[AxisCounter, ...]:
    """Returns the counter of each axis of a result in which `piece` places a sum over `axes`."""
    axis_of_sum = dict(zip(piece.axes, axes, strict=True))
    divisible = {axis.name for axis in problem.divisible}
    counters: list[AxisCounter] = []
    for dim in range(len(piece.at)):
        counter = counted_by(piece.at, dim)
        axis = axis_of_sum.get(counter[0]) if counter else None
        counters.append((axis, counter[1]) if counter and axis and axis.name in divisible else None)
    return tuple(counters)


def _aligns(piece: ops.SliceMap, shape: Shape) -> bool:
    """Whether each dynamic axis of a result has exactly one sum for each of its elements."""
    for dim, size in enumerate(shape):
        if is_dynamic(size):
            counter = counted_by(piece.at, dim)
            if not counter or (counter[0].extent, counter[1]) != (size, 1):
                return False
    return True


def _from_tiled_sum(network: Network, members: Sequence[Node]) -> FusibleKernel | None:
    """Describes a kernel, if it holds one sum that fills its whole result."""
    sums = [node for node in members if is_reduction(node)]
    inserts = [node.op for node in members if isinstance(node.op, ops.InsertSlices)]
    if len(sums) != 1 or any(op.gaps or len(op.pieces) > 1 for op in inserts):
        return None
    formula, problem = network.formula(sums[0]), describe_reduction(network, sums[0])
    has_dynamic_channels = problem.is_dynamic_on([axis.name for axis in problem.channels])
    if problem.weight_stages or has_dynamic_channels:
        return None

    # Go back through the stages that gather the input.
    reader = sums[0]
    source = network[roles(reader)[problem.x.buffer.name]]
    gathers = []
    while is_staged(source):
        reader = source
        gathers.append(network.formula(reader))
        source = network[roles(reader)[Contraction(gathers[-1]).input.buffer.name]]

    result, axes = members[-1], formula.axes
    piece = inserts[-1].pieces[0] if inserts else ops.SliceMap(axes, tuple(map(index, axes)))
    if len(inserts) < 2:
        counters = _counters(piece, axes, problem)
    else:
        counters = tuple(None for _ in piece.at)
    epilogue = _epilogue_instructions(network, members)
    layer = FusibleLayer(problem, False, tuple(gathers), result.type.shape, counters, epilogue)
    if network.is_dynamic:
        layer = replace(
            at_size_hints(layer),
            spans_input=_spans_buffer(Contraction(formula).input),
            aligns=_aligns(piece, result.type.shape),
        )
    # A node that also reads the source as another operand needs more of it than the input's tile.
    readers = [reader.name] if reader.inputs.count(source.name) == 1 else []
    return FusibleKernel(layer, result.name, source.name, frozenset(readers))


def find_chains(network: Network, least_bytes: int) -> list[list[FusibleKernel]]:
    """Returns the longest chains in which each kernel's input is the result of the one before.

    A value of less than `least_bytes` ends a chain, since it stays in the cache anyway.
    """
    chains: dict[str, list[FusibleKernel]] = {}  # by the name of the last kernel
    for name, members in network.kernels.items():
        describe = _from_fused_reduction if name in network.fused_reductions else _from_tiled_sum
        member = describe(network, members)
        if member is None:
            continue
        chain = []
        if member.readers and size_hint(network[member.source].type.bytes) >= least_bytes:
            chain = chains.pop(member.source, [])
        chain.append(member)
        chains[name] = chain
    return list(chains.values())


@frozen
class Uses:
    """Who reads a layer's result, besides the next layer of its chain."""

    outside: bool = False  # whether the caller or a kernel after the chain does
    epilogues: tuple[int, ...] = ()  # the places in the chain of layers whose epilogues do


def _reads_in_epilogue(network: Network, reader: Node, name: str) -> bool:
    """Whether `reader` follows its kernel's sum and reads `name` pointwise, as a residual does."""
    assert reader.kernel
    is_after_sum = not is_staged(reader) and reader.kernel not in network.fused_reductions
    has_result_shape = reader.type.shape == network[reader.kernel].type.shape
    return is_after_sum and has_result_shape and name in pointwise_operands(network, reader)


def uses_in_chain(
    network: Network, chain: Sequence[FusibleKernel], order: dict[str, int]
) -> list[Uses] | None:
    """Returns who else reads each layer's result, or None if one fused kernel cannot serve them.

    `order` numbers the network's kernels in the order in which they run.
    """
    places = {member.kernel: place for place, member in enumerate(chain)}
    all_uses = []
    for member, following in pairwise(chain):
        outside = member.kernel in network.results
        epilogues = []
        for reader in network.readers(network[member.kernel]):
            if not reader.kernel:  # It is a stream's queue.
                return None
            if reader.name in following.readers:
                continue
            if reader.kernel not in places:
                if order[reader.kernel] < order[chain[-1].kernel]:
                    return None  # It would run before the fused kernel.
                outside = True
            elif _reads_in_epilogue(network, reader, member.kernel):
                epilogues.append(places[reader.kernel])
            else:
                return None
        if outside and epilogues:
            return None
        all_uses.append(Uses(outside, tuple(epilogues)))
    return [*all_uses, Uses()]
