"""Gives a sum the loops of a user's `Schedule`.

for o, w, c: sum[o, w] += ...                        for o, w:
for o, w: y[o, w] = relu(sum[o, w])         ->           sum = register(f32[8], fill=0)
                                                         for c, o_i in vector(8): sum[o_i] += ...
split("o", 8).reorder("o", "w", "c", "o.i")...           for o_i in vector(8): y[...] = ...
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

from tinyconv.ir.contraction import Contraction
from tinyconv.ir.formula import Formula, extents
from tinyconv.ir.index import Var
from tinyconv.ir.loops import For, Kernel, LoopKind, Plan, specialize
from tinyconv.ir.schedules import Loop, Schedule
from tinyconv.ir.tiling import Steps
from tinyconv.passes.loop.contiguity import innermost_nest
from tinyconv.passes.loop.nests import reorder
from tinyconv.passes.loop.placement import (
    cache_write,
    compute_at,
    compute_in_step,
    sum_widely,
)
from tinyconv.passes.loop.tree import axis_of, edit, find_loop, map_stores, nest, single_store

ON_CPU: dict[str, LoopKind] = {"parallel": "parallel", "unrolled": "unrolled", "vector": "vector"}
ON_GPU: dict[str, LoopKind] = {
    "parallel": "block",
    "threads": "thread",
    "unrolled": "unrolled",
    "vector": "unrolled",
}
# A longer sum is kept in float64. Products vary in sign, so they can go on for longer.
LONGEST_SUM, LONGEST_PRODUCT_SUM = 512, 8192


def _name(owner: str, loop: str) -> str:
    return f"{owner}.{loop.replace('.', '_')}"


def _with_loops(
    kernel: Kernel,
    owner: str,
    schedule: Schedule,
    own: Sequence[Loop],
    kinds: Mapping[str, LoopKind],
) -> Kernel:
    """The nest of `owner` with `own` in the place of its loops of the sum, or of the result."""
    top = find_loop(kernel, innermost_nest(kernel, owner)[0][0].name)
    (old, store), is_sum = single_store((top,), "a schedule"), own[0].is_reduction
    new = {loop.var: Var(_name(owner, loop.name), loop.extent) for loop in own}
    axes = (loop.var for loop in old if loop.reduction == is_sum)
    values = {var: schedule.positions[axis_of(var.name)].substitute(new) for var in axes}
    guard = [c.substitute(new) for c in schedule.guard if c.slack.variables <= new.keys()]
    body = map_stores(specialize((store,), values), lambda s: replace(s, guard=(*guard, *s.guard)))
    loops = [For(new[x.var], (), kinds.get(x.kind, "serial"), is_sum) for x in own]
    return edit(kernel, (top, nest([x for x in old if x.reduction != is_sum] + loops, body)))


def follow_steps(kernel: Kernel, plan: Plan, tiling: Steps, on_gpu: bool = False) -> Kernel:
    total = plan.reduction
    assert total
    (variables, store), kinds = innermost_nest(kernel, total), ON_GPU if on_gpu else ON_CPU
    axes, over = (
        tuple(
            Var(axis_of(var.name), var.extent)
            for var in variables
            if find_loop(kernel, var.name).reduction == is_sum
        )
        for is_sum in (False, True)
    )
    schedule = Schedule.of(axes, over, tiling.steps)
    outer, tile = list(schedule.outer), schedule.tile
    # The sum needs a loop to stand in, and a GPU both a block and a thread.
    if not any(loop.kind == "parallel" for loop in outer):
        outer.insert(0, Loop("_all", 1, False, "parallel" if on_gpu else "range"))
    if on_gpu and not any(loop.kind == "threads" for loop in outer):
        outer.insert(sum(x.kind == "parallel" for x in outer), Loop("_one", 1, False, "threads"))

    kernel = _with_loops(kernel, plan.result, schedule, [*outer, *tile], kinds)
    if summed := [loop for loop in schedule.loops if loop.is_reduction]:
        kernel = _with_loops(kernel, total, schedule, summed, kinds)
    fits = on_gpu or all(loop.kind != "range" or loop.extent == 1 for loop in tile)
    site = _name(plan.result, outer[-1].name)
    kernel = compute_in_step(kernel, total, site, "register" if fits else "scratch")
    inner = schedule.loops[len(schedule.outer) :]
    kernel = reorder(kernel, [_name(total, loop.name) for loop in inner])

    assert store
    is_product = Contraction(Formula(axes, store.value, over, store.combine)).factors
    longest = LONGEST_PRODUCT_SUM if is_product else LONGEST_SUM
    if store.combine == "add" and math.prod(extents(over)) > longest:
        kernel = sum_widely(kernel, total)
    held = takewhile(lambda loop: loop.is_reduction or loop.kind != "range", reversed(inner))
    if not fits and (terms := [loop for loop in held if loop.is_reduction]):
        kernel = cache_write(kernel, _name(total, terms[-1].name), f"{total}_tile")
    for stage in reversed(plan.stages) if schedule.site else ():
        if stage != total and stage not in plan.weights:
            kernel = compute_at(kernel, stage, _name(plan.result, schedule.site or ""))
    return kernel
