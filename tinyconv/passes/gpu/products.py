"""The schedule template of a GPU's matrix product, on the ordinary units or on tensor cores.

    for m_block, o_block in block(98, 2):                 a tile of pixels by channels
        own = fragment(f32[2, 2, 4, 2, 16, 16], fill=0)
        for slab in range(18):
            for t in thread(128): <copy a later slab of each operand to shared memory>
            for m, o in warp(2, 2): <load fragments of this slab, and multiply them>
        for m, o in warp(2, 2): <store the sums to shared memory>
        for t in thread(128): <epilogue>

It starts from `sum[m, o] += patches[m, k] * filters[o, k]`, as `lower_reductions` writes it, and a
`BlockTiling` holds its parameters. On the ordinary units, threads and vectors take the place of
warps and fragments. The sums pass through shared memory so that the epilogue can run along the
result, whatever its layout.
"""

from __future__ import annotations

from collections.abc import Iterator

from tinyconv.ir.dtypes import ITEM_SIZE, Narrow
from tinyconv.ir.expr import Const, Expr, Load, Select, unconditional
from tinyconv.ir.index import Var
from tinyconv.ir.loops import For, LoopId, Plan, Store
from tinyconv.ir.target import ACCESS_BYTES, MATRIX_ROW_BYTES, MATRIX_ROWS, WARP, Gpu
from tinyconv.ir.tiling import BlockTiling
from tinyconv.passes.gpu.wide_accesses import is_one_access
from tinyconv.passes.loop.schedule import Schedule
from tinyconv.passes.loop.strides import step
from tinyconv.passes.loop.tree import find_allocation, ids, innermost_nest

MOST_CACHED_OPERANDS = 3  # of an epilogue


def _nest(schedule: Schedule, stage: str) -> tuple[list[For], Store]:
    loops, store = innermost_nest(schedule.kernel, stage)
    assert store
    return loops, store


def _loops(stage: str, *names: str) -> list[LoopId]:
    return [LoopId(stage, name) for name in names]


def _deal_to_threads(
    schedule: Schedule, loops: list[LoopId], width: int, threads: int, down: bool
) -> Schedule:
    """Gives each thread pieces of `width` steps of the last loop, in unrolled rounds.

    Neighbouring threads take neighbouring pieces of a row or, with `down`, neighbouring rows.
    """
    *outer, row, column = loops
    pieces, rows, thread, rounds = _loops(row.stage, "piece", "rows", "thread", "round")
    schedule = schedule.split(column, width, outer=pieces.name)
    order = [*outer, row, pieces]
    if down:
        schedule = schedule.split(row, WARP, outer=rows.name)
        order = [*outer, rows, pieces, row]
    return (
        schedule.in_order([*order, column])
        .fuse_as(thread.name, *order)
        .split(thread, threads, outer=rounds.name)
        .reorder(thread, rounds)
        .bind("thread", thread)
        .unroll(rounds)
        .vectorize(column)
    )


