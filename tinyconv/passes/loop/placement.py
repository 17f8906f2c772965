"""Transforms that decide where values are computed and kept.

    t = scratch(f32[66])                       for band in range(8):
    for i in range(66): t[i] = f(i)                t = scratch(f32[10])
    for band in range(8):          compute_at ->   for i in range(10): t[i] = f(8*band + i)
        for i in range(8):                         for i in range(8):
            y[8*band + i] = t[8*band + i + 2]          y[8*band + i] = t[i + 2] + t[i]
                            + t[8*band + i]

Every scratch buffer is written by one nest and never changed afterwards, so that nest can move
anywhere before its readers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tinyconv.errors import ScheduleError
from tinyconv.ir.dtypes import FLOATS, IDENTITY, Narrow
from tinyconv.ir.expr import Buffer, Cast, Expr, Load, Scope, map_loads
from tinyconv.ir.formula import extents
from tinyconv.ir.index import Division, Guard, Index, Var, ceil_div, index, signed, within
from tinyconv.ir.loops import (
    Allocate,
    Body,
    For,
    Kernel,
    Let,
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
    is_dynamic,
    larger,
    room_for,
    size_hint,
    smaller,
    upper_bound,
)
from tinyconv.passes.loop.shares import define
from tinyconv.passes.loop.tree import (
    axis_of,
    edit,
    find_allocation,
    find_loop,
    loops,
    map_stores,
    nest,
    path_to,
    prepend,
    redirect,
    single_store,
)

Interval = tuple[Index, int]
"""A first index, in terms of the outer loops, and a number of cells."""


def _reads(body: Body, buffer: Buffer) -> list[Load]:
    found = (load for store in stores(body) for load in store.reads)
    return [load for load in found if load.buffer.name == buffer.name]


def _producer(kernel: Kernel, name: str, loop: For) -> tuple[Allocate | None, Statement, Load]:
    """A buffer's declaration, the nest that writes it and the cell there, if they can move."""
    is_result = any(parameter.name == name for parameter in kernel.parameters)
    allocation = None if is_result else find_allocation(kernel, name)
    around = allocation and path_to(kernel.body, allocation)
    siblings = around[-1].body if around else kernel.body
    written = [
        (statement, store.target)
        for statement in siblings
        for store in stores((statement,))
        if store.target.buffer.name == name
    ]
    if len(written) != 1:
        raise ScheduleError(f"{name} must be written by one store")
    writer, cell = written[0]
    others = tuple(statement for statement in siblings if statement is not writer)
    if path_to(others, loop) is None:
        raise ScheduleError(f"{loop.var} is not in the scope of {name}, outside its own nest")
    if len(_reads(loop.body, cell.buffer)) != len(_reads(others, cell.buffer)):
        raise ScheduleError(f"{name} is also read outside {loop.var}")
    return allocation, writer, cell


def counted_by(indices: Sequence[Index], dim: int) -> tuple[Var, int] | None:
    """The variable that alone steps through an axis, and the cells in each of its steps."""
    match indices[dim].terms:
        case ((Var() as var, unit), *_) if sum(var in i.variables for i in indices) == 1:
            rest = indices[dim] - unit * var
            if var not in rest.variables and not is_dynamic(unit) and not within([rest], [unit]):
                return var, unit
    return None


def _interval(position: Index, inner: frozenset[Var]) -> Interval:
    """The cells that an index visits while the `inner` variables take all their values."""
    start, varying = position.separate(inner)
    start, span = start + varying.constant, 0
    for atom, factor in varying.terms:
        first, count = index(atom.bounds[0]), atom.bounds[1] - atom.bounds[0] + 1
        if isinstance(atom, Division) and not atom.remainder and not atom.variables <= inner:
            dividend, cells = _interval(atom.dividend, inner)
            first, count = dividend // atom.divisor, ceil_div(cells - 1, atom.divisor) + 1
        start += (first if signed(factor) > 0 else first + (count - 1)) * factor
        span += abs(factor) * (count - 1)
    return start, span + 1


