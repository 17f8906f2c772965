"""Makes a half-precision graph compute in float32.

    %x: f16 = input()                %x: f16 = input()
    %y: f16 = conv(%x, %w)    ->     %y: f32 = conv(cast(%x), %w)
    return %y                        return cast(%y)

So halves are left only in arguments, and where the graph itself asks for a rounding.
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.dtypes import HALVES, DType
from tinyconv.ir.graph import Network, Node, make_node
from tinyconv.ir.names import Namer
from tinyconv.passes.graph.rewriter import eliminate_dead_code


def _in_float32(op: ops.Op) -> ops.Op:
    if isinstance(op, ops.Constant):
        return ops.Constant(op.array.astype("float32"), op.is_parameter)
    return replace(op, dtype="float32") if isinstance(op, ops.Cast | ops.Arange) else op


def widen_halves(network: Network) -> Network:
    if HALVES.isdisjoint(node.type.dtype for node in network.nodes):
        return network
    nodes: dict[str, Node] = {}
    wide: dict[str, Node] = {}
    new_name = Namer(network.by_name, nodes)

    def cast(node: Node, dtype: DType) -> Node:
        name = new_name(f"{node.name}.{dtype}")
        return nodes.setdefault(name, make_node(name, ops.Cast(dtype), [node], node.layer))

    for old in network.nodes:
        op, operands = old.op, [wide[name] for name in old.inputs]
        stays = isinstance(op, ops.Input) or (isinstance(op, ops.Cast) and op.rounds)
        op = _in_float32(op) if old.type.dtype in HALVES and not stays else op
        if isinstance(op, ops.Cast) and op.dtype == operands[0].type.dtype:
            op = ops.Elementwise("copy")
        node = replace(make_node(old.name, op, operands, old.layer), folded=old.folded)
        nodes[old.name] = node
        wide[old.name] = cast(node, "float32") if node.type.dtype in HALVES else node

    outputs = []
    for output in network.outputs:
        node, dtype = nodes[output.value], network[output.value].type.dtype
        node = node if node.type.dtype == dtype else cast(node, dtype)
        outputs.append(replace(output, value=node.name))
    return eliminate_dead_code(Network(tuple(nodes.values()), tuple(outputs)))
