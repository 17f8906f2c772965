"""Builder functions for the ops that have weights or windows."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, Literal, cast

import numpy as np

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.arguments import Ints
from tinyconv.frontends.builder.channels import check_fixed
from tinyconv.frontends.builder.graph import BuildStep, Operand, Value
from tinyconv.frontends.builder.operands import building
from tinyconv.ir import ops
from tinyconv.ir.ops.convolution import CONV_ALGORITHMS, TRANSPOSED_ALGORITHMS
from tinyconv.ir.ops.movement import PadMode
from tinyconv.ir.sizes import Size, is_dynamic

__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "batch_norm",
    "conv",
    "conv_transpose",
    "global_avg_pool",
    "global_max_pool",
    "linear",
    "max_pool",
]

PaddingLike = str | int | Sequence[int | Sequence[int]]


def given(**operands: Operand) -> dict[str, Operand]:
    return {role: operand for role, operand in operands.items() if operand is not None}


def _kernel_rank(weight: Value) -> int:
    if weight.ndim not in (3, 4, 5) or 0 in weight.shape:
        raise GraphError(
            f"the weight has shape {weight.shape}; it needs two channel axes and one to three "
            "kernel axes, none of them empty"
        )
    if is_dynamic(*weight.shape):
        raise UnsupportedError(f"the weight has shape {weight.shape}; its sizes must be fixed")
    return weight.ndim - 2


def _check_channels(x: Value, rank: int, channels: int) -> None:
    for size in x.shape[-rank - 1 : -rank]:
        check_fixed("the number of channels", size, channels)


def _windowed(step: BuildStep, op: ops.Op, rank: int, x: Value, *others: Value) -> Value:
    """Apply an op on (batch, channels, *size) to `x`, which may lack the batch axis."""
    if x.ndim not in (rank + 1, rank + 2) or 0 in x.shape[-rank - 1 :]:
        raise GraphError(
            f"x has shape {x.shape}; a {rank}-D window needs {rank + 2} axes, or {rank + 1} "
            "without a batch, and only the batch may be empty"
        )
    if x.ndim == rank + 2:
        return step.add(op, x, *others)
    result = step.add(op, step.add(ops.Reshape((1, *x.shape)), x, part="batched"), *others)
    return step.add(ops.Reshape(result.shape[1:]), result, part="unbatched")


def pad_mode(what: str, value: object) -> PadMode:
    mode = arguments.choice(what, value, ("zeros", "constant", "reflect", "replicate", "circular"))
    return "constant" if mode == "zeros" else cast(PadMode, mode)


def conv(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    *,
    stride: Ints = 1,
    padding: PaddingLike = 0,
    dilation: Ints = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    algorithm: str = "auto",
    name: str | None = None,
) -> Value:
    """torch's convolution, in 1-D to 3-D. The weight is (out, in / groups, *kernel)."""
    with building("conv", name, x=x, weight=weight, **given(bias=bias)) as (step, values):
        rank = _kernel_rank(values[1])
        op = ops.Conv(
            arguments.per_axis("stride", stride, rank, 1),
            arguments.padding(padding, rank, ("valid", "same", "same_lower", "full")),
            arguments.per_axis("dilation", dilation, rank, 1),
            arguments.integer("groups", groups, 1),
            pad_mode("padding_mode", padding_mode),
            arguments.choice("algorithm", algorithm, ("auto", *CONV_ALGORITHMS)),
        )
        if op.algorithm == "winograd":
            op.check_winograd(values[1].shape)
        _check_channels(values[0], rank, values[1].shape[1] * op.groups)
        return _windowed(step, op, rank, *values)


