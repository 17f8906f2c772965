"""Builder functions that overwrite elements: `assign`, which is `x[key] = src`, and its kin.

Each builds a new tensor. With a constant key it does so out of reads, which fuse with others:

- A slice becomes a concatenation of what lies before it, `src`, and what lies after it.
- Arrays of indices are inverted, so that each element of x looks up its source in `src`.

Indices that are computed at run time go to scattering.py.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinyconv.frontends import arguments
from tinyconv.frontends.builder import indexing, keys, scattering, shapes, takes
from tinyconv.frontends.builder.functions import as_dtype, where
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import building
from tinyconv.ir.ops.scattering import Update
from tinyconv.ir.sizes import larger
from tinyconv.ir.types import AxisRange, length, span

__all__ = ["assign", "slice_scatter"]


def assign(
    x: Operand, key: Any, src: Operand, accumulate: bool = False, *, name: str | None = None
) -> Value:
    """Returns a copy of x after `x[key] = src`. The key may hold graph values, as indices or masks.

    `src` is broadcast, and cast to the dtype of x. Of several writes to one element, the last wins.
    With `accumulate`, each is added to what is there.
    """
    with building("assign", name, x=keys.in_graph_of(key, x), src=src) as (step, (target, src)):
        if keys.values_in(key) or accumulate:
            return step.finish(_assign_by_values(target, key, src, accumulate))
        parsed = keys.parse_constant_key(key, target.shape)
        shape = parsed.result_shape
        src = as_dtype(src, target.dtype)
        while src.ndim > len(shape) and src.shape[0] == 1:  # NumPy allows extra leading ones.
            src = shapes.squeeze(src, 0)
        if src.shape != shape:
            src = shapes.expand(src, shape)
        if 0 in shape:
            return target
        result = _assign_from_axis(shapes.as_shape(target, parsed.shape), parsed, src, 0)
        return step.finish(shapes.as_shape(result, target.shape))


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
    """Returns a copy of x with `start:end:step` of the axis `dim` replaced by `src`."""
    with building("slice_scatter", name, x=x, src=src) as (build_step, (x, src)):
        dim = arguments.axis(dim, x.ndim)
        written = arguments.slice_range(start, end, step, x.shape[dim])
        return build_step.finish(_replace_range(x, as_dtype(src, x.dtype), dim, written))


def _assign_from_axis(x: Value, key: keys.ConstantKey, src: Value, axis: int) -> Value:
    """Assigns to an x whose axes before `axis` are sliced already.

    It cuts out the key's range of this axis, assigns within that, and puts it back.
    """
    if axis == x.ndim:
        return _assign_by_arrays(x, key, src) if key.arrays else shapes.as_shape(src, x.shape)
    written = key.ranges[axis]
    if written == span(0, 1, x.shape[axis]):
        return _assign_from_axis(x, key, src, axis + 1)
    part = _assign_from_axis(_slice(x, axis, written), key, src, axis + 1)
    return _replace_range(x, part, axis, written)


def _slice(x: Value, dim: int, kept: AxisRange) -> Value:
    with building("slice", None, x=x) as (step, _):
        return step.add(shapes.slice_op(x, dim, kept), x)


def _replace_range(x: Value, src: Value, dim: int, written: AxisRange) -> Value:
    """Returns x with `src` in a range of the axis `dim`."""
    count = length(written)
    src = shapes.expand(src, (*x.shape[:dim], count, *x.shape[dim + 1 :]))
    if written.step < 0:
        lowest = larger(written.start + written.step * larger(count - 1, 0), 0)
        written = span(lowest, -written.step, count)
        src = shapes.flip(src, dim)
    if written.step > 1 and count not in (0, 1):
        src = _interleave(x, src, dim, written)
    end = written.start + src.shape[dim]
    before = _slice(x, dim, span(0, 1, written.start))
    after = _slice(x, dim, span(end, 1, x.shape[dim] - end))
    return shapes.concat([before, src, after], dim)


def _interleave(x: Value, src: Value, dim: int, written: AxisRange) -> Value:
    """Fills the gaps of a strided range from x, so that it can be written as one block.

    For `x[1:8:3] = a, b, c` it returns `a, x[2], x[3], b, x[5], x[6], c`.
    """
    # Each element of `src` but the last heads a row of `step` elements.
    count = larger(length(written) - 1, 0)
    covered = _slice(x, dim, span(written.start, 1, count * written.step))
    rows = shapes.reshape(covered, (*x.shape[:dim], count, written.step, *x.shape[dim + 1 :]))
    heads = shapes.unsqueeze(shapes.slice(src, dim, 0, count), dim + 1)
    rows = shapes.concat([heads, shapes.slice(rows, dim + 1, 1)], dim + 1)
    return shapes.concat([shapes.flatten(rows, dim, dim + 1), shapes.slice(src, dim, count)], dim)


def _assign_by_arrays(x: Value, key: keys.ConstantKey, src: Value) -> Value:
    """Writes `src` at the key's constant arrays, into an x that its slices have cut already."""
    sizes = [size if axis in key.arrays else 1 for axis, size in enumerate(x.shape)]
    writes = math.prod(key.arrays_shape)
    takes.check_table(max(math.prod(sizes), writes))
    # NumPy does the assignment on the writes' numbers, which leaves the last one at each element.
    last_write = np.full(sizes, -1)
    targets = tuple(key.arrays.get(axis, 0) for axis in range(x.ndim))
    last_write[targets] = np.arange(writes).reshape(key.arrays_shape)
    is_written = last_write >= 0

    sources = np.unravel_index(np.maximum(last_write, 0), key.arrays_shape)
    tables = [takes.compress_table(table, is_written) for table in sources]
    strides = [takes.strides_along(axis, x.ndim) for axis in key.kept]
    new = takes.take(src, x.shape, [*strides[: key.place], *tables, *strides[key.place :]])
    if is_written.all():
        return new
    return where(takes.compress_table(is_written.astype(np.int8)), new, x)


def _assign_by_values(x: Value, key: Any, src: Value, accumulate: bool) -> Value:
    """Scatters into what the key's slices select, and puts that back."""
    src = as_dtype(src, x.dtype)
    mask, *others = keys.parts_of(key) or [None]
    if isinstance(mask, Value) and mask.dtype == "bool" and not others:
        other_axes = x.ndim - mask.ndim
        if other_axes >= 0 and all(n == 1 for n in src.shape[: max(src.ndim - other_axes, 0)]):
            # Every masked position gets the same `src`, so nothing needs counting.
            keys.check_mask(x, mask, 0)
            src = shapes.as_shape(src, src.shape[max(src.ndim - other_axes, 0) :])
            mask = shapes.reshape(mask, mask.shape + (1,) * other_axes)
            return shapes.expand(where(mask, x + src if accumulate else src, x), x.shape)
    if all(map(keys.is_slicing, keys.parts_of(key))):
        return assign(x, key, x[key] + src)
    parsed = keys.parse_runtime_key(key, x)
    part = indexing.sliced(x, parsed)
    update: Update = "add" if accumulate else "set"
    written = scattering.scatter_axes(part, parsed.indices, parsed.place, src, update)
    return written if part is x else assign(x, parsed.slices, written)
