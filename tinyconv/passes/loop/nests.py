"""Transforms that reshape loops: split, collapse, reorder and mark.

    for i in range(10):                  for i_outer in range(3):
        y[i] = x[i]          split ->        for i in range(4):
                                                 if 4*i_outer + i < 10: y[4*i_outer + i] = ...

Guards sit on stores, so a nest stays perfect until `peel` turns them into branches.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from tinyconv.errors import ScheduleError
from tinyconv.ir.dtypes import DotProduct
from tinyconv.ir.expr import Dot, Select, loads, select
from tinyconv.ir.index import Var, ceil_div, unflatten
from tinyconv.ir.loops import (
    GRID_KINDS,
    Body,
    For,
    Kernel,
    LoopKind,
    Statement,
    Store,
    map_bodies,
    specialize,
)
from tinyconv.ir.sizes import can_prove, is_dynamic, trials, upper_bound
from tinyconv.passes.loop.tree import edit, find_loop, loops, map_stores, nest, perfect_nest


def _check_unused(kernel: Kernel, name: str) -> None:
    if name in loops(kernel):
        raise ScheduleError(f"{kernel.name} already has a loop {name}")


def split_loop(loop: For, factor: int, outer_name: str) -> For:
    extent = loop.var.extent
    outer = Var(outer_name, 1 if factor == extent else ceil_div(extent, factor))
    fills = factor == extent or max(trials(extent)) >= factor
    inner = Var(loop.var.name, factor if fills else min(factor, upper_bound(extent)))
    position = outer * factor + inner
    body = specialize(loop.body, {loop.var: position})
    if extent % inner.extent:
        body = map_stores(
            body, lambda store: replace(store, guard=(*store.guard, position < extent))
        )
    return For(outer, (For(inner, body, loop.kind, loop.reduction),), reduction=loop.reduction)


def split(kernel: Kernel, loop: str, factor: int, outer: str) -> Kernel:
    """Put a new loop `outer` around `loop`, which keeps its name and `factor` steps."""
    if can_prove(factor < 1):
        raise ScheduleError(f"cannot split {loop} by {factor}")
    _check_unused(kernel, outer)
    old = find_loop(kernel, loop)
    return edit(kernel, (old, (split_loop(old, factor, outer),)))


def collapse_loops(merged: Sequence[For], name: str) -> For:
    shape = [loop.var.extent for loop in merged]
    var = Var(name, math.prod(shape))
    positions = dict(zip((loop.var for loop in merged), unflatten(var, shape), strict=True))
    return replace(merged[-1], var=var, body=specialize(merged[-1].body, positions))


def collapse(kernel: Kernel, names: Sequence[str], name: str) -> Kernel:
    """Make one loop `name` of loops that are directly nested in the order given."""
    if name not in names:
        _check_unused(kernel, name)
    merged = perfect_nest((find_loop(kernel, names[0]),))[0][: len(names)]
    if [loop.var.name for loop in merged] != list(names):
        raise ScheduleError(f"loops {', '.join(names)} are not directly nested in that order")
    if len({loop.reduction for loop in merged}) > 1:
        raise ScheduleError("cannot collapse a reduction with a spatial loop")
    return edit(kernel, (merged[0], (collapse_loops(merged, name),)))


def reorder(kernel: Kernel, names: Sequence[str]) -> Kernel:
    """Put loops of one perfect nest in this order. Those not named keep their places."""
    if not names:
        return kernel
    first = next((loop for name, loop in loops(kernel).items() if name in names), None)
    chain, body = perfect_nest((first,) if first else ())
    by_name = {loop.var.name: loop for loop in chain}
    if not first or len(set(names)) < len(names) or not by_name.keys() >= set(names):
        raise ScheduleError(f"{', '.join(names)} are not distinct loops of one perfect nest")
    wanted = iter(names)
    order = [by_name[next(wanted)] if loop.var.name in names else loop for loop in chain]
    return edit(kernel, (first, nest(order, body)))


def take_as_dot(kernel: Kernel, loop: str, instruction: DotProduct) -> Kernel:
    """Make one `Dot` of an innermost loop that adds up products of neighbouring cells."""
    old = find_loop(kernel, loop)
    match old.body:
        case (Store(target, value, "add", guard),) if old.var.extent == instruction.group:
            tests, term = (value.guard, value.then) if isinstance(value, Select) else ((), value)
            factors = loads(term)
            is_tested = any(old.var in test.slack.variables for test in guard + tests)
            if [x.offset.stride(old.var) for x in factors] == [1, 1] and not is_tested:
                groups = (replace(x.at({old.var: 0}), width=old.var.extent) for x in factors)
                value = select(tests, Dot(instruction, *groups), 0.0)
                return edit(kernel, (old, (Store(target, value, "add", guard),)))
    raise ScheduleError(f"{loop} does not add up {instruction.group} products of neighbours")


def _is_one_store(body: Body) -> bool:
    return len(body) == 1 and isinstance(body[0], Store)


def mark(kernel: Kernel, loop: str, kind: LoopKind) -> Kernel:
    """Say how a loop runs: in parallel, unrolled, as a vector, or across a GPU's grid."""
    return mark_all(kernel, **{kind: [loop]})


def _marked(old: For, kind: LoopKind) -> For:
    loop = old.var.name
    if old.reduction and kind in ("parallel", *GRID_KINDS):
        raise ScheduleError(f"{loop} is a reduction, so its steps would race")
    if kind in ("unrolled", "vector") and is_dynamic(old.var.extent):
        raise ScheduleError(f"{loop} has the open length {old.var.extent}; split it first")
    if kind == "vector" and not _is_one_store(old.body):
        raise ScheduleError(f"{loop} must be innermost to become a vector")
    return replace(old, kind=kind)


def mark_all(kernel: Kernel, **by_kind: Sequence[str]) -> Kernel:
    """`mark` the loops that are listed under each kind."""
    pending = {name: cast(LoopKind, kind) for kind, names in by_kind.items() for name in names}

    def visit(statement: Statement) -> Statement:
        if isinstance(statement, For) and statement.var.name in pending:
            statement = _marked(statement, pending.pop(statement.var.name))
        return map_bodies(statement, lambda body: tuple(map(visit, body))) if pending else statement

    body = tuple(map(visit, kernel.body))
    if pending:
        raise ScheduleError(f"{kernel.name} has no loop {next(iter(pending))}")
    return replace(kernel, body=body)