def conv_transpose(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    *,
    stride: Ints = 1,
    padding: PaddingLike = 0,
    output_padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    output_size: Ints | None = None,
    algorithm: str = "auto",
    name: str | None = None,
) -> Value:
    """torch's transposed convolution, in 1-D to 3-D. The weight is (in, out / groups, *kernel)."""
    operands = {"x": x, "weight": weight, **given(bias=bias)}
    with building("conv_transpose", name, **operands) as (step, values):
        rank, size = _kernel_rank(values[1]), None
        leading: tuple[int, ...] = ()
        extra = arguments.per_axis("output_padding", output_padding, rank, 0)
        if output_size is not None:
            size = arguments.sizes("output_size", output_size, 0)
            if len(size) == values[0].ndim:  # torch also takes the whole shape
                leading, size = size[:-rank], size[-rank:]
            size = arguments.per_axis("output_size", size, rank, 1, may_be_dynamic=True)
        op = ops.ConvTranspose(
            arguments.per_axis("stride", stride, rank, 1),
            arguments.padding(padding, rank, ("valid", "same", "same_lower")),
            arguments.per_axis("dilation", dilation, rank, 1),
            extra if any(extra) else None,
            size,
            arguments.integer("groups", groups, 1),
            arguments.choice("algorithm", algorithm, ("auto", *TRANSPOSED_ALGORITHMS)),
        )
        _check_channels(values[0], rank, values[1].shape[0])
        result = _windowed(step, op, rank, *values)
        if result.shape[: len(leading)] != leading:
            raise GraphError(f"output_size is {output_size}, but the result is {result.shape}")
        return result


def linear(x: Operand, weight: Operand, bias: Operand = None, *, name: str | None = None) -> Value:
    """`x @ weight.T + bias` over the last axis of x."""
    with building("linear", name, x=x, weight=weight, **given(bias=bias)) as (step, values):
        for size, wanted in zip(values[0].shape[-1:], values[1].shape[1:], strict=False):
            if isinstance(size, Size) and size.symbol and not is_dynamic(wanted):
                check_fixed("the last axis", size, wanted)
        return step.add(ops.Linear(), *values)


def batch_norm(
    x: Operand,
    running_mean: Operand,
    running_var: Operand,
    weight: Operand = None,
    bias: Operand = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    name: str | None = None,
) -> Value:
    """Normalise axis 1 with stored statistics. `momentum` only matters in training."""
    statistics = {"running_mean": running_mean, "running_var": running_var}
    optional = given(weight=weight, bias=bias)
    with building("batch_norm", name, x=x, **statistics, **optional) as (step, values):
        if training:
            raise UnsupportedError("training=True is not supported; use the running statistics")
        x, affine = values[0], dict(zip(optional, values[3:], strict=True))
        for size, channels in zip(x.shape[1:2], values[1].shape, strict=False):
            check_fixed("the number of channels", size, channels)
        scale_and_shift = [
            affine.get(role)
            or step.constant(np.full(x.shape[1:2], neutral), x.dtype, role, is_parameter=False)
            for role, neutral in (("weight", 1), ("bias", 0))
        ]
        return step.add(ops.BatchNorm(arguments.real("eps", eps)), *values[:3], *scale_and_shift)


def _window(x: Value, kernel_size: Ints, stride: Any, padding: Ints, dilation: Ints) -> list[Any]:
    """A pool's attributes. A sequence gives the rank; with integers only, x has a batch axis."""
    lengths = [len(arguments.integers("a size", a)) for a in (kernel_size, padding, dilation)]
    rank = max(lengths) if max(lengths) > 1 else max(x.ndim - 2, 1)
    if rank > 3:
        raise GraphError(f"x has shape {x.shape}; pooling takes one to three spatial axes")
    no_stride = stride is None or (arguments.is_sequence(stride) and len(stride) == 0)
    return [
        arguments.per_axis("kernel_size", kernel_size, rank, 1),
        arguments.per_axis("stride", kernel_size if no_stride else stride, rank, 1),
        arguments.per_axis("padding", padding, rank, 0),
        arguments.per_axis("dilation", dilation, rank, 1),
    ]


