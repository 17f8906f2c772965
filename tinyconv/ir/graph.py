"""The graph IR: typed values in SSA form, each defined by one node and known by its name."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from itertools import chain

import networkx as nx
import numpy as np

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.ir.binding import bind, symbols_in
from tinyconv.ir.evaluate import Array
from tinyconv.ir.formula import Formula
from tinyconv.ir.frozen import cached_property, frozen
from tinyconv.ir.ops import Constant, Input, Op, Queue
from tinyconv.ir.sizes import Size
from tinyconv.ir.tiling import AnyTiling, RowTiling
from tinyconv.ir.types import Layout, Shape, TensorType


class Binding(IntEnum):
    """When a value is known."""

    CONSTANT = 0  # with the graph's structure, as is a table that an algorithm needs
    PARAMETER = 1  # once the weights are, which need not be until the code exists
    INPUT = 2  # on each call


@frozen
class Node:
    name: str
    op: Op
    inputs: tuple[str, ...]
    type: TensorType
    layer: str  # the node of the user's graph that this one came from
    kernel: str | None = None  # after fusion, the node whose kernel computes this one
    tiling: AnyTiling | None = None
    banded: bool = False  # a layer's result, of which each task of its kernel computes a box
    folded: tuple[str, ...] = ()  # further layers that a pass folded into this node
    algorithm: str = ""  # of a convolution, and of the sums that it becomes

    @property
    def layers(self) -> tuple[str, ...]:
        return self.layer, *self.folded

    @property
    def binding(self) -> Binding:
        """Once constants are folded."""
        if not isinstance(self.op, Constant):
            return Binding.INPUT
        return Binding.PARAMETER if self.op.is_parameter else Binding.CONSTANT


@frozen
class Output:
    name: str
    value: str
    layout: Layout


@frozen
class Network:
    """Nodes, each after those that it reads, and the values that the caller receives."""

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
        return frozenset(output.value for output in self.outputs)

    @cached_property
    def queues(self) -> dict[Output, list[Queue]]:
        """The outputs that a stream keeps for itself, and the windows on each."""
        windows = [node.op for node in self.inputs if isinstance(node.op, Queue)]
        found = {o: [op for op in windows if op.source == o.name] for o in self.outputs}
        return {output: own for output, own in found.items() if own}

    @cached_property
    def edges(self) -> nx.DiGraph[str]:
        """An edge from each value to each of its readers."""
        edges: nx.DiGraph[str] = nx.DiGraph()
        edges.add_nodes_from(self.by_name)
        edges.add_edges_from((source, node.name) for node in self.nodes for source in node.inputs)
        return edges

    @cached_property
    def kernels(self) -> dict[str, list[Node]]:
        """The nodes of each kernel by the name of its last one, in an order that can run."""
        members: dict[str, list[Node]] = {n.name: [] for n in self.nodes if n.kernel == n.name}
        for node in self.nodes:
            if node.kernel is not None:
                members[node.kernel].append(node)
        return members

    @cached_property
    def bindings(self) -> dict[str, Binding]:
        """A value is known when the last of its operands is."""
        found: dict[str, Binding] = {}
        for node in self.nodes:
            known = max(map(found.__getitem__, node.inputs), default=node.binding)
            found[node.name] = Binding.INPUT if self.has_sizes(node) else known
        return found

    @cached_property
    def row_kernels(self) -> set[str]:
        """Those that `fuse_rows` has formed."""
        return {n.kernel for n in self.nodes if n.kernel and isinstance(n.tiling, RowTiling)}

    @cached_property
    def is_dynamic(self) -> bool:
        return any(node.type.is_dynamic or isinstance(node.op, Queue) for node in self.inputs)

    def has_sizes(self, node: Node) -> bool:
        """Whether an open size is among the attributes of its op."""
        return self.is_dynamic and not isinstance(node.op, Constant) and bool(symbols_in(node.op))

    def fitted(self, shapes: Sequence[Shape]) -> Network:
        """With the sizes that the caller's arrays give. They must be ones that it takes."""
        forms = (node.type.layout.shape(node.type.shape) for node in self.inputs)
        pairs = zip(chain(*forms), chain(*shapes), strict=True)
        return bind(self, {s.symbol.name: n for s, n in pairs if isinstance(s, Size) and s.symbol})

    def operands(self, node: Node) -> list[Node]:
        return [self[name] for name in node.inputs]

    def readers(self, node: Node) -> list[Node]:
        return [self[name] for name in self.edges.successors(node.name)]

    def is_private(self, node: Node) -> bool:
        """Whether one node reads the value, and the caller does not."""
        return node.name not in self.results and len(self.readers(node)) == 1

    def written_by(self, members: Sequence[Node]) -> list[Node]:
        """The results of a kernel of these nodes: any that are needed outside it, and the last."""
        own = {node.name for node in members}
        shared = (
            node
            for node in members[:-1]
            if node.name in self.results or not own.issuperset(self.edges.successors(node.name))
        )
        return [*shared, members[-1]]

    def formula(self, node: Node) -> Formula:
        return node.op.formula_for(*(operand.type for operand in self.operands(node)))

    def evaluate(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Every value by name, in its logical shape, computed with NumPy."""
        values = dict(inputs)
        for node in self.nodes:
            if not isinstance(node.op, Input):
                values[node.name] = evaluate_node(node, [values[name] for name in node.inputs])
        return values


def evaluate_node(node: Node, operands: Sequence[Array]) -> Array:
    if not node.type.size:
        return np.empty(node.type.shape, node.type.dtype)
    return node.op.evaluate(*operands)


def make_node(name: str, op: Op, operands: Iterable[Node], layer: str | None = None) -> Node:
    """A node with its type inferred; a mistake raises with the node's name."""
    operands = tuple(operands)
    try:
        inferred = op.checked_type(*(operand.type for operand in operands))
    except (GraphError, UnsupportedError) as error:
        raise type(error)(f"{op.label} {name!r}: {error}") from None
    return Node(name, op, tuple(operand.name for operand in operands), inferred, layer or name)
