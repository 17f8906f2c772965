"""Defines the graph IR: typed values in SSA form, each defined by one node and known by its name.

A `Network` is immutable, and a pass returns a new one. The same classes serve from the graph as
built until `lower_to_loops`. On the way, passes fill in each node's kernel, layout and tiling.

A node's op may hold networks of its own, as its regions. regions.py defines those ops.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import cast

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.ir.binding import bind, names_in, sizes_in, symbols_in
from tinyconv.ir.dtypes import DType
from tinyconv.ir.formula import Formula
from tinyconv.ir.frozen import cached_property, frozen
from tinyconv.ir.ops import Constant, Input, Op, Queue, RandomKey
from tinyconv.ir.ops.requirements import constraints_of
from tinyconv.ir.sizes import Symbol
from tinyconv.ir.tiling import AnyTiling, RowTiling
from tinyconv.ir.types import Layout, Shape, TensorType

TOKEN = TensorType.plain((), "bool")
"""The type of a `Control` node that has no value of its own. It is never stored."""

Guarded = tuple[tuple[int, str], ...]
"""Shape constraints: each is a size that must not be negative, with the message for when it is."""


class BindingTime(IntEnum):
    """Says when a value is known. A later time compares as greater."""

    CONSTANT = 0  # with the graph's structure, as is a table that an algorithm needs
    PARAMETER = 1  # once the weights are, which need not be until the code exists
    INPUT = 2  # on each call


@frozen
class Node:
    """Applies an op to the values named in `inputs`, and defines the value `name`."""

    name: str
    op: Op
    inputs: tuple[str, ...]
    type: TensorType
    layer: str  # the node of the user's graph that this one came from
    kernel: str | None = None  # after fusion, the node whose kernel computes this one
    tiling: AnyTiling | None = None  # the schedule of a reduction, once it is planned
    is_fused_tile: bool = (
        False  # it is inside a fused tile: each task computes the box that it needs
    )
    folded: tuple[str, ...] = ()  # further layers that a pass folded or merged into this node
    algorithm: str = ""  # for reports: that of a convolution, and of the sums that it becomes
    rematerialized: bool = False  # in a backward graph, it is a copy of a forward node

    @property
    def layers(self) -> tuple[str, ...]:
        """Lists every layer of the user's graph that this node computes a part of."""
        return self.layer, *self.folded

    @cached_property
    def size_names(self) -> frozenset[str]:
        """Names the dynamic sizes among its op's attributes."""
        return names_in(self.op)

    @property
    def regions(self) -> tuple[Region, ...]:
        return self.op.regions if isinstance(self.op, Control) else ()

    @property
    def is_token(self) -> bool:
        """Tells whether it is a node of control flow that has no value of its own."""
        return self.op.is_control and not isinstance(self.op, Result)

    @property
    def binding(self) -> BindingTime:
        """Tells when the value is known, provided that constants have been folded.

        Before that, ask `Network.bindings`.
        """
        if not isinstance(self.op, Constant):
            return BindingTime.INPUT
        return BindingTime.PARAMETER if self.op.is_parameter else BindingTime.CONSTANT


@frozen
class Output:
    """A value that the caller receives. Several outputs may have the same value."""

    name: str
    value: str  # the name of a node
    layout: Layout  # in which the caller receives it


