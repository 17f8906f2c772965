"""What each ATen op becomes. A converter takes the op's own arguments.

An op that is not here but has a decomposition in torch is imported through that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tinyconv.errors import UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import (
    functions,
    indexing,
    layers,
    logic,
    lookups,
    reductions,
    resize,
    shapes,
)
from tinyconv.frontends.builder.graph import Operand, Value, arithmetic, as_value
from tinyconv.ir.scalar_functions import MATH_FUNCTIONS
from tinyconv.ir.sizes import is_dynamic

Converter = Callable[..., Any]


def _same_name(module: Any, names: str) -> dict[str, Converter]:
    return {name: getattr(module, name) for name in names.split()}


CONVERTERS: dict[str, Converter] = {
    **_same_name(functions, "relu leaky_relu prelu sigmoid silu gelu glu mish softplus"),
    **_same_name(functions, "hardsigmoid hardswish mul neg abs reciprocal rsqrt pow"),
    **_same_name(functions, "minimum maximum where detach"),
    **{name: partial(functions.math_function, name) for name in MATH_FUNCTIONS},
    **_same_name(shapes, "pad flip flatten reshape squeeze unsqueeze permute transpose"),
    **_same_name(shapes, "slice split chunk stack roll pixel_shuffle pixel_unshuffle"),
    **_same_name(indexing, "slice_scatter unfold diagonal"),
    **_same_name(reductions, "amax amin argmax argmin matmul"),
    "mm": reductions.matmul,
    "bmm": reductions.matmul,
    "view": shapes.reshape,
    "_unsafe_view": shapes.reshape,
    "split_with_sizes": shapes.split,
    "linear": layers.linear,
    **_same_name(logic, "eq ne lt le gt ge floor ceil trunc sign floor_divide remainder fmod"),
    **_same_name(logic, "bitwise_and bitwise_or bitwise_xor bitwise_not"),
    **_same_name(logic, "logical_and logical_or logical_xor logical_not"),
    "__and__": logic.bitwise_and,
    "__or__": logic.bitwise_or,
    "__xor__": logic.bitwise_xor,
}

# These use their first argument for its shape and dtype alone.
SHAPE_READERS = frozenset(
    f"{prefix}{fill}{suffix}"
    for fill in ("zeros", "ones", "full", "empty")
    for prefix, suffix in (("new_", ""), ("", "_like"))
) | {"sym_size", "sym_numel", "fill", "zero"}
# These make a tensor from numbers. With open sizes that is no constant: it is filled with this, or
# else with the op's last argument.
FILLS = {
    f"{prefix}{name}{suffix}": fill
    for name, fill in {"zeros": 0, "ones": 1, "full": None, "empty": 0}.items()
    for prefix, suffix in (("", ""), ("new_", ""), ("", "_like"))
} | {"fill": None, "zero": 0, "arange": None, "scalar_tensor": None}


def converts(*names: str) -> Callable[[Converter], Converter]:
    """Register a converter. "{}" in a name stands for each of 1, 2 and 3."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update({name.format(rank): converter for name in names for rank in (1, 2, 3)})
        return converter

    return register


