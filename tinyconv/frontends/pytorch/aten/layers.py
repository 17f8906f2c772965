"""Converts ATen's convolutions, norms, pools and resizing."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tinyconv.errors import UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import (
    functions,
    layers,
    normalization,
    patches,
    pooling,
    reducing,
    resize,
    shapes,
)
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import as_value
from tinyconv.frontends.pytorch.aten.registry import (
    AtenConverter,
    converts,
)
from tinyconv.ir import ops
from tinyconv.ir.sizes import larger

converts("linear")(layers.linear)


@converts("conv{}d")
def _conv(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    return layers.conv(
        x, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups
    )


@converts("conv_transpose{}d")
def _conv_transpose(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Value:
    options = {"stride": stride, "padding": padding, "output_padding": output_padding}
    return layers.conv_transpose(x, weight, bias, **options, dilation=dilation, groups=groups)


@converts("convolution", "_convolution")
def _convolution(
    x: Operand,
    weight: Operand,
    bias: Operand,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
    *backend_flags: bool,
) -> Any:
    if transposed:
        return _conv_transpose(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return _conv(x, weight, bias, stride, padding, dilation, groups)


@converts("_native_batch_norm_legit_no_training")
def _inference_batch_norm(
    x: Operand,
    weight: Operand,
    bias: Operand,
    mean: Operand,
    variance: Operand,
    momentum: float,
    eps: float,
) -> tuple[Value]:
    return (layers.batch_norm(x, mean, variance, weight, bias, eps=eps),)


@converts("_native_batch_norm_legit")
def _batch_norm_without_state(
    x: Value, weight: Operand, bias: Operand, training: bool, momentum: float, eps: float
) -> tuple[Value]:
    """Normalises x by the batch's own statistics, and keeps no running ones."""
    centered, variance = reducing.moments(x, (0, *range(2, x.ndim)))
    mean = np.zeros(x.shape[1])  # The real mean is subtracted already.
    variance = shapes.flatten(variance)
    return (layers.batch_norm(centered, mean, variance, weight, bias, eps=eps),)


@converts("_native_batch_norm_legit_functional")
def _training_batch_norm(
    x: Value,
    weight: Operand,
    bias: Operand,
    old_mean: Operand,
    old_variance: Operand,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Value, ...]:
    """Returns the result, the batch's mean and inverse deviation, and new running statistics."""
    if not training:
        raise UnsupportedError("it is only supported in training mode")
    mean, variance = normalization.batch_statistics(x)
    y = layers.batch_norm(x, mean, variance, weight, bias, eps=eps)
    mean, variance = functions.detach(mean), functions.detach(variance)
    count = math.prod((x.shape[0], *x.shape[2:]))
    unbiased = variance + variance / larger(count - 1, 1)
    new_mean = old_mean * (1 - momentum) + mean * momentum
    new_variance = old_variance * (1 - momentum) + unbiased * momentum
    return y, mean, functions.rsqrt(variance + eps), new_mean, new_variance