def _union(intervals: Sequence[Interval], size: int) -> Interval:
    if len({start.terms for start, _ in intervals}) != 1:
        return Index(), size
    first = Index(intervals[0][0].terms, smaller(*(start.constant for start, _ in intervals)))
    cells = larger(*(start.constant + count for start, count in intervals)) - first.constant
    is_whole = can_prove(cells >= size) or is_dynamic(room_for(cells))
    return (Index(), size) if is_whole else (first, cells)


def box(touched: Sequence[Load], body: Body) -> list[Interval]:
    """For each axis of a buffer, the cells that some accesses to it in `body` visit."""
    inner = frozenset(statement.var for statement in walk(body) if isinstance(statement, For))
    return [
        _union([_interval(access.indices[axis], inner) for access in touched], size)
        for axis, size in enumerate(touched[0].buffer.shape)
    ]


def _resize(statement: Statement, new: dict[Var, Var]) -> Statement:
    if isinstance(statement, For):
        statement = replace(statement, var=new.get(statement.var, statement.var))
    return map_bodies(statement, lambda body: tuple(_resize(inner, new) for inner in body))


def _guard_inside(body: Body, var: Var, guard: Guard) -> Body:
    """Guard the stores in the loops over `var`; other producers may lie outside those."""

    def visit(statement: Statement) -> Statement:
        if var.extent == 1 or (isinstance(statement, For) and statement.var == var):
            return map_stores((statement,), lambda s: replace(s, guard=s.guard + guard))[0]
        return map_bodies(statement, lambda inner: tuple(map(visit, inner)))

    return tuple(map(visit, body))


def _cut(kernel: Kernel, var: Var, first: int, count: int) -> tuple[Index, int, Body]:
    """The part of a stretch of open bounds that lies on an axis, and so needs no guard.

    Bounds that change get symbols, since their products would be long and slow to reason about.
    """
    taken = (s.symbol.name for s in walk(kernel.body) if isinstance(s, Let))
    new_name, stem, lets = Namer(set(taken)), var.name.replace(".", "_"), list[Statement]()
    start, end = (smaller(larger(bound, 0), var.extent) for bound in (first, first + count))
    cells = end - start if can_prove(count >= 0) else larger(end - start, 0)
    if start != first:
        symbol = Symbol(new_name(f"{stem}_first"), size_hint(start), limits=(var.extent,))
        first = symbol.size
        lets.append(Let(symbol, index(start)))
    if cells != count:
        usual = min(size_hint(count), size_hint(var.extent))  # the first task's may be all padding
        limits = max(upper_bound(count), 0), var.extent - first
        symbol = Symbol(new_name(f"{stem}_count"), usual, 0, limits)
        count = symbol.size
        lets.append(Let(symbol, index(cells)))
    return index(first), count, tuple(lets)


def compute_at(kernel: Kernel, buffer: str, loop: str, scope: Scope = "scratch") -> Kernel:
    """In each step of `loop`, compute just the box of `buffer` that the step reads.

    It keeps whole any axis that no one loop counts. A result of the kernel keeps its buffer,
    so the steps must read each of its cells in just one box.
    """
    site = find_loop(kernel, loop)
    allocation, writer, cell = _producer(kernel, buffer, site)
    old = cell.buffer
    region = box(_reads(site.body, old), site.body)
    producer: Body = (writer,)
    lets: Body = ()
    for dim, (start, cells) in enumerate(region):
        if cells == old.shape[dim] or (counter := counted_by(cell.indices, dim)) is None:
            region[dim] = Index(), old.shape[dim]
            continue
        var, unit = counter  # a box grows to whole steps, such as groups or Winograd's tiles
        first, count = start // unit, ceil_div((start % unit).bounds[1] + cells, unit)
        is_known = not start.terms and scope == "scratch"  # the others' sizes must stay fixed
        if is_cut := is_known and is_dynamic(start.constant, cells, var.extent):
            first, count, named = _cut(kernel, var, first.constant, count)
            lets += named
        steps = Var(var.name, count)
        region[dim], position = (first * unit, count * unit), first + steps
        producer = specialize(tuple(_resize(s, {var: steps}) for s in producer), {var: position})
        if not is_cut:
            producer = _guard_inside(producer, steps, within([position], [var.extent]))

    # A box that is placed later, further out, may be measured from these bounds.
    around = [*(path_to(kernel.body, site) or []), site]
    home = next((outer for outer in around if len(outer.body) > 1), site).var.name
    if not allocation:
        if not _is_partition(region, old, around):
            raise ScheduleError(f"the steps of {loop} must read each cell of {buffer} once")
        return define(edit(kernel, (writer, ()), (site, (prepend(site, producer),))), home, lets)
    new = replace(old, shape=tuple(cells for _, cells in region), scope=scope)

    def shift(load: Load) -> Load:
        return new[tuple(i - start for i, (start, _) in zip(load.indices, region, strict=True))]

    moved = prepend(site, (Allocate(new, allocation.fill), *producer))
    kernel = edit(kernel, (allocation, ()), (writer, ()), (site, redirect((moved,), old, shift)))
    return define(kernel, home, lets)


