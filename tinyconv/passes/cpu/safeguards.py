"""The schedule template of a fast algorithm's safeguard. It keeps the slow part off the usual path.

    parallel for each task:
        for each tile: run the quick checks; when they leave a doubt, run the thorough ones
        for each tile and vector of channels:
            finish the fast result
            when the tile is unsafe: compute it by the definition, and finish that in its place

`algorithms/safeguards.py` says what the stages compute. What seldom runs is unrolled little, so
that it adds little to the time of compiling.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence

from tinyconv.ir.expr import loads
from tinyconv.ir.loops import For, Kernel, Plan, Store
from tinyconv.ir.sizes import size_hint
from tinyconv.passes.loop.schedule import Schedule
from tinyconv.passes.loop.speculation import branch_of, rare_choices
from tinyconv.passes.loop.tree import find_allocation, ids, loops_around, usual_stores, writers_of

MOST_TOTALS = 9  # in registers at once
MOST_FALLBACK_TOTALS = 12  # likewise; that stage needs only two other registers
FEW_VECTORS = 2  # of channels; a loop over them would cost as much as its work


def _writer(kernel: Kernel, stage: str) -> Store:
    return writers_of(kernel.body, stage)[0]


def _own_loops(kernel: Kernel, stage: str) -> tuple[list[For], list[For]]:
    """Returns a stage's loops: those over its elements, and those of its sum."""
    around = loops_around(kernel.body, _writer(kernel, stage)) or []
    own = [loop for loop in around if loop.id.stage == stage]
    return [loop for loop in own if not loop.reduction], [loop for loop in own if loop.reduction]


def _split_off_totals(loops: Sequence[For], most: int = MOST_TOTALS) -> tuple[list[For], list[For]]:
    """Divides loops into outer ones, and inner ones whose steps fit in registers."""
    place, totals = len(loops), 1
    while place and totals * loops[place - 1].extent <= most:
        place -= 1
        totals *= loops[place].extent
    return list(loops[:place]), list(loops[place:])


def _fallback_of(kernel: Kernel, plan: Plan) -> str:
    """Names the stage that computes an unsafe tile by the definition."""
    choices = rare_choices(kernel.body, plan.safeguards)
    return next(c.rare for c in choices if c.store.target.buffer.name not in plan.safeguards)


def checks_of(kernel: Kernel, plan: Plan) -> tuple[list[str], list[str]]:
    """Names the stages that judge the whole layer, and those that judge each tile."""
    if not plan.safeguards:
        return [], []
    fallback = _fallback_of(kernel, plan)
    checks = [stage for stage in plan.safeguards if stage != fallback]
    of_layer = [stage for stage in checks if not find_allocation(kernel, stage).buffer.shape]
    return of_layer, [stage for stage in checks if stage not in of_layer]


def place_checks(schedule: Schedule, checks: Sequence[str]) -> Schedule:
    """Moves the other checks into the last, which is the verdict on each tile.

    The quick ones run for every tile, and the thorough ones under a branch.
    """
    *feeders, verdict = checks
    tile = _own_loops(schedule.kernel, verdict)[0][-1].id
    choice = next(rare_choices((_writer(schedule.kernel, verdict),), feeders))
    schedule = schedule.speculate(choice.rare)
    quick = {load.buffer.name for load in loads(choice.where.arguments[0])}
    for stage in reversed(feeders):
        if stage in quick:
            quick |= {load.buffer.name for load in _writer(schedule.kernel, stage).reads}
        site = tile if stage in quick else branch_of(choice.rare)
        schedule = schedule.compute_at(stage, site, "register")
    return schedule


def _unrolled(schedule: Schedule, loops: Sequence[For]) -> Schedule:
    return schedule.unroll(*ids(loops)) if loops else schedule


def _schedule_check(schedule: Schedule, stage: str, checks: Container[str], lanes: int) -> Schedule:
    """Vectorises a check's sum over the channels, with enough totals to hide its latency."""
    store, (elements, terms) = _writer(schedule.kernel, stage), _own_loops(schedule.kernel, stage)
    is_usual = any(store is other for other in usual_stores(schedule.kernel.body))
    if all(load.buffer.name in checks for load in store.reads):  # It only combines a few results.
        return _unrolled(schedule, terms) if is_usual else schedule

    *taps, channel = terms
    elements, totals = _split_off_totals(elements) if is_usual else (elements, [])
    vectors = channel.id.suffixed("vector")
    schedule = schedule.split(channel.id, lanes, outer=vectors.name)
    schedule = schedule.in_order([*ids(elements), vectors, *ids(taps), *ids(totals), channel.id])
    if is_usual and schedule.kernel.loops[vectors].extent <= FEW_VECTORS:
        schedule = schedule.unroll(vectors)
    schedule = _unrolled(schedule, totals).vectorize(channel.id)
    schedule = schedule.cache_write(vectors, "lanes", factor=channel.id)
    if is_usual and taps and all(loop.extent == 1 for loop in totals):
        # One total would make each addition wait for the last.
        longest = max(taps, key=lambda loop: loop.extent).id
        schedule = schedule.unroll(longest).rfactor(longest)
    return schedule


def _schedule_fallback(schedule: Schedule, stage: str) -> Schedule:
    """Sums a few outputs of an unsafe tile at a time, by a vector of channels."""
    (*outputs, channel), terms = _own_loops(schedule.kernel, stage)
    reads = _writer(schedule.kernel, stage).reads
    # A vector that has to be gathered should serve the whole tile.
    is_gathered = any(load.offset.stride(channel.var) not in (0, 1) for load in reads)
    if not is_gathered:
        outer, totals = _split_off_totals(outputs, MOST_FALLBACK_TOTALS)
        room = MOST_FALLBACK_TOTALS // math.prod(loop.extent for loop in totals)
        if outer and room > 1 and outer[-1].extent % 2 == 0:  # More totals hide more latency.
            schedule = schedule.split(outer[-1].id, 2, outer=outer[-1].id.suffixed("tile").name)
            (*outputs, channel), terms = _own_loops(schedule.kernel, stage)
    outer, totals = (
        ([], outputs) if is_gathered else _split_off_totals(outputs, MOST_FALLBACK_TOTALS)
    )
    terms.sort(key=lambda loop: size_hint(loop.extent))  # The longest loop goes innermost.
    schedule = schedule.in_order(ids([*outer, *terms, *totals, channel]))
    return _unrolled(schedule, totals).vectorize(channel.id).cache_write(terms[0].id, "tile")


def schedule_safeguards(schedule: Schedule, plan: Plan, lanes: int) -> Schedule:
    """Schedules the fallback and the checks.

    The plan's result must already be in vectors, with a tile's outputs unrolled around them.
    """
    if not plan.safeguards:
        return schedule
    checks, fallback = checks_of(schedule.kernel, plan)[1], _fallback_of(schedule.kernel, plan)
    schedule = schedule.speculate(fallback).compute_at(fallback, branch_of(fallback), "register")
    schedule = _schedule_fallback(schedule, fallback)
    for stage in checks[:-1]:
        schedule = _schedule_check(schedule, stage, checks, lanes)
    return schedule
