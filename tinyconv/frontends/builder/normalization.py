"""Builder functions that normalise with statistics of their own input: softmax and the norms.

None has an op of its own. Each is composed of reductions and elementwise ops, which the compiler
fuses. `batch_norm`, whose statistics are stored, is in layers.py.
"""

from __future__ import annotations

from functools import partial

from tinyconv.errors import GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.arguments import Ints
from tinyconv.frontends.builder import functions, reducing, shapes
from tinyconv.frontends.builder.channels import check_fixed
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import building, check_has_spatial_axes, without_none
from tinyconv.ir import ops
from tinyconv.ir.sizes import is_dynamic

__all__ = [
    "group_norm",
    "instance_norm",
    "layer_norm",
    "local_response_norm",
    "log_softmax",
    "softmax",
]


def softmax(x: Operand, dim: int = -1, *, name: str | None = None) -> Value:
    """Computes `exp(x) / sum(exp(x))` along the axis `dim`, without overflow."""
    with building("softmax", name, x=x) as (step, (x,)):
        x = functions.as_float(x)
        weights = functions.exp(x - reducing.softmax_shift(x, dim))
        total = reducing.sum(weights, dim, keepdim=True)
        return step.finish(weights * functions.reciprocal(total))


def log_softmax(x: Operand, dim: int = -1, *, name: str | None = None) -> Value:
    """Computes the logarithm of `softmax`, without its underflow."""
    with building("log_softmax", name, x=x) as (step, (x,)):
        x = functions.as_float(x)
        shifted = x - reducing.softmax_shift(x, dim)
        total = reducing.sum(functions.exp(shifted), dim, keepdim=True)
        return step.finish(shifted - functions.log(total))


def batch_statistics(x: Value) -> tuple[Value, Value]:
    """Returns each channel's mean and variance, for batch norm in training.

    Like torch, and unlike `moments`, it does not correct the mean's rounding error.
    """
    with building("statistics", None, x=x) as (step, _):
        dims = (0, *range(2, x.ndim))
        mean = step.add(ops.Reduce("mean", dims, keepdim=True), x, part="mean")
        mean_square = ops.Reduce("mean", dims, keepdim=True, power=2)
        variance = step.add(mean_square, x, mean, part="variance")
        return shapes.flatten(mean), shapes.flatten(variance)


def _scale_and_shift(
    x: Value, weight: Operand, bias: Operand, shape: tuple[int, ...], trailing_axes: int = 0
) -> Value:
    """Computes `x * weight + bias`, where either may be None.

    Both must have `shape`, and are broadcast over the last `trailing_axes` axes of x.
    """
    for role, operand in without_none(weight=weight, bias=bias).items():
        with building(role, None, x=x, operand=operand) as (_, (x, value)):
            if value.shape != shape:
                raise GraphError(f"the {role} has shape {value.shape}; it must be {shape}")
            if trailing_axes:
                value = shapes.reshape(value, shape + (1,) * trailing_axes)
            x = x * value if role == "weight" else x + value
    return x


def _standardize(centered: Value, variance: Value, eps: float) -> Value:
    return centered * functions.rsqrt(variance + arguments.real("eps", eps))


def layer_norm(
    x: Operand,
    normalized_shape: Ints,
    weight: Operand = None,
    bias: Operand = None,
    eps: float = 1e-5,
    *,
    name: str | None = None,
) -> Value:
    """Normalises to mean 0 and variance 1 over the last axes, which have `normalized_shape`.

    The result is then scaled by `weight` and shifted by `bias`, which have that shape too.
    """
    with building("layer_norm", name, x=x) as (step, (x,)):
        shape = arguments.sizes("normalized_shape", normalized_shape)
        for size, required in zip(reversed(x.shape), reversed(shape), strict=False):
            if not is_dynamic(required):
                check_fixed("a normalised axis", size, required)
        if not shape or x.shape[-len(shape) :] != shape:
            raise GraphError(f"x has shape {x.shape}; it must end with normalized_shape, {shape}")
        centered, variance = reducing.moments(x, tuple(range(x.ndim - len(shape), x.ndim)))
        normal = _standardize(centered, variance, eps)
        return step.finish(_scale_and_shift(normal, weight, bias, shape))


def _average_groups(means: Value, groups: int) -> Value:
    """Replaces each channel's mean by the average over its group.

    Reducing each channel first, and then each group, spares x itself a reshape.
    """
    batch, channels = means.shape[:2]
    grouped = shapes.reshape(means, (batch, groups, channels // groups))
    averages = reducing.mean(grouped, 2, keepdim=True)
    return shapes.reshape(shapes.expand(averages, grouped.shape), means.shape)


def group_norm(
    x: Operand,
    num_groups: int,
    weight: Operand = None,
    bias: Operand = None,
    eps: float = 1e-5,
    *,
    name: str | None = None,
) -> Value:
    """Normalises each group of channels of each sample to mean 0 and variance 1.

    The result is then scaled by `weight` and shifted by `bias`, which have one number a channel.
    """
    with building("group_norm", name, x=x) as (step, (x,)):
        groups = arguments.integer("num_groups", num_groups, 1)
        for size, channels in zip(x.shape[1:2], getattr(weight, "shape", ()), strict=False):
            check_fixed("the number of channels", size, channels)
        if x.ndim < 2 or x.shape[1] % groups:
            raise GraphError(f"x has shape {x.shape}; axis 1 must divide into {groups} groups")
        spatial = tuple(range(2, x.ndim))
        if groups < x.shape[1]:
            by_group = partial(_average_groups, groups=groups)
            centered, variance = reducing.moments(x, spatial, by_group)
        else:
            centered, variance = reducing.moments(x, spatial)
        normal = _standardize(centered, variance, eps)
        return step.finish(_scale_and_shift(normal, weight, bias, x.shape[1:2], len(spatial)))


def instance_norm(
    x: Operand,
    *,
    weight: Operand = None,
    bias: Operand = None,
    eps: float = 1e-5,
    name: str | None = None,
) -> Value:
    """Normalises each channel of each sample. With stored statistics, use `batch_norm`."""
    with building("instance_norm", name, x=x) as (step, (x,)):
        check_has_spatial_axes(x)
        return step.finish(group_norm(x, x.shape[1], weight, bias, eps))


def local_response_norm(
    x: Operand,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    name: str | None = None,
) -> Value:
    """Divides x by `(k + alpha * m) ** beta`, where m is the mean square of `size` channels.

    Those are the channels around each element's own. Any past the first or the last count as 0.
    """
    with building("local_response_norm", name, x=x) as (step, (x,)):
        size = arguments.integer("size", size, 1)
        return step.finish(divide_by_neighbours(x, size // 2, (size - 1) // 2, alpha, beta, k))


def divide_by_neighbours(
    x: Value, before: int, after: int, alpha: float, beta: float, k: float
) -> Value:
    """Computes `local_response_norm` over a window of `before + 1 + after` channels.

    torch and ONNX centre a window of even size differently, so the caller states both sides.
    """
    check_has_spatial_axes(x)
    x = functions.as_float(x)
    total = x * x
    for shift in (*range(-before, 0), *range(1, after + 1)):
        if abs(shift) < x.shape[1]:
            # Padding one end of the channels and cropping the other shifts them.
            total += shapes.pad(x, [0, 0] * (x.ndim - 2) + [-shift, shift]) ** 2
    scale = arguments.real("alpha", alpha) / (before + after + 1)
    return x * (total * scale + k) ** -arguments.real("beta", beta)
