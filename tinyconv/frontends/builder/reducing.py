"""Builder functions that reduce axes: sums, products, means, extremes, variances and vector norms.

`ops.Reduce` only sums, averages, multiplies or takes the maximum, and the rest are composed from
those. As in torch, `keepdim` keeps each reduced axis with size 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from tinyconv.errors import GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.arguments import Ints
from tinyconv.frontends.builder import functions, logic, shapes
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import building
from tinyconv.frontends.builder.sizes import arange
from tinyconv.ir import ops
from tinyconv.ir.dtypes import FLOATS, DType, real
from tinyconv.ir.sizes import can_prove, is_dynamic

__all__ = [
    "all",
    "amax",
    "amin",
    "any",
    "argmax",
    "argmin",
    "logsumexp",
    "mean",
    "prod",
    "std",
    "sum",
    "var",
    "vector_norm",
]

Reduction = Literal["sum", "mean", "prod", "amax"]
Dims = tuple[int, ...]


def _dims(x: Value, dim: Ints | None) -> Dims:
    """Returns the axes to reduce, in order. As in torch, None or an empty list means them all."""
    dims = arguments.axes(() if dim is None else dim, max(x.ndim, 1))
    if not dims or x.ndim == 0:  # torch lets a scalar have a `dim` of 0 or -1.
        return tuple(range(x.ndim))
    return dims


def total_dtype(dtype: DType) -> DType:
    """Returns the dtype of a sum or a product of many elements: for integers, one of 64 bits."""
    return dtype if dtype in FLOATS or dtype == "uint64" else "int64"


def _reduce(
    kind: Reduction,
    x: Operand,
    dim: Ints | None,
    keepdim: bool,
    name: str | None = None,
    gradient: Literal["even", "first", "none"] = "even",
) -> Value:
    """Adds one `Reduce`. `gradient` says how the elements that tie for a maximum share it."""
    with building(kind, name, x=x) as (step, (x,)):
        if kind in ("sum", "prod"):
            x = functions.as_dtype(x, total_dtype(x.dtype))
        return step.add(ops.Reduce(kind, _dims(x, dim), bool(keepdim), gradient=gradient), x)


def sum(
    x: Operand, dim: Ints | None = None, keepdim: bool = False, *, name: str | None = None
) -> Value:
    """Sums over the axes `dim`, or over all of them. Integers and booleans add up in 64 bits."""
    return _reduce("sum", x, dim, keepdim, name)


def mean(
    x: Operand, dim: Ints | None = None, keepdim: bool = False, *, name: str | None = None
) -> Value:
    """Averages over the axes `dim`, or over all of them."""
    return _reduce("mean", x, dim, keepdim, name)


def prod(
    x: Operand, dim: Ints | None = None, keepdim: bool = False, *, name: str | None = None
) -> Value:
    """Multiplies over the axes `dim`, or over all of them. Integers and booleans take 64 bits."""
    return _reduce("prod", x, dim, keepdim, name)


def any(
    x: Operand, dim: Ints | None = None, keepdim: bool = False, *, name: str | None = None
) -> Value:
    """Tells whether some element over the axes `dim`, or over all of them, is nonzero."""
    with building("any", name, x=x) as (step, (x,)):
        return step.finish(amax_or_lowest(functions.as_dtype(x, "bool"), dim, keepdim))


def all(
    x: Operand, dim: Ints | None = None, keepdim: bool = False, *, name: str | None = None
) -> Value:
    """Tells whether every element over the axes `dim`, or over all of them, is nonzero."""
    with building("all", name, x=x) as (step, (x,)):
        return step.finish(~any(logic.logical_not(x), dim, keepdim))


def logsumexp(
    x: Operand, dim: Ints | None = None, keepdim: bool = False, *, name: str | None = None
) -> Value:
    """Computes `log(sum(exp(x)))` over the axes `dim`, or over all of them, without overflow."""
    with building("logsumexp", name, x=x) as (step, (x,)):
        x = functions.as_float(x)
        top = softmax_shift(x, dim)
        shift = functions.where(abs(top) < math.inf, top, 0)
        logarithm = functions.log(sum(functions.exp(x - shift), dim, keepdim))
        return step.finish(logarithm + shapes.as_shape(shift, logarithm.shape))


def amax(
    x: Operand, dim: Ints | None = None, keepdim: bool = False, *, name: str | None = None
) -> Value:
    """Takes the largest element over the axes `dim`, or over all of them."""
    return _reduce("amax", x, dim, keepdim, name)


def amin(
    x: Operand, dim: Ints | None = None, keepdim: bool = False, *, name: str | None = None
) -> Value:
    """Takes the smallest element over the axes `dim`, or over all of them."""
    with building("amin", name, x=x) as (step, (x,)):
        return step.finish(_reverse_order(amax(_reverse_order(x), dim, keepdim)))


def first_extreme(name: str, x: Value, dim: int, keepdim: bool) -> Value:
    """Computes the values of torch's "max" or "min" along an axis, as `name` says.

    It differs from `amax` and `amin` in a tie, where the first element gets the whole gradient.
    """
    if name == "min":
        return _reverse_order(first_extreme("max", _reverse_order(x), dim, keepdim))
    return _reduce("amax", x, dim, keepdim, gradient="first")


def softmax_shift(x: Value, dim: Ints | None) -> Value:
    """Returns the maximum along `dim`, which softmax subtracts so that `exp` cannot overflow.

    It cancels out of the result, so it needs no gradient.
    """
    return _reduce("amax", x, dim, keepdim=True, gradient="none")


def amax_or_lowest(x: Value, dim: Ints | None, keepdim: bool) -> Value:
    """Computes `amax`, but gives the dtype's lowest value where the axes hold no elements."""
    with building("amax", None, x=x) as (step, _):
        return step.add(ops.Reduce("amax", _dims(x, dim), bool(keepdim), may_be_empty=True), x)


