"""The CPU's `peel` pass: moves guards out of inner loops, leaving straight-line code for each case.

    for t in range(10):                          for t in range(10):
        for i in unrolled(6):                        if t < 9:
            if 6*t + i < 56: y[6*t + i] = 0    ->        for i in unrolled(6): y[6*t + i] = 0
                                                     else:
                                                         for i in unrolled(2): y[i + 54] = 0

A *static* loop is an unrolled or a vector loop, which will leave no loop in the code. The pass

1. drops the guards that only keep a sum out of lanes that nothing reads;
2. branches on the other loops' part of each condition (`unswitching.py`);
3. cuts each static loop where a condition changes, which is index-set splitting.

A condition that compares a static loop with a dynamic size is left to `dynamic_tails.py`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from tinyconv.ir.dtypes import ITEM_SIZE
from tinyconv.ir.expr import CACHE_LINE, Buffer, Load, all_reads
from tinyconv.ir.index import Condition, Index, Var, index, within
from tinyconv.ir.loops import (
    Body,
    For,
    Kernel,
    LoopKind,
    Statement,
    Store,
    drop_dead_code,
    map_bodies,
    specialize,
    stores,
    walk,
)
from tinyconv.ir.sizes import as_plain_int
from tinyconv.passes.cpu.dynamic_tails import fill_tiles, separate_edges
from tinyconv.passes.cpu.unswitching import unswitch
from tinyconv.passes.loop.tree import drop_single_steps
from tinyconv.passes.loop.vectorize import is_transposing


def peel(kernel: Kernel) -> Kernel:
    """Removes the conditions from a kernel's static loops, as far as the code's size allows."""
    body = drop_single_steps(kernel.body)
    lanes = frozenset(loop.var for loop in _loops_of_kind(body, "vector"))
    static = lanes | {loop.var for loop in _loops_of_kind(body, "unrolled")}
    if kernel.sizes:
        body = fill_tiles(body, static, lanes)
    body = unswitch(_round_up_vectors(body), static)
    if kernel.sizes:
        body = separate_edges(body)
    return kernel.with_body(_cut_static_loops(body, static))


def _loops_of_kind(body: Body, kind: LoopKind) -> list[For]:
    return [loop for loop in walk(body) if isinstance(loop, For) and loop.kind == kind]


def _conditions_on(store: Store, var: Var) -> list[Condition]:
    return [condition for condition in store.conditions if var in condition.slack.variables]


def _round_up_vectors(body: Body) -> Body:
    """Lets accumulators work on whole vectors, where nothing reads the lanes past the end."""
    # Every lane of a buffer counts if a later loop adds its lanes together.
    summed_across_lanes: set[Buffer] = set()
    for loop in _loops_of_kind(body, "vector"):
        if loop.reduction:
            summed_across_lanes.update(x.buffer for s in stores(loop.body) for x in s.reads)

    def visit(statement: Statement) -> Statement:
        match statement:
            case For() if not any(store.combine for store in statement.stores):
                return statement
            case For(lane, (Store() as store,), "vector") if (
                _can_fill_vector(store, lane) and store.target.buffer not in summed_across_lanes
            ):
                first_lane = tuple(condition.substitute({lane: 0}) for condition in store.guard)
                return statement.around(drop_dead_code((replace(store, guard=first_lane),)))
        return map_bodies(statement, lambda inner: tuple(map(visit, inner)))

    return tuple(map(visit, body))


def _can_fill_vector(store: Store, lane: Var) -> bool:
    """Says whether a sum into registers can safely run in the last lanes, which its guard skips."""
    target = store.target
    is_accumulator = store.combine in ("add", "max") and target.buffer.scope == "register"
    if not is_accumulator or target.indices[-1:] != (index(lane),):
        return False
    for condition in _conditions_on(store, lane):
        is_upper_bound = as_plain_int(condition.slack.stride(lane) or 0) < 0
        if not is_upper_bound or condition not in store.guard:
            return False
    return all(_can_read_whole_vector(load, lane) for load in all_reads(store.value))


def _can_read_whole_vector(load: Load, lane: Var) -> bool:
    """Says whether a load stays in valid memory in every lane, given that it does in the first."""
    stride = load.offset.stride(lane)
    if stride == 0:
        return True
    if stride != load.width:
        return False

    # It is safe to read up to a cache line past a scratch buffer. The padding of an aligned row
    # also has room for a vector that starts on a multiple of its own size.
    if lane.extent * load.width * ITEM_SIZE[load.dtype] <= CACHE_LINE:
        if load.buffer.scope == "scratch":
            return True
        is_power_of_two = lane.extent.bit_count() == 1
        if (
            load.buffer.aligned
            and is_power_of_two
            and (load.offset - lane) % lane.extent == Index(())
        ):
            return True

    # Otherwise the vector must lie inside one row. A dot product's groups are one more axis.
    row_axis = -2 if load.width > 1 else -1
    may_leave_row = within(load.indices[row_axis:], load.buffer.shape[row_axis:])
    return not may_leave_row and all(lane not in i.variables for i in load.indices[:row_axis])


def _cut_static_loops(body: Body, static: frozenset[Var]) -> Body:
    """Cuts each static loop into pieces, in each of which its conditions are decided."""
    result: list[Statement] = []
    for statement in body:
        if isinstance(statement, For) and statement.kind in ("unrolled", "vector"):
            result += _cut_transposing_copy(statement, static) or _cut_loop(statement, static)
        else:
            result.append(map_bodies(statement, lambda inner: _cut_static_loops(inner, static)))
    return tuple(result)


def _cut_loop(loop: For, static: frozenset[Var]) -> Iterator[Statement]:
    """Yields the pieces of one static loop, less those in which nothing runs."""
    for steps in _uniform_runs(loop, static):
        var = Var(loop.var.name, len(steps))
        body = loop.body
        if var != loop.var:
            body = specialize(body, {loop.var: var + steps.start})
        body = _cut_static_loops(body, static | {var})
        if not stores(body):
            continue
        if len(steps) == 1:
            yield from body
        else:
            yield loop.around(body) if var == loop.var else replace(loop, var=var, body=body)


def _cut_transposing_copy(loop: For, static: frozenset[Var]) -> list[For]:
    """Cuts only the lanes of a copy that `vectorize` can transpose. Any other loop gives [].

    Such a copy may test its rows, as where it interleaves several sources, and needs them all in
    one loop.
    """
    match loop:
        case For(row, (For(lane, (Store() as store,), "vector") as inner,), "unrolled"):
            if store.combine or not _conditions_on(store, row):
                return []
        case _:
            return []
    pieces = []
    for steps in _uniform_runs(inner, static - {row}):
        var = Var(lane.name, len(steps))
        for piece in stores(specialize((store,), {lane: var + steps.start})):
            if not is_transposing(piece, row, var):
                return []
            pieces.append(loop.around((For(var, (piece,), "vector"),)))
    return pieces


def _uniform_runs(loop: For, static: frozenset[Var]) -> Iterator[range]:
    """Yields the runs of steps in which each static condition on the loop has one outcome.

    A step in which one still depends on another static loop is a run of its own.
    """
    tests = {c for store in stores(loop.body) for c in _conditions_on(store, loop.var)}
    tests = {c for c in tests if c.slack.variables <= static and not c.slack.is_dynamic}
    if loop.extent and not tests:
        yield range(loop.extent)
        return

    def run_key(step: int) -> object:
        outcomes = [condition.substitute({loop.var: step}).decided for condition in tests]
        return step if None in outcomes else outcomes

    for _, run in groupby(range(loop.extent), run_key):
        steps = list(run)
        yield range(steps[0], steps[-1] + 1)
