"""What each algorithm costs, and how accurate it is."""

import math
from fractions import Fraction

import numpy as np
import pytest

import tinyconv as tc
from tests.helpers import assert_matches_torch, graph_of, labels
from tests.passes.nests import multiply_adds
from tinyconv.passes.algorithms.toom_cook import MOST_PRODUCTS, matrices

BATCH, INPUTS, OUTPUTS, GROUPS = 2, 12, 20, 2
PAIRS = BATCH * INPUTS * OUTPUTS // GROUPS


def counted(graph):
    program = tc.compile(graph)
    module = program.ir("lower_to_loops")
    bodies = {kernel.name: kernel.body for kernel in module.kernels}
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
        ("gemm_col2im", ["direct", "col2im", "assemble"]),
        ("direct", ["direct", "assemble"]),
        ("subpixel", ["direct", "assemble"]),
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


def test_winograd_false_keeps_auto_exact(rng):
    weight = rng.integers(-4, 5, (32, 32, 3, 3))
    graph = graph_of(lambda x: tc.conv(x, weight, padding=1), (1, 32, 24, 24))
    assert tc.compile(graph).ir("plan_conv")["conv"].op.algorithm == "winograd"
    x = rng.integers(-4, 5, (1, 32, 24, 24))
    assert tc.compare(tc.compile(graph, winograd=False), x).error == 0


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