def max_pool(
    x: Operand,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    *,
    name: str | None = None,
) -> Value:
    """The largest value of each window, in 1-D to 3-D."""
    with building("max_pool", name, x=x) as (step, (x,)):
        kernel, strides, pads, dilations = _window(x, kernel_size, stride, padding, dilation)
        op = ops.MaxPool(kernel, strides, pads, dilations, bool(ceil_mode))
        return _windowed(step, op, len(kernel), x)


def avg_pool(
    x: Operand,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    name: str | None = None,
) -> Value:
    """The mean of each window, in 1-D to 3-D."""
    with building("avg_pool", name, x=x) as (step, (x,)):
        kernel, strides, pads, dilations = _window(x, kernel_size, stride, padding, 1)
        if divisor_override is not None:
            divisor_override = arguments.integer("divisor_override", divisor_override)
        if divisor_override == 0:
            raise GraphError("divisor_override is 0; give another integer, or None")
        flags = bool(ceil_mode), bool(count_include_pad)
        op = ops.AvgPool(kernel, strides, pads, dilations, *flags, divisor_override)
        return _windowed(step, op, len(kernel), x)


def _spatial_dims(x: Value) -> tuple[int, ...]:
    if x.ndim < 3:
        raise GraphError(f"x has shape {x.shape}; it must be (batch, channels, *size)")
    return tuple(range(2, x.ndim))


def global_avg_pool(x: Operand, *, name: str | None = None) -> Value:
    """The mean of each channel of each sample. The spatial axes stay, with size 1."""
    with building("global_avg_pool", name, x=x) as (step, (x,)):
        return step.add(ops.Reduce("mean", _spatial_dims(x), keepdim=True), x)


def global_max_pool(x: Operand, *, name: str | None = None) -> Value:
    """The largest value of each channel of each sample. The spatial axes stay, with size 1."""
    with building("global_max_pool", name, x=x) as (step, (x,)):
        return step.add(ops.Reduce("amax", _spatial_dims(x), True, 1, "first"), x)


def _adaptive_pool(kind: Literal["avg", "max"], x: Operand, size: Any, name: str | None) -> Value:
    with building(f"adaptive_{kind}_pool", name, x=x) as (step, (x,)):
        wanted = list(size) if arguments.is_sequence(size) else [size] * max(x.ndim - 2, 1)
        if not 1 <= (rank := len(wanted)) <= min(3, x.ndim - 1):
            raise GraphError(
                f"output_size is {size!r}; give one size for each spatial axis of {x.shape}"
            )
        have = x.shape[-rank:]
        sizes = [old if new is None else new for old, new in zip(have, wanted, strict=True)]
        result = arguments.sizes("output_size", sizes, 1)
        whole = (
            new == 1 or (new == old and is_dynamic(*have))
            for old, new in zip(have, result, strict=True)
        )
        if all(whole):
            dims = tuple(dim for dim, new in enumerate(result, x.ndim - rank) if new == 1)
            largest = ops.Reduce("amax", dims, True, 1, "first")
            return step.add(ops.Reduce("mean", dims, True) if kind == "avg" else largest, x)
        op: ops.Op = ops.AdaptivePool(kind, result)
        window = tuple(map(operator.floordiv, have, result))
        if not (any(map(operator.mod, have, result)) or is_dynamic(*window)):
            op = (ops.AvgPool if kind == "avg" else ops.MaxPool)(
                window, window, (0,) * rank, (1,) * rank
            )
        return _windowed(step, op, rank, x)


def adaptive_avg_pool(x: Operand, output_size: Any, *, name: str | None = None) -> Value:
    """Average pooling to a given size, in which None keeps an axis as it is."""
    return _adaptive_pool("avg", x, output_size, name)


def adaptive_max_pool(x: Operand, output_size: Any, *, name: str | None = None) -> Value:
    """Max pooling to a given size, in which None keeps an axis as it is."""
    return _adaptive_pool("max", x, output_size, name)
