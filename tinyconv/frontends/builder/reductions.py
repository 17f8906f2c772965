"""Builder functions for reductions and matrix products, and for what is made of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np

from tinyconv.errors import GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.arguments import Ints
from tinyconv.frontends.builder import functions, logic, shapes
from tinyconv.frontends.builder.channels import check_fixed
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.layers import given
from tinyconv.frontends.builder.operands import building, promote
from tinyconv.ir import ops
from tinyconv.ir.dtypes import FLOATS, DType, promoted, real
from tinyconv.ir.sizes import can_prove, is_dynamic

__all__ = [
    "amax",
    "amin",
    "argmax",
    "argmin",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "local_response_norm",
    "log_softmax",
    "matmul",
    "mean",
    "scaled_dot_product_attention",
    "softmax",
    "std",
    "sum",
    "var",
    "vector_norm",
]

Reduction = Literal["sum", "mean", "amax"]
Dims = tuple[int, ...]


def _dims(x: Value, dim: Ints | None) -> Dims:
    dims = arguments.axes(() if dim is None else dim, max(x.ndim, 1))
    return dims[: x.ndim] or tuple(range(x.ndim))


def _as_float(x: Value) -> Value:
    """Converts integers first, so that no step toward a fractional result wraps round."""
    return x if x.dtype in FLOATS else functions.cast(x, "float32")


def _reduce(
    kind: Reduction,
    x: Operand,
    dim: Ints | None,
    keepdim: bool,
    name: str | None = None,
    gradient: Literal["even", "first", "none"] = "even",
) -> Value:
    with building(kind, name, x=x) as (step, (x,)):
        x = functions.as_dtype(x, "int64") if kind == "sum" and x.dtype not in FLOATS else x
        return step.add(ops.Reduce(kind, _dims(x, dim), bool(keepdim), 1, gradient), x)


def sum(
    x: Operand, dim: Ints | None = None, keepdim: bool = False, *, name: str | None = None
) -> Value:
    """The sum over the axes `dim`, or over all of them."""
    return _reduce("sum", x, dim, keepdim, name)


def mean(
    x: Operand, dim: Ints | None = None, keepdim: bool = False, *, name: str | None = None
) -> Value:
    """The average over the axes `dim`, or over all of them."""
    return _reduce("mean", x, dim, keepdim, name)


def amax(
    x: Operand, dim: Ints | None = None, keepdim: bool = False, *, name: str | None = None
) -> Value:
    """The largest element over the axes `dim`, or over all of them."""
    return _reduce("amax", x, dim, keepdim, name)


def amin(
    x: Operand, dim: Ints | None = None, keepdim: bool = False, *, name: str | None = None
) -> Value:
    """The smallest element over the axes `dim`, or over all of them."""
    with building("amin", name, x=x) as (step, (x,)):
        return step.finish(_reversed(amax(_reversed(x), dim, keepdim)))


def first_extreme(name: str, x: Value, dim: int, keepdim: bool) -> Value:
    """As torch's `max` or `min` along an axis, which gives the gradient to one element."""
    flip = _reversed if name == "min" else lambda value: value
    return flip(_reduce("amax", flip(x), dim, keepdim, gradient="first"))


def _shift(x: Value, dim: int) -> Value:
    """Keeps exponentials in range, and then cancels."""
    return _reduce("amax", x, dim, True, gradient="none")


def _reversed(x: Value) -> Value:
    """Reverses the order of values. Negating would not, for the lowest integer."""
    return -x if x.dtype in FLOATS else ~x


