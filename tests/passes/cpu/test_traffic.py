"""The passes that spare memory traffic: concatenation in place, prefetching and alignment."""

import pytest

import tinyconv as tc
from tests.helpers import LAYOUTS, assert_matches_torch, graph_of
from tests.helpers import relu_conv as conv
from tinyconv.ir.loops import Prefetch, walk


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


def test_the_scratch_of_a_3d_winograd_task_fits_the_cache(rng):
    weight = rng.normal(size=(16, 16, 3, 3, 3))
    graph = graph_of(lambda x: tc.conv(x, weight, padding=1), (1, 16, 32, 64, 64))
    assert for_avx512(graph).ir().kernels[0].worker_bytes < 1 << 20


def test_rows_that_share_a_cache_set_are_few(rng):
    graph = tc.Graph()
    graph.output(conv(rng, graph.input("x", (1, 14, 14, 1024), layout="NHWC"), 256), layout="NHWC")
    tiling = next(n.tiling for n in for_avx512(graph).ir("plan_tiles").nodes if n.tiling)
    assert tiling.tile.pixels <= 8


@pytest.mark.parametrize(("channels", "is_aligned"), [(58, True), (116, True), (20, False)])
def test_pixels_start_on_cache_lines_where_that_wastes_little(channels, is_aligned, rng):
    def network(x):
        y = conv(rng, x, channels)
        return conv(rng, conv(rng, y, channels, 3, groups=channels) + y, 8)

    program = assert_matches_torch(graph_of(network, (2, 8, 9, 11)), layout="NHWC", checked=True)
    assert program.ir("align_channels")["relu"].type.aligned == is_aligned


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("channels", "groups"), [(58, 2), (16, 2), (5, 2), (24, 3)])
def test_a_channel_shuffle_weaves_its_parts(channels, groups, layout, rng):
    def network(x):
        y = tc.concat([conv(rng, x, channels) for _ in range(groups)], 1)
        y = tc.transpose(tc.reshape(y, (2, groups, channels, 7, 9)), 1, 2)
        return conv(rng, tc.reshape(y, (2, -1, 7, 9)), 8, 3)

    assert_matches_torch(graph_of(network, (2, 8, 7, 9)), layout=layout, checked=True)


def hints(kernel):
    return [statement for statement in walk(kernel.body) if isinstance(statement, Prefetch)]


def test_a_tile_claims_each_line_that_it_will_write_once(rng):
    graph = tc.Graph()
    graph.output(conv(rng, graph.input("x", (1, 12, 12, 64), layout="NHWC"), 64), layout="NHWC")
    (kernel,) = for_avx512(graph).ir("prefetch").kernels
    tile, claims = kernel.plans[0].tiling.tile, [h for h in hints(kernel) if h.to_write]
    assert {claim.buffer for claim in claims} == {kernel.parameters[-1]}
    assert len(claims) == tile.pixels * tile.channels // 16


@pytest.mark.parametrize("threads", [2, 3])
def test_no_thread_prefetches_from_the_share_of_the_next(threads, rng):
    graph = tc.Graph()
    graph.output(conv(rng, graph.input("x", (1, 96, 128, 64), layout="NHWC"), 64), layout="NHWC")
    (kernel,) = tc.compile(graph, arch="x86-64-v4", threads=threads).ir().kernels
    tasks, hint = kernel.body[0].var, next(h for h in hints(kernel) if h.buffer.name == "x")
    zeros = dict.fromkeys(hint.offset.variables, 0)
    starts = [hint.offset.substitute(zeros | {tasks: n}).constant for n in range(tasks.extent)]
    last = tasks.extent // threads - 1
    assert starts[last - 2] < starts[last - 1] == starts[last] < starts[last + 1]


def test_a_smaller_value_takes_the_middle_of_a_larger_ones_place(rng):
    def network(x):
        for channels in (64, 48, 32, 16, 8):
            x = conv(rng, x, channels, 3, algorithm="direct")
        return x

    module = assert_matches_torch(graph_of(network, (1, 8, 4, 4)), threads=2).ir()
    middles = [2 * s.position + s.buffer.bytes for s in module.slots.values() if s.space == "arena"]
    assert len(middles) == 4 and len(set(middles)) == 2
    assert module.value_bytes == (64 + 48) * 16 * 4
