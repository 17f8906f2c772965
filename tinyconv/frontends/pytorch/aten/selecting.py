"""Converts the ATen and torchvision ops that order elements, or pick them by their values."""

from __future__ import annotations

from typing import Any

from tinyconv.frontends.builder import (
    functions,
    gathering,
    masks,
    reducing,
    running,
    selecting,
    shapes,
    sorting,
    suppression,
)
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.pytorch.aten.registry import as_values, converts, converts_as_named

converts_as_named(selecting, "nonzero")
converts("masked_select")(lambda x, mask: selecting.masked_select(*as_values(x, mask)))


@converts("torchvision::nms")
def _nms(dets: Operand, scores: Operand, iou_threshold: float) -> Value:
    dets, scores = as_values(dets, scores)
    return suppression.nms(dets, scores, iou_threshold)


@converts("cumsum")
def _cumsum(x: Value, dim: int, dtype: Any = None) -> Value:
    if dtype is None:
        return running.cumsum(x, dim)
    terms = functions.as_dtype(x, dtype)
    return functions.soft_cast(running.cumsum(terms, dim), terms.dtype)


@converts("topk")
def _topk(x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return sorting.topk(x, k, dim, largest)


@converts("sort")
def _sort(x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    return sorting.sort(x, dim, descending)


@converts("argsort")
def _argsort(x: Value, dim: int = -1, descending: bool = False, stable: bool = False) -> Value:
    return sorting.argsort(x, dim, descending)


@converts("searchsorted")
def _searchsorted(
    sequence: Operand,
    values: Operand,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Operand = None,
) -> Value:
    sequence, values, sorter = as_values(sequence, values, sorter)
    if sorter is not None:
        sequence = gathering.gather_along(sequence, -1, sorter, wraps=False)
    places = sorting.searchsorted(sequence, values, right or side == "right")
    return functions.as_dtype(places, "int32" if out_int32 else "int64")


@converts("bucketize")
def _bucketize(x: Any, boundaries: Any, out_int32: bool = False, right: bool = False) -> Value:
    x, boundaries = as_values(x, boundaries)
    places = sorting.bucketize(x, boundaries, right)
    return functions.as_dtype(places, "int32" if out_int32 else "int64")


@converts("nonzero_numpy")
def _nonzero_by_axis(x: Value) -> list[Value]:
    return masks.true_indices(shapes.as_shape(x, x.shape or (1,)))


@converts("where")
def _where(condition: Operand, *choices: Operand) -> Any:
    """Converts every overload. That without choices gives the indices of the true elements."""
    return functions.where(condition, *choices) if choices else _nonzero_by_axis(condition)


@converts("nonzero_static")
def _nonzero_static(x: Value, size: int, fill_value: int = -1) -> Value:
    if not x.ndim:
        return shapes.expand(x.graph.constant(0, "int64"), (size, 0))
    indices = shapes.stack(masks.coordinates(masks.true_positions(x, size), x.shape), 1)
    is_found = shapes.iota(x.graph, size) < reducing.sum(functions.as_dtype(x, "bool"))
    return functions.where(shapes.unsqueeze(is_found, 1), indices, fill_value)


def _distinct(x: Value, dim: int | None, consecutive: bool = False) -> tuple[Value, ...]:
    """Gives the inverse and the counts even if not asked for, since unused they cost nothing."""
    values, _, inverse, counts = selecting.distinct(x, dim, consecutive=consecutive)
    return values, shapes.as_shape(inverse, x.shape) if dim is None else inverse, counts


# torch sorts whether or not it is asked to.
converts("_unique", "_unique2")(lambda x, *_, **__: _distinct(x, None))
converts("unique_dim")(lambda x, dim, *_, **__: _distinct(x, dim))


@converts("unique_consecutive")
def _unique_consecutive(
    x: Value, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> tuple[Value, ...]:
    return _distinct(x, dim, consecutive=True)


@converts("bincount")
def _bincount(x: Operand, weights: Operand = None, minlength: int = 0) -> Value:
    x, weights = as_values(x, weights)
    return selecting.bincount(x, weights, minlength)


@converts("repeat_interleave")
def _repeat_interleave(
    x: Operand, repeats: Operand = None, dim: int | None = None, output_size: int | None = None
) -> Value:
    """Converts every overload. That with one tensor takes it for the repeats of 0, 1, 2, ..."""
    if repeats is None:
        return functions.as_dtype(selecting.repeated_positions(x, output_size), x.dtype)
    return selecting.repeat_interleave(x, repeats, dim)
