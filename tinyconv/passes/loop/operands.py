"""Transforms that prepare a nest for a GPU: operands in registers, and a sum in slices.

for i in range(4):                        a_held = register(f32[8])
    for j in range(8):          hold ->   for j in range(8): a_held[j] = a[j]
        y[i, j] += a[j] * b[i]            for i in range(4):
                                              for j in range(8): y[i, j] += a_held[j] * b[i]
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from operator import add

from tinyconv.ir.expr import Buffer, Expr, Load, Scope, loads, map_loads, replaced, substitute
from tinyconv.ir.formula import extents
from tinyconv.ir.index import within
from tinyconv.ir.loops import Allocate, Kernel, Store
from tinyconv.passes.loop.placement import copy_loops
from tinyconv.passes.loop.tree import (
    edit,
    find_allocation,
    find_loop,
    map_stores,
    nest,
    redirect,
    single_store,
)


def hold(kernel: Kernel, operand: Expr, loop: str, name: str, scope: Scope = "register") -> Kernel:
    """Before `loop`, compute a part of its store's value for all steps, into a new buffer."""
    site = find_loop(kernel, loop)
    chain, store = single_store((site,), f"holding {name}")
    used = [replace(step, reduction=False) for step in chain if step.var in operand.variables]
    copies, renamed = copy_loops(used, name)
    held = Buffer(name, extents(list(renamed)), operand.dtype, scope)
    value = substitute(operand, renamed)
    inside = (within(load.indices, load.buffer.shape) for load in loads(value))
    fill = Store(held[*renamed.values()], value, guard=sum(inside, ()))
    use = nest(chain, (replace(store, value=replaced(store.value, operand, held[*renamed])),))
    return edit(kernel, (site, (Allocate(held), *nest(copies, (fill,)), *use)))


def rfactor(kernel: Kernel, loop: str) -> Kernel:
    """Give each step of a reduction loop a sum of its own. Readers add those up, in order."""
    site = find_loop(kernel, loop)
    old = single_store((site,), f"summing {loop} apart")[1].target.buffer
    new, allocation = (
        replace(old, shape=(site.var.extent, *old.shape)),
        find_allocation(kernel, old.name),
    )
    body = redirect(site.body, old, lambda load: new[site.var, *load.indices])
    kernel = edit(
        kernel,
        (site, (replace(site, body=body, reduction=False),)),
        (allocation, (replace(allocation, buffer=new),)),
    )

    def total(load: Load) -> Expr:
        planes = (new[plane, *load.indices] for plane in range(site.var.extent))
        return reduce(add, planes) if load.buffer == old else load

    added = map_stores(kernel.body, lambda s: replace(s, value=map_loads(s.value, total)))
    return replace(kernel, body=added)
