"""Common-subexpression elimination: what it merges, and what it must keep apart."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import tinyconv as tc
from tests.helpers import assert_close, assert_matches_torch, graph_of, labels
from tinyconv.ir import ops
from tinyconv.passes.graph.subexpressions import eliminate_common_subexpressions

STAGE = "eliminate_common_subexpressions"
IMAGE = (1, 4, 9, 10)


def remaining(function, *shapes):
    """Lists the ops that the pass leaves, without compiling."""
    network = eliminate_common_subexpressions(graph_of(function, *shapes or [IMAGE]).network)
    return [node.op.label for node in network.nodes if not node.op.is_source]


@pytest.fixture
def weight(rng):
    return rng.normal(size=(8, 4, 3, 3)).astype("float32")


def twins(weight, shape=IMAGE):
    def network(x):
        return tuple(tc.conv(x, weight.copy(), padding=1, name=name) for name in "ab")

    return graph_of(network, shape)


def test_a_layer_with_equal_weights_runs_once_and_keeps_its_epilogue(weight, rng):
    statistics = rng.uniform(0.5, 2, (4, 8))

    def layer(x, name, padding):
        y = tc.conv(x, weight.copy(), padding=padding, name=name)
        y = tc.batch_norm(y, *statistics.copy())
        return y * tc.sigmoid(y)

    def network(x):
        return tc.tanh(layer(x, "a", 1)) + layer(x, "b", "same")

    program = assert_matches_torch(graph_of(network, IMAGE))
    assert labels(program, "fold_batch_norm") == ["conv", "sigmoid", "mul", "tanh", "add"]
    (call,) = program.module.calls
    assert {"a", "b"} <= set(call.layers)
    assert [layer.name for layer in tc.summary(program.graph) if layer.op == "conv"] == ["a", "b"]


def test_two_outputs_of_one_value_are_two_arrays(weight):
    program = assert_matches_torch(twins(weight))
    assert labels(program, STAGE) == ["conv"]
    assert not np.shares_memory(*program(*program.sample_inputs()))


def test_the_cache_does_not_take_other_weights_for_equal_ones(weight):
    other = weight.copy()
    other[0, 0, 0, 1] += 1  # The sample skips this element.
    tc.compile(twins(weight))

    def network(x):
        return tc.conv(x, weight, padding=1, name="a"), tc.conv(x, other, padding=1, name="b")

    assert labels(assert_matches_torch(graph_of(network, IMAGE)), STAGE) == ["conv", "conv"]


@pytest.mark.parametrize(
    ("one", "other", "count"), [(0.0, 0.0, 1), (0.0, -0.0, 2), (math.nan, float("nan"), 1)]
)
def test_numbers_are_compared_by_their_bits(one, other, count, weight):
    def in_attributes(x):
        return tuple(tc.mean(tc.pad(x, (1, 1), value=value), 3) for value in (one, other))

    def in_weights(x):
        return tuple(tc.conv(x, np.where(weight > 1, value, weight)) for value in (one, other))

    assert remaining(in_attributes).count("pad") == count
    assert remaining(in_weights).count("conv") == count


def test_attributes_of_different_types_differ():
    def network(x):
        return tuple(tc.apply(ops.Elementwise("leaky_relu", (s,)), x) for s in (1, 1.0, True, 1.0))

    assert len(remaining(network)) == 3


def test_cheap_repeats_stay_unless_they_share_their_readers(weight):
    def apart(x):
        pads = (tc.pad(tc.relu(x * 2), (1, 1), mode="reflect") for _ in range(2))
        return tuple(map(tc.conv, pads, (weight, weight + 1)))

    assert remaining(apart) == ["mul", "relu", "pad", "conv"] * 2
    assert remaining(lambda x: tc.tanh(x) * tc.tanh(x)) == ["tanh", "mul"]


def test_inputs_are_never_merged():
    def network(x, one, other):
        return tc.conv(x, one) + tc.conv(x, other) + tc.conv(x, one)

    assert remaining(network, IMAGE, (8, 4, 3, 3), (8, 4, 3, 3)).count("conv") == 2


def test_a_layer_with_its_own_algorithm_stays(weight):
    program = assert_matches_torch(twins(weight), algorithms={"b": "im2col"})
    assert labels(program, STAGE) == ["conv", "conv"]


def test_each_scheduled_layer_keeps_its_schedule(weight):
    schedules = {"a": lambda s: s.split("o", 4), "b": lambda s: s.split("o", 2)}
    program = assert_matches_torch(twins(weight), schedules=schedules)
    assert labels(program, STAGE) == ["conv", "conv"]
    assert program.schedule("a") != program.schedule("b")


class RowSum(tc.Op):
    """It is no dataclass, so its fields say nothing of its formula."""

    def __init__(self, factor):
        self.__dict__["scale"] = lambda x: x * factor

    def shape(self, x):
        return x[:1]

    def formula(self, axes, x):
        k = tc.Axis("k", x.shape[1])
        return tc.Formula(axes, self.scale(x[axes[0], k]), (k,), "add")


@dataclass(frozen=True)
class Doubled(tc.Op):
    def formula(self, axes, x):
        return x[axes] * 2


def test_a_users_ops_are_known_by_their_formulas(rng):
    def network(x):
        return tuple(tc.apply(RowSum(factor), tc.apply(Doubled(), x)) for factor in (2, 3, 2))

    program, x = tc.compile(graph_of(network, (3, 5))), rng.normal(size=(3, 5))
    assert labels(program, STAGE).count("row_sum") == 2
    for got, factor in zip(program(x), (2, 3, 2), strict=True):
        assert_close(got, 2 * factor * x.sum(1))


def test_merged_layers_stream(rng):
    weight, x = rng.normal(size=(8, 4, 3)), rng.normal(size=(1, 4, 20))
    stream = tc.compile(twins(weight, (1, 4, "t"))).stream()
    chunks = [stream.push(x[..., :7]), stream.push(x[..., 7:]), stream.flush()]
    want = torch.conv1d(torch.tensor(x), torch.tensor(weight), padding=1)
    for parts in zip(*chunks, strict=True):
        assert_close(np.concatenate(parts, -1), want)


def test_both_repeats_count_in_a_gradient():
    def network(x, weight):
        return tc.relu(tc.conv(x, weight)) * tc.tanh(tc.conv(x, weight))

    program = assert_matches_torch(tc.grad(graph_of(network, (2, 3, 9), (4, 3, 3))))
    assert labels(program, STAGE).count("conv") == 1


def test_torch_compile_notices_when_equal_parameters_come_to_differ():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Conv1d(3, 4, 3), nn.Conv1d(3, 4, 3)
            self.b.load_state_dict(self.a.state_dict())

        def forward(self, x):
            return self.a(x) + self.b(x)

    module, x = Pair().eval(), torch.randn(1, 3, 9)
    fast = torch.compile(module, backend="tinyconv")
    with torch.no_grad():
        for _ in range(2):
            assert_close(fast(x), module(x))
            assert_close(fast(x), module(x))
            module.b.weight.data.neg_()


def test_compare_allows_for_rounding_in_both_merged_layers(rng):
    graph = twins(rng.normal(size=(32, 32, 3, 3)), (1, 32, 8, 8))
    program = assert_matches_torch(graph, target="cuda", emulate=True, precision="bfloat16")
    assert labels(program, STAGE) == ["conv"]


def test_norms_are_merged_whole_or_not_at_all(rng):
    scales = rng.normal(size=(2, 40))

    def network(x):
        norms = (tc.layer_norm(x, 40, scale) for scale in (scales[0], scales[1], scales[0]))
        return sum(tc.relu(norm) * weight for weight, norm in enumerate(norms, 1)), tc.var(x, 1)

    program = assert_matches_torch(graph_of(network, (6, 40)))
    before, after = (program.ir(stage) for stage in ("canonicalize_padding", STAGE))
    kept = Counter(node.layer for node in after.nodes)
    assert kept["layer_norm_2"] == 0
    for layer in ("layer_norm", "layer_norm_1", "var"):
        assert kept[layer] == sum(node.layer == layer for node in before.nodes)
