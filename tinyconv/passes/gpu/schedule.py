"""The GPU's `tile` pass: makes a loop over blocks of each nest that writes a kernel's result.

It picks the template for each plan, or follows the schedule that was written for it. The templates
are in `products.py`, `threads.py`, `fused_reductions.py` and `transposes.py`.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from itertools import takewhile

from tinyconv.errors import ScheduleError
from tinyconv.ir.loops import (
    Body,
    For,
    Kernel,
    LoopId,
    Plan,
    Store,
    drop_dead_code,
    walk,
)
from tinyconv.ir.schedules import arguments_of
from tinyconv.ir.target import Gpu
from tinyconv.ir.tiling import BlockTiling, RowTiling, ThreadTiling
from tinyconv.passes.gpu.fused_reductions import schedule_rows
from tinyconv.passes.gpu.implicit_gemm import GemmShape
from tinyconv.passes.gpu.legality import can_be_vector, check_for_gpu
from tinyconv.passes.gpu.products import schedule_product
from tinyconv.passes.gpu.routines import tasks_as_threads
from tinyconv.passes.gpu.threads import sum_in_threads, thread_for_each_vector
from tinyconv.passes.gpu.transposes import transpose_tiles
from tinyconv.passes.loop import completion
from tinyconv.passes.loop.contiguity import merge_contiguous, split_at_divisions
from tinyconv.passes.loop.routines import schedule_copies
from tinyconv.passes.loop.schedule import Schedule
from tinyconv.passes.loop.tree import (
    drop_single_steps,
    find_allocation,
    map_loops,
    nest,
    perfect_nest,
    sums_indirectly,
)


def tile_for_gpu(kernel: Kernel, gpu: Gpu) -> Kernel:
    """Schedules one kernel."""
    if kernel.plans[-1].is_routine:
        copy = partial(_schedule_copy, gpu=gpu)
        kernel = tasks_as_threads(schedule_copies(kernel, copy, lambda nest, _: nest), gpu)
        return kernel.with_body(drop_dead_code(drop_single_steps(kernel.body)))
    kernel, written = _with_a_loop(kernel), completion.written_plans(kernel)
    for plan in kernel.plans:
        if isinstance(plan.tiling, RowTiling):
            kernel = schedule_rows(kernel, gpu)
        elif sums_indirectly(kernel, plan):
            kernel = sum_in_threads(Schedule.of(kernel), plan, ThreadTiling(), gpu).kernel
        elif plan.tiling is None:
            kernel = _schedule_copy(kernel, plan.result, gpu)
        elif plan not in written:
            kernel = follow_plan(Schedule.of(kernel), plan, gpu).kernel
    if written:
        with completion.naming(kernel):
            kernel = _follow_written(kernel, gpu)
    return kernel.with_body(drop_dead_code(drop_single_steps(kernel.body)))


def follow_plan(schedule: Schedule, plan: Plan, gpu: Gpu) -> Schedule:
    """Takes the planner's steps for one sum."""
    if isinstance(plan.tiling, BlockTiling):
        return schedule_product(schedule, plan, plan.tiling, gpu)
    assert isinstance(plan.tiling, ThreadTiling)
    return sum_in_threads(schedule, plan, plan.tiling, gpu)


def _with_a_loop(kernel: Kernel) -> Kernel:
    """Gives a scalar result a loop of one step, since a template needs one to bind."""
    stages, body = iter(plan.result for plan in kernel.plans), []
    for statement in kernel.body:
        if isinstance(statement, Store) and statement.target.buffer == kernel.parameters[-1]:
            statement = For.named(LoopId(next(stages), "only"), 1, (statement,))
        body.append(statement)
    return kernel.with_body(tuple(body))


def _schedule_copy(kernel: Kernel, stage: str, gpu: Gpu) -> Kernel:
    schedule = merge_contiguous(split_at_divisions(Schedule.of(kernel), stage), stage)
    transposing = transpose_tiles(schedule.kernel, stage)
    return transposing or thread_for_each_vector(schedule, stage, 1, gpu).kernel


def _follow_written(lowered: Kernel, gpu: Gpu) -> Kernel:
    """Takes the steps of the written schedules, completes them, and checks the outcome."""
    plans = completion.written_plans(lowered)
    state = completion.replay(Schedule.of(lowered), plans).state
    untouched, kernel = completion.untouched_stages(lowered, state.kernel), state.kernel

    def for_gpu(loop: For) -> For:
        if loop.kind == "parallel":
            return replace(loop, kind="block")
        if loop.kind == "vector" and not can_be_vector(loop):
            return replace(loop, kind="unrolled")
        return loop

    for plan, written in plans.items():
        if gemm := arguments_of(written.own_steps, "implicit_gemm"):
            _check_slices(lowered, kernel, str(plan.reduction), GemmShape(*gemm).slices)
        else:
            kernel = completion.widen_long_sums(kernel, plan)
        if plan.result in untouched:
            kernel = completion.fuse_epilogue(kernel, plan, _on_the_grid) or kernel
    kernel = kernel.with_body(map_loops(kernel.body, for_gpu))
    check_for_gpu(kernel, gpu)
    completion.check_scheduled(kernel, state)
    return kernel


def _check_slices(lowered: Kernel, scheduled: Kernel, total: str, slices: int) -> None:
    """Holds a matrix product to its `slices`, which with its parts keep its sums short enough."""
    before, after = (find_allocation(kernel, total).buffer.shape for kernel in (lowered, scheduled))
    totals = math.prod(after[: len(after) - len(before)])  # `rfactor` has added these axes.
    if totals < slices:
        raise ScheduleError(
            f"implicit_gemm() counts on {slices} slices, and rfactor makes {totals}"
        )


def _on_the_grid(body: Body, stage: str) -> Body:
    """Adds a loop over one block, or over one thread, to a nest that has bound none of its own."""
    loops = perfect_nest(body)[0]
    blocks = list(takewhile(lambda loop: loop.kind in ("parallel", "block"), loops))
    inner = blocks[-1].body if blocks else body
    if not any(isinstance(s, For) and s.kind in ("thread", "warp") for s in walk(inner)):
        inner = (For.named(LoopId(stage, "_thread"), 1, inner, "thread"),)
    return nest(blocks or [For.named(LoopId(stage, "_block"), 1, (), "block")], inner)
