"""Describes a reduction to the CPU's cost model: its axes, and what its kernel does around it.

A kernel has up to four steps, and a `CpuProblem` says what is in each:

    gathers    copy the input x into a task's scratch: pad it, or take Winograd's input transform
    the sum    is what the planner tiles
    maps       are linear maps on the sums, such as Winograd's output transform
    a scatter  interleaves or crops the sums into the result, as a transposed convolution does

A problem holds no names of nodes and is at the size hints, so equal layers share one cached plan.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from tinyconv.ir import ops
from tinyconv.ir.binding import at_size_hints
from tinyconv.ir.contraction import Contraction
from tinyconv.ir.dtypes import ITEM_SIZE, DotProduct, DType
from tinyconv.ir.expr import Load, loads
from tinyconv.ir.footprint import BlockFootprint
from tinyconv.ir.formula import Axes, Formula, extents
from tinyconv.ir.frozen import cached_property, frozen
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import Condition, Var, conjoin, flatten, row_major, within
from tinyconv.ir.sizes import is_dynamic, size_hint
from tinyconv.ir.tiling import Tile
from tinyconv.ir.types import Layout
from tinyconv.passes.graph.layout import channel_dim
from tinyconv.passes.graph.queries import is_inlined, is_linear_map, is_staged, roles, weight_stages
from tinyconv.passes.loop.contiguity import divisions

MOST_COUNTED_POINTS = 1024  # at which a guard is tried, to see how often it holds

Block = dict[str, int]
"""A box of a reduction's results, such as one task computes: its extent on each axis, by name.

