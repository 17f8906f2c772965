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

import numpy as np

from tinyconv.ir import ops
from tinyconv.ir.evaluate import Array, evaluate
from tinyconv.ir.expr import Const, Expr, apply
from tinyconv.ir.formula import Formula, tensor_axes
from tinyconv.ir.graph import Network
from tinyconv.ir.ops.base import type_of
from tinyconv.passes.graph.constants import constant_of, has_elements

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


def _is_designed(weights: Array) -> bool:
    """Tests constant weights of shape (filters, channels, *kernel).

    They are looked at only once, so it can afford to search for single parts that are designed.
    """
    if not (math.isfinite(weights.min()) and math.isfinite(weights.max())):
        return True
    sample = weights[:, :: max(weights[0].size // SAMPLED_WEIGHTS, 1)]
    rows = sample.reshape(len(sample), -1)
    axes = tensor_axes(rows.shape)
    weight = type_of(rows).logical("rows")[axes]

    def holds(condition: Expr) -> Array:
        return evaluate(Formula(axes, condition), {"rows": rows})

    def count(name: str, condition: Expr) -> Expr:
        return Const(int(np.count_nonzero(holds(condition))), "int32")

    has_coarse_filter = not holds(_is_fine(weight)).any(axis=1).all()
    has_masked_tap = not sample.any(axis=(0, 1)).all()
    if has_coarse_filter or has_masked_tap:
        return True
    return bool(evaluate(Formula((), looks_designed(weight, sample.size, count)), {}))


def find_designed_filters(network: Network) -> Network:
    """Marks the designed weights of float convolutions as no parameters."""
    nodes = dict(network.by_name)
    for node in network.nodes:
        if not isinstance(node.op, ops.Conv | ops.ConvTranspose) or node.op.bits:
            continue
        weight = network.operands(node)[1]
        if has_elements(weight.op) and weight.type.size:
            array = weight.op.array
            if _is_designed(array if isinstance(node.op, ops.Conv) else array.swapaxes(0, 1)):
                nodes[weight.name] = replace(weight, op=constant_of(weight.op.data, False))
    return replace(network, nodes=tuple(nodes.values()))
