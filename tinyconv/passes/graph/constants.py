"""Folds constants: replaces each node that depends on no input by its value.

    %w = constant()                 ->    %f = constant()
    %f = flip(%w, dims=(2, 3))

`fold_constants` computes the value at once. `fold_weights` runs after the cache of programs has
taken its key, where no pass may read a weight. So it makes lazy constants, which are computed when
the program is loaded. That is how weights are prepacked.

Both also replace each tensor that has no elements, even one that depends on an input, so that no
kernel has to compute it.

A large broadcast stays as it is, since it costs nothing to read, unless a layer needs it packed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tinyconv.ir import ops
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import BindingTime, Network, Node, evaluate_node
from tinyconv.ir.lazy_arrays import LazyArray
from tinyconv.ir.ops.base import LazyConstant
from tinyconv.ir.ops.movement import LARGEST_BROADCAST
from tinyconv.ir.sizes import size_hint
from tinyconv.passes.graph.rewriter import Rewriter, Rule, rewrite


def constant_value(node: Node) -> Array | None:
    """Returns the array of a constant node, or None for any other node."""
    return node.op.array if isinstance(node.op, ops.Constant) else None


def _is_empty(node: Node) -> bool:
    """Tells whether a node has no elements, whatever the dynamic sizes are."""
    return not node.type.size


def _as_constant(node: Node, operands: Sequence[Node], array: Array) -> Node:
    """Returns `node` as the constant `array`, which is a parameter if any operand is one."""
    is_parameter = any(x.binding == BindingTime.PARAMETER for x in operands)
    return replace(node, op=ops.Constant(array, is_parameter), inputs=())


def _replace_empty(rewriter: Rewriter, node: Node) -> Node:
    """Returns a node that stands for an empty one, and reads none of its operands."""
    if node.type.is_dynamic:  # No array has a dynamic shape, but a broadcast can.
        zero = rewriter.add(ops.Constant(np.zeros((), node.type.dtype), is_parameter=False))
        return rewriter.add(ops.Expand(node.type.shape), zero)
    return _as_constant(node, rewriter.operands(node), np.empty(node.type.shape, node.type.dtype))


def _fold_now(rewriter: Rewriter, node: Node) -> Node | None:
    """Returns `node` as a constant, if its operands are constants or it has no elements."""
    if _is_empty(node):
        return _replace_empty(rewriter, node)
    # Nodes are visited in order, so each operand that could be folded is a `Constant` by now.
    operands = rewriter.operands(node)
    if not all(isinstance(x.op, ops.Constant) for x in operands):
        return None
    # `array` gives the elements, and computes them if the constant is lazy.
    arrays = [x.op.array for x in operands if isinstance(x.op, ops.Constant)]
    return _as_constant(node, operands, evaluate_node(node, arrays))


def fold_lazily(rewriter: Rewriter, node: Node) -> Node | None:
    """Returns `node` as a lazy constant, if it has a formula and its operands are constants."""
    if _is_empty(node):
        return _replace_empty(rewriter, node)
    operands = rewriter.operands(node)
    # Unlike `array`, `data` computes nothing: a lazy operand stays lazy.
    arrays = [x.op.data for x in operands if isinstance(x.op, ops.Constant)]
    if len(arrays) < len(operands) or not node.op.has_formula:
        return None
    formula = node.op.formula_for(*(x.type for x in operands))
    by_role = dict(zip(node.op.operand_names(len(arrays)), arrays, strict=True))
    # `algorithm` tells reports how a kernel computes the node, and no kernel computes a constant.
    return replace(node, op=LazyConstant(LazyArray(formula, by_role)), inputs=(), algorithm="")


def _parts_of_weights(network: Network) -> set[str]:
    """Names the values that are a layer's weights, or that those are computed from."""
    names: set[str] = set()
    for node in reversed(network.nodes):
        if node.name in names:
            names.update(node.inputs)
        elif node.op.has_weights:
            names.update(node.inputs[1:])
    return names


def _fold_all(network: Network, fold_node: Rule) -> Network:
    """Applies `fold_node` to each node that may become a constant."""
    parts_of_weights = _parts_of_weights(network)

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        if node.op.is_source:
            return None
        if not _is_empty(node) and network.has_dynamic_attributes(node):
            return None  # Its value depends on the call's sizes, even if its operands do not.
        is_large = isinstance(node.op, ops.Expand) and size_hint(node.type.size) > LARGEST_BROADCAST
        if is_large and node.name not in parts_of_weights:
            return None
        return fold_node(rewriter, node)

    return rewrite(network, rule)


def fold_constants(network: Network) -> Network:
    """Computes with NumPy every value that depends on no input."""
    return _fold_all(network, _fold_now)


def fold_weights(network: Network) -> Network:
    """Makes a lazy constant of every value that depends on no input."""
    return _fold_all(network, fold_lazily)
