"""Reading and overwriting elements at constant indices. `lookups` does it at others.

Slices and integers cost nothing to build, however large the tensor. Only an axis that an array
indexes gets a table.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinyconv.errors import GraphError, LimitError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import lookups, shapes
from tinyconv.frontends.builder.functions import as_dtype, where
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import as_value, building
from tinyconv.frontends.builder.promotion import dtype_beside
from tinyconv.ir import ops
from tinyconv.ir.evaluate import Array
from tinyconv.ir.sizes import is_dynamic, larger, smaller
from tinyconv.ir.types import AxisRange, Shape, length, span

__all__ = ["assign", "gather", "index", "index_select", "slice_scatter"]

MOST_TABLE_ENTRIES = 1 << 27


def check_table(entries: int) -> None:
    if entries > MOST_TABLE_ENTRIES:
        raise LimitError(
            f"indexing by arrays needs a table of {entries:,} entries here, and the most is "
            f"{MOST_TABLE_ENTRIES:,}; use slices, or a smaller input"
        )


def _compress(table: Array, matters: Array | bool = True) -> Array:
    """`table` with size 1 on each axis along which the entries that matter do not change."""
    low, high = np.where(matters, table, table.max(initial=0)), np.where(matters, table, 0)
    for axis in (axis for axis, size in enumerate(table.shape) if size > 1):
        least, most = low.min(axis, keepdims=True), high.max(axis, keepdims=True)
        if (least >= most).all():
            low, high = least, most
    return high


def _unit(axis: int, rank: int, step: int = 1) -> tuple[int, ...]:
    return tuple(step * (dim == axis) for dim in range(rank))


def _take(x: Value, shape: Sequence[int], indices: Sequence[Array | tuple[int, ...]]) -> Value:
    with building("take", None, x=x) as (step, _):
        return step.add(ops.Take(tuple(shape), tuple(indices)), x)


def _reshaped(x: Value, shape: Sequence[int]) -> Value:
    return x if x.shape == tuple(shape) else shapes.reshape(x, shape)


def constant_indices(indices: Any) -> Any:
    if isinstance(indices, Value):
        raise UnsupportedError(
            f"the indices {indices.name!r} are computed at run time; they must be constant"
        )
    return indices.numpy(force=True) if arguments.is_tensor(indices) else indices


def _positions(indices: Any, size: int) -> Array:
    """Checked, and counted from the start."""
    table = np.asarray(constant_indices(indices))
    if is_dynamic(size):
        if table.min(initial=0) < 0:
            raise UnsupportedError(f"an array counts from the end of the open size {size}")
        size = int(table.max(initial=0)) + 1
    if table.size and (table.dtype.kind not in "iu" or table.min() < -size or table.max() >= size):
        raise GraphError(
            f"indices are out of bounds; they must be integers from {-size} to {size - 1}"
        )
    return np.asarray(table.astype(np.int64) % max(size, 1))


@dataclass(frozen=True)
class _Key:
    """What NumPy makes of a key. `shape` is that of x, with an axis for each None."""

    shape: Shape
    cells: tuple[AxisRange, ...]  # on each axis, those that slices and integers keep
    kept: tuple[int, ...]  # the axes that are still there in the result
    arrays: dict[int, Array]  # by axis, all of one rank
    place: int  # among the kept axes, where the arrays' own go

    @property
    def picked(self) -> Shape:
        return np.broadcast_shapes(*(array.shape for array in self.arrays.values()))

    @property
    def result(self) -> Shape:
        sizes = [length(self.cells[axis]) for axis in self.kept]
        return *sizes[: self.place], *self.picked, *sizes[self.place :]


def _as_array(part: Any) -> Array:
    return np.array(part, object) if is_dynamic(part) else np.asarray(part)


def _parse(key: Any, shape: Shape) -> _Key:
    parts = [
        part
        if part is None or part is ... or isinstance(part, slice)
        else _as_array(constant_indices(part))
        for part in _parts(key)
    ]
    arrays = {number: part for number, part in enumerate(parts) if isinstance(part, np.ndarray)}
    used = sum(isinstance(part, slice) for part in parts)
    used += sum(array.ndim if array.dtype == bool else 1 for array in arrays.values())
    if used > len(shape) or sum(part is ... for part in parts) > 1:
        raise GraphError(f"too many indices, or ellipses, for the shape {shape}")
    is_basic = all(array.ndim == 0 and array.dtype != bool for array in arrays.values())

    left, each = list(shape), list[tuple[int, Any]]()  # each axis's size, and what indexes it
    for part in parts:
        if part is None or part is ...:
            sizes = [1] if part is None else [left.pop(0) for _ in range(len(shape) - used)]
            each += [(size, slice(None)) for size in sizes]
        elif isinstance(part, slice) or part.dtype != bool:
            each.append((left.pop(0), part))
        elif (sizes := [left.pop(0) for _ in part.shape]) == list(part.shape) or not part.size:
            each += zip(sizes or [1], np.atleast_1d(part).nonzero(), strict=True)
        else:
            raise GraphError(f"a mask has the shape {part.shape}, but its axes have {tuple(sizes)}")
    each += [(size, slice(None)) for size in left]

    cells, kept, tables = [], [], {}
    for axis, (size, part) in enumerate(each):
        if isinstance(part, slice):
            cells.append(arguments.cells(part.start, part.stop, part.step, size))
            kept.append(axis)
        elif is_basic and is_dynamic(size, part.item()):
            cells.append(arguments.cell(arguments.size("an index", part.item()), size))
        elif is_basic:
            cells.append(range(size)[int(_positions(part, size)) :][:1])
        else:
            cells.append(span(0, 1, size))
            tables[axis] = part
    try:
        picked = np.broadcast_shapes(*(table.shape for table in tables.values()))
    except ValueError:
        raise GraphError("the arrays of indices must broadcast to one shape") from None
    for axis, table in tables.items():
        table = _positions(np.broadcast_to(table, picked) if 0 in picked else table, each[axis][0])
        tables[axis] = table.reshape((1,) * (len(picked) - table.ndim) + table.shape)
    are_together = bool(tables) and max(arrays) - min(arrays) < len(arrays)
    place = min(tables) if are_together else 0
    return _Key(tuple(size for size, _ in each), tuple(cells), tuple(kept), tables, place)


def _pick(x: Value, kept: Sequence[int], arrays: dict[int, Array], place: int) -> Value:
    """The axes `kept` whole, and at `place` among them, those to which `arrays` broadcast."""
    picked = np.broadcast_shapes(*(array.shape for array in arrays.values()))
    sizes = [x.shape[axis] for axis in kept]
    shape = (*sizes[:place], *picked, *sizes[place:])
    indices: dict[int, Array | tuple[int, ...]] = {
        axis: _unit(number + len(picked) * (number >= place), len(shape))
        for number, axis in enumerate(kept)
    }
    for axis, array in arrays.items():
        indices[axis] = array.reshape((1,) * place + array.shape + (1,) * (len(kept) - place))
    return _take(x, shape, [indices[axis] for axis in range(x.ndim)])


def _parts(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _values_in(key: Any) -> list[Value]:
    return [part for part in _parts(key) if isinstance(part, Value)]


def _in_graph_of(key: Any, x: Operand) -> Operand:
    """A table that a value indexes keeps its own dtype, but a float64 array is taken as float32."""
    if isinstance(x, Value) or not (values := _values_in(key)):
        return x
    return as_value(values[0].graph, x, None if arguments.is_tensor(x) else dtype_beside(x, "bool"))


def _separate(key: Any, rank: int) -> tuple[tuple[Any, ...], dict[int, Any], int]:
    """A key's slices, what indexes each other axis of their result, and where those axes go."""
    parts = _parts(key)
    is_basic = [part is None or part is ... or isinstance(part, slice) for part in parts]
    numbers = [number for number, basic in enumerate(is_basic) if not basic]
    hidden = rank - sum(part is not None and part is not ... for part in parts)
    axes = [n + (hidden - 1) * any(part is ... for part in parts[:n]) for n in numbers]
    slices = (part if basic else slice(None) for part, basic in zip(parts, is_basic, strict=True))
    are_together = numbers[-1] - numbers[0] < len(numbers)
    return (
        tuple(slices),
        {a: parts[n] for a, n in zip(axes, numbers, strict=True)},
        axes[0] * are_together,
    )


