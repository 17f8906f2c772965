"""Schedule steps that make a nest's accesses affine, and its loops follow memory.

for h, w, c: y[c // 3, c % 3, h, w] = ...    ->    for c_3, c, hw: y[c_3, c, hw] = ...
"""

from __future__ import annotations

import math
from itertools import pairwise

from tinyconv.ir.expr import Load, Scope
from tinyconv.ir.index import Division, Index
from tinyconv.ir.loops import For, Kernel
from tinyconv.ir.sizes import as_plain_int, is_dynamic
from tinyconv.passes.loop.schedule import Schedule
from tinyconv.passes.loop.tree import ids, innermost_nest


def divisions(position: Index) -> list[Division]:
    """Lists the quotients and remainders in an index, outer ones first."""
    outer = [atom for atom, _ in position.terms if isinstance(atom, Division)]
    return [*outer, *(inner for atom in outer for inner in divisions(atom.dividend))]


def _divided_loop(kernel: Kernel, stage: str, scope: Scope | None) -> tuple[For, int] | None:
    """Finds a loop whose counter some access divides, if a split by that divisor would pay."""
    loops, store = innermost_nest(kernel, stage)
    if store is None:
        return None
    by_counter = {loop.var: loop for loop in loops}
    accesses = [x for x in (store.target, *store.reads) if scope in (None, x.buffer.scope)]
    # A copy between arguments may fill its last block in part, as when it packs weights.
    is_copy = bool(accesses) and all(access.buffer.scope == "argument" for access in accesses)
    blocks = divisions(accesses[0].offset) if is_copy else []
    for access in accesses:
        for division in divisions(access.offset):
            var, divisor = division.dividend.variable, division.divisor
            if var not in by_counter or is_dynamic(divisor):
                continue
            if division in blocks or var.extent % divisor == 0:
                return by_counter[var], divisor
    return None


def split_at_divisions(schedule: Schedule, stage: str, scope: Scope | None = None) -> Schedule:
    """Makes an index such as y[c // 3, c % 3] affine, by splitting c by 3.

    With a `scope`, it heeds only the accesses to buffers there.
    """
    while divided := _divided_loop(schedule.kernel, stage, scope):
        loop, divisor = divided
        schedule = schedule.split(loop.id, divisor, outer=loop.id.suffixed(str(divisor)).name)
    return schedule


def _distance(loop: For, access: Load) -> float:
    """Returns the size of a loop's stride, or infinity for one that may as well go outermost."""
    stride = as_plain_int(access.offset.stride(loop.var) or 0)
    return abs(stride) if stride and loop.extent != 1 else math.inf


def merge_contiguous(schedule: Schedule, stage: str) -> Schedule:
    """Orders a stage's loops as its target lies in memory, and fuses those that run on unbroken."""
    loops, store = innermost_nest(schedule.kernel, stage)
    if store is None:
        return schedule
    tested = frozenset().union(*(condition.slack.variables for condition in store.conditions))

    def continues(outer: For, inner: For) -> bool:
        for access in (store.target, *store.reads):
            small = access.offset.stride(inner.var)
            if small is None or access.offset.stride(outer.var) != small * inner.extent:
                return False
        return tested.isdisjoint((outer.var, inner.var))

    order = sorted(loops, key=lambda loop: -_distance(loop, store.target))
    schedule = schedule.in_order(ids(order))
    for outer, inner in pairwise(loop for loop in order if loop.extent != 1):
        if continues(outer, inner):
            schedule = schedule.fuse_as(inner.id.name, outer.id, inner.id)
    return schedule
