"""Schedules a fused reduction on a GPU, for the pass `tile`: a team of threads takes each row.

    for n, k: sum[n] += x[n, k]              for lane in thread(32):
    for n, k: y[n, k] = x[n, k] / sum[n]         for step: cached[step] = x[n, 32*step + lane]
                                      ->         for step: sum += cached[step]
                                                 sum += <that of lane + 16, 8, 4, 2 and 1>
                                                 for step: y[n, 32*step + lane] = cached[step] / sum

The lanes of a warp combine their sums by shuffles, and the warps of a longer row meet in shared
memory. Where rows lie side by side, as over the channels of an NCHW array, neighbouring threads
take neighbouring rows: they go *across* the rows. Terms are added in a fixed order.
`loop/row_sweeps.py` explains the words row, column, total and sweep.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from tinyconv.ir.dtypes import IDENTITY, ITEM_SIZE, Combiner
from tinyconv.ir.expr import Buffer, Expr, Load, apply, loads, replaced, substitute, unconditional
from tinyconv.ir.formula import counter, extents
from tinyconv.ir.index import Index, IndexLike, Var, unflatten
from tinyconv.ir.loops import Allocate, For, If, Kernel, LoopKind, Statement, Store
from tinyconv.ir.sizes import ceil_div, size_hint
from tinyconv.ir.target import LINE_BYTES, MOST_BLOCK_THREADS, SECTOR_BYTES, WARP, Gpu
from tinyconv.passes.gpu.plan import LONGEST_SUM
from tinyconv.passes.gpu.wide_accesses import is_one_access
from tinyconv.passes.loop.row_sweeps import RowStructure, count_points, find_rows, totals_read
from tinyconv.passes.loop.strides import main_load, slowest_first, step

SMALLEST_BLOCK = 128  # threads
LARGE_BLOCK = 512  # A block has more threads only if its row needs them.
BUSY_THREADS = 512  # So many keep one multiprocessor busy.
BUSY_BLOCKS = 2  # for each multiprocessor
CACHED_BYTES = 128  # One thread keeps at most so much of a row in registers.
UNROLLED_STEPS = 8  # of a row that is too long for that


def schedule_rows(kernel: Kernel, gpu: Gpu) -> Kernel:
    """Schedules a kernel that is one fused reduction."""
    structure = find_rows(kernel)
    assert structure
    return kernel.with_body((_GpuRowBlock(structure, gpu).build(),))


class _RowBlockShape(NamedTuple):
    """Says how many rows a block takes, and how many threads share each. Both are powers of 2."""

    rows: int
    team: int


def _choose_block(rows: int, steps: int, step_bytes: int, across: bool, gpu: Gpu) -> _RowBlockShape:
    """Shapes the blocks for `rows` rows, each of which takes `steps` loads of `step_bytes`."""
    # Going across, a block takes at least the rows that share a sector of memory.
    block_rows = max(SECTOR_BYTES // step_bytes, 1) if across else 1

    def overflows_registers(team: int) -> bool:
        return steps * step_bytes > team * CACHED_BYTES

    def gains_from_more(team: int) -> bool:
        leaves_device_idle = rows * team < BUSY_THREADS * gpu.processors and steps > 2 * team
        reads_part_of_a_line = team * step_bytes < LINE_BYTES and not across
        return overflows_registers(team) or leaves_device_idle or reads_part_of_a_line

    def needs_more(team: int) -> bool:
        is_inaccurate = steps > team * LONGEST_SUM
        can_grow = block_rows * team < MOST_BLOCK_THREADS
        return is_inaccurate or (overflows_registers(team) and can_grow)

    team = 1
    while team < steps and block_rows * team < LARGE_BLOCK and gains_from_more(team):
        team *= 2
    while needs_more(team):
        team *= 2
    block_rows = max(min(block_rows, MOST_BLOCK_THREADS // team), SMALLEST_BLOCK // team)

    # Going across, it takes up to a whole line's rows, as long as enough blocks are left.
    while across and block_rows * step_bytes < LINE_BYTES and block_rows * team < LARGE_BLOCK:
        if rows < 2 * block_rows * BUSY_BLOCKS * gpu.processors:
            break
        block_rows *= 2
    return _RowBlockShape(block_rows, team)


def _in_memory_order(position: IndexLike, axes: Sequence[Var], access: Load) -> dict[Var, Index]:
    """Returns each axis's value at a flat position, which counts through `access` in order."""
    order = slowest_first(axes, access)
    return dict(zip(order, unflatten(position, extents(order)), strict=True))


def _shortest_step(access: Load, axes: Sequence[Var]) -> float:
    return min((step(access, axis) for axis in axes), default=math.inf)


