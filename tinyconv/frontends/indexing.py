"""Reading and overwriting elements at constant indices.

Any op that only moves elements can be imported with `rearrange`: run it on the elements' numbers,
and the result says where each came from.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends import arguments, shapes
from tinyconv.frontends.builder import Operand, Value, building
from tinyconv.frontends.functions import where
from tinyconv.ir import ops
from tinyconv.ir.evaluate import Array


def _compress(table: Array, matters: Array) -> Array:
    """`table` with size 1 on each axis along which the entries that matter do not change."""
    low, high = np.where(matters, table, table.max()), np.where(matters, table, 0)
    for axis in range(table.ndim):
        least, most = low.min(axis, keepdims=True), high.max(axis, keepdims=True)
        if (least >= most).all():
            low, high = least, most
    return high


def _take(x: Value, numbers: Array, matters: Array) -> Value:
    """The elements of x with these row-major numbers; anything at all where it does not matter."""
    numbers = np.where(matters, numbers, 0)
    if (
        numbers.shape == x.shape
        and (numbers.ravel() == np.arange(numbers.size))[matters.ravel()].all()
    ):
        return x
    positions = np.unravel_index(numbers, x.shape) if x.ndim else ()
    with building("take", None, x=x) as (step, _):
        tables = tuple(_compress(np.asarray(position), matters) for position in positions)
        return step.add(ops.Take(numbers.shape, tables), x)


def rearrange(move: Callable[..., Any], *values: Value) -> Value:
    """What `move`, a function of arrays that only moves their elements, does to `values`."""
    sizes = [math.prod(value.shape) for value in values]
    spans = [range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]
    numbered = (
        np.arange(s.start, s.stop).reshape(v.shape) for s, v in zip(spans, values, strict=True)
    )
    try:
        numbers = np.asarray(move(*numbered))
    except (IndexError, ValueError, TypeError, RuntimeError) as error:
        raise GraphError(str(error).partition("\n")[0]) from None
    if not numbers.size:
        return values[0].graph.constant(numbers, values[0].dtype)
    result: Value | None = None
    for value, span in zip(values, spans, strict=True):
        if (own := np.asarray((numbers >= span.start) & (numbers < span.stop))).any():
            part = _take(value, numbers - span.start, own)
            mask = _compress(own.astype(np.int8), np.asarray(True))
            result = part if result is None else where(mask, part, result)
    assert result is not None
    return result


def constant_indices(indices: Any) -> Any:
    if isinstance(indices, Value):
        raise UnsupportedError(
            f"the indices {indices.name!r} are computed at run time; they must be constant"
        )
    return indices.numpy(force=True) if arguments.is_tensor(indices) else indices


def _numpy_key(key: Any) -> tuple[Any, ...]:
    return tuple(map(constant_indices, key if isinstance(key, tuple) else [key]))


def index(x: Operand, key: Any, *, name: str | None = None) -> Value:
    """`x[key]` by NumPy's rules, for a constant key."""
    with building("index", name, x=x) as (step, (x,)):
        parts: Sequence[Any] = _numpy_key(key)
        if len(parts) > x.ndim or not all(isinstance(part, slice) for part in parts):
            return step.finish(rearrange(lambda numbers: numbers[tuple(parts)], x))
        parts = [*parts, *[slice(None)] * (x.ndim - len(parts))]
        cells = (
            arguments.cells(s.start, s.stop, s.step, n) for s, n in zip(parts, x.shape, strict=True)
        )
        return step.add(ops.Slice(tuple(cells)), x)


def assign(x: Operand, key: Any, src: Operand, *, name: str | None = None) -> Value:
    """A copy of x after `x[key] = src`, for a constant key."""

    def overwrite(numbers: Array, new: Array) -> Array:
        numbers[_numpy_key(key)] = new
        return numbers

    with building("assign", name, x=x, src=src) as (step, values):
        return step.finish(rearrange(overwrite, *values))


def slice_scatter(
    x: Operand,
    src: Operand,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
    *,
    name: str | None = None,
) -> Value:
    """A copy of x with `start:end:step` of one axis replaced by `src`."""
    with building("slice_scatter", name, x=x, src=src) as (node, (x, src)):
        dim = arguments.axis(dim, x.ndim)
        cells = arguments.cells(start, end, step, x.shape[dim])
        if cells.step != 1:
            return node.finish(assign(x, (*[slice(None)] * dim, slice(start, end, step)), src))
        src = shapes.expand(src, (*x.shape[:dim], len(cells), *x.shape[dim + 1 :]))
        before, after = (
            shapes.slice(x, dim, 0, cells.start),
            shapes.slice(x, dim, cells.start + len(cells)),
        )
        return node.finish(shapes.concat([before, src, after], dim))


def index_select(x: Operand, dim: int, index: Any, *, name: str | None = None) -> Value:
    """The positions `index` of one axis, which the shape of `index` replaces."""
    with building("index_select", name, x=x) as (step, (x,)):
        dim, table = arguments.axis(dim, x.ndim), np.asarray(constant_indices(index))
        size = x.shape[dim]
        if table.size and (
            table.dtype.kind not in "iu" or table.min() < -size or table.max() >= size
        ):
            raise GraphError(f"the indices must be integers from {-size} to {size - 1}")
        tables = [np.arange(extent) for extent in x.shape]
        tables[dim] = table.astype(np.int64) % max(size, 1)
        shape = tuple(extent for positions in tables for extent in positions.shape)
        ends = accumulate(positions.ndim for positions in tables)
        placed = (
            t.reshape((1,) * (end - t.ndim) + t.shape + (1,) * (len(shape) - end))
            for t, end in zip(tables, ends, strict=True)
        )
        return step.add(ops.Take(shape, tuple(placed)), x)


def along_axis(index: Any, dim: int, x: Value) -> tuple[Array, ...]:
    """The key in which each element of `index` gives a position along one axis of x."""
    table = np.asarray(constant_indices(index))
    if table.ndim != x.ndim:
        raise GraphError(f"the indices have shape {table.shape}; they need {x.ndim} axes")
    key: list[Array] = list(np.indices(table.shape, sparse=True))
    key[arguments.axis(dim, x.ndim)] = table
    return tuple(key)


def gather(x: Operand, dim: int, index: Any, *, name: str | None = None) -> Value:
    """torch's `gather`: each element of `index` gives a position along the axis `dim`."""
    with building("gather", name, x=x) as (step, (x,)):
        key = along_axis(index, dim, x)
        return step.finish(rearrange(lambda numbers: numbers[key], x))
