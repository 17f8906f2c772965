"""CPU schedules: the sequences of loop transforms that carry out each kernel's plans.

for o, h, w, c, kh, kw: sum[o, h, w] += ...        for h_task in parallel(14):
for o, h, w: y[h, w, o] = relu(sum[o, h, w])           for o_tile, w_tile:
                                             ->            sum = register(f32[2, 6, 8], fill=0)
                                                           for kh, kw, c: <unrolled 6 by 2 vectors>
                                                           <epilogue, 6 by 2 vectors>
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.ir.loops import Kernel, Plan, specialize
from tinyconv.ir.target import Cpu
from tinyconv.ir.tiling import RowTiling, Steps, Tiling
from tinyconv.passes.cpu.copies import schedule_copy, spread_over_threads
from tinyconv.passes.cpu.reductions import make_tasks, schedule_task
from tinyconv.passes.cpu.rows import schedule_band_of_rows, schedule_rows
from tinyconv.passes.loop import cache_write, compute_at, mark_all, reorder, split
from tinyconv.passes.loop.contiguity import innermost_nest
from tinyconv.passes.loop.steps import follow_steps
from tinyconv.passes.loop.tree import drop_single_steps

STEP_VECTORS = 8  # enough sums to hide the latency of each


def tile(kernel: Kernel, cpu: Cpu) -> Kernel:
    is_rows = isinstance(last := kernel.plans[-1].tiling, RowTiling) and not last.task
    usual = _schedule_steps if kernel.plans[-1].is_recurrent else _follow_plans
    kernel = (schedule_rows if is_rows else usual)(kernel, cpu)
    return replace(kernel, body=specialize(drop_single_steps(kernel.body), {}))


def _rows_into_tasks(kernel: Kernel, plan: Plan, tiling: RowTiling) -> tuple[Kernel, str]:
    own = [var.name for var in innermost_nest(kernel, plan.result)[0]]
    tasks = [f"{plan.result}.{axis}_task" for axis, _ in tiling.task]
    for task, (axis, size) in zip(tasks, tiling.task, strict=True):
        kernel = split(kernel, f"{plan.result}.{axis}", size, task)
    return mark_all(reorder(kernel, tasks + own), parallel=tasks), tasks[-1]


def _follow_plans(kernel: Kernel, cpu: Cpu) -> Kernel:
    lanes = cpu.lanes(kernel.parameters[-1].dtype)
    # Every box is sized before any is cut into register tiles, which would round it up.
    tasks: dict[Plan, str] = {}
    for plan in reversed(kernel.plans):
        stages = plan.stages if isinstance(plan.tiling, RowTiling) else ()
        if isinstance(plan.tiling, RowTiling) and plan.tiling.task:
            kernel, tasks[plan] = _rows_into_tasks(kernel, plan, plan.tiling)
        for name in (*[plan.result] * plan.banded, *reversed(stages)):
            kernel = compute_at(kernel, name, tasks[kernel.plans[-1]])
        if isinstance(plan.tiling, Tiling):
            kernel, tasks[plan] = make_tasks(kernel, plan, plan.tiling, cpu.threads)
    for plan in kernel.plans:
        if isinstance(plan.tiling, Tiling):
            kernel = schedule_task(kernel, plan, plan.tiling, tasks[plan])
        elif isinstance(plan.tiling, Steps):
            kernel = follow_steps(kernel, plan, plan.tiling)
            for stage in (stage for stage in plan.stages if stage != plan.reduction):
                kernel = schedule_copy(kernel, stage, lanes)
        elif isinstance(plan.tiling, RowTiling):
            kernel = schedule_band_of_rows(kernel, plan, tasks[kernel.plans[-1]], cpu)
        else:
            kernel = schedule_copy(kernel, plan.result, lanes)
            kernel = spread_over_threads(kernel, plan.result, cpu.threads)
    return kernel


def _schedule_steps(kernel: Kernel, cpu: Cpu) -> Kernel:
    """Threads divide the rows of a recurrence. A step is too short to share."""
    lanes, (plan,) = cpu.lanes(kernel.parameters[-1].dtype), kernel.plans
    for owner in plan.stages:
        gate, *over = (var.name for var in innermost_nest(kernel, owner)[0])
        if not over:
            kernel = schedule_copy(kernel, owner, lanes)
            continue
        kernel = split(kernel, gate, STEP_VECTORS * lanes, tiles := f"{gate}_tile")
        kernel = split(kernel, gate, lanes, vectors := f"{gate}_vector")
        kernel = reorder(kernel, [tiles, *over, vectors, gate])
        kernel = mark_all(kernel, unrolled=[vectors], vector=[gate])
        kernel = cache_write(kernel, over[0], f"{owner}_tile")
    return spread_over_threads(kernel, plan.result, cpu.threads)
