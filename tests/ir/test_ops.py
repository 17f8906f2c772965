"""The ops around the convolutions, against torch."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import tinyconv as tc
from tests.helpers import CHANNELS, LAYOUTS, assert_close, assert_matches_torch, graph_of

SPECIAL = [
    0.0,
    -0.0,
    1e-30,
    -1e-6,
    20,
    -20,
    88,
    -88,
    104,
    -104,
    1e30,
    -1e30,
    np.inf,
    -np.inf,
    np.nan,
]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (tc.relu, torch.relu),
        (tc.sigmoid, torch.sigmoid),
        (tc.tanh, torch.tanh),
        (lambda x: tc.leaky_relu(x, 1.5), lambda x: torch.nn.functional.leaky_relu(x, 1.5)),
        (lambda x: tc.clip(x, -1, 2), lambda x: x.clamp(-1, 2)),
        (lambda x: tc.clip(x, 2, -1), lambda x: x.clamp(2, -1)),
        (lambda x: tc.clip(x, max=0.5), lambda x: x.clamp(max=0.5)),
    ],
)
def test_activations_hold_element_by_element(ours, theirs, dtype, rng):
    x = np.concatenate([SPECIAL, rng.normal(size=500) * 10.0 ** rng.uniform(-4, 2, 500)]).astype(
        dtype
    )
    got = tc.compile(graph_of(ours, x.shape, dtype=dtype))(x)
    want = theirs(torch.tensor(x, dtype=torch.float64))
    np.testing.assert_allclose(got, want, rtol=4 * np.finfo(dtype).eps, atol=np.finfo(dtype).tiny)


def test_constants_work_on_either_side(rng):
    row = rng.normal(size=4)

    def network(x):
        return row - x, torch.tensor(row) / x, 2 * x, x + row.tolist(), np.float64(3) - x, -x

    x = rng.normal(size=(3, 4))
    results = tc.compile(graph_of(network, x.shape))(x)
    for got, want in zip(results, [row - x, row / x, 2 * x, x + row, 3 - x, -x], strict=True):
        assert got.dtype == np.float32
        assert_close(got, want)


def test_arithmetic_promotes_like_torch(rng):
    graph = tc.Graph()
    graph.output(graph.input("a", (2, 1, 9)) * graph.input("b", (3, 1), "float64"))
    a, b = rng.normal(size=(2, 1, 9)).astype("f4"), rng.normal(size=(3, 1))
    np.testing.assert_array_equal(tc.compile(graph)(a, b), a * b)


@given(st.data(), st.integers(1, 3), CHANNELS, st.booleans(), st.sampled_from(LAYOUTS))
def test_pooling(data, rank, channels, ceil_mode, layout):
    def each_axis(low, high):
        return [data.draw(st.integers(low, high)) for _ in range(rank)]

    kernel, stride, size = each_axis(1, 4), each_axis(1, 3), each_axis(4, 30 // rank)
    padding, dilation = [data.draw(st.integers(0, k // 2)) for k in kernel], each_axis(1, 2)
    graph = tc.Graph()
    shape = (2, channels, *size) if layout == "NCHW" else (2, *size, channels)
    x = graph.input("x", shape, layout=layout)
    try:
        graph.output(tc.max_pool(x, kernel, stride, padding, dilation, ceil_mode), layout=layout)
    except tc.GraphError:
        assume(False)
    divisor = data.draw(st.sampled_from([(True, None), (False, None), (True, 3)]))
    graph.output(tc.avg_pool(x, kernel, stride, padding, ceil_mode, *divisor))
    assert_matches_torch(graph, checked=True)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("amounts", [(2, 3), (4, 0, 1, 2), (-1, 3, 2, -2), (1, 1, 1, 1, 2, 1)])
def test_pad(mode, amounts):
    assert_matches_torch(graph_of(lambda x: tc.pad(x, amounts, mode), (2, 3, 5, 13)), checked=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tc.mean(x),
        lambda x: tc.mean(x, (0, -1), keepdim=True),
        lambda x: tc.mean(x, 1),
        lambda x: tc.flip(x, (1, 3)),
        lambda x: tc.reshape(x, (5, -1, 2)),
        lambda x: tc.concat([x, np.arange(30).reshape(2, 3, 5, 1), x], -1),
        lambda x: tc.concat([x * k for k in range(1, 24)], 1),
        lambda x: tc.max_pool(tc.reshape(x, (6, 5, 14)), (2, 3)),
        lambda x: tc.prelu(x, 0.3),
        lambda x: tc.batch_norm(x, tc.mean(x, (0, 2, 3)), tc.mean(x * x, (0, 2, 3))),
        lambda x: (x, x, tc.relu(x.graph.constant([1.0, -2.0]))),
    ],
)
def test_shapes_and_reductions(function):
    assert_matches_torch(graph_of(function, (2, 3, 5, 14)), checked=True)