The axes are in the order of the formula's.
"""


@lru_cache
def _strides(x: Load, axes: Axes, layout: Layout) -> dict[str, int | None]:
    offset = flatten(layout.indices(x.indices), row_major(layout.shape(x.buffer.shape)))
    return {axis.name: offset.stride(axis) for axis in axes}


def _tested_axes(guard: Iterable[Condition]) -> frozenset[Var]:
    return frozenset().union(*(condition.slack.variables for condition in guard))


def share_true(condition: Condition) -> float:
    """Returns how often a condition holds if its terms are evenly spread, or 1 if it has many."""
    slacks = [condition.slack.constant]
    for atom, factor in condition.slack.terms:
        low, high = atom.bounds
        if len(slacks) * (high - low) > MOST_COUNTED_POINTS:
            return 1.0
        slacks = [slack + factor * value for slack in slacks for value in range(low, high + 1)]
    return sum(slack >= 0 for slack in slacks) / len(slacks)


class BlockCounts(NamedTuple):
    """What a block of results amounts to, whichever register tile computes it."""

    results: int
    pixels: int
    tasks: int  # such blocks that cover all the results
    pixel_blocks: int  # those of them that have the same channels
    x_elements: int  # in the region of x that it reads, with its padding
    weight_bytes: int
    moved_bytes: int  # of the results and of the input that it reads, together


@frozen
class DynamicFacts:
    """What the planner must know of dynamic sizes, which a formula at the size hints hides."""

    axes: tuple[str, ...] = ()  # those of the result whose extents are dynamic
    terms: tuple[str, ...] = ()  # and those of the sum
    bordered: tuple[str, ...] = ()  # those of `axes` on which terms can fall outside x
    tail_padded: bool = True  # whether x can be read past its end
    may_stage: bool = True  # whether a padded copy can stand in for x at every size


@frozen
class CpuProblem:
    """A reduction of the input x, with all else that the price of its kernel depends on."""

    formula: Formula
    source: Layout  # of x, before any staging
    gathers: int = 0  # stages of the algorithm that make x
    absorbs: bool = False  # whether staging x would absorb the kernel that makes it
    maps: int = 0  # linear maps between the sums and the epilogue
    points: tuple[str, ...] = ()  # axes that those maps consume, so that no task can divide them
    scattered: bool = False  # whether sums are interleaved or cropped on their way to the result
    channels_last: bool = False  # in the kernel's result
    run: int = 0  # if scattered, so many channels stay together; 0 stands for all
    phases: int = 1  # if scattered, so many runs are interleaved along the last axis
    dynamic: DynamicFacts = DynamicFacts()
    dot: DotProduct | None = None  # the instruction that takes the sum's last axis in one step
    result: DType | None = None  # of the kernel, if not that of x
    weight_stages: int = 0  # stages in which each task prepares the weights
    weight_growth: float = 1.0  # the factor by which those enlarge the weights

    @cached_property
    def contraction(self) -> Contraction:
        return Contraction(self.formula)

    @cached_property
    def x(self) -> Load:
        return self.contraction.input

    @cached_property
    def weight(self) -> Load | None:
        return self.contraction.weight

    @cached_property
    def item_size(self) -> int:
        """The bytes of one element of x."""
        return ITEM_SIZE[self.x.dtype]

    @cached_property
    def sum_size(self) -> int:
        """The bytes of one accumulator, and also of the weights that it takes in one step."""
        return ITEM_SIZE[self.formula.value.dtype]

    @cached_property
    def result_size(self) -> int:
        """The bytes of one element of the kernel's result."""
        return ITEM_SIZE[self.result or self.x.dtype]

    @cached_property
    def over(self) -> Axes:
        """The axes of the sum, less the one that a dot product takes in one step."""
        return self.formula.over[:-1] if self.dot else self.formula.over

    @cached_property
    def terms(self) -> int:
        """The steps of one sum."""
        return math.prod(extents(self.over))

    @cached_property
    def sizes(self) -> Block:
        """The block of all the results."""
        return {axis.name: axis.extent for axis in self.formula.axes}

    @cached_property
    def result_bytes(self) -> int:
        """The size of the result. It counts sums, so under linear maps it is a little too high."""
        return math.prod(self.sizes.values()) * self.result_size

    @cached_property
    def divisible(self) -> Axes:
        """The axes of the result that tasks can cut."""
        return tuple(a for a in self.formula.axes if a.extent > 1 and a.name not in self.points)

    @cached_property
    def channels(self) -> Axes:
        """The divisible axes that are channels or groups."""
        return tuple(axis for axis in self.divisible if axis not in self.contraction.pixels)

    @cached_property
    def pixels(self) -> Axes:
        """The divisible axes along which weights are reused."""
        return tuple(axis for axis in self.divisible if axis not in self.channels)

    @property
    def has_linear_maps(self) -> bool:
        """Whether a task transforms its sums or prepares its weights."""
        return bool(self.maps or self.weight_stages)

    def is_dynamic_on(self, axes: Sequence[str]) -> bool:
        """Whether any of these axes has a dynamic extent."""
        return bool(self.dynamic.axes) and any(map(self.dynamic.axes.__contains__, axes))

    def interleaves(self, tile: Tile) -> bool:
        """Whether sums of several tiles become neighbours in the result, so all must be ready."""
        if self.channels_last:
            is_group = any(axis.name == tile.channel_axis for axis in self.contraction.groups)
            return is_group and tile.across_channels and len(self.channels) > 1 and not self.maps
        return self.scattered and self.run > 1 and not self.maps

    @property
    def may_stage(self) -> bool:
        """Whether a padded copy can stand in for x, at the size hints and at every other size."""
        return self.contraction.has_lone_input and self.dynamic.may_stage

    def guarded(self, staged: bool) -> frozenset[Var]:
        """Returns the axes that the term's guard tests. A staged x is padded, and needs no test."""
        return self._guarded_if_staged if staged else self._guarded

    @cached_property
    def _guarded(self) -> frozenset[Var]:
        guard, _ = self.formula.term
        return _tested_axes(guard)

    @cached_property
    def _guarded_if_staged(self) -> frozenset[Var]:
        guard, _ = self.formula.term
        bounds = conjoin(within(self.x.indices, self.x.buffer.shape)) or ()
        return _tested_axes(condition for condition in guard if condition not in bounds)

    @cached_property
    def share_inside(self) -> float:
        """The share of the terms that meet no padding, roughly."""
        guard, _ = self.formula.term
        return math.prod(map(share_true, guard))

    def x_strides(self, layout: Layout) -> dict[str, int | None]:
        """Returns how many elements each axis steps through x in memory, or None if that varies."""
        return _strides(self.x, self.formula.axes + self.formula.over, layout)

    @cached_property
    def footprint(self) -> BlockFootprint:
        """How much of x a block reads."""
        return BlockFootprint.of([self.x], self.formula.axes)

    def _overlap(self, axis: Var) -> list[int]:
        """Returns, on each axis of x, the elements that neighbours along `axis` both read."""
        overlaps = []
        for extent, strides in self.footprint.axes:
            stride = dict(strides).get(axis.name, extent)
            overlaps.append(max(extent - stride, 0))
        return overlaps

    def overlaps(self, axis: Var) -> bool:
        """Whether neighbouring results along an axis read some of the same input."""
        return any(self._overlap(axis))

    @cached_property
    def halo(self) -> float:
        """The share of x that is read from both sides of a cut through the outermost pixel axis."""
        if not self.pixels:
            return 0.0
        overlaps = zip(self._overlap(self.pixels[0]), self.x.buffer.shape, strict=True)
        return sum(elements / size for elements, size in overlaps if elements)

    def counts(self, block: Block) -> BlockCounts:
        """Measures a block. The searches ask about the same few many times."""
        key = tuple(block.values())
        counts = self._counts.get(key)
        if counts is None:
            counts = self._counts[key] = self._count(block)
        return counts

    def _count(self, block: Block) -> BlockCounts:
        results, read = math.prod(block.values()), self.footprint.extents(block)
        pixels = pixel_blocks = 1
        for axis in self.pixels:
            pixels *= block[axis.name]
            pixel_blocks *= -(-axis.extent // block[axis.name])
        inside = math.prod(map(min, read, self.x.buffer.shape))
        moved = inside * self.item_size + results * self.result_size
        tasks, weights = self.tasks(block), self.weight_bytes(block)
        return BlockCounts(results, pixels, tasks, pixel_blocks, math.prod(read), weights, moved)

    @cached_property
    def _counts(self) -> dict[tuple[int, ...], BlockCounts]:
        return {}

    @cached_property
    def whole(self) -> BlockCounts:
        """The counts for the block of all the results."""
        return self.counts(self.sizes)

    def tasks(self, block: Block) -> int:
        """Returns how many such blocks cover the result."""
        tasks = 1
        for axis in self.divisible:  # The search calls this for every block, so it calls nothing.
            tasks *= -(-axis.extent // block[axis.name])
        return tasks

    def weight_bytes(self, block: Block) -> int:
        """Returns the size of the weights that a block reads."""
        if self.weight is None:
            return 0
        return math.prod(map(block.__getitem__, self._weight_axes)) * self.terms * self.sum_size

    @cached_property
    def _weight_axes(self) -> list[str]:
        assert self.weight
        return [axis.name for axis in self.formula.axes if axis in self.weight.variables]


def dynamic_terms(formula: Formula) -> tuple[str, ...]:
    """Names the axes of a sum whose extents are dynamic."""
    return tuple(axis.name for axis in formula.over if is_dynamic(axis.extent))


def staged_layout(formula: Formula, tile: Tile, source: Layout, dynamic: tuple[str, ...]) -> Layout:
    """Returns the layout of a task's copy of x.

    Innermost is the axis that vectors run along, or else a long one that only the sum runs along.
    If the sum has static axes, that is none of the `dynamic` ones, whose loops are best outermost.
    """
    vector_axis = formula.over[-1].name if tile.dot else tile.vector_axis
    return _staged_layout(formula, vector_axis, tile.lanes, source, dynamic)


@lru_cache
def _staged_layout(
    formula: Formula, vector_axis: str | None, lanes: int, source: Layout, dynamic: tuple[str, ...]
) -> Layout:
    contraction = Contraction(formula)
    dims = list(enumerate(contraction.input.indices))
    inner = [dim for dim, i in dims if any(axis.name == vector_axis for axis in i.variables)]
    if not inner and formula.over:
        static = [a for a in formula.over if a.name not in dynamic and a.extent != 1]
        axes = static or formula.over
        longest = max(
            reversed(axes), key=lambda a: (a not in contraction.taps, size_hint(a.extent))
        )
        run = math.prod(extents(axes)) if dynamic else longest.extent
        if size_hint(run) >= lanes:
            inner = [dim for dim, i in dims if longest in i.variables]
    if not inner:
        return source
    return Layout((*(dim for dim, _ in dims if dim != inner[-1]), inner[-1]))


def is_tail_padded(network: Network, node: Node) -> bool:
    """Whether there is memory after a value, so that a last vector may read past its end.

    There is for any value of dynamic size in the arena or a queue, but not in the caller's arrays.
    """
    is_callers = isinstance(node.op, ops.Input) or node.name in network.results
    is_queued = isinstance(node.op, ops.Queue) or node.name in network.queued
    return node.type.tail_padded or (node.type.is_dynamic and (is_queued or not is_callers))


def _dynamic_facts(network: Network, formula: Formula, source: Node) -> DynamicFacts:
    axes = [axis for axis in formula.axes if is_dynamic(axis.extent)]
    guard, _ = formula.term
    tested = _tested_axes(guard)
    return DynamicFacts(
        axes=tuple(axis.name for axis in axes),
        terms=dynamic_terms(formula),
        bordered=tuple(axis.name for axis in axes if axis in tested),
        tail_padded=is_tail_padded(network, source),
        may_stage=Contraction(formula).has_lone_input,
    )


@lru_cache
def _static_formula(formula: Formula) -> Formula:
    """Returns a formula at the size hints, without its guard if it reads only padding there."""
    static = at_size_hints(formula)
    if loads(static.value):
        return static
    _, term = formula.term
    return at_size_hints(replace(formula, value=term))


class _Scatter(NamedTuple):
    """How sums are placed in the kernel's result. The fields are those of a `CpuProblem`."""

    scattered: bool
    run: int
    phases: int


def _scatter(network: Network, later: Sequence[Node]) -> _Scatter:
    """Reads how the `InsertSlices` among the nodes after a sum place it."""
    scattered, run, phases = False, 0, 1
    for node in later:
        if not isinstance(node.op, ops.InsertSlices):
            continue
        for piece in node.op.pieces:
            scattered |= any(i.terms and i.variable is None for i in piece.at[2:])
        op = at_size_hints(node.op) if network.is_dynamic else node.op
        phases *= max((factor for _, factor in op.pieces[0].at[-1].terms), default=1)
        if any(within(piece.at, op.to) for piece in op.pieces):  # It crops.
            scattered, run = True, 1
            continue
        # An axis that is divided, as channels are by a pixel shuffle, stays together in runs.
        for position in (position for piece in op.pieces for position in piece.at):
            run = math.gcd(run, *(d.divisor for d in divisions(position) if d.dividend.variable))
    return _Scatter(scattered, run, phases)


def _has_channels_last(network: Network, kernel: str) -> bool:
    result = network[kernel].type
    innermost = next((dim for dim in reversed(result.layout.order) if result.shape[dim] != 1), 1)
    channels = channel_dim(network, network.kernels[kernel], {})
    return innermost == (1 if channels is None else channels)


def describe_reduction(network: Network, node: Node) -> CpuProblem:
    """Returns the problem for a reduction, in a network that has its kernels and layouts."""
    assert node.kernel and isinstance(node.op, ops.Compute)
    formula = network.formula(node)

    # Before the sum.
    source = network[roles(node)[Contraction(formula).input.buffer.name]]
    gathers, earlier = 0, source
    while is_staged(earlier):
        gathers += 1
        earlier = network[earlier.inputs[0]]
    producers = network.kernels.get(source.name, [])
    absorbs = bool(producers) and all(map(is_inlined, producers)) and network.has_one_reader(source)
    stages = weight_stages(network, node)
    sizes = [max(size_hint(stage.type.size), 1) for stage in stages]
    growth = sizes[0] / sizes[-1] if stages else 1.0

    # After it.
    path = [node]
    while path[-1].name != node.kernel:
        path.append(network.readers(path[-1])[0])
    maps = [later for later in path[1:] if is_linear_map(later)]
    kept_axes = network.formula(maps[-1]).axes if maps else formula.axes
    scatter = _scatter(network, path[1:])

    return CpuProblem(
        formula=_static_formula(formula) if network.is_dynamic else formula,
        source=source.type.layout,
        gathers=gathers,
        absorbs=absorbs,
        maps=len(maps),
        points=tuple(axis.name for axis in formula.axes if axis not in kept_axes),
        scattered=scatter.scattered,
        channels_last=_has_channels_last(network, node.kernel),
        run=scatter.run,
        phases=scatter.phases,
        dynamic=_dynamic_facts(network, formula, source) if network.is_dynamic else DynamicFacts(),
        dot=node.op.dot,
        result=network[node.kernel].type.dtype,
        weight_stages=len(stages),
        weight_growth=growth,
    )
