"""Turns one kernel of the graph into the plain loop nests of the textbook.

    %c = [o, w] += x[c, w + k] * weight[o, c, k]
    %y = relu(%c)
        ->    sum = scratch(f32[8, 6], fill=0)
              for o, w, c, k: sum[o, w] += x[c, w + k] * weight[o, c, k]
              for o, w: y[o, w] = max(sum[o, w], 0)

A kernel's *members* are the nodes that fusion has put in it. Each reduction or staged node among
them becomes a *stage*, with a buffer and a nest of its own, and all others are inlined. Layouts are
applied here. The kernel's `Plan`s tell the pass `tile` what each stage is for.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tinyconv.errors import CompilerError
from tinyconv.ir import ops
from tinyconv.ir.dtypes import IDENTITY
from tinyconv.ir.expr import (
    Buffer,
    Const,
    Expr,
    IndirectLoad,
    Load,
    gathers,
    loads,
    map_children,
    substitute,
)
from tinyconv.ir.formula import Axes, tensor_axes
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import Guard, Index, IndexLike, conjoin, index, within
from tinyconv.ir.loops import Allocate, Body, Kernel, Plan, Store, stores
from tinyconv.ir.names import Namer
from tinyconv.ir.ops.routine import Routine
from tinyconv.passes.graph.queries import (
    is_indirect_sum,
    is_inlined,
    is_reduction,
    is_safeguard,
    pointwise_operands,
    roles,
    weight_stages,
)
from tinyconv.passes.loop.nests import textbook_nest
from tinyconv.passes.loop.row_sweeps import find_rows
from tinyconv.passes.lowering.routines import lower_routine


def lower_kernel(network: Network, members: Sequence[Node], name: str) -> Kernel:
    """Lowers some nodes as one kernel. Its parameters are `kernel_operands`, then its results."""
    if isinstance(members[0].op, Routine):
        return lower_routine(network, members[0], name)
    return _KernelLowering(network, members).lower(name)


def kernel_operands(members: Sequence[Node]) -> tuple[str, ...]:
    """Names the values from outside that a kernel reads, each once."""
    inside = {node.name for node in members}
    operands = (name for node in members for name in node.inputs if name not in inside)
    return tuple(dict.fromkeys(operands))


def lowers_to_fused_reduction(network: Network, members: Sequence[Node]) -> bool:
    """Says whether some nodes, lowered as one kernel, could be scheduled row by row."""
    return find_rows(lower_kernel(network, members, "trial")) is not None


class _ResultSlice(NamedTuple):
    """Describes what one nest over `axes` writes: where `guard` holds, element `at` is `value`."""

    axes: Axes
    at: tuple[Index, ...]
    guard: Guard
    value: Expr


class _LoweredSlice(NamedTuple):
    """Holds the nests of a slice's stages, followed by its own, and the plan for them."""

    body: Body
    plan: Plan


