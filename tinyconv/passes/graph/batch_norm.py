"""Folds a batch norm into the weights before it, or else into arithmetic with constants.

    %c = conv(%x, %w)                        ->    %y = conv(%x, %y.weight, %y.bias)
    %y = batch_norm(%c, %m, %v, %g, %b)

A scale that is not finite stays out of the weights, where it would turn infinities into NaN.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tinyconv.ir import ops
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import Network, Node
from tinyconv.passes.graph.constants import constant_value
from tinyconv.passes.graph.rewriter import Rewriter, rewrite


def _constants(nodes: list[Node]) -> list[Array] | None:
    arrays = [array for node in nodes if (array := constant_value(node)) is not None]
    return arrays if len(arrays) == len(nodes) else None


def _scale_outputs(op: ops.Op, weight: Array, scale: Array) -> Array:
    if isinstance(op, ops.ConvTranspose):
        # Output channels are on axis 1, and their groups on axis 0.
        grouped = weight.reshape(op.groups, -1, weight.shape[1], weight[0, 0].size)
        scaled = grouped * scale.reshape(op.groups, 1, -1, 1)
    else:
        scaled = weight.reshape(len(scale), -1) * scale[:, None]
    return np.asarray(scaled, weight.dtype).reshape(weight.shape)


def _fold(rewriter: Rewriter, node: Node) -> Node | None:
    if not isinstance(node.op, ops.BatchNorm):
        return None
    x, *parameters = rewriter.operands(node)
    if (statistics := _constants(parameters)) is None:
        return None
    dtype, rank = x.type.dtype, len(x.type.shape)
    mean, variance, gain, shift = (array.astype(np.float64) for array in statistics)
    scale = gain / np.sqrt(variance + node.op.eps)

    weighted = isinstance(x.op, ops.Conv | ops.ConvTranspose) or (
        x.op == ops.Linear() and rank == 2
    )
    if weighted and rewriter.old.is_private(x) and (own := _constants(rewriter.operands(x)[1:])):
        weight = _scale_outputs(x.op, own[0], scale)
        bias = ((sum(own[1:]) - mean) * scale + shift).astype(dtype)
        if np.isfinite(weight).all() and np.isfinite(bias).all():
            folded = rewriter.constant(weight, "weight"), rewriter.constant(bias, "bias")
            inputs = (x.inputs[0], *(constant.name for constant in folded))
            return replace(x, name=node.name, inputs=inputs, folded=x.folded + node.layers)

    def per_channel(function: str, operand: Node, values: Array, part: str) -> Node:
        constant = rewriter.constant(values.astype(dtype).reshape(-1, *[1] * (rank - 2)), part)
        return rewriter.add(ops.Elementwise(function), operand, constant)

    # Subtracting first keeps the digits of an input that lies far from zero.
    scaled = per_channel("mul", per_channel("sub", x, mean, "mean"), scale, "scale")
    return per_channel("add", scaled, shift, "shift")


def fold_batch_norm(network: Network) -> Network:
    with np.errstate(all="ignore"):
        return rewrite(network, _fold)
