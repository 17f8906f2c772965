"""Streams through scans, recurrent layers, running sums and branches, against whole signals."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import tinyconv as tc
from tests.fuzzing.sizes import CUDA, check_stream
from tests.helpers import assert_close, export_onnx, graph_of, saved_and_loaded
from tests.runtime.cpu.test_export import run_c


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.mixer = nn.Conv1d(3, 6, 4, stride=2, padding=1), nn.Conv1d(5, 6, 3)
        self.lstm, self.gru = nn.LSTM(6, 7), nn.GRU(7, 5)
        self.decoder = nn.ConvTranspose1d(6, 2, 4, stride=2)

    def forward(self, x):
        y = self.encoder(x).relu()
        z = self.gru(self.lstm(y.permute(2, 0, 1))[0])[0].permute(1, 2, 0)
        return (self.decoder(self.mixer(functional.pad(z, (1, 1))) + y),)


def assert_streams(program, x, wanted, dims, chunkings=((1,), (0, 3, 0, 0, 8), (100,))):
    stream = program.stream("t")
    for lengths in chunkings:
        check_stream(stream, [x], wanted, dims, itertools.cycle(lengths))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["cpu", "cuda", "onnx", "saved"])
@pytest.mark.filterwarnings("ignore")
def test_recurrent_layers_between_convolutions(way, rng):
    module, x = Denoiser().eval(), torch.randn(2, 3, 23)
    if way == "onnx":
        axes = {"x": {2: "t"}}
        graph = tc.from_onnx(export_onnx(module, (x,), input_names=["x"], dynamic_axes=axes))
    else:
        graph = tc.from_torch(module, x, shapes=[("n", 3, "t")])
    program = tc.compile(graph, checked=True, **(CUDA if way == "cuda" else {}))
    if way == "saved":
        program.stream()
        program = saved_and_loaded(program)
    assert_streams(program, x, module(x), [2, 2])


def test_a_causal_convolution_and_a_gru_hold_nothing_back(rng):
    conv, gru, x = nn.Conv1d(3, 6, 3), nn.GRU(6, 5, batch_first=True), torch.randn(1, 3, 12)

    def model(x):
        y = tc.conv(x, *conv.parameters(), padding=[(2, 0)])
        return tc.gru(tc.transpose(y, 1, 2), *gru.parameters())[0]

    program = tc.compile(graph_of(model, (1, 3, "t")), checked=True)
    assert program.stream().latency == 0
    assert_streams(program, x, gru(conv(functional.pad(x, (2, 0))).mT)[:1], [2, 1])


def test_states_of_any_kind_and_running_sums(rng):
    def model(x):
        def step(state, row):
            new, old, count = state
            return (tc.tanh(old + row), new, count + 1), new * count

        _, ys = tc.scan(step, (np.float32([1, 2]), np.float32([3, 4]), 0), x)
        return ys[1:] - ys[:-1], tc.cumsum(x[2:] * x[2:], 0), tc.cumsum(x, 1)

    x, new, old, ys = torch.randn(17, 2), torch.tensor([1, 2.0]), torch.tensor([3, 4.0]), []
    for count, row in enumerate(x):
        ys.append(new * count)
        new, old = (old + row).tanh(), new
    wanted = torch.stack(ys).diff(dim=0), x[2:].square().cumsum(0), x.cumsum(1)
    assert_streams(tc.compile(graph_of(model, ("t", 2)), checked=True), x, wanted, [0] * 4)


@pytest.mark.slow
def test_a_stream_with_a_state_is_exported(rng, tmp_path):
    module, x = Denoiser().eval(), torch.randn(1, 3, 21)
    tc.compile(tc.from_torch(module, x, shapes=[(1, 3, "t")])).stream().export(tmp_path)
    source = """#include "model.h"