def argmax(
    x: Operand, dim: int | None = None, keepdim: bool = False, *, name: str | None = None
) -> Value:
    """Where the first largest element is, along `dim` or in all of x. NaN counts as largest."""
    with building("argmax", name, x=x) as (step, (x,)):
        if dim is None or not x.ndim:
            _dims(x, dim)
            place = argmax(shapes.reshape(x, math.prod(x.shape)), 0)
            return step.finish(shapes.reshape(place, (1,) * x.ndim) if keepdim else place)
        count = x.shape[dim := arguments.axis(dim, x.ndim)]
        is_top = logic.eq(x, amax(x, dim, True))
        is_top = is_top | logic.ne(x, x) if x.dtype in FLOATS else is_top
        # Counting down makes the first the largest.
        dtype: DType = "int32" if can_prove(count < 2**31) else "int64"
        left = shapes.arange(step.graph, count, 0, -1, dtype)
        left = shapes.reshape(left, (count, *[1] * (x.ndim - 1 - dim)))
        found = amax(functions.where(is_top, left, 0), dim, keepdim)
        return step.finish(count - functions.as_dtype(found, "int64"))


def argmin(
    x: Operand, dim: int | None = None, keepdim: bool = False, *, name: str | None = None
) -> Value:
    """Where the first smallest element is, along `dim` or in all of x. NaN counts as smallest."""
    with building("argmin", name, x=x) as (step, (x,)):
        return step.finish(argmax(_reversed(x), dim, keepdim))


def moments(
    x: Value, dims: Dims, pool: Callable[[Value], Value] = lambda mean: mean
) -> tuple[Value, Value]:
    """x less its mean over `dims`, and its variance. `pool` can average the means further.

    A rounded mean is off by more than the spread of flat or offset data, so the deviations from
    it are averaged again, and that corrects it.
    """
    with building("moments", None, x=x) as (step, _):
        rough = pool(step.add(ops.Reduce("mean", dims, True, 1, "none"), x, part="mean"))
        error = pool(step.add(ops.Reduce("mean", dims, True), x, rough, part="error"))
        square = pool(step.add(ops.Reduce("mean", dims, True, 2), x, rough, part="square"))
        return x - rough - error, functions.relu(square - error * error)


def batch_statistics(x: Value) -> tuple[Value, Value]:
    """Each channel's mean and variance. Like torch's, it makes do with a rounded mean."""
    with building("statistics", None, x=x) as (step, _):
        dims = (0, *range(2, x.ndim))
        center = step.add(ops.Reduce("mean", dims, True), x, part="mean")
        spread = step.add(ops.Reduce("mean", dims, True, 2), x, center, part="variance")
        return shapes.flatten(center), shapes.flatten(spread)


def var(
    x: Operand,
    dim: Ints | None = None,
    *,
    correction: float = 1,
    keepdim: bool = False,
    name: str | None = None,
) -> Value:
    """The variance over the axes `dim`, divided by their size less `correction`."""
    with building("var", name, x=x) as (step, (x,)):
        dims = _dims(x, dim)
        count = math.prod(x.shape[dim] for dim in dims)
        lost, result = arguments.real("correction", correction), moments(x, dims)[1]
        if is_dynamic(count):
            terms = step.constant(count, real(x.dtype), "count")
            result = functions.like(result * (terms / functions.relu(terms - lost)), x.dtype)
        else:
            result *= count / (count - lost) if count > lost else math.inf
        return step.finish(result if keepdim else shapes.squeeze(result, dims))


def std(
    x: Operand,
    dim: Ints | None = None,
    *,
    correction: float = 1,
    keepdim: bool = False,
    name: str | None = None,
) -> Value:
    """The square root of `var`."""
    with building("std", name, x=x) as (step, (x,)):
        return step.finish(functions.root(var(x, dim, correction=correction, keepdim=keepdim), 2))


def vector_norm(
    x: Operand,
    ord: float = 2,
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    name: str | None = None,
) -> Value:
    """The `ord`-norm over the axes `dim`, for any order but 0."""
    with building("vector_norm", name, x=x) as (step, (x,)):
        if (order := arguments.real("ord", ord)) == 0:
            raise GraphError("ord is 0, which counts elements; give another order")
        if order == 2:
            squares = ops.Reduce("sum", _dims(x, dim), bool(keepdim), 2)
            return step.finish(functions.root(step.add(squares, _as_float(x), part="squares"), 2))
        if math.isinf(order):
            return step.finish((amax if order > 0 else amin)(functions.abs(x), dim, keepdim))
        powers = sum(functions.abs(_as_float(x)) ** order, dim, keepdim)
        return step.finish(functions.root(powers, order) if order > 0 else powers ** (1 / order))


