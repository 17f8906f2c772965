"""Finds and replaces parts of a kernel's tree of statements. The transforms are built on this."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from functools import partial
from itertools import takewhile

from tinyconv.errors import ScheduleError
from tinyconv.ir.expr import Buffer, Load, gathers, map_loads
from tinyconv.ir.index import Var
from tinyconv.ir.loops import (
    GRID_KINDS,
    Allocate,
    Body,
    For,
    Kernel,
    Let,
    LoopId,
    Plan,
    Read,
    Statement,
    Store,
    When,
    While,
    map_bodies,
    stores,
    walk,
)


def find_loop(kernel: Kernel, loop: LoopId) -> For:
    if loop not in kernel.loops:
        raise ScheduleError(f"{kernel.name} has no loop {loop}")
    return kernel.loops[loop]


def find_allocation(kernel: Kernel, buffer: str) -> Allocate:
    for statement in walk(kernel.body):
        if isinstance(statement, Allocate) and statement.buffer.name == buffer:
            return statement
    raise ScheduleError(f"{kernel.name} has no scratch buffer {buffer}")


def writers_of(body: Body, buffer: str) -> list[Store]:
    return [store for store in stores(body) if store.target.buffer.name == buffer]


def sums_indirectly(kernel: Kernel, plan: Plan) -> bool:
    """Says whether a plan's stage is a sum whose terms are read at computed positions."""
    if plan.tiling is not None:
        return False
    writers = (store for stage in plan.stages for store in writers_of(kernel.body, stage))
    return any(store.combine and gathers(store.value) for store in writers)


def reads_of(body: Body, buffer: str) -> list[Load]:
    users = [store for store in stores(body) if buffer in store.buffers]
    return [load for store in users for load in store.reads if load.buffer.name == buffer]


def loops_around(body: Body, wanted: Statement) -> list[For] | None:
    """Lists the loops around a statement, outermost first, or gives None if it is not in `body`."""
    for statement in body:
        if statement is wanted:
            return []
        if type(statement) is For and not _has_any(statement, {id(wanted)}):
            continue
        if type(statement) is For or type(statement) is When:
            inner = loops_around(statement.body, wanted)
            if inner is not None:
                return [statement, *inner] if isinstance(statement, For) else inner
    return None


def _has_any(loop: For, wanted: Set[int]) -> bool:
    """Tells whether a statement with one of these `id`s lies inside a loop."""
    return not wanted.isdisjoint(map(id, loop.statements))


def usual_stores(body: Body) -> list[Store]:
    """Lists the stores of `body`, less those under a `When`, which seldom run."""
    branches = (statement.body for statement in walk(body) if isinstance(statement, When))
    rare = {id(store) for branch in branches for store in stores(branch)}
    return [store for store in stores(body) if id(store) not in rare]


def perfect_nest(body: Body) -> tuple[list[For], Body]:
    """Returns the loops that each hold nothing but the next, and the body of the last."""
    loops = []
    while len(body) == 1 and isinstance(loop := body[0], For):
        loops.append(loop)
        body = loop.body
    return loops, body


def single_store(body: Body, purpose: str) -> tuple[list[For], Store]:
    """Takes apart a perfect nest around one store. `purpose` says, in an error, what needed one."""
    loops, inner = perfect_nest(body)
    if len(inner) != 1 or not isinstance(inner[0], Store):
        raise ScheduleError(f"{purpose} needs a perfect nest around one store")
    return loops, inner[0]


def innermost_nest(kernel: Kernel, stage: str) -> tuple[list[For], Store | None]:
    """Returns the perfect nest of a stage's loops around its store, less any parallel loops.

    A stage with no loops gives neither.
    """
    for outermost in kernel.loops.values():
        if outermost.id.stage == stage and outermost.kind != "parallel":
            loops, body = perfect_nest((outermost,))
            if len(body) == 1 and isinstance(body[0], Store):
                return loops, body[0]
    return [], None


