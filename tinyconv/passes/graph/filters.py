"""Tells the filters that someone designed from the weights that a network learned.

    %w = constant()        ->    %w = constant(is_parameter=False)
    %y = conv(%x, %w)

People rely on the exact results of a designed filter: whole numbers from whole numbers, no negative
value from a blur, a zero where a mask or a channel is empty. So "auto" gives such a filter only the
algorithms that sum the products of the definition.

`looks_designed` is the test. This pass evaluates it on constants. For weights that come with each
call, `algorithms/safeguards.py` compiles it into the kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import numpy as np

from tinyconv.ir import ops
from tinyconv.ir.evaluate import Array, evaluate
from tinyconv.ir.expr import Buffer, Expr, apply
from tinyconv.ir.formula import Formula, tensor_axes
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.ops.base import constant_of, type_of
from tinyconv.ir.tapes import decided, derived, tape_of
from tinyconv.ir.types import TensorType
from tinyconv.passes.graph.averages import averages_pixels
from tinyconv.passes.graph.constants import has_elements, magnitude_of

# A weight that is a multiple of 1/256 is *coarse*. It was written down, not learned.
STEPS_IN_A_UNIT = 256
MOST_ZEROS = 1 / 10  # the share of learned weights that may be zero
SAMPLED_WEIGHTS = 64  # about so many of each constant filter are looked at

Count = Callable[[str, Expr], Expr]
"""Takes a name and a condition on a weight, and counts the sampled weights that meet it."""


def looks_designed(weight: Expr, sample_size: int, count: Count) -> Expr:
    """Returns the condition that a sample of weights is designed. `weight` is any one of them.

    Learned weights have few zeros, and have values of both signs that are not coarse.
    """
    steps = _in_steps(weight)
    negative = count("negative", apply("and", _is_fine(weight), apply("lt", steps, 0)))
    positive = count("positive", apply("and", _is_fine(weight), apply("lt", 0, steps)))
    zeros = count("zeros", apply("eq", steps, 0))
    is_sparse = apply("lt", int(MOST_ZEROS * sample_size), zeros)
    return apply("or", is_sparse, apply("eq", apply("min", negative, positive), 0))


def _in_steps(weight: Expr) -> Expr:
    return weight * float(STEPS_IN_A_UNIT)


def _is_fine(weight: Expr) -> Expr:
    """Returns the condition that a weight is not coarse."""
    return apply("ne", apply("rint", _in_steps(weight)), _in_steps(weight))


@lru_cache
def _formulas(rows: TensorType) -> tuple[Formula, dict[str, Formula], Formula]:
    """Returns the test of "rows": for a fine weight, for each count, and on those counts."""
    axes = tensor_axes(rows.shape)
    weight = rows.logical("rows")[axes]
    counts: dict[str, Formula] = {}

    def count(name: str, condition: Expr) -> Expr:
        counts[name] = Formula(axes, condition)
        return Buffer(name, (), "int32")[()]

    verdict = Formula((), looks_designed(weight, rows.size, count))
    return Formula(axes, _is_fine(weight)), counts, verdict


def _is_designed(weights: Array, magnitude: Array) -> bool:
    """Tests constant weights of shape (filters, channels, *kernel).

    No call looks at them, so it can afford to search for single parts that are designed.
    """
    if not math.isfinite(magnitude):
        return True
    sample = weights[:, :: max(weights[0].size // SAMPLED_WEIGHTS, 1)]
    rows = np.ascontiguousarray(sample.reshape(len(sample), -1))
    is_fine, counts, verdict = _formulas(type_of(rows))
    has_coarse_filter = not evaluate(is_fine, {"rows": rows}).any(axis=1).all()
    has_masked_tap = not rows.reshape(-1, math.prod(sample.shape[2:])).any(axis=0).all()
    if has_coarse_filter or has_masked_tap:
        return True
    counted = {
        name: np.array(np.count_nonzero(evaluate(condition, {"rows": rows})), "int32")
        for name, condition in counts.items()
    }
    return bool(evaluate(verdict, counted))


def _is_designed_when_transposed(weights: Array, magnitude: Array) -> bool:
    return _is_designed(weights.swapaxes(0, 1), magnitude)


def _is_averaged(network: Network, node: Node) -> bool:
    """Tells whether an average reads a value, at once or once batch norms have been folded."""
    return any(
        _is_averaged(network, x) if isinstance(x.op, ops.BatchNorm) else averages_pixels(x)
        for x in network.readers(node)
    )


def _always_follows_definition(network: Network, node: Node) -> bool:
    """Tells whether "auto" would sum a layer's own products even if its weights were learned."""
    if not isinstance(node.op, ops.Conv):
        return False
    filters, _, *kernel = network.operands(node)[1].type.shape
    if math.prod(kernel) == 1:
        return not _is_averaged(network, node)
    return filters == node.op.groups  # Winograd needs several filters to share its transforms.


def find_designed_filters(network: Network) -> Network:
    """Marks the designed weights of float convolutions as no parameters."""
    nodes = dict(network.by_name)
    for node in network.nodes:
        if not isinstance(node.op, ops.Conv | ops.ConvTranspose) or node.op.bits:
            continue
        weight = network.operands(node)[1]
        if not (has_elements(weight.op) and weight.type.size):
            continue
        data = weight.op.data
        # For weights that may change, each new answer costs a compilation.
        if tape_of(data) and _always_follows_definition(network, node):
            continue
        test = _is_designed if isinstance(node.op, ops.Conv) else _is_designed_when_transposed
        elements = data if tape_of(data) else weight.op.array
        if decided(test, elements, derived(magnitude_of, elements)):
            nodes[weight.name] = replace(weight, op=constant_of(data, False))
    return replace(network, nodes=tuple(nodes.values()))
