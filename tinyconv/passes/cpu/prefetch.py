"""Asks for data one step before it is needed, a little in each turn of a multiply-add loop.

    for panel in range(8):                      for panel in range(8):
        for tile in range(4):                       for tile in range(4):
            for c in range(64):          ->             for c in range(64):
                <uses weight[panel, c]>                     prefetch(1/256 of weight[panel + 1])
                                                            <uses weight[panel, c]>

A processor's own prefetcher starts only once a stream is being read, so memory would idle during
the arithmetic, and the arithmetic during the reading. Three kinds of data are asked for: the next
panel of weights, the boxes of the kernel's other arguments that the next task touches, and the
lines that the present sums will be written to. Stores wait in order for any such line that
another core has read, but hints take them all at once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import dropwhile, product, takewhile

from tinyconv.ir.binding import map_sizes, symbols_in
from tinyconv.ir.dtypes import ITEM_SIZE
from tinyconv.ir.expr import CACHE_LINE, Buffer, Load, loads
from tinyconv.ir.footprint import region
from tinyconv.ir.formula import counter, extents
from tinyconv.ir.index import Index, Var, ceil_div, flatten, row_major, unflatten
from tinyconv.ir.loops import (
    Allocate,
    Body,
    For,
    Kernel,
    Let,
    Prefetch,
    Store,
    accesses,
    map_bodies,
    stores,
)
from tinyconv.ir.sizes import size_hint, substitute
from tinyconv.ir.target import Cpu
from tinyconv.passes.cpu.unroll import straight_line_stores
from tinyconv.passes.loop.even_splits import insert_lets
from tinyconv.passes.loop.tree import edit, loop_variables, loops_around, usual_stores

SUMS_FOR_EACH_LINE = 6  # a loop with fewer multiply-adds is bound by its own loads already
FEW_SWEEPS = 8  # with more, most hints would be for weights that an earlier sweep has fetched


def _spread(
    buffer: Buffer, start: Index, rows: Sequence[tuple[int, int]], run: int, turns: Sequence[Var]
) -> Body:
    """Fetch runs of elements, on a grid of (count, stride) `rows`, evenly over the `turns`."""
    counts, strides = [size_hint(count) for count, _ in rows], [stride for _, stride in rows]
    steps, run = [size_hint(var.extent) for var in turns], size_hint(run)
    for_each_run = math.prod(steps) // max(math.prod(counts), 1)
    if min(for_each_run, run, *counts) < 1:
        return ()
    # The innermost loop has no time for a division, other than by a power of two.
    if for_each_run >= steps[-1]:
        for_each_run -= for_each_run % steps[-1]
    else:
        for_each_run = 1 << (for_each_run.bit_length() - 1)
    turn, step = flatten(turns, row_major(steps)), ceil_div(run, for_each_run)
    if rows:
        start += flatten(unflatten(turn // for_each_run, counts), strides)
        turn %= for_each_run
    # Each hint of a turn walks a stretch of its own: memory serves several streams faster than one.
    hints = ceil_div(step, CACHE_LINE // ITEM_SIZE[buffer.dtype])
    step, stretch = ceil_div(step, hints), ceil_div(run, hints)
    return tuple(Prefetch(buffer, start + turn * step + n * stretch) for n in range(hints))


def _next_panel(weight: Load, around: Sequence[For]) -> Body:
    """A panel is what the innermost loops that do not move through the weights read each time."""
    inward = [loop.var for loop in around if loop.var.extent != 1][::-1]
    inside = list(takewhile(lambda var: var in weight.variables, inward))
    reusing = list(takewhile(lambda var: var not in weight.variables, inward[len(inside) :]))
    if (
        len(inside) + len(reusing) == len(inward)
        and size_hint(math.prod(extents(reusing))) <= FEW_SWEEPS
    ):
        inside, reusing = inside[:1], []  # there is one panel, so the next stretch of it will do
    outside = frozenset(inward[len(inside) + len(reusing) :])
    start, varying = weight.offset.separate(weight.variables - outside)
    if not (inside and start.terms):
        return ()
    size = (varying - varying.constant if varying.is_dynamic else varying).bounds[1] + 1
    start += varying.constant if varying.is_dynamic else 0
    return _spread(weight.buffer, start + size, [], size, (inside + reusing)[::-1])


def _next_task(
    buffers: Sequence[Buffer], around: Sequence[For], threads: int, lets: dict[For, Body]
) -> Iterator[Body]:
    """`lets` gains, for the loop over tasks, the open sizes of the next one."""
    tasks = list(takewhile(lambda loop: loop.kind == "parallel", around))
    turns = [loop.var for loop in around[len(tasks) :]]
    if not (tasks and turns):
        return
    counters = [loop.var for loop in tasks]
    task, count = counter(counters), math.prod(extents(counters))
    # A thread's last task must not take lines from the core whose share comes next.
    owner, next_owner = (((task + step) * threads - 1) // count for step in (1, 2))
    place = unflatten(task + 1 - (next_owner - owner), extents(counters))
    usual = tuple(usual_stores(tasks[-1].body))
    following, touched = dict(zip(counters, place, strict=True)), accesses(usual)
    # A task's sizes say where its boxes start and how long they are, and only the starts move.
    lengths = symbols_in(tuple(loop_variables(tasks[-1].body)))
    firsts = [s for s in tasks[-1].body if isinstance(s, Let) and s.symbol not in lengths]
    nexts = {s: replace(s.symbol, name=f"next_{s.symbol.name}") for s in firsts}
    symbols = {s.symbol: new.size for s, new in nexts.items()}
    renamed = partial(substitute, value=lambda symbol: symbols.get(symbol) or symbol.size)
    values = (map_sizes(s.value.substitute(following), renamed) for s in nexts)
    lets[tasks[-1]] = tuple(map(Let, nexts.values(), values))
    for buffer in buffers:
        used = [access for access in touched if access.buffer == buffer]
        if not used:
            continue
        starts, sizes = zip(*region(used, loop_variables(tasks[-1].body)), strict=True)
        start = flatten(starts, buffer.strides)
        if (later := map_sizes(start.substitute(following), renamed)) != start:
            last = max(axis for axis, size in enumerate(sizes) if size != buffer.shape[axis])
            rows = [
                row for row in zip(sizes[:last], buffer.strides[:last], strict=True) if row[0] != 1
            ]
            run = sizes[last] * buffer.strides[last]
            yield _spread(buffer, later, rows, run, turns)


def _claim_lines(body: Body, results: Sequence[Buffer]) -> Body:
    """Before each tile that goes from its registers to a result, ask for its lines there."""
    match body:
        case (Allocate(Buffer(scope="register")), For(reduction=True), *finish):
            hints: dict[object, Prefetch] = {}
            for store in stores(rest := tuple(finish)):
                loops, result = loops_around(rest, store) or [], store.target.buffer
                if result not in results or any(loop.kind == "serial" for loop in loops):
                    continue
                steps = (range(x.var.extent if x.kind == "unrolled" else 1) for x in loops)
                for at in product(*steps):
                    values = {loop.var: step for loop, step in zip(loops, at, strict=True)}
                    cell = store.target.offset.substitute(values)
                    line = cell.constant * result.item_size // CACHE_LINE
                    hints.setdefault((result, cell.terms, line), Prefetch(result, cell, True))
            return (*hints.values(), *body)
    return tuple(map_bodies(s, lambda inner: _claim_lines(inner, results)) for s in body)


def _hot_loops(kernel: Kernel) -> Iterator[tuple[Store, list[For]]]:
    """Each sum into registers, and the loops around it that are not straight-line code."""
    for store in usual_stores(kernel.body):
        if store.combine and store.target.buffer.scope == "register":
            inward = reversed(loops_around(kernel.body, store) or [])
            around = list(dropwhile(lambda loop: loop.kind in ("unrolled", "vector"), inward))
            if around and around[0].kind == "serial":
                yield store, around[::-1]


def prefetch(kernel: Kernel, cpu: Cpu) -> Kernel:
    if not kernel.prefetches:
        return kernel
    kernel = replace(kernel, body=_claim_lines(kernel.body, kernel.parameters))
    sums = sorted(
        _hot_loops(kernel), key=lambda hot: math.prod(size_hint(x.var.extent) for x in hot[1])
    )
    read = ((store, x) for store, _ in sums for x in loads(store.value)[1:])
    weights = {store: x for store, x in read if x.buffer in kernel.parameters}
    others = [b for b in kernel.parameters if all(b != x.buffer for x in weights.values())]
    large = [buffer for buffer in others if 2 * size_hint(buffer.bytes) > cpu.l2]
    longest = {around[0].var: store for store, around in sums}  # of each parallel loop

    changes, lets = [], dict[For, Body]()
    for store, around in sums:
        streams = [_next_panel(weights[store], around)] if store in weights else []
        if longest[around[0].var] is store:
            streams += _next_task(large, around, cpu.threads, lets)
        room = (straight_line_stores(around[-1].body) or 0) // SUMS_FOR_EACH_LINE
        hints: Body = ()
        for stream in streams:
            if len(hints + stream) <= room:
                hints += stream
        # Placed after the multiply-adds, the hints' arithmetic makes LLVM spill vectors.
        changes.append((around[-1], (replace(around[-1], body=hints + around[-1].body),)))
    kernel = edit(kernel, *changes)
    for loop, sizes in lets.items():
        kernel = insert_lets(kernel, loop.id, sizes)
    return kernel
