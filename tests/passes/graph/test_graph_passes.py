"""Each graph pass on a small graph: what it changes, and what it must leave alone."""

from dataclasses import replace

import numpy as np
import pytest

import tinyconv as tc
from tests.helpers import assert_matches_torch, graph_of, labels
from tinyconv.ir import ops
from tinyconv.ir.types import Layout

IMAGE = (1, 4, 9, 10)


@pytest.mark.parametrize(
    ("padding", "stride", "pairs"),
    [
        (1, 1, ((1, 1), (1, 1))),
        ((0, 2), 1, ((0, 0), (2, 2))),
        ([(1, 0), (2, 3)], 1, ((1, 0), (2, 3))),
        ("Valid", 1, ((0, 0), (0, 0))),
        ("SAME", 1, ((1, 1), (1, 2))),
        ("same_lower", 1, ((1, 1), (2, 1))),
        ("same", 2, ((1, 1), (1, 1))),
        ("same", 5, ((0, 0), (0, 0))),
        ("full", 1, ((2, 2), (3, 3))),
    ],
)
def test_every_padding_becomes_pairs(padding, stride, pairs, rng):
    weight = rng.normal(size=(2, 4, 3, 4))
    graph = graph_of(lambda x: tc.conv(x, weight, stride=stride, padding=padding), IMAGE)
    assert tc.compile(graph).ir("canonicalize_padding")["conv"].op.padding == pairs


@pytest.mark.parametrize(
    ("options", "pairs", "size"),
    [
        ({"padding": 1, "output_padding": 1}, ((1, 0),), 10),
        ({"padding": 1, "output_size": 10}, ((1, 0),), 10),
        ({"padding": 1, "output_size": (1, 2, 10)}, ((1, 0),), 10),
        ({"padding": "same"}, ((0, 1),), 10),
        ({"padding": "same_lower"}, ((1, 0),), 10),
        ({"padding": "same", "stride": 5}, ((0, -2),), 25),
    ],
)
def test_transposed_padding_absorbs_output_padding(options, pairs, size, rng):
    weight = rng.normal(size=(3, 2, 3))
    graph = graph_of(lambda x: tc.conv_transpose(x, weight, **{"stride": 2, **options}), (1, 3, 5))
    program = assert_matches_torch(graph)
    assert program.ir("canonicalize_padding")["conv_transpose"].op.padding == pairs
    assert graph.outputs[0].shape == (1, 2, size)


@pytest.mark.parametrize(
    ("pad", "mode", "folds"),
    [
        ({"pad": (1, 2, 0, 1)}, "zeros", True),
        ({"pad": (1, 2, 0, 1)}, "reflect", False),
        ({"pad": (1, -1)}, "zeros", False),
        ({"pad": (1, 1), "value": 2}, "zeros", False),
        ({"pad": (1, 1), "mode": "replicate"}, "zeros", False),
        ({"pad": (0, 0, 0, 0, 0, 0, 1, 0)}, "zeros", False),
    ],
)
def test_only_a_plain_zero_pad_folds(pad, mode, folds, rng):
    weight = rng.normal(size=(2, 4, 3, 3))
    graph = graph_of(
        lambda x: tc.conv(tc.pad(x, **pad), weight, padding=1, padding_mode=mode), IMAGE
    )
    assert ("pad" not in assert_matches_torch(graph).ir("canonicalize_padding").by_name) == folds


def test_a_zero_pad_does_not_fold_into_a_max_pool(rng):
    program = tc.compile(graph_of(lambda x: tc.max_pool(tc.pad(x, (1, 1, 1, 1)), 2), IMAGE))
    assert tc.compare(program, -1 - rng.random(IMAGE)).error == 0


def test_dead_code_goes_and_constants_fold(rng):
    graph = tc.Graph()
    x, unused = graph.input("x", IMAGE), graph.input("unused", (2,))
    tc.tanh(x), tc.relu(unused)
    weight = tc.flip(graph.constant(rng.normal(size=(2, 4, 3, 3))) * 2, (2, 3))
    graph.output(tc.conv(x, weight))
    program = assert_matches_torch(graph)
    assert labels(program, "eliminate_dead_code") == ["mul", "flip", "conv"]
    assert labels(program, "fold_constants") == ["conv"]


def normalised(x, rng, variance=None, eps=1e-5):
    mean, weight, bias = rng.normal(size=(3, x.shape[1]))
    variance = rng.uniform(0.5, 2, x.shape[1]) if variance is None else variance
    return tc.batch_norm(x, mean, variance, weight, bias, eps=eps)


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, w: tc.conv(x, w(6, 2, 3, 3), w(6), groups=2),
        lambda x, w: tc.conv_transpose(x, w(4, 4, 2, 2), stride=2),
        lambda x, w: tc.conv_transpose(x, w(4, 3, 2, 2), w(6), groups=2),
        lambda x, w: tc.linear(tc.flatten(x, 1), w(5, 360)),
    ],
)
def test_batch_norm_folds_into_weights(layer, rng):
    graph = graph_of(lambda x: normalised(layer(x, lambda *s: rng.normal(size=s)), rng), IMAGE)
    assert not {"batch_norm", "mul"} & set(labels(assert_matches_torch(graph), "fold_batch_norm"))