def _is_partition(region: Sequence[Interval], buffer: Buffer, around: Sequence[For]) -> bool:
    """Whether each loop around lays the boxes edge to edge along an axis of its own."""
    lets = {s.symbol: s.value for s in around[-1].body if isinstance(s, Let)}
    counters = {loop.var for loop in around if loop.var.extent != 1}
    for (start, cells), size in zip(region, buffer.shape, strict=True):
        own = [var for var in start.variables if start == cells * var]
        own = [var for var in own if var.extent == ceil_div(size, cells)]
        for length in cells.symbols & lets.keys() if isinstance(cells, Size) else ():
            if start + cells // length.size * length.limits[-1] == index(size):  # see `share`
                own = list(lets[length].variables)
        if not own and cells != size:
            return False
        counters.difference_update(own)
    return not counters


def copy_loops(originals: Sequence[For], owner: str) -> tuple[list[For], dict[Var, Var]]:
    """Loops like `originals` for another nest, and each old variable's new one."""
    renamed = {
        loop.var: Var(f"{owner}.{axis_of(loop.var.name)}", loop.var.extent) for loop in originals
    }
    if len({var.name for var in renamed.values()}) < len(renamed):
        raise ScheduleError(f"the loops of {owner} would share a name")
    return [replace(loop, var=renamed[loop.var]) for loop in originals], renamed


def compute_in_step(
    kernel: Kernel, buffer: str, loop: str, scope: Scope = "register", unread_too: bool = False
) -> Kernel:
    """In each step of `loop`, compute `buffer` in registers, with the very loops that read it.

    The tile need not be a box of the buffer: it can wrap round the end of a row. The producer's
    own reduction loops go outermost. With `unread_too`, it ignores the reader's guard.
    """
    site = find_loop(kernel, loop)
    allocation, writer, cell = _producer(kernel, buffer, site)
    old, written = cell.buffer, cell.indices
    if not (allocation and all(i.variable or i == Index() for i in written)):
        raise ScheduleError(f"the loops that write {buffer} must still be its plain axes")
    tile, reader = single_store(site.body, f"computing {buffer} in step with {loop}")
    own, store = single_store((writer,), f"computing {buffer} in step with {loop}")
    reads = set(_reads(site.body, old))
    if len(reads) != 1 or any(step.reduction for step in tile):
        raise ScheduleError(f"each step inside {loop} must read one element of {buffer}")

    copies, renamed = copy_loops(tile, buffer)
    staying = loops(kernel).keys() - {step.var.name for step in own if not step.reduction}
    if shared := [var.name for var in renamed.values() if var.name in staying]:
        raise ScheduleError(f"another nest already has a loop {shared[0]}")
    new = Buffer(old.name, extents(list(renamed)), old.dtype, scope)
    at = reads.pop().at(renamed).indices
    positions = {var: i for axis, i in zip(written, at, strict=True) if (var := axis.variable)}
    wanted = () if unread_too else tuple(c.substitute(renamed) for c in reader.guard)
    guard = (*wanted, *within(at, old.shape))
    producer = specialize((store,), positions)
    producer = map_stores(
        producer, lambda s: Store(new[*renamed.values()], s.value, s.combine, guard + s.guard)
    )
    body = (
        Allocate(new, allocation.fill),
        *nest([*(step for step in own if step.reduction), *copies], producer),
        *redirect(site.body, old, lambda _: new[*renamed]),
    )
    return edit(kernel, (allocation, ()), (writer, ()), (site, (replace(site, body=body),)))


