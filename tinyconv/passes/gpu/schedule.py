"""GPU schedules. Each nest that writes a kernel's result becomes a loop over blocks.

    for n, h, w, c: y[n, h, w, c] = ...    ->    for block in block(784):
                                                     for thread in thread(256):
                                                         for c in vector(4): y[...] = ...

Each thread computes a vector of results on its own, and neighbouring threads touch neighbouring
memory. Matrix products, reductions of rows and transposing copies have schedules of their own.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tinyconv.errors import LimitError
from tinyconv.ir.expr import loads
from tinyconv.ir.formula import extents
from tinyconv.ir.index import Var
from tinyconv.ir.loops import Allocate, For, Kernel, Plan, Store, specialize, walk
from tinyconv.ir.sizes import is_dynamic, size_hint
from tinyconv.ir.target import WARP, Gpu
from tinyconv.ir.tiling import BlockTiling, RowTiling, Steps, ThreadTiling
from tinyconv.passes.gpu.plan import MOST_THREADS
from tinyconv.passes.gpu.products import matrix_product
from tinyconv.passes.gpu.rows import schedule_rows
from tinyconv.passes.gpu.transposes import transpose_tiles
from tinyconv.passes.gpu.wide_accesses import runs_in_vectors
from tinyconv.passes.loop import (
    cache_write,
    collapse,
    compute_at,
    compute_in_step,
    mark,
    mark_all,
    reorder,
    split,
)
from tinyconv.passes.loop.contiguity import innermost_nest, merge_contiguous, split_at_divisions
from tinyconv.passes.loop.placement import respace
from tinyconv.passes.loop.steps import follow_steps
from tinyconv.passes.loop.strides import main_load, slowest_first
from tinyconv.passes.loop.tree import drop_single_steps, find_loop

MOST_UNROLLED_TERMS = 32
MOST_STATE_BYTES = 47 << 10  # every device gives a block 48 KiB without being asked


def _nest(kernel: Kernel, owner: str) -> tuple[list[Var], Store]:
    variables, store = innermost_nest(kernel, owner)
    assert store
    return variables, store


def _block_size(threads: int, gpu: Gpu) -> int:
    """Smaller blocks let a small nest reach more processors."""
    size = MOST_THREADS
    while size > 2 * WARP and threads < 2 * size * gpu.processors:
        size //= 2
    return size


def _thread_for_each_vector(kernel: Kernel, owner: str, pixels: int, gpu: Gpu) -> Kernel:
    variables, store = _nest(kernel, owner)
    order = slowest_first(variables, store.target)
    lanes, own = gpu.lanes(store.target.dtype), {}
    if pixels > 1:
        own[variables[-1]] = pixels
    if order[-1] in own or runs_in_vectors(store.target, order[-1], lanes):
        own[order[-1]] = lanes
    for var, size in own.items():
        kernel = split(kernel, var.name, size, f"{var.name}_thread")
    outer = [f"{var.name}_thread" if var in own else var.name for var in order]
    kernel = reorder(kernel, [*outer, *(var.name for var in own)])
    for var in own:
        kernel = mark(kernel, var.name, "vector" if var is order[-1] else "unrolled")
    size = _block_size(size_hint(math.prod(extents(variables))) // math.prod(own.values()), gpu)
    kernel = collapse(kernel, outer, thread := f"{owner}.thread")
    kernel = split(kernel, thread, size, block := f"{owner}.block")
    return mark(mark(kernel, thread, "thread"), block, "block")


def _sum_in_each_thread(kernel: Kernel, plan: Plan, lanes: int) -> Kernel:
    *windows, total = plan.stages
    kernel = compute_in_step(kernel, total, site := f"{plan.result}.thread")
    variables, store = _nest(kernel, total)
    over = [var for var in variables if find_loop(kernel, var.name).reduction]
    if not windows:
        over = slowest_first(over, main_load(store.value, loads(store.value)[0]))
        kernel = reorder(kernel, [var.name for var in over])
    for position, var in enumerate(over):
        if (
            not is_dynamic(terms := math.prod(extents(over[position:])))
            and terms <= MOST_UNROLLED_TERMS
        ):
            kernel = mark(kernel, var.name, "unrolled")

    for window in windows:  # one row of it at a time
        kernel = compute_at(kernel, window, over[-2].name if len(over) > 1 else site, "register")
        cells, store = _nest(kernel, window)
        cells = slowest_first(cells, store.target)
        names = [var.name for var in cells]
        kernel = mark_all(reorder(kernel, names), unrolled=names)
        if cells[-1].extent == lanes:
            kernel = mark(kernel, names[-1], "vector")
    return kernel


def _with_a_loop(kernel: Kernel) -> Kernel:
    """A scalar result has no loop to bind, so it gets one of a single step."""
    owners = iter(plan.result for plan in kernel.plans)
    body = (
        For(Var(f"{next(owners)}.only", 1), (s,))
        if isinstance(s, Store) and s.target.buffer == kernel.parameters[-1]
        else s
        for s in kernel.body
    )
    return replace(kernel, body=tuple(body))


def _block_for_each_row(kernel: Kernel, plan: Plan) -> Kernel:
    """Of a recurrence. Its states and gates are shared by the threads of a block."""
    for owner in plan.stages:
        cell, *over = (var.name for var in _nest(kernel, owner)[0])
        kernel = split(kernel, cell, MOST_THREADS, turn := f"{cell}_turn")
        kernel = mark(reorder(kernel, [cell, turn]), cell, "thread")
        kernel = cache_write(kernel, over[0], f"{owner}_sum") if over else kernel
    kept = [s.buffer for s in walk(kernel.body) if isinstance(s, Allocate)]
    if (needed := sum(buffer.bytes for buffer in kept)) > MOST_STATE_BYTES:
        raise LimitError(
            f"a recurrent layer keeps {needed:,} bytes for each row, and on a GPU the most is "
            f"{MOST_STATE_BYTES:,}; use target='cpu'"
        )
    for buffer in (buffer for buffer in kept if buffer.scope == "scratch"):
        kernel = respace(kernel, replace(buffer, scope="shared"))
    return mark(kernel, f"{plan.result}.n", "block")


def tile_for_gpu(kernel: Kernel, gpu: Gpu) -> Kernel:
    kernel = _with_a_loop(kernel)
    for plan in kernel.plans:
        if plan.is_recurrent:
            kernel = _block_for_each_row(kernel, plan)
            continue
        dtype = _nest(kernel, plan.reduction or plan.result)[1].target.dtype
        match plan.tiling:
            case BlockTiling() as tiling:
                kernel = matrix_product(kernel, plan, tiling, gpu)
            case Steps() as steps:
                kernel = follow_steps(kernel, plan, steps, on_gpu=True)
            case RowTiling():
                kernel = schedule_rows(kernel, gpu)
            case ThreadTiling(pixels):
                kernel = _thread_for_each_vector(kernel, plan.result, pixels, gpu)
                kernel = _sum_in_each_thread(kernel, plan, gpu.lanes(dtype))
            case _:
                kernel = merge_contiguous(split_at_divisions(kernel, plan.result), plan.result)
                tiled = transpose_tiles(kernel, *_nest(kernel, plan.result))
                kernel = tiled or _thread_for_each_vector(kernel, plan.result, 1, gpu)
    return replace(kernel, body=specialize(drop_single_steps(kernel.body), {}))
