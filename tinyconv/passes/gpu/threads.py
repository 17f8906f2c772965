"""The schedule templates in which each of a GPU's threads computes its results on its own.

    for n, h, w, c: y[n, h, w, c] = ...    ->    for block in block(784):
                                                     for thread in thread(256):
                                                         for c in vector(4): y[...] = ...

Neighbouring threads touch neighbouring memory. That serves element-wise kernels, and reductions
that are no matrix product, such as pools and depthwise layers.
"""

from __future__ import annotations

import math

from tinyconv.ir.expr import Load
from tinyconv.ir.loops import For, LoopId, Plan, Store
from tinyconv.ir.sizes import is_dynamic, size_hint
from tinyconv.ir.target import WARP, Gpu
from tinyconv.ir.tiling import ThreadTiling
from tinyconv.passes.gpu.plan import MOST_THREADS
from tinyconv.passes.gpu.wide_accesses import runs_in_vectors
from tinyconv.passes.loop.schedule import Schedule
from tinyconv.passes.loop.strides import main_load, step
from tinyconv.passes.loop.tree import ids, innermost_nest

MOST_UNROLLED_TERMS = 32


def _nest(schedule: Schedule, stage: str) -> tuple[list[For], Store]:
    loops, store = innermost_nest(schedule.kernel, stage)
    assert store
    return loops, store


def _in_memory_order(loops: list[For], access: Load) -> list[For]:
    return sorted(loops, key=lambda loop: -step(access, loop.var))


def _block_size(threads: int, gpu: Gpu) -> int:
    """Returns the threads in a block. Smaller blocks let a small nest reach more processors."""
    size = MOST_THREADS
    while size > 2 * WARP and threads < 2 * size * gpu.processors:
        size //= 2
    return size


def thread_for_each_vector(schedule: Schedule, stage: str, pixels: int, gpu: Gpu) -> Schedule:
    """Gives each thread one vector of a stage's results, at each of `pixels` neighbours."""
    loops, store = _nest(schedule, stage)
    order, lanes = _in_memory_order(loops, store.target), gpu.lanes(store.target.dtype)
    lane = order[-1]
    per_thread = {loops[-1].id: pixels} if pixels > 1 else {}  # the steps that one thread takes
    if lane.id in per_thread or runs_in_vectors(store.target, lane.var, lanes):
        per_thread[lane.id] = lanes
    for loop, size in per_thread.items():
        schedule = schedule.split(loop, size, outer=loop.suffixed("thread").name)
    outer = [loop.suffixed("thread") if loop in per_thread else loop for loop in ids(order)]
    schedule = schedule.in_order([*outer, *per_thread])
    for loop in per_thread:
        schedule = schedule.vectorize(loop) if loop == lane.id else schedule.unroll(loop)

    results = size_hint(math.prod(loop.extent for loop in loops))
    thread, block = LoopId(stage, "thread"), LoopId(stage, "block")
    return (
        schedule.fuse_as(thread.name, *outer)
        .split(
            thread, _block_size(results // math.prod(per_thread.values()), gpu), outer=block.name
        )
        .bind("thread", thread)
        .bind("block", block)
    )


def _load_window(schedule: Schedule, window: str, site: LoopId, lanes: int) -> Schedule:
    """Loads the inputs that a thread's pixels share into registers, in each step of `site`."""
    schedule = schedule.compute_at(window, site, "register")
    loops, store = _nest(schedule, window)
    *outer, last = _in_memory_order(loops, store.target)
    schedule = schedule.in_order(ids([*outer, last]))
    if last.extent != lanes:
        return schedule.unroll(*ids(outer), last.id)
    return (schedule.unroll(*ids(outer)) if outer else schedule).vectorize(last.id)


def sum_in_threads(schedule: Schedule, plan: Plan, tiling: ThreadTiling, gpu: Gpu) -> Schedule:
    """Takes all the steps for a sum in which each thread reads its own terms."""
    *windows, total = plan.stages
    lanes, thread = gpu.lanes(_nest(schedule, total)[1].target.dtype), LoopId(plan.result, "thread")
    schedule = thread_for_each_vector(schedule, plan.result, tiling.pixels, gpu)
    schedule = schedule.compute_in_step(total, thread)
    loops, store = _nest(schedule, total)
    over = [loop for loop in loops if loop.reduction]
    if not windows:
        over = _in_memory_order(over, main_load(store.value, store.reads[0]))
        schedule = schedule.in_order(ids(over))
    for place, loop in enumerate(over):
        terms = math.prod(inner.extent for inner in over[place:])
        if not is_dynamic(terms) and terms <= MOST_UNROLLED_TERMS:
            schedule = schedule.unroll(loop.id)
    for window in windows:  # One row of it is loaded at a time.
        schedule = _load_window(schedule, window, over[-2].id if len(over) > 1 else thread, lanes)
    return schedule
