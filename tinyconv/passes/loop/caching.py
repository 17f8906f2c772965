"""Transforms that add a small buffer to a nest: for an operand, or for part of a sum.

    for i in range(4):                              a_held = register(f32[8])
        for j in range(8):         cache_read ->    for j in range(8): a_held[j] = a[j]
            y[i, j] += a[j] * b[i]                  for i in range(4):
                                                        for j in range(8): y[i, j] += a_held[j] * ..

`cache_write` does the same for the target of a sum, and `rfactor` gives a sum several totals. They
are Halide's and TVM's transforms of those names.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from tinyconv.errors import ScheduleError
from tinyconv.ir.dtypes import FLOATS, IDENTITY
from tinyconv.ir.expr import (
    Buffer,
    Convert,
    Expr,
    Load,
    Scope,
    apply,
    loads,
    map_loads,
    replaced,
    rounds,
    select,
    substitute,
    unconditional,
)
from tinyconv.ir.formula import extents
from tinyconv.ir.index import within
from tinyconv.ir.loops import Allocate, Kernel, LoopId, Store
from tinyconv.ir.sizes import is_dynamic
from tinyconv.passes.loop.tree import (
    copy_loops,
    edit,
    find_allocation,
    find_loop,
    loops_around,
    map_stores,
    nest,
    single_store,
    writers_of,
)

MOST_TOTALS = 256  # that `rfactor` makes, since each reader spells out their sum


def _first_read(store: Store, buffer: str) -> Expr:
    """Finds the first element of `buffer` that a store reads whatever its guards say.

    Where a sum rounds that element, the rounding comes with it.
    """
    for part in unconditional(store.value):
        load = part.children[0] if store.combine and rounds(part) else part
        if isinstance(load, Load) and load.buffer.name == buffer and load.width == 1:
            return part
    raise ScheduleError(f"the store to {store.target.buffer.name} has no plain read of {buffer}")


def cache_read(kernel: Kernel, buffer: str, loop: LoopId, name: str, scope: Scope) -> Kernel:
    """Before `loop`, copies what all its steps read of `buffer` into a new buffer `name`."""
    site = find_loop(kernel, loop)
    chain, store = single_store((site,), f"caching {buffer}")
    operand = _first_read(store, buffer)
    used = [replace(step, reduction=False) for step in chain if step.var in operand.variables]
    copies, renamed = copy_loops(used, name)
    cache = Buffer(name, extents(list(renamed)), operand.dtype, scope)
    value = substitute(operand, renamed)
    (load,) = loads(value)
    fill = Store(cache[*renamed.values()], value, guard=within(load.indices, load.buffer.shape))
    use = replace(store, value=replaced(store.value, operand, cache[*renamed]))
    return edit(kernel, (site, (Allocate(cache), *nest(copies, (fill,)), *nest(chain, (use,)))))


def cache_write(
    kernel: Kernel, loop: LoopId, name: str, scope: Scope, factored: LoopId | None = None
) -> Kernel:
    """Sums `loop` and all inside it into a new buffer `name`, then merges that into the target.

    Each step of the reduction loop `factored` gets a total of its own, and the merge adds those
    up. That is how a vector along a sum keeps a total in each lane.
    """
    site = find_loop(kernel, loop)
    chain, store = single_store((site,), f"accumulating {loop} locally")
    if not store.combine:
        raise ScheduleError(f"{loop} is not part of a reduction")
    kept = [step for step in chain if not step.reduction or step.id == factored]
    summed = frozenset(step.var for step in chain if step.reduction)
    copies, renamed = copy_loops(kept, name)
    cache = Buffer(name, extents(list(renamed)), store.value.dtype, scope)
    chain = [replace(step, reduction=False) if step.var in renamed else step for step in chain]
    update = nest(chain, (replace(store, target=cache[*renamed]),))

    # Where no reduction is left outside, the total is final and the target needs no initial fill.
    allocation = find_allocation(kernel, store.target.buffer.name)
    around = loops_around(kernel.body, site) or []
    between = around[len(loops_around(kernel.body, allocation) or []) :]
    is_final = not any(step.reduction for step in between + copies)
    guard = (c.substitute(renamed) for c in store.guard if c.slack.variables.isdisjoint(summed))
    combine = None if is_final else store.combine
    merge = Store(store.target.at(renamed), cache[*renamed.values()], combine, tuple(guard))
    body = (Allocate(cache, IDENTITY[store.combine]), *update, *nest(copies, (merge,)))
    declaration = Allocate(allocation.buffer) if is_final else allocation
    return edit(kernel, (site, body), (allocation, (declaration,)))


def rfactor(kernel: Kernel, loop: LoopId) -> Kernel:
    """Gives each step of a reduction loop a total of its own. Readers combine those, in order."""
    site = find_loop(kernel, loop)
    store = single_store((site,), f"factoring {loop}")[1]
    old, combine = store.target.buffer, store.combine
    allocation = find_allocation(kernel, old.name)
    if not (site.reduction and combine):
        raise ScheduleError(f"{loop} is not a loop of a sum")
    if is_dynamic(site.extent) or site.extent > MOST_TOTALS:
        raise ScheduleError(f"{loop} has {site.extent} steps, and the most is {MOST_TOTALS}")
    if len(writers_of(kernel.body, old.name)) > 1 or old.dtype == "bool":
        raise ScheduleError(f"{old.name} must be a sum of numbers with one store")
    new = replace(old, shape=(site.extent, *old.shape), padded_axis=None)

    def into_plane(store: Store) -> Store:
        # Readers take every plane, so a step that its guard leaves out must still write its own.
        tests = [condition for condition in store.guard if site.var in condition.slack.variables]
        guard = tuple(condition for condition in store.guard if condition not in tests)
        value = select(tests, store.value, IDENTITY[combine])
        return Store(new[site.var, *store.target.indices], value, combine, guard)

    body = map_stores(site.body, into_plane)
    kernel = edit(
        kernel,
        (site, (replace(site, body=body, reduction=False),)),
        (allocation, (replace(allocation, buffer=new),)),
    )

    def total(load: Load) -> Expr:
        if load.buffer != old:
            return load
        planes: list[Expr] = [new[plane, *load.indices] for plane in range(site.extent)]
        return reduce(lambda first, second: apply(combine, first, second), planes)

    def read_totals(reader: Store) -> Store:
        return replace(reader, value=map_loads(reader.value, total))

    return kernel.with_body(map_stores(kernel.body, read_totals))


def widen_sum(kernel: Kernel, buffer: str) -> Kernel:
    """Keeps a total in float64, so that any number of parts can be added to it in turn."""
    allocation = find_allocation(kernel, buffer)
    old, new = allocation.buffer, replace(allocation.buffer, dtype="float64")
    if old.dtype not in FLOATS:
        return kernel

    def read(load: Load) -> Expr:
        return Convert(replace(load, buffer=new), old.dtype) if load.buffer == old else load

    def widen(store: Store) -> Store:
        target, value = store.target, map_loads(store.value, read)
        if target.buffer == old:
            target, value = replace(target, buffer=new), Convert(value, new.dtype)
        return replace(store, target=target, value=value)

    kernel = edit(kernel, (allocation, (replace(allocation, buffer=new),)))
    return kernel.with_body(map_stores(kernel.body, widen))
