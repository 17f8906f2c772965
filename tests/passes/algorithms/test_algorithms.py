"""What each algorithm costs, and how accurate it is."""

import math
from fractions import Fraction

import numpy as np
import pytest

import tinyconv as tc
from tests.helpers import (
    LAYOUTS,
    assert_matches_torch,
    graph_of,
    labels,
    small_integers,
)
from tests.passes.nests import multiply_adds
from tinyconv.ir.loops import stores
from tinyconv.passes.algorithms.toom_cook import MOST_PRODUCTS, matrices

BATCH, INPUTS, OUTPUTS, GROUPS = 2, 12, 20, 2
PAIRS = BATCH * INPUTS * OUTPUTS // GROUPS


def without_safeguards(kernel):
    safeguards = {stage for plan in kernel.plans for stage in plan.safeguards}
    return tuple(
        nest
        for nest in kernel.body
        if safeguards.isdisjoint(store.target.buffer.name for store in stores((nest,)))
    )


def counted(graph):
    program = tc.compile(graph)
    module = program.ir("lower_to_loops")
    bodies = {kernel.name: without_safeguards(kernel) for kernel in module.kernels}
    return sum(multiply_adds(bodies[call.kernel]) for call in module.calls), program


@pytest.mark.parametrize("algorithm", ["direct", "im2col"])
def test_conv_multiplies_each_output_by_each_tap(algorithm, rng):
    weight = rng.normal(size=(OUTPUTS, INPUTS // GROUPS, 3, 2))
    options = {"stride": (2, 1), "groups": GROUPS, "algorithm": algorithm}
    count, _ = counted(graph_of(lambda x: tc.conv(x, weight, **options), (BATCH, INPUTS, 11, 9)))
    assert count == PAIRS * (5 * 8) * (3 * 2)


def test_winograd_multiplies_each_tile_at_each_point(rng):
    weight = rng.normal(size=(OUTPUTS, INPUTS // GROUPS, 3, 3))
    options = {"padding": 1, "groups": GROUPS, "algorithm": "winograd"}
    graph = graph_of(lambda x: tc.conv(x, weight, **options), (BATCH, INPUTS, 16, 15))
    count, program = counted(graph)
    tile = zip((16, 15), program.ir("plan_conv")["conv"].op.tile, strict=True)
    assert count == PAIRS * math.prod(math.ceil(size / m) * (m + 2) for size, m in tile)
    assert count < PAIRS * 16 * 15 * 9 / 2


@pytest.mark.parametrize("algorithm", ["zero_insert", "gemm_col2im", "direct", "subpixel"])
def test_conv_transpose_multiply_adds(algorithm, rng):
    size, taps, stride = 6, 4, 2
    out = (size - 1) * stride + taps
    weight = rng.normal(size=(INPUTS, OUTPUTS // GROUPS, taps, taps))
    options = {"stride": stride, "groups": GROUPS, "algorithm": algorithm}
    graph = graph_of(lambda x: tc.conv_transpose(x, weight, **options), (BATCH, INPUTS, size, size))
    count, program = counted(graph)
    # Staging pads the input with zeros, which are multiplied too; otherwise those taps are skipped.
    staged = any(node.tiling and node.tiling.staged for node in program.ir("plan_tiles").nodes)
    by_phase = out * taps // stride if staged else size * taps
    along_one_axis = {"zero_insert": out * taps, "gemm_col2im": size * taps}.get(
        algorithm, by_phase
    )
    assert count == PAIRS * along_one_axis**2


@pytest.mark.parametrize(
    ("algorithm", "ops"),
    [
        ("zero_insert", ["spread", "pad", "direct"]),
        ("gemm_col2im", ["direct", "col2im", "insert_slices"]),
        ("direct", ["direct", "insert_slices"]),
        ("subpixel", ["direct", "insert_slices"]),
    ],
)
def test_a_named_algorithm_is_used(algorithm, ops, rng):
    weight = rng.normal(size=(32, 32, 4))
    graph = graph_of(lambda x: tc.conv_transpose(x, weight, stride=2, name="up"), (1, 32, 50))
    program = assert_matches_torch(graph, algorithms={"up": algorithm})
    assert list(dict.fromkeys(labels(program, "fold_weights"))) == ops


@pytest.mark.parametrize("weight", [(15, 33, 2, 4), (32, 16, 3, 3), (3, 2, 5, 1)])
def test_winograd_transforms_weights_that_arrive_at_run_time(weight):
    graph = graph_of(
        lambda x, w: tc.conv(x, w, padding=2, algorithm="winograd"), (2, weight[1], 7, 8), weight
    )
    assert_matches_torch(graph, checked=True)


@pytest.mark.parametrize(
    ("x", "weight", "groups"),
    [((3, 4, 4, 1), (2, 2, 3, 4), 2), ((1, 297, 1, 4), (66, 9, 2, 3), 33)],
)
def test_winograd_with_vectors_across_groups(x, weight, groups, rng):
    options = {"padding": "same", "groups": groups, "algorithm": "winograd"}
    stride = [1 if size > 1 else 3 for size in x[2:]]
    graph = graph_of(lambda x: tc.conv(x, rng.normal(size=weight), stride=stride, **options), x)
    assert_matches_torch(graph, threads=1, checked=True)


def test_winograd_false_keeps_auto_to_the_definition(rng):
    weight = rng.normal(size=(32, 32, 3, 3))
    graph = graph_of(lambda x: tc.conv(x, weight, padding=1), (1, 32, 24, 24))
    assert tc.compile(graph).ir("plan_conv")["conv"].op.algorithm == "winograd"
    assert tc.compile(graph, winograd=False).ir("plan_conv")["conv"].op.algorithm == "direct"


@pytest.mark.parametrize(
    ("outputs", "taps"), [(m, r) for m in range(2, 8) for r in range(2, MOST_PRODUCTS + 2 - m)]
)
def test_winograd_matrices_are_exact(outputs, taps, rng):
    maps = matrices(outputs, taps)
    x, w = (rng.integers(-99, 99, size) for size in (outputs + taps - 1, taps))
    data, weights = (
        np.array(m) @ [Fraction(int(v)) for v in values]
        for m, values in [(maps.input, x), (maps.weight, w)]
    )
    assert list(np.array(maps.output) @ (data * weights)) == list(np.correlate(x, w))


@pytest.mark.parametrize(
    ("size", "kernel"),
    [
        ((20, 20), (3, 3)),
        ((16, 16), (5, 5)),
        ((24, 24), (2, 2)),
        ((120,), (3,)),
        ((120,), (7,)),
        ((4, 8, 8), (3, 3, 3)),
    ],
)
def test_winograd_holds_the_bound_over_its_longest_sum(size, kernel, rng):
    weight = rng.normal(size=(16, 640, *kernel))
    graph = graph_of(
        lambda x: tc.conv(x, weight, padding="same", algorithm="winograd"), (1, 640, *size)
    )
    assert tc.compare(tc.compile(graph)).error < 2e-5


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_long_sums_accumulate_in_blocks(layout):
    shape = (1, 3, 1080, 1920) if layout == "NCHW" else (1, 1080, 1920, 3)
    graph = tc.Graph()
    graph.output(tc.global_avg_pool(graph.input("x", shape, layout=layout)))
    means = tc.compile(graph)(np.full(shape, 0.1))
    np.testing.assert_allclose(means, 0.1, rtol=1e-5)


def test_a_long_flat_convolution_holds_the_bound(rng):
    weight = 0.1 + 1e-4 * rng.normal(size=(3, 3000, 3, 3))
    program = tc.compile(graph_of(lambda x: tc.conv(x, weight), (1, 3000, 4, 4)))
    assert tc.compare(program, np.full((1, 3000, 4, 4), 0.7)).error < 2e-5


@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((1, 3, 38, 41), (16, 3, 7, 7), {"stride": 2, "padding": 3}),
        ((2, 1, 23, 70), (9, 1, 5, 20), {"stride": 2}),
        ((1, 4, 36, 36), (16, 4, 8, 8), {"stride": 4}),
        ((1, 18, 15, 14), (10, 9, 5, 5), {"stride": (2, 1), "padding": 2, "groups": 2}),
        ((1, 9, 200), (8, 9, 31), {"padding": 15}),
        ((1, 5, 120), (8, 5, 9), {"stride": 3, "dilation": 2, "padding": "same"}),
        ((1, 8, 9, 9, 9), (8, 8, 3, 3, 3), {"stride": 2, "padding": 1}),
    ],
)
def test_winograd_reaches_strided_and_long_kernels(x, weight, options, rng):
    weight = rng.normal(size=weight)

    def layer(algorithm):
        return graph_of(lambda x: tc.conv(x, weight, **options, algorithm=algorithm), x)

    assert tc.compare(tc.compile(layer("winograd"), checked=True)).error < 2e-5
    if min(weight.shape[2:]) > 3:
        assert counted(layer("winograd"))[0] < counted(layer("direct"))[0]


def test_the_zero_taps_of_phases_spread_no_nan(rng):
    weight, x = rng.normal(size=(64, 3, 7, 7)), rng.normal(size=(1, 3, 96, 96))
    x[0, 0, 40, 40] = np.nan
    graph = graph_of(lambda x: tc.conv(x, weight, stride=2, padding=3), x.shape)
    assert np.isnan(tc.compile(graph)(x)).sum() == 64 * 3 * 3


def test_small_groups_fill_vectors_across_the_groups(rng):
    weight = rng.normal(size=(64, 2, 3, 3))
    graph = graph_of(lambda x: tc.conv(x, weight, padding=1, groups=32), (1, 64, 28, 28))
    program = tc.compile(
        graph, arch="x86-64-v4", layout="NHWC", algorithms={"conv": "across_groups"}
    )
    (tiling,) = (node.tiling for node in program.ir("plan_tiles").nodes if node.tiling)
    assert tiling.tile.vector_axis == "g"


@pytest.mark.parametrize(
    ("kernel", "options", "live"),
    [
        (1, {"padding": 3}, (7, 6)),
        (1, {"padding": 5, "stride": 2}, (3, 3)),
        (2, {"padding": [(9, 0), (1, 8)], "dilation": 2}, (7, 7)),
        (1, {"padding": 3, "padding_mode": "replicate"}, None),
        (3, {"padding": 1}, None),
    ],
)
def test_windows_of_nothing_but_padding_are_left_out(kernel, options, live, rng):
    weight, bias = small_integers(rng, (20, 400, kernel, kernel)), small_integers(rng, 20)
    graph = graph_of(lambda x: tc.conv(x, weight, bias, **options), (2, 400, 7, 6))
    program = tc.compile(graph, checked=True)
    inner = program.ir("trim_borders").by_name.get("conv.live")
    assert (inner and inner.type.shape[2:]) == live
    assert tc.compare(program, small_integers(rng, (2, 400, 7, 6))).error == 0


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("x", "outputs", "stride"),
    [((1, 24, 9, 11), 32, 2), ((2, 5, 4, 5, 6), 7, 2), ((1, 16, 37), 16, 4), ((1, 8, 6, 7), 3, 3)],
)
def test_a_transposed_kernel_as_long_as_its_stride(x, outputs, stride, layout, rng):
    weight = small_integers(rng, (x[1], outputs, *[stride] * (len(x) - 2)))
    graph = tc.Graph()
    y = tc.conv_transpose(graph.input("x", x), weight, small_integers(rng, outputs), stride=stride)
    graph.output(tc.relu(y), layout=layout)
    assert tc.compare(tc.compile(graph, checked=True), small_integers(rng, x)).error == 0
