"""Computes now whatever does not depend on an input.

%w = constant()                 ->    %f = constant()
%f = flip(%w, dims=(2, 3))

A large broadcast stays as it is, since it costs nothing to read, unless a layer needs it packed.
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import Network, Node, evaluate_node
from tinyconv.ir.ops.movement import LARGEST_BROADCAST
from tinyconv.passes.graph.rewriter import Rewriter, rewrite

WEIGHTED = ops.Conv, ops.ConvTranspose, ops.Linear, ops.Matmul, ops.BatchNorm


def constant_value(node: Node) -> Array | None:
    return node.op.array if isinstance(node.op, ops.Constant) else None


def fold(rewriter: Rewriter, node: Node) -> Node | None:
    """`node` as a constant, if it is one. A value with no elements always is."""
    if isinstance(node.op, ops.Input | ops.Constant):
        return None
    operands = rewriter.operands(node)
    arrays = [array for operand in operands if (array := constant_value(operand)) is not None]
    if len(arrays) < len(operands) and node.type.size:
        return None
    return replace(node, op=ops.Constant(evaluate_node(node, arrays)), inputs=())


def fold_constants(network: Network) -> Network:
    in_weights: set[str] = set()
    for node in reversed(network.nodes):
        if node.name in in_weights or isinstance(node.op, WEIGHTED):
            in_weights.update(node.inputs[node.name not in in_weights :])

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        stays = isinstance(node.op, ops.Expand) and node.type.size > LARGEST_BROADCAST
        return None if stays and node.name not in in_weights else fold(rewriter, node)

    return rewrite(network, rule)