@frozen
class Network:
    """A graph: its nodes, each after those that it reads, and its outputs."""

    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]
    has_outer_sizes: bool = False  # it is a region's, and uses dynamic sizes from around that
    is_region: bool = False  # so steps copy its outputs, which need not be fresh arrays
    guarded_sizes: tuple[str, ...] = ()  # those in stated constraints, whose nodes are never dead

    @cached_property
    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    def __getitem__(self, name: str) -> Node:
        return self.by_name[name]

    @cached_property
    def inputs(self) -> tuple[Node, ...]:
        return tuple(node for node in self.nodes if isinstance(node.op, Input))

    @cached_property
    def results(self) -> frozenset[str]:
        """Gives the names of the values that are outputs."""
        return frozenset(output.value for output in self.outputs)

    @cached_property
    def output_layouts(self) -> dict[str, Layout]:
        """Maps each value that leaves the kernels' hands to the layout that it must have then.

        An output has that of the first such output, and an operand of a region is plain.
        """
        passed = (self[name] for node in self.nodes if node.regions for name in node.inputs)
        layouts = {node.name: Layout.plain(len(node.type.shape)) for node in passed}
        return layouts | {output.value: output.layout for output in reversed(self.outputs)}

    @cached_property
    def has_regions(self) -> bool:
        return any(node.op.is_control and node.regions for node in self.nodes)

    def all_nodes(self) -> Iterator[Node]:
        """Yields the nodes, each after those of its regions. A captured name comes up again."""
        for node in self.nodes:
            for region in node.regions:
                yield from region.network.all_nodes()
            yield node

    def all_networks(self) -> Iterator[Network]:
        """Yields this network, and then that of each region at any depth."""
        yield self
        for node in self.nodes:
            for region in node.regions:
                yield from region.network.all_networks()

    def scope_of(self, name: str) -> Network:
        """Returns the outermost network that has a node of this name."""
        return next((each for each in self.all_networks() if name in each.by_name), self)

    @cached_property
    def flattened(self) -> Network:
        """Gives the nodes of all regions as one network, to search and to draw but not to run.

        A capture is replaced by the value outside. Any other input of a region reads its operand,
        and a node with regions reads their outputs too.
        """
        if not self.has_regions:
            return self
        nodes: list[Node] = []

        def add(network: Network, passed: Mapping[str, str], captured: Mapping[str, str]) -> None:
            for node in (node for node in network.nodes if node.name not in captured):
                operands = [captured.get(name, name) for name in node.inputs]
                yielded: list[str] = []
                for region in node.regions:
                    ports = [port.name for port in region.network.inputs]
                    pairs = list(zip(ports, operands[len(operands) - len(ports) :], strict=True))
                    own = len(ports) - cast(Control, node.op).captures
                    add(region.network, dict(pairs[:own]), inner := dict(pairs[own:]))
                    yielded += (inner.get(o.value, o.value) for o in region.network.outputs)
                operands += [passed[node.name]] if node.name in passed else yielded
                nodes.append(replace(node, inputs=tuple(operands)))

        add(self, {}, {})
        return replace(self, nodes=tuple(nodes))

    def all_late_sizes(self) -> list[Symbol]:
        """Lists the sizes that its nodes define, in their order, and those in regions too."""
        definers = (node.op for node in self.all_nodes() if isinstance(node.op, Control))
        return [symbol for op in definers for symbol in symbols_in(op.sizes)]

    @cached_property
    def late_sizes(self) -> dict[str, str]:
        """Maps the name of each size that one of its own nodes defines to that node's name."""
        definers = ((node.op, node.name) for node in self.nodes if isinstance(node.op, Control))
        return {size: name for op, name in definers for size in sorted(names_in(op.sizes))}

    @property
    def guard_nodes(self) -> list[str]:
        """Names the nodes that define its `guarded_sizes`."""
        return [node for size, node in self.late_sizes.items() if size in self.guarded_sizes]

    @cached_property
    def queues(self) -> dict[Output, list[Queue]]:
        """Maps each output that a stream keeps as its history to the windows on it."""
        windows: dict[str, list[Queue]] = {}
        for node in self.inputs:
            if isinstance(node.op, Queue):
                windows.setdefault(node.op.source, []).append(node.op)
        return {output: windows[output.name] for output in self.outputs if output.name in windows}

    @cached_property
    def queued(self) -> frozenset[str]:
        """Gives the names of the values that join a stream's queues."""
        return frozenset(output.value for output in self.queues)

    @cached_property
    def uses(self) -> dict[str, list[str]]:
        """Maps each value to the names of the nodes that read it, each once and in order."""
        uses: dict[str, list[str]] = {name: [] for name in self.by_name}
        for node in self.nodes:
            for source in dict.fromkeys(node.inputs):
                uses.setdefault(source, []).append(node.name)
        return uses

    @cached_property
    def kernels(self) -> dict[str, list[Node]]:
        """Maps the name of each kernel's last node to all its nodes, in an order that can run."""
        members: dict[str, list[Node]] = {n.name: [] for n in self.nodes if n.kernel == n.name}
        for node in self.nodes:
            if node.kernel is not None:
                members[node.kernel].append(node)
        return members

    @cached_property
    def bindings(self) -> dict[str, BindingTime]:
        """Maps each value to when it is known, which is when the last of its operands is."""
        times: dict[str, BindingTime] = {}
        for node in self.nodes:
            latest = max((times[name] for name in node.inputs), default=node.binding)
            is_for_each_call = node.op.is_control or isinstance(node.op, Input)
            is_for_each_call = is_for_each_call or self.has_dynamic_attributes(node)
            times[node.name] = BindingTime.INPUT if is_for_each_call else latest
        return times

    @cached_property
    def fused_reductions(self) -> set[str]:
        """Names the fused reductions: the kernels that `fuse_rows` has formed."""
        return {n.kernel for n in self.nodes if n.kernel and isinstance(n.tiling, RowTiling)}

    @cached_property
    def has_dynamic_inputs(self) -> bool:
        return any(node.type.is_dynamic or isinstance(node.op, Queue) for node in self.inputs)

    @cached_property
    def is_dynamic(self) -> bool:
        """Tells whether any size is known only on a call."""
        if self.has_dynamic_inputs or self.has_outer_sizes:
            return True
        return any(node.op.is_control and node.size_names for node in self.nodes)

    def has_dynamic_attributes(self, node: Node) -> bool:
        """Tells whether a dynamic size is among the attributes of a node's op."""
        return self.is_dynamic and bool(node.size_names)

    def constraints(self) -> Guarded:
        """Returns what its own nodes require of the dynamic sizes."""
        found: dict[int, str] = {}
        for node in self.nodes if self.is_dynamic else ():
            slacks = constraints_of(node.op, *(operand.type for operand in self.operands(node)))
            for slack, problem in slacks.items():
                found.setdefault(slack, f"{node.op.label} {node.name!r}: {problem}")
        return tuple(found.items())

    def fitted(self, shapes: Sequence[Shape]) -> Network:
        """Specialises the network to the shapes of a call's arrays, which must be valid for it."""
        declared = (node.type.layout.shape(node.type.shape) for node in self.inputs)
        return bind(self, sizes_in(declared, shapes))

    def operands(self, node: Node) -> list[Node]:
        return [self[name] for name in node.inputs]

    def readers(self, node: Node) -> list[Node]:
        return [self[name] for name in self.uses[node.name]]

    def needed_for(self, names: Iterable[str], given: Container[str] = ()) -> set[str]:
        """Returns these values, and all that they or their sizes are computed from.

        The search stops at the values that are `given`.
        """
        needed, late = set(names), self.late_sizes
        for node in reversed(self.nodes):
            if node.name in needed and node.name not in given:
                needed.update(node.inputs)
                if late:
                    needed.update(late[name] for name in node.size_names & late.keys())
        return needed

    def first_draw(self, names: Iterable[str]) -> Node | None:
        """Returns the first node that reads the call's random key, if these values need any."""
        keys = {node.name for node in self.nodes if isinstance(node.op, RandomKey)}
        needed = self.needed_for(names) if keys else set()
        return next((n for n in self.nodes if n.name in needed and keys & set(n.inputs)), None)

    def has_one_reader(self, node: Node) -> bool:
        """Tells whether exactly one node reads the value, and it is no output."""
        return node.name not in self.results and len(self.readers(node)) == 1

    def written_by(self, members: Sequence[Node]) -> list[Node]:
        """Returns what a kernel of these nodes stores: the last, and any needed outside it."""
        inside = {node.name for node in members}
        shared = (
            node
            for node in members[:-1]
            if node.name in self.results or not inside.issuperset(self.uses[node.name])
        )
        return [*shared, members[-1]]

    def formula(self, node: Node) -> Formula:
        return node.op.formula_for(*(operand.type for operand in self.operands(node)))