class _KernelLowering:
    """Lowers one kernel. The constructor names its buffers, and `lower` builds its nests."""

    def __init__(self, network: Network, members: Sequence[Node]) -> None:
        self.network = network
        self.members = {node.name for node in members}
        self.fused_tiles = [node for node in members if node.is_fused_tile]
        self.taken_names: set[str] = set()
        self.namer = Namer(self.taken_names)

        self.results = {n.name: self._new_buffer(n, "y") for n in network.written_by(members)}
        # These are the nodes that are read from memory, and not inlined.
        self.buffers: dict[str, Buffer] = {}
        role_of = {name: role for node in members for role, name in roles(node).items()}
        for name in kernel_operands(members):
            self.buffers[name] = self._new_buffer(network[name], role_of[name])
        self.parameters = (*self.buffers.values(), *self.results.values())
        self.stages: dict[str, Node] = {}  # by the names of their buffers
        for node in members:
            if isinstance(node.op, ops.Compute) and not is_inlined(node):
                is_sum = is_reduction(node) or is_indirect_sum(node)
                buffer = self._new_scratch(node, "sum" if is_sum else node.op.kind)
                self.buffers[node.name] = buffer
                self.stages[buffer.name] = node

    def lower(self, name: str) -> Kernel:
        """Builds the nests of the fused tiles, of the main result and of any further results."""
        slices = [self._lower_fused_tile(node) for node in self.fused_tiles]
        results = [self.network[result] for result in self.results]
        *further, main = (node for node in results if not node.is_fused_tile)
        main_slices = list(self._lower_result(main, self.results[main.name]))
        if not main_slices:
            raise CompilerError(f"no piece of {main.name!r} lies inside it")
        slices += main_slices
        body = tuple(statement for lowered in slices for statement in lowered.body)
        # Only a fused reduction has further results. Its main result needs every stage, so the
        # others add just their own nests.
        for node in further:
            for lowered in self._lower_result(node, self.results[node.name]):
                body += lowered.body[-1:]
        plans = tuple(lowered.plan for lowered in slices)
        checks = any(load.checked for store in stores(body) for load in gathers(store.value))
        return Kernel(name, self.parameters, body, plans, checks_indices=checks)

    def _new_buffer(self, node: Node, stem: str) -> Buffer:
        name = self.namer(stem)
        self.taken_names.add(name)
        return node.type.physical(name)

    def _new_scratch(self, node: Node, stem: str) -> Buffer:
        return replace(self._new_buffer(node, stem), scope="scratch")

    def _lower_fused_tile(self, node: Node) -> _LoweredSlice:
        """Lowers a layer of a depth-first chain. It is computed whole, until `tile` places it."""
        buffer = self.results.get(node.name) or self._new_scratch(node, "fused")
        ((body, plan),) = self._lower_result(node, buffer)
        if node.name not in self.results:
            body = (Allocate(buffer), *body)
        # To the layers that follow, it is an operand like any other.
        self.buffers[node.name] = buffer
        self.members.remove(node.name)
        return _LoweredSlice(body, plan)

    def _lower_result(self, node: Node, buffer: Buffer) -> Iterator[_LoweredSlice]:
        """Yields the nests that write `node` to `buffer`. Slices are stages y, y1, y2 and so on."""
        for number, (axes, at, guard, value) in enumerate(self._slices(node)):
            stage = f"{buffer.name}{number}" if number else buffer.name
            producers = self._stages_behind(value)
            store = Store(buffer[node.type.layout.indices(at)], value, guard=guard)
            body = sum(producers.values(), ()) + textbook_nest(stage, axes, (), store)
            yield _LoweredSlice(body, self._plan(stage, tuple(producers), node.is_fused_tile))

    def _plan(self, result: str, stages: tuple[str, ...], is_fused_tile: bool) -> Plan:
        """Records the roles of the stages behind one slice, which the loops do not show."""
        nodes = {stage: self.stages[stage] for stage in stages}
        computes = [node.op for node in nodes.values() if isinstance(node.op, ops.Compute)]
        plan = Plan(
            result,
            stages,
            unrolled=tuple(dict.fromkeys(axis for op in computes for axis in op.unrolled)),
            is_fused_tile=is_fused_tile,
            safeguards=tuple(stage for stage, node in nodes.items() if is_safeguard(node)),
        )
        reduction = next((stage for stage, node in nodes.items() if node.tiling), None)
        if reduction is None:
            return plan
        sum_node = nodes[reduction]
        assert isinstance(sum_node.op, ops.Compute)
        behind_weights = {node.name for node in weight_stages(self.network, sum_node)}
        weights = tuple(stage for stage, node in nodes.items() if node.name in behind_weights)
        return replace(
            plan, reduction=reduction, tiling=sum_node.tiling, weights=weights, dot=sum_node.op.dot
        )

    def _stages_behind(self, value: Expr) -> dict[str, Body]:
        """Returns the nests of the stages that `value` needs, each after those that it needs."""
        nests: dict[str, Body] = {}
        for buffer in dict.fromkeys(load.buffer for load in loads(value)):
            if node := self.stages.get(buffer.name):
                formula = self.network.formula(node)
                term = self._inline_operands(node, formula.value, {})
                store = Store(buffer[node.type.layout.indices(formula.axes)], term, formula.combine)
                allocate = Allocate(buffer, IDENTITY[formula.combine] if formula.combine else None)
                nest = textbook_nest(buffer.name, formula.axes, formula.over, store)
                nests |= self._stages_behind(term)
                nests[buffer.name] = (allocate, *nest)
        return nests

    def _slices(self, node: Node) -> Iterator[_ResultSlice]:
        """Yields a result as one slice, or as many if it is pointwise in an `InsertSlices`.

        Then the pointwise ops are repeated for each inserted operand, in that operand's loops.
        """
        anchor = self._anchor(node)
        if anchor is None or not isinstance(anchor.op, ops.InsertSlices):
            axes = self.network.formula(anchor).axes if anchor else tensor_axes(node.type.shape)
            yield self._whole(node, axes, {})
            return
        if anchor.op.gaps:  # The first nest writes everything, as if the anchor were zero.
            zero = Const(0.0, anchor.type.dtype)
            yield self._whole(node, tensor_axes(node.type.shape), {anchor.name: zero})
        for piece, operand in zip(anchor.op.pieces, self.network.operands(anchor), strict=True):
            for inner in self._slices(operand):
                values = dict(zip(piece.axes, inner.at, strict=True))
                at = tuple(position.substitute(values) for position in piece.at)
                inside = within(at, anchor.op.to) if anchor.op.crops else ()
                guard = conjoin(inner.guard + inside)
                if guard is not None:  # Otherwise all of it is cropped.
                    value = self._element(node, at, {anchor.name: inner.value})
                    yield _ResultSlice(inner.axes, at, guard, value)

    def _whole(self, node: Node, axes: Axes, known: Mapping[str, Expr]) -> _ResultSlice:
        return _ResultSlice(axes, tuple(map(index, axes)), (), self._element(node, axes, known))

    def _anchor(self, node: Node) -> Node | None:
        """Follows pointwise operands back to the member whose loops `node` adopts, if any."""
        if node.name not in self.members:
            return None
        if not is_inlined(node):
            return node
        for name in pointwise_operands(self.network, node):
            if anchor := self._anchor(self.network[name]):
                return anchor
        return None

    def _element(self, node: Node, at: Sequence[IndexLike], known: Mapping[str, Expr]) -> Expr:
        """Returns the element of `node` at logical indices. `known` gives that of some nodes."""
        if node.name in known:
            return known[node.name]
        if node.name in self.buffers:
            return self.buffers[node.name][node.type.layout.indices(at)]
        formula = self.network.formula(node)
        value = substitute(formula.value, dict(zip(formula.axes, at, strict=True)))
        return self._inline_operands(node, value, known)

    def _inline_operands(self, node: Node, value: Expr, known: Mapping[str, Expr]) -> Expr:
        """Replaces each load in `value`, from the formula of `node`, with its operand's element."""
        if isinstance(value, Load):
            source = self.network[roles(node)[value.buffer.name]]
            return self._element(source, value.indices, known)
        if isinstance(value, IndirectLoad):  # Its source is always an argument of the kernel.
            source = self.network[roles(node)[value.buffer.name]]
            indices = tuple(value.indices[axis] for axis in source.type.layout.order)
            value = replace(value, buffer=self.buffers[source.name], indices=indices)
        return map_children(value, lambda part: self._inline_operands(node, part, known))
