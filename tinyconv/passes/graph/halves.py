"""Makes a half-precision graph compute in float32.

    %x: f16 = input()                %x: f16 = input()
    %y: f16 = conv(%x, %w)    ->     %y: f32 = conv(cast(%x), %w)
    return %y                        return cast(%y)

So halves are left only in arguments, and where the graph itself asks for a rounding.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tinyconv.ir import ops
from tinyconv.ir.dtypes import HALVES, DType
from tinyconv.ir.graph import Control, Network, Node, make_node
from tinyconv.ir.names import Namer
from tinyconv.ir.ops.base import constant_of
from tinyconv.passes.graph.constants import folded
from tinyconv.passes.graph.rewriter import eliminate_dead_code


def _in_float32(op: ops.Op) -> ops.Op:
    """Makes an op with a half-precision result give float32, once its operands are float32."""
    if isinstance(op, ops.Constant):
        return constant_of(folded(ops.Cast("float32"), op.data), op.is_parameter)
    if isinstance(op, ops.Input):
        return ops.Input(replace(op.type, dtype="float32"))
    if op.is_built_in and hasattr(op, "dtype"):  # An attribute sets the result's dtype.
        changes: dict[str, Any] = {"dtype": "float32"}
        return replace(op, **changes)
    return op


def _rounds(op: ops.Op) -> bool:
    return isinstance(op, ops.Cast) and op.rounds


def widen_halves(network: Network, keeps_ports: bool = True) -> Network:
    """Computes in float32, with casts after the inputs and before the outputs.

    Without `keeps_ports`, as in a region, the inputs and the outputs become float32 too.
    """
    if HALVES.isdisjoint(node.type.dtype for node in network.all_nodes()):
        return network
    nodes: dict[str, Node] = {}
    wide: dict[str, Node] = {}  # what the readers of each old value read instead
    new_name = Namer(network.by_name, nodes)

    def cast(node: Node, dtype: DType) -> Node:
        name = new_name(f"{node.name}.{dtype}")
        return nodes.setdefault(name, make_node(name, ops.Cast(dtype), [node], node.layer))

    for old in network.nodes:
        op = old.op
        operands = [wide[name] for name in old.inputs]
        stays_half = keeps_ports if isinstance(op, ops.Input) else _rounds(op)
        if old.type.dtype in HALVES and not stays_half:
            op = _in_float32(op)
        if isinstance(op, Control):
            regions = [replace(r, network=widen_halves(r.network, False)) for r in op.regions]
            op = op.with_regions(regions)
        if isinstance(op, ops.Cast) and op.dtype == operands[0].type.dtype:
            if old.name not in network.results:  # Even a copy would part a layer from its norm.
                wide[old.name] = operands[0]
                continue
            op = ops.Elementwise("copy")
        node = replace(make_node(old.name, op, operands, old.layer), folded=old.folded)
        nodes[old.name] = node
        wide[old.name] = cast(node, "float32") if node.type.dtype in HALVES else node

    outputs = []
    for output in network.outputs:
        node = (nodes if keeps_ports else wide)[output.value]
        dtype = network[output.value].type.dtype
        if keeps_ports and node.type.dtype != dtype:
            node = cast(node, dtype)
        outputs.append(replace(output, value=node.name))
    return eliminate_dead_code(
        replace(network, nodes=tuple(nodes.values()), outputs=tuple(outputs))
    )
