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
from tinyconv.ir.loops import Allocate, For, If, Kernel, LoopId, stores, walk
from tinyconv.ir.text.printing import format_kernel
from tinyconv.passes.loop.schedule import Schedule


def argument(name, *shape):
    return Buffer(name, shape, "float32")


def scratch(name, *shape):
    return Buffer(name, shape, "float32", "scratch")


def test_fused_winograd_from_the_transforms(rng):
    weight, x = rng.normal(size=(32, 16, 3, 3)), rng.normal(size=(1, 16, 16, 16)).astype("f4")
    graph = graph_of(lambda x: tc.conv(x, weight, padding=1, algorithm="winograd"), x.shape)
    program = tc.compile(graph, arch="x86-64-v3", threads=1)
    assert program.ir("plan_conv")["conv"].op.tile == (4, 4)
    module = program.ir("lower_to_loops")

    def schedule(kernel):
        # A task has two rows of tiles; in it, blocks of 16 channels; in those, one tile's vector.
        s = (
            Schedule.of(kernel)
            .split("y.h", 2, outer="task")
            .split("y.o", 16, outer="block")
            .split("y.o", 8, outer="vector")
            .reorder("y.task", "y.block", "y.h", "y.w", "y.vector", "y.uh", "y.uw", "y.o")
            .compute_at("tiles_1", "y.vector", "register")
            .compute_at("tiles", "y.vector", "register")
            .compute_at("sum", "y.block")
            .compute_at("spectrum_1", "y.task")
            .on("spectrum_1")
            .split("c", 8, outer="vector")
            .reorder("h", "w", "vector", "ph", "pw", "c")
            .compute_at("spectrum", "vector", "register")
        )
        for stage in (*reversed(kernel.plans[0].safeguards), "padded"):
            s = s.compute_at(stage, "y.task")
        # The 36 products, in register tiles of 4 tiles by 2 vectors.
        s = s.on("sum").split("o", 8, outer="vector").reorder("c", "w", "vector", "o")
        s = s.unroll("w", "vector").vectorize("o").parallelize("y.task").cache_write("c", "tile")
        s = s.unroll("spectrum.ph", "spectrum.w", "spectrum_1.ph", "spectrum_1.pw", "y.uh", "y.uw")
        s = s.unroll("tiles.uh", "tiles.pw", "tiles_1.uh", "tiles_1.uw")
        for loop in ("spectrum.c", "spectrum_1.c", "tiles.o", "tiles_1.o", "y.o"):
            s = s.vectorize(loop)
        return s.kernel

    (kernel,) = (scheduled := module.map_kernels(schedule)).kernels
    assert len(kernel.body) == 1, "everything happens inside the loop over tasks"
    shapes = {name: buffer.shape for name, buffer in buffers(kernel).items()}
    assert shapes["padded"] == (1, 10, 18, 16)
    assert shapes["spectrum_1"] == shapes["sum"] == (1, 6, 6, 2, 4, 16)
    assert shapes["sum_tile"] == (4, 2, 8)
    want = functional.conv2d(*as_tensors(x, weight), padding=1)
    assert_close(run_module(scheduled.map_kernels(finish), x), want)


