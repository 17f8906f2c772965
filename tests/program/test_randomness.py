"""Random ops: their distributions, and which calls, nodes and steps may draw alike."""

import math
import os
import pickle

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch.nn import functional

import tinyconv as tc
from tests.helpers import Lambda, assert_close, graph_of, saved_and_loaded
from tinyconv.cli import main
from tinyconv.ir import ops
from tinyconv.ir.interpreter import values_with_numpy

CUDA = {"target": "cuda", "emulate": True}
COUNT = 1 << 18
# A correct generator passes each of these bounds in all but about one of a million seeds.
SIGMAS, KOLMOGOROV = 5, 2.7


def assert_follows(samples, cdf):
    """The Kolmogorov-Smirnov test."""
    levels = cdf(np.sort(np.float64(samples), axis=None))
    assert np.abs(levels - np.linspace(0, 1, levels.size)).max() < KOLMOGOROV / levels.size**0.5


def assert_normal(samples, mean=0, deviation=1):
    assert_follows(
        samples, lambda x: torch.special.ndtr(torch.tensor((x - mean) / deviation)).numpy()
    )


def assert_frequencies(samples, probabilities):
    found = np.bincount(np.int64(samples).ravel(), minlength=len(probabilities)) / samples.size
    p = np.array(probabilities)
    assert (np.abs(found - p) <= SIGMAS * np.sqrt(p * (1 - p) / samples.size)).all()


def assert_unrelated(*draws):
    correlations = np.corrcoef([np.ravel(x) for x in draws]) - np.eye(len(draws))
    assert np.abs(correlations).max() < SIGMAS / np.size(draws[0]) ** 0.5


def test_the_generator_is_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert ops.RandomBits((3,)).evaluate(np.array(1234567, "uint64")).tolist() == published


def test_distributions_at_a_size_from_the_data():
    graph = tc.Graph()
    count = tc.measure(graph.input("count", (), "int64"))
    ones = tc.expand(graph.constant(1), (count,))
    weights = graph.input("weights", (4,))
    for y in (
        *(tc.rand(graph, count), tc.rand_like(ones, "float64"), tc.randn_like(ones)),
        *(tc.randint(graph, -2, 3, count), tc.bernoulli(ones * 0.2), tc.dropout(ones, 0.75)),
        tc.multinomial(weights, count + 1, replacement=True),
    ):
        graph.output(y)
    program, weights = tc.compile(graph, seed=1), np.float32([0, 3, 0, 1])
    first, second = program(COUNT, weights), program(COUNT, weights)
    uniform, precise, normal, whole, coins, kept, classes = first
    for samples in uniform, precise:
        assert_follows(samples, lambda x: x)
        assert samples.min() >= 0 and samples.max() < 1
    assert_normal(normal)
    assert_frequencies(np.abs(normal) > 3.5, [1 - (tail := math.erfc(3.5 / 2**0.5)), tail])
    assert_frequencies(whole + 2, [0.2] * 5)
    assert_frequencies(coins, [0.8, 0.2])
    assert_frequencies(kept, [0.75, 0, 0, 0, 0.25])
    assert_frequencies(classes, weights / 4)
    assert_unrelated(*first[:6], *second[:6], *(np.roll(uniform, lag) for lag in (1, 8, 1024)))
    assert program(0, weights)[0].shape == (0,)
    for bad in [0, 0, 0, 0], [1, -1, 1, 1], [1, np.nan, 1, 1], [np.inf, 1, 1, 1]:
        with pytest.raises(tc.InputError, match="out of range"):
            program(3, np.float32(bad))


def noisy(shape=(3, 5, 4100)):
    return graph_of(lambda x: (x + tc.randn_like(x), tc.rand_like(x)), shape)


def calls(program, x):
    return np.array([program(x), program(x)])


def test_a_seed_makes_calls_repeatable():
    graph, x = noisy(), np.zeros((3, 5, 4100), "float32")
    program = tc.compile(graph, seed=7, threads=1)
    assert tc.compare(program).ok  # A tool takes no key from the sequence.
    want = calls(program, x)
    assert_unrelated(*want[0], *want[1], *tc.compile(graph, seed=8, threads=1)(x))
    for same in (
        tc.compile(graph, seed=7, threads=3, layout="NHWC"),
        pickle.loads(pickle.dumps(program)),
        saved_and_loaded(program),
    ):
        assert np.array_equal(calls(same, x), want)

    unseeded, (reader, writer) = tc.compile(graph, threads=1), os.pipe()
    unseeded(x)
    if not (child := os.fork()):
        os.write(writer, unseeded(x)[1].tobytes()[:64])
        os._exit(0)
    os.waitpid(child, 0)
    assert os.read(reader, 64) != unseeded(x)[1].tobytes()[:64]


