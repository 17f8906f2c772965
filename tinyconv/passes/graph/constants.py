"""Folds constants: replaces each node that depends on no input by its value.

    %w = constant()                 ->    %f = constant()
    %f = flip(%w, dims=(2, 3))

`fold_weights` runs after the cache of programs has taken its key, where no pass may read a weight.
So it makes lazy constants, which are computed when the program is loaded. That is how weights are
prepacked. `fold_constants` computes a small value at once. It leaves a large one lazy too, such as
a transposed matrix, so that neither memory nor a saved program holds a weight twice.

Both also replace each tensor that has no elements, even one that depends on an input, so that no
kernel has to compute it.

A large broadcast stays as it is, since it costs nothing to read, unless a layer needs it packed.

A constant that a region captures moves into that region, so that it is folded and packed there.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import compress
from typing import TypeGuard

import numpy as np

from tinyconv.errors import InputError
from tinyconv.ir import ops
from tinyconv.ir.evaluate import Array
from tinyconv.ir.expr import gathers
from tinyconv.ir.graph import BindingTime, Control, Network, Node, Region
from tinyconv.ir.lazy_arrays import Data, LazyArray, computed, formulas_of, type_of_data
from tinyconv.ir.ops.base import Absent, LazyConstant, constant_of
from tinyconv.ir.ops.movement import LARGEST_BROADCAST
from tinyconv.ir.sizes import size_hint
from tinyconv.ir.tapes import LAZY_ARRAYS_REMEMBERED, tape_of
from tinyconv.passes.graph.rewriter import Rewriter, Rule, rewrite

FEWEST_LAZY_ELEMENTS = 256
# A lazy array computes a shared operand again for each use, so a longer chain is cut.
MOST_LAZY_FORMULAS = 12


def has_elements(op: ops.Op) -> TypeGuard[ops.Constant]:
    """Tells whether an op is a constant, and not one that a parsed text only names."""
    return isinstance(op, ops.Constant) and not isinstance(op, Absent)


def folded(op: ops.Op, *operands: Data, compute: Callable[[LazyArray], Array] = computed) -> Data:
    """Applies an op to constants. The result is lazy if it is large and cheap to compute."""
    types = tuple(map(type_of_data, operands))
    result = op.infer(*types)
    if not result.size:
        return np.empty(result.shape, result.dtype)
    if result.size >= FEWEST_LAZY_ELEMENTS and op.has_formula and op.is_built_in:
        formula = op.formula_for(*types)
        is_short = sum(1 for x in operands for _ in formulas_of(x)) < MOST_LAZY_FORMULAS
        # A gather is not put off, since it reports an index that is out of range.
        if is_short and not formula.combine and not gathers(formula.value):
            by_role = zip(op.operand_names(len(operands)), operands, strict=True)
            return LazyArray(formula, dict(by_role))
    if tape := tape_of(*operands):
        return tape.derive(op.evaluate, operands)
    return op.evaluate(*(compute(x) if isinstance(x, LazyArray) else computed(x) for x in operands))


def constant_value(node: Node) -> Array | None:
    """Returns the array of a constant node, or None for any other node."""
    return node.op.array if isinstance(node.op, ops.Constant) else None


def magnitude_of(array: Array) -> Array:
    """Returns the largest magnitude of any element, or NaN if one is that."""
    return np.asarray(np.maximum(array.max(), -array.min()))


def _is_empty(node: Node) -> bool:
    """Tells whether a node has no elements, whatever the dynamic sizes are."""
    return not node.type.size


def _as_constant(node: Node, operands: Sequence[Node], data: Data) -> Node:
    """Returns `node` as the constant `data`, which is a parameter if any operand is one."""
    is_parameter = any(x.binding == BindingTime.PARAMETER for x in operands)
    return replace(node, op=constant_of(data, is_parameter), inputs=())


def _replace_empty(rewriter: Rewriter, node: Node) -> Node:
    """Returns a node that stands for an empty one, and reads none of its operands."""
    if node.type.is_dynamic:  # No array has a dynamic shape, but a broadcast can.
        zero = rewriter.add(ops.Constant(np.zeros((), node.type.dtype), is_parameter=False))
        return rewriter.add(ops.Expand(node.type.shape), zero)
    return _as_constant(node, rewriter.operands(node), np.empty(node.type.shape, node.type.dtype))


def _fold_now(rewriter: Rewriter, node: Node, compute: Callable[[LazyArray], Array]) -> Node | None:
    """Returns `node` as a constant, if its operands are constants or it has no elements."""
    if _is_empty(node):
        return _replace_empty(rewriter, node)
    # Nodes are visited in order, so each operand that could be folded is a `Constant` by now.
    operands = rewriter.operands(node)
    if not all(isinstance(x.op, ops.Constant) for x in operands):
        return None
    arrays = [x.op.data for x in operands if isinstance(x.op, ops.Constant)]
    return _as_constant(node, operands, folded(node.op, *arrays, compute=compute))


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
    if rewriter.old.is_region and any(load.checked for load in gathers(formula.value)):
        return None  # Its index may be one that `fold_constants` found out of range.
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


def _with_constants_inside(rewriter: Rewriter, node: Node, op: Control) -> Node:
    """Returns a node without the captures that are constants, or that no region reads."""
    first = len(node.inputs) - op.captures
    captured = rewriter.operands(node)[first:]
    # These are the regions' inputs for each capture.
    ports = [[r.network.inputs[n - op.captures] for r in op.regions] for n in range(op.captures)]

    def is_read(region: Region, port: Node) -> bool:
        return bool(region.network.uses[port.name]) or port.name in region.network.results

    stays = [
        not isinstance(operand.op, ops.Constant) and any(map(is_read, op.regions, its_ports))
        for operand, its_ports in zip(captured, ports, strict=True)
    ]
    if all(stays):
        return node
    regions = []
    for number, region in enumerate(op.regions):
        nodes = dict(region.network.by_name)
        for operand, its_ports, is_kept in zip(captured, ports, stays, strict=True):
            port = its_ports[number]
            if not is_kept and is_read(region, port):
                nodes[port.name] = replace(operand, name=port.name)
            elif not is_kept:
                del nodes[port.name]
        network = replace(region.network, nodes=tuple(nodes.values()))
        regions.append(replace(region, network=network))
    inputs = (*node.inputs[:first], *compress(node.inputs[first:], stays))
    return replace(node, op=op.with_regions(regions), inputs=inputs)


def move_constants_inside(network: Network) -> Network:
    """Moves each constant into the regions that capture it."""

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        if isinstance(node.op, Control):
            return _with_constants_inside(rewriter, node, node.op)
        return None

    return rewrite(network, rule) if network.has_regions else network


def _fold_all(network: Network, fold_node: Rule) -> Network:
    """Applies `fold_node` to each node that may become a constant."""
    parts_of_weights = _parts_of_weights(network)

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        if node.op.is_source:
            return None
        if isinstance(node.op, Control) and not _is_empty(node):
            return _with_constants_inside(rewriter, node, node.op)
        if not _is_empty(node) and network.has_dynamic_attributes(node):
            return None  # Its value depends on the call's sizes, even if its operands do not.
        is_large = isinstance(node.op, ops.Expand) and size_hint(node.type.size) > LARGEST_BROADCAST
        if is_large and node.name not in parts_of_weights:
            return None
        try:
            return fold_node(rewriter, node)
        except InputError:
            if not network.is_region:
                raise
            return None  # A bad index is an error only in a call that enters the region.

    return rewrite(network, rule)


def fold_constants(network: Network) -> Network:
    """Makes a constant of every value that depends on no input."""
    compute = lru_cache(LAZY_ARRAYS_REMEMBERED)(computed)
    return _fold_all(network, partial(_fold_now, compute=compute))


def fold_weights(network: Network) -> Network:
    """Makes a lazy constant of every value that depends on no input."""
    return _fold_all(network, fold_lazily)
