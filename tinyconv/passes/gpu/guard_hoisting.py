"""The GPU's `hoist_guards` pass: tests each condition once, as far out as its variables allow.

    for j in unrolled(4):                    if t < 50:
        if t < 50: y[t, j] = 0       ->          for j in unrolled(4): y[t, j] = 0

Unlike the CPU's `peel`, it repeats no code.
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.ir.loops import GRID_KINDS, Body, For, If, Kernel, Statement, Store, map_bodies


def hoist_guards(kernel: Kernel) -> Kernel:
    """Moves loop-invariant conditions out of the loops that each thread runs on its own."""
    return kernel.with_body(_hoist_in_body(kernel.body))


def _hoist_in_body(body: Body) -> Body:
    return tuple(_hoist_from_loop(map_bodies(statement, _hoist_in_body)) for statement in body)


def _hoist_from_loop(loop: Statement) -> Statement:
    """Puts an `If` around a loop whose one statement has conditions that ignore the counter."""
    if not isinstance(loop, For) or loop.kind in (*GRID_KINDS, "async"):
        return loop
    inner: Body
    match loop.body:
        case (Store(guard=guard) as store,):
            varying = tuple(c for c in guard if loop.var in c.slack.variables)
            inner = (replace(store, guard=varying),)
        case (If(guard, then, ()),):
            varying = tuple(c for c in guard if loop.var in c.slack.variables)
            inner = (If(varying, then),) if varying else then
        case _:
            return loop
    invariant = tuple(condition for condition in guard if condition not in varying)
    return If(invariant, (loop.around(inner),)) if invariant else loop