def amin_or_highest(x: Value, dim: Ints | None, keepdim: bool) -> Value:
    """Computes `amin`, but gives the dtype's highest value where the axes hold no elements."""
    return _reverse_order(amax_or_lowest(_reverse_order(x), dim, keepdim))


def _reverse_order(x: Value) -> Value:
    """Maps the smallest elements to the largest. Applying it twice gives x again.

    Integers are complemented, since negating would overflow for the lowest one.
    """
    return -x if x.dtype in FLOATS else ~x


def argmax(
    x: Operand, dim: int | None = None, keepdim: bool = False, *, name: str | None = None
) -> Value:
    """Finds the index of the first largest element along `dim`, or in flattened x. NaN wins."""
    with building("argmax", name, x=x) as (step, (x,)):
        if dim is None or x.ndim == 0:
            _dims(x, dim)  # It refuses a `dim` that a scalar cannot have.
            index = argmax(shapes.reshape(x, math.prod(x.shape)), 0)
            return step.finish(shapes.reshape(index, (1,) * x.ndim) if keepdim else index)
        dim = arguments.axis(dim, x.ndim)
        count = x.shape[dim]
        is_largest = logic.eq(x, amax(x, dim, keepdim=True))
        if x.dtype in FLOATS:
            is_largest |= logic.ne(x, x)  # The maximum is NaN if any element is, and equals none.
        # Number the positions from `count` down to 1, so that the first has the highest number.
        dtype: DType = "int32" if can_prove(count < 2**31) else "int64"
        countdown = arange(count, 0, -1, dtype, graph=step.graph)
        countdown = shapes.reshape(countdown, (count,) + (1,) * (x.ndim - 1 - dim))
        highest = amax(functions.where(is_largest, countdown, 0), dim, keepdim)
        return step.finish(count - functions.as_dtype(highest, "int64"))


def argmin(
    x: Operand, dim: int | None = None, keepdim: bool = False, *, name: str | None = None
) -> Value:
    """Finds the index of the first smallest element along `dim`, or in flattened x. NaN wins."""
    with building("argmin", name, x=x) as (step, (x,)):
        return step.finish(argmax(_reverse_order(x), dim, keepdim))


def moments(
    x: Value, dims: Dims, pool: Callable[[Value], Value] = lambda mean: mean
) -> tuple[Value, Value]:
    """Returns x less its mean over `dims`, and its variance, which keeps those axes.

    This is the corrected two-pass algorithm. The mean's rounding error can exceed the spread of
    flat or offset data, so the deviations from the mean are averaged too, and correct it.
    `pool` is applied to each average, so that group norm can average further over its groups.
    """
    with building("moments", None, x=x) as (step, _):
        mean_op = ops.Reduce("mean", dims, keepdim=True)
        # The rough mean cancels out of both results, so it needs no gradient.
        rough = pool(step.add(replace(mean_op, gradient="none"), x, part="mean"))
        error = pool(step.add(mean_op, x, rough, part="error"))
        square = pool(step.add(replace(mean_op, power=2), x, rough, part="square"))
        return x - rough - error, functions.relu(square - error * error)


def var(
    x: Operand,
    dim: Ints | None = None,
    *,
    correction: float = 1,
    keepdim: bool = False,
    name: str | None = None,
) -> Value:
    """Computes the variance over the axes `dim`. The divisor is their size less `correction`."""
    with building("var", name, x=x) as (step, (x,)):
        dims = _dims(x, dim)
        count = math.prod(x.shape[dim] for dim in dims)
        correction = arguments.real("correction", correction)
        _, result = moments(x, dims)
        if is_dynamic(count):
            terms = step.constant(count, real(x.dtype), "count")
            factor = terms / functions.relu(terms - correction)
            result = functions.soft_cast(result * factor, x.dtype)
        else:
            result *= count / (count - correction) if count > correction else math.inf
        return step.finish(result if keepdim else shapes.squeeze(result, dims))


def std(
    x: Operand,
    dim: Ints | None = None,
    *,
    correction: float = 1,
    keepdim: bool = False,
    name: str | None = None,
) -> Value:
    """Computes the standard deviation, which is the square root of `var`."""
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
    """Computes the `ord`-norm over the axes `dim`. The order may be infinite, but not 0."""
    with building("vector_norm", name, x=x) as (step, (x,)):
        order = arguments.real("ord", ord)
        if order == 0:
            raise GraphError("ord is 0, which counts elements; give another order")
        if order == 2:
            op = ops.Reduce("sum", _dims(x, dim), bool(keepdim), power=2)
            squares = step.add(op, functions.as_float(x), part="squares")
            return step.finish(functions.root(squares, 2))
        if math.isinf(order):
            extreme = amax if order > 0 else amin
            return step.finish(extreme(functions.abs(x), dim, keepdim))
        powers = sum(functions.abs(functions.as_float(x)) ** order, dim, keepdim)
        return step.finish(functions.root(powers, order) if order > 0 else powers ** (1 / order))
