"""Turns a choice that nearly always goes one way into a store, and a branch that repairs it.

    for i in vector(8):                             for i in vector(8): y[i] = fast[i]
        y[i] = where(bad[i], slow[i], fast[i])  ->  for i in vector(8): slow_needed[] max= bad[i]
                                                    when slow_needed[]:
                                                        for i in vector(8): y[i] = slow[i]

The branch repairs all the lanes and unrolled steps together, so `slow` must be right for each.
That holds for the stages of a safeguard, and for no `where` in general.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from tinyconv.errors import ScheduleError
from tinyconv.ir.expr import Apply, Buffer, Expr, Load, replaced
from tinyconv.ir.index import Condition, Guard, Var
from tinyconv.ir.loops import Allocate, Body, For, Kernel, LoopId, Store, When, specialize, stores
from tinyconv.passes.loop.tree import copy_loops, edit, loops_around, nest


class RareChoice(NamedTuple):
    """A `where` whose second operand is an element of the stage `rare`, and the store it is in."""

    store: Store
    where: Apply
    rare: str


def rare_choices(body: Body, stages: Container[str]) -> Iterator[RareChoice]:
    """Finds each `where` that may take an element of one of these stages."""
    for store in stores(body):
        if not any(load.buffer.name in stages for load in store.reads):
            continue
        for part in store.parts:
            match part:
                case Apply("where", (_, Load(buffer), _)) if buffer.name in stages:
                    yield RareChoice(store, part, buffer.name)


def branch_of(stage: str) -> LoopId:
    """Identifies the loop of one step that `speculate` puts inside its branch."""
    return LoopId(f"{stage}_branch", "once")


def _for_some_step(guard: Guard, variables: frozenset[Var]) -> Iterator[Condition]:
    """Gives conditions without these variables, which hold if the guard does for any step."""
    for condition in guard:
        outer, inner = condition.slack.separate(variables)
        if inner.variables <= variables:
            yield outer + inner.bounds[1] >= 0


def speculate(kernel: Kernel, stage: str) -> Kernel:
    """Stores the usual side of the `where` that may take `stage`, and branches to take that.

    The stage can then be computed at `branch_of(stage)`, so that it seldom runs.
    """
    is_safeguard = any(stage in plan.safeguards for plan in kernel.plans)
    choice = next(rare_choices(kernel.body, [stage]), None)
    if not (is_safeguard and choice) or choice.store.combine:
        raise ScheduleError(f"{stage} is not the slow side of a safeguard")
    store, (test, rare, usual) = choice.store, choice.where.arguments
    # The unrolled and vector loops around the store share one branch.
    inward = reversed(loops_around(kernel.body, store) or [])
    inner = list(takewhile(lambda loop: loop.kind in ("unrolled", "vector"), inward))[::-1]
    if inner and nest(inner, (store,)) != (inner[0],):
        raise ScheduleError(f"the unrolled loops around the use of {stage} hold other stages too")

    def choosing(value: Expr) -> Body:
        return (replace(store, value=replaced(store.value, choice.where, value)),)

    def in_new_loops(loops: list[For], owner: str, body: Body) -> Body:
        copies, renamed = copy_loops(loops, owner)
        return nest(copies, specialize(body, renamed))

    flag = Buffer(f"{stage}_needed", (), "bool", "register")
    tested = [replace(loop, reduction=True) for loop in inner if loop.var in test.variables]
    untested = frozenset(loop.var for loop in inner) - test.variables
    update = Store(flag[()], test, "max", tuple(_for_some_step(store.guard, untested)))
    rolled = [loop if loop.kind == "vector" else replace(loop, kind="serial") for loop in inner]
    repair = in_new_loops(rolled, f"{stage}_use", choosing(rare))
    body = (
        *nest(inner, choosing(usual)),
        Allocate(flag, 0),
        *in_new_loops(tested, flag.name, (update,)),
        When(flag[()], (For.named(branch_of(stage), 1, repair),)),
    )
    return edit(kernel, (inner[0] if inner else store, body))
