"""Finishes a few rows at a time, while the cache holds them: their reductions, then their results.

    for n, k: sum[n] += exp(x[n, k])           for block in parallel(8):
    for n, k: y[n, k] = exp(x[n, k]) / sum[n]      for row, k: held[row, k] = exp(x[.., k])
                                        ->         for row: <sum[row] += held[row, k], in vectors>
                                                   for row, k: y[.., k] = held[row, k] / sum[row]

Vectors run along the rows or, where those lie side by side or are very short, across them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce

from tinyconv.ir.contraction import Contraction
from tinyconv.ir.dtypes import IDENTITY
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
from tinyconv.ir.formula import Formula, extents
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import IndexLike, Var, ceil_div, unflatten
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
from tinyconv.ir.sizes import is_dynamic, size_hint, upper_bound
from tinyconv.ir.target import Cpu
from tinyconv.ir.tiling import RowTiling
from tinyconv.passes.cpu.copies import schedule_copy, spread_over_threads
from tinyconv.passes.cpu.long_sums import (
    MOST_PARTIAL_SUMS,
    count_steps,
    cut_dynamic_sum,
    cut_sum,
    widen_dynamic_sum,
)
from tinyconv.passes.graph.fusion import is_reduction
from tinyconv.passes.graph.rewriter import Rewriter, rewrite
from tinyconv.passes.graph.rows import row_shape
from tinyconv.passes.loop.rows import Sweep, find_rows, totals, with_plain_totals
from tinyconv.passes.loop.schedule import Schedule
from tinyconv.passes.loop.strides import main_load, slowest_first, step
from tinyconv.passes.loop.tree import conditions, edit, loops_around, nest, perfect_nest, redirect

ACCUMULATORS = 4  # vectors, which hide the latency of adding
MOST_ROWS = 16
LEAST_DIVIDED_PLANE, LEAST_LINE = 100, 16
LONGEST_STRIDED_ROW, MOST_STRIDED_BYTES = 1024, 512 << 10  # either keeps a block in the cache
FEWEST_HELD_OPERATIONS = 3  # fewer sums and products are done again


def row_tiling(network: Network, node: Node, cpu: Cpu) -> RowTiling | None:
    """None for the planes of a large channels-last image, which are best read all together, and
    for a few huge rows, which would leave threads idle.
    """
    x, terms, run = row_shape(network, node)
    is_near = run == 1 or terms <= LONGEST_STRIDED_ROW or x.bytes <= MOST_STRIDED_BYTES
    is_spread = (rows := size_hint(node.type.size)) >= cpu.threads or terms * x.item_size <= cpu.l2
    is_rows = Contraction(network.formula(node)).is_over_rows
    return RowTiling(rows, terms) if is_rows and is_near and is_spread else None


def _in_parts(rewriter: Rewriter, node: Node, foreseen: Network) -> Node | None:
    if not _is_lone_sum(foreseen, node):
        return None
    formula, (_, terms, run) = rewriter.open(node), row_shape(foreseen, node)
    long = [axis for axis in formula.over if axis.extent != 1]
    indices = Contraction(formula).input.indices
    dims = [dim for dim, position in enumerate(indices) if position.variable in long]
    if run > 1 and len(long) > 1:
        if terms < LEAST_DIVIDED_PLANE:
            return None
        is_wide = size_hint(long[-1].extent) >= LEAST_LINE
        parts, value = long[: len(long) - 1 if is_wide and 0 in dims else 1], formula.value
        over = tuple(axis for axis in formula.over if axis not in parts)
    else:
        along = next((i.variable for i in indices[-1:]), None)
        if along is None or along not in formula.over:
            return None
        counts = (
            n for n in (32, 16, 8) if along.extent % n == 0 and size_hint(along.extent) >= 4 * n
        )
        if (count := next(counts, None)) is None:
            return None
        part, turn = Var("lane", count), Var(along.name, along.extent // count)
        over = tuple(turn if axis == along else axis for axis in formula.over)
        parts, value = [part], substitute(formula.value, {along: count * turn + part})
    sums = rewriter.compute(
        "reduce", Formula((*formula.axes, *parts), value, over, formula.combine)
    )
    rest = replace(formula, value=rewriter.read(sums, "x")[*formula.axes, *parts], over=(*parts,))
    return rewriter.redefine(node, rest)


def _is_lone_sum(network: Network, node: Node) -> bool:
    is_free = is_reduction(node) and not node.tiling
    return is_free and Contraction(network.formula(node)).is_over_rows


def reduce_in_parts(network: Network, foresee: Callable[[Network], Network]) -> Network:
    """Gives a long reduction outside any kernel of rows two steps.

    A channels-last plane goes line by line, so that the layer which makes a line can add it up.
    Any other long last axis goes in interleaved parts, which fill vectors.
    """
    if not any(_is_lone_sum(network, node) for node in network.nodes):
        return network
    return rewrite(network, partial(_in_parts, foreseen=foresee(network)))


def _merged(variables: Sequence[Var], body: list[Store], x: Load) -> tuple[list[Var], list[Store]]:
    """Loops in the order in which `x` lies, as few as all of the operands' strides allow."""
    operands = [access.offset for access in accesses(tuple(body))]
    tested = [condition.slack for store in body for condition in conditions(store)]

    def continues(outer: Var, inner: Var) -> bool:
        steps = ((offset.stride(outer), offset.stride(inner)) for offset in operands + tested)
        return all(small is not None and large == small * inner.extent for large, small in steps)

    runs: list[list[Var]] = []
    for var in slowest_first((var for var in variables if var.extent != 1), x):
        if not (runs and continues(runs[-1][-1], var)):
            runs.append([])
        runs[-1].append(var)
    joined = [Var(run[-1].name, math.prod(extents(run))) for run in runs]
    values: dict[Var, IndexLike] = {}
    for var, run in zip(joined, runs, strict=True):
        values.update(zip(run, unflatten(var, extents(run)), strict=True))
    return joined or [Var("only", 1)], stores(specialize(tuple(body), values))


