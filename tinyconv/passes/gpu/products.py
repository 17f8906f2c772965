"""Schedules a matrix product for a GPU, on the ordinary units or on tensor cores.

    for m_block, o_block in block(98, 2):                 a tile of pixels by channels
        own = fragment(f32[2, 2, 4, 2, 16, 16], fill=0)
        for slab in range(18):
            for t in thread(128): <copy a later slab of each operand to shared memory>
            for m, o in warp(2, 2): <load fragments of this slab, and multiply them>
        for m, o in warp(2, 2): <store the sums to shared memory>
        for t in thread(128): <epilogue>

On the ordinary units, threads and vectors take the place of warps and fragments. The sums pass
through shared memory so that the epilogue can run along the result, whatever its layout.
"""

from __future__ import annotations

from collections.abc import Iterator

from tinyconv.ir.dtypes import ITEM_SIZE, Narrow
from tinyconv.ir.expr import Apply, Const, Expr, Load, Select, loads, unconditional
from tinyconv.ir.index import Var
from tinyconv.ir.loops import Kernel, Plan, Store
from tinyconv.ir.target import ACCESS_BYTES, MATRIX_ROW_BYTES, MATRIX_ROWS, WARP, Gpu
from tinyconv.ir.tiling import BlockTiling
from tinyconv.passes.gpu.wide_accesses import is_one_access
from tinyconv.passes.loop import (
    cache_write,
    collapse,
    compute_at,
    hold,
    mark,
    mark_all,
    narrow,
    pipeline,
    reorder,
    rfactor,
    split,
    swizzle,
)
from tinyconv.passes.loop.strides import step
from tinyconv.passes.loop.tree import conditions, find_allocation, find_loop, loops, single_store

MOST_HELD_OPERANDS = 3


def _nest(kernel: Kernel, first: str) -> tuple[list[Var], Store]:
    chain, store = single_store((find_loop(kernel, first),), f"scheduling {first}")
    return [loop.var for loop in chain], store


def _deal(
    kernel: Kernel, outer: list[str], row: Var, column: Var, width: int, threads: int, down: bool
) -> Kernel:
    """Give each thread pieces of `width` columns, in unrolled rounds.

    Neighbouring threads take neighbouring pieces of a row or, with `down`, neighbouring rows.
    """
    owner = row.name.rpartition(".")[0]
    kernel = split(kernel, column.name, width, pieces := f"{owner}.piece")
    order = [*outer, row.name, pieces]
    if down:
        kernel = split(kernel, row.name, WARP, rows := f"{owner}.rows")
        order = [*outer, rows, pieces, row.name]
    kernel = collapse(reorder(kernel, [*order, column.name]), order, thread := f"{owner}.thread")
    kernel = reorder(split(kernel, thread, threads, rounds := f"{owner}.round"), [thread, rounds])
    return mark_all(kernel, thread=[thread], unrolled=[rounds], vector=[column.name])


