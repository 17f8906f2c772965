"""Converts the ONNX ops that make features of integers and tables, for classical models."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, gathering, logic, reducing, shapes
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.onnx.call import OnnxCall, converts
from tinyconv.ir.evaluate import Array
from tinyconv.ir.sizes import larger

ML = "ai.onnx.ml."


@converts(f"{ML}Binarizer")
def _binarize(call: OnnxCall) -> Value:
    return functions.cast(call.x > call.get("threshold", 0.0), call.x.dtype)


@converts(f"{ML}ArrayFeatureExtractor")
def _extract(call: OnnxCall) -> Value:
    """Takes some positions of the last axis. The result of a vector is a matrix of one row."""
    x = call.x if call.x.ndim > 1 else shapes.unsqueeze(call.x, 0)
    last = x.ndim - 1
    return gathering.gather_axes(x, {last: shapes.flatten(call.value(1))}, last, wraps=False)


def _count_grams(tokens: Value, grams: Array, spacing: int) -> Value:
    """Counts how often each row of `grams` is in each row of `tokens`, at that spacing."""
    count = larger(tokens.shape[-1] - spacing * (grams.shape[1] - 1), 0)
    matches = None
    for number, column in enumerate(grams.T):
        shifted = shapes.slice(tokens, -1, number * spacing, number * spacing + count)
        is_equal = logic.eq(shapes.unsqueeze(shifted, -1), column)
        matches = is_equal if matches is None else matches & is_equal
    return reducing.sum(matches, -2)


@converts("TfIdfVectorizer")
def _vectorize(call: OnnxCall) -> Value:
    """Counts the n-grams of a pool in rows of integers. It compares each with each position."""
    if call.get("pool_int64s") is None:
        raise UnsupportedError("its pool must be of integers")
    mode = arguments.choice("mode", call.need("mode"), ("TF", "IDF", "TFIDF"))
    tokens, pool = functions.as_dtype(call.x, "int64"), np.array(call.need("pool_int64s"), "int64")
    places = np.array(call.need("ngram_indexes"), "int64")
    if len(set(places.tolist())) < len(places) or places.min() < 0:
        raise GraphError("ngram_indexes must be distinct, and not negative")

    def zeros(count: int) -> Value:
        return shapes.expand(call.graph.constant(0, "int64"), (*tokens.shape[:-1], count))

    parts = []
    for length, (start, end) in enumerate(pairwise([*call.need("ngram_counts"), len(pool)]), 1):
        grams = pool[start:end].reshape(-1, length)
        total = zeros(len(grams))
        if call.need("min_gram_length") <= length <= call.need("max_gram_length"):
            for skip in range(call.need("max_skip_count") + 1 if length > 1 else 1):
                total += _count_grams(tokens, grams, skip + 1)
        parts.append(total)

    # A place of the result that no n-gram has reads a last column of zeros.
    sources = np.full(places.max() + 1, len(places))
    sources[places] = np.arange(len(places))
    counts = shapes.concat([*parts, zeros(1)], -1)[..., sources]
    result = functions.cast(counts > 0 if mode == "IDF" else counts, "float32")
    weights = call.get("weights")
    return result if mode == "TF" or not weights else result * np.array(weights, "float32")
