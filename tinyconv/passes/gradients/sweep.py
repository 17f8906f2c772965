"""Provides the builder through which the rules of differentiation add nodes to a backward graph."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tinyconv.ir import ops
from tinyconv.ir.binding import names_in
from tinyconv.ir.expr import Const, all_reads, loads
from tinyconv.ir.graph import Network, Node, make_node
from tinyconv.ir.names import Namer
from tinyconv.ir.types import Shape, TensorType, span


class Sweep:
    """Holds the forward nodes, and the backward ones that have been added so far."""

    def __init__(self, network: Network, taken: set[str] | None = None) -> None:
        self.forward = network
        self.nodes = dict(network.by_name)
        self.layer = ""
        self._taken = taken or {node.name for node in network.all_nodes()} | names_in(network)
        self._namer = Namer(self._taken)
        self._numbers: dict[tuple[float, str], Node] = {}
        self._made = {(node.op, node.inputs): node for node in network.nodes if node.inputs}

    def begin(self, layer: str) -> None:
        """Sets the layer that the next nodes belong to, and are named after."""
        self.layer = layer

    def new_name(self, stem: str) -> str:
        """Returns a name that no value and no size has, in any region."""
        self._taken.add(name := self._namer(stem))
        return name

    def inside(self, region: Network) -> Sweep:
        """Starts a sweep of a region's network, whose new nodes get names of their own."""
        inner = Sweep(region, self._taken)
        inner.begin(self.layer)
        return inner

    def operands(self, node: Node) -> list[Node]:
        return [self.nodes[name] for name in node.inputs]

    def add(self, op: ops.Op, *operands: Node) -> Node:
        """Adds a node, or returns the one that already applies this op to these operands."""
        key = op, tuple(operand.name for operand in operands)
        if not operands or key not in self._made:
            node = make_node(self.new_name(self.layer), op, operands, self.layer)
            self.nodes[node.name] = self._made[key] = node
        return self._made[key]

    def apply(self, function: str, *operands: Node | float) -> Node:
        """Adds an elementwise function. A number takes the dtype of the last node among the
        operands.
        """
        like = next(x for x in reversed(operands) if isinstance(x, Node))
        nodes = (x if isinstance(x, Node) else self.number(x, like.type) for x in operands)
        return self.add(ops.Elementwise(function), *nodes)

    def plus(self, first: Node, second: Node) -> Node:
        return self.apply("add", first, second)

    def number(self, value: float, like: TensorType) -> Node:
        """Returns a scalar constant with the dtype of `like`."""
        key = value, like.dtype
        if key not in self._numbers:
            constant = ops.Constant(np.array(value, like.dtype), is_parameter=False)
            self._numbers[key] = self.add(constant)
        return self._numbers[key]

    def zeros(self, like: TensorType) -> Node:
        return self.add(ops.Expand(like.shape), self.number(0, like))

    def reshape(self, x: Node, shape: Sequence[int]) -> Node:
        return x if x.type.shape == tuple(shape) else self.add(ops.Reshape(tuple(shape)), x)

    def fitted(self, x: Node, shape: Shape) -> Node:
        """Gives a value a shape that is written in other sizes, but equals its own in a call."""
        whole = tuple(span(0, 1, size) for size in shape)
        return x if x.type.shape == shape else self.add(ops.Slice(whole), x)

    def pullback(
        self, op: ops.Op, operands: Sequence[Node | Shape], number: int, *cotangent: Node
    ) -> Node | None:
        """Derives the cotangent of operand `number` from the formula of `op`. None means zeros.

        `cotangent` is that of the op's result, and for a maximum also its `FirstMaximum`. For an
        operand that the gradient does not read, its shape is enough.
        """
        dy = cotangent[0].type
        types = [x.type if isinstance(x, Node) else TensorType.plain(x, dy.dtype) for x in operands]
        shapes = tuple(x.shape for x in types)
        # A first version takes every operand, to see which of them its formula reads.
        whole = ops.Pullback(op, shapes, number, needs=tuple(range(len(types))))
        formula = whole.formula_for(*(x.type for x in cotangent), *types)
        if isinstance(formula.value, Const):
            return None
        read = loads(formula.value)
        if [formula.value] == read and formula.is_pointwise_in(read[0].buffer.name):
            return cotangent[0]  # It passes through unchanged, as for an addition.

        roles = op.operand_names(len(types))
        names = {load.buffer.name for load in all_reads(formula.value)}
        # An operand of another dtype is passed even if unread, since only its shape is stored.
        needs = [n for n, x in enumerate(types) if roles[n] in names or x.dtype != dy.dtype]
        needed = [x for n, x in enumerate(operands) if n in needs and isinstance(x, Node)]
        return self.add(ops.Pullback(op, shapes, number, tuple(needs)), *cotangent, *needed)
