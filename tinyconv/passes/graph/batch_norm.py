"""Folds a batch norm into the weights before it, or else into arithmetic with constants.

    %c = conv(%x, %w)                        ->    %y = conv(%x, %y.weight, %y.bias)
    %y = batch_norm(%c, %m, %v, %g, %b)

A scale that is not finite stays out of the weights, where it would turn infinities into NaN.
"""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from tinyconv.ir import ops
from tinyconv.ir.dtypes import DType
from tinyconv.ir.evaluate import Array
from tinyconv.ir.expr import Buffer, Convert, apply
from tinyconv.ir.formula import Formula, tensor_axes
from tinyconv.ir.graph import BindingTime, Network, Node
from tinyconv.ir.index import index
from tinyconv.ir.lazy_arrays import Data, LazyArray
from tinyconv.ir.ops.base import LazyConstant
from tinyconv.ir.tapes import decided, derived
from tinyconv.ir.types import TensorType
from tinyconv.passes.graph.constants import magnitude_of
from tinyconv.passes.graph.rewriter import Rewriter, rewrite


def _constants(nodes: list[Node]) -> list[Data] | None:
    """Returns the arrays of some nodes, or None unless all of them are constants."""
    arrays = [node.op.data for node in nodes if isinstance(node.op, ops.Constant)]
    return arrays if len(arrays) == len(nodes) else None


@lru_cache
def _scaling(op: ops.Op, weight: TensorType, channels: int) -> Formula:
    """Returns the formula that multiplies each of a layer's weights by its output's scale."""
    axes = tensor_axes(weight.shape)
    channel = index(axes[0])
    if isinstance(op, ops.ConvTranspose):  # output channels are on axis 1, and groups on axis 0
        channel = channel // (axes[0].extent // op.groups) * axes[1].extent + axes[1]
    scale = Buffer("scale", (channels,), "float64")[channel]
    return Formula(
        axes, Convert(Convert(weight.logical("weight")[axes], "float64") * scale, weight.dtype)
    )


def _scale_of(eps: float, variance: Array, gain: Array) -> Array:
    scale: Array = gain.astype(np.float64) / np.sqrt(variance.astype(np.float64) + eps)
    return scale


def _folded_bias(mean: Array, scale: Array, shift: Array, old_bias: Array | int = 0) -> Array:
    bias: Array = (old_bias - mean.astype(np.float64)) * scale + shift
    return bias.astype(mean.dtype)


def _stays_finite(magnitude: Array, scale: Array, bias: Array) -> bool:
    """Tells whether the bias, and the largest weight times the largest scale, fit their dtype."""
    largest = magnitude * np.abs(scale).max()
    return bool(largest <= np.finfo(magnitude.dtype).max and np.isfinite(bias).all())


def _along_channels(rank: int, dtype: DType, values: Array) -> Array:
    return values.astype(dtype).reshape(-1, *[1] * (rank - 2))


def _with_given_statistics(
    rewriter: Rewriter, op: ops.BatchNorm, x: Node, *parameters: Node
) -> Node:
    """Splits a norm whose parameters are not constants, to take one root for each channel."""
    axes = tensor_axes(x.type.shape)
    channel = axes[1]
    mean, variance, gain, shift = (
        rewriter.read(parameter, role)[channel]
        for parameter, role in zip(parameters, op.roles[1:], strict=True)
    )
    scale = gain / apply("sqrt", variance + op.eps)
    scales = rewriter.compute("scale", Formula((channel,), scale))
    scaled = (rewriter.read(x, "x")[axes] - mean) * rewriter.read(scales, "scale")[channel]
    return rewriter.compute("batch_norm", Formula(axes, scaled + shift))


def _into_weights(
    rewriter: Rewriter, norm: Node, layer: Node, mean: Data, scale: Data, shift: Data
) -> Node | None:
    """Returns `layer` with `(y - mean) * scale + shift` folded into it, if that is possible."""
    # A linear layer's outputs are its last axis, which is the norm's only in a matrix.
    is_matrix = layer.op == ops.Linear() and len(layer.type.shape) == 2
    if not (is_matrix or isinstance(layer.op, ops.Conv | ops.ConvTranspose)):
        return None
    if not rewriter.old.has_one_reader(layer):
        return None
    x, weight, *bias = rewriter.operands(layer)
    if (arrays := _constants([weight, *bias])) is None:
        return None
    new_bias = derived(_folded_bias, mean, scale, shift, *arrays[1:])
    if not decided(_stays_finite, derived(magnitude_of, arrays[0]), scale, new_bias):
        return None

    formula = _scaling(layer.op, weight.type, layer.type.shape[1])
    scaled = LazyArray(formula, {"weight": arrays[0], "scale": scale})
    is_parameter = weight.binding == BindingTime.PARAMETER
    new_weight = rewriter.add(LazyConstant(scaled, is_parameter), part="weight")
    inputs = (x.name, new_weight.name, rewriter.constant(new_bias, "bias").name)
    return replace(layer, name=norm.name, inputs=inputs, folded=layer.folded + norm.layers)


def _fold(rewriter: Rewriter, node: Node) -> Node | None:
    if not isinstance(node.op, ops.BatchNorm):
        return None
    x, *parameters = rewriter.operands(node)
    if (statistics := _constants(parameters)) is None:
        return _with_given_statistics(rewriter, node.op, x, *parameters)
    mean, variance, gain, shift = statistics
    scale = derived(partial(_scale_of, node.op.eps), variance, gain)

    if folded := _into_weights(rewriter, node, x, mean, scale, shift):
        return folded

    def per_channel(function: str, operand: Node, values: Data, part: str) -> Node:
        spread = derived(partial(_along_channels, len(x.type.shape), x.type.dtype), values)
        return rewriter.add(ops.Elementwise(function), operand, rewriter.constant(spread, part))

    # Subtracting first keeps the digits of an input that lies far from zero.
    scaled = per_channel("mul", per_channel("sub", x, mean, "mean"), scale, "scale")
    return per_channel("add", scaled, shift, "shift")


def fold_batch_norm(network: Network) -> Network:
    """Rewrites every batch norm, so that no later pass meets one."""
    with np.errstate(all="ignore"):
        return rewrite(network, _fold)
