"""Gives each row to a few threads, which do all its reductions and then write its results.

    for n, k: sum[n] += x[n, k]              for lane in thread(32):
    for n, k: y[n, k] = x[n, k] / sum[n]         for step: held[step] = x[n, 32*step + lane]
                                      ->         for step: sum += held[step]
                                                 sum += <that of lane + 16, 8, 4, 2 and 1>
                                                 for step: y[n, 32*step + lane] = held[step] / sum

The warps of a longer row meet in shared memory. Where rows lie side by side, as over the channels
of an NCHW array, neighbouring threads take neighbouring rows. Terms are added in a fixed order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

from tinyconv.ir.dtypes import IDENTITY, ITEM_SIZE
from tinyconv.ir.expr import (
    Buffer,
    Expr,
    Load,
    Scope,
    apply,
    loads,
    replaced,
    substitute,
    unconditional,
)
from tinyconv.ir.formula import counter, extents
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import Index, IndexLike, Var, ceil_div, unflatten
from tinyconv.ir.loops import (
    Allocate,
    For,
    If,
    Kernel,
    LoopKind,
    Statement,
    Store,
)
from tinyconv.ir.sizes import is_dynamic, size_hint
from tinyconv.ir.target import LINE_BYTES, MOST_BLOCK_THREADS, SECTOR_BYTES, WARP, Gpu
from tinyconv.ir.tiling import RowTiling
from tinyconv.passes.gpu.plan import LONGEST_SUM
from tinyconv.passes.gpu.wide_accesses import is_one_access
from tinyconv.passes.graph.rows import row_shape
from tinyconv.passes.loop.rows import Sweep, find_rows, totals
from tinyconv.passes.loop.strides import main_load, slowest_first, step

SMALLEST_BLOCK, LARGE_BLOCK = 128, 512  # only a row that needs them gets more threads
BUSY_THREADS = 512  # on one processor
HELD_BYTES = 128  # of a row, by one thread
SHORTEST_LONE_ROW = 16  # a thread reads a shorter one as fast on its own
BLOCK_BYTES, SPLIT_CYCLES = 40, 4000  # what one block reads in a cycle; the cost of more launches
UNROLLED_STEPS = 8  # of a row that is too long to hold


def row_tiling(network: Network, node: Node, gpu: Gpu) -> RowTiling | None:
    """None for a few huge rows, which only a split spreads over the device, or open ones."""
    if is_dynamic(*extents(network.formula(node).over)):
        return None
    x, terms, run = row_shape(network, node)
    # Rows that lie side by side share their sectors, and so their block.
    together = min(run, SECTOR_BYTES // x.item_size) * terms
    alone, spread = together * x.item_size / BLOCK_BYTES, x.bytes / gpu.memory_bytes
    fits = together <= LONGEST_SUM * MOST_BLOCK_THREADS and alone <= spread + SPLIT_CYCLES
    return RowTiling(size_hint(node.type.size), terms) if fits else None


def _digits(position: IndexLike, variables: Sequence[Var], access: Load) -> dict[Var, Index]:
    """`variables` as the digits of a position that counts in the order of memory."""
    order = slowest_first(variables, access)
    return dict(zip(order, unflatten(position, extents(order)), strict=True))


def _team(rows: int, steps: int, bytes_: int, across: bool, gpu: Gpu) -> tuple[int, int]:
    """Rows in a block and threads in a row, where one step of a thread reads `bytes_`."""
    side = max(SECTOR_BYTES // bytes_, 1) if across else 1
    size = 1
    while (
        size < steps
        and side * size < LARGE_BLOCK
        and (
            steps * bytes_ > size * HELD_BYTES
            or (rows * size < BUSY_THREADS * gpu.processors and steps > 2 * size)
            or (size * bytes_ < LINE_BYTES and not across)
        )
    ):
        size *= 2
    while steps > size * LONGEST_SUM or (
        steps * bytes_ > size * HELD_BYTES and side * size < MOST_BLOCK_THREADS
    ):
        size *= 2
    side = max(min(side, MOST_BLOCK_THREADS // size), SMALLEST_BLOCK // size)
    while (
        across
        and side * bytes_ < LINE_BYTES
        and side * size < LARGE_BLOCK
        and rows >= 4 * side * gpu.processors
    ):
        side *= 2
    return side, size


def _loops(kind: LoopKind, variables: Sequence[Var], *body: Statement) -> Statement:
    for var in reversed(variables):
        body = (For(var, body, kind),)
    return body[0]


class _Block:
    """The statements of one block. Each thread has a vector of rows or a vector of columns."""

    def __init__(self, rows: Sequence[Var], sweeps: Sequence[Sweep], gpu: Gpu) -> None:
        columns, first = sweeps[0]
        x = main_load(first.value, first.target)
        count, terms = math.prod(extents(rows)), math.prod(extents(columns))
        by_row, by_column = (
            min((step(x, v) for v in vs), default=math.inf) for vs in (rows, columns)
        )
        self.across = across = by_row < by_column
        along, length = (rows, count) if across else (columns, terms)
        self.cell = cell = Var("cell", gpu.lanes(x.dtype))
        vectors = counter([Var("vector", length // cell.extent), cell])
        if length % cell.extent or not is_one_access(x.at(_digits(vectors, along, x)), cell):
            self.cell = cell = Var("cell", 1)
        self.own, self.other = ([cell], []) if across else ([], [cell])
        count, steps = (
            count // math.prod(extents(self.own)),
            terms // math.prod(extents(self.other)),
        )

        side, size = _team(
            size_hint(count), steps, bytes_ := cell.extent * ITEM_SIZE[x.dtype], across, gpu
        )
        self.block, self.row = Var("block", ceil_div(count, side)), Var("row", side)
        self.lane = Var("lane", min(size, max(WARP // side, 1) if across else WARP))
        self.warp = Var("warp", size // self.lane.extent)
        team = [self.warp, self.lane]
        order = [*team, self.row] if across else [self.row, *team]
        self.threads = [var for var in order if var.extent != 1]
        each = ceil_div(steps, size)
        self.step = Var("step", each if each * bytes_ <= HELD_BYTES else UNROLLED_STEPS)
        self.round = Var("round", ceil_div(each, self.step.extent))
        # A quarter of the registers stays free.
        self.room = (
            0
            if self.round.extent > 1
            else (2 if side * size <= LARGE_BLOCK else 1) * HELD_BYTES // (each * bytes_)
        )

        row, column = counter([self.block, self.row]), counter([self.round, self.step, *team])
        self.exists, self.inside = row < count, column < steps
        places = _digits(counter([self.block, self.row, *self.own]), rows, x)
        at = counter([self.round, self.step, *team, *self.other])
        self.stores: list[Store] = []
        for variables, store in sweeps:
            values = places | _digits(at, variables, main_load(store.value, store.target))
            self.stores.append(
                Store(store.target.at(values), substitute(store.value, values), store.combine)
            )
        self.writes_row = [math.prod(extents(sweep.columns)) == terms for sweep in sweeps]
        self.body: list[Statement] = []
        self.held: list[Load] = []

    def new(
        self,
        name: str,
        like: Expr,
        axes: Sequence[Var],
        fill: float | None = None,
        scope: Scope = "private",
    ) -> Load:
        axes = [*self.threads, *axes] if scope == "private" else axes
        self.body.append(Allocate(buffer := Buffer(name, extents(axes), like.dtype, scope), fill))
        return buffer[*axes]

    def once(self, store: Store, kind: LoopKind = "vector") -> None:
        self.body.append(_loops("thread", self.threads, _loops(kind, self.own, store)))

    def sweep(self, *stores: Store) -> None:
        each = If((self.exists, self.inside), tuple(For(self.cell, (s,), "vector") for s in stores))
        steps = For(self.round, (For(self.step, (each,), "unrolled"),))
        self.body.append(_loops("thread", self.threads, steps))

    def swap(self, old: Expr, new: Expr) -> None:
        self.stores = [replace(s, value=replaced(s.value, old, new)) for s in self.stores]

    def hold(self, first: int, end: int) -> None:
        """Keep in registers what some sweeps share with later ones."""
        while len(self.held) < self.room:
            later = {part for store in self.stores[end:] for part in unconditional(store.value)}
            parts = (
                part for store in self.stores[first:end] for part in unconditional(store.value)
            )
            shared = (part for part in parts if part in later and part not in self.held)
            if (part := next(filter(self.varies, shared), None)) is None:
                return
            self.held.append(
                held := self.new(f"held{len(self.held)}", part, [self.step, self.cell])
            )
            self.sweep(Store(held, part))
            self.swap(part, held)

    def varies(self, part: Expr) -> bool:
        """Whether it changes along the row. Totals do not, though each lane has a copy."""
        columns = {self.step, self.warp, self.lane, *self.other}
        return any(
            x in self.held or (x.buffer.scope == "argument" and columns & x.variables)
            for x in loads(part)
        )

    def butterfly(
        self, name: str, cells: Sequence[Expr], lanes: int, combine: Callable[[Expr, Expr], Expr]
    ) -> Load:
        """`cells`, combined over each run of `lanes` lanes. All of them get the same result."""
        level, lane, value = Var("level", lanes.bit_length()), self.lane, reduce(combine, cells)
        cell = self.new(name, value, [level, *self.own])
        self.once(Store(cell.at({level: 0}), value))
        for number in range(1, level.extent):
            mine = cell.at({level: number - 1})
            other = mine.at({lane: (lane + (lanes >> number)) % lane.extent})
            self.once(Store(cell.at({level: number}), combine(mine, other)), "unrolled")
        return cell.at({level: level.extent - 1})

    def reduce(self, first: int, end: int) -> None:
        """Reductions that do not need each other share a sweep and a barrier."""
        stores, warp, lane = self.stores[first:end], self.warp, self.lane
        sums = [
            self.new(s.target.buffer.name, s.value, [self.cell], IDENTITY[s.combine or "add"])
            for s in stores
        ]
        self.sweep(*(replace(store, target=own) for store, own in zip(stores, sums, strict=True)))
        found = []
        for store, own in zip(stores, sums, strict=True):
            name, combine = own.buffer.name, partial(apply, store.combine or "add")
            apart = [own.at({self.cell: i}) for i in range(self.cell.extent)]
            cells = [own] if self.across else apart
            total = self.butterfly(f"{name}_lanes", cells, lane.extent, combine)
            if warp.extent > 1:
                shared = self.new(
                    f"{name}_shared", own, [warp, self.row, *self.own], scope="shared"
                )
                self.once(Store(shared, total, guard=(lane < 1,)))
                total = shared
            found.append((store.target, name, combine, total))
        for target, name, combine, total in found:
            if warp.extent > 1:
                lanes = min(lane.extent, warp.extent)
                cells = [total.at({warp: w + lane % lanes}) for w in range(0, warp.extent, lanes)]
                total = self.butterfly(f"{name}_warps", cells, lanes, combine)
            self.swap(target, total)

    def write(self) -> For:
        first, last = 0, sum(bool(store.combine) for store in self.stores)
        while first < last:
            end = next((n for n in range(first, last) if totals(self.stores[n].value)), last)
            self.hold(first, end)
            self.reduce(first, first := end)
        for store, writes_row in zip(self.stores[last:], self.writes_row[last:], strict=True):
            if writes_row:
                self.sweep(store)
            else:
                self.once(replace(store, guard=(self.exists, counter([self.warp, self.lane]) < 1)))
        return For(self.block, tuple(self.body), "block")


def schedule_rows(kernel: Kernel, gpu: Gpu) -> Kernel:
    found = find_rows(kernel)
    assert found
    return replace(kernel, body=(_Block(*found, gpu).write(),))
