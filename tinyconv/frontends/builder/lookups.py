"""Indexing by values that only a call knows, and the builder functions that are made of that."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tinyconv.errors import GraphError, LimitError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, logic, shapes
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import building, check_graph
from tinyconv.frontends.builder.promotion import dtype_beside
from tinyconv.ir import ops
from tinyconv.ir.dtypes import FLOATS, nearest_integer
from tinyconv.ir.ops.elementwise import broadcast_shape
from tinyconv.ir.sizes import ceil_div, is_dynamic, lower_bound

__all__ = ["topk"]

DATA_DEPENDENT = "the size of its result depends on the data"
MOST_COMPARISONS = 1 << 34
MOST_MATCHES = 1 << 28  # of cells with the positions that are written, each of which takes memory
SHORTEST_HEAT = 64


def _as_positions(x: Value, given: Operand) -> Value:
    if not isinstance(given, Value):
        given = x.graph.constant(given, dtype_beside(given, "bool"))
    check_graph(x.graph, given)
    if given.dtype == "bool":
        raise UnsupportedError(f"with a mask from an input, {DATA_DEPENDENT}; use `where`")
    if given.dtype in FLOATS:
        raise GraphError(f"the indices are {given.dtype}; they must be integers")
    return functions.as_dtype(given, "int64")


def pick(x: Value, positions: Mapping[int, Operand], place: int, **options: bool) -> Value:
    """The other axes of x whole, and at `place` among them, those to which positions broadcast."""
    with building("gather", None, x=x) as (step, _):
        given = [_as_positions(x, positions[axis]) for axis in sorted(positions)]
        picked = broadcast_shape(*(at.shape for at in given))
        kept = [axis for axis in range(x.ndim) if axis not in positions]
        sizes, after = [x.shape[axis] for axis in kept], (1,) * (len(kept) - place)
        follows = {axis: n + len(picked) * (n >= place) for n, axis in enumerate(kept)}
        given = [shapes.reshape(at, at.shape + after) if after and at.ndim else at for at in given]
        shape = (*sizes[:place], *picked, *sizes[place:])
        return step.add(
            ops.Gather(shape, tuple(map(follows.get, range(x.ndim))), **options), x, *given
        )


def along(x: Value, dim: int, index: Operand, **options: bool) -> Value:
    """torch's `gather`."""
    with building("gather", None, x=x) as (step, _):
        dim, index = arguments.axis(dim, x.ndim), _as_positions(x, index)
        if index.ndim != x.ndim:
            raise GraphError(f"the indices have shape {index.shape}; they need {x.ndim} axes")
        follows = tuple(None if axis == dim else axis for axis in range(x.ndim))
        return step.add(ops.Gather(index.shape, follows, **options), x, index)


def _counting(x: Value, size: int, dtype: Any = "int64") -> Value:
    return shapes.arange(x.graph, 0, size, 1, dtype)


def put(x: Value, positions: Sequence[Operand], src: Value) -> Value:
    """A copy of x with `src` at positions on its first axes. Of several writes, the last counts."""
    with building("assign", None, x=x, src=src) as (step, _):
        sizes, rest = x.shape[: len(positions)], x.shape[len(positions) :]
        cell: Any = 0
        for at, size in zip(positions, sizes, strict=True):  # looking each up checks and wraps it
            cell = cell * size + pick(_counting(x, size), {0: at}, 0)
        cells, writes = math.prod(sizes), math.prod(cell.shape)
        if not writes:
            return x
        if lower_bound(cells * writes) > MOST_MATCHES:
            raise LimitError(
                f"writing to {writes} of {cells} places that an input chooses compares each with "
                f"each, and the most is {MOST_MATCHES:,} pairs"
            )
        src = shapes.expand(functions.as_dtype(src, x.dtype), (*cell.shape, *rest))
        matches = logic.eq(shapes.reshape(_counting(x, cells), (*sizes, 1)), shapes.flatten(cell))
        numbers = functions.where(matches, _counting(x, writes), -1)
        last = step.add(ops.Reduce("amax", (len(sizes),)), numbers, part="last")
        rows = shapes.reshape(src, (writes, *rest))
        new = pick(rows, {0: last}, 0, checked=False)
        return step.finish(
            functions.where(shapes.reshape(last >= 0, sizes + (1,) * len(rest)), new, x)
        )


def _ranked(x: Value, count: int, descending: bool) -> Value:
    """The places of the first `count` cells of the sorted last axis. It compares all pairs."""
    with building("rank", None, x=x) as (step, _):
        if lower_bound(x.node.type.size * x.shape[-1]) > MOST_COMPARISONS:
            raise LimitError(
                f"it would take over {MOST_COMPARISONS:,} comparisons; ask for fewer of the largest"
            )
        places = _counting(x, x.shape[-1], "int32")
        ranks = step.add(ops.Rank(descending), x, places, part="ranks")
        return functions.cast(step.add(ops.Unrank(count), ranks, places, part="places"), "int64")


def _leaders(x: Value, count: int, descending: bool, may_divide: bool = True) -> Value:
    """A long axis is cut into heats, whose winners go on."""
    *rows, size = x.shape
    heat = SHORTEST_HEAT if is_dynamic(count) else max(4 * count, SHORTEST_HEAT)
    if is_dynamic(count) or not (may_divide if is_dynamic(size) else size > heat):
        return _ranked(x, count, descending)
    x.graph.require(size >= count, f"k is {count}, but the axis has only {size} cells")
    heats = ceil_div(size, heat)
    last = -math.inf if x.dtype in FLOATS else nearest_integer(-math.inf, x.dtype)
    x = shapes.pad(x, [0, heats * heat - size], value=last if descending else math.nan)
    places = _ranked(shapes.reshape(x, (*rows, heats, heat)), count, descending)
    firsts = shapes.unsqueeze(_counting(x, heats) * heat, 1)
    places = shapes.reshape(places + firsts, (*rows, heats * count))
    best = _leaders(along(x, -1, places, checked=False), count, descending, may_divide=False)
    return along(places, -1, best, checked=False)


def topk(
    x: Operand, k: int, dim: int = -1, largest: bool = True, *, name: str | None = None
) -> tuple[Value, Value]:
    """The k largest or smallest cells along `dim`, in order, and their places. Ties keep theirs."""
    with building("topk", name, x=x) as (step, (x,)):
        (count,) = arguments.sizes("k", [k], 0)
        dim = arguments.axis(dim, x.ndim)
        keys = shapes.transpose(x, dim, -1) if dim != x.ndim - 1 else x
        is_reversed = not largest and x.dtype not in FLOATS
        places = _leaders(~keys if is_reversed else keys, count, bool(largest) or is_reversed)
        places = shapes.transpose(places, dim, -1) if dim != x.ndim - 1 else places
        return step.finish(along(x, dim, places, checked=False)), places
