"""Builder functions for matrix products: `matmul`, and attention."""

from __future__ import annotations

import math

import numpy as np

from tinyconv.errors import GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, reducing, shapes
from tinyconv.frontends.builder.broadcasting import stretched
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import building
from tinyconv.ir import ops
from tinyconv.ir.arrays import real_array
from tinyconv.ir.dtypes import FLOATS, ITEM_SIZE, promoted, real
from tinyconv.ir.sizes import is_dynamic

__all__ = ["matmul", "scaled_dot_product_attention"]


def matmul(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Computes the matrix product `x @ other`, by NumPy's rules for batches and vectors."""
    with building("matmul", name, x=x, other=other) as (step, (x, other)):
        if not (x.ndim and other.ndim):
            raise GraphError(f"shapes {x.shape} and {other.shape} must each have an axis")
        dtype = x.dtype
        if "bool" in (dtype, other.dtype):
            raise GraphError("got bool; convert it to a number with tc.cast")
        if dtype not in FLOATS and other.dtype not in FLOATS:
            dtype = promoted([dtype, other.dtype])
            # The result wraps round, so the low bits of a signed sum serve any dtype.
            wide = "int32" if ITEM_SIZE[dtype] <= 4 else "int64"
            x, other = functions.as_dtype(x, wide), functions.as_dtype(other, wide)
        # A vector becomes a matrix of one row or one column, and loses that axis again below.
        left = shapes.unsqueeze(x, 0) if x.ndim == 1 else x
        right = shapes.unsqueeze(other, 1) if other.ndim == 1 else other
        product = step.add(ops.Matmul(), *stretched(step, [left, right], core=2), part="product")
        added = [dim for dim, value in ((-2, x), (-1, other)) if value.ndim == 1]
        if added:
            product = shapes.squeeze(product, added)
        return step.finish(functions.as_dtype(product, dtype))


def _mask_later_keys(scores: Value) -> Value:
    """Applies the causal mask: a score is -inf where its key comes after its query."""
    queries, keys = scores.shape[-2:]
    if not is_dynamic(queries, keys):
        return functions.where(np.tri(queries, keys), scores, -math.inf)
    rows = shapes.iota(scores.graph, queries)
    columns = shapes.iota(scores.graph, keys)
    is_later = columns > shapes.unsqueeze(rows, 1)
    return functions.where(is_later, -math.inf, scores)


def _apply_mask(scores: Value, mask: Operand) -> Value:
    """Makes scores -inf where a mask of booleans is False, or adds a mask of numbers to them."""
    if isinstance(mask, Value):
        return functions.where(mask, scores, -math.inf) if mask.dtype == "bool" else scores + mask
    array = real_array(mask)
    if array.dtype == bool:
        array = np.where(array, 0, -math.inf)
    return scores + array


def _masked_softmax(scores: Value) -> Value:
    """Computes softmax along the last axis, but gives zeros for a row of -inf, as torch does."""
    # Only such a row meets either clip. Any other has a finite maximum, and a sum of 1 or more.
    lowest = float(np.finfo(real(scores.dtype)).min)
    shift = functions.clip(reducing.softmax_shift(scores, -1), min=lowest)
    weights = functions.exp(scores - shift)
    total = functions.clip(reducing.sum(weights, -1, keepdim=True), min=0.5)
    return weights * functions.reciprocal(total)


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
    """Computes `softmax(query @ key.T * scale + attn_mask) @ value` over the last two axes.

    A mask of booleans is True where a key takes part. With `is_causal`, query i sees only keys 0
    to i. `scale` defaults to `1 / sqrt(query.shape[-1])`.
    """
    operands = {"query": query, "key": key, "value": value}
    with building("attention", name, **operands) as (step, values):
        query, key, value = map(functions.as_float, values)
        scores = query @ shapes.transpose(key, -2, -1)
        depth = query.shape[-1]
        if scale is not None:
            scores *= arguments.real("scale", scale)
        elif is_dynamic(depth):
            scores *= functions.rsqrt(step.constant(depth, query.dtype, "depth"))
        else:
            scores *= depth**-0.5
        if is_causal:
            scores = _mask_later_keys(scores)
        if attn_mask is not None:
            scores = _apply_mask(scores, attn_mask)
        return step.finish(_masked_softmax(scores) @ value)
