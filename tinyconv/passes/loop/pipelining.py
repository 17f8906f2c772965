"""Fetches later slabs of shared memory while a block's threads work on this one.

    for s in range(9):                     a = shared(f32[3, 64])
        a = shared(f32[64])                <copy slab 0 to a[0]>; <copy slab 1 to a[1]>
        <copy slab s to a>          ->     for s in range(9):
        <use a>                                await_copies(pending=1); barrier()
                                               if s < 7: <copy slab s + 2 to a[(s + 2) % 3]>
                                               <use a[s % 3]>

That is for "async" copies. Any other runs one slab ahead, through registers: it loads before the
arithmetic, and computes and stores after it.
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.errors import ScheduleError
from tinyconv.ir.expr import Buffer, Expr, Select, loads, map_loads, select, subexpressions
from tinyconv.ir.formula import extents
from tinyconv.ir.index import IndexLike, conjoin, index
from tinyconv.ir.loops import (
    Allocate,
    Await,
    Barrier,
    Body,
    For,
    If,
    Kernel,
    Store,
    specialize,
    stores,
)
from tinyconv.ir.sizes import upper_bound
from tinyconv.passes.loop.placement import copy_loops
from tinyconv.passes.loop.tree import edit, find_loop, nest, redirect, single_store


def _in_plane(body: Body, planes: Buffer, plane: IndexLike) -> Body:
    return redirect(body, planes, lambda load: planes[plane, *load.indices])


def _early_and_late(value: Expr, held: Expr) -> tuple[Expr, Expr]:
    """Arithmetic on a load would wait for it, so it comes late if only one load needs holding."""
    guard, inner = (value.guard, value.then) if isinstance(value, Select) else ((), value)
    read = set(loads(value))
    is_simple = len(read) == 1 and not any(isinstance(e, Select) for e in subexpressions(inner))
    if not is_simple or read == {inner} or read != set(loads(inner)):
        return value, held
    (load,) = read
    if load.dtype != held.dtype:
        return value, held
    return select(guard, load, 0.0), map_loads(value, lambda _: held)


def _through_registers(chain: list[For], store: Store) -> tuple[Allocate, Body, Body]:
    """A private buffer, the nest that fills it, and the nest that finishes the copy."""
    copies, renamed = copy_loops(chain, name := f"{store.target.buffer.name}_next")
    held = Buffer(name, extents(list(renamed)), store.value.dtype, "private")
    early, late = _early_and_late(store.value, held[*renamed])
    fetch = specialize((Store(held[*renamed], early, guard=store.guard),), renamed)
    return Allocate(held), nest(copies, fetch), nest(chain, (replace(store, value=late),))


def pipeline(kernel: Kernel, loop: str, stages: int) -> Kernel:
    """Give more planes to every shared buffer that the body of `loop` declares."""
    site = find_loop(kernel, loop)
    step, work, ahead = site.var, site.body, min(stages - 1, upper_bound(site.var.extent))
    declarations: Body = ()
    copy: Body = ()
    fetch: Body = ()
    commit: Body = ()
    for allocation in site.body:
        if not isinstance(allocation, Allocate) or allocation.buffer.scope != "shared":
            continue
        old = allocation.buffer
        writers = tuple(s for s in work if any(w.target.buffer == old for w in stores((s,))))
        chain, store = single_store(writers, f"pipelining {old.name}")
        if store.combine or not chain or chain[0].kind != "thread":
            raise ScheduleError(f"{old.name} must be a copy whose outermost loop is over threads")

        is_async = chain[-1].kind == "async"
        count = min(ahead + 1 if is_async else 2, upper_bound(step.extent))
        planes = replace(old, shape=(count, *old.shape))
        declarations += (Allocate(planes),)
        if is_async:
            copy += _in_plane(writers, planes, step % count)
        else:
            held, before, late = _through_registers(chain, store)
            declarations, fetch = (*declarations, held), fetch + before
            commit += _in_plane(late, planes, step % count)
        others = tuple(s for s in work if s is not allocation and s is not writers[0])
        work = _in_plane(others, planes, step % count)

    def later(body: Body, steps: int) -> Body:
        there = (step + steps < step.extent,)
        return (If(there, specialize(body, {step: step + steps})),) if body else ()

    def early(body: Body, number: int) -> Body:
        there = conjoin([index(number) < step.extent])
        body = specialize(body, {step: number})
        return (If(there, body),) if there and body else body

    wait: Body = (Await(ahead - 1),) if copy else ()
    first = early(copy, 0)
    for number in range(1, ahead):
        first += wait + early(copy, number)
    first += early(fetch + commit, 0)
    steady = (*later(fetch, 1), *wait, Barrier(), *later(copy, ahead), *work, *later(commit, 1))
    return edit(kernel, (site, (*declarations, *first, replace(site, body=steady))))
