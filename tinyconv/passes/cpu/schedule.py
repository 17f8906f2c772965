"""The CPU's `tile` pass: gives each kernel its schedule, from a template or from explicit steps.

    for o, h, w, c, kh, kw: sum[o, h, w] += ...        for h_task in parallel(14):
    for o, h, w: y[h, w, o] = relu(sum[o, h, w])           for o_tile, w_tile:
                                                 ->            sum = register(f32[2, 6, 8], fill=0)
                                                               for kh, kw, c: <6 by 2 vectors>
                                                               <epilogue, 6 by 2 vectors>

Lowering leaves a `Plan` for each layer in a kernel, which names its stages and holds one of:

    Tiling           the sizes that the planner's search, or the tuner, chose for a sum
    RowTiling        the same for a fused reduction, such as a softmax
    WrittenSchedule  the steps that a user gave
    None             a copy, or a sum at computed positions, each of which has one schedule

A *template* is a function that calls the primitives of a `Schedule`, as a user's function does,
with a tiling as its parameters. A *chain* is a kernel of several layers, fused depth first.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tinyconv.errors import ScheduleError
from tinyconv.ir.loops import Allocate, For, Kernel, Plan, accesses, drop_dead_code, stores, walk
from tinyconv.ir.target import Cpu
from tinyconv.ir.tiling import RowTiling, Tiling
from tinyconv.passes.cpu.copies import schedule_copy, spread_over_threads
from tinyconv.passes.cpu.fused_reductions import schedule_rows, schedule_tile_of_rows
from tinyconv.passes.cpu.indirect_sums import schedule_indirect_sum
from tinyconv.passes.cpu.long_sums import spill_long_totals, totals_to_spill
from tinyconv.passes.cpu.reductions import schedule_task
from tinyconv.passes.cpu.tasks import divide_rows, make_tasks, task_loops
from tinyconv.passes.loop import completion
from tinyconv.passes.loop.routines import schedule_copies
from tinyconv.passes.loop.schedule import Schedule
from tinyconv.passes.loop.tree import (
    drop_single_steps,
    ids,
    innermost_nest,
    loops_around,
    map_loops,
    sums_indirectly,
    writers_of,
)


def tile(kernel: Kernel, cpu: Cpu) -> Kernel:
    """Schedules one kernel: a routine, a fused reduction, or any mix of sums and copies."""
    is_chain, last = any(plan.is_fused_tile for plan in kernel.plans), kernel.plans[-1]
    if last.is_routine:
        kernel = _schedule_routine(kernel, cpu)
    elif isinstance(last.tiling, RowTiling) and not is_chain:
        kernel = schedule_rows(kernel, cpu)
    else:
        written = completion.written_plans(kernel)
        planned = [plan for plan in kernel.plans if plan not in written]
        if not (written and is_chain):  # A written schedule places all the layers of its chain.
            kernel = follow_plans(Schedule.of(kernel), planned, cpu).kernel
        if written:
            with completion.naming(kernel):
                kernel = _follow_written(kernel, cpu)
        for plan in planned:
            if isinstance(plan.tiling, RowTiling):
                kernel = schedule_tile_of_rows(kernel, plan, cpu)
    kernel = spill_long_totals(kernel)
    return kernel.with_body(drop_dead_code(drop_single_steps(kernel.body)))


def follow_plans(schedule: Schedule, plans: Sequence[Plan], cpu: Cpu) -> Schedule:
    """Takes the planner's steps for some plans of a kernel."""
    # Every stage is placed before any is cut into register tiles. Otherwise the bounds that
    # `compute_at` infers would grow to a multiple of the reader's tile.
    for plan in reversed(plans):
        if isinstance(plan.tiling, RowTiling) and plan.tiling.task:
            schedule = divide_rows(schedule, plan, plan.tiling)
        if plan.is_fused_tile:
            schedule = schedule.compute_at(plan.result, task_loops(plans[-1])[-1])
        if isinstance(plan.tiling, RowTiling):
            for stage in reversed(plan.stages):
                schedule = schedule.compute_at(stage, task_loops(plans[-1])[-1])
        if isinstance(plan.tiling, Tiling):
            schedule = make_tasks(schedule, plan, plan.tiling, cpu.threads)
    for plan in plans:
        if isinstance(plan.tiling, Tiling):
            schedule = schedule_task(schedule, plan, plan.tiling)
        elif sums_indirectly(schedule.kernel, plan):
            schedule = schedule_indirect_sum(schedule, plan, cpu)
        elif plan.tiling is None:
            schedule = schedule_copy(schedule, plan.result, _lanes(schedule.kernel, cpu))
            schedule = spread_over_threads(schedule, plan.result, cpu.threads)
    return schedule.prefetch() if any(isinstance(p.tiling, Tiling) for p in plans) else schedule


