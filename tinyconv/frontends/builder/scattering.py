"""Builder functions that write elements at indices, with the op `Scatter`, in linear time.

Writes happen in the row-major order of the source. So the last write to an element wins, and a sum
is the same on every call. `options` are those of `Scatter`: `wraps` and `checked`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from tinyconv.errors import GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, gathering, keys, logic, shapes
from tinyconv.frontends.builder.gathering import Selection
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import building
from tinyconv.ir import ops
from tinyconv.ir.dtypes import FLOATS, nearest_integer
from tinyconv.ir.ops.scattering import Update
from tinyconv.ir.sizes import is_dynamic
from tinyconv.ir.types import span

__all__ = ["index_add", "index_copy", "scatter", "scatter_add", "scatter_reduce"]

# This has the update behind each of torch's reductions.
REDUCTIONS: dict[str, Update] = {
    "sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"
}  # fmt: skip
NEUTRAL: dict[Update, float] = {"add": 0, "mul": 1, "max": -math.inf, "min": math.inf}
ON_BOOLEANS: dict[Update, Update] = {"add": "max", "mul": "min"}


def write(x: Value, at: Selection, src: Operand, update: Update = "set", **options: bool) -> Value:
    """Updates some elements of x. `src` is broadcast to their shape, and cast to the dtype of x."""
    with building("scatter", None, x=x, src=src) as (step, (_, src)):
        src = functions.as_dtype(src, x.dtype)
        while src.ndim > len(at.shape) and src.shape[0] == 1:  # NumPy allows extra leading ones.
            src = shapes.squeeze(src, 0)
        if src.shape != at.shape:
            src = shapes.expand(src, at.shape)
        if x.dtype == "bool":
            update = ON_BOOLEANS.get(update, update)
        op = ops.Scatter(at.follows, update, **options)
        if 0 not in at.shape:
            _check_constant_positions(op, x, at)
        return step.add(op, x, src, *at.positions)


def _check_constant_positions(op: ops.Scatter, x: Value, at: Selection) -> None:
    """Refuses now what every call would."""
    sizes = (size for size, dim in zip(x.shape, at.follows, strict=True) if dim is None)
    for size, index in zip(sizes, at.positions, strict=True):
        if op.checked and size == 0 and not is_dynamic(*at.shape):
            raise GraphError("an index is out of range, since its axis is empty")
        if op.checked and isinstance(index.node.op, ops.Constant) and not is_dynamic(size):
            keys.checked_indices(index.node.op.array, size)


def reduce_into(
    x: Value, at: Selection, src: Operand, reduce: str, include_self: bool, **options: bool
) -> Value:
    """Combines `src` with some elements of x, or replaces those, by one of `REDUCTIONS`."""
    update = REDUCTIONS[arguments.choice("reduce", reduce, list(REDUCTIONS))]
    if not include_self:
        neutral = NEUTRAL[update]
        neutral = neutral if x.dtype in FLOATS else nearest_integer(neutral, x.dtype)
        x = write(x, at, x.graph.constant(neutral, x.dtype), "set", **options)
    result = write(x, at, src, update, **options)
    if reduce != "mean":
        return result
    own = shapes.expand(x.graph.constant(int(include_self), "int64"), x.shape)
    counts = functions.maximum(write(own, at, 1, "add", **options), 1)
    mean = result / counts if x.dtype in FLOATS else logic.floor_divide(result, counts)
    return functions.soft_cast(mean, x.dtype)


def _cropped(src: Operand, at: Selection) -> Operand:
    """Returns the start of each axis of a source that may be larger than the indices."""
    if not isinstance(src, Value) or not src.ndim or src.shape == at.shape:
        return src
    if src.ndim != len(at.shape):
        raise GraphError(f"src has shape {src.shape}; it needs {len(at.shape)} axes")
    with building("slice", None, x=src) as (step, _):
        fits = [wanted <= size for wanted, size in zip(at.shape, src.shape, strict=True)]
        src.graph.require(fits, f"src has shape {src.shape}, too small for the indices {at.shape}")
        return step.add(ops.Slice(tuple(span(0, 1, size) for size in at.shape)), src)


def scatter_along(
    x: Value, dim: int, index: Operand, src: Operand, update: Update = "set", **options: bool
) -> Value:
    """Updates the elements that `gather(x, dim, index)` would read."""
    at = gathering.along(x, dim, index)
    return write(x, at, _cropped(src, at), update, **options)


def scatter_axes(
    x: Value,
    positions: Mapping[int, Operand],
    place: int,
    src: Operand,
    update: Update = "set",
    **options: bool,
) -> Value:
    """Updates the elements that `gather_axes(x, positions, place)` would read."""
    return write(x, gathering.on_axes(x, positions, place), src, update, **options)


def reduce_along(
    x: Value, dim: int, index: Any, src: Operand, reduce: str, include_self: bool, **options: bool
) -> Value:
    """Applies `reduce_into` to the elements that `gather(x, dim, index)` would read."""
    at = gathering.along(x, dim, index)
    return reduce_into(x, at, _cropped(src, at), reduce, include_self, **options)


def scatter(x: Operand, dim: int, index: Any, src: Operand, *, name: str | None = None) -> Value:
    """Returns a copy of x with `src` at the positions `index` of the axis `dim`.

    For `dim=1`, `result[i, index[i, j]]` is `src[i, j]`. Of several writes to one element, the last
    wins. `src` may be a number. As in torch, a negative index is out of range.
    """
    with building("scatter", name, x=keys.in_graph_of(index, x), src=src) as (step, (x, src)):
        return step.finish(scatter_along(x, dim, index, src, wraps=False))


def scatter_add(
    x: Operand, dim: int, index: Any, src: Operand, *, name: str | None = None
) -> Value:
    """Does what `scatter` does, but adds each element of `src` to what is there."""
    with building("scatter_add", name, x=keys.in_graph_of(index, x), src=src) as (step, (x, src)):
        return step.finish(scatter_along(x, dim, index, src, "add", wraps=False))


def scatter_reduce(
    x: Operand,
    dim: int,
    index: Any,
    src: Operand,
    reduce: str,
    include_self: bool = True,
    *,
    name: str | None = None,
) -> Value:
    """Does what `scatter` does, but combines by "sum", "prod", "mean", "amax" or "amin".

    Without `include_self`, an element of x takes no part where anything is written to it.
    """
    operands = {"x": keys.in_graph_of(index, x), "src": src}
    with building("scatter_reduce", name, **operands) as (step, (x, src)):
        return step.finish(reduce_along(x, dim, index, src, reduce, include_self, wraps=False))


def index_copy(
    x: Operand, dim: int, index: Any, source: Operand, *, name: str | None = None
) -> Value:
    """Returns a copy of x with the slices of `source` at the positions `index` along `dim`."""
    with building("index_copy", name, x=keys.in_graph_of(index, x), src=source) as (step, (x, src)):
        dim = arguments.axis(dim, x.ndim)
        return step.finish(scatter_axes(x, {dim: index}, dim, src, wraps=False))


def index_add(
    x: Operand, dim: int, index: Any, source: Operand, *, name: str | None = None
) -> Value:
    """Does what `index_copy` does, but adds each slice to what is there."""
    with building("index_add", name, x=keys.in_graph_of(index, x), src=source) as (step, (x, src)):
        dim = arguments.axis(dim, x.ndim)
        return step.finish(scatter_axes(x, {dim: index}, dim, src, "add", wraps=False))
