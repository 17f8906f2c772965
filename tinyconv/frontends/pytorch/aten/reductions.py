"""Converters for ATen's reductions, softmax, matrix products and attention."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from tinyconv.frontends.builder import (
    functions,
    reductions,
)
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.pytorch.aten.elementwise import converted, dropout, scaled
from tinyconv.frontends.pytorch.aten.registry import (
    AtenConverter,
    converts,
    converts_as_named,
)

converts_as_named(reductions, "amax amin argmax argmin matmul")
converts("mm", "bmm")(reductions.matmul)


def _typed(function: AtenConverter, x: Value, *args: Any, dtype: Any = None, **kwargs: Any) -> Any:
    return function(converted(x, dtype=dtype), *args, **kwargs)


converts("mean")(partial(_typed, reductions.mean))
converts("sum")(partial(_typed, reductions.sum))
converts("linalg_vector_norm")(partial(_typed, reductions.vector_norm))
converts("softmax")(lambda x, dim, dtype=None: reductions.softmax(converted(x, dtype=dtype), dim))
converts("log_softmax")(
    lambda x, dim, dtype=None: reductions.log_softmax(converted(x, dtype=dtype), dim)
)
converts("_softmax")(lambda x, dim, half_to_float: reductions.softmax(x, dim))
converts("_log_softmax")(lambda x, dim, half_to_float: reductions.log_softmax(x, dim))


def _spread(
    function: AtenConverter,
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


def _quantifier(over: AtenConverter, x: Value, dim: Any = None, keepdim: bool = False) -> Any:
    x = functions.as_dtype(x, "bool")
    return x if dim == [] else over(x, dim, keepdim)


converts("max")(partial(_extreme, "max"))
converts("min")(partial(_extreme, "min"))
converts("any")(partial(_quantifier, reductions.amax))
converts("all")(partial(_quantifier, reductions.amin))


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
    dropout(query, dropout_p, True)
    if enable_gqa:
        heads = np.arange(query.shape[-3]) * key.shape[-3] // query.shape[-3]
        key, value = (x[..., heads, :, :] for x in (key, value))
    return reductions.scaled_dot_product_attention(
        query, key, value, attn_mask, is_causal=is_causal, scale=scale
    )


@converts("addmm", "baddbmm")
def _addmm(bias: Operand, x: Operand, other: Operand, beta: float = 1, alpha: float = 1) -> Any:
    product = scaled(x @ other, alpha)
    return product + scaled(bias, beta) if beta else product
