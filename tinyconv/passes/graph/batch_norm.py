"""Folds a batch norm into the weights before it, or else into arithmetic with constants.

    %c = conv(%x, %w)                        ->    %y = conv(%x, %y.weight, %y.bias)
    %y = batch_norm(%c, %m, %v, %g, %b)

A scale that is not finite stays out of the weights, where it would turn infinities into NaN.
"""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

import numpy as np

from tinyconv.ir import ops
from tinyconv.ir.evaluate import Array
from tinyconv.ir.expr import Buffer, Cast, apply
from tinyconv.ir.formula import Formula, tensor_axes
from tinyconv.ir.graph import Binding, Network, Node
from tinyconv.ir.index import index
from tinyconv.ir.lazy_arrays import LazyArray
from tinyconv.ir.ops.base import LazyConstant
from tinyconv.ir.types import TensorType
from tinyconv.passes.graph.constants import constant_value
from tinyconv.passes.graph.rewriter import Rewriter, rewrite


def _constants(nodes: list[Node]) -> list[Array] | None:
    arrays = [array for node in nodes if (array := constant_value(node)) is not None]
    return arrays if len(arrays) == len(nodes) else None


@lru_cache
def _scaling(op: ops.Op, weight: TensorType, channels: int) -> Formula:
    axes, w = tensor_axes(weight.shape), weight.logical("weight")
    channel = index(axes[0])
    if isinstance(op, ops.ConvTranspose):  # output channels are on axis 1, and groups on axis 0
        channel = channel // (axes[0].extent // op.groups) * axes[1].extent + axes[1]
    scale = Buffer("scale", (channels,), "float64")[channel]
    return Formula(axes, Cast(Cast(w[axes], "float64") * scale, weight.dtype))


def _stays_finite(weight: Array, scale: Array) -> bool:
    largest = np.maximum(weight.max(), -weight.min()) * np.abs(scale).max()
    return bool(largest <= np.finfo(weight.dtype).max)


def _per_channel_first(rewriter: Rewriter, op: ops.BatchNorm, x: Node, *parameters: Node) -> Node:
    """With parameters that come with the call, it still takes one root for each channel."""
    axes = tensor_axes(x.type.shape)
    mean, variance, gain, shift = (
        rewriter.read(*pair)[axes[1]] for pair in zip(parameters, op.roles[1:], strict=True)
    )
    scales = rewriter.compute("scale", Formula(axes[1:2], gain / apply("sqrt", variance + op.eps)))
    scaled = (rewriter.read(x, "x")[axes] - mean) * rewriter.read(scales, "scale")[axes[1]]
    return rewriter.compute("batch_norm", Formula(axes, scaled + shift))


def _fold(rewriter: Rewriter, node: Node) -> Node | None:
    if not isinstance(node.op, ops.BatchNorm):
        return None
    x, *parameters = rewriter.operands(node)
    if (statistics := _constants(parameters)) is None:
        return _per_channel_first(rewriter, node.op, x, *parameters)
    dtype, rank = x.type.dtype, len(x.type.shape)
    mean, variance, gain, shift = (array.astype(np.float64) for array in statistics)
    scale = gain / np.sqrt(variance + node.op.eps)

    weighted = isinstance(x.op, ops.Conv | ops.ConvTranspose) or (
        x.op == ops.Linear() and rank == 2
    )
    if weighted and rewriter.old.is_private(x) and (own := _constants(rewriter.operands(x)[1:])):
        bias = ((sum(own[1:]) - mean) * scale + shift).astype(dtype)
        if _stays_finite(own[0], scale) and np.isfinite(bias).all():
            old = rewriter.operands(x)[1]
            recipe = LazyArray(
                _scaling(x.op, old.type, len(scale)), {"weight": own[0], "scale": scale}
            )
            weight = LazyConstant(recipe, old.binding == Binding.PARAMETER)
            folded = rewriter.add(weight, part="weight"), rewriter.constant(bias, "bias")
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
