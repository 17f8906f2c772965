"""Running sums and recurrent layers: one loop, whatever the length."""

import pickle
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

import tinyconv as tc
from tests.helpers import assert_close, export_onnx, graph_of, slow_except
from tests.program.test_lookups import TARGETS, assert_like_torch

LAYERS = {
    "lstm": lambda: nn.LSTM(5, 37, 2, bidirectional=True),
    "gru": lambda: nn.GRU(5, 90, batch_first=True),
    "projected": lambda: nn.LSTM(5, 12, 2, bias=False, proj_size=7, bidirectional=True),
    "relu": lambda: nn.RNN(5, 3, nonlinearity="relu", bias=False),
    "tanh": lambda: nn.RNN(5, 16, 2, batch_first=True, bidirectional=True),
}


@TARGETS
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("kind", slow_except(LAYERS, "lstm", "gru"))
def test_a_layer_takes_any_length_and_batch(kind, options, rng):
    others = [[torch.randn(1, 1, 5)], [torch.randn(30, 9, 5)]]
    module, x = LAYERS[kind]().eval(), torch.randn(4, 3, 5)
    assert_like_torch(module, x, shapes=[("a", "b", 5)], others=others, **options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", slow_except([k for k in LAYERS if k != "projected"], "gru"))
def test_a_layer_from_onnx(kind, rng):
    program = assert_like_torch(LAYERS[kind]().eval(), torch.randn(4, 3, 5), onnx=True)
    assert tc.compare(program).ok


def test_a_long_layer_is_a_few_kernels_in_every_tool(rng, tmp_path):
    module, state = nn.LSTM(5, 20).eval(), (torch.randn(1, 2, 20), torch.randn(1, 2, 20))
    program = assert_like_torch(module, x := torch.randn(100, 2, 5), state)
    assert len(program.module.calls) < 10
    assert tc.compare(pickle.loads(pickle.dumps(program))).ok
    for stage in ("graph", "fuse_epilogues", "lower_to_loops", "tile"):
        torch.testing.assert_close(program.run_stage(stage, x, state), module(x, state))
    assert "scan" in program.report(tmp_path / "report.html").path.read_text()


ONNX_LAYERS = {
    "reset first": ("GRU", {"direction": "reverse"}),
    "reset last": ("GRU", {"direction": "bidirectional", "linear_before_reset": 1, "clip": 0.9}),
    "peepholes": ("LSTM", {"direction": "bidirectional", "clip": 1.5}),
    "coupled": ("LSTM", {"input_forget": 1}),
    "activations": (
        "LSTM",
        {
            "activations": ["HardSigmoid", "ScaledTanh", "Softsign"],
            "activation_alpha": [0.3, 1.2],
            "activation_beta": [0.4, 0.7],
        },
    ),
    "plain": (
        "RNN",
        {
            "direction": "bidirectional",
            "activations": ["LeakyRelu", "Affine"],
            "activation_alpha": [0.1, 0.5],
            "activation_beta": [0.2],
        },
    ),
}


def onnx_layer(op, attributes, rng):
    """A layer of 6 cells on 4 features, with a length and first states for each row."""
    ways = 2 if attributes.get("direction") == "bidirectional" else 1
    width = {"RNN": 6, "GRU": 18, "LSTM": 24}[op]
    shapes = {"w": (ways, width, 4), "r": (ways, width, 6), "b": (ways, 2 * width), "p": (ways, 18)}
    arrays = {name: np.float32(rng.normal(size=shape) / 2) for name, shape in shapes.items()}
    stored = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    names = ["x", "w", "r", "b", "lengths", "h", "h", "p"][: 8 if op == "LSTM" else 6]
    results = ["y", "last", "memory"][: 3 if op == "LSTM" else 2]
    node = helper.make_node(op, names, results, hidden_size=6, **attributes)
    is_batch_first = attributes.get("layout")
    inputs = [
        helper.make_tensor_value_info(name, dtype, shape)
        for name, dtype, shape in [
            ("x", onnx.TensorProto.FLOAT, ["n", "t", 4] if is_batch_first else ["t", "n", 4]),
            ("lengths", onnx.TensorProto.INT32, ["n"]),
            ("h", onnx.TensorProto.FLOAT, ["n", ways, 6] if is_batch_first else [ways, "n", 6]),
        ]
    ]
    outputs = list(map(helper.make_empty_tensor_value_info, results))
    graph = helper.make_graph([node], op, inputs, outputs, stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), ways


@pytest.mark.parametrize("name", slow_except(ONNX_LAYERS, "reset first", "peepholes"))
def test_onnxs_options(name, rng):
    op, attributes = ONNX_LAYERS[name]
    model, ways = onnx_layer(op, attributes, np.random.default_rng(1))
    x, h = (np.float32(rng.normal(size=shape)) for shape in [(5, 4, 4), (ways, 4, 6)])
    feed = {"x": x, "lengths": np.int32([3, 5, 0, 1]), "h": h}
    wanted = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    for got, want in zip(tc.compile(tc.from_onnx(model))(**feed), wanted, strict=True):
        assert got.shape == want.shape
        assert_close(got, want)

    # ONNX Runtime lacks the other layout.
    model, _ = onnx_layer(op, attributes | {"layout": 1}, np.random.default_rng(1))
    program = tc.compile(tc.from_onnx(model))
    y, *last = program.run_stage("graph", x.swapaxes(0, 1), feed["lengths"], h.swapaxes(0, 1))
    results = y.transpose(1, 2, 0, 3), *(state.swapaxes(0, 1) for state in last)
    for got, want in zip(results, wanted, strict=True):
        assert_close(got, want)


STORED = Path(__file__).parents[1] / "cases" / "recurrent8.pickle"


@pytest.mark.parametrize("name", slow_except(["layers", "reset first", "gradients"], "reset first"))
def test_stored_layers_from_when_they_were_one_op(name):
    """Commit 8d668b8 wrote each graph, with its inputs and torch's or ONNX Runtime's results."""
    graph, inputs, wanted = pickle.loads(STORED.read_bytes())[name]
    if name == "layers":
        assert str(tc.load_graph(STORED.with_suffix(".tinyconv"))) == str(graph)
    program = tc.compile(pickle.loads(pickle.dumps(graph)), checked=True)
    for got, want in zip(program(*inputs), wanted, strict=True):
        assert_close(got, want)
    assert tc.compare(program, *inputs).ok


@TARGETS
def test_running_sums(options, rng):
    def sums(x):
        return x.cumsum(0), x.cumsum(-1), (x > 0).cumsum(1), x.double().cumsum(1, dtype=torch.int32)

    x, other = torch.randn(3, 7, 40), torch.randn(2, 1, 3000)
    assert_like_torch(sums, x, **options)
    assert_like_torch(sums, x, shapes=[("n", "c", "w")], others=[[other]], **options)


def test_the_builders_layers(rng):
    lstm, gru, x = (
        nn.LSTM(5, 8, batch_first=True),
        nn.GRU(8, 4, batch_first=True),
        torch.randn(2, 6, 5),
    )

    def both(x):
        y, _, memory = tc.lstm(x, *lstm.parameters())
        return *tc.gru(y, *gru.parameters(), h0=memory[:, :4]), memory

    y, (_, memory) = lstm(x)
    z, last = gru(y, memory[..., :4].contiguous())
    torch.testing.assert_close(tc.compile(graph_of(both, x.shape))(x), (z, last[0], memory[0]))


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"weight_hh": (12, 5)}, "weight_hh has shape"),
        ({"weight_ih": (9, 2), "bias_ih": None}, "weight_ih has 9 rows"),
        ({"bias_hh": (1,)}, "a bias has shape"),
        ({"h0": (1, 4)}, "a first state is"),
    ],
)
def test_a_mistake_is_named(changes, problem):
    shapes = {"weight_ih": (12, 2), "weight_hh": (12, 4), "bias_ih": (12,)} | changes
    arrays = {name: shape and np.ones(shape) for name, shape in shapes.items()}
    with pytest.raises(tc.GraphError, match=f"gru 'gru': .*{problem}"):
        graph_of(lambda x: tc.gru(x, **arrays), (3, 5, 2))


class Branching(nn.Module):
    def forward(self, x, rate):
        if bool(rate == 16000):
            return x.relu()
        return x * 2


class Cropping(nn.Module):
    def forward(self, x, rate):
        if bool(rate == 16000):
            return x
        return x[:1]


@pytest.mark.filterwarnings("ignore")
def test_if_on_an_input(rng):
    x, rate = torch.randn(5), torch.tensor(8000)
    both, one = (
        export_onnx(torch.jit.script(kind()), (x, rate), input_names=["x", "rate"])
        for kind in (Branching, Cropping)
    )
    program = tc.compile(tc.from_onnx(both))
    assert torch.equal(program(x, 16000), x.relu()) and torch.equal(program(x, 8000), x * 2)
    assert torch.equal(tc.compile(tc.from_onnx(one))(x, 8000), x[:1])
    assert torch.equal(tc.compile(tc.from_onnx(one, values={"rate": 8000}))(x), x[:1])
    with pytest.raises(tc.GraphError, match=r"int64 cannot hold 0\.5"):
        tc.from_onnx(one, values={"rate": 0.5})