def test_batch_norm_leaves_a_shared_convolution_alone(rng):
    def network(x):
        y = tc.conv(x, rng.normal(size=(3, 4, 1, 1)))
        return normalised(y, rng), y

    assert "mul" in labels(assert_matches_torch(graph_of(network, IMAGE)), "fold_batch_norm")


def test_an_infinite_scale_stays_out_of_the_weights(rng):
    weight, variance = rng.normal(size=(2, 4, 3, 3)), [0.0, 1.0]
    graph = graph_of(lambda x: normalised(tc.conv(x, weight), rng, variance, eps=0), IMAGE)
    y = tc.compile(graph)(rng.normal(size=IMAGE))
    assert np.isinf(y[:, 0]).all() and np.isfinite(y[:, 1]).all()


def test_a_residual_block_is_one_kernel_for_each_convolution(rng):
    def block(x):
        y = x
        for activation in (tc.relu, lambda y: tc.relu(y + x)):
            y = tc.conv(y, rng.normal(size=(16, 16, 3, 3)), rng.normal(size=16), padding=1)
            y = activation(normalised(y, rng))
        return y

    module = assert_matches_torch(graph_of(block, (1, 16, 12, 12))).ir("loops")
    assert [call.layers[0] for call in module.calls] == ["conv", "conv_1"]


def test_a_concat_and_an_activation_move_into_the_gather(rng):
    weight = rng.normal(size=(8, 8, 3, 3))

    def network(x, y):
        return tc.conv(
            tc.concat([tc.leaky_relu(x), y], 1), weight, padding=1, padding_mode="reflect"
        )

    assert len(assert_matches_torch(graph_of(network, IMAGE, IMAGE)).ir("loops").calls) == 1


def test_a_chain_of_diamonds_does_not_explode():
    def diamonds(x):
        for _ in range(40):
            x = tc.tanh(x) * tc.sigmoid(x) + x * 0.5
        return x

    assert len(assert_matches_torch(graph_of(diamonds, (3, 5))).dump()) < 100_000


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_layouts_change_with_no_conversion_kernel(layout, rng):
    def network(x):
        for _ in range(3):
            x = tc.conv(x, rng.normal(size=(4, 4, 3, 3)), padding=1)
        return x

    program = assert_matches_torch(graph_of(network, IMAGE), layout=layout)
    network, inner = (
        program.ir("assign_layout"),
        {"NCHW": Layout.plain, "NHWC": Layout.channels_last},
    )
    layouts = [network[name].type.layout for name in network.kernels]
    assert layouts == [inner[layout](4), inner[layout](4), Layout.plain(4)]


def test_equal_layers_share_a_kernel_and_the_arena_is_reused(rng):
    def network(x):
        for _ in range(8):
            x = tc.tanh(tc.conv(x, rng.normal(size=(16, 16, 1, 1)) / 4))
        return x

    module = assert_matches_torch(graph_of(network, (1, 16, 8, 8))).ir("loops")
    assert len(module.calls) == 8 and len(module.kernels) <= 3
    assert module.value_bytes == 2 * 16 * 8 * 8 * 4


def test_a_users_pass_runs_first_and_is_verified(rng):
    def relu_to_tanh(network):
        tanh = ops.Elementwise("tanh")
        nodes = (replace(n, op=tanh) if n.op.label == "relu" else n for n in network.nodes)
        return replace(network, nodes=tuple(nodes))

    graph, x = graph_of(tc.relu, (5,)), rng.normal(size=5)
    program = tc.compile(graph, passes=[relu_to_tanh])
    assert program.stages[:2] == ("graph", "relu_to_tanh")
    np.testing.assert_allclose(program(x), np.tanh(x), atol=1e-6)
    with pytest.raises(tc.CompilerError, match="before it is defined"):
        tc.compile(graph, passes=[lambda network: replace(network, nodes=network.nodes[::-1])])


@pytest.mark.parametrize(
    ("pool", "moves"),
    [
        (lambda y: tc.avg_pool(y, 2), True),
        (lambda y: tc.avg_pool(y, 3, 2, 1, True, False), True),
        (tc.global_avg_pool, True),
        (lambda y: tc.adaptive_avg_pool(y, 4), True),
        (lambda y: tc.avg_pool(y, 3, 2, 1), False),  # counted padding would dilute the bias
        (lambda y: tc.avg_pool(y, 2, divisor_override=3), False),
        (lambda y: tc.avg_pool(y, 2, 1), False),
        (lambda y: tc.max_pool(y, 2), False),
        (lambda y: tc.mean(y, (1, 2), True), False),
        (lambda y: (tc.avg_pool(y, 2), y), False),
    ],
)
def test_a_true_average_moves_ahead_of_a_pointwise_layer(pool, moves, rng):
    weight, bias = rng.normal(size=(6, 4, 1, 1)), rng.normal(size=6)
    graph = graph_of(lambda x: pool(tc.conv(x, weight, bias)), IMAGE)
    program = assert_matches_torch(graph)
    assert (labels(program, "average_early")[-1] == "conv") == moves
    assert labels(tc.compile(graph, winograd=False), "average_early")[0] == "conv"