def test_expand_depthwise_project_depth_first(rng):
    size, narrow, wide = 14, 6, 20
    x, y = argument("x", size, size, narrow), argument("y", size, size, narrow)
    up, taps = argument("up", narrow, wide), argument("taps", 3, 3, wide)
    down = argument("down", wide, narrow)
    expanded, filtered = (
        scratch("expanded", size, size, wide),
        scratch("filtered", size, size, wide),
    )
    projected = scratch("projected", size, size, narrow)

    h, w, o, c = axes(h=size, w=size, o=wide, c=narrow)
    body = nest([h, w, o], [c], expanded[h, w, o], x[h, w, c] * up[c, o])
    h, w, o, kh, kw = axes(h=size, w=size, o=wide, kh=3, kw=3)
    cell = expanded[h + kh - 1, w + kw - 1, o]
    term = select(within(cell.indices, expanded.shape), apply("max", cell, 0) * taps[kh, kw, o], 0)
    body += nest([h, w, o], [kh, kw], filtered[h, w, o], term)
    h, w, o, c = axes(h=size, w=size, o=narrow, c=wide)
    body += nest([h, w, o], [c], projected[h, w, o], filtered[h, w, c] * down[c, o])
    h, w, o = axes(h=size, w=size, o=narrow)
    body += nest([h, w, o], [], y[h, w, o], projected[h, w, o] + x[h, w, o])

    s = Schedule.of(Kernel("chain", (x, up, taps, down, y), body)).split("y.h", 4, outer="task")
    for stage in ("projected", "filtered", "expanded"):
        s = s.compute_at(stage, "y.task")
    for stage, over in [("expanded", ["c"]), ("filtered", ["kh", "kw"])]:
        s = s.on(stage).split("o", 8, outer="vector").reorder(*over, "o")
        s = s.vectorize("o").cache_write(over[0], "sum")
    s = s.on("y").fuse_as("pixel", "h", "w").split("pixel", 5, outer="tile")
    s = s.unroll("pixel").vectorize("o").parallelize("task")
    k = s.compute_in_step("projected", "tile").kernel

    assert buffers(k)["expanded"].shape == (6, size, wide), "a tile and its halo"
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
    i, k = axes(i=rows, k=depth)
    body = nest([i, k], [], a_copy[k, i], a[i, k])
    k, j = axes(k=depth, j=columns)
    body += nest([k, j], [], b_copy[k, j], b[k, j])
    i, j, k = axes(i=rows, j=columns, k=depth)
    body += nest([i, j], [k], total[i, j], a_copy[k, i] * b_copy[k, j])
    i, j = axes(i=rows, j=columns)
    return Kernel("gemm", (a, b, c), body + nest([i, j], [], c[i, j], total[i, j]))


def test_gemm_staged_through_block_shared_scratch(rng):
    k = (
        Schedule.of(matrix_product(70, 45, 37))
        .split("c.i", 32, outer="block_i")
        .split("c.j", 16, outer="block_j")
        .reorder("c.block_i", "c.block_j", "c.i", "c.j")
        .compute_at("sum", "c.block_j")
        .on("sum")
        .split("i", 4, outer="thread_i")
        .split("j", 4, outer="thread_j")
        .split("k", 8, outer="slab")
        .reorder("slab", "thread_i", "thread_j", "k", "i", "j")
        .compute_at("b_copy", "slab", "shared")
        .compute_at("a_copy", "slab", "shared")
        .unroll("i")
        .vectorize("j")
        .cache_write("k", "registers")
        .bind("block", "c.block_i", "c.block_j")
        .bind("thread", "thread_i", "thread_j", "a_copy.i", "b_copy.j")
    ).kernel

    declared = [s.buffer for s in k.loops[LoopId("sum", "slab")].body if isinstance(s, Allocate)]
    assert [(b.scope, b.shape) for b in declared] == [("shared", (8, 32)), ("shared", (8, 16))]
    a, b = small_integers(rng, (70, 37)), small_integers(rng, (37, 45))
    np.testing.assert_array_equal(run_kernel(finish(k), a, b), a @ b)


