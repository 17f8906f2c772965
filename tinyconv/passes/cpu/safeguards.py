"""The schedule of a fast algorithm's safeguard, which keeps the slow part off the usual path.

    parallel for each task:
        for each tile: run the quick checks; when they leave a doubt, run the thorough ones
        for each tile and vector of channels:
            finish the fast result
            when the tile is unsafe: compute it by the definition, and finish that in its place

What seldom runs is unrolled little, so that it adds little to the time of compiling.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from tinyconv.ir.expr import Apply, Load, loads, subexpressions
from tinyconv.ir.loops import Kernel, Plan, Store, stores
from tinyconv.passes.loop import (
    cache_write,
    compute_at,
    mark_all,
    reorder,
    rfactor,
    speculate,
    split,
)
from tinyconv.passes.loop.tree import find_allocation, find_loop, path_to, usual_stores

MOST_TOTALS = 9  # in registers at once
FEW_VECTORS = 2  # of channels; a loop over them would cost as much as its work


def _writer(kernel: Kernel, stage: str) -> Store:
    return next(store for store in stores(kernel.body) if store.target.buffer.name == stage)


def _loops(kernel: Kernel, stage: str) -> tuple[list[str], list[str]]:
    """Names the loops of a stage's own nest: those over its cells, and those of its sum."""
    around = path_to(kernel.body, _writer(kernel, stage)) or []
    own = [loop for loop in around if loop.var.name.startswith(f"{stage}.")]
    cells = [loop.var.name for loop in own if not loop.reduction]
    return cells, [loop.var.name for loop in own if loop.reduction]


def _split_off_totals(kernel: Kernel, loops: Sequence[str]) -> tuple[list[str], list[str]]:
    """Divides loops into outer ones, and inner ones whose steps fit in registers."""
    outer, inner, totals = list(loops), list[str](), 1
    while outer and (totals := totals * find_loop(kernel, outer[-1]).var.extent) <= MOST_TOTALS:
        inner.insert(0, outer.pop())
    return outer, inner


def _choice(store: Store, stages: Container[str]) -> tuple[Apply, str] | None:
    """Finds the `where` that may take one of these stages, and that stage."""
    if not any(load.buffer.name in stages for load in store.reads):
        return None
    for part in subexpressions(store.value):
        match part:
            case Apply("where", (_, Load(buffer), _)) if buffer.name in stages:
                return part, buffer.name
    return None


def _choice_of_result(kernel: Kernel, plan: Plan) -> tuple[Store, Apply, str]:
    return next(
        (store, *found)
        for store in stores(kernel.body)
        if store.target.buffer.name not in plan.safeguards
        and (found := _choice(store, plan.safeguards))
    )


def checks_of(kernel: Kernel, plan: Plan) -> tuple[list[str], list[str]]:
    """Names the stages that judge the whole layer, and those that judge each tile."""
    if not plan.safeguards:
        return [], []
    fallback = _choice_of_result(kernel, plan)[2]
    checks = [stage for stage in plan.safeguards if stage != fallback]
    whole = [stage for stage in checks if not find_allocation(kernel, stage).buffer.shape]
    return whole, [stage for stage in checks if stage not in whole]


def place_checks(kernel: Kernel, checks: Sequence[str]) -> Kernel:
    """Move the others into the last, which is the verdict on each tile, and branch to the rare."""
    *feeders, verdict = checks
    tile, store = _loops(kernel, verdict)[0][-1], _writer(kernel, verdict)
    found = _choice(store, feeders)
    assert found
    kernel, branch = speculate(kernel, store, *found)
    usual = {load.buffer.name for load in loads(found[0].arguments[0])}
    for stage in reversed(feeders):
        if stage in usual:
            usual |= {load.buffer.name for load in _writer(kernel, stage).reads}
        kernel = compute_at(kernel, stage, tile if stage in usual else branch, "register")
    return kernel


def _schedule_check(kernel: Kernel, stage: str, checks: Container[str], lanes: int) -> Kernel:
    """Vectorise a sum over the input's channels, with enough totals to hide its latency."""
    store, (cells, terms) = _writer(kernel, stage), _loops(kernel, stage)
    is_usual = any(store is other for other in usual_stores(kernel.body))
    if all(load.buffer.name in checks for load in store.reads):
        return mark_all(kernel, unrolled=terms) if is_usual else kernel
    *others, channel = terms
    cells, totals = _split_off_totals(kernel, cells) if is_usual else (cells, [])
    is_one_total = all(find_loop(kernel, name).var.extent == 1 for name in totals)
    kernel = split(kernel, channel, lanes, vectors := f"{channel}_vector")
    kernel = reorder(kernel, [*cells, vectors, *others, *totals, channel])
    is_short = is_usual and find_loop(kernel, vectors).var.extent <= FEW_VECTORS
    kernel = mark_all(kernel, unrolled=[vectors, *totals] if is_short else totals, vector=[channel])
    kernel = cache_write(kernel, vectors, f"{stage}_lanes", apart=channel)
    if is_usual and is_one_total and others:
        column = max(others, key=lambda name: find_loop(kernel, name).var.extent)
        kernel = rfactor(mark_all(kernel, unrolled=[column]), column)
    return kernel


def _schedule_fallback(kernel: Kernel, stage: str) -> Kernel:
    (*outputs, channel), terms = _loops(kernel, stage)
    lane, reads = find_loop(kernel, channel).var, _writer(kernel, stage).reads
    # A vector that has to be gathered should serve the whole tile.
    is_gathered = any(load.offset.stride(lane) not in (0, 1) for load in reads)
    outer, totals = ([], outputs) if is_gathered else _split_off_totals(kernel, outputs)
    kernel = reorder(kernel, [*outer, *terms, *totals, channel])
    kernel = mark_all(kernel, unrolled=totals, vector=[channel])
    return cache_write(kernel, terms[0], f"{stage}_tile")


def schedule_safeguards(kernel: Kernel, plan: Plan, lanes: int) -> Kernel:
    """The plan's result must already be in vectors, with a tile's outputs unrolled around them."""
    if not plan.safeguards:
        return kernel
    checks = checks_of(kernel, plan)[1]
    store, choice, fallback = _choice_of_result(kernel, plan)
    kernel, branch = speculate(kernel, store, choice, fallback)
    kernel = _schedule_fallback(compute_at(kernel, fallback, branch, "register"), fallback)
    for stage in checks[:-1]:
        kernel = _schedule_check(kernel, stage, checks, lanes)
    return kernel
