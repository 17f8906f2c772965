"""Running sums and recurrent layers: one loop, whatever the length."""

import pickle

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

import tinyconv as tc
from tests.helpers import export_onnx, graph_of, slow_except
from tests.program.test_lookups import TARGETS, assert_like_torch

LAYERS = {
    "lstm": lambda: nn.LSTM(5, 37, 2, bidirectional=True),
    "gru": lambda: nn.GRU(5, 90, batch_first=True),
    "relu": lambda: nn.RNN(5, 3, nonlinearity="relu", bias=False),
    "tanh": lambda: nn.RNN(5, 16, 2, batch_first=True, bidirectional=True),
}


@TARGETS
@pytest.mark.parametrize("kind", slow_except(LAYERS, "lstm", "gru"))
def test_a_layer_takes_any_length_and_batch(kind, options, rng):
    others = [[torch.randn(1, 1, 5)], [torch.randn(30, 9, 5)]]
    module, x = LAYERS[kind]().eval(), torch.randn(4, 3, 5)
    assert_like_torch(module, x, shapes=[("a", "b", 5)], others=others, **options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", slow_except(LAYERS, "gru", "lstm"))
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
    assert "recurrence" in program.report(tmp_path / "report.html").path.read_text()


@pytest.mark.parametrize("reset_last", [0, 1])
def test_both_of_onnxs_grus_in_reverse(reset_last, rng):
    shapes = {"w": (1, 18, 4), "r": (1, 18, 6), "b": (1, 36), "h": (1, 2, 6)}
    stored = [numpy_helper.from_array(np.float32(rng.normal(size=s)), n) for n, s in shapes.items()]
    attributes = {"direction": "reverse", "hidden_size": 6, "linear_before_reset": reset_last}
    node = helper.make_node("GRU", ["x", "w", "r", "b", "", "h"], ["y", "last"], **attributes)
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["t", 2, 4])
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
    graph = helper.make_graph([node], "gru", [x], outputs, stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    result = tc.compare(tc.compile(tc.from_onnx(model)))
    assert result.ok and "and ONNX Runtime" in result.reference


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


def test_what_is_refused_is_named():
    with pytest.raises(tc.UnsupportedError, match="proj_size"):
        tc.from_torch(nn.LSTM(3, 8, proj_size=2), torch.randn(4, 1, 3))
    program = tc.compile(graph_of(lambda x: tc.cumsum(x, 2), (1, 2, "t")))
    with pytest.raises(tc.UnsupportedError, match="'cumsum' cannot stream along t"):
        program.stream()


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
    with pytest.raises(tc.UnsupportedError, match=r"branches give \(5,\) and \(1,\).*values="):
        tc.from_onnx(one)
    assert torch.equal(tc.compile(tc.from_onnx(one, values={"rate": 8000}))(x), x[:1])
    with pytest.raises(tc.GraphError, match=r"int64 cannot hold 0\.5"):
        tc.from_onnx(one, values={"rate": 0.5})
