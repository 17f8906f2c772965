"""The CUDA C gives torch's results. Cases share programs, since starting a compiler is slow."""

import inspect
import random
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tinyconv as tc
from benchmarks.networks import NETWORKS
from benchmarks.networks import build as build_network
from tests.helpers import (
    ALGORITHMS,
    LAYOUTS,
    assert_close,
    fewer_examples,
    graph_of,
    layers,
    slow_except,
    small_integers,
)
from tests.test_cases import add_reported, read_cases
from tests.test_convolution_properties import SEEDS, build
from tests.test_random_networks import random_network
from tinyconv.ir.ops.elementwise import BITWISE, DEFINITIONS, QUANTIZING, SHIFTS
from tinyconv.passes.gpu import plan as gpu

FEW = fewer_examples(10)


def any_tilings(seed):
    """Small shapes would only ever get the tilings that suit small shapes."""
    rng = random.Random(seed)

    def choose(formula, target, feed=gpu.PLAIN):
        options = gpu.priced_tilings(formula, target, feed)
        kind = type(rng.choice([options[0], options[-1], options[-1]])[1])
        fitting = sorted((o for o in options if type(o[1]) is kind), key=lambda o: o[0])
        return rng.choice(fitting[: len(fitting) // 2 + 2])

    return mock.patch.object(gpu, "best_gpu_tiling", choose)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sanitize
def test_worked_examples(layout, compile_cuda):
    graph, cases = tc.Graph(), []
    for number, case in enumerate(read_cases("worked.jsonl")):
        x = graph.input(f"x{number}", np.shape(case["x"]))
        options = {"stride": case["stride"], "padding": case["padding"]}
        for op, algorithm in ALGORITHMS:
            if op == case["op"]:
                graph.output(getattr(tc, op)(x, case["w"], **options, algorithm=algorithm))
                cases.append(case)
    inputs = [case["x"] for case in read_cases("worked.jsonl")]
    for got, case in zip(compile_cuda(graph, layout=layout)(*inputs), cases, strict=True):
        np.testing.assert_array_equal(got, case["y"], case["id"])


@pytest.mark.parametrize("choice", slow_except(ALGORITHMS, ALGORITHMS[0], ALGORITHMS[-1]))
@pytest.mark.device
def test_reported_faults(choice, compile_cuda, rng):
    op, algorithm = choice
    graph = tc.Graph()
    cases = [c for c in read_cases("reported.jsonl") if (c["op"], c["expect"]) == (op, "match")]
    pairs = [(case, layout) for case in cases for layout in LAYOUTS]
    arrays = [add_reported(graph, case, algorithm, layout, rng) for case, layout in pairs]
    results = compile_cuda(graph)(*(x for x, _ in arrays))
    for (case, layout), (_, want), got in zip(pairs, arrays, results, strict=True):
        np.testing.assert_array_equal(got, want, f"{case['id']} in {layout}")


@pytest.mark.parametrize(("op", "algorithm"), [*ALGORITHMS, ("conv_transpose", "auto")])
@FEW
@given(st.data(), SEEDS)
def test_small_integers_are_exact(compile_cuda, op, algorithm, data, seed):
    rng, graph, arrays = np.random.default_rng(seed), tc.Graph(), []
    for _ in range(3):
        layer = data.draw(layers(op))
        arrays += build(data.draw, layer, algorithm, lambda s: small_integers(rng, s), graph)[1]
    with any_tilings(seed):
        program = compile_cuda(graph, layout=rng.choice(["auto", *LAYOUTS]), checked=seed % 2)
    assert tc.compare(program, *arrays).error == 0


@fewer_examples(3)
@given(st.data(), SEEDS, st.sampled_from(["auto", *LAYOUTS]))
def test_random_network_matches_torch(compile_cuda, data, seed, layout):
    graph = random_network(data.draw, np.random.default_rng(seed), "direct")
    with any_tilings(seed):
        result = tc.compare(compile_cuda(graph, layout=layout, checked=seed % 2))
    assert result.ok, f"{result}\n{graph}"


SMALL_INPUTS = {
    "unet": (1, 3, 16, 16),
    "dcgan": (1, 100, 1, 1),
    "fsrcnn": (1, 1, 18, 32),
    "hifigan_v3": (1, 80, 4),
}


@pytest.mark.parametrize("name", slow_except(NETWORKS, "unet"))
@pytest.mark.device
def test_benchmark_network_at_a_small_size(name, compile_cuda):
    # Batch norm is calibrated on a larger input: on single pixels it would amplify noise.
    make, shape = NETWORKS[name]
    network, _ = build_network(make, SMALL_INPUTS.get(name, (4, *shape[1:2], 64, 64)))
    x = torch.randn(SMALL_INPUTS.get(name, (1, 3, 32, 32)))
    result = tc.compare(compile_cuda(tc.from_torch(network, x)), x)
    assert result.ok, result


@pytest.mark.sanitize
def test_every_stage_runs(compile_cuda, rng):
    def network(x):
        y = tc.relu(tc.conv(x, rng.normal(size=(20, 8, 3, 3)), padding=1))
        return tc.conv(y, rng.normal(size=(20, 1, 3, 3)), padding=1, groups=20)

    program = compile_cuda(graph_of(network, (2, 8, 40, 32)))
    assert "barrier()" in program.dump("loops") and program.stages[-2:] == ("loops", "cuda")
    x = rng.normal(size=(2, 8, 40, 32))
    for stage in program.stages[1:]:
        assert_close(program.run_stage(stage, x), program.run_stage("graph", x))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_elementwise_functions_keep_nan_and_infinity(dtype, compile_cuda, rng):
    names = [
        n
        for n in DEFINITIONS
        if hasattr(tc, n) and n not in ("clip", "where", *BITWISE, *SHIFTS, *QUANTIZING)
    ]
    binary = [n for n in names if len(inspect.signature(getattr(tc, n)).parameters) == 3]
    binary = [n for n in binary if n not in ("leaky_relu", "elu", "gelu")]

    def functions(x, y):
        results = (getattr(tc, n)(x, y) if n in binary else getattr(tc, n)(x) for n in names)
        return *results, tc.clip(x, -1, 1), tc.max_pool(x, 2), tc.cast(x, "float64"), tc.sum(y)

    x, y = rng.normal(size=(2, 1, 4, 12))
    x[0, :, 3], y[0, 1, :] = np.nan, np.nan
    result = tc.compare(compile_cuda(graph_of(functions, x.shape, y.shape, dtype=dtype)), x, y)
    assert result.ok, result


def test_long_sums_hold_the_bound_on_flat_and_offset_planes(compile_cuda, rng):
    x = np.stack([np.full((540, 960), 0.1), 1000 + rng.normal(size=(540, 960))])[:, None]
    graph = graph_of(lambda x: (tc.mean(x[:1]), tc.global_avg_pool(x), tc.var(x[1:])), x.shape)
    result = tc.compare(compile_cuda(graph), x)
    assert result.ok and result.error < 2e-5, result


def test_a_grid_past_65535_blocks(compile_cuda, rng):
    """Each group of a grouped convolution has blocks of its own."""
    groups = 66_000
    weight, x = small_integers(rng, (groups, 1, 1)), small_integers(rng, (1, groups, 2))

    def smallest(formula, target, feed=None):
        return 0, gpu.BlockTiling((16, 4), (4, 4), 8)

    with mock.patch.object(gpu, "best_gpu_tiling", smallest):
        program = compile_cuda(graph_of(lambda x: tc.conv(x, weight, groups=groups), x.shape))
    assert program.backend.source.launches[0].blocks > 65_535
    np.testing.assert_array_equal(program(x), x * weight[:, 0])


def test_empty_batches_constants_and_unused_inputs(compile_cuda, rng):
    weight = rng.normal(size=(4, 3, 1))
    empty = compile_cuda(graph_of(lambda x: tc.conv(x, weight), (0, 3, 5)))
    assert empty(np.zeros((0, 3, 5))).shape == (0, 4, 5)
    graph = graph_of(lambda x, unused: (x, x.graph.constant(weight)), (), (3,))
    scalar, constant = compile_cuda(graph)(2.5, rng.normal(size=3))
    assert scalar == 2.5 and np.array_equal(constant, weight.astype("f4"))
