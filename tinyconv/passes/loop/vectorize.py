"""Turns each vector loop into operations on whole vectors.

    for j in vector(8):               ->    y[i, 0 :+8] += splat8(x[i]) * w[0 :+8]
        y[i, j] += x[i] * w[j]

A load with a small stride becomes contiguous loads and a shuffle. An access that is contiguous
along the unrolled loop just outside is done along that loop, and transposed in registers.
Anything else goes lane by lane. A loop whose lanes still differ in a condition stays serial, unless
the target has masks and the condition is an edge of an open size.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count, groupby
from typing import cast

from tinyconv.ir.expr import (
    Buffer,
    Cast,
    Expr,
    Gather,
    Load,
    ReduceLanes,
    Select,
    Shuffle,
    broadcast,
    gathers,
    lane_of,
    loads,
    map_children,
    map_loads,
    substitute,
    transposed,
)
from tinyconv.ir.index import Index, Var
from tinyconv.ir.loops import Allocate, Body, For, Kernel, Statement, Store, map_bodies
from tinyconv.ir.sizes import is_dynamic
from tinyconv.passes.loop.tree import conditions, is_tested

SMALL_STRIDE = 4


def vectorize(kernel: Kernel, masks: bool = False) -> Kernel:
    numbers = count()

    def visit(body: Body) -> Body:
        result: list[Statement] = []
        for statement in body:
            code = _Code(lambda: f"t{next(numbers)}")
            match statement:
                case For(row, (For(lane, (Store() as store,), "vector"),), "unrolled") if (
                    is_transposing(store, row, lane)
                ):
                    result += code.transposing(store, row, lane)
                case For(lane, (Store() as store,), "vector") if not is_tested(store, lane):
                    result += code.plain(store, lane, statement.reduction)
                case For(lane, (Store() as store,), "vector", False) if (
                    masks and kernel.sizes and can_mask(store, lane)
                ):
                    result.append(_masked(store, lane))
                case For(kind="vector"):
                    result.append(replace(statement, kind="serial", body=visit(statement.body)))
                case _:
                    result.append(map_bodies(statement, visit))
        return tuple(result)

    return replace(kernel, body=visit(kernel.body))


def can_mask(store: Store, lane: Var) -> bool:
    steps = [condition.slack.stride(lane) for condition in conditions(store)]
    reads = {load.offset.stride(lane) for load in loads(store.value)}
    is_plain = store.target.offset.stride(lane) == 1 and reads <= {0, 1}
    is_plain &= not gathers(store.value)
    is_register = store.target.buffer.scope == "register"
    return is_plain and lane.extent > 1 and not (is_register or None in steps or is_dynamic(*steps))


def _masked(store: Store, lane: Var) -> Store:
    own = {lane: lane_of(lane.extent)}

    def by_lane(expr: Expr) -> Expr:
        if isinstance(expr := map_children(expr, by_lane), Select):
            return replace(expr, guard=tuple(c.substitute(own) for c in expr.guard))
        return expr

    ((_, target),), value = _runs(store.target, lane), by_lane(widen(store.value, lane))
    return Store(target, value, store.combine, tuple(c.substitute(own) for c in store.guard))


def _crosses(access: Load, row: Var, lane: Var) -> bool:
    """Whether an access is contiguous along the rows but not along the lanes."""
    return access.offset.stride(row) == 1 and access.offset.stride(lane) not in (0, 1)


def is_transposing(store: Store, row: Var, lane: Var) -> bool:
    """Rows may have sources of their own, as where a concatenation is interleaved."""
    wide = [load for load in loads(store.value) if not _has_small_stride(load, lane)]
    tested = {var for condition in conditions(store) for var in condition.slack.variables}
    if store.combine or store.guard or (tested and (wide or tested != {row})):
        return False
    return any(_crosses(access, row, lane) for access in (store.target, *wide))


def _has_small_stride(load: Load, lane: Var) -> bool:
    stride = load.offset.stride(lane)
    return stride is not None and not is_dynamic(stride) and abs(stride) <= SMALL_STRIDE


def widen(expr: Expr, lane: Var, small_stride: int = SMALL_STRIDE) -> Expr:
    """`expr` for every value of `lane` at once."""
    if lane not in expr.variables:
        return broadcast(expr, lane.extent)
    match expr:
        case Load(width=width) if width > 1:  # an operand of a dot product
            if expr.offset.stride(lane) == width:
                return replace(expr.at({lane: 0}), width=width * lane.extent)
            groups = tuple(expr.at({lane: step}) for step in range(lane.extent))
            return Shuffle(groups, tuple(range(width * lane.extent)))
        case Load():
            return _widen_load(expr, lane, small_stride)
        case Gather() if (
            expr.origin.offset.stride(lane) == 1
            and not any(lane in position.variables for position in expr.children)
            and small_stride > 1
        ):
            return replace(cast(Gather, substitute(expr, {lane: 0})), width=lane.extent)
        case Cast(Index()) | Gather():
            steps = range(lane.extent)
            return Shuffle(tuple(substitute(expr, {lane: step}) for step in steps), tuple(steps))
    return map_children(expr, lambda child: widen(child, lane, small_stride))


def _runs(access: Load, lane: Var) -> list[tuple[int, Load]]:
    """The contiguous parts of an access, each with its first lane."""
    if access.offset.stride(lane) == 1:
        return [(0, replace(access.at({lane: 0}), width=lane.extent))]
    cells = [access.at({lane: step}) for step in range(lane.extent)]
    runs = (list(run) for _, run in groupby(range(lane.extent), lambda i: cells[i].offset - i))
    return [(run[0], replace(cells[run[0]], width=len(run))) for run in runs]


def _widen_load(load: Load, lane: Var, small_stride: int) -> Expr:
    stride, lanes = load.offset.stride(lane), lane.extent
    if stride == 0:
        return broadcast(load.at({lane: 0}), lanes)
    if stride is None or is_dynamic(stride) or stride == 1 or abs(stride) > small_stride:
        parts = tuple(part for _, part in _runs(load, lane))
        return parts[0] if len(parts) == 1 else Shuffle(parts, tuple(range(lanes)))

    # Whole vectors cover the span; the last one overlaps, so as to read nothing beyond it.
    lowest = load.at({lane: 0 if stride > 0 else lanes - 1})
    span = abs(stride) * (lanes - 1) + 1
    starts = [min(start, span - lanes) for start in range(0, span, lanes)]
    *leading, last = lowest.indices
    parts = tuple(Load(load.buffer, (*leading, last + start), lanes) for start in starts)
    cells = range(0, span, abs(stride))[:: 1 if stride > 0 else -1]
    return Shuffle(parts, tuple(c // lanes * lanes + c - starts[c // lanes] for c in cells))


def _lanes(value: Expr, picks: Sequence[int]) -> Expr:
    return value if list(picks) == list(range(value.lanes)) else Shuffle((value,), tuple(picks))


class _Code:
    """The statements that replace one loop."""

    def __init__(self, new_name: Callable[[], str]) -> None:
        self.new_name = new_name
        self.statements: list[Statement] = []

    def keep(self, values: Sequence[Expr]) -> list[Load]:
        """Compute vectors once, into registers."""
        dtype, lanes = values[0].type
        buffer = Buffer(self.new_name(), (len(values), lanes), dtype, "register")
        kept = [replace(buffer[row, 0], width=lanes) for row in range(len(values))]
        self.statements += [Allocate(buffer), *map(Store, kept, values)]
        return kept

    def plain(self, store: Store, lane: Var, reduction: bool = False) -> list[Statement]:
        value = widen(store.value, lane)
        if reduction and store.combine:
            return [replace(store, value=ReduceLanes(store.combine, value))]
        parts = _runs(store.target, lane)
        if len(parts) > 1 and store.guard:
            return [For(lane, (store,))]
        if len(parts) > 1:
            (value,) = self.keep([value])
        for first, part in parts:
            lanes = _lanes(value, range(first, first + part.width))
            self.statements.append(replace(store, target=part, value=lanes))
        return self.statements

    def transposing(self, store: Store, row: Var, lane: Var) -> list[Statement]:
        def turned(load: Load) -> Expr:
            if _has_small_stride(load, lane) or not _crosses(load, row, lane):
                return load
            along_rows = [widen(load.at({lane: step}), row) for step in range(lane.extent)]
            return self.transpose(self.keep(along_rows)[0].buffer)[row, lane]

        value, target = map_loads(store.value, turned), store.target
        if not _crosses(target, row, lane):
            inner = _Code(self.new_name).plain(Store(target, value), lane)
            return [*self.statements, For(row, tuple(inner), "unrolled")]

        results = Buffer(self.new_name(), (row.extent, lane.extent), value.dtype, "register")
        fill = _Code(self.new_name).plain(Store(results[row, lane], value), lane)
        self.statements += [Allocate(results), For(row, tuple(fill), "unrolled")]
        rows = [replace(results[step, 0], width=lane.extent) for step in range(row.extent)]
        if target.offset.stride(lane) == row.extent <= SMALL_STRIDE:
            woven = [r * lane.extent + i for i in range(lane.extent) for r in range(row.extent)]
            whole = replace(target.at({row: 0, lane: 0}), width=len(woven))
            return [*self.statements, Store(whole, Shuffle(tuple(rows), tuple(woven)))]
        columns = self.transpose(results)
        cells = (replace(x, width=row.extent) for x in (target.at({row: 0}), columns[lane, 0]))
        return [*self.statements, For(lane, (Store(*cells),), "unrolled")]  # type: ignore[arg-type]

    def transpose(self, matrix: Buffer) -> Buffer:
        """Of registers."""
        result = replace(matrix, name=self.new_name(), shape=matrix.shape[::-1])
        old, new = (replace(buffer[0, 0], width=matrix.size) for buffer in (matrix, result))
        self.statements += [Allocate(result), Store(new, transposed(old, matrix.shape[0]))]
        return result