def index(x: Operand, key: Any, *, name: str | None = None) -> Value:
    """`x[key]` by NumPy's rules. The key may hold values of integers."""
    with building("index", name, x=_in_graph_of(key, x)) as (step, (x,)):
        if _values_in(key):
            slices, positions, place = _separate(key, x.ndim)
            is_whole = all(part is ... or part == slice(None) for part in slices)
            x = x if is_whole and len(slices) <= x.ndim else index(x, slices)
            return step.finish(lookups.pick(x, positions, place))
        key = _parse(key, x.shape)
        x = _reshaped(x, key.shape)
        if not key.arrays or key.cells != tuple(span(0, 1, size) for size in key.shape):
            x = step.add(ops.Slice(key.cells), x, part="slice")
        if key.arrays:
            arrays = {axis: _compress(array) for axis, array in key.arrays.items()}
            x = _pick(x, key.kept, arrays, key.place)
            return step.finish(x if x.shape == key.result else shapes.expand(x, key.result))
        return step.finish(_reshaped(x, key.result))


def _overwrite(x: Value, key: _Key, src: Value) -> Value:
    """`src` has the shape `key.result`, and x is what the key's slices keep."""
    if not key.arrays:
        return _reshaped(src, x.shape)
    # For each cell of the axes that arrays index, the element of `src` that lands there last.
    sizes = [size if axis in key.arrays else 1 for axis, size in enumerate(x.shape)]
    check_table(max(math.prod(sizes), math.prod(key.picked)))
    sources = np.full(sizes, -1)
    at = tuple(key.arrays.get(axis, 0) for axis in range(x.ndim))
    sources[at] = np.arange(math.prod(key.picked)).reshape(key.picked)
    is_set = sources >= 0
    tables = [_compress(t, is_set) for t in np.unravel_index(sources * is_set, key.picked)]
    steps = [_unit(axis, x.ndim) for axis in key.kept]
    new = _take(src, x.shape, [*steps[: key.place], *tables, *steps[key.place :]])
    return new if is_set.all() else where(_compress(is_set.astype(np.int8)), new, x)