def loop_variables(body: Body) -> frozenset[Var]:
    return frozenset([statement.var for statement in walk(body) if type(statement) is For])


def ids(loops: Sequence[For]) -> list[LoopId]:
    return [loop.id for loop in loops]


def nest(loops: Sequence[For], body: Body) -> Body:
    """Puts `body` inside these loops, in the place of their own bodies."""
    for loop in reversed(loops):
        body = (loop.around(body),)
    return body


def copy_loops(originals: Sequence[For], stage: str) -> tuple[list[For], dict[Var, Var]]:
    """Makes loops like `originals` for another stage, and maps each old counter to its new one."""
    copies = [
        For.named(LoopId(stage, loop.id.name), loop.extent, (), loop.kind, loop.reduction)
        for loop in originals
    ]
    if len({copy.var.name for copy in copies}) < len(copies):
        raise ScheduleError(f"the loops of {stage} would share a name")
    return copies, {old.var: new.var for old, new in zip(originals, copies, strict=True)}


def prepend(loop: For, statements: Body) -> For:
    """Inserts statements at the start of a loop's body, but after the sizes that it sets."""
    lets = tuple(takewhile(lambda statement: isinstance(statement, Let), loop.body))
    return loop.around(lets + statements + loop.body[len(lets) :])


def edit(kernel: Kernel, *changes: tuple[Statement, Body]) -> Kernel:
    """Replaces each statement with a body. A statement is found by identity, in just one place."""
    return kernel.with_body(_edited({id(old): new for old, new in changes}, kernel.body))


def _edited(replacements: dict[int, Body], body: Body) -> Body:
    result: list[Statement] = []
    for statement in body:
        if id(statement) in replacements:
            result += replacements.pop(id(statement))
        elif type(statement) is For and not _has_any(statement, replacements.keys()):
            result.append(statement)
        else:
            result.append(map_bodies(statement, partial(_edited, replacements)))
    return tuple(result)


def drop_single_steps(body: Body) -> Body:
    """Replaces each loop of one step with its body.

    Loops that are bound to a GPU's grid stay, since they say which threads run that body.
    """
    result: list[Statement] = []
    for statement in body:
        loop = map_bodies(statement, drop_single_steps)
        if type(loop) is For and loop.var.extent == 1 and loop.kind not in GRID_KINDS:
            result += loop.body
        else:
            result.append(loop)
    return tuple(result)


def map_loops(body: Body, change: Callable[[For], For]) -> Body:
    """Applies `change` to every loop, outer ones first."""
    inside = partial(map_loops, change=change)
    return tuple([map_bodies(change(s) if type(s) is For else s, inside) for s in body])


def map_stores(body: Body, change: Callable[[Store], Store]) -> Body:
    inside = partial(map_stores, change=change)
    return tuple([change(s) if type(s) is Store else map_bodies(s, inside) for s in body])


def redirect(body: Body, buffer: Buffer, change: Callable[[Load], Load]) -> Body:
    """Passes every read and write of `buffer` through `change`."""

    def redirect_access(load: Load) -> Load:
        return change(load) if load.buffer.name == buffer.name else load

    def visit(statement: Statement) -> Statement:
        match statement:
            case For() | Store() if buffer.name not in statement.buffers:
                return statement
            case Store(target, value, combine, guard):
                value = map_loads(value, redirect_access)
                return Store(redirect_access(target), value, combine, guard)
            case Read(_, value):
                return replace(statement, value=map_loads(value, redirect_access))
            case When(condition) | While(condition):
                statement = replace(statement, condition=map_loads(condition, redirect_access))
        return map_bodies(statement, lambda inner: redirect(inner, buffer, change))

    return tuple(map(visit, body))


def is_tested(store: Store, var: Var) -> bool:
    """Says whether any condition of a store depends on `var`."""
    return any(var in condition.slack.variables for condition in store.conditions)