@frozen
class Region:
    """A network inside a node. Its shape constraints apply only if it runs."""

    network: Network
    constraints: Guarded = ()

    @staticmethod
    def of(nodes: Iterable[Node], outputs: Iterable[str], assumptions: Guarded = ()) -> Region:
        """Makes the region that returns the named values, with the constraints of its nodes."""
        by_name = {node.name: node for node in nodes}
        results = (
            Output(f"output{number}", name, Layout.plain(len(by_name[name].type.shape)))
            for number, name in enumerate(outputs)
        )
        has_sizes = any(node.size_names for node in by_name.values())
        network = Network(tuple(by_name.values()), tuple(results), has_sizes, is_region=True)
        constraints = tuple((dict(network.constraints()) | dict(assumptions)).items())
        guarded = tuple(sorted(names_in(constraints)))
        return Region(replace(network, guarded_sizes=guarded), constraints)

    @property
    def input_types(self) -> list[TensorType]:
        return [node.type for node in self.network.inputs]

    @property
    def output_types(self) -> list[TensorType]:
        return [self.network[output.value].type for output in self.network.outputs]


class Control(Op):
    """Is the base of the ops that the program's own steps carry out, and no kernel."""

    sizes: tuple[int, ...] = ()  # the late sizes that it defines, each a lone symbol

    is_control = True
    has_formula = False
    needs_own_loops = True
    takes_integers = True

    @property
    def regions(self) -> tuple[Region, ...]:
        return ()

    def with_regions(self, regions: Sequence[Region]) -> Control:
        return self

    @property
    def captures(self) -> int:
        """Counts its last operands, which go unchanged to the last inputs of each region."""
        return 0

    @property
    def results(self) -> list[TensorType]:
        """Lists the types of the values that `Result` nodes can pick."""
        return []


@frozen
class Result(Control):
    """Picks one result of its operand, which is a node with regions."""

    number: int
    to: Shape
    dtype: DType

    def infer(self, *types: TensorType) -> TensorType:
        return TensorType.plain(self.to, self.dtype)


def make_node(name: str, op: Op, operands: Iterable[Node], layer: str | None = None) -> Node:
    """Makes a node and infers its type. A mistake raises an error with the node's name."""
    operands = tuple(operands)
    try:
        inferred = op.checked_type(*(operand.type for operand in operands))
    except (GraphError, UnsupportedError) as error:
        raise type(error)(f"{op.label} {name!r}: {error}") from None
    return Node(name, op, tuple(operand.name for operand in operands), inferred, layer or name)