def _widest_piece(store: Store, column: Var, most: int) -> int:
    """How many columns at a time every load can take in one access, under one test."""

    def fits(width: int) -> bool:
        lane = Var("lane", width)
        at = {column: width * Var("piece", column.extent // width) + lane}
        moving = (load.at(at) for load in loads(store.value) if column in load.variables)
        tested = (c.substitute(at).slack.variables for c in conditions(store))
        return all(is_one_access(load, lane) for load in moving) and not any(
            lane in t for t in tested
        )

    return next((n for n in (8, 4, 2) if n <= min(most, column.extent) and fits(n)), 1)


def _leaves(value: Expr) -> Iterator[Expr]:
    if isinstance(value, Select):
        yield from (*_leaves(value.then), *_leaves(value.otherwise))
    elif value != Const(0.0, value.dtype):
        yield value


def _copy_together(kernel: Kernel, stage: str, first: str, tiling: BlockTiling, gpu: Gpu) -> Kernel:
    """Share out the copy of a slab, so that reads fill whole sectors and writes miss no bank."""
    (*outer, row, column), store = _nest(kernel, first)
    storage = tiling.precision
    size = ITEM_SIZE[storage] if storage else store.target.buffer.item_size
    width, leaves = _widest_piece(store, column, ACCESS_BYTES // size), list(_leaves(store.value))
    sources = [
        leaf.buffer for leaf in leaves if isinstance(leaf, Load) and column in leaf.variables
    ]
    is_copy = len(sources) == len(leaves) > 0 and all(b.item_size == size for b in sources)
    is_async = is_copy and width > 1 and gpu.has_tensor_cores
    if is_async and not all(buffer.storage for buffer in sources):
        storage = None  # TF32 is then rounded in the fragments
    main = max(loads(store.value), key=lambda load: len(load.variables), default=store.target)
    down = width == 1 and step(main, row) <= step(main, column)
    width = min(ACCESS_BYTES // size, column.extent) if width == 1 else width
    kernel = _deal(
        narrow(kernel, stage, storage),
        [v.name for v in outer],
        row,
        column,
        width,
        tiling.threads,
        down,
    )
    return mark(kernel, column.name, "async") if is_async else kernel


def _factors(kernel: Kernel, loop: str) -> tuple[Expr, ...]:
    product = _nest(kernel, loop)[1].value
    assert isinstance(product, Apply)
    return product.arguments


def _in_slices(kernel: Kernel, total: str, tiling: BlockTiling, terms: int) -> Kernel:
    """Cut the terms into slabs, slices and steps."""
    term = f"{total}.k"
    kernel = split(kernel, term, tiling.slab, f"{total}.slab")
    kernel = split(kernel, term, tiling.slab // tiling.slices, f"{total}.slice")
    return rfactor(split(kernel, term, terms, f"{total}.step"), f"{total}.slice")


def _on_tensor_cores(kernel: Kernel, total: str, tiling: BlockTiling, precision: Narrow) -> Kernel:
    def names(axes: str) -> list[str]:
        return [f"{total}.{axis}" for axis in axes.split()]

    kernel = _in_slices(kernel, total, tiling, MATRIX_ROW_BYTES // ITEM_SIZE[precision])
    for axis, own in zip(names("m o"), tiling.own, strict=True):
        kernel = split(split(kernel, axis, own, f"{axis}_warp"), axis, MATRIX_ROWS, f"{axis}_tile")
    warps, steps, matrix = (
        names("slice m_warp o_warp"),
        names("tap step m_tile o_tile"),
        names("m o k"),
    )
    kernel = reorder(kernel, [slab := f"{total}.slab", *warps, *steps, *matrix])
    kernel = mark_all(kernel, warp=warps, unrolled=steps, matrix=matrix)
    kernel = cache_write(kernel, slab, f"{total}_own", "fragment")
    for factor, role in zip(_factors(kernel, slab), ("rows", "columns"), strict=True):
        kernel = _hold_fragments(kernel, factor, total, f"{total}_{role}", precision)
    return kernel


def _hold_fragments(
    kernel: Kernel, factor: Expr, total: str, name: str, precision: Narrow
) -> Kernel:
    return narrow(hold(kernel, factor, f"{total}.m_tile", name, "fragment"), name, precision)


def _on_ordinary_units(kernel: Kernel, total: str, tiling: BlockTiling, lanes: int) -> Kernel:
    def names(axes: str) -> list[str]:
        return [f"{total}.{axis}" for axis in axes.split()]

    # A thread's rows and vectors interleave with the others', so that a warp reads whole lines.
    kernel, (m, o) = _in_slices(kernel, total, tiling, lanes), names("m o")
    kernel = split(kernel, m, tiling.block[0] // tiling.own[0], f"{m}_own")
    kernel = split(kernel, o, tiling.block[1] // tiling.own[1] * lanes, f"{o}_own")
    kernel = split(kernel, o, lanes, f"{o}_thread")
    threads, steps = names("slice m o_thread"), names("tap step m_own k o_own")
    kernel = reorder(kernel, [slab := f"{total}.slab", *threads, *steps, o])
    kernel = mark_all(kernel, thread=threads, unrolled=steps, vector=[o])
    kernel = cache_write(kernel, slab, f"{total}_own", "private")
    first, second = _factors(kernel, slab)
    kernel = hold(kernel, second, f"{m}_own", f"{total}_columns")
    kernel = hold(kernel, first, f"{total}.k", f"{total}_row")
    return mark(kernel, f"{total}_row.k", "vector")


def _epilogue(kernel: Kernel, owner: str, pixel: str, threads: int, lanes: int) -> Kernel:
    (row, column), store = _nest(kernel, pixel)
    down = step(store.target, row) < step(store.target, column)
    kernel = _deal(kernel, [], row, column, lanes, threads, down)
    # Guarded rounds would each wait for their own loads, so those all come first.
    parts = unconditional(_nest(kernel, column.name)[1].value)
    read = dict.fromkeys(part for part in parts if isinstance(part, Load))
    operands = [load for load in read if load.buffer.scope == "argument"][:MOST_HELD_OPERANDS]
    for number, load in enumerate(operands):
        kernel = hold(kernel, load, f"{owner}.round", f"{owner}_operand{number}")
    for number, load in enumerate(load for load in read if load.buffer.scope == "shared"):
        kernel = hold(kernel, load, column.name, f"{owner}_sum{number}")
    return kernel


def matrix_product(kernel: Kernel, plan: Plan, tiling: BlockTiling, gpu: Gpu) -> Kernel:
    patches, filters, total = plan.stages

    def first_loop(owner: str) -> str:
        return next(name for name in loops(kernel) if name.startswith(f"{owner}."))

    (*leading, pixel, channel), _ = _nest(kernel, first_loop(plan.result))
    blocks = [*(var.name for var in leading), f"{pixel}_block", f"{channel}_block"]
    for axis, size in zip((pixel, channel), tiling.block, strict=True):
        kernel = split(kernel, axis.name, size, f"{axis}_block")
    kernel = mark_all(reorder(kernel, [*blocks, pixel.name, channel.name]), block=blocks)
    kernel = swizzle(compute_at(kernel, total, blocks[-1], "shared"), total)

    lanes = gpu.lanes(find_allocation(kernel, total).buffer.dtype)
    if tiling.precision:
        kernel = _on_tensor_cores(kernel, total, tiling, tiling.precision)
    else:
        kernel = _on_ordinary_units(kernel, total, tiling, lanes)
    for stage in (filters, patches):
        kernel = compute_at(kernel, stage, f"{total}.slab", "shared")
        kernel = swizzle(kernel, stage) if tiling.precision or stage == patches else kernel
        kernel = _copy_together(kernel, stage, first_loop(stage), tiling, gpu)
    kernel = _epilogue(kernel, plan.result, pixel.name, tiling.threads, lanes)
    return pipeline(kernel, f"{total}.slab", tiling.stages)
