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
from tinyconv.ir.tiling import RowTiling, Tiling
from tinyconv.passes.cpu.copies import schedule_copy, spread_over_threads
from tinyconv.passes.cpu.reductions import make_tasks, schedule_task
from tinyconv.passes.cpu.rows import schedule_band_of_rows, schedule_rows
from tinyconv.passes.loop import compute_at
from tinyconv.passes.loop.tree import drop_single_steps


def tile(kernel: Kernel, cpu: Cpu) -> Kernel:
    is_rows = isinstance(kernel.plans[-1].tiling, RowTiling)
    kernel = schedule_rows(kernel, cpu) if is_rows else _follow_plans(kernel, cpu)
    return replace(kernel, body=specialize(drop_single_steps(kernel.body), {}))


def _follow_plans(kernel: Kernel, cpu: Cpu) -> Kernel:
    lanes = cpu.lanes(kernel.parameters[-1].dtype)
    # Every box is sized before any is cut into register tiles, which would round it up.
    tasks: dict[Plan, str] = {}
    for plan in reversed(kernel.plans):
        stages = plan.stages if isinstance(plan.tiling, RowTiling) else ()
        for name in (plan.result, *reversed(stages)) if plan.banded else ():
            kernel = compute_at(kernel, name, tasks[kernel.plans[-1]])
        if isinstance(plan.tiling, Tiling):
            kernel, tasks[plan] = make_tasks(kernel, plan, plan.tiling, cpu.threads)
    for plan in kernel.plans:
        if isinstance(plan.tiling, Tiling):
            kernel = schedule_task(kernel, plan, plan.tiling, tasks[plan])
        elif plan.banded:
            kernel = schedule_band_of_rows(kernel, plan, tasks[kernel.plans[-1]], cpu)
        else:
            kernel = schedule_copy(kernel, plan.result, lanes)
            kernel = spread_over_threads(kernel, plan.result, cpu.threads)
    return kernel
