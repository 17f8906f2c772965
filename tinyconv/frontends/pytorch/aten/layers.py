"""Converters for ATen's convolutions, norms, pools and resizing."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from tinyconv.errors import UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import (
    functions,
    layers,
    reductions,
    resize,
    shapes,
)
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.pytorch.aten.registry import (
    CONVERTERS,
    AtenConverter,
    converts,
)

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
def _convolution(*args: Any) -> Any:
    *first, dilation, transposed, output_padding, groups = args[:9]
    if transposed:
        return _conv_transpose(*first, output_padding, groups, dilation)
    return _conv(*first, dilation, groups)


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(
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
def _batch_statistics(
    x: Value, weight: Operand, bias: Operand, training: bool, momentum: float, eps: float
) -> tuple[Value]:
    """Batch norm that keeps no running statistics."""
    centered, variance = reductions.moments(x, (0, *range(2, x.ndim)))
    mean, variance = np.zeros(x.shape[1]), shapes.flatten(variance)
    return (layers.batch_norm(centered, mean, variance, weight, bias, eps=eps),)


@converts("_native_batch_norm_legit_functional")
def _training_batch_norm(
    x: Value, weight: Operand, bias: Operand, *statistics_and_options: Any
) -> tuple[Value, ...]:
    """The result, the batch's mean and inverse deviation, and the new running statistics."""
    old_mean, old_variance, training, momentum, eps = statistics_and_options
    if not training:
        raise UnsupportedError("it is only supported in training mode")
    mean, variance = reductions.batch_statistics(x)
    y = layers.batch_norm(x, mean, variance, weight, bias, eps=eps)
    mean, variance = functions.detach(mean), functions.detach(variance)
    count = x.node.type.size // x.shape[1]
    new_mean = old_mean * (1 - momentum) + mean * momentum
    new_variance = old_variance * (1 - momentum) + variance * (momentum * count / max(count - 1, 1))
    return y, mean, functions.rsqrt(variance + eps), new_mean, new_variance


@converts("batch_norm")
def _either_batch_norm(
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
        return _batch_statistics(x, weight, bias, training, momentum, eps)[0]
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
        return reductions.instance_norm(x, weight=weight, bias=bias, eps=eps)
    return layers.batch_norm(x, mean, variance, weight, bias, eps=eps)


converts("group_norm")(lambda *args: reductions.group_norm(*args[:5]))
converts("layer_norm")(lambda *args: reductions.layer_norm(*args[:5]))
converts("native_layer_norm")(lambda *args: (reductions.layer_norm(*args),))
converts("native_group_norm")(
    lambda x, weight, bias, n, c, cells, groups, eps: (
        reductions.group_norm(x, groups, weight, bias, eps),
    )
)


def _pool(
    pool: AtenConverter, rank: int, x: Value, kernel_size: Any, *args: Any, **kwargs: Any
) -> Any:
    return pool(x, arguments.per_axis("kernel_size", kernel_size, rank, 1), *args, **kwargs)


for _rank in (1, 2, 3):
    CONVERTERS[f"max_pool{_rank}d"] = partial(_pool, layers.max_pool, _rank)
for _rank in (1, 2):
    CONVERTERS[f"avg_pool{_rank}d"] = partial(_pool, layers.avg_pool, _rank)


@converts("avg_pool3d")
def _avg_pool3d(x: Value, kernel_size: Any, *args: Any, **kwargs: Any) -> Value:
    window = arguments.per_axis("kernel_size", kernel_size, 3, 1)
    fits = [size >= cells for size, cells in zip(x.shape[-3:], window, strict=True)]
    x.graph.require(fits, "torch's avg_pool3d takes no input smaller than its kernel")
    return layers.avg_pool(x, window, *args, **kwargs)


converts("max_pool2d_with_indices")(lambda *args: (_pool(layers.max_pool, 2, *args),))
converts("max_pool3d_with_indices")(lambda *args: (_pool(layers.max_pool, 3, *args),))
converts("adaptive_avg_pool{}d", "_adaptive_avg_pool{}d")(layers.adaptive_avg_pool)
converts("adaptive_max_pool{}d")(lambda x, size: (layers.adaptive_max_pool(x, size),))


def _upsample(mode: str, x: Value, size: Any, *rest: Any, **options: bool) -> Value:
    """The overloads end with a list of factors, or with one optional factor for each axis."""
    align_corners, *factors = (None, *rest) if mode.startswith("nearest") else rest
    if size is None or (factors and all(isinstance(factor, float) for factor in factors)):
        scales = factors if size else factors[0]
        return resize.resize(x, None, scales, mode, align_corners, None, **options)
    return resize.resize(x, size, None, mode, align_corners, None, **options)


converts("upsample_nearest{}d")(partial(_upsample, "nearest"))
converts("_upsample_nearest_exact{}d")(partial(_upsample, "nearest-exact"))
converts("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")(
    partial(_upsample, "linear")
)
converts("upsample_bicubic2d")(partial(_upsample, "cubic"))
converts("_upsample_bilinear2d_aa")(partial(_upsample, "linear", antialias=True))
converts("_upsample_bicubic2d_aa")(partial(_upsample, "cubic", antialias=True))