def _assign_by_values(x: Value, key: tuple[Any, ...], src: Value) -> Value:
    if any(part is None or part is ... or isinstance(part, slice) for part in key):
        raise UnsupportedError("values in the key must index the first axes, with no slices")
    if len(key) > x.ndim:
        raise GraphError(f"too many indices for the shape {x.shape}")
    if len(key) == 1 and key[0].dtype == "bool" and src.ndim <= x.ndim - key[0].ndim:
        mask = shapes.reshape(key[0], key[0].shape + (1,) * (x.ndim - key[0].ndim))
        return shapes.expand(where(mask, as_dtype(src, x.dtype), x), x.shape)
    return lookups.put(x, key, src)


def assign(x: Operand, key: Any, src: Operand, *, name: str | None = None) -> Value:
    """A copy of x after `x[key] = src`. Values in the key must index the first axes."""
    with building("assign", name, x=_in_graph_of(key, x), src=src) as (step, (x, src)):
        if _values_in(key):
            return step.finish(_assign_by_values(x, _parts(key), src))
        key, src = _parse(key, x.shape), as_dtype(src, x.dtype)
        while src.ndim > len(key.result) and src.shape[0] == 1:
            src = shapes.squeeze(src, 0)
        src = src if src.shape == key.result else shapes.expand(src, key.result)

        def put(part: Value, axis: int) -> Value:
            if axis == part.ndim:
                return _overwrite(part, key, src)
            if (cells := key.cells[axis]) == span(0, 1, part.shape[axis]):
                return put(part, axis + 1)
            return _scatter(part, put(_along(part, axis, cells), axis + 1), axis, cells)

        if 0 in key.result:
            return x  # type: ignore[no-any-return]
        return step.finish(_reshaped(put(_reshaped(x, key.shape), 0), x.shape))


