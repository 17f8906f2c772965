"""Builds ONNX's arithmetic on integers, where the builder's op takes or gives floats.

A result that is not whole is rounded towards zero. Three functions convert between dtypes here:

- `cast` drops a float's fraction, and wraps an integer that is too wide.
- `as_dtype` is the same, but adds no node if the value has that dtype already.
- `truncated` also saturates, and takes a float within rounding error of a whole number for that
  number: 2.9999999999999996 gives 3. Only `power` uses it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce

from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, logic, reducing
from tinyconv.frontends.builder.functions import as_dtype
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.builder.operands import arithmetic
from tinyconv.ir.dtypes import FLOATS


def power(x: Value, exponent: Value) -> Value:
    """Raises integers to a power of any dtype. A whole exponent never passes through a float."""
    whole = as_dtype(exponent, "int64") if exponent.dtype in FLOATS else exponent
    # No dtype holds uint64 and a signed base, but the base's bits give the same power.
    base = as_dtype(x, "uint64") if whole.dtype == "uint64" else x
    exact = as_dtype(arithmetic("pow", base, whole), x.dtype)
    if exponent.dtype not in FLOATS:
        return exact
    through_floats = logic.truncated(functions.pow(functions.cast(x, "float64"), exponent), x.dtype)
    return functions.where(logic.eq(whole, exponent), exact, through_floats)


def weighted_sum(terms: Sequence[tuple[Value, float]]) -> Value:
    """Returns Gemm's `alpha * (A @ B) + beta * C` for integers, from pairs of a value and a factor.

    ONNX gives alpha and beta as floats. The sum is in float64 only if one of them has a fraction.
    """
    dtype = terms[0][0].dtype
    if all(factor.is_integer() for _, factor in terms):
        products = [x if factor == 1 else x * int(factor) for x, factor in terms]
    else:
        products = [functions.cast(x, "float64") * factor for x, factor in terms]
    return as_dtype(reduce(operator.add, products), dtype)


def _mean(x: Value, axes: Sequence[int], keepdim: bool) -> Value:
    """Returns the mean, rounded towards zero.

    It sums quotients and remainders apart, since the sum of the terms could overflow.
    """
    x = as_dtype(x, reducing.total_dtype(x.dtype))
    count = math.prod(x.shape[dim] for dim in arguments.axes(axes, x.ndim) or range(x.ndim))
    quotients, remainders = (reducing.sum(part, axes, keepdim) for part in (x // count, x % count))
    floor = quotients + remainders // count
    rounds_up = (floor < 0) & logic.ne(remainders % count, 0)
    return floor + rounds_up  # A boolean counts as 0 or 1.


def _euclidean_norm(x: Value, axes: Sequence[int], keepdim: bool) -> Value:
    """Estimates the root in float64, and then corrects it with the exact squares."""
    estimate = reducing.vector_norm(functions.cast(x, "float64"), 2, axes, keepdim)
    root = as_dtype(functions.cast(logic.round(estimate), reducing.total_dtype(x.dtype)), "int64")
    x = as_dtype(x, "int64")
    # Both sides may wrap round, but their difference is small enough not to.
    is_too_large = reducing.sum(x * x, axes, keepdim) - root * root < 0
    return root - is_too_large  # A boolean counts as 0 or 1.


def _log_of_sum(x: Value, axes: Sequence[int], keepdim: bool) -> Value:
    return functions.log(reducing.sum(as_dtype(x, "float64"), axes, keepdim))


def _log_of_sum_of_exponentials(x: Value, axes: Sequence[int], keepdim: bool) -> Value:
    return reducing.logsumexp(as_dtype(x, "float64"), axes, keepdim)


# These replace the reductions of floats, and take the same arguments.
REDUCTIONS: dict[str, Callable[..., Value]] = {
    "ReduceMean": _mean,
    "ReduceL1": lambda x, axes, keepdim: reducing.sum(abs(x), axes, keepdim),
    "ReduceL2": _euclidean_norm,
    "ReduceLogSum": _log_of_sum,
    "ReduceLogSumExp": _log_of_sum_of_exponentials,
}
