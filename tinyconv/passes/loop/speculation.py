"""Turns a choice that nearly always goes one way into a store, and a branch that repairs it.

    for i in vector(8):                             for i in vector(8): y[i] = fast[i]
        y[i] = where(bad[i], slow[i], fast[i])  ->  for i in vector(8): slow_needed[] max= bad[i]
                                                    when slow_needed[]:
                                                        for i in vector(8): y[i] = slow[i]

The branch repairs all the lanes and unrolled steps together, so `slow` must be right for each.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from tinyconv.errors import ScheduleError
from tinyconv.ir.expr import Apply, Buffer, Expr, replaced
from tinyconv.ir.index import Condition, Guard, Var
from tinyconv.ir.loops import Allocate, Body, For, Kernel, Store, When, specialize
from tinyconv.passes.loop.placement import copy_loops
from tinyconv.passes.loop.tree import edit, nest, path_to


def _for_some_step(guard: Guard, variables: frozenset[Var]) -> Iterator[Condition]:
    """Gives conditions without these variables, which hold if the guard does for any step."""
    for condition in guard:
        outer, inner = condition.slack.separate(variables)
        if inner.variables <= variables:
            yield outer + inner.bounds[1] >= 0


def speculate(kernel: Kernel, store: Store, choice: Apply, name: str) -> tuple[Kernel, str]:
    """Store the last operand of a `where`, and branch to store the second.

    Also gives a loop of one step around the branch's stores, at which their operands can be
    computed.
    """
    if choice.function != "where" or store.combine:
        raise ScheduleError(f"{name} is not chosen by a `where` in a plain store")
    test, rare, usual = choice.arguments
    inward = reversed(path_to(kernel.body, store) or [])
    inner = [*takewhile(lambda loop: loop.kind in ("unrolled", "vector"), inward)][::-1]

    def choosing(value: Expr) -> Body:
        return (replace(store, value=replaced(store.value, choice, value)),)

    def in_new_loops(loops: list[For], owner: str, body: Body) -> Body:
        copies, renamed = copy_loops(loops, owner)
        return nest(copies, specialize(body, renamed))

    flag = Buffer(f"{name}_needed", (), "bool", "register")
    tested = [replace(loop, reduction=True) for loop in inner if loop.var in test.variables]
    untested = frozenset(loop.var for loop in inner) - test.variables
    update = Store(flag[()], test, "max", tuple(_for_some_step(store.guard, untested)))
    rolled = [loop if loop.kind == "vector" else replace(loop, kind="serial") for loop in inner]
    branch = For(Var(f"{name}_branch.once", 1), in_new_loops(rolled, f"{name}_use", choosing(rare)))
    body = (
        *nest(inner, choosing(usual)),
        Allocate(flag, 0),
        *in_new_loops(tested, flag.name, (update,)),
        When(flag[()], (branch,)),
    )
    return edit(kernel, (inner[0] if inner else store, body)), branch.var.name