def _with_columns(sweep: Sweep, columns: Sequence[Var]) -> Store:
    """A sweep's store over the first one's columns if they match, so that like parts are equal."""
    own, others = ([var for var in some if var.extent != 1] for some in (sweep.columns, columns))
    same = dict(zip(own, others, strict=True)) if extents(own) == extents(others) else {}
    store = sweep.store
    return replace(store, target=store.target.at(same), value=substitute(store.value, same))


def _is_costly(part: Expr) -> bool:
    functions = [e.function for e in subexpressions(part) if isinstance(e, Apply)]
    return len(functions) >= FEWEST_HELD_OPERATIONS or not {"add", "sub", "mul"} >= {*functions}


class _Block:
    """The nests that finish one block of rows."""

    def __init__(
        self, rows: Sequence[Var], sweeps: Sequence[Sweep], names: Mapping[str, str], cpu: Cpu
    ) -> None:
        self.names = names  # of the kernel's loops, by the names of their counters
        columns, first = sweeps[0]
        x, terms = main_load(first.value, first.target), math.prod(extents(columns))
        lanes = cpu.lanes(x.dtype)
        self.lanes, self.terms, terms = lanes, terms, size_hint(terms)
        used = frozenset().union(*(a.variables for _, s in sweeps for a in accesses((s,))))
        self.tasks = used.difference(rows, *(sweep.columns for sweep in sweeps))  # if in a band
        # A total is named by its buffer alone, so that its strides keep no rows from merging.
        self.stores = [_with_columns(sweep, columns) for sweep in sweeps]
        for number, (_, store) in enumerate(sweeps):
            if store.combine:
                self.swap(store.target, cell := replace(store.target.buffer, shape=())[()])
                self.stores[number] = replace(self.stores[number], target=cell)
        (*outer, inner), self.stores = _merged(rows, self.stores, x)
        x = main_load(self.stores[0].value, x)
        is_short = terms < 2 * lanes and terms % lanes > 0 and lanes <= size_hint(inner.extent)
        self.across = is_short or step(x, inner) < min(step(x, var) for var in columns or [inner])

        unit = lanes if self.across else 1
        row_bytes = terms * x.buffer.item_size
        fitting = min(cpu.l1 // (2 * row_bytes), size_hint(math.prod(extents(rows))) // cpu.threads)
        units = max(1, min(ACCUMULATORS if self.across else MOST_ROWS, fitting // unit))
        self.row = Var("row", min(upper_bound(inner.extent), units * unit))
        block = Var("block", ceil_div(inner.extent, self.row.extent))
        self.blocks = [*outer, block]
        self.exists = (place := block * self.row.extent + self.row) < inner.extent
        self.stores = stores(specialize(tuple(self.stores), {inner: place}))
        self.can_hold = self.row.extent * row_bytes <= cpu.l2
        self.body: Body = ()
        self.copies: list[str] = []
        self.sums: list[tuple[str, list[LoopId]]] = []

    def loop_of(self, stage: str, var: Var) -> LoopId:
        return LoopId(stage, self.names.get(var.name, var.name))

    def owned(self, stage: str, loops: Sequence[For], *body: Statement) -> Body:
        """Puts `body` in loops like these, but of `stage`."""
        copies = [
            For.named(self.loop_of(stage, x.var), x.extent, (), x.kind, x.reduction) for x in loops
        ]
        renamed = {old.var: new.var for old, new in zip(loops, copies, strict=True)}
        return nest(copies, specialize(body, renamed))

    def columns(self, *values: Expr) -> list[Var]:
        variables = frozenset().union(*(value.variables for value in values))
        return sorted(variables - {self.row, *self.blocks} - self.tasks, key=str)

    def new(self, name: str, like: Expr, columns: Sequence[Var]) -> Load:
        """Scratch, which takes the place of `like` in the stores that are still to come."""
        axes = [*columns, self.row] if self.across else [self.row, *columns]
        cell = Buffer(name, extents(axes), like.dtype, "scratch")[*axes]
        self.swap(like, cell)
        return cell

    def swap(self, old: Expr, new: Expr) -> None:
        self.stores = [replace(s, value=replaced(s.value, old, new)) for s in self.stores]

    def copy(self, target: Load, value: Expr) -> None:
        owner = target.buffer.name
        loops = [For(var, ()) for var in (self.row, *self.columns(target, value))]
        self.body += self.owned(owner, loops, Store(target, value, guard=(self.exists,)))
        self.copies.append(owner)

    def is_scattered(self, part: Expr) -> bool:
        """Whether it is an operand of which vectors across the rows would gather every lane."""
        is_operand = isinstance(part, Load) and part.buffer.scope == "argument"
        return self.across and is_operand and 1 < step(loads(part)[0], self.row) < math.inf

    def hold(self) -> None:
        """Compute once what the next store shares with later ones, or has for a whole row."""
        while True:
            later = {part for store in self.stores[1:] for part in unconditional(store.value)}
            wanted = (
                part
                for part in unconditional(self.stores[0].value)
                if _is_costly(part) or self.is_scattered(part)
                if (self.can_hold and part in later if self.columns(part) else totals(part))
            )
            if (part := next(wanted, None)) is None:
                return
            columns = slowest_first(self.columns(part), main_load(part, self.stores[0].target))
            held = self.new(f"held{len(self.body)}", part, columns)
            self.body += (Allocate(held.buffer),)
            self.copy(held, part)

    def reduce(self, store: Store) -> None:
        combine = store.combine
        assert combine
        name, identity = store.target.buffer.name, IDENTITY[combine]
        total, term, row = self.new(name, store.target, ()), store.value, self.row
        # Along an axis of a broadcast, the terms are all the same.
        repeats = self.terms // math.prod(extents(self.columns(term)))
        term = term * repeats if repeats != 1 and combine == "add" else term
        x = max(loads(term), key=lambda load: len(load.variables), default=total)
        over, (store,) = _merged(self.columns(term), [Store(total, term)], x)
        along = row if self.across else over.pop()
        lane = Var("lane", min(self.lanes, upper_bound(along.extent)))
        vector = Var("vector", min(ACCUMULATORS, ceil_div(upper_bound(along.extent), lane.extent)))
        turn = Var("turn", ceil_div(along.extent, vector.extent * lane.extent))
        at = {along: (turn * vector.extent + vector) * lane.extent + lane}
        inside = [test.substitute(at) for test in (along < along.extent, self.exists)]
        sums = Buffer(f"{name}_sums", (vector.extent, lane.extent), term.dtype, "register")
        tile = [For(vector, (), "unrolled"), For(lane, (), "vector")]
        steps = [For(var, (), reduction=True) for var in (*over, turn)]
        # As a guard, the test would let `peel` add up the lanes past the end.
        value = select(inside, substitute(store.value, at), identity)
        add = self.owned(sums.name, steps + tile, Store(sums[vector, lane], value, combine))
        self.sums.append((sums.name, [self.loop_of(sums.name, s.var) for s in steps]))
        if self.across:
            last = Store(total.at(at), sums[vector, lane], guard=tuple(inside))
            each = (Allocate(sums, identity), *add, *self.owned(name, tile, last))
        else:
            cells: list[Expr] = [sums[number, lane] for number in range(vector.extent)]
            last = Store(total, reduce(partial(apply, combine), cells), combine)
            lanes = self.owned(f"{name}_lanes", [replace(tile[1], reduction=True)], last)
            each = self.owned(name, [For(row, ())], Allocate(sums, identity), *add, *lanes)
        self.body += (Allocate(total.buffer, identity), *each)


def _in_blocks(schedule: Schedule, total: str, over: list[LoopId]) -> Schedule:
    """Adds up a long row in blocks, which keeps it accurate."""
    if is_dynamic(count_steps(schedule, over)):
        schedule, blocks, terms = cut_dynamic_sum(schedule, over, MOST_PARTIAL_SUMS)
        return widen_dynamic_sum(schedule.cache_write(terms[0], "0"), blocks, total)
    levels: list[LoopId] = []
    while count_steps(schedule, over) > MOST_PARTIAL_SUMS:
        schedule, over, terms = cut_sum(schedule, over, MOST_PARTIAL_SUMS, str(len(levels)))
        levels.insert(0, terms[0])
    for number, loop in enumerate(levels):
        schedule = schedule.cache_write(loop, str(number))
    return schedule


def schedule_rows(kernel: Kernel, cpu: Cpu) -> Kernel:
    """Schedules a kernel that is one fused reduction."""
    kernel = with_plain_totals(kernel)
    structure = find_rows(kernel)
    assert structure
    block = _Block(*structure, {x.var.name: x.id.name for x in kernel.loops.values()}, cpu)
    while block.stores:
        block.hold()
        store = block.stores.pop(0)
        if store.combine:
            block.reduce(store)
        else:
            block.copy(store.target, store.value)
    body = block.owned("rows", [For(var, ()) for var in block.blocks], *block.body)
    schedule = Schedule.of(kernel.with_body(body))
    for total, over in block.sums:
        schedule = _in_blocks(schedule, total, over)
    for stage in block.copies:
        schedule = schedule_copy(schedule, stage, block.lanes)
    return spread_over_threads(schedule, "rows", cpu.threads).kernel


def _is_textbook(loop: For) -> bool:
    """Says whether a nest has only plain loops, around one store with no guard."""
    loops, (store, *others) = perfect_nest((loop,))
    is_plain = all(inner.kind == "serial" for inner in loops)
    return is_plain and not others and isinstance(store, Store) and not store.guard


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
    nests = [s for s in siblings if isinstance(s, For) and s.id.stage in stages]
    if (len(declarations), len(nests)) != (len(plan.stages), len(stages)):
        return kernel
    body: Body = tuple(nests)
    tiles = {access.buffer for access in accesses(body) if access.buffer.name not in plan.stages}

    def rebound(body: Body, buffer: Buffer) -> Body:
        return redirect(body, buffer, lambda access: replace(access, buffer=buffer))

    body = reduce(rebound, (replace(tile, scope="argument") for tile in tiles), body)
    alone = replace(kernel, body=body, plans=(plan,))
    if not (all(map(_is_textbook, nests)) and find_rows(alone)):
        return kernel
    body = reduce(rebound, tiles, schedule_rows(alone, replace(cpu, threads=1)).body)
    gone: Body = (*declarations, *nests[:-1])
    return edit(kernel, *((statement, ()) for statement in gone), (nests[-1], body))
