"""Builder functions that read elements by index: `x[key]`, `index_select` and `gather`.

Slices and integers become a `Slice`, which costs nothing to build, however large the tensor.
Constant arrays become a `Take`, with a table only for the axes that they index. Indices that are
computed at run time go to gathering.py. keys.py parses keys, and assigning.py writes elements.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinyconv.errors import GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import gathering, keys, shapes
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import building, check_graph
from tinyconv.frontends.builder.takes import compress_table, strides_along, take
from tinyconv.ir import ops
from tinyconv.ir.evaluate import Array
from tinyconv.ir.sizes import is_dynamic, smaller
from tinyconv.ir.types import span

__all__ = ["gather", "index", "index_select"]


def _take_arrays(x: Value, kept: Sequence[int], arrays: dict[int, Array], place: int) -> Value:
    """Indexes axes of x by constant arrays, and keeps the others whole. See `ConstantKey`."""
    arrays_shape = np.broadcast_shapes(*(array.shape for array in arrays.values()))
    sizes = [x.shape[axis] for axis in kept]
    shape = (*sizes[:place], *arrays_shape, *sizes[place:])
    indices: dict[int, Array | tuple[int, ...]] = {}
    for number, axis in enumerate(kept):
        result_axis = number if number < place else number + len(arrays_shape)
        indices[axis] = strides_along(result_axis, len(shape))
    for axis, array in arrays.items():
        indices[axis] = array.reshape((1,) * place + array.shape + (1,) * (len(kept) - place))
    return take(x, shape, [indices[axis] for axis in range(x.ndim)])


def sliced(x: Value, key: keys.RuntimeKey) -> Value:
    """Applies the key's slices, unless they change nothing."""
    keeps_all = all(part is ... or part == slice(None) for part in key.slices)
    if keeps_all and len(key.slices) <= x.ndim:  # `index` refuses a key that is too long.
        return x
    return index(x, key.slices)


def index(x: Operand, key: Any, *, name: str | None = None) -> Value:
    """Computes `x[key]` by NumPy's rules. The key may also hold graph values: indices or masks."""
    with building("index", name, x=keys.in_graph_of(key, x)) as (step, (x,)):
        check_graph(x.graph, *keys.bounds_in(key))
        if keys.values_in(key):
            found = keys.parse_runtime_key(key, x)
            return step.finish(gathering.gather_axes(sliced(x, found), found.indices, found.place))
        parsed = keys.parse_constant_key(key, x.shape)
        x = shapes.as_shape(x, parsed.shape)
        keeps_all = parsed.ranges == tuple(span(0, 1, size) for size in parsed.shape)
        if not (parsed.arrays and keeps_all):
            x = step.add(ops.Slice(parsed.ranges), x, part="slice")
        if not parsed.arrays:
            return step.finish(shapes.as_shape(x, parsed.result_shape))
        arrays = {axis: compress_table(array) for axis, array in parsed.arrays.items()}
        x = _take_arrays(x, parsed.kept, arrays, parsed.place)
        if x.shape != parsed.result_shape:  # Every table was compressed along some axis.
            x = shapes.expand(x, parsed.result_shape)
        return step.finish(x)


def index_select(x: Operand, dim: int, index: Any, *, name: str | None = None) -> Value:
    """Takes the positions `index` of the axis `dim`. The axes of `index` replace that axis."""
    with building("index_select", name, x=keys.in_graph_of(index, x)) as (step, (x,)):
        dim = arguments.axis(dim, x.ndim)
        if isinstance(index, Value):
            return step.finish(gathering.gather_axes(x, {dim: index}, dim))
        if is_dynamic(x.shape[dim], index) and not arguments.is_sequence(index):
            return step.finish(shapes.select(x, dim, index))
        kept = [axis for axis in range(x.ndim) if axis != dim]
        arrays = {dim: keys.checked_indices(index, x.shape[dim])}
        return step.finish(_take_arrays(x, kept, arrays, dim))


def unfold(x: Value, dimension: int, size: int, step: int) -> Value:
    """Computes torch's `unfold`: the sliding windows along an axis, each on a new last axis."""
    if x.ndim == 0:
        x = shapes.reshape(x, 1)
    dim = arguments.axis(dimension, x.ndim)
    windows = (x.shape[dim] - size) // step + 1
    shape = (*x.shape[:dim], windows, *x.shape[dim + 1 :], size)
    x.graph.require(x.shape[dim] >= size, f"a window of {size} is longer than the axis")
    strides = [strides_along(axis, len(shape)) for axis in range(x.ndim)]
    strides[dim] = (*strides_along(dim, x.ndim, step), 1)  # window * step + position in it
    return take(x, shape, strides)


def diagonal(x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    """Computes torch's `diagonal`: it replaces two axes by their diagonal, as a new last axis."""
    rows, columns = arguments.axis(dim1, x.ndim), arguments.axis(dim2, x.ndim)
    if offset:
        x = shapes.slice(x, columns if offset > 0 else rows, abs(offset))
    kept = [axis for axis in range(x.ndim) if axis not in (rows, columns)]
    shape = (*(x.shape[axis] for axis in kept), smaller(x.shape[rows], x.shape[columns]))
    result_axes = (kept.index(axis) if axis in kept else len(kept) for axis in range(x.ndim))
    return take(x, shape, [strides_along(axis, len(shape)) for axis in result_axes])


def along_axis(index: Any, dim: int, x: Value) -> tuple[Array, ...]:
    """Returns the key that makes `x[key]` equal `gather(x, dim, index)`, for a constant index."""
    table = keys.constant_indices(index)
    if table.ndim != x.ndim:
        raise GraphError(f"the indices have shape {table.shape}; they need {x.ndim} axes")
    key: list[Array] = list(np.indices(table.shape, sparse=True))
    key[arguments.axis(dim, x.ndim)] = table
    return tuple(key)


def gather(x: Operand, dim: int, index: Any, *, name: str | None = None) -> Value:
    """Reads x along the axis `dim` at the positions in `index`, as torch's `gather` does.

    The result has the shape of `index`. For `dim=1`, `result[i, j]` is `x[i, index[i, j]]`.
    """
    with building("gather", name, x=keys.in_graph_of(index, x)) as (step, (x,)):
        if isinstance(index, Value):
            return step.finish(gathering.gather_along(x, dim, index))
        return step.finish(x[along_axis(index, dim, x)])
