"""A reduction as the cost model sees it: axes sorted by their part in it, and what surrounds it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

from tinyconv.ir import ops
from tinyconv.ir.binding import at_size_hints
from tinyconv.ir.contraction import Contraction
from tinyconv.ir.dtypes import ITEM_SIZE, DotProduct, DType
from tinyconv.ir.expr import Load, loads
from tinyconv.ir.formula import Axes, Formula, extents
from tinyconv.ir.frozen import cached_property, frozen
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import Var, conjoin, flatten, row_major, within
from tinyconv.ir.sizes import is_dynamic, size_hint
from tinyconv.ir.tiling import Tile
from tinyconv.ir.types import Layout
from tinyconv.passes.graph.fusion import is_inlined, is_linear_map, is_staged, roles, weight_stages
from tinyconv.passes.graph.layout import channel_dim
from tinyconv.passes.loop.contiguity import divisions


@lru_cache
def _strides(x: Load, axes: Axes, layout: Layout) -> dict[str, int | None]:
    offset = flatten(layout.indices(x.indices), row_major(layout.shape(x.buffer.shape)))
    return {axis.name: offset.stride(axis) for axis in axes}


@frozen
class Reach:
    """How much of an operand a block of results reads."""

    # For each axis of it, the cells that one result reads, and what each result axis adds.
    dims: tuple[tuple[int, tuple[tuple[str, int], ...]], ...]

    @staticmethod
    def of(formula: Formula, reads: Sequence[Load]) -> Reach:
        dims = []
        for positions in zip(*(read.indices for read in reads), strict=True):
            steps = [(axis, abs(s)) for axis in formula.axes if (s := positions[0].stride(axis))]
            low, high = min(i.bounds[0] for i in positions), max(i.bounds[1] for i in positions)
            one = high - low + 1 - sum(s * (axis.extent - 1) for axis, s in steps)
            dims.append((one, tuple((axis.name, s) for axis, s in steps)))
        return Reach(tuple(dims))

    def box(self, block: Mapping[str, int]) -> list[int]:
        """With its padding."""
        box = []
        for cells, steps in self.dims:  # plain loops, since the planner spends its time here
            for name, step in steps:
                cells += step * (block[name] - 1)
            box.append(cells)
        return box


@frozen
class Openness:
    """What a problem, which has the typical sizes, does not show of the others."""

    axes: tuple[str, ...] = ()  # those of the result whose extents are open
    sum: bool = False  # whether the number of terms is
    bordered: tuple[str, ...] = ()  # those of `axes` on which terms can fall outside x
    has_room: bool = True  # whether x can be read past its end
    may_stage: bool = True


@frozen
class Problem:
    """Its input is called x."""

    formula: Formula
    source: Layout  # of x, before any staging
    gathers: int  # stages of the algorithm that make x
    absorbs: bool  # whether staging x would absorb the kernel that makes it
    maps: int  # linear maps between the sums and the epilogue
    points: tuple[str, ...]  # axes that those maps consume, so that no task can divide them
    scattered: bool  # whether the sums are interleaved or cropped on their way to the result
    channels_last: bool  # in the kernel's result
    run: int = 0  # if scattered, so many channels stay together; 0 stands for all
    phases: int = 1  # and so many runs are interleaved along the last axis
    open: Openness = Openness()
    dot: DotProduct | None = None
    result: DType | None = None  # of the kernel, if not that of x
    weight_stages: int = 0  # in which each task prepares the weights
    weight_growth: float = 1.0  # by which those multiply their size

    @cached_property
    def parts(self) -> Contraction:
        return Contraction(self.formula)

    @cached_property
    def x(self) -> Load:
        return self.parts.input

    @cached_property
    def weight(self) -> Load | None:
        return self.parts.weight

    @cached_property
    def item_size(self) -> int:
        return ITEM_SIZE[self.x.dtype]

    @cached_property
    def sum_size(self) -> int:
        """It is also that of the weights in one step of a sum."""
        return ITEM_SIZE[self.formula.value.dtype]

    @cached_property
    def result_size(self) -> int:
        return ITEM_SIZE[self.result or self.x.dtype]

    @cached_property
    def over(self) -> Axes:
        """The axes of the sum, less that which a dot product takes in one step."""
        return self.formula.over[: -1 if self.dot else None]

    @cached_property
    def terms(self) -> int:
        return math.prod(extents(self.over))

    @cached_property
    def sizes(self) -> dict[str, int]:
        return {axis.name: axis.extent for axis in self.formula.axes}

    @cached_property
    def result_bytes(self) -> int:
        """Under linear maps, a little more than that."""
        return math.prod(self.sizes.values()) * self.result_size

    def weaves(self, tile: Tile) -> bool:
        """Whether sums of several tiles become neighbours in the result, so all must be ready."""
        if self.channels_last:
            is_group = any(axis.name == tile.channel_axis for axis in self.parts.groups)
            return is_group and tile.across_channels and len(self.channels) > 1 and not self.maps
        return self.scattered and self.run > 1 and not self.maps

    @cached_property
    def divisible(self) -> Axes:
        return tuple(a for a in self.formula.axes if a.extent > 1 and a.name not in self.points)

    @cached_property
    def channels(self) -> Axes:
        """With the groups."""
        return tuple(axis for axis in self.divisible if axis not in self.parts.pixels)

    @cached_property
    def pixels(self) -> Axes:
        return tuple(axis for axis in self.divisible if axis not in self.channels)

    def guarded(self, staged: bool) -> frozenset[Var]:
        """The axes that the term's guard tests. Staging leaves only tests other than of bounds."""
        return self._guarded[staged]

    @cached_property
    def _guarded(self) -> list[frozenset[Var]]:
        guard, bounds = self.formula.term[0], conjoin(within(self.x.indices, self.x.buffer.shape))
        kept = guard, [test for test in guard if test not in (bounds or ())]
        return [frozenset().union(*(test.slack.variables for test in tests)) for tests in kept]

    def x_strides(self, layout: Layout) -> dict[str, int | None]:
        return _strides(self.x, self.formula.axes + self.formula.over, layout)

    @cached_property
    def reach(self) -> Reach:
        return Reach.of(self.formula, [self.x])

    def overlaps(self, axis: Var) -> bool:
        """Whether neighbouring results along an axis read some of the same input."""
        return any(one > s for one, steps in self.reach.dims for n, s in steps if n == axis.name)

    @cached_property
    def halo(self) -> float:
        """The share of x that is read from both sides of a cut through the outermost pixel axis."""
        names = [axis.name for axis in self.pixels[:1]]
        dims = zip(self.reach.dims, self.x.buffer.shape, strict=True)
        return sum(max(one - s, 0) / size for (one, at), size in dims for n, s in at if n in names)

    def tasks(self, block: Mapping[str, int]) -> int:
        return math.prod([-(-size // block[axis]) for axis, size in self.sizes.items()])

    def weight_bytes(self, block: Mapping[str, int]) -> int:
        """Of the weights that a block of results reads."""
        if self.weight is None:
            return 0
        return math.prod([block[name] for name in self._weighted]) * self.terms * self.sum_size

    @cached_property
    def _weighted(self) -> list[str]:
        return [
            axis.name for axis in self.formula.axes if self.weight and axis in self.weight.variables
        ]

    @cached_property
    def totals(self) -> tuple[int, int]:
        """The bytes of all the input, with its padding, and of all the weights."""
        return self.x_cells(self.sizes) * self.item_size, self.weight_bytes(self.sizes)

    def x_cells(self, block: Mapping[str, int]) -> int:
        """The size of the box of x that a block of results reads, with its padding."""
        return math.prod(self.reach.box(block))

    def moved_bytes(self, block: Mapping[str, int]) -> int:
        """Of a block of results and the input that it reads."""
        read = math.prod(map(min, self.reach.box(block), self.x.buffer.shape))
        return read * self.item_size + math.prod(block.values()) * self.result_size


def staged_layout(formula: Formula, tile: Tile, source: Layout) -> Layout:
    """Innermost is the axis that vectors run along, or else a long one that only the sum does."""
    inner = formula.over[-1].name if tile.dot else tile.vector_axis
    return _staged_layout(formula, inner, tile.lanes, source)


@lru_cache
def _staged_layout(formula: Formula, vector_axis: str | None, lanes: int, source: Layout) -> Layout:
    parts = Contraction(formula)
    dims = list(enumerate(parts.input.indices))
    inner = [dim for dim, i in dims if any(axis.name == vector_axis for axis in i.variables)]
    longest = max(
        formula.over,
        key=lambda axis: (axis not in parts.taps, size_hint(axis.extent)),
        default=None,
    )
    if not inner and longest and size_hint(longest.extent) >= lanes:
        inner = [dim for dim, i in dims if longest in i.variables]
    if not inner:
        return source
    return Layout((*(dim for dim, _ in dims if dim != inner[-1]), inner[-1]))


def has_room(network: Network, node: Node) -> bool:
    """Whether a value of open size lies in the arena or a queue, with more memory after it."""
    is_given = isinstance(node.op, ops.Input) or node.name in network.results
    is_queued = isinstance(node.op, ops.Queue) or any(o.value == node.name for o in network.queues)
    return node.type.tail_padded or (node.type.is_dynamic and (is_queued or not is_given))


def _openness(network: Network, formula: Formula, source: Node) -> Openness:
    axes = [axis for axis in formula.axes if is_dynamic(axis.extent)]
    tested = frozenset().union(*(test.slack.variables for test in formula.term[0]))
    return Openness(
        tuple(axis.name for axis in axes),
        is_dynamic(*extents(formula.over)),
        tuple(axis.name for axis in axes if axis in tested),
        has_room(network, source),
        Contraction(formula).has_lone_input,
    )


def _twin(formula: Formula) -> Formula:
    """At the typical sizes. If it would then read only padding, it is planned without any."""
    twin = at_size_hints(formula)
    return twin if loads(twin.value) else at_size_hints(replace(formula, value=formula.term[1]))


def describe(network: Network, node: Node) -> Problem:
    assert node.kernel and isinstance(node.op, ops.Compute)
    formula = network.formula(node)
    source = network[roles(node)[Contraction(formula).input.buffer.name]]
    gathers, earlier = 0, source
    while is_staged(earlier):
        gathers, earlier = gathers + 1, network[earlier.inputs[0]]
    members = network.kernels.get(source.name, [])
    absorbs = bool(members) and all(map(is_inlined, members)) and network.is_private(source)

    maps, last, later, scattered, run, phases = 0, formula, node, False, 0, 1
    while later.name != node.kernel:
        later = network.readers(later)[0]
        if is_linear_map(later):
            maps, last = maps + 1, network.formula(later)
        if isinstance(later.op, ops.InsertSlices):
            scattered |= any(
                i.variable is None and i.terms for p in later.op.pieces for i in p.at[2:]
            )
            op = at_size_hints(later.op) if network.is_dynamic else later.op
            is_cropped = any(within(piece.at, op.to) for piece in op.pieces)
            phases *= max((factor for _, factor in op.pieces[0].at[-1].terms), default=1)
            found = (d for p in op.pieces for i in p.at for d in divisions(i))
            cuts = (division.divisor for division in found if division.dividend.variable)
            scattered, run = scattered or is_cropped, 1 if is_cropped else math.gcd(run, *cuts)
    points = tuple(axis.name for axis in formula.axes if axis not in last.axes)

    result = network[node.kernel].type
    innermost = next((a for a in reversed(result.layout.order) if result.shape[a] != 1), 1)
    channels = channel_dim(network, network.kernels[node.kernel], {})
    channels_last = innermost == (1 if channels is None else channels)
    return Problem(
        _twin(formula) if network.is_dynamic else formula,
        source.type.layout,
        gathers,
        absorbs,
        maps,
        points,
        scattered,
        channels_last,
        run,
        phases,
        _openness(network, formula, source) if network.is_dynamic else Openness(),
        node.op.dot,
        result.dtype,
        len(stages := weight_stages(network, node)),
        size_hint(stages[0].type.size) / size_hint(stages[-1].type.size) if stages else 1.0,
    )