def cache_write(
    kernel: Kernel, loop: str, name: str, scope: Scope = "register", apart: str = ""
) -> Kernel:
    """Reduce `loop` and all inside it into a new buffer `name`, then merge that into the target.

    Each step of the reduction loop `apart` gets a total of its own, and the merge adds those up.
    """
    site = find_loop(kernel, loop)
    chain, store = single_store((site,), f"accumulating {loop} locally")
    if not store.combine:
        raise ScheduleError(f"{loop} is not part of a reduction")
    spatial = [step for step in chain if not step.reduction or step.var.name == apart]
    summed = frozenset(step.var for step in chain if step.reduction)
    copies, renamed = copy_loops(spatial, name)
    local = Buffer(name, extents(list(renamed)), store.value.dtype, scope)
    chain = [replace(step, reduction=False) if step.var in renamed else step for step in chain]
    update = nest(chain, (replace(store, target=local[*renamed]),))

    # Where no reduction is left outside, the total is final and the target needs no initial fill.
    allocation = find_allocation(kernel, store.target.buffer.name)
    around = path_to(kernel.body, site) or []
    between = around[len(path_to(kernel.body, allocation) or []) :]
    final = not any(step.reduction for step in between + copies)
    guard = (c.substitute(renamed) for c in store.guard if c.slack.variables.isdisjoint(summed))
    combine = None if final else store.combine
    merge = Store(store.target.at(renamed), local[*renamed.values()], combine, tuple(guard))
    body = (Allocate(local, IDENTITY[store.combine]), *update, *nest(copies, (merge,)))
    declaration = Allocate(allocation.buffer) if final else allocation
    return edit(kernel, (site, body), (allocation, (declaration,)))


def sum_widely(kernel: Kernel, buffer: str) -> Kernel:
    """Keep a total in float64, so that any number of parts can be added to it in turn."""
    allocation = find_allocation(kernel, buffer)
    old, new = allocation.buffer, replace(allocation.buffer, dtype="float64")
    if old.dtype not in FLOATS:
        return kernel

    def read(load: Load) -> Expr:
        return Cast(replace(load, buffer=new), old.dtype) if load.buffer == old else load

    def widen(store: Store) -> Store:
        target, value = store.target, map_loads(store.value, read)
        if target.buffer == old:
            target, value = replace(target, buffer=new), Cast(value, new.dtype)
        return replace(store, target=target, value=value)

    kernel = edit(kernel, (allocation, (replace(allocation, buffer=new),)))
    return replace(kernel, body=map_stores(kernel.body, widen))


def skew(kernel: Kernel, buffer: str, axis: int) -> Kernel:
    """Leave a cache line between the steps of one axis, to spread them over the cache's sets."""
    return respace(kernel, replace(find_allocation(kernel, buffer).buffer, skew=axis))


def swizzle(kernel: Kernel, buffer: str) -> Kernel:
    """Permute the 16-byte pieces of each row, so that a column is spread over the banks."""
    return respace(kernel, replace(find_allocation(kernel, buffer).buffer, swizzled=True))


def narrow(kernel: Kernel, buffer: str, storage: Narrow | None) -> Kernel:
    """Keep a buffer in a format to which all its readers round anyway."""
    return respace(kernel, replace(find_allocation(kernel, buffer).buffer, storage=storage))


def respace(kernel: Kernel, new: Buffer) -> Kernel:
    allocation = find_allocation(kernel, new.name)
    kernel = edit(kernel, (allocation, (replace(allocation, buffer=new),)))
    return replace(kernel, body=redirect(kernel.body, new, lambda load: replace(load, buffer=new)))
