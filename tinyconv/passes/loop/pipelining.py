"""Software pipelining: fetches later slabs of shared memory while a block works on this one.

    for s in range(9):                     a = shared(f32[3, 64])
        a = shared(f32[64])                <copy slab 0 to a[0]>; <copy slab 1 to a[1]>
        <copy slab s to a>          ->     for s in range(9):
        <use a>                                await_copies(pending=1); barrier()
                                               if s < 7: <copy slab s + 2 to a[(s + 2) % 3]>
                                               <use a[s % 3]>

That is for asynchronous copies. Any other runs one slab ahead, through registers: it loads before
the arithmetic, and computes and stores after it.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tinyconv.errors import ScheduleError
from tinyconv.ir.expr import Buffer, Expr, Select, loads, map_loads, select, subexpressions
from tinyconv.ir.formula import extents
from tinyconv.ir.index import IndexLike, Var, conjoin, index
from tinyconv.ir.loops import (
    Allocate,
    Await,
    Barrier,
    Body,
    For,
    If,
    Kernel,
    LoopId,
    Store,
    specialize,
)
from tinyconv.ir.sizes import upper_bound
from tinyconv.passes.loop.tree import (
    copy_loops,
    edit,
    find_loop,
    nest,
    redirect,
    single_store,
    writers_of,
)


def _in_plane(body: Body, planes: Buffer, plane: IndexLike) -> Body:
    """Sends a buffer's accesses to one plane of `planes`, which has the same name."""
    return redirect(body, planes, lambda load: planes[plane, *load.indices])


def _early_and_late(value: Expr, held: Expr) -> tuple[Expr, Expr]:
    """Divides a copy's value into what is fetched into `held`, and what is stored from there.

    Arithmetic on a load would wait for it, so that comes late if only one load needs holding.
    """
    guard, inner = (value.guard, value.then) if isinstance(value, Select) else ((), value)
    reads = set(loads(value))
    has_inner_select = any(isinstance(part, Select) for part in subexpressions(inner))
    if len(reads) != 1 or has_inner_select or reads == {inner} or reads != set(loads(inner)):
        return value, held
    (load,) = reads
    if load.dtype != held.dtype:
        return value, held
    return select(guard, load, 0.0), map_loads(value, lambda _: held)


def _through_registers(chain: list[For], store: Store) -> tuple[Allocate, Body, Body]:
    """Returns a private buffer, the nest that fills it, and the nest that finishes the copy."""
    name = f"{store.target.buffer.name}_next"
    copies, renamed = copy_loops(chain, name)
    held = Buffer(name, extents(list(renamed)), store.value.dtype, "private")
    early, late = _early_and_late(store.value, held[*renamed])
    fetch = specialize((Store(held[*renamed], early, guard=store.guard),), renamed)
    return Allocate(held), nest(copies, fetch), nest(chain, (replace(store, value=late),))


def _for_later_step(body: Body, step: Var, distance: int) -> Body:
    """Returns `body` as it is `distance` steps on, if the loop goes that far."""
    if not body:
        return ()
    return (If((step + distance < step.extent,), specialize(body, {step: step + distance})),)


def _for_step(body: Body, step: Var, number: int) -> Body:
    """Returns `body` as it is in one step, for the prologue. A dynamic loop may lack that step."""
    exists = conjoin([index(number) < step.extent])
    body = specialize(body, {step: number})
    return (If(exists, body),) if exists and body else body


def pipeline(kernel: Kernel, loop: LoopId, stages: int, asynchronous: Collection[str]) -> Kernel:
    """Gives several planes to each shared buffer that `loop` declares, and fills them ahead.

    The buffers in `asynchronous` get `stages` planes, and the others two.
    """
    site = find_loop(kernel, loop)
    step, work = site.var, site.body
    shared = [s for s in work if isinstance(s, Allocate) and s.buffer.scope == "shared"]
    if site.kind != "serial" or not shared or set(asynchronous) - {s.buffer.name for s in shared}:
        raise ScheduleError(f"{loop} must be a plain loop, with the shared buffers computed at it")
    ahead = min(stages - 1, upper_bound(step.extent))
    declarations: Body = ()
    copies: Body = ()  # the asynchronous ones
    fetches: Body = ()  # the two halves of the others
    commits: Body = ()
    for allocation in shared:
        old = allocation.buffer
        writers = tuple(statement for statement in work if writers_of((statement,), old.name))
        chain, store = single_store(writers, f"pipelining {old.name}")
        reads_arguments = all(load.buffer.scope == "argument" for load in store.reads)
        if store.combine or not (reads_arguments and chain and chain[0].kind == "thread"):
            raise ScheduleError(f"{old.name} must be a copy of arguments, with threads outermost")

        is_async = old.name in asynchronous
        count = min(ahead + 1 if is_async else 2, upper_bound(step.extent))
        planes = replace(old, shape=(count, *old.shape))
        declarations += (Allocate(planes),)
        if is_async:
            if chain[-1].kind != "vector":
                raise ScheduleError(f"an asynchronous copy to {old.name} must end in a vector")
            chain[-1] = replace(chain[-1], kind="async")
            copies += _in_plane(nest(chain, (store,)), planes, step % count)
        else:
            held, fetch, commit = _through_registers(chain, store)
            declarations += (held,)
            fetches += fetch
            commits += _in_plane(commit, planes, step % count)
        others = tuple(s for s in work if s is not allocation and s is not writers[0])
        work = _in_plane(others, planes, step % count)

    wait: Body = (Await(ahead - 1),) if copies else ()
    prologue = _for_step(copies, step, 0)
    for number in range(1, ahead):
        prologue += wait + _for_step(copies, step, number)
    prologue += _for_step(fetches + commits, step, 0)
    steady_state = (
        *_for_later_step(fetches, step, 1),
        *wait,
        Barrier(),
        *_for_later_step(copies, step, ahead),
        *work,
        *_for_later_step(commits, step, 1),
    )
    return edit(kernel, (site, (*declarations, *prologue, site.around(steady_state))))
