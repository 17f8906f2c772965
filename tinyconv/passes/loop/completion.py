"""Applies a written schedule to its kernel, and completes what it leaves unsaid.

    split("o", 8).reorder("o", "w", "c", "o.i").vectorize("o.i")

    for o, w, c: sum[o, w] += ...                   for o, w:
    for o, w: y[o, w] = relu(sum[o, w])      ->         sum = register(f32[8], fill=0)
                                                        for c, o_i in vector(8): sum[o_i] += ...
                                                        for o_i in vector(8): y[...] = ...

Most written schedules shape only the sum's loops, and the epilogue then follows those. One that
schedules the result's loops too, as the planner's does, is taken as it stands.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Container, Iterator
from contextlib import contextmanager
from dataclasses import replace

from tinyconv.errors import CompilerError, LimitError, ScheduleError
from tinyconv.ir.binding import symbols_in
from tinyconv.ir.expr import Apply, Buffer, Load, Scope, replaced
from tinyconv.ir.formula import extents
from tinyconv.ir.index import Index
from tinyconv.ir.loops import Allocate, Body, For, If, Kernel, Let, Plan, Store, When, specialize
from tinyconv.ir.schedules import WrittenSchedule, sections
from tinyconv.ir.sizes import Symbol, is_dynamic, upper_bound
from tinyconv.ir.verify_loops import verify_kernel
from tinyconv.ir.work import check_kernel_size
from tinyconv.passes.loop.caching import widen_sum
from tinyconv.passes.loop.nests import check_kind
from tinyconv.passes.loop.placement import compute_at
from tinyconv.passes.loop.schedule import Schedule
from tinyconv.passes.loop.state import KernelState
from tinyconv.passes.loop.tree import (
    copy_loops,
    edit,
    find_allocation,
    innermost_nest,
    loops_around,
    map_loops,
    map_stores,
    nest,
    reads_of,
    writers_of,
)

# A longer sum is kept in float64. Products vary in sign, so they can go on for longer.
MOST_FLOAT32_TERMS, MOST_FLOAT32_PRODUCTS = 640, 8192


def written_plans(kernel: Kernel) -> dict[Plan, WrittenSchedule]:
    """Maps each plan of a kernel that has a written schedule to that."""
    return {p: p.tiling for p in kernel.plans if isinstance(p.tiling, WrittenSchedule)}


@contextmanager
def naming(kernel: Kernel) -> Iterator[None]:
    """Says, in a refusal, whose schedule it is. A kernel is named after its layer."""
    try:
        yield
    except (ScheduleError, LimitError) as error:
        raise ScheduleError(f"the schedule of the kernel {kernel.name}: {error}") from None


def replay(schedule: Schedule, plans: dict[Plan, WrittenSchedule]) -> Schedule:
    """Takes the steps of each written schedule that concern these plans, in their order."""
    for steps in dict.fromkeys(written.steps for written in plans.values()):
        sums = {
            subject: plan.reduction
            for plan, written in plans.items()
            if written.steps == steps
            for subject in written.subjects
        }
        for subject, run in sections(steps):
            if total := sums.get(subject):
                schedule = schedule.on(total)
                for step in run:
                    schedule = schedule.take(step)
    return schedule


def untouched_stages(lowered: Kernel, scheduled: Kernel) -> set[str]:
    """Names the stages whose loops are still as `lower_to_loops` made them, and where they were."""

    def outermost_nests(kernel: Kernel) -> dict[str, list[For]]:
        tops = [loop for loop in kernel.body if isinstance(loop, For)]
        nests = (innermost_nest(kernel.with_body((top,)), top.id.stage)[0] for top in tops)
        return {
            top.id.stage: [loop.around(()) for loop in loops]
            for top, loops in zip(tops, nests, strict=True)
            if loops and loops[0] is top
        }

    before, after = outermost_nests(lowered), outermost_nests(scheduled)
    return {stage for stage, loops in before.items() if after.get(stage) == loops}


def place_staged_inputs(state: KernelState) -> Kernel:
    """Carries out each `stage_input(loop)`, which had to wait until the loops were final."""
    kernel = state.kernel
    for total, site in state.staged_at:
        if site not in [loop.id for loop in state.outside_sum(total)]:
            raise ScheduleError(
                f"the input is staged at {site.name}, which must stay outside the sum"
            )
        plan = next(plan for plan in kernel.plans if plan.reduction == total)
        for stage in reversed(plan.stages[: plan.stages.index(total)]):
            if stage not in plan.weights:
                kernel = compute_at(kernel, stage, site, "scratch")
    return kernel


def _epilogue_at(result: Store, loops: list[For], total: Load) -> Store | None:
    """Rewrites the result's store for the element `total`, if it is element-wise in the sum."""
    reads = {load for load in result.reads if load.buffer == total.buffer}
    if len(reads) != 1:
        return None
    (read,) = reads
    positions = {}
    for own, position, size in zip(read.indices, total.indices, total.buffer.shape, strict=True):
        if own.variable and own.variable.extent == size and own.variable not in positions:
            positions[own.variable] = position
        elif own != Index(()) or size != 1:
            return None
    if any(loop.extent != 1 and loop.var not in positions for loop in loops):
        return None
    moved = specialize((result,), positions)
    return moved[0] if moved and isinstance(moved[0], Store) else None


