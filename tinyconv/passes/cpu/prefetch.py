"""The CPU's `prefetch` pass: asks for data ahead of its use, a little in each turn of a sum.

    for panel in range(8):                      for panel in range(8):
        for tile in range(4):                       for tile in range(4):
            for c in range(64):          ->             for c in range(64):
                <uses weight[panel, c]>                     prefetch(1/256 of weight[panel + 1])
                                                            <uses weight[panel, c]>

A processor's own prefetcher starts only once a stream is being read, so memory would idle during
the arithmetic, and the arithmetic during the reading. Three kinds of data are asked for:

- the next *panel* of weights, which is as much of them as the inner loops read again and again;
- the boxes of the kernel's other large arguments that the thread's next task touches;
- the cache lines that the present sums will be written to. Stores wait one after another for lines
  that another core has read, but hints take them all at once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import dropwhile, product, takewhile
from typing import NamedTuple

from tinyconv.ir.binding import map_sizes, symbols_in
from tinyconv.ir.dtypes import ITEM_SIZE
from tinyconv.ir.expr import CACHE_LINE, Buffer, Load
from tinyconv.ir.footprint import region
from tinyconv.ir.formula import counter, extents
from tinyconv.ir.index import Index, Var, flatten, row_major, unflatten
from tinyconv.ir.loops import (
    Allocate,
    Body,
    For,
    Kernel,
    Let,
    LoopId,
    Prefetch,
    Store,
    accesses,
    map_bodies,
    stores,
)
from tinyconv.ir.sizes import Symbol, ceil_div, size_hint, substitute
from tinyconv.ir.target import Cpu
from tinyconv.passes.cpu.unroll import straight_line_stores
from tinyconv.passes.loop.even_splits import insert_lets
from tinyconv.passes.loop.tree import edit, loop_variables, loops_around, usual_stores

SUMS_FOR_EACH_HINT = 6  # A loop with fewer multiply-adds is bound by its own loads already.
FEW_REREADS = 8  # With more, most hints would be for weights that an earlier reading has fetched.


class _HotSum(NamedTuple):
    """Holds a sum into registers, and the loops around its straight-line code, outermost first."""

    store: Store
    loops: list[For]

    @property
    def turns(self) -> int:
        return math.prod(size_hint(loop.extent) for loop in self.loops)


class _StridedBox(NamedTuple):
    """Describes the elements to fetch: contiguous runs, whose starts may lie on a grid."""

    buffer: Buffer
    start: Index  # an offset
    run_length: int
    counts: Sequence[int] = ()  # of runs, on each axis of the grid
    strides: Sequence[int] = ()


def prefetch(kernel: Kernel, cpu: Cpu) -> Kernel:
    """Adds hints to a kernel whose schedule asks for them."""
    if not kernel.prefetches:
        return kernel
    kernel = kernel.with_body(_claim_result_lines(kernel.body, kernel.parameters))
    sums = sorted(_hot_sums(kernel), key=lambda hot: hot.turns)
    weights: dict[Store, Load] = {}
    for store, _ in sums:
        for load in store.reads[1:]:  # The first operand of a product is its input.
            if load.buffer in kernel.parameters:
                weights[store] = load
    others = [b for b in kernel.parameters if all(b != x.buffer for x in weights.values())]
    large = [buffer for buffer in others if 2 * size_hint(buffer.bytes) > cpu.l2]
    # Of the sums in one outermost loop, the longest fetches for the next task.
    longest = {loops[0].var: store for store, loops in sums}

    changes = []
    next_sizes: dict[LoopId, Body] = {}
    for store, loops in sums:
        streams = [_next_panel(weights[store], loops)] if store in weights else []
        tasks = list(takewhile(lambda loop: loop.kind == "parallel", loops))
        turns = [loop.var for loop in loops[len(tasks) :]]
        if tasks and turns and longest[loops[0].var] is store:
            next_task = _NextTask(tasks, cpu.threads)
            next_sizes[tasks[-1].id] = next_task.lets
            streams += [_spread(box, turns) for box in next_task.boxes(large)]
        changes.append((loops[-1], (_with_hints(loops[-1], streams),)))
    kernel = edit(kernel, *changes)
    for loop, lets in next_sizes.items():
        kernel = insert_lets(kernel, loop, lets)
    return kernel


def _hot_sums(kernel: Kernel) -> Iterator[_HotSum]:
    """Yields each sum into registers whose innermost real loop is serial, and so can take hints."""
    for store in usual_stores(kernel.body):
        if store.combine and store.target.buffer.scope == "register":
            outward = reversed(loops_around(kernel.body, store) or [])
            loops = list(dropwhile(lambda loop: loop.kind in ("unrolled", "vector"), outward))
            if loops and loops[0].kind == "serial":
                yield _HotSum(store, loops[::-1])


def _with_hints(loop: For, streams: Sequence[Body]) -> For:
    """Adds to a loop each of the `streams` of hints for which its arithmetic leaves time."""
    most_hints = (straight_line_stores(loop.body) or 0) // SUMS_FOR_EACH_HINT
    hints: Body = ()
    for stream in streams:
        if len(hints) + len(stream) <= most_hints:
            hints += stream
    # Placed after the multiply-adds, the hints' arithmetic makes LLVM spill vectors.
    return loop.around(hints + loop.body)


def _spread(box: _StridedBox, turns: Sequence[Var]) -> Body:
    """Returns the hints for one turn of some loops, which over all their turns fetch `box`."""
    counts = [size_hint(count) for count in box.counts]
    loop_steps = [size_hint(var.extent) for var in turns]
    run_length = size_hint(box.run_length)
    turns_per_run = math.prod(loop_steps) // max(math.prod(counts), 1)
    if min(turns_per_run, run_length, *counts) < 1:
        return ()
    # The innermost loop has no time for a division, other than by a power of two.
    if turns_per_run >= loop_steps[-1]:
        turns_per_run -= turns_per_run % loop_steps[-1]
    else:
        turns_per_run = 2 ** (turns_per_run.bit_length() - 1)

    start, turn = box.start, flatten(turns, row_major(loop_steps))
    if counts:
        start += flatten(unflatten(turn // turns_per_run, counts), box.strides)
        turn %= turns_per_run
    # Each hint of a turn walks a stretch of its own: memory serves several streams faster than one.
    elements_per_turn = ceil_div(run_length, turns_per_run)
    hints = ceil_div(elements_per_turn, CACHE_LINE // ITEM_SIZE[box.buffer.dtype])
    step, stretch = ceil_div(elements_per_turn, hints), ceil_div(run_length, hints)
    return tuple(Prefetch(box.buffer, start + turn * step + n * stretch) for n in range(hints))


def _next_panel(weight: Load, loops: Sequence[For]) -> Body:
    """Returns the hints that fetch the panel after the one that `weight` is in.

    From the inside out, some loops walk through a panel, some read it again, and the rest go on to
    other panels.
    """
    outward = [loop.var for loop in reversed(loops) if loop.extent != 1]
    walking = list(takewhile(lambda var: var in weight.variables, outward))
    rereading = list(takewhile(lambda var: var not in weight.variables, outward[len(walking) :]))
    has_one_panel = len(walking) + len(rereading) == len(outward)
    if has_one_panel and size_hint(math.prod(extents(rereading))) <= FEW_REREADS:
        walking, rereading = walking[:1], []  # What the innermost loop reads counts as a panel.
    turns = walking + rereading
    start, in_panel = weight.offset.separate(weight.variables.difference(outward[len(turns) :]))
    if not (walking and start.terms):
        return ()
    if in_panel.is_dynamic:  # Its constant may be a size that says where the task starts.
        start += in_panel.constant
        in_panel -= in_panel.constant
    size = in_panel.bounds[1] + 1
    return _spread(_StridedBox(weight.buffer, start + size, size), turns[::-1])


class _NextTask:
    """Works out what the task after the present one touches. `tasks` are the parallel loops."""

    def __init__(self, tasks: Sequence[For], threads: int) -> None:
        self.body = tasks[-1].body
        self.inner_counters = loop_variables(self.body)
        counters = [loop.var for loop in tasks]
        task, count = counter(counters), math.prod(extents(counters))
        # Each thread has a run of tasks. Its last one stays where it is, so as to take no lines
        # from the core whose run comes next.
        thread = ((task + 1) * threads - 1) // count
        next_thread = ((task + 2) * threads - 1) // count
        next_task = task + 1 - (next_thread - thread)
        self.counters = dict(zip(counters, unflatten(next_task, extents(counters)), strict=True))

        # With dynamic sizes, a task's `Let`s say where its boxes start and how long they are. The
        # next task gets starts of its own, and is taken to have the same lengths.
        lengths = symbols_in(tuple(self.inner_counters))
        starts = [s for s in self.body if isinstance(s, Let) and s.symbol not in lengths]
        self.symbols = {s.symbol: replace(s.symbol, name=f"next_{s.symbol.name}") for s in starts}
        self.lets = tuple(Let(self.symbols[s.symbol], self._advanced(s.value)) for s in starts)

    def _advanced(self, position: Index) -> Index:
        """Returns the value that an index has in the next task."""

        def next_size(symbol: Symbol) -> int:
            return self.symbols.get(symbol, symbol).size

        return map_sizes(position.substitute(self.counters), lambda n: substitute(n, next_size))

    def boxes(self, buffers: Sequence[Buffer]) -> Iterator[_StridedBox]:
        """Yields its box in each buffer, unless that is the present task's box too."""
        all_accesses = accesses(tuple(usual_stores(self.body)))
        for buffer in buffers:
            uses = [access for access in all_accesses if access.buffer == buffer]
            if not uses:
                continue
            starts, sizes = zip(*region(uses, self.inner_counters), strict=True)
            start = flatten(starts, buffer.strides)
            next_start = self._advanced(start)
            if next_start == start:
                continue
            # The box is contiguous from the last axis that it does not cover whole.
            last = max(axis for axis, size in enumerate(sizes) if size != buffer.shape[axis])
            grid = [axis for axis in range(last) if sizes[axis] != 1]
            yield _StridedBox(
                buffer,
                next_start,
                run_length=sizes[last] * buffer.strides[last],
                counts=[sizes[axis] for axis in grid],
                strides=[buffer.strides[axis] for axis in grid],
            )