def _widest_piece(store: Store, column: Var, most: int) -> int:
    """Returns how many columns at a time every load can take in one access, under one test."""

    def fits(width: int) -> bool:
        lane = Var("lane", width)
        at = {column: width * Var("piece", column.extent // width) + lane}
        moving = (load.at(at) for load in store.reads if column in load.variables)
        tested = (condition.substitute(at).slack.variables for condition in store.conditions)
        is_contiguous = all(is_one_access(load, lane) for load in moving)
        return is_contiguous and not any(lane in variables for variables in tested)

    return next((n for n in (8, 4, 2) if n <= min(most, column.extent) and fits(n)), 1)


def leaves(value: Expr) -> Iterator[Expr]:
    """Yields what a value's selects choose among, less the zeros."""
    if isinstance(value, Select):
        yield from leaves(value.then)
        yield from leaves(value.otherwise)
    elif value != Const(0.0, value.dtype):
        yield value


def _copy_together(
    schedule: Schedule, stage: str, tiling: BlockTiling, gpu: Gpu
) -> tuple[Schedule, bool]:
    """Shares out the copy of a slab, so that reads fill whole sectors and writes miss no bank.

    Also says whether it is a plain copy, which can then be asynchronous.
    """
    loops, store = _nest(schedule, stage)
    row, column, storage = loops[-2].var, loops[-1].var, tiling.precision
    size = ITEM_SIZE[storage] if storage else store.target.buffer.item_size
    width, choices = _widest_piece(store, column, ACCESS_BYTES // size), list(leaves(store.value))
    sources = [x.buffer for x in choices if isinstance(x, Load) and column in x.variables]
    is_copy = len(sources) == len(choices) > 0 and all(x.item_size == size for x in sources)
    is_async = is_copy and width > 1 and gpu.has_tensor_cores
    # A copy cannot round, so TF32 that is not rounded yet is rounded in the fragments.
    if storage and not (is_async and not all(source.storage for source in sources)):
        schedule = schedule.narrow(stage, storage)
    main = max(store.reads, key=lambda load: len(load.variables), default=store.target)
    down = width == 1 and step(main, row) <= step(main, column)
    if width == 1:
        width = min(ACCESS_BYTES // size, column.extent)
    return _deal_to_threads(schedule, ids(loops), width, tiling.threads, down), is_async


def _slice_terms(schedule: Schedule, total: str, tiling: BlockTiling, terms: int) -> Schedule:
    """Cuts the terms into slabs, those into slices with totals of their own, and then steps."""
    k = LoopId(total, "k")
    return (
        schedule.split(k, tiling.slab, outer="slab")
        .split(k, tiling.slab // tiling.slices, outer="slice")
        .split(k, terms, outer="step")
        .rfactor(k.sibling("slice"))
    )


def _on_tensor_cores(
    schedule: Schedule, plan: Plan, tiling: BlockTiling, precision: Narrow
) -> Schedule:
    """Gives each warp a tile of 16 by 16 fragments."""
    patches, filters, total = plan.stages
    schedule = _slice_terms(schedule, total, tiling, MATRIX_ROW_BYTES // ITEM_SIZE[precision])
    for loop, size in zip(_loops(total, "m", "o"), tiling.own, strict=True):
        schedule = schedule.split(loop, size, outer=loop.suffixed("warp").name)
        schedule = schedule.split(loop, MATRIX_ROWS, outer=loop.suffixed("tile").name)
    slab, warps = LoopId(total, "slab"), _loops(total, "slice", "m_warp", "o_warp")
    steps, matrix = _loops(total, "tap", "step", "m_tile", "o_tile"), _loops(total, "m", "o", "k")
    schedule = (
        schedule.reorder(slab, *warps, *steps, *matrix)
        .bind("warp", *warps)
        .unroll(*steps)
        .tensorize("mma", *matrix)
        .cache_write(slab, "own", "fragment")
    )
    for operand, name in ((patches, "rows"), (filters, "columns")):
        schedule = schedule.cache_read(operand, LoopId(total, "m_tile"), name, "fragment")
        schedule = schedule.narrow(f"{total}_{name}", precision)
    return schedule


def _on_ordinary_units(schedule: Schedule, plan: Plan, tiling: BlockTiling, lanes: int) -> Schedule:
    """Gives each thread a register tile.

    Its rows and vectors interleave with the other threads', so that a warp reads whole lines.
    """
    patches, filters, total = plan.stages
    slab, m, o, k = _loops(total, "slab", "m", "o", "k")
    threads = _loops(total, "slice", "m", "o_thread")
    steps = _loops(total, "tap", "step", "m_own", "k", "o_own")
    return (
        _slice_terms(schedule, total, tiling, lanes)
        .split(m, tiling.block[0] // tiling.own[0], outer="m_own")
        .split(o, tiling.block[1] // tiling.own[1] * lanes, outer="o_own")
        .split(o, lanes, outer="o_thread")
        .reorder(slab, *threads, *steps, o)
        .bind("thread", *threads)
        .unroll(*steps)
        .vectorize(o)
        .cache_write(slab, "own", "private")
        .cache_read(filters, m.suffixed("own"), "columns")
        .cache_read(patches, k, "row")
        .vectorize(LoopId(f"{total}_row", "k"))
    )


def _schedule_epilogue(
    schedule: Schedule, row: For, column: For, threads: int, lanes: int
) -> Schedule:
    """Shares a block's results among its threads, in the order in which they lie in memory."""
    stage = row.id.stage
    target = _nest(schedule, stage)[1].target
    down = step(target, row.var) < step(target, column.var)
    schedule = _deal_to_threads(schedule, [row.id, column.id], lanes, threads, down)
    # Guarded rounds would each wait for their own loads, so those all come first.
    parts = unconditional(_nest(schedule, stage)[1].value)
    reads = list(dict.fromkeys(part for part in parts if isinstance(part, Load)))
    operands = [load.buffer.name for load in reads if load.buffer.scope == "argument"]
    for number, operand in enumerate(operands[:MOST_CACHED_OPERANDS]):
        schedule = schedule.cache_read(operand, LoopId(stage, "round"), f"operand{number}")
    slices = [load.buffer.name for load in reads if load.buffer.scope == "shared"]
    for number, total in enumerate(slices):
        schedule = schedule.cache_read(total, column.id, f"sum{number}")
    return schedule


def schedule_product(schedule: Schedule, plan: Plan, tiling: BlockTiling, gpu: Gpu) -> Schedule:
    """Takes all the steps for one matrix product."""
    patches, filters, total = plan.stages
    *leading, pixel, channel = ids(_nest(schedule, plan.result)[0])
    blocks = [*leading, pixel.suffixed("block"), channel.suffixed("block")]
    for loop, size in zip((pixel, channel), tiling.block, strict=True):
        schedule = schedule.split(loop, size, outer=loop.suffixed("block").name)
    schedule = schedule.in_order([*blocks, pixel, channel]).bind("block", *blocks)
    schedule = schedule.compute_at(total, blocks[-1], "shared").swizzle(total)

    lanes, slab = (
        gpu.lanes(find_allocation(schedule.kernel, total).buffer.dtype),
        LoopId(total, "slab"),
    )
    if tiling.precision:
        schedule = _on_tensor_cores(schedule, plan, tiling, tiling.precision)
    else:
        schedule = _on_ordinary_units(schedule, plan, tiling, lanes)
    asynchronous = []
    for stage in (filters, patches):
        schedule = schedule.compute_at(stage, slab, "shared")
        if tiling.precision or stage == patches:
            schedule = schedule.swizzle(stage)
        schedule, is_async = _copy_together(schedule, stage, tiling, gpu)
        if is_async:
            asynchronous.append(stage)
    row, column = schedule.kernel.loops[pixel], schedule.kernel.loops[channel]
    schedule = _schedule_epilogue(schedule, row, column, tiling.threads, lanes)
    return schedule.pipeline(slab, tiling.stages, asynchronous)