def fuse_epilogue(
    kernel: Kernel, plan: Plan, on_grid: Callable[[Body, str], Body] | None = None
) -> Kernel | None:
    """Moves the result's nest into the sum's loops, just after each tile of results is finished.

    This is TVM's `reverse_compute_at`. The tile stays in registers if its loops are unrolled or a
    vector. On a GPU it always does, and `on_grid` finishes the fused nest. Returns None if the
    result is not an element-wise function of the sum.
    """
    assert plan.reduction
    allocation, writers = (
        find_allocation(kernel, plan.reduction),
        writers_of(kernel.body, plan.reduction),
    )
    result_loops, result = innermost_nest(kernel, plan.result)
    if result is None or len(writers) != 1 or loops_around(kernel.body, allocation):
        return None
    (writer,) = writers
    around = loops_around(kernel.body, writer) or []
    outer = KernelState(kernel).outside_sum(plan.reduction)
    tile = [loop for loop in around[len(outer) :] if not loop.reduction]
    epilogue = _epilogue_at(result, result_loops, writer.target)
    is_only_reader = reads_of(kernel.body, plan.reduction) == reads_of((result,), plan.reduction)
    if not (around and epilogue and is_only_reader) or is_dynamic(*(x.extent for x in tile)):
        return None

    fits = on_grid is not None or all(loop.kind != "serial" or loop.extent == 1 for loop in tile)
    counters = [loop.var for loop in tile]
    scope: Scope = "register" if fits else "scratch"
    totals = Buffer(plan.reduction, extents(counters), writer.target.dtype, scope)[*counters]
    summed = {loop.var for loop in around if loop.reduction}
    inside = [c for c in writer.guard if summed.isdisjoint(c.slack.variables)]
    value = replaced(epilogue.value, writer.target, totals)
    epilogue = Store(epilogue.target, value, guard=(*inside, *epilogue.guard))
    copies, renamed = copy_loops([*outer, *tile], plan.result)
    finish = nest(copies[len(outer) :], specialize((epilogue,), {v: renamed[v] for v in counters}))

    def into_tile(store: Store) -> Store:
        return replace(store, target=totals) if store is writer else store

    summing = map_stores(outer[-1].body if outer else (around[0],), into_tile)
    body: Body = (Allocate(totals.buffer, allocation.fill), *summing, *finish)
    if outer:
        # The outer loops now finish the result, so they take its name.
        kernel_part = edit(kernel.with_body((outer[0],)), (outer[-1], (outer[-1].around(body),)))
        names = {old.id: new for old, new in zip(outer, copies, strict=False)}
        body = map_loops(kernel_part.body, lambda loop: names.get(loop.id, loop).around(loop.body))
        body = specialize(body, {loop.var: renamed[loop.var] for loop in outer})
    if on_grid:
        body = on_grid(body, plan.result)
    return edit(kernel, (allocation, ()), (around[0], ()), (result_loops[0], body))


def _accumulators(kernel: Kernel, total: str, others: Collection[str]) -> Iterator[Store]:
    """Yields the store to a sum, and those to the buffers that `cache_write` put before it."""
    for store in writers_of(kernel.body, total):
        yield store
        for buffer in dict.fromkeys(load.buffer for load in store.reads):
            if buffer.scope != "argument" and buffer.name not in others:
                yield from _accumulators(kernel, buffer.name, others)


def widen_long_sums(kernel: Kernel, plan: Plan, spilled: Container[str] = ()) -> Kernel:
    """Keeps in float64 each total of a plan's sum to which too many terms are added in turn.

    It leaves the `spilled` totals, which the target keeps accurate in its own way.
    """
    assert plan.reduction
    others = {stage for other in kernel.plans for stage in (other.result, *other.stages)}
    too_long = []
    for store in _accumulators(kernel, plan.reduction, others):
        if store.combine != "add" or store.target.dtype != "float32":
            continue
        allocation = find_allocation(kernel, store.target.buffer.name)
        outside = len(loops_around(kernel.body, allocation) or [])
        inside = (loops_around(kernel.body, store) or [])[outside:]
        terms = math.prod(upper_bound(loop.extent) for loop in inside if loop.reduction)
        applied = {part.function for part in store.parts if isinstance(part, Apply)}
        is_product = "mul" in applied and len(set(store.reads)) > 1
        if terms > (MOST_FLOAT32_PRODUCTS if is_product else MOST_FLOAT32_TERMS):
            too_long.append(store.target.buffer.name)
    for buffer in too_long:
        if buffer not in spilled:
            kernel = widen_sum(kernel, buffer)
    return kernel


def _check_sizes(body: Body, known: frozenset[Symbol]) -> None:
    """Refuses a use of a size outside the `Let` that sets it."""
    for statement in body:
        inner: Body = ()
        used: object = statement
        match statement:
            case For():
                inner, used = statement.body, statement.var
            case If():
                inner, used = statement.then + statement.otherwise, statement.guard
            case When():
                inner, used = statement.body, statement.condition
            case Let():
                used = statement.value
        for symbol in symbols_in(used):
            if symbol not in known and symbol.definition is None:
                raise ScheduleError(f"{symbol} is needed outside the loop that has its bounds")
        _check_sizes(inner, known)
        if isinstance(statement, Let):
            known |= {statement.symbol}


def check_scheduled(kernel: Kernel, state: KernelState) -> None:
    """Refuses what only a whole schedule shows to be wrong, on any target."""
    for loop in state.unplaced:
        raise ScheduleError(f"split_evenly made {loop}, and no place_bounds follows")
    for marked in kernel.loops.values():  # `compute_at` may have changed its extent since.
        check_kind(marked, marked.kind)
    _check_sizes(kernel.body, frozenset(kernel.sizes))
    try:
        verify_kernel(kernel)
    except CompilerError as error:
        raise ScheduleError(f"its steps do not fit together: {error}") from None
    check_kernel_size(kernel)