def softmax(x: Operand, dim: int = -1, *, name: str | None = None) -> Value:
    """Exponentials that add up to 1 along the axis `dim`."""
    with building("softmax", name, x=x) as (step, (x,)):
        x = _as_float(x)
        weights = functions.exp(x - _shift(x, dim))
        return step.finish(weights * functions.reciprocal(sum(weights, dim, True)))


def log_softmax(x: Operand, dim: int = -1, *, name: str | None = None) -> Value:
    """The logarithm of `softmax`, without its underflow."""
    with building("log_softmax", name, x=x) as (step, (x,)):
        x = _as_float(x)
        shifted = x - _shift(x, dim)
        return step.finish(shifted - functions.log(sum(functions.exp(shifted), dim, True)))


def _scale_and_shift(x: Value, shape: tuple[int, ...], trailing: int, **affine: Operand) -> Value:
    for role, operand in given(**affine).items():
        with building(role, None, x=x, operand=operand) as (_, (x, value)):
            if value.shape != shape:
                raise GraphError(f"the {role} has shape {value.shape}; it must be {shape}")
            value = shapes.reshape(value, (*shape, *[1] * trailing)) if trailing else value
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
    """Normalise over the last axes, which have the shape given."""
    with building("layer_norm", name, x=x) as (step, (x,)):
        shape = arguments.sizes("normalized_shape", normalized_shape)
        for size, wanted in zip(x.shape[::-1], shape[::-1], strict=False):
            if not is_dynamic(wanted):
                check_fixed("a normalised axis", size, wanted)
        if not shape or x.shape[-len(shape) :] != shape:
            raise GraphError(f"x has shape {x.shape}; it must end with normalized_shape, {shape}")
        normal = _standardize(*moments(x, tuple(range(x.ndim - len(shape), x.ndim))), eps)
        return step.finish(_scale_and_shift(normal, shape, 0, weight=weight, bias=bias))


