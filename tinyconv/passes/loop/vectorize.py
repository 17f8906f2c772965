"""The CPU's `vectorize` pass: turns each vector loop into operations on whole vectors.

    for j in vector(8):               ->    y[i, 0 :+8] += splat8(x[i]) * w[0 :+8]
        y[i, j] += x[i] * w[j]

A load with a small stride becomes contiguous loads and a shuffle. An access that is contiguous
along the *rows*, the steps of an unrolled loop just outside, is done along those and transposed in
registers. Anything else goes lane by lane. A loop whose lanes still differ in a condition stays
serial, unless the kernel has dynamic sizes and the target has masks.

The GPU's pass of the same name shares `widen`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, groupby
from typing import NamedTuple, cast

from tinyconv.ir.dtypes import DType
from tinyconv.ir.expr import (
    Buffer,
    Const,
    Convert,
    Expr,
    IndirectLoad,
    Load,
    ReduceLanes,
    Select,
    Shuffle,
    broadcast,
    gathers,
    lane_of,
    map_children,
    map_loads,
    substitute,
    transposed,
)
from tinyconv.ir.index import Guard, Index, Var, flatten
from tinyconv.ir.loops import Allocate, Body, For, Kernel, Statement, Store, map_bodies
from tinyconv.ir.sizes import is_dynamic
from tinyconv.passes.loop.tree import is_tested

SMALL_STRIDE = 4  # Up to here, loading whole vectors and shuffling beats loading lane by lane.


def vectorize(kernel: Kernel, masks: bool = False) -> Kernel:
    """Removes every vector loop. `masks` says whether the target has masked loads and stores."""
    names = (f"t{number}" for number in count())
    may_mask = masks and bool(kernel.sizes)

    def visit(body: Body) -> Body:
        result: list[Statement] = []
        for statement in body:
            match statement:
                case For() if statement.kind not in ("unrolled", "vector"):
                    result.append(statement.around(visit(statement.body)))
                case For(row, (For(lane, (Store() as store,), "vector"),), "unrolled") if (
                    is_transposing(store, row, lane)
                ):
                    result += _VectorCode(names).transposing_store(store, row, lane)
                case For(lane, (Store() as store,), "vector") if not is_tested(store, lane):
                    result += _VectorCode(names).plain_store(store, lane, statement.reduction)
                case For(lane, (Store() as store,), "vector", reduction=False) if (
                    may_mask and can_mask(store, lane)
                ):
                    result.append(_masked(store, lane))
                case For(kind="vector"):
                    result.append(replace(statement, kind="serial", body=visit(statement.body)))
                case _:
                    result.append(map_bodies(statement, visit))
        return tuple(result)

    return kernel.with_body(visit(kernel.body))


def as_vector(access: Load, lane: Var) -> Load:
    """Returns the one vector that an access touches, given that it is contiguous along `lane`."""
    return access.at({lane: 0}).widened_to(lane.extent)


# Masks.


def can_mask(store: Store, lane: Var) -> bool:
    """Says whether a store whose conditions test `lane` can be one masked store to memory.

    Each access must be contiguous or a broadcast, and each condition linear in the lane.
    """
    target = store.target
    if lane.extent <= 1 or target.buffer.scope == "register" or target.offset.stride(lane) != 1:
        return False
    if gathers(store.value) or any(x.offset.stride(lane) not in (0, 1) for x in store.reads):
        return False
    strides = (condition.slack.stride(lane) for condition in store.conditions)
    return all(stride is not None and not is_dynamic(stride) for stride in strides)


def _masked(store: Store, lane: Var) -> Store:
    """Returns a store of a vector, whose conditions become masks by testing `lane_of`."""

    def as_mask(guard: Guard) -> Guard:
        return tuple(condition.substitute({lane: lane_of(lane.extent)}) for condition in guard)

    def mask_selects(expr: Expr) -> Expr:
        expr = map_children(expr, mask_selects)
        return replace(expr, guard=as_mask(expr.guard)) if isinstance(expr, Select) else expr

    value = mask_selects(widen(store.value, lane))
    return Store(as_vector(store.target, lane), value, store.combine, as_mask(store.guard))


# Expressions.


def widen(expr: Expr, lane: Var, small_stride: int = SMALL_STRIDE) -> Expr:
    """Returns a vector that holds `expr` for every value of `lane`.

    A `small_stride` of 1 is for a GPU: it allows no loads to shuffle, and no wide indirect loads.
    """
    if lane not in expr.variables:
        return broadcast(expr, lane.extent)
    match expr:
        case Load() if expr.width > 1:  # Each lane of a dot product reads a group.
            width = expr.width
            if expr.offset.stride(lane) == width:
                return expr.at({lane: 0}).widened_to(width * lane.extent)
            groups = tuple(expr.at({lane: step}) for step in range(lane.extent))
            return Shuffle(groups, tuple(range(width * lane.extent)))
        case Load():
            return _widen_load(expr, lane, small_stride)
        case IndirectLoad() if small_stride > 1 and _is_contiguous_lookup(expr, lane):
            return replace(cast(IndirectLoad, substitute(expr, {lane: 0})), width=lane.extent)
        case Convert(Index() as at, "uint64" | "int64") if ramp := _ramp(at, lane, expr.dtype):
            return ramp
        case Convert(Index()) | IndirectLoad():
            steps = range(lane.extent)
            return Shuffle(tuple(substitute(expr, {lane: step}) for step in steps), tuple(steps))
    return map_children(expr, lambda child: widen(child, lane, small_stride))


def _ramp(position: Index, lane: Var, dtype: DType) -> Expr | None:
    """Returns an index in all lanes as the first plus constants, if it rises at a fixed stride."""
    position = flatten([position], [1])  # This rejoins what fusing loops has divided.
    stride, steps = position.stride(lane), tuple(range(lane.extent))
    if stride is None or is_dynamic(stride) or stride <= 0:
        return None
    first = broadcast(Convert(position.substitute({lane: 0}), dtype), lane.extent)
    return first + Shuffle(tuple(Const(step * stride, dtype) for step in steps), steps)


def _is_contiguous_lookup(load: IndirectLoad, lane: Var) -> bool:
    """Says whether all lanes look up the same row, and read neighbouring elements of it."""
    has_one_row = all(lane not in position.variables for position in load.children)
    return has_one_row and load.origin.offset.stride(lane) == 1


class _LaneRun(NamedTuple):
    """Holds a contiguous part of a vector's access, and the lane at which it starts."""

    first_lane: int
    access: Load