def _along(x: Value, dim: int, cells: AxisRange) -> Value:
    kept = (cells if axis == dim else span(0, 1, size) for axis, size in enumerate(x.shape))
    with building("slice", None, x=x) as (step, _):
        return step.add(ops.Slice(tuple(kept)), x)


def _interleave(x: Value, src: Value, dim: int, cells: AxisRange) -> Value:
    """The cells of x from the first of `cells` to the last, with `src` in those."""
    before, after, count = x.shape[:dim], x.shape[dim + 1 :], larger(length(cells) - 1, 0)
    between = _along(x, dim, span(cells.start, 1, count * cells.step))
    rows = shapes.reshape(between, (*before, count, cells.step, *after))
    heads = shapes.unsqueeze(shapes.slice(src, dim, 0, count), dim + 1)
    woven = shapes.concat([heads, shapes.slice(rows, dim + 1, 1)], dim + 1)
    return shapes.concat([shapes.flatten(woven, dim, dim + 1), shapes.slice(src, dim, count)], dim)


def _scatter(x: Value, src: Value, dim: int, cells: AxisRange) -> Value:
    size, count = x.shape[dim], length(cells)
    src = shapes.expand(src, (*x.shape[:dim], count, *x.shape[dim + 1 :]))
    if cells.step < 0:
        first = larger(cells.start + cells.step * larger(count - 1, 0), 0)
        src, cells = shapes.flip(src, dim), span(first, -cells.step, count)
    if cells.step > 1 and count not in (0, 1):
        src = _interleave(x, src, dim, cells)
    end = cells.start + src.shape[dim]
    before, after = span(0, 1, cells.start), span(end, 1, size - end)
    return shapes.concat([_along(x, dim, before), src, _along(x, dim, after)], dim)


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
        return node.finish(_scatter(x, as_dtype(src, x.dtype), dim, cells))


def index_select(x: Operand, dim: int, index: Any, *, name: str | None = None) -> Value:
    """The positions `index` of one axis, which the shape of `index` replaces."""
    with building("index_select", name, x=_in_graph_of(index, x)) as (step, (x,)):
        dim = arguments.axis(dim, x.ndim)
        if isinstance(index, Value):
            return step.finish(lookups.pick(x, {dim: index}, dim))
        if is_dynamic(x.shape[dim], index) and not arguments.is_sequence(index):
            return step.finish(shapes.select(x, dim, index))
        kept = [axis for axis in range(x.ndim) if axis != dim]
        return step.finish(_pick(x, kept, {dim: _positions(index, x.shape[dim])}, dim))


def unfold(x: Value, dimension: int, size: int, step: int) -> Value:
    """The windows along one axis, each laid along a new last one."""
    x = x if x.ndim else shapes.reshape(x, 1)
    dim, rank = arguments.axis(dimension, x.ndim), x.ndim + 1
    shape = (*x.shape[:dim], (x.shape[dim] - size) // step + 1, *x.shape[dim + 1 :], size)
    x.graph.require(x.shape[dim] >= size, f"a window of {size} is longer than the axis")
    steps = [_unit(axis, rank) for axis in range(x.ndim)]
    steps[dim] = (*_unit(dim, x.ndim, step), 1)
    return _take(x, shape, steps)


def diagonal(x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    """The diagonal of two axes, as a new last one."""
    pair = arguments.axis(dim1, x.ndim), arguments.axis(dim2, x.ndim)
    x = shapes.slice(x, pair[offset > 0], abs(offset)) if offset else x
    kept = [axis for axis in range(x.ndim) if axis not in pair]
    shape = (*(x.shape[axis] for axis in kept), smaller(*(x.shape[axis] for axis in pair)))
    places = (kept.index(axis) if axis in kept else len(kept) for axis in range(x.ndim))
    return _take(x, shape, [_unit(place, len(shape)) for place in places])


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
    with building("gather", name, x=_in_graph_of(index, x)) as (step, (x,)):
        if isinstance(index, Value):
            return step.finish(lookups.along(x, dim, index))
        return step.finish(x[along_axis(index, dim, x)])
