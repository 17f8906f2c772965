"""Builder functions for the layers that have weights: convolutions, `linear` and `batch_norm`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.arguments import Ints
from tinyconv.frontends.builder.channels import check_fixed
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import add_windowed, building, without_none
from tinyconv.ir import ops
from tinyconv.ir.ops.convolution import CONV_ALGORITHMS, TRANSPOSED_ALGORITHMS
from tinyconv.ir.sizes import Size, is_dynamic

__all__ = ["batch_norm", "conv", "conv_transpose", "linear"]

PaddingLike = str | int | Sequence[int | Sequence[int]]


def _kernel_rank(weight: Value) -> int:
    """Checks a convolution's weight, and returns its number of spatial axes."""
    if weight.ndim not in (3, 4, 5) or 0 in weight.shape:
        raise GraphError(
            f"the weight has shape {weight.shape}; it needs two channel axes and one to three "
            "kernel axes, none of them empty"
        )
    if is_dynamic(*weight.shape):
        raise UnsupportedError(f"the weight has shape {weight.shape}; its sizes must be fixed")
    return weight.ndim - 2


def _check_channels(x: Value, rank: int, channels: int) -> None:
    """Refuses a dynamic number of channels. The op itself checks a static one."""
    for size in x.shape[-rank - 1 : -rank]:
        check_fixed("the number of channels", size, channels)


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
    """Convolves x with a weight of (out, in / groups, *kernel), in 1-D to 3-D, as torch does.

    x is (batch, in, *size), or has no batch axis. `stride` and `dilation` are one integer, or one
    for each spatial axis.

    - `padding` is an integer, or has an integer or a (before, after) pair for each axis. It may
      also be "valid", "full", "same" (an odd element goes last) or "same_lower" (it goes first).
    - `padding_mode` is "zeros", "reflect", "replicate" or "circular".
    - `algorithm` forces one, such as "direct" or "winograd". With "auto" the compiler chooses.
    """
    with building("conv", name, x=x, weight=weight, **without_none(bias=bias)) as (step, values):
        x, weight = values[:2]
        rank = _kernel_rank(weight)
        op = ops.Conv(
            arguments.per_axis("stride", stride, rank, 1),
            arguments.padding(padding, rank, ("valid", "same", "same_lower", "full")),
            arguments.per_axis("dilation", dilation, rank, 1),
            arguments.integer("groups", groups, 1),
            arguments.pad_mode("padding_mode", padding_mode),
            arguments.choice("algorithm", algorithm, ("auto", *CONV_ALGORITHMS)),
        )
        if op.algorithm == "winograd":
            op.check_winograd(weight.shape)
        _check_channels(x, rank, weight.shape[1] * op.groups)
        return add_windowed(step, op, rank, *values)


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
    """Computes torch's transposed convolution, with a weight of (in, out / groups, *kernel).

    It works in 1-D to 3-D. x is (batch, in, *size), or has no batch axis.

    - `padding` crops the result. It takes the forms that `conv` does, except "full".
    - `output_padding` extends the end of each spatial axis.
    - `output_size` states the result's spatial sizes, from which the output padding follows.
    - `algorithm` forces one. With "auto" the compiler chooses.
    """
    operands = {"x": x, "weight": weight, **without_none(bias=bias)}
    with building("conv_transpose", name, **operands) as (step, values):
        x, weight = values[:2]
        rank = _kernel_rank(weight)
        extra = arguments.per_axis("output_padding", output_padding, rank, 0)
        size = None
        leading: tuple[int, ...] = ()  # the batch and the channels, if `output_size` states them
        if output_size is not None:
            size = arguments.sizes("output_size", output_size, 0)
            if len(size) == x.ndim:  # torch also takes the whole shape.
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
        _check_channels(x, rank, weight.shape[0])
        result = add_windowed(step, op, rank, *values)
        if result.shape[: len(leading)] != leading:
            raise GraphError(f"output_size is {output_size}, but the result is {result.shape}")
        return result


def linear(x: Operand, weight: Operand, bias: Operand = None, *, name: str | None = None) -> Value:
    """Computes `x @ weight.T + bias` over the last axis of x. The weight is (out, in)."""
    with building("linear", name, x=x, weight=weight, **without_none(bias=bias)) as (step, values):
        x, weight = values[:2]
        for size, features in zip(x.shape[-1:], weight.shape[1:], strict=False):
            # An expression, such as a flattened h * w, becomes a shape constraint instead.
            if isinstance(size, Size) and size.symbol and not is_dynamic(features):
                check_fixed("the last axis", size, features)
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
    """Normalises each channel (axis 1) with stored statistics, as torch does in eval mode.

    `training` must be False, and `momentum` is ignored. They keep the arguments in torch's order.
    """
    statistics = {"running_mean": running_mean, "running_var": running_var}
    optional = without_none(weight=weight, bias=bias)
    with building("batch_norm", name, x=x, **statistics, **optional) as (step, values):
        if training:
            raise UnsupportedError("training=True is not supported; use the running statistics")
        x, mean, variance = values[:3]
        for size, channels in zip(x.shape[1:2], mean.shape, strict=False):
            check_fixed("the number of channels", size, channels)
        affine = dict(zip(optional, values[3:], strict=True))
        for role, neutral in (("weight", 1), ("bias", 0)):
            if role not in affine:
                array = np.full(x.shape[1:2], neutral)
                affine[role] = step.constant(array, x.dtype, role, is_parameter=False)
        op = ops.BatchNorm(arguments.real("eps", eps))
        return step.add(op, x, mean, variance, affine["weight"], affine["bias"])
