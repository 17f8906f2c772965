"""Converts ATen's reductions, softmax, matrix products and attention."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from tinyconv.frontends.builder import (
    contracting,
    functions,
    logic,
    matrices,
    normalization,
    reducing,
    running,
)
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.pytorch.aten.elementwise import scaled, with_dtype
from tinyconv.frontends.pytorch.aten.randomness import refuse_dropping
from tinyconv.frontends.pytorch.aten.registry import AtenConverter, converts, converts_as_named

converts_as_named(reducing, "amax amin argmax argmin logsumexp")
converts_as_named(matrices, "matmul")
converts("mm", "bmm")(matrices.matmul)
converts("einsum")(lambda equation, tensors, path=None: contracting.einsum(equation, *tensors))


def _cast_first(
    function: AtenConverter, x: Value, *args: Any, dtype: Any = None, **kwargs: Any
) -> Any:
    """Calls a reduction on x, which is first cast to the op's `dtype` if it has one."""
    return function(with_dtype(x, dtype=dtype), *args, **kwargs)


converts("mean")(partial(_cast_first, reducing.mean))
converts("sum")(partial(_cast_first, reducing.sum))
converts("prod")(partial(_cast_first, reducing.prod))
converts("cumprod")(partial(_cast_first, running.cumprod))
converts("softmax")(
    lambda x, dim, dtype=None: normalization.softmax(with_dtype(x, dtype=dtype), dim)
)
converts("log_softmax")(
    lambda x, dim, dtype=None: normalization.log_softmax(with_dtype(x, dtype=dtype), dim)
)
converts("_softmax")(lambda x, dim, half_to_float: normalization.softmax(x, dim))
converts("_log_softmax")(lambda x, dim, half_to_float: normalization.log_softmax(x, dim))


@converts("_safe_softmax")
def _safe_softmax(x: Value, dim: int, dtype: Any = None) -> Value:
    """Computes attention's softmax, in which a row that is all masked gives zeros."""
    x = with_dtype(x, dtype=dtype)
    is_masked = reducing.all(logic.eq(x, -np.inf), dim, keepdim=True)
    # The inner `where` keeps NaN out of the gradient.
    weights = normalization.softmax(functions.where(is_masked, 0, x), dim)
    return functions.where(is_masked, 0, weights)


def _norm(x: Value, ord: float = 2, dim: Any = None, keepdim: bool = False) -> Value:
    """Takes a norm. That of order 0 counts the elements that are not 0."""
    if ord == 0:
        return reducing.sum(functions.as_dtype(x, "bool"), dim, keepdim)
    return reducing.vector_norm(x, ord, dim, keepdim)


converts("linalg_vector_norm")(partial(_cast_first, _norm))


@converts("cdist", "_cdist_forward")
def _distances(x1: Operand, x2: Operand, p: float = 2, compute_mode: Any = None) -> Value:
    return _norm(functions.sub(x1[..., :, None, :], x2[..., None, :, :]), p, -1)


@converts("pdist", "_pdist_forward")
def _pairwise_distances(x: Value, p: float = 2) -> Value:
    first, second = np.triu_indices(x.shape[0], 1)
    return _norm(x[first] - x[second], p, -1)


def _variance_or_deviation(
    function: AtenConverter,
    x: Value,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: float | None = None,
) -> Any:
    """Converts any overload of `var` or `std`. Older ones take `unbiased` for `correction`."""
    if isinstance(dim, bool):  # This is the overload (x, unbiased).
        dim, unbiased = None, dim
    if correction is None:
        correction = 1 if unbiased else 0
    return function(x, dim, correction=correction, keepdim=keepdim)


converts("var")(partial(_variance_or_deviation, reducing.var))
converts("std")(partial(_variance_or_deviation, reducing.std))


@converts("var_mean")
def _var_mean(x: Value, dim: Any = None, *args: Any, **kwargs: Any) -> tuple[Value, Value]:
    variance = _variance_or_deviation(reducing.var, x, dim, *args, **kwargs)
    if isinstance(dim, bool):  # This is the overload (x, unbiased).
        dim = None
    keepdim = variance.ndim == x.ndim
    return variance, reducing.mean(x, dim, keepdim)


def _max_or_min(name: str, x: Value, other: Any = None, keepdim: bool = False) -> Any:
    """Converts the three overloads of `max` or `min`, which `other` tells apart."""
    is_max = name == "max"
    if other is None:  # It reduces the whole tensor.
        return reducing.amax(x) if is_max else reducing.amin(x)
    if isinstance(other, int):  # It reduces that axis, and gives the positions too.
        position_of = reducing.argmax if is_max else reducing.argmin
        return reducing.first_extreme(name, x, other, keepdim), position_of(x, other, keepdim)
    return functions.maximum(x, other) if is_max else functions.minimum(x, other)


def _any_or_all(reduction: AtenConverter, x: Value, dim: Any = None, keepdim: bool = False) -> Any:
    """Reduces x as booleans. Here an empty list of axes means none, and not all of them."""
    x = functions.as_dtype(x, "bool")
    return x if dim == [] else reduction(x, dim, keepdim)


converts("max")(partial(_max_or_min, "max"))
converts("min")(partial(_max_or_min, "min"))
converts("any")(partial(_any_or_all, reducing.any))
converts("all")(partial(_any_or_all, reducing.all))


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
    refuse_dropping(dropout_p, train=True)
    if enable_gqa:  # Each head of the keys and values serves a group of the query's heads.
        heads = np.arange(query.shape[-3]) * key.shape[-3] // query.shape[-3]
        key, value = (x[..., heads, :, :] for x in (key, value))
    return matrices.scaled_dot_product_attention(
        query, key, value, attn_mask, is_causal=is_causal, scale=scale
    )


@converts("addmm", "baddbmm")
def _addmm(bias: Operand, x: Operand, other: Operand, beta: float = 1, alpha: float = 1) -> Any:
    product = scaled(x @ other, alpha)
    return product + scaled(bias, beta) if beta else product
