"""Random convolutions against torch, and the algebra that convolution obeys."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import tinyconv as tc
from tests.helpers import (
    ALGORITHMS,
    ARCHES,
    LAYOUTS,
    as_tensors,
    assert_close,
    fewer_examples,
    graph_of,
    layers,
    slow_except,
    small_integers,
)
from tests.passes.nests import run_module
from tinyconv.tools.reference.graphs import run_with_torch

SEEDS = st.integers(0, 2**16)


def build(draw, layer, algorithm, values, graph=None):
    """The layer with its edges, dtype and kind of weights drawn; gives the graph and its inputs."""
    dtype = draw(st.sampled_from(["float32", "float32", "float64"]))
    batched = len(layer.x) == len(layer.weight)
    edges = [draw(st.sampled_from(LAYOUTS)) if batched else "NCHW" for _ in range(2)]
    graph, arrays = graph or tc.Graph(), [values(layer.x)]
    suffix = len(graph.inputs)
    if edges[0] == "NHWC":
        arrays[0] = np.moveaxis(arrays[0], 1, -1)
    x = graph.input(f"x{suffix}", arrays[0].shape, dtype, edges[0])
    parameters = [values(layer.weight), values(layer.channels) if layer.bias else None]
    for number, name in enumerate(["weight", "bias"]):
        if parameters[number] is not None and draw(st.integers(0, 3)) == 3:
            arrays.append(parameters[number])
            parameters[number] = graph.input(f"{name}{suffix}", arrays[-1].shape, dtype)
    graph.output(layer.build(x, *parameters, algorithm=algorithm), layout=edges[1])
    return graph, arrays


def options(draw, arch):
    layout, threads = draw(st.sampled_from(["auto", *LAYOUTS])), draw(st.integers(1, 4))
    return {"arch": arch, "layout": layout, "threads": threads, "checked": True}


@pytest.mark.parametrize(
    ("op", "algorithm"), [*ALGORITHMS, ("conv", "auto"), ("conv_transpose", "auto")]
)
@pytest.mark.parametrize("arch", slow_except(ARCHES, None))
@given(st.data(), SEEDS)
def test_small_integers_are_exact(op, algorithm, arch, data, seed):
    rng = np.random.default_rng(seed)
    layer = data.draw(layers(op))
    graph, arrays = build(data.draw, layer, algorithm, lambda shape: small_integers(rng, shape))
    program = tc.compile(graph, **options(data.draw, arch))
    assert tc.compare(program, *arrays).error == 0


@pytest.mark.parametrize(
    ("op", "algorithm"), [("conv", "winograd"), ("conv", "auto"), ("conv_transpose", "auto")]
)
@pytest.mark.parametrize("arch", slow_except(ARCHES, None))
@given(st.data(), SEEDS)
def test_real_numbers_hold_the_bound(op, algorithm, arch, data, seed):
    rng = np.random.default_rng(seed)
    layer = data.draw(layers(op))
    try:
        graph, arrays = build(data.draw, layer, algorithm, lambda shape: rng.normal(size=shape))
    except tc.UnsupportedError:
        assume(algorithm != "winograd")
        raise
    result = tc.compare(tc.compile(graph, **options(data.draw, arch)), *arrays)
    assert result.ok, result


@given(st.data(), SEEDS, st.sampled_from(["x86-64-v2", "x86-64-v4", "aarch64"]))
def test_schedules_for_other_vector_widths(data, seed, arch):
    """LLVM can run any vector width on any processor, so those targets' loops run here."""
    rng = np.random.default_rng(seed)
    layer = data.draw(layers(data.draw(st.sampled_from(["conv", "conv_transpose"]))))
    x, weight = (rng.normal(size=shape).astype("f4") for shape in (layer.x, layer.weight))
    graph = graph_of(lambda x: layer.build(x, weight, None), layer.x)
    module = tc.compile(graph, arch=arch, threads=2).ir("parallelize")
    (want,) = run_with_torch(graph.network, as_tensors(x), "float64")
    assert_close(run_module(module, x), want)


def convolve(a, b):
    """True convolution of two signals held as (1, 1, length) values."""
    return tc.conv(a, tc.flip(b, -1), padding="full")


@given(st.tuples(*[st.integers(1, 40)] * 2), st.integers(1, 12), SEEDS)
def test_flipped_full_conv_is_convolution(lengths, third, seed):
    rng = np.random.default_rng(seed)
    shapes = [(1, 1, length) for length in (*lengths, third, lengths[1])]
    arrays = [small_integers(rng, shape) for shape in shapes]

    def laws(a, b, c, b2):
        ab = convolve(a, b)
        left, right = convolve(ab, c), convolve(a, convolve(b, c))
        return ab, convolve(b, a), left, right, convolve(a, b + b2), ab + convolve(a, b2)

    program = tc.compile(graph_of(laws, *shapes), checked=True)
    ab, ba, left, right, of_sum, sum_of = program(*arrays)
    np.testing.assert_array_equal(ab[0, 0], np.convolve(arrays[0][0, 0], arrays[1][0, 0]))
    np.testing.assert_array_equal(ab, ba)
    np.testing.assert_array_equal(left, right)
    np.testing.assert_array_equal(of_sum, sum_of)


@fewer_examples(2)
@given(layers("conv"), SEEDS)
def test_conv_transpose_is_the_adjoint(layer, seed):
    rng = np.random.default_rng(seed)
    rank, weight = len(layer.weight) - 2, small_integers(rng, layer.weight)
    shared = {key: layer.options[key] for key in ("stride", "padding", "dilation", "groups")}
    assume(not isinstance(shared["padding"], str))

    graph = tc.Graph()
    forward = tc.conv(graph.input("x", layer.x), weight, **shared)
    cotangent = graph.input("y", forward.shape)
    graph.output(forward)
    graph.output(tc.conv_transpose(cotangent, weight, output_size=layer.x[-rank:], **shared))
    x, y = small_integers(rng, layer.x), small_integers(rng, forward.shape)
    ax, transposed_y = tc.compile(graph, checked=True)(x, y)
    assert np.vdot(ax.astype(float), y) == np.vdot(x, transposed_y.astype(float))
