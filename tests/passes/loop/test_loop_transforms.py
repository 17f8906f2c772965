"""The transforms are general: they build the schedules that matter, and refuse wrong ones."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import tinyconv as tc
from tests.helpers import as_tensors, assert_close, graph_of, small_integers
from tests.passes.nests import axes, buffers, finish, nest, run_kernel, run_module
from tinyconv.ir.expr import Buffer, apply, select
from tinyconv.ir.index import within
from tinyconv.ir.loops import Allocate, For, If, Kernel, stores, walk
from tinyconv.ir.text.printing import format_kernel
from tinyconv.passes.loop import (
    cache_write,
    collapse,
    compute_at,
    compute_in_step,
    mark,
    reorder,
    split,
)
from tinyconv.passes.loop.tree import conditions, find_loop, loops


def argument(name, *shape):
    return Buffer(name, shape, "float32")


def scratch(name, *shape):
    return Buffer(name, shape, "float32", "scratch")


def marked(kernel, **kinds):
    for kind, names in kinds.items():
        for name in names.split():
            kernel = mark(kernel, name, kind)
    return kernel


def test_fused_winograd_from_the_transforms(rng):
    weight, x = rng.normal(size=(32, 16, 3, 3)), rng.normal(size=(1, 16, 16, 16)).astype("f4")
    graph = graph_of(lambda x: tc.conv(x, weight, padding=1, algorithm="winograd"), x.shape)
    program = tc.compile(graph, arch="x86-64-v3", threads=1)
    assert program.ir("plan_conv")["conv"].op.tile == (4, 4)
    module = program.ir("lower_to_loops")

    def schedule(k):
        # A band of two rows of tiles; in it, blocks of 16 channels; in those, one tile's vector.
        k = split(split(k, "y.h", 2, "y.band"), "y.o", 16, "y.block")
        k = split(k, "y.o", 8, "y.vector")
        k = reorder(k, ["y.band", "y.block", "y.h", "y.w", "y.vector", "y.uh", "y.uw", "y.o"])
        k = compute_at(k, "tiles_1", "y.vector", "register")
        k = compute_at(k, "tiles", "y.vector", "register")
        k = compute_at(k, "sum", "y.block")
        k = compute_at(k, "spectrum_1", "y.band")
        k = split(k, "spectrum_1.c", 8, "spectrum_1.vector")
        k = reorder(k, [f"spectrum_1.{axis}" for axis in ("h", "w", "vector", "ph", "pw", "c")])
        k = compute_at(k, "spectrum", "spectrum_1.vector", "register")
        for stage in reversed(k.plans[0].safeguards):
            k = compute_at(k, stage, "y.band")
        k = compute_at(k, "padded", "y.band")
        # The 36 products, in register tiles of 4 tiles by 2 vectors.
        k = split(k, "sum.o", 8, "sum.vector")
        k = reorder(k, ["sum.c", "sum.w", "sum.vector", "sum.o"])
        k = marked(k, unrolled="sum.w sum.vector", vector="sum.o", parallel="y.band")
        k = cache_write(k, "sum.c", "registers")
        k = marked(k, unrolled="spectrum.ph spectrum.w spectrum_1.ph spectrum_1.pw y.uh y.uw")
        k = marked(k, unrolled="tiles.uh tiles.pw tiles_1.uh tiles_1.uw")
        return marked(k, vector="spectrum.c spectrum_1.c tiles.o tiles_1.o y.o")

    (kernel,) = (scheduled := module.map_kernels(schedule)).kernels
    assert len(kernel.body) == 1, "everything happens inside the loop over bands"
    shapes = {name: buffer.shape for name, buffer in buffers(kernel).items()}
    assert shapes["padded"] == (1, 10, 18, 16)
    assert shapes["spectrum_1"] == shapes["sum"] == (1, 6, 6, 2, 4, 16)
    assert shapes["registers"] == (4, 2, 8)
    want = functional.conv2d(*as_tensors(x, weight), padding=1)
    assert_close(run_module(scheduled.map_kernels(finish), x), want)


def test_expand_depthwise_project_band_by_band(rng):
    size, narrow, wide = 14, 6, 20
    x, y = argument("x", size, size, narrow), argument("y", size, size, narrow)
    up, taps = argument("up", narrow, wide), argument("taps", 3, 3, wide)
    down = argument("down", wide, narrow)
    expanded, filtered = (
        scratch("expanded", size, size, wide),
        scratch("filtered", size, size, wide),
    )
    projected = scratch("projected", size, size, narrow)

    h, w, o, c = axes("expanded", h=size, w=size, o=wide, c=narrow)
    body = nest([h, w, o], [c], expanded[h, w, o], x[h, w, c] * up[c, o])
    h, w, o, kh, kw = axes("filtered", h=size, w=size, o=wide, kh=3, kw=3)
    cell = expanded[h + kh - 1, w + kw - 1, o]
    term = select(within(cell.indices, expanded.shape), apply("max", cell, 0) * taps[kh, kw, o], 0)
    body += nest([h, w, o], [kh, kw], filtered[h, w, o], term)
    h, w, o, c = axes("projected", h=size, w=size, o=narrow, c=wide)
    body += nest([h, w, o], [c], projected[h, w, o], filtered[h, w, c] * down[c, o])
    h, w, o = axes("y", h=size, w=size, o=narrow)
    body += nest([h, w, o], [], y[h, w, o], projected[h, w, o] + x[h, w, o])

    k = split(Kernel("chain", (x, up, taps, down, y), body), "y.h", 4, "y.band")
    for stage in ("projected", "filtered", "expanded"):
        k = compute_at(k, stage, "y.band")
    for stage, over in [("expanded", ["c"]), ("filtered", ["kh", "kw"])]:
        k = split(k, f"{stage}.o", 8, f"{stage}.vector")
        k = reorder(k, [f"{stage}.{axis}" for axis in (*over, "o")])
        k = cache_write(mark(k, f"{stage}.o", "vector"), f"{stage}.{over[0]}", f"{stage}_sum")
    k = split(collapse(k, ["y.h", "y.w"], "y.pixel"), "y.pixel", 5, "y.tile")
    k = compute_in_step(
        marked(k, unrolled="y.pixel", vector="y.o", parallel="y.band"), "projected", "y.tile"
    )

    assert buffers(k)["expanded"].shape == (6, size, wide), "a band and its halo"
    assert buffers(k)["filtered"].shape == (4, size, wide)
    arrays = [small_integers(rng, buffer.shape) for buffer in (x, up, taps, down)]
    x, up, taps, down = as_tensors(*arrays)
    planes = torch.relu(x @ up).permute(2, 0, 1)
    planes = functional.conv2d(planes, taps.permute(2, 0, 1)[:, None], padding=1, groups=wide)
    np.testing.assert_array_equal(
        run_kernel(finish(k), *arrays), planes.permute(1, 2, 0) @ down + x
    )


def matrix_product(rows, columns, depth):
    """c = a @ b, through copies of a and b that a schedule can place."""
    a, b, c = (
        argument("a", rows, depth),
        argument("b", depth, columns),
        argument("c", rows, columns),
    )
    a_copy, b_copy = scratch("a_copy", depth, rows), scratch("b_copy", depth, columns)
    total = scratch("sum", rows, columns)
    i, k = axes("a_copy", i=rows, k=depth)
    body = nest([i, k], [], a_copy[k, i], a[i, k])
    k, j = axes("b_copy", k=depth, j=columns)
    body += nest([k, j], [], b_copy[k, j], b[k, j])
    i, j, k = axes("sum", i=rows, j=columns, k=depth)
    body += nest([i, j], [k], total[i, j], a_copy[k, i] * b_copy[k, j])
    i, j = axes("c", i=rows, j=columns)
    return Kernel("gemm", (a, b, c), body + nest([i, j], [], c[i, j], total[i, j]))


def test_gemm_staged_through_block_shared_scratch(rng):
    k = split(split(matrix_product(70, 45, 37), "c.i", 32, "c.block_i"), "c.j", 16, "c.block_j")
    k = compute_at(reorder(k, ["c.block_i", "c.block_j", "c.i", "c.j"]), "sum", "c.block_j")
    k = split(split(k, "sum.i", 4, "sum.thread_i"), "sum.j", 4, "sum.thread_j")
    k = split(k, "sum.k", 8, "sum.slab")
    k = reorder(k, [f"sum.{axis}" for axis in ("slab", "thread_i", "thread_j", "k", "i", "j")])
    k = compute_at(compute_at(k, "b_copy", "sum.slab", "shared"), "a_copy", "sum.slab", "shared")
    k = cache_write(marked(k, unrolled="sum.i", vector="sum.j"), "sum.k", "registers")
    k = marked(k, block="c.block_i c.block_j", thread="sum.thread_i sum.thread_j a_copy.i b_copy.j")

    declared = [s.buffer for s in find_loop(k, "sum.slab").body if isinstance(s, Allocate)]
    assert [(b.scope, b.shape) for b in declared] == [("shared", (8, 32)), ("shared", (8, 16))]
    a, b = small_integers(rng, (70, 37)), small_integers(rng, (37, 45))
    np.testing.assert_array_equal(run_kernel(finish(k), a, b), a @ b)


@pytest.mark.parametrize(
    ("attempt", "reason"),
    [
        (lambda k: mark(k, "sum.k", "parallel"), "race"),
        (lambda k: mark(k, "sum.i", "vector"), "innermost"),
        (lambda k: collapse(k, ["sum.j", "sum.k"], "sum.jk"), "reduction with a spatial"),
        (lambda k: collapse(k, ["sum.i", "sum.k"], "sum.ik"), "not directly nested"),
        (lambda k: reorder(k, ["sum.i", "c.i"]), "one perfect nest"),
        (lambda k: split(k, "sum.i", 2, "sum.j"), "already has"),
        (lambda k: split(k, "sum.z", 2, "sum.y"), "no loop"),
        (lambda k: compute_at(k, "a_copy", "c.i"), "also read outside"),
        (lambda k: compute_at(k, "sum", "sum.i"), "outside its own nest"),
        (lambda k: compute_in_step(split(k, "sum.i", 2, "sum.pair"), "sum", "c.i"), "plain axes"),
        (lambda k: cache_write(k, "c.j", "local"), "not part of a reduction"),
    ],
)
def test_wrong_schedules_are_refused(attempt, reason):
    with pytest.raises(tc.ScheduleError, match=reason):
        attempt(matrix_product(4, 5, 6))


def test_an_axis_that_no_one_loop_counts_stays_whole(rng):
    k = split(matrix_product(6, 5, 7), "sum.j", 2, "sum.pair")
    k = compute_at(reorder(k, ["c.j", "c.i"]), "sum", "c.j")
    assert buffers(k)["sum"].shape == (6, 2), "the one loop over pairs counts whole pairs"
    k = collapse(matrix_product(6, 5, 7), ["sum.i", "sum.j"], "sum.cell")
    k = compute_at(k, "sum", "c.i")
    assert buffers(k)["sum"].shape == (6, 5)
    a, b = small_integers(rng, (6, 7)), small_integers(rng, (7, 5))
    np.testing.assert_array_equal(run_kernel(finish(k), a, b), a @ b)


@pytest.mark.parametrize("taps", [1, 2])
def test_a_result_moves_only_into_steps_that_read_each_cell_once(taps, rng):
    x, twice, y = argument("x", 11), argument("twice", 11), argument("y", 12 - taps)
    (i,) = axes("twice", i=11)
    body = nest([i], [], twice[i], x[i] * 2)
    (i,) = axes("y", i=12 - taps)
    body += nest([i], [], y[i], twice[i] + twice[i + taps - 1])
    k = split(Kernel("both", (x, twice, y), body), "y.i", 4, "y.band")
    if taps > 1:
        with pytest.raises(tc.ScheduleError, match="each cell of twice once"):
            compute_at(k, "twice", "y.band")
        return
    k, values = compute_at(k, "twice", "y.band"), small_integers(rng, 11)
    assert len(k.body) == 1
    np.testing.assert_array_equal(run_kernel(finish(k), values, written := 0 * values), 4 * values)
    np.testing.assert_array_equal(written, 2 * values)


def copy_kernel(rows, columns, source):
    x, y = argument("x", *source(rows, columns)), argument("y", rows, columns)
    i, j = axes("y", i=rows, j=columns)
    return Kernel("copy", (x, y), nest([i, j], [], y[i, j], x[source(i, j)]))


def test_peeling_leaves_one_static_tail():
    k = split(copy_kernel(3, 20, lambda i, j: (i, j)), "y.j", 8, "y.step")
    assert format_kernel(finish(mark(k, "y.j", "vector"))).splitlines()[1:] == [
        "    for y.i in range(3):",
        "        for y.step in range(3):",
        "            if step < 2:",
        "                y[i, 8*step :+8] = x[i, 8*step :+8]",
        "            else:",
        "                y[i, 16 :+4] = x[i, 16 :+4]",
    ]


@pytest.mark.parametrize("lanes", [2, 4, 8, 16])
@pytest.mark.parametrize("shape", [(16, 16), (3, 37), (37, 3), (21, 13)])
def test_transposing_copy_uses_whole_vectors(shape, lanes, rng):
    k = copy_kernel(*shape, lambda i, j: (j, i))
    k = split(split(k, "y.i", lanes, "y.rows"), "y.j", lanes, "y.columns")
    k = finish(marked(reorder(k, ["y.columns", "y.i"]), unrolled="y.i", vector="y.j"))
    x = rng.normal(size=shape[::-1]).astype("f4")
    np.testing.assert_array_equal(run_kernel(k, x), x.T)
    if shape == (16, 16):
        assert {store.value.lanes for store in stores(k.body)} == {lanes, lanes * lanes}


@pytest.mark.parametrize("channels", [3, 20, 64])
@pytest.mark.parametrize("groups", [1, "all"])
def test_no_guard_survives_on_a_multiply_add(channels, groups, rng):
    groups = channels if groups == "all" else 1
    weight = rng.normal(size=(channels, channels // groups, 3, 3))
    graph = graph_of(lambda x: tc.conv(x, weight, padding=1, groups=groups), (1, channels, 19, 23))
    (kernel,) = tc.compile(graph, winograd=False).ir("loops").kernels
    updates = [store for store in stores(kernel.body) if store.combine]
    assert updates and not any(map(conditions, updates))
    assert max(store.value.lanes for store in updates) > 1
    unrolled = [s for s in walk(kernel.body) if isinstance(s, For) and s.kind == "unrolled"]
    assert not any(isinstance(inner, If) for loop in unrolled for inner in walk(loop.body))
    assert all(loop.kind != "vector" for loop in loops(kernel).values())