@converts("batch_norm")
def _batch_norm(
    x: Value,
    weight: Operand,
    bias: Operand,
    mean: Operand,
    variance: Operand,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Any:
    if training and mean is None:
        return _batch_norm_without_state(x, weight, bias, training, momentum, eps)[0]
    return layers.batch_norm(x, mean, variance, weight, bias, training, eps=eps)


@converts("instance_norm")
def _instance_norm(
    x: Value,
    weight: Operand,
    bias: Operand,
    mean: Operand,
    variance: Operand,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Value:
    if use_input_stats:
        return normalization.instance_norm(x, weight=weight, bias=bias, eps=eps)
    return layers.batch_norm(x, mean, variance, weight, bias, eps=eps)


# The sixth argument of these two only says whether torch may use cuDNN.
converts("group_norm")(lambda *args: normalization.group_norm(*args[:5]))
converts("layer_norm")(lambda *args: normalization.layer_norm(*args[:5]))
converts("native_layer_norm")(lambda *args: (normalization.layer_norm(*args),))


@converts("native_group_norm")
def _native_group_norm(
    x: Value,
    weight: Operand,
    bias: Operand,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> tuple[Value]:
    return (normalization.group_norm(x, groups, weight, bias, eps),)


def _pool(
    pool: AtenConverter, rank: int, x: Value, kernel_size: Any, *args: Any, **kwargs: Any
) -> Any:
    """Calls a builder's pool with a kernel size for each axis, which tells it the rank."""
    return pool(x, arguments.per_axis("kernel_size", kernel_size, rank, 1), *args, **kwargs)


converts("max_pool1d")(partial(_pool, pooling.max_pool, 1))
converts("max_pool2d")(partial(_pool, pooling.max_pool, 2))
converts("max_pool3d")(partial(_pool, pooling.max_pool, 3))
converts("avg_pool1d")(partial(_pool, pooling.avg_pool, 1))
converts("avg_pool2d")(partial(_pool, pooling.avg_pool, 2))


@converts("avg_pool3d")
def _avg_pool3d(x: Value, kernel_size: Any, *args: Any, **kwargs: Any) -> Value:
    window = arguments.per_axis("kernel_size", kernel_size, 3, 1)
    fits = [size >= taps for size, taps in zip(x.shape[-3:], window, strict=True)]
    x.graph.require(fits, "torch's avg_pool3d takes no input smaller than its kernel")
    return pooling.avg_pool(x, window, *args, **kwargs)


def _max_pool_with_indices(
    rank: int,
    x: Value,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[Value, Callable[..., Value]]:
    kernel = arguments.per_axis("kernel_size", kernel_size, rank, 1)
    top = pooling.max_pool(x, kernel, stride, padding, dilation, ceil_mode)
    op = ops.MaxPool(*pooling.pool_window(x, kernel, stride, padding, dilation))
    return top, partial(pooling.indices_of_maxima, op, x=x)


@converts("adaptive_max_pool{}d")
def _adaptive_max_pool(x: Value, size: Any) -> tuple[Value, Callable[..., Value]]:
    top = pooling.adaptive_max_pool(x, size)
    op = ops.AdaptivePool("max", top.shape[-len(size) :])
    return top, partial(pooling.indices_of_maxima, op, x=x)


converts("max_pool1d_with_indices")(partial(_max_pool_with_indices, 1))
converts("max_pool2d_with_indices")(partial(_max_pool_with_indices, 2))
converts("max_pool3d_with_indices")(partial(_max_pool_with_indices, 3))
converts("adaptive_avg_pool{}d", "_adaptive_avg_pool{}d")(pooling.adaptive_avg_pool)


@converts("max_unpool2d", "max_unpool3d")
def _max_unpool(x: Operand, indices: Operand, size: Any, *stride_and_padding: Any) -> Value:
    if not isinstance(x, Value):
        x = as_value(indices.graph, x)
    return pooling.max_unpool(x, indices, [1] * len(size), output_size=size)


@converts("im2col")
def _im2col(x: Value, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> Value:
    kernel = arguments.per_axis("kernel_size", kernel_size, 2, 1)
    return patches.unfold(x, kernel, dilation, padding, stride)


converts("col2im")(patches.fold)


def _upsample(mode: str, x: Value, size: Any, *rest: Any, **options: bool) -> Value:
    """Converts any overload of the upsampling ops.

    `rest` starts with `align_corners`, unless the mode is a nearest one. Then comes a list of scale
    factors if there is no `size`, or else one optional factor for each axis.
    """
    if mode.startswith("nearest"):
        align_corners, factors = None, rest
    else:
        align_corners, factors = rest[0], rest[1:]
    if size is None:
        return resize.resize(x, None, factors[0], mode, align_corners, None, **options)
    if factors and all(isinstance(factor, float) for factor in factors):
        # torch places its samples by the factors, which the rounded size would not give back.
        return resize.resize(x, None, list(factors), mode, align_corners, None, **options)
    return resize.resize(x, size, None, mode, align_corners, None, **options)


converts("upsample_nearest{}d")(partial(_upsample, "nearest"))
converts("_upsample_nearest_exact{}d")(partial(_upsample, "nearest-exact"))
converts("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")(
    partial(_upsample, "linear")
)
converts("upsample_bicubic2d")(partial(_upsample, "cubic"))
converts("_upsample_bilinear2d_aa")(partial(_upsample, "linear", antialias=True))
converts("_upsample_bicubic2d_aa")(partial(_upsample, "cubic", antialias=True))
