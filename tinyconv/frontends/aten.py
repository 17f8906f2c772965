"""What each ATen op becomes. A converter takes the op's own arguments and the node's `name`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tinyconv.errors import UnsupportedError
from tinyconv.frontends import arguments, functions, layers
from tinyconv.frontends.builder import Operand, Value

Converter = Callable[..., Any]
CONVERTERS: dict[str, Converter] = {
    "linear": layers.linear,
    "relu": functions.relu,
    "leaky_relu": functions.leaky_relu,
    "prelu": functions.prelu,
    "sigmoid": functions.sigmoid,
    "tanh": functions.tanh,
    "mul": functions.mul,
    "pad": functions.pad,
    "flip": functions.flip,
    "flatten": functions.flatten,
    **dict.fromkeys(["view", "reshape", "_unsafe_view"], functions.reshape),
    **dict.fromkeys(["cat", "concat", "concatenate"], functions.concat),
}


def converts(*names: str) -> Callable[[Converter], Converter]:
    """Register a converter. "{}" in a name stands for each of 1, 2 and 3."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update({name.format(rank): converter for name in names for rank in (1, 2, 3)})
        return converter

    return register


@converts("conv{}d")
def _conv(
    x: Operand, weight: Operand, bias: Operand = None, stride: Any = 1, padding: Any = 0,
    dilation: Any = 1, groups: int = 1, *, name: str,
) -> Value:  # fmt: skip
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    return layers.conv(x, weight, bias, **options, groups=groups, name=name)


@converts("conv_transpose{}d")
def _conv_transpose(
    x: Operand, weight: Operand, bias: Operand = None, stride: Any = 1, padding: Any = 0,
    output_padding: Any = 0, groups: int = 1, dilation: Any = 1, *, name: str,
) -> Value:  # fmt: skip
    options = {"stride": stride, "padding": padding, "output_padding": output_padding}
    return layers.conv_transpose(
        x, weight, bias, **options, dilation=dilation, groups=groups, name=name
    )


@converts("convolution")
def _convolution(*args: Any, name: str) -> Value:
    *first, dilation, transposed, output_padding, groups = args
    if transposed:
        return _conv_transpose(*first, output_padding, groups, dilation, name=name)  # type: ignore[no-any-return]
    return _conv(*first, dilation, groups, name=name)  # type: ignore[no-any-return]


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(
    x: Operand, weight: Operand, bias: Operand, mean: Operand, variance: Operand,
    momentum: float, eps: float, *, name: str,
) -> tuple[Value]:  # fmt: skip
    return (layers.batch_norm(x, mean, variance, weight, bias, eps=eps, name=name),)


@converts("getitem")
def _getitem(results: Sequence[Value], position: int, *, name: str) -> Value:
    return results[position]


def _pool(pool: Converter, rank: int) -> Converter:
    def convert(x: Value, kernel_size: Any, *args: Any, **kwargs: Any) -> Any:
        return pool(x, arguments.per_axis("kernel_size", kernel_size, rank, 1), *args, **kwargs)

    return convert