@pytest.mark.slow
@pytest.mark.parametrize("target", [{}, CUDA], ids=str)
def test_tools_and_targets_draw_alike(target, tmp_path):
    graph, x = noisy(("n", 19)), np.zeros((6, 19), "float32")
    program = tc.compile(tc.parse(str(graph)), seed=0, checked=True, **target)
    want = calls(tc.compile(graph, seed=0), x)
    assert_close(calls(program, x), want)
    for stage in "graph", "fuse_gathers", "tile", "loops":
        assert_close(np.array(program.run_stage(stage, x)), want[0])
    assert tc.compare(program, x).ok
    out = np.empty_like(x), np.empty_like(x)
    assert_unrelated(program(x, out=out)[1], want[0, 1])
    with pytest.raises(tc.UnsupportedError, match="draws random numbers"):
        program.stream()
    if not target:
        program.report(tmp_path / "report.html", x)
        assert "random_key" in program.export(tmp_path)[1].read_text()


def test_no_two_steps_or_copies_share_a_draw():
    inner = graph_of(tc.rand_like, (2000,))

    def model(x):
        def steps(state, _):
            drawn = tc.cond(state[0] < 1, tc.rand_like, lambda x: x, x)
            return state, tc.stack([drawn, tc.call(inner, x)])

        def outer(state, _):
            return state, tc.scan(steps, state, x[:2])[1]

        last = tc.while_loop(lambda n, y: n < 2, lambda n, y: (n + 1, y + tc.randn_like(y)), (0, x))
        return tc.scan(outer, x, x[:3])[1], tc.call(inner, x), tc.call(inner, x), last[1]

    graph, x = graph_of(model, (2000,)), np.zeros(2000, "float32")
    stacked, *others = tc.compile(pickle.loads(pickle.dumps(graph)), seed=0)(x)
    assert_unrelated(*stacked.reshape(12, -1), *others)
    assert_normal(others[-1], 0, 2**0.5)
    assert np.array_equal(
        values_with_numpy(graph.network, {"x0": x})[graph.network.outputs[0].value], stacked
    )


def test_a_backward_pass_sees_its_own_calls_draw():
    program = tc.compile(graph_of(lambda x: tc.dropout(x * x, 0.3), (50,)))
    x = (torch.rand(50) + 1).requires_grad_()
    for y in program(x), program(x):
        (gradient,) = torch.autograd.grad(y.sum(), x)
        assert_close(gradient, (2 * y / x).detach())


@pytest.mark.slow
def test_other_dtypes_and_ranges():
    graph = tc.Graph()
    weights = graph.input("weights", (COUNT, 3))
    for y in (
        *(tc.rand(graph, COUNT, dtype) for dtype in ("float16", "bfloat16")),
        *(tc.randn(graph, COUNT, dtype) for dtype in ("float16", "float64")),
        tc.randint(graph, -(2**63), 2**63, COUNT),
        tc.randint(graph, 250, 256, COUNT, "uint8"),
        tc.multinomial(weights, 2),
    ):
        graph.output(y)
    program, weights = tc.compile(graph, seed=2), np.tile(np.float32([1, 2, 5]), (COUNT, 1))
    half, brain, *normals, wide, narrow, pairs = program(weights)
    assert_frequencies(np.float32(half) * 16, [1 / 16] * 16)
    assert_frequencies(np.float32(brain) * 256, [1 / 256] * 256)
    for normal in normals:
        assert_normal(normal)
    assert_follows(wide, lambda x: x / 2**64 + 0.5)
    assert_frequencies(narrow - 250, [1 / 6] * 6)
    p = np.array([1, 2, 5]) / 8
    assert_frequencies(pairs @ [3, 1], (np.outer(p / (1 - p), p) * (1 - np.eye(3))).ravel())
    assert tc.compare(program, weights).ok


@pytest.mark.parametrize(("build", "message"), [
    (lambda x: tc.rand(x, 3), "tc.Graph first"),
    (lambda x: tc.randn_like(x, "int32"), "must be a float"),
    (lambda x: tc.rand(x.graph, (2, -1)), "size is -1"),
    (lambda x: tc.randint(x.graph, 3, 3, 2), "low must be less"),
    (lambda x: tc.randint(x.graph, 0, 257, 2, "uint8"), "cannot hold"),
    (lambda x: tc.dropout(x, 1.5), "from 0 to 1"),
    (lambda x: tc.multinomial(x, 5), "cannot all differ"),
])  # fmt: skip
def test_refusals(build, message):
    with pytest.raises(tc.GraphError, match=message):
        graph_of(build, (4,))