def _vector_width(x: Load, axes: Sequence[Var], gpu: Gpu) -> int:
    """Returns how many elements of `x` a thread loads at once along `axes`: a vector, or one."""
    length = count_points(axes)
    element = Var("element", gpu.lanes(x.dtype))
    if length % element.extent:
        return 1
    position = counter([Var("vector", length // element.extent), element])
    is_vector = is_one_access(x.at(_in_memory_order(position, axes, x)), element)
    return element.extent if is_vector else 1


def _in_loops(kind: LoopKind, counters: Sequence[Var], statement: Statement) -> Statement:
    for var in reversed(counters):
        statement = For(var, (statement,), kind)
    return statement


class _GpuRowBlock:
    """Builds the statements of one block of threads.

    A thread is (`row`, `warp`, `lane`), of which the last two count within the row's team. It walks
    along its row in `round`s of unrolled `step`s, and at each loads a vector that `element` counts.
    Going across, the elements of that vector are in different rows, and otherwise in one.
    """

    def __init__(self, structure: RowStructure, gpu: Gpu) -> None:
        rows, sweeps = structure
        columns, first = sweeps[0]
        x = main_load(first.value, first.target)
        self.across = _shortest_step(x, rows) < _shortest_step(x, columns)
        self.element = Var("element", _vector_width(x, rows if self.across else columns, gpu))
        self.vector_of_rows = [self.element] if self.across else []
        self.vector_of_columns = [] if self.across else [self.element]

        # From here on, rows and steps are counted in vectors.
        terms = count_points(columns)
        row_count = count_points(rows) // count_points(self.vector_of_rows)
        steps = terms // count_points(self.vector_of_columns)
        step_bytes = self.element.extent * ITEM_SIZE[x.dtype]
        shape = _choose_block(size_hint(row_count), steps, step_bytes, self.across, gpu)
        self._define_threads(shape, row_count)
        self._define_steps(shape, ceil_div(steps, shape.team), step_bytes)

        row = [self.block, self.row]
        column = [self.round, self.step, self.warp, self.lane]
        self.row_exists = counter(row) < row_count
        self.column_exists = counter(column) < steps
        row_values = _in_memory_order(counter(row + self.vector_of_rows), rows, x)
        position = counter(column + self.vector_of_columns)
        self.stores: list[Store] = []  # one for each sweep, in terms of the counters above
        for axes, store in sweeps:
            operand = main_load(store.value, store.target)
            values = row_values | _in_memory_order(position, axes, operand)
            value = substitute(store.value, values)
            self.stores.append(Store(store.target.at(values), value, store.combine))
        self.covers_row = [count_points(sweep.columns) == terms for sweep in sweeps]

        self.body: list[Statement] = []
        self.cached: list[Load] = []

    def _define_threads(self, shape: _RowBlockShape, row_count: int) -> None:
        """Makes the counters of the grid. Going across, one warp holds lanes of several teams."""
        self.block = Var("block", ceil_div(row_count, shape.rows))
        self.row = Var("row", shape.rows)
        most_lanes = max(WARP // shape.rows, 1) if self.across else WARP
        self.lane = Var("lane", min(shape.team, most_lanes))
        self.warp = Var("warp", shape.team // self.lane.extent)
        team = [self.warp, self.lane]
        order = [*team, self.row] if self.across else [self.row, *team]
        self.threads = [var for var in order if var.extent != 1]

    def _define_steps(self, shape: _RowBlockShape, thread_steps: int, step_bytes: int) -> None:
        """Makes the counters of one thread's walk, and works out how many values it can cache."""
        thread_bytes = thread_steps * step_bytes
        self.step = Var("step", thread_steps if thread_bytes <= CACHED_BYTES else UNROLLED_STEPS)
        self.round = Var("round", ceil_div(thread_steps, self.step.extent))
        if self.round.extent > 1:
            self.most_cached = 0
        elif shape.rows * shape.team <= LARGE_BLOCK:  # Each thread has twice the registers.
            self.most_cached = 2 * CACHED_BYTES // thread_bytes
        else:
            self.most_cached = CACHED_BYTES // thread_bytes

    def build(self) -> For:
        """Returns the loop over all blocks."""
        reductions = sum(1 for store in self.stores if store.combine)
        start = 0
        while start < reductions:
            # Reductions share a sweep and a barrier, up to one that needs a total of theirs.
            dependent = (n for n in range(start, reductions) if totals_read(self.stores[n].value))
            end = next(dependent, reductions)
            self._cache_shared_parts(start, end)
            self._emit_reductions(self.stores[start:end])
            start = end
        results = zip(self.stores[reductions:], self.covers_row[reductions:], strict=True)
        for store, covers_row in results:
            if covers_row:
                self._emit_sweep(store)
            else:
                is_first_of_team = counter([self.warp, self.lane]) < 1
                self._emit_once(replace(store, guard=(self.row_exists, is_first_of_team)))
        return For(self.block, tuple(self.body), "block")

    def _private(
        self, name: str, like: Expr, axes: Sequence[Var], fill: float | None = None
    ) -> Load:
        """Declares registers in each thread, with the dtype of `like`, and returns an element."""
        axes = [*self.threads, *axes]
        buffer = Buffer(name, extents(axes), like.dtype, "private")
        self.body.append(Allocate(buffer, fill))
        return buffer[*axes]

    def _emit_once(self, store: Store, kind: LoopKind = "vector") -> None:
        """Has each thread run a store once for each of its rows."""
        for_each_row = _in_loops(kind, self.vector_of_rows, store)
        self.body.append(_in_loops("thread", self.threads, for_each_row))

    def _emit_sweep(self, *stores: Store) -> None:
        """Has each thread run some stores for each of its elements."""
        vectors = tuple(For(self.element, (store,), "vector") for store in stores)
        guarded = If((self.row_exists, self.column_exists), vectors)
        walk = For(self.round, (For(self.step, (guarded,), "unrolled"),))
        self.body.append(_in_loops("thread", self.threads, walk))

    def _replace_in_stores(self, old: Expr, new: Expr) -> None:
        self.stores = [replace(s, value=replaced(s.value, old, new)) for s in self.stores]

    def _varies_along_row(self, part: Expr) -> bool:
        """Says whether `part` changes along the row. Totals do not, though each lane has a copy."""
        columns = {self.step, self.warp, self.lane, *self.vector_of_columns}
        return any(
            x in self.cached or (x.buffer.scope == "argument" and columns & x.variables)
            for x in loads(part)
        )

    def _part_to_cache(self, start: int, end: int) -> Expr | None:
        """Finds a subexpression that the stores from `start` to `end` share with later ones."""
        later = {part for store in self.stores[end:] for part in unconditional(store.value)}
        for store in self.stores[start:end]:
            for part in unconditional(store.value):
                if part in later and part not in self.cached and self._varies_along_row(part):
                    return part
        return None

    def _cache_shared_parts(self, start: int, end: int) -> None:
        """Computes each such subexpression once, into registers, while there are enough."""
        while len(self.cached) < self.most_cached:
            part = self._part_to_cache(start, end)
            if part is None:
                return
            cached = self._private(f"cached{len(self.cached)}", part, [self.step, self.element])
            self.cached.append(cached)
            self._emit_sweep(Store(cached, part))
            self._replace_in_stores(part, cached)

    def _emit_reductions(self, stores: Sequence[Store]) -> None:
        """Reduces within each thread, then each warp, then the team. Every thread gets the totals.

        All writes to shared memory come before the first read, so that one barrier serves them.
        """
        updates = []
        for store in stores:
            name, identity = store.target.buffer.name, IDENTITY[_combiner(store)]
            accumulator = self._private(name, store.value, [self.element], identity)
            updates.append(replace(store, target=accumulator))
        self._emit_sweep(*updates)
        warp_totals = [self._reduce_lanes(update) for update in updates]
        for store, total in zip(stores, warp_totals, strict=True):
            if self.warp.extent > 1:
                total = self._reduce_warps(store, total)
            self._replace_in_stores(store.target, total)

    def _reduce_lanes(self, update: Store) -> Load:
        """Returns a warp's total of an accumulator, in shared memory if the team has more warps."""
        accumulator, name = update.target, update.target.buffer.name
        if self.across:
            parts = [accumulator]
        else:
            parts = [accumulator.at({self.element: n}) for n in range(self.element.extent)]
        total = self._butterfly(f"{name}_lanes", parts, self.lane.extent, _combiner(update))
        if self.warp.extent == 1:
            return total
        axes = [self.warp, self.row, *self.vector_of_rows]
        shared = Buffer(f"{name}_shared", extents(axes), accumulator.dtype, "shared")
        self.body.append(Allocate(shared))
        self._emit_once(Store(shared[*axes], total, guard=(self.lane < 1,)))
        return shared[*axes]

    def _reduce_warps(self, store: Store, warp_total: Load) -> Load:
        """Returns the team's total. Every warp computes it, from all the warps' totals."""
        lanes = min(self.lane.extent, self.warp.extent)
        firsts = range(0, self.warp.extent, lanes)
        parts = [warp_total.at({self.warp: first + self.lane % lanes}) for first in firsts]
        return self._butterfly(f"{store.target.buffer.name}_warps", parts, lanes, _combiner(store))

    def _butterfly(self, name: str, parts: Sequence[Expr], lanes: int, combiner: Combiner) -> Load:
        """Combines `parts` in each thread, and then over `lanes` lanes, which all get the total.

        At each level, a lane combines its value with another lane's, and the distance halves.
        The code generator spells a read of another lane's registers as a shuffle.
        """
        combine = partial(apply, combiner)
        value: Expr = reduce(combine, parts)
        level = Var("level", lanes.bit_length())
        totals = self._private(name, value, [level, *self.vector_of_rows])
        self._emit_once(Store(totals.at({level: 0}), value))
        for number in range(1, level.extent):
            mine = totals.at({level: number - 1})
            distance = lanes >> number
            other = mine.at({self.lane: (self.lane + distance) % self.lane.extent})
            self._emit_once(Store(totals.at({level: number}), combine(mine, other)), "unrolled")
        return totals.at({level: level.extent - 1})


def _combiner(reduction: Store) -> Combiner:
    assert reduction.combine
    return reduction.combine
