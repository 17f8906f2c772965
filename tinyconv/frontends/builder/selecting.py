"""Builder functions whose results have as many elements as the data says, which may be none."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from tinyconv.errors import GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import (
    control,
    functions,
    indexing,
    keys,
    logic,
    masks,
    reducing,
    scattering,
    shapes,
    sizes,
    sorting,
)
from tinyconv.frontends.builder.broadcasting import joint_shape
from tinyconv.frontends.builder.gathering import as_indices, gather_axes
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import building
from tinyconv.frontends.builder.running import cumsum
from tinyconv.ir.dtypes import FLOATS, DType
from tinyconv.ir.ops.requirements import equal

__all__ = ["bincount", "masked_select", "nonzero", "repeat_interleave", "unique"]


def rows_at(x: Value, indices: Value, dim: int = 0) -> Value:
    """Takes positions of an axis that are known to lie in it."""
    return gather_axes(x, {dim: indices}, dim, wraps=False, checked=False)


def _zeros(like: Value, count: int, dtype: DType = "int64") -> Value:
    return shapes.expand(like.graph.constant(0, dtype), (count,))


def largest_of(x: Value, least: int) -> Value:
    """Returns the largest of some int64s and a number, as a scalar. There may be no integers."""
    return reducing.amax(shapes.concat([shapes.flatten(x), _zeros(x, 1) + least]))


def nonzero(x: Operand, *, as_tuple: bool = False, name: str | None = None) -> Any:
    """Returns the indices of the elements that are not 0, as (count, axes), in row-major order.

    With `as_tuple`, it returns a vector for each axis.
    """
    with building("nonzero", name, x=x) as (step, (x,)):
        if as_tuple:
            return tuple(masks.true_indices(shapes.as_shape(x, x.shape or (1,))))
        if not x.ndim:
            return step.finish(nonzero(shapes.reshape(x, 1))[:, :0])
        indices = masks.true_indices(x)
        return step.finish(
            shapes.stack(indices, 1) if x.ndim > 1 else shapes.unsqueeze(indices[0], 1)
        )


def masked_select(x: Operand, mask: Operand, *, name: str | None = None) -> Value:
    """Returns the elements of x at which `mask` is true, as a vector. The two broadcast."""
    with building("masked_select", name, x=x, mask=mask) as (step, (x, mask)):
        shape = joint_shape(x.shape, mask.shape, (1,))
        x, mask = (v if v.shape == shape else shapes.expand(v, shape) for v in (x, mask))
        indices = dict(enumerate(masks.true_indices(mask)))
        return step.finish(gather_axes(x, indices, 0, wraps=False, checked=False))


class Distinct(NamedTuple):
    """Describes the distinct elements of a tensor, or its distinct slices along an axis."""

    values: Value
    first: Value  # where each first occurs
    inverse: Value  # which of them each element or slice is, as a vector
    counts: Value


def _row_order(rows: Value) -> Value:
    """Returns the indices that sort a matrix's rows, by a stable sort of each column in turn."""
    if rows.shape[1] == 1:
        return sorting.argsort(shapes.flatten(rows))

    def by_column(order: Value, column: Value) -> tuple[Value, None]:
        return rows_at(order, sorting.argsort(rows_at(column, order))), None

    last_first = shapes.flip(shapes.transpose(rows, 0, 1), 0)
    order: Value = control.scan(by_column, shapes.iota(rows.graph, rows.shape[0]), last_first)[0]
    return order


def distinct(x: Value, dim: int | None, sorted: bool = True, consecutive: bool = False) -> Distinct:
    """Finds what is distinct: in ascending order, or else in the order of first occurrence.

    With `consecutive`, only neighbours count as repeats. Each NaN is distinct.
    """
    x, dim = (shapes.flatten(x), 0) if dim is None else (x, arguments.axis(dim, x.ndim))
    others = [axis for axis in range(x.ndim) if axis != dim]
    size, width = x.shape[dim], math.prod(x.shape[axis] for axis in others)
    rows = shapes.reshape(shapes.permute(x, (dim, *others)) if dim else x, (size, width))

    counter = shapes.iota(x.graph, size)
    order = counter if consecutive else _row_order(rows)
    before = rows_at(order, functions.maximum(counter - 1, 0))
    differences = reducing.sum(logic.ne(rows_at(rows, order), rows_at(rows, before)), 1)
    is_new = (differences > 0) | (counter < 1)
    first = rows_at(order, masks.true_positions(is_new))
    inverse = scattering.scatter(_zeros(x, size), 0, order, cumsum(is_new, 0) - 1)
    if not sorted:
        first, by_occurrence = sorting.sort(first)
        inverse = rows_at(sorting.argsort(by_occurrence), inverse)
    counts = scattering.scatter_add(_zeros(x, first.shape[0]), 0, inverse, 1)
    return Distinct(rows_at(x, first, dim), first, inverse, counts)


