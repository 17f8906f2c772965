"""The passes that spare memory traffic: bands, concatenation in place and prefetching."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import event, given
from hypothesis import strategies as st

import tinyconv as tc
from tests.helpers import (
    CHANNELS,
    LAYOUTS,
    assert_close,
    assert_matches_torch,
    graph_of,
    slow_except,
)
from tests.test_random_networks import Grower
from tinyconv.compiler import options as compile_options
from tinyconv.ir.loops import Prefetch, stores, walk
from tinyconv.passes.cpu import bands
from tinyconv.passes.loop.tree import conditions
from tinyconv.runtime.cpu.host import resolve_cpu


@contextlib.contextmanager
def caches(l2, l3):
    """The same caches on every host, so that small graphs overflow them."""

    def resolve(arch, threads):
        return replace(resolve_cpu(arch, threads), l1=32 << 10, l2=l2, l3=l3)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compile_options, "resolve_cpu", resolve)
        yield patch


def conv(rng, x, outputs, kernel=1, groups=1, **options):
    weight = rng.normal(size=(outputs, x.shape[1] // groups, kernel, kernel))
    weight /= np.sqrt(weight[0].size)
    bias = rng.normal(size=outputs)
    return tc.relu(tc.conv(x, weight, bias, padding=kernel // 2, groups=groups, **options))


def inverted_residual(rng, x, stride=1):
    wide = conv(rng, x, 96)
    return wide, conv(rng, conv(rng, wide, 96, 3, groups=96, stride=stride), 16)


def banded(program):
    return [node.layer for node in program.ir("fuse_bands").nodes if node.banded]


@pytest.mark.parametrize("stride", slow_except([1, 2], 2))
def test_a_wide_intermediate_never_exists_whole(stride, rng):
    graph = graph_of(lambda x: inverted_residual(rng, x, stride)[1], (1, 16, 61, 59))
    with caches(256 << 10, 1 << 20):
        program = assert_matches_torch(graph, threads=2, checked=True)
    assert banded(program)
    assert program.ir().arena_bytes(2) < 96 * 61 * 59 * 4
    x = rng.normal(size=graph.inputs[0].shape)
    for stage in program.stages[program.stages.index("fuse_bands") :]:
        assert_close(program.run_stage(stage, x), program(x))


def test_values_that_fit_the_cache_are_not_banded(rng):
    graph = graph_of(lambda x: inverted_residual(rng, x)[1], (1, 16, 14, 14))
    with caches(256 << 10, 1 << 20):
        assert not banded(assert_matches_torch(graph, threads=2))


def test_a_value_that_is_also_an_output_is_not_banded(rng):
    graph = graph_of(lambda x: inverted_residual(rng, x), (1, 16, 61, 59))
    with caches(256 << 10, 1 << 20):
        program = assert_matches_torch(graph, threads=2)
    assert "relu" not in banded(program)


@given(st.data(), st.integers(0, 2**16), st.sampled_from(["auto", *LAYOUTS]), st.integers(1, 3))
def test_random_chains_run_band_by_band(data, seed, layout, threads):
    rank = data.draw(st.sampled_from([1, 2, 2, 3]))
    low, high = [(900, 2000), (30, 50), (9, 14)][rank - 1]
    size = [data.draw(st.integers(low, high)) for _ in range(rank)]
    graph = tc.Graph()
    values = [graph.input("x", (data.draw(st.integers(1, 2)), data.draw(CHANNELS), *size))]
    grower = Grower(data.draw, np.random.default_rng(seed), values, "winograd")
    between = ["activation", "arithmetic", "pool", "pad", "conv_transpose", "movement"]
    for step in ("conv", grower.pick(*between), "conv", grower.pick("conv", *between)):
        with contextlib.suppress(tc.GraphError, tc.UnsupportedError):
            values.append(getattr(grower, f"add_{step}")(values[-1]))
    graph.output(values[-1], layout=grower.pick(*LAYOUTS))
    with caches(62 << 10, 64 << 10) as patch:
        patch.setattr(bands, "byte_cost", lambda *_: 100.0)  # so that every legal chain is fused
        program = assert_matches_torch(graph, layout=layout, threads=threads, checked=True)
    event(f"{len(banded(program))} banded")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dim", "widths"), [(1, (16, 32, 16)), (1, (5, 17, 1)), (2, (9, 9, 9))])
def test_layers_write_straight_into_a_concatenation(dim, widths, layout, rng):
    def branches(x):
        return tc.concat([conv(rng, x, *spec) for spec in zip(widths, (1, 3, 5), strict=True)], dim)

    program = assert_matches_torch(graph_of(branches, (2, 8, 13, 11)), layout=layout, checked=True)
    assert len(program.ir().calls) == 1 and program.ir().value_bytes == 0


@pytest.mark.parametrize(
    "join",
    [
        lambda x, a, b: tc.concat([a, x, b], 1),
        lambda x, a, b: tc.concat([a, a, b], 1),
        lambda x, a, b: (tc.concat([a, b], 1), a),
        lambda x, a, b: tc.concat([tc.concat([a, b], 1), tc.max_pool(x, 3, 1, 1)], 1),
        lambda x, a, b: tc.concat([a, tc.slice(x, 1, 0, 0), b], 1),
    ],
    ids=["an input", "a part twice", "a part with another reader", "nested", "an empty part"],
)
def test_concatenations_of_mixed_parts(join, rng):
    graph = graph_of(lambda x: join(x, conv(rng, x, 16), conv(rng, x, 7, 3)), (1, 8, 13, 11))
    assert_matches_torch(graph, checked=True)


def for_avx512(graph):
    return tc.compile(graph, arch="x86-64-v4", threads=2)


def prefetched(program):
    statements = (s for kernel in program.ir("prefetch").kernels for s in walk(kernel.body))
    return {s.buffer.name for s in statements if isinstance(s, Prefetch)}


@pytest.mark.parametrize("arch", ["x86-64-v3", "x86-64-v4"])
@pytest.mark.parametrize(("channels", "size"), [(64, 56), (96, 40), (128, 28)])
def test_a_padded_layer_does_not_jump_from_plane_to_plane(arch, channels, size, rng):
    weight = rng.normal(size=(channels, channels, 3, 3))
    graph = graph_of(
        lambda x: tc.conv(x, weight, padding=1, algorithm="direct"), (1, channels, size, size)
    )
    (kernel,) = tc.compile(graph, arch=arch, threads=1).ir().kernels
    assert kernel.plans[0].tiling.staged


def test_the_next_panel_of_weights_is_prefetched(rng):
    graph = graph_of(lambda x: conv(rng, x, 512), (1, 512, 7, 7))
    assert "weight" in prefetched(for_avx512(graph))
    assert_matches_torch(graph, threads=2, checked=True)  # the last hints lie past the weights


def test_only_large_inputs_are_prefetched(rng):
    def hints(size):
        graph = graph_of(lambda x: conv(rng, x, 64), (1, 64, size, size))
        return prefetched(for_avx512(graph))

    assert "x" in hints(128) and "x" not in hints(16)


@pytest.mark.parametrize(
    "chain",
    [
        lambda rng, x: tc.max_pool(conv(rng, x, 64, 7, stride=2), 3, 2, 1),
        lambda rng, x: conv(rng, conv(rng, x, 32, 3), 32, 3),
    ],
    ids=["pool", "winograd"],
)
def test_a_padded_layer_in_a_band_keeps_no_test_in_its_inner_loop(chain, rng):
    graph = graph_of(lambda x: chain(rng, x), (1, 3, 904, 760))
    program = for_avx512(graph)
    assert banded(program)
    sums = [s for kernel in program.ir().kernels for s in stores(kernel.body) if s.combine]
    assert not any(list(conditions(store)) for store in sums)


def test_the_scratch_of_a_3d_winograd_task_fits_the_cache(rng):
    weight = rng.normal(size=(16, 16, 3, 3, 3))
    graph = graph_of(lambda x: tc.conv(x, weight, padding=1), (1, 16, 32, 64, 64))
    assert for_avx512(graph).ir().kernels[0].worker_bytes < 1 << 20


def test_rows_that_share_a_cache_set_are_few(rng):
    graph = tc.Graph()
    graph.output(conv(rng, graph.input("x", (1, 14, 14, 1024), layout="NHWC"), 256), layout="NHWC")
    tiling = next(n.tiling for n in for_avx512(graph).ir("plan_tiles").nodes if n.tiling)
    assert tiling.tile.pixels <= 8