@pytest.mark.parametrize(
    ("attempt", "reason"),
    [
        (lambda s: s.parallelize("sum.k"), "race"),
        (lambda s: s.compute_at("sum", "c.j").vectorize("c.j"), "just one store"),
        (lambda s: s.fuse("sum.j", "sum.k"), "a loop of the sum and a loop of the result"),
        (lambda s: s.fuse("sum.i", "c.i"), "one perfect nest"),
        (lambda s: s.reorder("sum.i", "c.i"), "one perfect nest"),
        (lambda s: s.split("sum.i", 2, outer="j"), "a name of its own"),
        (lambda s: s.split("sum.z", 2), "no loop"),
        (lambda s: s.compute_at("a_copy", "c.i"), "also read outside"),
        (lambda s: s.compute_at("sum", "sum.i"), "outside its own nest"),
        (lambda s: s.split("sum.i", 2).compute_in_step("sum", "c.i"), "plain axes"),
        (lambda s: s.cache_write("c.j", "local"), "not part of a reduction"),
        (lambda s: s.cache_read("b", "sum.j", "held"), "no plain read of b"),
        (lambda s: s.rfactor("sum.j"), "not a loop of a sum"),
        (lambda s: s.narrow("a_copy", "float16"), "not all uses of a_copy round it"),
        (lambda s: s.speculate("sum"), "not the slow side of a safeguard"),
        (lambda s: s.tensorize("dot", "sum.k"), "has a dot product for"),
        (lambda s: s.pipeline("sum.k"), "with the shared buffers computed at it"),
        (lambda s: s.split_evenly("c.i", 2, "part").place_bounds("c.part", "c.j"), "outside c.i"),
    ],
)
def test_wrong_schedules_are_refused(attempt, reason):
    with pytest.raises(tc.ScheduleError, match=reason):
        attempt(Schedule.of(matrix_product(4, 5, 6)))


def test_an_axis_that_no_one_loop_counts_stays_whole(rng):
    textbook = Schedule.of(matrix_product(6, 5, 7))
    k = textbook.split("sum.j", 2).reorder("c.j", "c.i").compute_at("sum", "c.j").kernel
    assert buffers(k)["sum"].shape == (6, 2), "the one loop over pairs counts whole pairs"
    k = textbook.fuse("sum.i", "sum.j").compute_at("sum", "c.i").kernel
    assert buffers(k)["sum"].shape == (6, 5)
    a, b = small_integers(rng, (6, 7)), small_integers(rng, (7, 5))
    np.testing.assert_array_equal(run_kernel(finish(k), a, b), a @ b)


@pytest.mark.parametrize("taps", [1, 2])
def test_a_result_moves_only_into_steps_that_read_each_element_once(taps, rng):
    x, twice, y = argument("x", 11), argument("twice", 11), argument("y", 12 - taps)
    (i,) = axes(i=11)
    body = nest([i], [], twice[i], x[i] * 2)
    (i,) = axes(i=12 - taps)
    body += nest([i], [], y[i], twice[i] + twice[i + taps - 1])
    s = Schedule.of(Kernel("both", (x, twice, y), body)).split("y.i", 4, outer="task")
    if taps > 1:
        with pytest.raises(tc.ScheduleError, match="each element of twice once"):
            s.compute_at("twice", "y.task")
        return
    k, values = s.compute_at("twice", "y.task").kernel, small_integers(rng, 11)
    assert len(k.body) == 1
    np.testing.assert_array_equal(run_kernel(finish(k), values, written := 0 * values), 4 * values)
    np.testing.assert_array_equal(written, 2 * values)


def copy_kernel(rows, columns, source):
    x, y = argument("x", *source(rows, columns)), argument("y", rows, columns)
    i, j = axes(i=rows, j=columns)
    return Kernel("copy", (x, y), nest([i, j], [], y[i, j], x[source(i, j)]))


def test_peeling_leaves_one_static_tail():
    s = Schedule.of(copy_kernel(3, 20, lambda i, j: (i, j))).split("y.j", 8, outer="step")
    assert format_kernel(finish(s.vectorize("y.j").kernel)).splitlines()[1:] == [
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
    s = Schedule.of(copy_kernel(*shape, lambda i, j: (j, i))).on("y")
    s = s.split("i", lanes, outer="rows").split("j", lanes, outer="columns")
    k = finish(s.reorder("columns", "i").unroll("i").vectorize("j").kernel)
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
    assert updates and not any(store.conditions for store in updates)
    assert max(store.value.lanes for store in updates) > 1
    unrolled = [s for s in walk(kernel.body) if isinstance(s, For) and s.kind == "unrolled"]
    assert not any(isinstance(inner, If) for loop in unrolled for inner in walk(loop.body))
    assert all(loop.kind != "vector" for loop in walk(kernel.body) if isinstance(loop, For))
