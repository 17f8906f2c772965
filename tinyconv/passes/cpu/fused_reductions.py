"""Schedules a fused reduction on a CPU, for the pass `tile`: a block of rows at a time.

    for n, k: sum[n] += exp(x[n, k])           for block in parallel(8):
    for n, k: y[n, k] = exp(x[n, k]) / sum[n]      for row, k: cached[row, k] = exp(x[.., k])
                                        ->         for row: <sum[row] += cached[row, k], in vectors>
                                                   for row, k: y[.., k] = cached[row, k] / sum[row]

A block is small enough to stay in the cache from its first reduction to its last result. Vectors
run along the rows or, where those lie side by side or are very short, across them.
`loop/row_sweeps.py` explains the words row, column, total and sweep.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from tinyconv.ir.dtypes import IDENTITY, Combiner
from tinyconv.ir.expr import (
    Apply,
    Buffer,
    Expr,
    Load,
    apply,
    loads,
    replaced,
    select,
    subexpressions,
    substitute,
    unconditional,
)
from tinyconv.ir.formula import extents
from tinyconv.ir.index import IndexLike, Var, unflatten
from tinyconv.ir.loops import (
    Allocate,
    Body,
    For,
    Kernel,
    LoopId,
    Plan,
    Statement,
    Store,
    accesses,
    specialize,
    stores,
)
from tinyconv.ir.sizes import ceil_div, is_dynamic, size_hint, upper_bound
from tinyconv.ir.target import Cpu
from tinyconv.passes.cpu.copies import schedule_copy, spread_over_threads
from tinyconv.passes.cpu.long_sums import (
    MOST_PARTIAL_SUMS,
    bound_blocks,
    count_steps,
    cut_dynamic_sum,
    cut_sum,
)
from tinyconv.passes.loop.row_sweeps import (
    RowStructure,
    RowSweep,
    count_points,
    find_rows,
    totals_read,
    with_plain_totals,
)
from tinyconv.passes.loop.schedule import Schedule
from tinyconv.passes.loop.strides import main_load, slowest_first, step
from tinyconv.passes.loop.tree import edit, loops_around, nest, perfect_nest, redirect

ACCUMULATORS = 4  # So many vectors of partial sums hide the latency of an addition.
MOST_ROWS = 16  # in a block whose vectors run along the rows
CHEAP_FUNCTIONS = frozenset({"add", "sub", "mul"})
FEWEST_CACHED_OPERATIONS = 3  # Fewer cheap ones are computed again, rather than stored.


def schedule_rows(kernel: Kernel, cpu: Cpu) -> Kernel:
    """Schedules a kernel that is one fused reduction."""
    kernel = with_plain_totals(kernel)
    structure = find_rows(kernel)
    assert structure
    loop_names = {loop.var.name: loop.id.name for loop in kernel.loops.values()}
    block = _CpuRowBlock(structure, loop_names, cpu)
    schedule = Schedule.of(kernel.with_body(block.build()))
    for accumulator, loops in block.sums.items():
        schedule = _cut_long_sum(schedule, accumulator, loops)
    for stage in block.copies:
        schedule = schedule_copy(schedule, stage, block.lanes)
    return spread_over_threads(schedule, "rows", cpu.threads).kernel


def schedule_tile_of_rows(kernel: Kernel, plan: Plan, cpu: Cpu) -> Kernel:
    """Schedules a fused reduction in a chain of layers, whose stages are in the chain's tasks.

    It is scheduled as a kernel of its own, to which the other layers' tiles are arguments. If a
    written schedule has placed its stages otherwise, they keep the loops that they have.
    """
    stages = {*plan.stages, plan.result}
    first = next((loop for loop in kernel.loops.values() if loop.id.stage == plan.stages[0]), None)
    around = loops_around(kernel.body, first) if first else None
    if not around:
        return kernel
    siblings = around[-1].body
    declarations = [s for s in siblings if isinstance(s, Allocate) and s.buffer.name in plan.stages]
    nests = tuple(s for s in siblings if isinstance(s, For) and s.id.stage in stages)
    if len(declarations) != len(plan.stages) or len(nests) != len(stages):
        return kernel

    tiles = {access.buffer for access in accesses(nests) if access.buffer.name not in plan.stages}
    as_arguments = [replace(tile, scope="argument") for tile in tiles]
    alone = replace(kernel, body=_with_buffers(nests, as_arguments), plans=(plan,))
    if not (all(map(_is_textbook, nests)) and find_rows(alone)):
        return kernel
    scheduled = _with_buffers(schedule_rows(alone, replace(cpu, threads=1)).body, tiles)
    removed: Body = (*declarations, *nests[:-1])
    return edit(kernel, *((statement, ()) for statement in removed), (nests[-1], scheduled))


def _with_buffers(body: Body, buffers: Iterable[Buffer]) -> Body:
    """Puts each of `buffers` in the place of the one with its name."""
    for buffer in buffers:
        body = redirect(body, buffer, partial(replace, buffer=buffer))
    return body


def _is_textbook(loop: For) -> bool:
    """Says whether a nest has only plain loops, around one store with no guard."""
    loops, (store, *others) = perfect_nest((loop,))
    is_plain = all(inner.kind == "serial" for inner in loops)
    return is_plain and not others and isinstance(store, Store) and not store.guard


def _cut_long_sum(schedule: Schedule, accumulator: str, loops: list[LoopId]) -> Schedule:
    """Adds up a long row in levels of partial sums, which keeps it accurate."""
    if is_dynamic(count_steps(schedule, loops)):
        schedule, blocks, terms = cut_dynamic_sum(schedule, loops, MOST_PARTIAL_SUMS)
        return bound_blocks(schedule.cache_write(terms[0], "0"), blocks).widen_sum(accumulator)
    levels: list[LoopId] = []  # the first loop of each, outermost first
    while count_steps(schedule, loops) > MOST_PARTIAL_SUMS:
        schedule, loops, terms = cut_sum(schedule, loops, MOST_PARTIAL_SUMS, f"level{len(levels)}")
        levels.insert(0, terms[0])
    for number, loop in enumerate(levels):
        schedule = schedule.cache_write(loop, str(number))
    return schedule


class _MergedAxes(NamedTuple):
    """Holds the counters of merged loops, outermost first, and some stores in their terms."""

    axes: list[Var]
    stores: list[Store]


def _merge_axes(axes: Sequence[Var], body: Body, x: Load) -> _MergedAxes:
    """Puts `axes` in the memory order of `x`, and merges neighbours wherever `body` allows it.

    It does if every address and condition changes as much in one step of the outer axis as in all
    the steps of the inner one. The result has at least one axis.
    """
    indices = [access.offset for access in accesses(body)]
    indices += [condition.slack for store in stores(body) for condition in store.conditions]

    def can_merge(outer: Var, inner: Var) -> bool:
        strides = ((index.stride(outer), index.stride(inner)) for index in indices)
        return all(small is not None and large == small * inner.extent for large, small in strides)

    groups: list[list[Var]] = []
    for axis in slowest_first((axis for axis in axes if axis.extent != 1), x):
        if groups and can_merge(groups[-1][-1], axis):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    merged = [Var(group[-1].name, count_points(group)) for group in groups]
    values: dict[Var, IndexLike] = {}
    for axis, group in zip(merged, groups, strict=True):
        values.update(zip(group, unflatten(axis, extents(group)), strict=True))
    return _MergedAxes(merged or [Var("only", 1)], stores(specialize(body, values)))


def _with_columns(sweep: RowSweep, columns: Sequence[Var]) -> Store:
    """Returns a sweep's store in terms of `columns`, if its own have the same extents.

    A subexpression that two sweeps share then compares equal.
    """
    old = [var for var in sweep.columns if var.extent != 1]
    new = [var for var in columns if var.extent != 1]
    renamed = dict(zip(old, new, strict=True)) if extents(old) == extents(new) else {}
    store = sweep.store
    return replace(store, target=store.target.at(renamed), value=substitute(store.value, renamed))


def _is_costly(part: Expr) -> bool:
    """Says whether computing a subexpression again would take longer than storing it."""
    functions = [e.function for e in subexpressions(part) if isinstance(e, Apply)]
    return len(functions) >= FEWEST_CACHED_OPERATIONS or not CHEAP_FUNCTIONS.issuperset(functions)


class _CpuRowBlock:
    """Builds the nests that finish one block of rows.

    The constructor chooses the block, and puts each sweep's store in `pending`. `build` then turns
    those into nests, first to last. It leaves `copies` and `sums` for the caller to schedule.
    """

    def __init__(self, structure: RowStructure, loop_names: Mapping[str, str], cpu: Cpu) -> None:
        rows, sweeps = structure
        columns, first = sweeps[0]
        x = main_load(first.value, first.target)
        self.loop_names = loop_names  # of the kernel's loops, by the names of their counters
        self.lanes = cpu.lanes(x.dtype)
        self.terms = count_points(columns)  # in a row

        # Inside a fused tile, the stores also use the counters of the loops over tasks.
        all_accesses = accesses(tuple(sweep.store for sweep in sweeps))
        counters = frozenset().union(*(access.variables for access in all_accesses))
        self.task_counters = counters.difference(rows, *(sweep.columns for sweep in sweeps))

        self.pending = [_with_columns(sweep, columns) for sweep in sweeps]
        self._make_totals_scalar(sweeps)
        (*outer_rows, inner_row), self.pending = _merge_axes(rows, tuple(self.pending), x)
        x = main_load(self.pending[0].value, x)
        self.across = self._prefers_across(x, inner_row, columns)  # Each lane has its own row.

        # A block is a stretch of the innermost axis of rows.
        row_bytes = max(size_hint(self.terms), 1) * x.buffer.item_size
        most_rows = self._rows_in_block(row_bytes, size_hint(count_points(rows)), cpu)
        self.row = Var("row", min(upper_bound(inner_row.extent), most_rows))
        block = Var("block", ceil_div(inner_row.extent, self.row.extent))
        self.block_counters = [*outer_rows, block]
        position = block * self.row.extent + self.row
        self.row_exists = position < inner_row.extent
        self.pending = stores(specialize(tuple(self.pending), {inner_row: position}))
        self.can_cache_rows = self.row.extent * row_bytes <= cpu.l2

        self.body: Body = ()
        self.copies: list[str] = []  # the stages that are no reductions
        self.sums: dict[str, list[LoopId]] = {}  # the reduction loops of each accumulator

    def _make_totals_scalar(self, sweeps: Sequence[RowSweep]) -> None:
        """Drops the totals' indices, so that their strides keep no axes of rows from merging."""
        for number, (_, store) in enumerate(sweeps):
            if store.combine:
                scalar = replace(store.target.buffer, shape=())[()]
                self._replace_pending(store.target, scalar)
                self.pending[number] = replace(self.pending[number], target=scalar)

    def _prefers_across(self, x: Load, row: Var, columns: Sequence[Var]) -> bool:
        """Says whether vectors should run across the rows of `x`, rather than along them."""
        terms = size_hint(self.terms)
        wastes_lanes = terms < 2 * self.lanes and terms % self.lanes > 0
        if wastes_lanes and size_hint(row.extent) >= self.lanes:
            return True
        return bool(columns) and step(x, row) < min(step(x, column) for column in columns)

    def _rows_in_block(self, row_bytes: int, row_count: int, cpu: Cpu) -> int:
        """Returns as many rows as fill half of the L1 cache, but leaves each thread a block."""
        fitting = min(cpu.l1 // (2 * row_bytes), row_count // cpu.threads)
        if self.across:
            return max(1, min(ACCUMULATORS, fitting // self.lanes)) * self.lanes
        return max(1, min(MOST_ROWS, fitting))

    def build(self) -> Body:
        """Returns the loops over all blocks, as the stage "rows"."""
        while self.pending:
            self._cache_shared_parts()
            store = self.pending.pop(0)
            if store.combine:
                self._emit_reduction(store, store.combine)
            else:
                self._emit_copy(store.target, store.value)
        return self._nest("rows", [For(var, ()) for var in self.block_counters], *self.body)

    def _loop_id(self, stage: str, var: Var) -> LoopId:
        return LoopId(stage, self.loop_names.get(var.name, var.name))

    def _nest(self, stage: str, loops: Sequence[For], *body: Statement) -> Body:
        """Puts `body` in copies of `loops` that belong to `stage`."""
        copies = [
            For.named(self._loop_id(stage, loop.var), loop.extent, (), loop.kind, loop.reduction)
            for loop in loops
        ]
        renamed = {old.var: new.var for old, new in zip(loops, copies, strict=True)}
        return nest(copies, specialize(body, renamed))

    def _columns(self, *values: Expr) -> list[Var]:
        """Lists the counters with which `values` change along a row."""
        variables = frozenset().union(*(value.variables for value in values))
        return sorted(variables - {self.row, *self.block_counters} - self.task_counters, key=str)

    def _replace_pending(self, old: Expr, new: Expr) -> None:
        self.pending = [replace(s, value=replaced(s.value, old, new)) for s in self.pending]

    def _scratch_for(self, name: str, value: Expr, columns: Sequence[Var]) -> Load:
        """Returns an element of a new buffer, which the pending stores now read for `value`."""
        axes = [*columns, self.row] if self.across else [self.row, *columns]
        element = Buffer(name, extents(axes), value.dtype, "scratch")[*axes]
        self._replace_pending(value, element)
        return element

    def _emit_copy(self, target: Load, value: Expr) -> None:
        """Adds a nest that sets `target` to `value` throughout the block."""
        stage = target.buffer.name
        loops = [For(var, ()) for var in (self.row, *self._columns(target, value))]
        self.body += self._nest(stage, loops, Store(target, value, guard=(self.row_exists,)))
        self.copies.append(stage)

    def _needs_gather(self, part: Expr) -> bool:
        """Says whether `part` is an operand that vectors across the rows load lane by lane."""
        if not (self.across and isinstance(part, Load) and part.buffer.scope == "argument"):
            return False
        return 1 < step(part, self.row) < math.inf

    def _part_to_cache(self) -> Expr | None:
        """Finds a slow subexpression of the next store that would be evaluated repeatedly.

        Either a later store has it too, or it depends on totals and is the same for a whole row.
        """
        later = {part for store in self.pending[1:] for part in unconditional(store.value)}
        for part in unconditional(self.pending[0].value):
            if not (_is_costly(part) or self._needs_gather(part)):
                continue
            if self._columns(part):
                if self.can_cache_rows and part in later:
                    return part
            elif totals_read(part):
                return part
        return None

    def _cache_shared_parts(self) -> None:
        """Adds nests that compute each such subexpression once, into a buffer."""
        while (part := self._part_to_cache()) is not None:
            columns = slowest_first(self._columns(part), main_load(part, self.pending[0].target))
            cached = self._scratch_for(f"cached{len(self.body)}", part, columns)
            self.body += (Allocate(cached.buffer),)
            self._emit_copy(cached, part)

    def _emit_reduction(self, store: Store, combine: Combiner) -> None:
        """Adds the nests that reduce each row of the block, through a few vector accumulators."""
        name, identity = store.target.buffer.name, IDENTITY[combine]
        total = self._scratch_for(name, store.target, ())
        term = store.value
        repeats = self.terms // count_points(self._columns(term))
        if repeats != 1 and combine != "max":  # Along a broadcast's axes, the terms are the same.
            term = apply("mul" if combine == "add" else "pow", term, repeats)
        x = max(loads(term), key=lambda load: len(load.variables), default=total)
        columns, (store,) = _merge_axes(self._columns(term), (Store(total, term),), x)

        # One axis is split into turns, each of which fills all lanes of all accumulators.
        axis = self.row if self.across else columns.pop()
        longest = upper_bound(axis.extent)
        lane = Var("lane", min(self.lanes, longest))
        vector = Var("vector", min(ACCUMULATORS, ceil_div(longest, lane.extent)))
        turn = Var("turn", ceil_div(axis.extent, vector.extent * lane.extent))
        split = {axis: (turn * vector.extent + vector) * lane.extent + lane}
        inside = tuple(test.substitute(split) for test in (axis < axis.extent, self.row_exists))

        sums = Buffer(f"{name}_sums", (vector.extent, lane.extent), term.dtype, "register")
        tile = [For(vector, (), "unrolled"), For(lane, (), "vector")]
        steps = [For(var, (), reduction=True) for var in (*columns, turn)]
        # As the store's guard, `inside` would let `peel` add up the lanes past the end.
        value = select(inside, substitute(store.value, split), identity)
        update = self._nest(sums.name, steps + tile, Store(sums[vector, lane], value, combine))
        accumulate = (Allocate(sums, identity), *update)
        self.sums[sums.name] = [self._loop_id(sums.name, loop.var) for loop in steps]

        self.body += (Allocate(total.buffer, identity),)
        if self.across:  # Each lane holds the total of a row.
            write = Store(total.at(split), sums[vector, lane], guard=inside)
            self.body += (*accumulate, *self._nest(name, tile, write))
        else:  # All lanes of all accumulators hold parts of one total.
            vectors: list[Expr] = [sums[number, lane] for number in range(vector.extent)]
            write = Store(total, reduce(partial(apply, combine), vectors), combine)
            finish = self._nest(f"{name}_lanes", [For(lane, (), "vector", reduction=True)], write)
            self.body += self._nest(name, [For(self.row, ())], *accumulate, *finish)