def _schedule_routine(kernel: Kernel, cpu: Cpu) -> Kernel:
    """Vectorises the copies in a routine, and shares among threads those that are in no task."""

    def vectorized(copy: Kernel, stage: str) -> Schedule:
        return schedule_copy(Schedule.of(copy), stage, cpu.lanes(stores(copy.body)[0].target.dtype))

    return schedule_copies(
        kernel,
        lambda copy, stage: spread_over_threads(vectorized(copy, stage), stage, cpu.threads).kernel,
        lambda copy, stage: vectorized(copy, stage).kernel,
    )


def _lanes(kernel: Kernel, cpu: Cpu) -> int:
    """Returns a vector's lanes in the dtype of the kernel's result, its last parameter."""
    return cpu.lanes(kernel.parameters[-1].dtype)


def _follow_written(lowered: Kernel, cpu: Cpu) -> Kernel:
    """Takes the steps of the written schedules, completes them, and checks the outcome."""
    plans = completion.written_plans(lowered)
    state = completion.replay(Schedule.of(lowered), plans).state
    untouched = completion.untouched_stages(lowered, state.kernel)
    kernel = completion.place_staged_inputs(state)
    for plan in plans:
        kernel = completion.widen_long_sums(kernel, plan, totals_to_spill(kernel))
        if plan.result in untouched:
            kernel = _complete(kernel, plan, untouched, cpu)

    def on_one_thread(loop: For) -> For:
        """Makes a loop over the threads of a GPU's block serial, so one schedule can serve both."""
        return replace(loop, kind="serial") if loop.kind == "thread" else loop

    kernel = kernel.with_body(map_loops(kernel.body, on_one_thread))
    completion.check_scheduled(kernel, state)
    _check_for_cpu(kernel)
    return kernel


def _sum_innermost_in_registers(schedule: Schedule, total: str) -> Schedule:
    """Where a tile of totals is too large for registers, keeps its innermost part in them."""
    kernel = schedule.kernel
    writer = next(iter(writers_of(kernel.body, total)), None)
    if not (writer and writer.combine and writer.target.buffer.scope == "scratch"):
        return schedule
    outermost_term = None
    for loop in reversed(loops_around(kernel.body, writer) or []):
        if loop.reduction:
            outermost_term = loop.id
        elif loop.kind == "serial":  # It steps to other totals, which no register can follow.
            break
    if outermost_term and outermost_term in ids(innermost_nest(kernel, outermost_term.stage)[0]):
        return schedule.cache_write(outermost_term, name="registers")
    return schedule


def _complete(kernel: Kernel, plan: Plan, untouched: set[str], cpu: Cpu) -> Kernel:
    """Gives a default to each other stage of a plan whose steps shape only the sum's loops."""
    fused = completion.fuse_epilogue(kernel, plan)
    schedule = Schedule.of(fused or kernel)
    if fused:
        schedule = _sum_innermost_in_registers(schedule, str(plan.reduction))
    for stage in plan.stages if fused else (*plan.stages, plan.result):
        store = innermost_nest(schedule.kernel, stage)[1]
        if stage in untouched and store and not store.combine:
            schedule = schedule_copy(schedule, stage, _lanes(kernel, cpu))
    return schedule.kernel


def _check_for_cpu(kernel: Kernel) -> None:
    """Refuses the steps that are for a GPU, and registers that threads would have to share."""
    for statement in walk(kernel.body):
        match statement:
            case For(kind="block" | "warp" | "matrix" | "async"):
                raise ScheduleError(
                    f"{statement.id} is a {statement.kind} loop, which is for a GPU"
                )
            case Allocate(buffer) if buffer.scope not in ("scratch", "register") or buffer.storage:
                storage = "narrowed" if buffer.storage else f"a {buffer.scope} buffer"
                raise ScheduleError(f"{buffer.name} is {storage}, which is for a GPU")
            case For(_, body, "parallel"):
                own = {inner.buffer for inner in walk(body) if isinstance(inner, Allocate)}
                for buffer in {access.buffer for access in accesses(body)} - own:
                    if buffer.scope == "register":
                        raise ScheduleError(
                            f"the threads of {statement.id} cannot share the registers of "
                            f"{buffer.name}"
                        )
