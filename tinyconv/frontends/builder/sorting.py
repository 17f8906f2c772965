"""Builder functions that order elements, or search ordered ones. NaN counts as the largest."""

from __future__ import annotations

from typing import NamedTuple

from tinyconv.frontends import arguments
from tinyconv.frontends.builder import gathering, shapes, sizes
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import building, promote
from tinyconv.ir import ops

__all__ = ["argsort", "bucketize", "searchsorted", "sort", "topk"]


class Ordered(NamedTuple):
    """Holds elements in order, and the index at which each was."""

    values: Value
    indices: Value


def _first(x: Value, count: Operand | None, dim: int, descending: bool) -> Value:
    """Returns the indices of the first `count` elements in order, or with None of all."""
    with building("order", None, x=x) as (step, _):
        rows = shapes.as_shape(x, x.shape or (1,))  # torch takes a scalar as a list of one.
        dim = arguments.axis(dim, rows.ndim)
        size = rows.shape[dim]
        count = size if count is None else sizes.as_size("k", count, hint=size)
        indices = step.add(ops.Argsort(dim, count, bool(descending)), rows)
        return indices if x.ndim or count != 1 else shapes.reshape(indices, ())


def _picked(x: Value, dim: int, indices: Value) -> Value:
    if not x.ndim:
        return shapes.expand(x, indices.shape)
    return gathering.gather_along(x, dim, indices, wraps=False, checked=False)


def argsort(
    x: Operand,
    dim: int = -1,
    descending: bool = False,
    stable: bool = True,
    *,
    name: str | None = None,
) -> Value:
    """Returns the indices that sort x along `dim`. The sort is stable, whatever `stable` says."""
    with building("argsort", name, x=x) as (step, (x,)):
        return step.finish(_first(x, None, dim, descending))


def sort(
    x: Operand,
    dim: int = -1,
    descending: bool = False,
    stable: bool = True,
    *,
    name: str | None = None,
) -> Ordered:
    """Returns x sorted along `dim`, and the indices. It is stable, whatever `stable` says."""
    with building("sort", name, x=x) as (step, (x,)):
        indices = _first(x, None, dim, descending)
        return Ordered(step.finish(_picked(x, dim, indices)), indices)


def topk(
    x: Operand,
    k: Operand,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    name: str | None = None,
) -> Ordered:
    """Returns the k largest or smallest elements along `dim`, always sorted, and their indices.

    Equal elements keep their order, and NaN counts as the largest. `k` is a size or a value.
    """
    with building("topk", name, x=x) as (step, (x,)):
        indices = _first(x, k, dim, largest)
        return Ordered(step.finish(_picked(x, dim, indices)), indices)


def searchsorted(
    sorted_sequence: Operand, values: Operand, right: bool = False, *, name: str | None = None
) -> Value:
    """Returns where each value would go in an ascending last axis, to keep that in order.

    That is before any equal elements, or with `right` after them.
    """
    with building("searchsorted", name, sequence=sorted_sequence, values=values) as (step, pair):
        return step.add(ops.SearchSorted(bool(right)), *promote(step, pair))


def bucketize(
    x: Operand, boundaries: Operand, right: bool = False, *, name: str | None = None
) -> Value:
    """Counts the ascending boundaries below each element, or with `right` those not above it."""
    with building("bucketize", name, x=x, boundaries=boundaries) as (step, (x, boundaries)):
        return step.finish(searchsorted(boundaries, x, right))
