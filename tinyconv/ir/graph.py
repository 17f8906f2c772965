"""Defines the graph IR: typed values in SSA form, each defined by one node and known by its name.

A `Network` is immutable, and a pass returns a new one. The same classes serve from the graph as
built until `lower_to_loops`. On the way, passes fill in each node's kernel, layout and tiling.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum

import numpy as np

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.ir.binding import bind, sizes_in, symbols_in
from tinyconv.ir.evaluate import Array
from tinyconv.ir.formula import Formula
from tinyconv.ir.frozen import cached_property, frozen
from tinyconv.ir.ops import Constant, Input, Op, Queue
from tinyconv.ir.tiling import AnyTiling, RowTiling
from tinyconv.ir.types import Layout, Shape, TensorType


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
        """Maps each value that is an output to the layout of the first such output."""
        return {output.value: output.layout for output in reversed(self.outputs)}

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
            times[node.name] = BindingTime.INPUT if self.has_dynamic_attributes(node) else latest
        return times

    @cached_property
    def fused_reductions(self) -> set[str]:
        """Names the fused reductions: the kernels that `fuse_rows` has formed."""
        return {n.kernel for n in self.nodes if n.kernel and isinstance(n.tiling, RowTiling)}

    @cached_property
    def is_dynamic(self) -> bool:
        """Tells whether any size is known only on a call."""
        return any(node.type.is_dynamic or isinstance(node.op, Queue) for node in self.inputs)

    def has_dynamic_attributes(self, node: Node) -> bool:
        """Tells whether a dynamic size is among the attributes of a node's op."""
        return self.is_dynamic and not isinstance(node.op, Constant) and bool(symbols_in(node.op))

    def fitted(self, shapes: Sequence[Shape]) -> Network:
        """Specialises the network to the shapes of a call's arrays, which must be valid for it."""
        declared = (node.type.layout.shape(node.type.shape) for node in self.inputs)
        return bind(self, sizes_in(declared, shapes))

    def operands(self, node: Node) -> list[Node]:
        return [self[name] for name in node.inputs]

    def readers(self, node: Node) -> list[Node]:
        return [self[name] for name in self.uses[node.name]]

    def needed_for(self, names: Iterable[str]) -> set[str]:
        """Returns these values, and all that they are computed from."""
        needed = set(names)
        for node in reversed(self.nodes):
            if node.name in needed:
                needed.update(node.inputs)
        return needed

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

    def evaluate(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Computes every value with NumPy, and returns them by name in their logical shapes."""
        values = dict(inputs)
        for node in self.nodes:
            if not isinstance(node.op, Input):
                values[node.name] = evaluate_node(node, [values[name] for name in node.inputs])
        return values


def evaluate_node(node: Node, operands: Sequence[Array]) -> Array:
    """Computes one node with NumPy. An empty result needs no operands."""
    if not node.type.size:
        return np.empty(node.type.shape, node.type.dtype)
    return node.op.evaluate(*operands)


def make_node(name: str, op: Op, operands: Iterable[Node], layer: str | None = None) -> Node:
    """Makes a node and infers its type. A mistake raises an error with the node's name."""
    operands = tuple(operands)
    try:
        inferred = op.checked_type(*(operand.type for operand in operands))
    except (GraphError, UnsupportedError) as error:
        raise type(error)(f"{op.label} {name!r}: {error}") from None
    return Node(name, op, tuple(operand.name for operand in operands), inferred, layer or name)