def _adaptive_avg_pool(x: Value, output_size: Sequence[int], *, name: str) -> Value:
    rank = len(output_size)
    if set(output_size) == {1}:
        return functions.mean(x, range(-rank, 0), keepdim=True, name=name)
    sizes = list(zip(x.shape[-rank:], output_size, strict=True))
    if any(have % want for have, want in sizes):
        raise UnsupportedError(
            f"adaptive pooling {name!r}: {tuple(output_size)} does not divide {x.shape[-rank:]}; "
            "only equal windows are supported"
        )
    return layers.avg_pool(x, [have // want for have, want in sizes], name=name)


converts("adaptive_avg_pool{}d", "_adaptive_avg_pool{}d")(_adaptive_avg_pool)
for _rank in (1, 2, 3):
    CONVERTERS[f"max_pool{_rank}d"] = _pool(layers.max_pool, _rank)
    CONVERTERS[f"avg_pool{_rank}d"] = _pool(layers.avg_pool, _rank)


@converts("mean")
def _mean(
    x: Value, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, name: str
) -> Value:
    return functions.mean(_to(x, dtype=dtype, name=f"{name}.cast"), dim, keepdim, name=name)


@converts("hardtanh")
def _hardtanh(x: Value, min_val: float = -1, max_val: float = 1, *, name: str) -> Value:
    return functions.clip(x, min_val, max_val, name=name)


@converts("relu6")
def _relu6(x: Value, *, name: str) -> Value:
    return functions.clip(x, 0, 6, name=name)


converts("clamp", "clip", "clamp_min")(functions.clip)


@converts("clamp_max")
def _clamp_max(x: Value, max: float, *, name: str) -> Value:
    return functions.clip(x, None, max, name=name)


def _scaled(value: Operand, alpha: float) -> Operand:
    return value if alpha == 1 else value * alpha


@converts("add")
def _add(x: Operand, other: Operand, alpha: float = 1, *, name: str) -> Value:
    return functions.add(x, _scaled(other, alpha), name=name)


@converts("sub")
def _sub(x: Operand, other: Operand, alpha: float = 1, *, name: str) -> Value:
    return functions.sub(x, _scaled(other, alpha), name=name)


@converts("rsub")
def _rsub(x: Operand, other: Operand, alpha: float = 1, *, name: str) -> Value:
    return functions.sub(other, _scaled(x, alpha), name=name)


@converts("div", "true_divide")
def _div(x: Operand, other: Operand, *, rounding_mode: str | None = None, name: str) -> Value:
    if rounding_mode:
        raise UnsupportedError(
            f"div {name!r}: rounding_mode={rounding_mode!r}; only true division is supported"
        )
    return functions.div(x, other, name=name)


@converts("neg")
def _neg(x: Value, *, name: str) -> Value:
    return functions.mul(x, -1, name=name)


@converts("reciprocal")
def _reciprocal(x: Value, *, name: str) -> Value:
    return functions.div(1, x, name=name)


@converts("constant_pad_nd")
def _constant_pad(x: Value, pad: Sequence[int], value: float = 0, *, name: str) -> Value:
    return functions.pad(x, pad, value=value, name=name)


@converts("unsqueeze")
def _unsqueeze(x: Value, dim: int, *, name: str) -> Value:
    dim = arguments.axis(dim, x.ndim + 1)
    return functions.reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]), name=name)


@converts("squeeze")
def _squeeze(x: Value, dim: Any = None, *, name: str) -> Value:
    dims = range(x.ndim) if dim is None else arguments.axes(dim, max(x.ndim, 1))
    kept = [size for axis, size in enumerate(x.shape) if size != 1 or axis not in dims]
    return functions.reshape(x, kept, name=name)


@converts("clone", "contiguous", "detach", "alias", "_to_copy")
def _to(x: Value, *, dtype: Any = None, name: str, **placement: Any) -> Value:
    if dtype is None or str(dtype) == f"torch.{x.dtype}":
        return x
    return functions.cast(x, dtype, name=name)


@converts("copy")
def _copy(
    destination: Operand, source: Operand, non_blocking: bool = False, *, name: str
) -> Operand:
    """What an in-place op leaves behind."""
    if tuple(destination.shape) != tuple(source.shape) or not isinstance(source, Value):
        raise UnsupportedError(
            f"copy {name!r}: only a whole value can replace another of its shape"
        )
    return _to(source, dtype=f"torch.{arguments.dtype(destination.dtype)}", name=name)


@converts("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", "native_dropout")
def _dropout(x: Value, p: float, train: bool, *, name: str) -> Value:
    if train and p:
        raise UnsupportedError(
            f"dropout {name!r} is in training mode; call .eval() on the module first"
        )
    return x