def unique(
    x: Operand,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
    *,
    name: str | None = None,
) -> Value | tuple[Value, ...]:
    """Returns the distinct elements, or slices along `dim`, and if asked their inverse and counts.

    They ascend or, if not `sorted`, come in the order of their first occurrence.
    """
    with building("unique", name, x=x) as (step, (x,)):
        found = distinct(x, dim, sorted)
        results = [step.finish(found.values)]
        if return_inverse:
            results.append(
                shapes.as_shape(found.inverse, x.shape) if dim is None else found.inverse
            )
        if return_counts:
            results.append(found.counts)
        return tuple(results) if len(results) > 1 else results[0]


def bincount(
    x: Operand, weights: Operand = None, minlength: int = 0, *, name: str | None = None
) -> Value:
    """Counts how often each of 0, 1, 2, ... occurs in a vector, or adds up their weights."""
    with building("bincount", name, x=x) as (step, (x,)):
        if x.ndim != 1:
            raise GraphError(f"x has shape {x.shape}; it must be a vector")
        x, minlength = as_indices(x, x), arguments.size("minlength", minlength, 0)
        count = sizes.measure(largest_of(x + 1, minlength), hint=minlength or sizes.DEFAULT_HINT)
        dtype: DType = "int64"
        if weights is not None:
            with building("weights", None, x=functions.as_float(x), weights=weights) as (_, pair):
                weights = pair[1]
            x.graph.require(
                weights.ndim == 1 and equal(*weights.shape, *x.shape),
                "x and the weights differ in shape",
            )
            dtype = "float32" if weights.dtype == "float32" else "float64"
        addends = 1 if weights is None else weights
        return step.finish(
            scattering.scatter_along(_zeros(x, count, dtype), 0, x, addends, "add", wraps=False)
        )


def repeated_positions(repeats: Value, total: int | None = None) -> Value:
    """Returns each position of a vector as often as its element says. `total` is their sum."""
    if repeats.dtype in FLOATS or repeats.ndim != 1:
        raise GraphError(f"the repeats are {repeats.node.type}; they must be a vector of integers")
    repeats = functions.as_dtype(repeats, "int64")
    # A negative count, or a sum that has wrapped round, makes the size negative and the call fail.
    added = reducing.sum(repeats)
    is_wrong = (largest_of(-repeats, 0) > 0) | (largest_of(repeats, 0) > added)
    added = functions.where(is_wrong, -1, added)
    size = sizes.measure(added, hint=total or 2 * repeats.shape[0])
    if total is not None:
        repeats.graph.require(equal(size, total), f"the repeats do not add up to {total}")
    counter = shapes.iota(repeats.graph, size if total is None else total)
    return sorting.searchsorted(cumsum(repeats, 0), counter, right=True)


def repeat_interleave(
    x: Operand, repeats: Operand, dim: int | None = None, *, name: str | None = None
) -> Value:
    """Repeats each element along `dim`, or of the flattened x: all alike, or each by its count."""
    with building("repeat_interleave", name, x=keys.in_graph_of(repeats, x)) as (step, (x,)):
        x, dim = (shapes.flatten(x), 0) if dim is None else (x, arguments.axis(dim, x.ndim))
        before, size, after = x.shape[:dim], x.shape[dim], x.shape[dim + 1 :]
        if not isinstance(repeats, Value) and arguments.is_sequence(repeats):
            table = keys.constant_indices(repeats)
            if table.size > 1:
                counts = arguments.integers("a count", table.tolist(), 0)
                x.graph.require(equal(size, len(counts)), f"there are {len(counts)} repeats")
                return step.finish(
                    indexing.index_select(x, dim, np.repeat(range(len(counts)), counts))
                )
            repeats = table.reshape(-1)[0]
        if isinstance(repeats, Value) and repeats.node.type.size != 1:
            x.graph.require(equal(size, repeats.shape[0]), "each element needs one count")
            return step.finish(rows_at(x, repeated_positions(repeats), dim))
        count = sizes.as_size("repeats", repeats, hint=2)
        copies = shapes.expand(shapes.unsqueeze(x, dim + 1), (*before, size, count, *after))
        return step.finish(shapes.reshape(copies, (*before, size * count, *after)))