def _average_groups(means: Value, groups: int) -> Value:
    """Give each channel its group's average. Channels go first, so x itself needs no reshape."""
    batch, channels = means.shape[:2]
    grouped = shapes.reshape(means, (batch, groups, channels // groups))
    return shapes.reshape(shapes.expand(mean(grouped, 2, True), grouped.shape), means.shape)


def group_norm(
    x: Operand,
    num_groups: int,
    weight: Operand = None,
    bias: Operand = None,
    eps: float = 1e-5,
    *,
    name: str | None = None,
) -> Value:
    """Normalise each group of channels of each sample."""
    with building("group_norm", name, x=x) as (step, (x,)):
        groups = arguments.integer("num_groups", num_groups, 1)
        for size, wanted in zip(x.shape[1:2], getattr(weight, "shape", ()), strict=False):
            check_fixed("the number of channels", size, wanted)
        if x.ndim < 2 or x.shape[1] % groups:
            raise GraphError(f"x has shape {x.shape}; axis 1 must divide into {groups} groups")
        pool = [partial(_average_groups, groups=groups)] if groups < x.shape[1] else []
        normal = _standardize(*moments(x, tuple(range(2, x.ndim)), *pool), eps)
        return step.finish(
            _scale_and_shift(normal, x.shape[1:2], x.ndim - 2, weight=weight, bias=bias)
        )


def instance_norm(
    x: Operand,
    *,
    weight: Operand = None,
    bias: Operand = None,
    eps: float = 1e-5,
    name: str | None = None,
) -> Value:
    """Normalise each channel of each sample. With stored statistics, use `batch_norm`."""
    with building("instance_norm", name, x=x) as (step, (x,)):
        if x.ndim < 3:
            raise GraphError(f"x has shape {x.shape}; it must be (batch, channels, *size)")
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
    """Divide by `(k + alpha * m) ** beta`, where m is the mean square of `size` channels."""
    with building("local_response_norm", name, x=x) as (step, (x,)):
        size = arguments.integer("size", size, 1)
        return step.finish(divide_by_neighbours(x, size // 2, (size - 1) // 2, alpha, beta, k))


def divide_by_neighbours(
    x: Value, before: int, after: int, alpha: float, beta: float, k: float
) -> Value:
    if x.ndim < 3:
        raise GraphError(f"x has shape {x.shape}; it must be (batch, channels, *size)")
    x = _as_float(x)
    total = x * x
    for shift in (*range(-before, 0), *range(1, after + 1)):
        if abs(shift) < x.shape[1]:
            total += shapes.pad(x, [0, 0] * (x.ndim - 2) + [-shift, shift]) ** 2
    scale = arguments.real("alpha", alpha) / (before + after + 1)
    return x * (total * scale + k) ** -arguments.real("beta", beta)


def matmul(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """`x @ other`, by NumPy's rules."""
    with building("matmul", name, x=x, other=other) as (step, (x, other)):
        if not (x.ndim and other.ndim):
            raise GraphError(f"shapes {x.shape} and {other.shape} must each have an axis")
        dtype = x.dtype
        if "bool" in (dtype, other.dtype):
            raise GraphError("got bool; convert it to a number with tc.cast")
        if dtype not in FLOATS and other.dtype not in FLOATS:
            dtype = promoted([dtype, other.dtype])
            x, other = promote(step, [x, other], "int32")
        left = shapes.unsqueeze(x, 0) if x.ndim == 1 else x
        right = shapes.unsqueeze(other, 1) if other.ndim == 1 else other
        product = step.add(ops.Matmul(), left, right, part="product")
        added = [dim for dim, value in ((-2, x), (-1, other)) if value.ndim == 1]
        product = shapes.squeeze(product, added) if added else product
        return step.finish(functions.as_dtype(product, dtype))


def scaled_dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    name: str | None = None,
) -> Value:
    """`softmax(query @ key.T * scale + mask) @ value`. A boolean mask says what takes part."""
    operands = {"query": query, "key": key, "value": value}
    with building("attention", name, **operands) as (step, (query, key, value)):
        query, key, value = map(_as_float, (query, key, value))
        scores = query @ shapes.transpose(key, -2, -1)
        if scale is None and is_dynamic(query.shape[-1]):
            scores *= functions.rsqrt(step.constant(query.shape[-1], query.dtype, "depth"))
        else:
            scores *= query.shape[-1] ** -0.5 if scale is None else arguments.real("scale", scale)
        if is_causal and is_dynamic(*scores.shape[-2:]):
            rows, columns = (shapes.arange(step.graph, 0, n, 1, "int64") for n in scores.shape[-2:])
            is_later = columns > shapes.unsqueeze(rows, 1)
            scores = functions.where(is_later, -math.inf, scores)
        elif is_causal:
            scores = functions.where(np.tri(*scores.shape[-2:]), scores, -math.inf)
        if isinstance(attn_mask, Value) and attn_mask.dtype == "bool":
            scores = functions.where(attn_mask, scores, -math.inf)
        elif isinstance(attn_mask, Value):
            scores += attn_mask
        elif attn_mask is not None:
            mask = arguments.real_array(attn_mask)
            scores += np.where(mask, 0, -math.inf) if mask.dtype == bool else mask
        # The two limits only act on a row that is all masked, which gives zeros as in torch.
        top = functions.clip(_shift(scores, -1), float(np.finfo(real(scores.dtype)).min))
        weights = functions.exp(scores - top)
        weights *= functions.reciprocal(functions.clip(sum(weights, -1, True), 0.5))
        return step.finish(weights @ value)