static float x[3][3 * 7], y[200];
int main(void) {
  int64_t shape[3];
  model_context *stream = model_create(0);
  if (fread(x, sizeof x, 1, stdin) != 1) return 1;
  for (int i = 0; i < 8; ++i) {
    const int last = i % 4 == 3, length = last ? 0 : 7;
    if (model_shapes(stream, length, last, shape)) return 2;
    if (model_push(stream, length, last, x[i % 4 % 3], y)) return 3;
    for (int t = 0; t < shape[2]; ++t)
      for (int c = 0; c < 2; ++c) fwrite(y + c * shape[2] + t, sizeof *y, 1, stdout);
  }
  model_destroy(stream);
}
"""
    written = run_c(tmp_path, source, None, torch.stack(x.split(7, 2)).numpy().tobytes())
    want = module(x)[0].detach().mT.expand(2, -1, -1)
    assert_close(np.frombuffer(written, "f4").reshape(2, -1, 2), want)


@pytest.mark.parametrize("options", [{}, pytest.param(CUDA, marks=pytest.mark.slow)])
def test_branches_and_loops_that_keep_each_step_to_itself(options, rng):
    gru, x = nn.GRU(2, 3, batch_first=True), torch.randn(12, 4, 2)
    graph = tc.Graph()
    signal, gain = graph.input("x", ("t", 4, 2)), graph.input("gain", (3,))
    across = tc.gru(signal[1:] + signal[:-1], *gru.parameters(), reverse=True)[0]
    scale = tc.while_loop(lambda g: tc.sum(g) > 1, lambda g: g * 0.5, gain)
    scale = scale * tc.sum(gain[: tc.measure(tc.sum(gain > 2))])
    graph.output(tc.cond(gain[0] > 0, lambda: tc.softmax(across, 2) * scale, lambda: -across))

    stream = tc.compile(graph, checked=True, **options).stream()
    y = gru((x[1:] + x[:-1]).flip(1))[0].flip(1)
    for gain, want in [([3, 1, 4], y.softmax(2) * torch.tensor([3, 1, 4]) / 2), ([0] * 3, -y)]:
        parts = [stream.push(part, gain) for part in x.split([1, 0, 2, 9])]
        torch.testing.assert_close(torch.cat([*parts, stream.flush()]), want)


def running(x, **options):
    return tc.scan(lambda total, row: (total + row, total), np.zeros(2, "float32"), x, **options)


@pytest.mark.parametrize(
    ("model", "problem"),
    [
        (lambda x: running(x, reverse=True)[1], "scan 'scan'.* runs backwards"),
        (running, "scan 'scan'.* its last state is read"),
        (lambda x: tc.scan(lambda s, y: (s, y + tc.sum(x)), 0, x)[1], "scan 'scan'.* whole axis"),
        (lambda x: tc.cond(tc.sum(x) > 0, abs, tc.relu, x), "'sum'.* whole axis"),
        (lambda x: tc.cond(x.shape[0] > 3, abs, tc.relu, x), "cannot stream"),
        (lambda x: x[x[:, 0] > 0], "cannot stream"),
        (
            lambda x: tc.scan(lambda s, _: (tc.pad(s, (0, 0, 1, -1)), None), x, np.ones(2))[0],
            "scan 'scan'.* more than one step",
        ),
    ],
)
def test_what_cannot_stream_is_named(model, problem):
    with pytest.raises(tc.UnsupportedError, match=problem):
        tc.compile(graph_of(model, ("t", 2))).stream()


@pytest.mark.slow
def test_a_module_may_keep_a_recurrent_state_itself(rng):
    class Keeping(nn.GRU):
        def forward(self, x):
            y, last = super().forward(x, self.state)
            self.state.copy_(last)
            return y

    module, x = Keeping(2, 3).eval(), torch.randn(7, 1, 2)
    module.register_buffer("state", torch.randn(1, 1, 3))
    stream = tc.compile(tc.from_torch(module, x, shapes=[("t", 1, 2)])).stream()
    torch.testing.assert_close(torch.cat([stream.push(x[:3]), stream.push(x[3:])]), module(x))
