"""Transforms that decide where values are computed and kept.

    t = scratch(f32[66])                       for tile in range(8):
    for i in range(66): t[i] = f(i)                t = scratch(f32[10])
    for tile in range(8):          compute_at ->   for i in range(10): t[i] = f(8*tile + i)
        for i in range(8):                         for i in range(8):
            y[8*tile + i] = t[8*tile + i + 2]          y[8*tile + i] = t[i + 2] + t[i]
                            + t[8*tile + i]

Every scratch buffer is written by one nest and never changed afterwards, so that nest can move
anywhere before its readers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tinyconv.errors import ScheduleError
from tinyconv.ir.expr import Buffer, Load, Scope
from tinyconv.ir.footprint import Range, region
from tinyconv.ir.formula import extents
from tinyconv.ir.index import Guard, Index, Var, index, within
from tinyconv.ir.loops import (
    Allocate,
    Body,
    For,
    Kernel,
    Let,
    LoopId,
    Statement,
    Store,
    map_bodies,
    specialize,
    stores,
    walk,
)
from tinyconv.ir.names import Namer
from tinyconv.ir.sizes import (
    Size,
    Symbol,
    can_prove,
    ceil_div,
    is_dynamic,
    larger,
    size_hint,
    smaller,
    upper_bound,
)
from tinyconv.passes.loop.even_splits import insert_lets
from tinyconv.passes.loop.tree import (
    copy_loops,
    edit,
    find_allocation,
    find_loop,
    loop_variables,
    loops_around,
    map_loops,
    map_stores,
    nest,
    prepend,
    reads_of,
    redirect,
    single_store,
    writers_of,
)


class _Producer(NamedTuple):
    """Holds the statements that make a buffer. A result of the kernel has no allocation."""

    allocation: Allocate | None
    nest: Statement
    target: Load
    reads: list[Load]  # of the buffer, all inside the loop that it moves to; wide ones by each end


def _movable_producer(kernel: Kernel, buffer: str, site: For) -> _Producer:
    """Finds what makes a buffer, and checks that it can move into `site`."""
    is_result = any(parameter.name == buffer for parameter in kernel.parameters)
    allocation = None if is_result else find_allocation(kernel, buffer)
    around = loops_around(kernel.body, allocation) if allocation else []
    siblings = around[-1].body if around else kernel.body
    written = [(s, store) for s in siblings for store in writers_of((s,), buffer)]
    if len(written) != 1:
        raise ScheduleError(f"{buffer} must be written by one store")
    ((writer, store),) = written
    for inner in stores((writer,)):
        # A result must be written whole and once, which restricting the loops around it would undo.
        if inner is not store and inner.target.buffer.scope == "argument":
            name = inner.target.buffer.name
            raise ScheduleError(f"{buffer} must be placed before the result {name} is placed in it")
    others = tuple(statement for statement in siblings if statement is not writer)
    if loops_around(others, site) is None:
        raise ScheduleError(f"{site.id} is not in the scope of {buffer}, outside its own nest")
    reads = reads_of(site.body, buffer)
    if not reads or len(reads) != len(reads_of(others, buffer)):
        raise ScheduleError(f"{buffer} is also read outside {site.id}, or not at all")
    for load in [load for load in reads if load.width > 1]:  # These are the groups of a `Dot`.
        *leading, last = load.indices
        if last % load.width != Index(()) or load.buffer.shape[-1] % load.width:
            raise ScheduleError(f"{buffer} must be placed before its reader is tensorized")
        reads.append(load.buffer[*leading, last + load.width - 1])
    return _Producer(allocation, writer, store.target, reads)


def counted_by(indices: Sequence[Index], dim: int) -> tuple[Var, int] | None:
    """Finds the variable that alone steps through an axis, and the elements in each step."""
    match indices[dim].terms:
        case ((Var() as var, unit), *_) if sum(var in i.variables for i in indices) == 1:
            rest = indices[dim] - unit * var
            if var not in rest.variables and not is_dynamic(unit) and not within([rest], [unit]):
                return var, unit
    return None


def _with_counter(body: Body, old: Var, new: Var) -> Body:
    """Gives the loops over `old` the counter `new`, and leaves their bodies to the caller."""
    return map_loops(body, lambda loop: replace(loop, var=new) if loop.var == old else loop)


def _guard_inside(body: Body, var: Var, guard: Guard) -> Body:
    """Guards the stores in the loops over `var`. Other producers may lie outside those."""

    def visit(statement: Statement) -> Statement:
        if var.extent == 1 or (isinstance(statement, For) and statement.var == var):
            return map_stores((statement,), lambda s: replace(s, guard=s.guard + guard))[0]
        return map_bodies(statement, lambda inner: _guard_inside(inner, var, guard))

    return tuple(map(visit, body))


def _clamped(kernel: Kernel, var: Var, first: int, count: int) -> tuple[Index, int, Body]:
    """Clamps a range with dynamic bounds to the extent of `var`, so that it needs no guard.

    Returns its first step, its count, and a `Let` for each of those that changed. They get symbols
    because their products would be long, and slow to reason about.
    """
    taken = {statement.symbol.name for statement in walk(kernel.body) if isinstance(statement, Let)}
    new_name, stem = Namer(taken), var.name.replace(".", "_")
    lets: Body = ()
    start, end = (smaller(larger(bound, 0), var.extent) for bound in (first, first + count))
    length = end - start if can_prove(count >= 0) else larger(end - start, 0)
    if start != first:
        symbol = Symbol(new_name(f"{stem}_first"), size_hint(start), limits=(var.extent,))
        first = symbol.size
        lets += (Let(symbol, index(start)),)
    if length != count:
        hint = min(size_hint(count), size_hint(var.extent))  # the first task's may be all padding
        limits = max(upper_bound(count), 0), var.extent - first
        symbol = Symbol(new_name(f"{stem}_count"), hint, 0, limits)
        count = symbol.size
        lets += (Let(symbol, index(length)),)
    return index(first), count, lets


def _restricted(
    kernel: Kernel, producer: _Producer, site: For, scope: Scope
) -> tuple[Body, list[Range], Body]:
    """Restricts a producer's loops to the box that one step of `site` reads.

    Returns the new nest, the box that it writes, and the `Let`s that those two need. An axis that
    no one loop counts stays whole.
    """
    shape, box = producer.target.buffer.shape, region(producer.reads, loop_variables(site.body))
    body: Body = (producer.nest,)
    lets: Body = ()
    for dim, (start, length) in enumerate(box):
        counter = counted_by(producer.target.indices, dim)
        if length == shape[dim] or counter is None:
            box[dim] = Range(Index(()), shape[dim])
            continue
        var, unit = counter  # a box grows to whole steps, such as groups or Winograd's tiles
        first, count = start // unit, ceil_div((start % unit).bounds[1] + length, unit)
        # Only scratch can have a dynamic size, so other scopes guard their stores instead.
        can_clamp = not start.terms and scope == "scratch"
        is_clamped = can_clamp and is_dynamic(start.constant, length, var.extent)
        if is_clamped:
            first, count, bounds = _clamped(kernel, var, first.constant, count)
            lets += bounds
        step = Var(var.name, count)
        box[dim] = Range(first * unit, count * unit)
        body = specialize(_with_counter(body, var, step), {var: first + step})
        if not is_clamped and (guard := within([first + step], [var.extent])):
            body = _guard_inside(body, step, guard)
    return body, box, lets


def compute_at(kernel: Kernel, buffer: str, loop: LoopId, scope: Scope) -> Kernel:
    """In each step of `loop`, computes just the box of `buffer` that the step reads.

    A result of the kernel keeps its buffer, so the steps must read each of its elements in just
    one box.
    """
    site = find_loop(kernel, loop)
    producer = _movable_producer(kernel, buffer, site)
    body, box, lets = _restricted(kernel, producer, site, scope)
    old, allocation = producer.target.buffer, producer.allocation
    # The bounds go as far out as they can, since a box placed later may be measured from them.
    around = [*(loops_around(kernel.body, site) or []), site]
    home = next((outer for outer in around if len(outer.body) > 1), site).id
    if allocation is None:
        if not _is_partition(box, old, around):
            raise ScheduleError(f"the steps of {loop} must read each element of {buffer} once")
        kernel = edit(kernel, (producer.nest, ()), (site, (prepend(site, body),)))
        return insert_lets(kernel, home, lets)

    new = replace(old, shape=tuple(length for _, length in box), scope=scope)

    def shift(load: Load) -> Load:
        at = tuple(i - start for i, (start, _) in zip(load.indices, box, strict=True))
        return Load(new, at, load.width)

    moved = redirect((prepend(site, (Allocate(new, allocation.fill), *body)),), old, shift)
    kernel = edit(kernel, (allocation, ()), (producer.nest, ()), (site, moved))
    return insert_lets(kernel, home, lets)


def _is_partition(box: Sequence[Range], buffer: Buffer, around: Sequence[For]) -> bool:
    """Says whether each loop around lays the boxes edge to edge, along an axis of its own."""
    lets = {s.symbol: s.value for s in around[-1].body if isinstance(s, Let)}
    unused = {loop.var for loop in around if loop.extent != 1}
    for (start, length), size in zip(box, buffer.shape, strict=True):
        counters = [
            var
            for var in start.variables
            if start == length * var and var.extent == ceil_div(size, length)
        ]
        # A part from `split_evenly` has a length whose last limit is the rest of the axis.
        for symbol in length.symbols & lets.keys() if isinstance(length, Size) else ():
            if start + length // symbol.size * symbol.limits[-1] == index(size):
                counters = list(lets[symbol].variables)
        if not counters and length != size:
            return False
        unused.difference_update(counters)
    return not unused


def compute_in_step(kernel: Kernel, buffer: str, loop: LoopId, scope: Scope) -> Kernel:
    """In each step of `loop`, computes `buffer` with copies of the very loops that read it.

    Unlike `compute_at`'s, the tile need not be a box of the buffer: it can wrap round the end of a
    row. The producer's own reduction loops go outermost.
    """
    site = find_loop(kernel, loop)
    allocation, writer, target, reads = _movable_producer(kernel, buffer, site)
    old = target.buffer
    if not (allocation and all(i.variable or i == Index(()) for i in target.indices)):
        raise ScheduleError(f"the loops that write {buffer} must still be its plain axes")
    tile, reader = single_store(site.body, f"computing {buffer} in step with {loop}")
    own_loops, store = single_store((writer,), f"computing {buffer} in step with {loop}")
    if len(set(reads)) != 1 or any(step.reduction for step in tile):
        raise ScheduleError(f"each step inside {loop} must read one element of {buffer}")

    copies, renamed = copy_loops(tile, buffer)
    summed = [step for step in own_loops if step.reduction]
    replaced_names = {step.var.name for step in own_loops if not step.reduction}
    staying = {step.var.name for step in kernel.loops.values()} - replaced_names
    if shared := [var.name for var in renamed.values() if var.name in staying]:
        raise ScheduleError(f"another nest already has a loop {shared[0]}")

    new = Buffer(old.name, extents(list(renamed)), old.dtype, scope)
    at = reads[0].at(renamed).indices
    positions = {
        axis.variable: i for axis, i in zip(target.indices, at, strict=True) if axis.variable
    }
    guard = (*(condition.substitute(renamed) for condition in reader.guard), *within(at, old.shape))

    def into_tile(store: Store) -> Store:
        return Store(new[*renamed.values()], store.value, store.combine, guard + store.guard)

    body = (
        Allocate(new, allocation.fill),
        *nest([*summed, *copies], map_stores(specialize((store,), positions), into_tile)),
        *redirect(site.body, old, lambda _: new[*renamed]),
    )
    return edit(kernel, (allocation, ()), (writer, ()), (site, (site.around(body),)))
