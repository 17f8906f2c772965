"""Answers the questions about a node that fusion, planning and lowering all ask.

Once convolutions are lowered, a node inside a kernel is one of three things. A *reduction* has
loops of its own, which the planner tiles. A *staged* node is stored in the kernel's scratch, as
with Halide's `compute_at`. Nearly every other node is *inlined* into its reader's expression.
"""

from __future__ import annotations

from tinyconv.ir import ops
from tinyconv.ir.contraction import Contraction
from tinyconv.ir.expr import gathers
from tinyconv.ir.formula import Formula
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import Var, index
from tinyconv.ir.sizes import size_hint


def is_safeguard(node: Node) -> bool:
    """Tells whether a node checks a result of Winograd's algorithm, or stands in for one."""
    return isinstance(node.op, ops.Compute) and node.op.safeguard


def is_reduction(node: Node) -> bool:
    """Tells whether a node is a reduction for the planner to tile.

    A safeguard's sum is not, and nor is an indirect one, since they follow fixed schedules.
    """
    return _combines(node) and not (is_safeguard(node) or node.op.reads_indirectly)


def _combines(node: Node) -> bool:
    return isinstance(node.op, ops.Compute) and node.op.definition.combine is not None


def is_indirect_sum(node: Node) -> bool:
    """Tells whether a node is a sum or a maximum whose terms are read at computed positions."""
    return _combines(node) and node.op.reads_indirectly


def row_axis(formula: Formula) -> Var | None:
    """Returns the longest axis of an indirect sum's result along which its positions are equal."""
    read = gathers(formula.value)[0]
    shared = read.origin.variables.difference(*(at.variables for at in read.children))
    rows = [axis for axis in formula.axes if axis in shared]
    return max(rows, key=lambda axis: size_hint(axis.extent), default=None)


def is_staged(node: Node) -> bool:
    """Tells whether a node is stored in scratch inside its reader's kernel."""
    return isinstance(node.op, ops.Compute) and node.op.staged


def is_linear_map(node: Node) -> bool:
    """Tells whether a node is a small unrolled matrix product, as Winograd's maps are."""
    return isinstance(node.op, ops.Compute) and bool(node.op.unrolled)


def is_inlined(node: Node) -> bool:
    """Tells whether a node inside a kernel is only a part of its reader's expression."""
    return not (is_reduction(node) or is_staged(node) or node.op.needs_own_loops)


def roles(node: Node) -> dict[str, str]:
    """Maps each buffer of a node's formula to the name of the value behind it."""
    return dict(zip(node.op.operand_names(len(node.inputs)), node.inputs, strict=True))


def weight_stages(network: Network, node: Node) -> list[Node]:
    """Lists the stages in which a product's kernel packs its own weights, last one first."""
    weight = Contraction(network.formula(node)).weight
    if weight is None:
        return []
    stages = []
    source = network[roles(node)[weight.buffer.name]]
    while is_staged(source):
        stages.append(source)
        if not source.inputs:
            break
        source = network[source.inputs[0]]
    return stages


def is_pointwise_in(network: Network, reader: Node, name: str) -> bool:
    """Tells whether each element of `reader` reads just the same element of `name`."""
    formula = network.formula(reader)
    used = [role for role, value in roles(reader).items() if value == name and formula.reads(role)]
    if network.is_dynamic and isinstance(reader.op, ops.Elementwise):
        # Two dynamic sizes may be written differently, though every call finds them equal.
        same = tuple(map(index, formula.axes))
        return bool(used) and all(formula.reads(role)[0].indices == same for role in used)
    return bool(used) and all(map(formula.is_pointwise_in, used))


def pointwise_operands(network: Network, node: Node) -> list[str]:
    """Lists the operands in which a node is pointwise."""
    return [name for name in dict.fromkeys(node.inputs) if is_pointwise_in(network, node, name)]


def times_read(network: Network, reader: Node, name: str) -> int:
    """Counts the loads of the value `name` in the formula of `reader`."""
    formula = network.formula(reader)
    return sum(len(formula.reads(role)) for role, value in roles(reader).items() if value == name)
