"""Fetches the next slab of shared memory while a block's threads work on this one.

    for s in range(9):                     a = shared(f32[2, 64]); a_next = private(f32[64])
        a = shared(f32[64])                for t: a_next[t] = x[t]
        for t in thread(64):               for t: a[0, t] = a_next[t]
            a[t] = x[64*s + t]      ->     for s in range(9):
        <use a>                                if s < 8: for t: a_next[t] = x[64*s + t + 64]
                                               <use a[s % 2]>
                                               if s < 8: for t: a[(s + 1) % 2, t] = a_next[t]

Going through registers lets the loads be in flight during the arithmetic, and lets them be whole
vectors even where the stores transpose.
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.errors import ScheduleError
from tinyconv.ir.expr import Buffer
from tinyconv.ir.formula import extents
from tinyconv.ir.index import IndexLike
from tinyconv.ir.loops import Allocate, Body, If, Kernel, specialize, stores
from tinyconv.passes.loop.placement import copy_loops
from tinyconv.passes.loop.tree import edit, find_loop, nest, redirect, single_store


def _in_plane(body: Body, doubled: Buffer, plane: IndexLike) -> Body:
    return redirect(body, doubled, lambda load: doubled[plane, *load.indices])


def double_buffer(kernel: Kernel, loop: str) -> Kernel:
    """Double every shared buffer that the body of `loop` declares."""
    site = find_loop(kernel, loop)
    step, work, planes = site.var, site.body, min(2, site.var.extent)
    declarations: Body = ()
    fetch: Body = ()
    commit: Body = ()
    for allocation in site.body:
        if not isinstance(allocation, Allocate) or allocation.buffer.scope != "shared":
            continue
        old = allocation.buffer
        writers = tuple(s for s in work if any(w.target.buffer == old for w in stores((s,))))
        chain, store = single_store(writers, f"double-buffering {old.name}")
        if store.combine or not chain or chain[0].kind != "thread":
            raise ScheduleError(f"{old.name} must be a copy whose outermost loop is over threads")

        doubled = replace(old, shape=(planes, *old.shape))
        copies, renamed = copy_loops(chain, name := f"{old.name}_next")
        held = Buffer(name, extents(list(renamed)), old.dtype, "private")
        declarations += (Allocate(doubled), Allocate(held))
        fetch += nest(copies, specialize((replace(store, target=held[*renamed]),), renamed))
        landing = nest(chain, (replace(store, value=held[*renamed]),))
        commit += _in_plane(landing, doubled, step % planes)
        others = tuple(s for s in work if s is not allocation and s is not writers[0])
        work = _in_plane(others, doubled, step % planes)

    def ahead(body: Body) -> If:
        return If((step + 1 < step.extent,), specialize(body, {step: step + 1}))

    first = specialize(fetch + commit, {step: 0})
    steady = replace(site, body=(ahead(fetch), *work, ahead(commit)))
    return edit(kernel, (site, (*declarations, *first, steady)))