def _contiguous_runs(access: Load, lane: Var) -> list[_LaneRun]:
    """Divides an access into its contiguous parts, which at worst are single lanes."""
    if access.offset.stride(lane) == 1:
        return [_LaneRun(0, as_vector(access, lane))]
    elements = [access.at({lane: step}) for step in range(lane.extent)]
    runs = []
    # Within a run, the offset less the lane is constant.
    for _, group in groupby(range(lane.extent), lambda step: elements[step].offset - step):
        steps = list(group)
        runs.append(_LaneRun(steps[0], elements[steps[0]].widened_to(len(steps))))
    return runs


def _widen_load(load: Load, lane: Var, small_stride: int) -> Expr:
    """Loads an element for each lane, in as few contiguous loads as its stride allows."""
    stride, lanes = load.offset.stride(lane), lane.extent
    if stride == 0:
        return broadcast(load.at({lane: 0}), lanes)
    if stride is None or is_dynamic(stride) or stride == 1 or abs(stride) > small_stride:
        parts = tuple(run.access for run in _contiguous_runs(load, lane))
        return parts[0] if len(parts) == 1 else Shuffle(parts, tuple(range(lanes)))

    # Whole vectors cover the span. The last one overlaps, so as to read nothing beyond it.
    lowest = load.at({lane: 0 if stride > 0 else lanes - 1})
    span = abs(stride) * (lanes - 1) + 1
    starts = [min(start, span - lanes) for start in range(0, span, lanes)]
    *leading, last = lowest.indices
    parts = tuple(Load(load.buffer, (*leading, last + start), lanes) for start in starts)
    picks = []
    for offset in range(0, span, abs(stride)):
        part = offset // lanes
        picks.append(part * lanes + offset - starts[part])
    if stride < 0:
        picks.reverse()
    return Shuffle(parts, tuple(picks))


def _pick_lanes(value: Expr, picks: Sequence[int]) -> Expr:
    return value if list(picks) == list(range(value.lanes)) else Shuffle((value,), tuple(picks))


# Statements.