def _claim_result_lines(body: Body, results: Sequence[Buffer]) -> Body:
    """Before each tile that goes from its registers to a result, asks to write its lines there."""
    match body:
        case (Allocate(Buffer(scope="register")), For(reduction=True), *epilogue):
            return _write_hints(tuple(epilogue), results) + body
    return tuple(map_bodies(s, lambda inner: _claim_result_lines(inner, results)) for s in body)


def _write_hints(epilogue: Body, results: Sequence[Buffer]) -> Body:
    """Returns one hint for each cache line of `results` that straight-line code writes."""
    hints: dict[object, Prefetch] = {}
    for store in stores(epilogue):
        buffer, loops = store.target.buffer, loops_around(epilogue, store) or []
        if buffer not in results or any(loop.kind == "serial" for loop in loops):
            continue
        counters = [loop.var for loop in loops]
        # The first lane of a vector stands for all of it.
        steps = [range(loop.extent) if loop.kind == "unrolled" else range(1) for loop in loops]
        for point in product(*steps):
            offset = store.target.offset.substitute(dict(zip(counters, point, strict=True)))
            line = offset.constant * buffer.item_size // CACHE_LINE
            hints.setdefault((buffer, offset.terms, line), Prefetch(buffer, offset, to_write=True))
    return tuple(hints.values())