def _key(indices: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


converts("index", "_unsafe_index")(lambda x, indices: indexing.index(x, _key(indices)))
converts("repeat", "tile")(shapes.repeat)


@converts("gather")
def _gather(x: Operand, dim: int, index: Any, sparse_grad: bool = False) -> Value:
    """Here and in the next two, torch takes no negative index."""
    if isinstance(index, Value):
        return lookups.along(as_value(index.graph, x), dim, index, wraps=False)
    return indexing.gather(x, dim, index)


@converts("index_select")
def _index_select(x: Operand, dim: int, index: Any) -> Value:
    if not isinstance(index, Value):
        return indexing.index_select(x, dim, index)
    dim = arguments.axis(dim, x.ndim)
    return lookups.pick(as_value(index.graph, x), {dim: shapes.flatten(index)}, dim, wraps=False)


@converts("select")
def _select(x: Operand, dim: int, index: Any) -> Value:
    if isinstance(index, Value):
        return indexing.index_select(x, dim, index)
    return shapes.select(x, dim, index)


@converts("embedding")
def _embedding(
    weight: Operand, index: Any, padding_idx: int = -1, by_frequency: bool = False, *_: bool
) -> Value:
    if isinstance(weight, Value) and by_frequency:
        raise UnsupportedError("scale_grad_by_freq is not supported")
    if isinstance(weight, Value) and padding_idx >= 0:
        is_padding = np.arange(weight.shape[0])[:, None] == padding_idx
        weight = functions.where(is_padding, functions.detach(weight), weight)
    if isinstance(index, Value):
        return lookups.pick(as_value(index.graph, weight), {0: index}, 0, wraps=False)
    return indexing.index_select(weight, 0, index)


@converts("channel_shuffle")
def _channel_shuffle(x: Value, groups: int) -> Value:
    grouped = shapes.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    return shapes.reshape(shapes.transpose(grouped, 1, 2), x.shape)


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


@converts("getitem")
def _result(results: Sequence[Value], position: int) -> Value:
    if position >= len(results):
        raise UnsupportedError(
            "only the op's first result is supported, not its indices or statistics"
        )
    return results[position]


def _pool(pool: Converter, rank: int, x: Value, kernel_size: Any, *args: Any, **kwargs: Any) -> Any:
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


@converts("clone", "contiguous", "alias", "_to_copy", "lift_fresh_copy")
def _to(x: Value, *, dtype: Any = None, **placement: Any) -> Value:
    return x if dtype is None else functions.as_dtype(x, dtype)


def _typed(function: Converter, x: Value, *args: Any, dtype: Any = None, **kwargs: Any) -> Any:
    return function(_to(x, dtype=dtype), *args, **kwargs)


converts("mean")(partial(_typed, reductions.mean))
converts("sum")(partial(_typed, reductions.sum))
converts("linalg_vector_norm")(partial(_typed, reductions.vector_norm))
converts("softmax")(lambda x, dim, dtype=None: reductions.softmax(_to(x, dtype=dtype), dim))
converts("log_softmax")(lambda x, dim, dtype=None: reductions.log_softmax(_to(x, dtype=dtype), dim))
converts("_softmax")(lambda x, dim, half_to_float: reductions.softmax(x, dim))
converts("_log_softmax")(lambda x, dim, half_to_float: reductions.log_softmax(x, dim))


def _spread(
    function: Converter,
    x: Value,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: float | None = None,
) -> Any:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    return function(
        x, dim, correction=int(unbiased) if correction is None else correction, keepdim=keepdim
    )


converts("var")(partial(_spread, reductions.var))
converts("std")(partial(_spread, reductions.std))


@converts("var_mean")
def _var_mean(x: Value, dim: Any = None, *args: Any, **kwargs: Any) -> tuple[Value, Value]:
    variance = _spread(reductions.var, x, dim, *args, **kwargs)
    return variance, reductions.mean(
        x, None if isinstance(dim, bool) else dim, variance.ndim == x.ndim
    )


def _extreme(name: str, x: Value, other: Any = None, keepdim: bool = False) -> Any:
    over, place = getattr(reductions, f"a{name}"), getattr(reductions, f"arg{name}")
    if isinstance(other, int):
        return reductions.first_extreme(name, x, other, keepdim), place(x, other, keepdim)
    return over(x) if other is None else getattr(functions, f"{name}imum")(x, other)


def _quantifier(over: Converter, x: Value, dim: Any = None, keepdim: bool = False) -> Any:
    x = functions.as_dtype(x, "bool")
    return x if dim == [] else over(x, dim, keepdim)


converts("max")(partial(_extreme, "max"))
converts("min")(partial(_extreme, "min"))
converts("any")(partial(_quantifier, reductions.amax))
converts("all")(partial(_quantifier, reductions.amin))
converts("isnan")(lambda x: logic.ne(x, x))
converts("isinf")(lambda x: logic.eq(abs(x), math.inf))


@converts("round")
def _round(x: Value, decimals: int = 0) -> Value:
    return logic.round(x * 10.0**decimals) / 10.0**decimals if decimals else logic.round(x)


@converts("scaled_dot_product_attention")
def _attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Operand = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    _dropout(query, dropout_p, True)
    if enable_gqa:
        heads = np.arange(query.shape[-3]) * key.shape[-3] // query.shape[-3]
        key, value = (x[..., heads, :, :] for x in (key, value))
    return reductions.scaled_dot_product_attention(
        query, key, value, attn_mask, is_causal=is_causal, scale=scale
    )


@converts("addmm", "baddbmm")
def _addmm(bias: Operand, x: Operand, other: Operand, beta: float = 1, alpha: float = 1) -> Any:
    product = _scaled(x @ other, alpha)
    return product + _scaled(bias, beta) if beta else product


@converts("clamp", "clip", "clamp_min")
def _clamp(x: Value, min: Operand = None, max: Operand = None) -> Value:
    if all(bound is None or isinstance(bound, int | float) for bound in (min, max)):
        return functions.clip(x, min, max)
    x = x if min is None else functions.maximum(x, min)
    return x if max is None else functions.minimum(x, max)


converts("clamp_max")(lambda x, max: _clamp(x, None, max))
converts("relu6")(lambda x: functions.clip(x, 0, 6))
converts("square")(lambda x: x * x)
converts("constant_pad_nd")(lambda x, pad, value=0: shapes.pad(x, pad, value=value))
converts("reflection_pad{}d")(partial(shapes.pad, mode="reflect"))
converts("replication_pad{}d")(partial(shapes.pad, mode="replicate"))
converts("expand")(lambda x, size, implicit=False: shapes.expand(x, size))
converts("unbind")(lambda x, dim=0: [shapes.select(x, dim, i) for i in range(x.shape[dim])])


@converts("hardtanh")
def _hardtanh(x: Value, min_val: float = -1, max_val: float = 1) -> Value:
    """The bounds take the dtype of x, where `clamp` would promote x."""
    if "float" in x.dtype:
        return functions.clip(x, min_val, max_val)
    return functions.clip(x, int(min_val), int(max_val))


@converts("masked_fill")
def _masked_fill(x: Operand, mask: Operand, value: Operand) -> Value:
    """The fill takes the dtype of x, where `where` would promote x."""
    if isinstance(value, Value):
        value = functions.as_dtype(value, x.dtype)
    elif "float" not in str(x.dtype) and not is_dynamic(value):
        value = bool(value) if "bool" in str(x.dtype) else int(value)
    return functions.where(mask, value, x)


def _scaled(value: Operand, alpha: float) -> Operand:
    return value if alpha == 1 else value * alpha


converts("add")(lambda x, other, alpha=1: functions.add(x, _scaled(other, alpha)))
converts("sub")(lambda x, other, alpha=1: functions.sub(x, _scaled(other, alpha)))
converts("rsub")(lambda x, other, alpha=1: functions.sub(other, _scaled(x, alpha)))
converts("selu")(lambda x: functions.elu(x, 1.6732632423543772) * 1.0507009873554805)
converts("celu")(lambda x, alpha=1: functions.scaled_elu(x, alpha, 1 / alpha))


@converts("elu")
def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    return _scaled(functions.scaled_elu(x, alpha, input_scale), scale)


@converts("div", "true_divide")
def _div(x: Operand, other: Operand, rounding_mode: str | None = None) -> Value:
    return arithmetic(f"{rounding_mode}_divide" if rounding_mode else "div", x, other)


@converts("cat", "concat", "concatenate")
def _cat(tensors: Sequence[Operand], dim: int = 0) -> Value:
    # torch skips a tensor of shape (0,), whatever the rank of the others.
    return shapes.concat([x for x in tensors if tuple(x.shape) != (0,)] or tensors, dim)


@converts("copy")
def _copy(destination: Operand, source: Operand, non_blocking: bool = False) -> Value:
    """What an assignment leaves behind."""
    if not isinstance(source, Value):
        source = destination.graph.constant(source, destination.dtype)
    return shapes.expand(_to(source, dtype=destination.dtype), tuple(destination.shape))


@converts("select_scatter")
def _select_scatter(x: Operand, src: Operand, dim: int, index: int) -> Value:
    src = shapes.unsqueeze(src, dim) if isinstance(src, Value) else src.unsqueeze(dim)
    return indexing.slice_scatter(x, src, dim, index, index + 1 or None)


@converts("index_put")
def _index_put(
    x: Operand, indices: Sequence[Any], values: Operand, accumulate: bool = False
) -> Value:
    if accumulate:
        raise UnsupportedError("accumulate=True is not supported; only plain assignment is")
    return indexing.assign(x, _key(indices), values)


@converts("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def _dropout(x: Value, p: float, train: bool | None) -> Value:
    if train is not False and p:
        raise UnsupportedError("dropout is in training mode; call .eval() on the module first")
    return x


converts("native_dropout")(lambda *args: (_dropout(*args),))