def is_transposing(store: Store, row: Var, lane: Var) -> bool:
    """Says whether a store over rows and lanes is a copy that should be transposed in registers.

    If all its loads have small strides, it may select by the row, as where it interleaves the
    operands of a concatenation. It may have no other condition.
    """
    if store.combine or store.guard:
        return False
    strided = [load for load in store.reads if not _has_small_stride(load, lane)]
    tested = {var for condition in store.conditions for var in condition.slack.variables}
    if tested and (strided or tested != {row}):
        return False
    return any(_runs_along_rows(access, row, lane) for access in (store.target, *strided))


def _runs_along_rows(access: Load, row: Var, lane: Var) -> bool:
    """Says whether an access is contiguous along the rows but not along the lanes."""
    return access.offset.stride(row) == 1 and access.offset.stride(lane) not in (0, 1)


def _has_small_stride(load: Load, lane: Var) -> bool:
    stride = load.offset.stride(lane)
    return stride is not None and not is_dynamic(stride) and abs(stride) <= SMALL_STRIDE


class _VectorCode:
    """Builds the statements that replace one loop. `names` gives those of new register buffers."""

    def __init__(self, names: Iterator[str]) -> None:
        self.names = names
        self.statements: list[Statement] = []

    def plain_store(self, store: Store, lane: Var, reduction: bool = False) -> list[Statement]:
        """Returns the code for a vector loop around a store whose conditions ignore the lane."""
        value = widen(store.value, lane)
        if reduction and store.combine:
            return [replace(store, value=ReduceLanes(store.combine, value))]
        runs = _contiguous_runs(store.target, lane)
        if len(runs) > 1:
            if store.guard:  # The value may not be computed ahead of its guard.
                return [For(lane, (store,))]
            (value,) = self._in_registers([value])
        for first, target in runs:
            part = _pick_lanes(value, range(first, first + target.width))
            self.statements.append(Store(target, part, store.combine, store.guard))
        return self.statements

    def transposing_store(self, store: Store, row: Var, lane: Var) -> list[Statement]:
        """Returns the code for the two loops around a store for which `is_transposing` holds."""

        def load_along_rows(load: Load) -> Expr:
            if _has_small_stride(load, lane) or not _runs_along_rows(load, row, lane):
                return load
            vectors = [widen(load.at({lane: step}), row) for step in range(lane.extent)]
            return self._transpose(self._in_registers(vectors)[0].buffer)[row, lane]

        target, value = store.target, map_loads(store.value, load_along_rows)
        if not _runs_along_rows(target, row, lane):
            self._store_each_row(Store(target, value), row, lane)
            return self.statements

        results = Buffer(next(self.names), (row.extent, lane.extent), value.dtype, "register")
        self.statements.append(Allocate(results))
        self._store_each_row(Store(results[row, lane], value), row, lane)
        if target.offset.stride(lane) == row.extent and row.extent <= SMALL_STRIDE:
            # The target is one contiguous stretch, so a single shuffle interleaves the rows.
            rows = tuple(as_vector(results[step, lane], lane) for step in range(row.extent))
            picks = [r * lane.extent + i for i in range(lane.extent) for r in range(row.extent)]
            stretch = target.at({row: 0, lane: 0}).widened_to(len(picks))
            return [*self.statements, Store(stretch, Shuffle(rows, tuple(picks)))]
        columns = self._transpose(results)
        store_column = Store(as_vector(target, row), as_vector(columns[lane, row], row))
        return [*self.statements, For(lane, (store_column,), "unrolled")]

    def _store_each_row(self, store: Store, row: Var, lane: Var) -> None:
        body = _VectorCode(self.names).plain_store(store, lane)
        self.statements.append(For(row, tuple(body), "unrolled"))

    def _in_registers(self, vectors: Sequence[Expr]) -> list[Load]:
        """Computes vectors once, into the rows of a new buffer, and returns those rows."""
        dtype, lanes = vectors[0].type
        buffer = Buffer(next(self.names), (len(vectors), lanes), dtype, "register")
        rows = [buffer[number, 0].widened_to(lanes) for number in range(len(vectors))]
        self.statements += [Allocate(buffer), *map(Store, rows, vectors)]
        return rows

    def _transpose(self, matrix: Buffer) -> Buffer:
        """Transposes a matrix of registers into a new one."""
        rows, columns = matrix.shape
        result = replace(matrix, name=next(self.names), shape=(columns, rows))
        source = matrix[0, 0].widened_to(matrix.size)
        target = result[0, 0].widened_to(matrix.size)
        self.statements += [Allocate(result), Store(target, transposed(source, rows))]
        return result