def test_from_onnx():
    shape = [2, 20_000]
    constants = {"k": np.full(shape, 0.25, "f4"), "on": np.array(True), "ratio": np.float32(0.2)}
    nodes = [
        helper.make_node("RandomNormalLike", ["x"], ["a"], mean=3.0, scale=0.5, seed=1.0),
        helper.make_node("RandomUniform", [], ["b"], shape=shape, low=-1.0, high=3.0),
        helper.make_node("Bernoulli", ["k"], ["c"], dtype=TensorProto.INT32),
        helper.make_node("Dropout", ["k", "ratio", "on"], ["d", "e"]),
        helper.make_node("Multinomial", ["logits"], ["f"], sample_size=20_000),
    ]
    constants["logits"] = np.float32([[900, -np.inf, 900 + math.log(4)]])
    graph = helper.make_graph(
        nodes,
        "draws",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [2, "t"])],
        list(map(helper.make_empty_tensor_value_info, "abcdef")),
        [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    session, feed = tc.InferenceSession(model.SerializeToString()), {"x": np.zeros(shape, "f4")}
    assert not any(map(np.array_equal, session.run(None, feed), session.run(None, feed)))
    program = tc.compile(tc.from_onnx(model), seed=3)
    a, b, c, d, e, f = program(feed)
    assert tc.compare(program, feed["x"][:, :5]).ok
    assert_normal(a, 3, 0.5)
    assert_follows(b, lambda x: (x + 1) / 4)
    assert_frequencies(c, [0.75, 0.25])
    assert_frequencies(e, [0.2, 0.8])
    assert_close(d, e * 0.25 / 0.8)
    assert_frequencies(f, [0.2, 0, 0.8])
    assert (c.dtype, e.dtype, f.dtype) == (np.int32, np.bool_, np.int32)


@pytest.mark.slow
@pytest.mark.parametrize("shapes", [None, [("n", 4, 2)]], ids=str)
def test_from_torch(shapes):
    def model(x):
        normal = torch.randn(x.shape), torch.randn_like(x), torch.normal(x, 2.0) / 2
        normal += torch.normal(1.0, 2.0, x.shape) / 2 - 0.5, torch.empty_like(x).normal_(0, 4) / 4
        uniform = torch.rand(x.shape), torch.rand_like(x), x.clone().uniform_(2, 4) / 2 - 1
        uniform += (torch.exp(-2 * x.clone().exponential_(2)),)
        coins = torch.randint(2, x.shape), torch.randint_like(x, 3, 5) - 3, torch.bernoulli(x + 0.5)
        coins += x.clone().bernoulli_(0.5), functional.dropout(x + 0.5)
        coins += torch.native_dropout(x, 0.5, True)[1], (x + 1).flatten(0, 1).multinomial(2, True)
        coins += (functional.alpha_dropout(x, training=True) > 0,)
        fixed = x[0] + functional.dropout(weight) + torch.rand(4, 2)
        return normal, uniform, coins, functional.dropout1d(x + 0.5), fixed

    x, weight = torch.zeros(5000, 4, 2), torch.ones(4, 2)
    program = tc.compile(tc.from_torch(Lambda(model), x, shapes=shapes), seed=4)
    normal, uniform, coins, channels, fixed = program(x.numpy())
    for samples in normal:
        assert_normal(samples)
    for samples in uniform:
        assert_follows(samples, lambda x: x)
    for samples in (*coins, channels[..., 0]):
        assert_frequencies(samples, [0.5, 0.5])
    assert np.array_equal(channels[..., 0], channels[..., 1])
    assert_unrelated(*normal, *uniform, *coins)
    assert not np.array_equal(fixed // 2, program(x.numpy())[-1] // 2) and (fixed % 1).all()
    assert tc.compare(program, x).ok


@pytest.mark.slow
def test_the_command_line_takes_a_seed(tmp_path):
    graph, x = graph_of(tc.randn_like, (9,)), np.zeros(9, "float32")
    tc.compile(graph).save(model := tmp_path / "model.tinyconv")
    np.save(tmp_path / "x.npy", x)
    arguments = ["run", model, tmp_path / "x.npy", "--seed", 5, "-o", tmp_path / "y.npy"]
    assert main(list(map(str, arguments))) == 0
    assert np.array_equal(np.load(tmp_path / "y.npy"), tc.compile(graph, seed=5)(x))
