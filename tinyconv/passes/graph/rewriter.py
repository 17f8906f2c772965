"""Provides `rewrite`, the loop in which graph passes run, and dead-code elimination.

A pass is a *rule*. It is called on each node in order, may add nodes through the `Rewriter`, and
returns the node that takes the old one's place:

    def rule(rewriter, node):
        if node.op == ops.Elementwise("relu"):
            return rewriter.add(ops.Elementwise("clip", (0, 6)), *rewriter.operands(node))
        return None  # The node stays.

To spell out a formula, a rule calls `read` to get a buffer for each operand, builds an expression
over those buffers, and passes it to `compute`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.dtypes import IDENTITY
from tinyconv.ir.expr import Buffer, Const, Load, all_reads
from tinyconv.ir.formula import Formula, extents
from tinyconv.ir.graph import Network, Node, make_node
from tinyconv.ir.lazy_arrays import Data
from tinyconv.ir.names import Namer
from tinyconv.ir.ops.base import constant_of
from tinyconv.passes.graph.queries import is_reduction


class Rewriter:
    """Collects the nodes of the new network. Each is named after the node being replaced."""

    def __init__(self, old: Network) -> None:
        self.old = old
        self.nodes: dict[str, Node] = {}  # the new network so far
        self._new_name = Namer(old.by_name, self.nodes)
        self._read: dict[str, Node] = {}  # the node that each buffer's name stands for now
        self.current: Node  # the node that the rule was called on

    def operands(self, node: Node) -> list[Node]:
        """Returns a node's operands as they are in the new network."""
        return [self.nodes[name] for name in node.inputs]

    def put(self, node: Node) -> Node:
        """Adds a finished node, or replaces the one with its name."""
        self.nodes[node.name] = node
        return node

    def add(self, op: ops.Op, *operands: Node, part: str | None = None) -> Node:
        """Adds a node for `op`, in the current node's layer. Its name ends in `part`."""
        name = self._new_name(f"{self.current.name}.{part or op.label}")
        node = make_node(name, op, operands, self.current.layer)
        is_sum = isinstance(op, ops.Conv) or is_reduction(node)
        algorithm = self.current.algorithm if is_sum else ""
        if self.current.folded or algorithm:
            node = replace(node, folded=self.current.folded, algorithm=algorithm)
        return self.put(node)

    def constant(self, data: Data, part: str) -> Node:
        return self.add(constant_of(data), part=part)

    def read(self, node: Node, role: str) -> Buffer:
        """Returns a buffer named `role`, by which later formulas can index `node`.

        The name stands for that node until it is read again for another.
        """
        self._read[role] = node
        return node.type.logical(role)

    def compute(
        self,
        kind: str,
        formula: Formula,
        staged: bool = False,
        unrolled: tuple[str, ...] = (),
        safeguard: bool = False,
    ) -> Node:
        """Adds a `Compute` node, whose operands are the nodes that the formula's buffers name."""
        if formula.combine:
            identity = Const(IDENTITY[formula.combine], formula.value.dtype)
            # Every window may hold only padding, or an axis no elements.
            if formula.value == identity or 0 in extents(formula.over):
                formula = Formula(formula.axes, identity)
        buffers = _buffers_read(formula)
        op = ops.Compute(kind, formula, buffers, staged, unrolled, safeguard=safeguard)
        return self.add(op, *(self._read[buffer.name] for buffer in buffers))

    def source(self, load: Load) -> Node:
        """Returns the node that a load reads."""
        return self._read[load.buffer.name]

    def open(self, node: Node) -> Formula:
        """Returns a node's formula, and lets later formulas use its buffers, as `read` does."""
        operands = self.operands(node)
        self._read.update(zip(node.op.operand_names(len(operands)), operands, strict=True))
        return node.op.formula_for(*(operand.type for operand in operands))

    def redefine(self, node: Node, formula: Formula) -> Node:
        """Returns a `Compute` node with another formula, and the operands that it reads."""
        assert isinstance(node.op, ops.Compute)
        buffers = _buffers_read(formula)
        op = replace(node.op, definition=formula, operands=buffers)
        return replace(node, op=op, inputs=tuple(self._read[b.name].name for b in buffers))


def _buffers_read(formula: Formula) -> tuple[Buffer, ...]:
    return tuple(dict.fromkeys(read.buffer for read in all_reads(formula.value)))


Rule = Callable[[Rewriter, Node], Node | None]


def rewrite(network: Network, rule: Rule) -> Network:
    """Applies `rule` to each node in order, and then drops dead code.

    The rule gets a `Rewriter` and a node, and returns the node to take its place, or None to keep
    it. A value keeps its name when its definition changes.
    """
    rewriter = Rewriter(network)
    aliases: dict[str, str] = {}  # for values that another node stands in for
    for old in network.nodes:
        node = old
        if not aliases.keys().isdisjoint(old.inputs):
            node = replace(old, inputs=tuple(aliases.get(name, name) for name in old.inputs))
        rewriter.current = node
        count = len(rewriter.nodes)
        new = rule(rewriter, node) or node
        if len(rewriter.nodes) > count and new.name == next(reversed(rewriter.nodes)):
            # The rule returned the last node that it added, which takes over the old name.
            new = replace(rewriter.nodes.pop(new.name), name=node.name)
        if new.name == node.name:
            rewriter.put(new)
        else:
            aliases[node.name] = new.name
    outputs = (replace(o, value=aliases.get(o.value, o.value)) for o in network.outputs)
    nodes = tuple(rewriter.nodes.values())
    return eliminate_dead_code(replace(network, nodes=nodes, outputs=tuple(outputs)))


def drop_detaches_and_dead_code(network: Network) -> Network:
    """Removes the `detach` nodes, which only `grad` reads, and what no output depends on."""
    detach = ops.Elementwise("detach")

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        return rewriter.operands(node)[0] if node.op == detach else None

    return rewrite(network, rule)


def eliminate_dead_code(network: Network) -> Network:
    """Drops the nodes that no output depends on.

    Inputs stay, since callers still pass them. So does a late size that a call must check.
    """
    inputs = (node.name for node in network.inputs)
    live = network.needed_for([*network.results, *network.guard_nodes, *inputs])
    if len(live) == len(network.nodes):
        return network
    return replace(network, nodes=tuple(node for node in network.nodes if node.name in live))
