"""Tests each guard once, as far out as its variables allow. No code is repeated, unlike in `peel`.

for j in unrolled(4):                    if t < 50:
    if t < 50: y[t, j] = 0       ->          for j in unrolled(4): y[t, j] = 0
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.ir.loops import GRID_KINDS, Body, For, If, Kernel, Statement, Store, map_bodies


def _hoist(statement: Statement) -> Statement:
    loop = map_bodies(statement, lambda body: tuple(map(_hoist, body)))
    if not isinstance(loop, For) or loop.kind in (*GRID_KINDS, "async"):
        return loop
    inner: Body
    match loop.body:
        case (Store(guard=guard) as store,):
            kept = tuple(c for c in guard if loop.var in c.slack.variables)
            inner = (replace(store, guard=kept),)
        case (If(guard, then, ()),):
            kept = tuple(c for c in guard if loop.var in c.slack.variables)
            inner = (If(kept, then),) if kept else then
        case _:
            return loop
    free = tuple(condition for condition in guard if condition not in kept)
    return If(free, (replace(loop, body=inner),)) if free else loop


def hoist_guards(kernel: Kernel) -> Kernel:
    return replace(kernel, body=tuple(map(_hoist, kernel.body)))
