"""Makes a constant of whatever does not depend on an input.

    %w = constant()                 ->    %f = constant()
    %f = flip(%w, dims=(2, 3))

`fold_constants` computes it now. `fold_weights` comes after the point from which a program is
cached by its structure alone, so it only records how.

A large broadcast stays as it is, since it costs nothing to read, unless a layer needs it packed.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tinyconv.ir import ops
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import Binding, Network, Node, evaluate_node
from tinyconv.ir.lazy_arrays import LazyArray
from tinyconv.ir.ops.base import LazyConstant
from tinyconv.ir.ops.movement import LARGEST_BROADCAST
from tinyconv.ir.sizes import size_hint
from tinyconv.passes.graph.rewriter import Rewriter, Rule, rewrite

WEIGHTED = ops.Conv, ops.ConvTranspose, ops.Linear, ops.Matmul, ops.BatchNorm


def constant_value(node: Node) -> Array | None:
    return node.op.array if isinstance(node.op, ops.Constant) else None


def _compute(rewriter: Rewriter, node: Node) -> Node | None:
    """A value with no elements never needs its operands."""
    operands = rewriter.operands(node)
    if node.type.is_dynamic and not node.type.size:
        zero = rewriter.add(ops.Constant(np.zeros((), node.type.dtype), False))
        return rewriter.add(ops.Expand(node.type.shape), zero)
    if node.type.size and any(x.binding == Binding.INPUT for x in operands):
        return None
    arrays = [x.op.array for x in operands if isinstance(x.op, ops.Constant) and node.type.size]
    is_parameter = any(x.binding == Binding.PARAMETER for x in operands)
    return replace(node, op=ops.Constant(evaluate_node(node, arrays), is_parameter), inputs=())


def fold(rewriter: Rewriter, node: Node) -> Node | None:
    """`node` as a recipe, if its operands are constants."""
    if not node.type.size:
        return _compute(rewriter, node)
    known = [x.op.data for x in rewriter.operands(node) if isinstance(x.op, ops.Constant)]
    if len(known) < len(node.inputs) or isinstance(node.op, ops.InsertSlices | ops.Recurrence):
        return None
    formula = node.op.formula_for(*(x.type for x in rewriter.operands(node)))
    operands = dict(zip(node.op.operand_names(len(known)), known, strict=True))
    return replace(node, op=LazyConstant(LazyArray(formula, operands)), inputs=(), algorithm="")


def _fold_all(network: Network, folding: Rule) -> Network:
    in_weights: set[str] = set()
    for node in reversed(network.nodes):
        if node.name in in_weights or isinstance(node.op, WEIGHTED):
            in_weights.update(node.inputs[node.name not in in_weights :])

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        is_large = isinstance(node.op, ops.Expand) and size_hint(node.type.size) > LARGEST_BROADCAST
        stays = isinstance(node.op, ops.Input | ops.Constant)
        stays |= is_large and node.name not in in_weights
        stays |= bool(node.type.size) and network.has_sizes(node)
        return None if stays else folding(rewriter, node)

    return rewrite(network, rule)


def fold_constants(network: Network) -> Network:
    return _fold_all(network, _compute)


def fold_weights(network: Network) -> Network:
    return _fold_all(network, fold)
