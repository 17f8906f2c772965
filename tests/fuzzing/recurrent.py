"""Random recurrent layers after a convolution, against eager torch: whole, streamed, trained."""

import random

import torch
from torch import nn

import tinyconv as tc
from tests.fuzzing.routes import assert_values
from tests.fuzzing.sizes import CUDA, check_stream
from tests.helpers import export_onnx


class Reader(nn.Module):
    def __init__(self, rng):
        super().__init__()
        features, hidden = rng.choice([1, 5, 16, 35]), rng.choice([1, 3, 8, 16, 21, 70])
        options = {name: rng.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
        kind = rng.choice([nn.LSTM, nn.GRU, nn.RNN])
        if kind is nn.LSTM and hidden > 1 and rng.random() < 0.25:
            options["proj_size"] = rng.randrange(1, hidden)
        self.conv = nn.Conv1d(3, features, 3, stride=rng.choice([1, 2]), padding=1)
        self.layer = kind(features, hidden, rng.choice([1, 1, 2]), **options)

    def forward(self, x):
        order = (0, 2, 1) if self.layer.batch_first else (2, 0, 1)
        steps, last = self.layer(self.conv(x).relu().permute(order))
        return steps * 2 + 1, *([last] if torch.is_tensor(last) else last)


def check_streamed(module, x, rng, options):
    """The last states are left out, since only the whole signal gives them."""
    whole = tc.from_torch(module, x.repeat(2, 1, 3), shapes=[("n", 3, "t")])
    graph = tc.Graph()
    graph.output(tc.call(whole, graph.input("x", ("n", 3, "t")))[0])
    stream = tc.compile(graph, checked=True, typical={"t": 9}, **options).stream("t")
    lengths = iter(lambda: rng.choice([0, 1, 2, 7]), None)
    check_stream(stream, [x], module(x)[:1], [2, int(module.layer.batch_first)], lengths)


def check_gradients(module, x, options):
    graph = tc.grad(tc.from_torch(module, x, parameters="inputs"))
    with torch.enable_grad():
        inputs = [x.clone().requires_grad_(), *module.parameters()]
        cotangents = list(map(torch.randn_like, results := module(inputs[0])))
        wanted = torch.autograd.grad(results, inputs, cotangents)
    got = tc.compile(graph, checked=True, **options)(*(x.detach() for x in inputs), *cotangents)
    for position, pair in enumerate(zip(got, wanted, strict=True)):
        assert_values(*pair, f"{module}, gradient {position}")


def recurrent(case, **options):
    rng = random.Random(case.seed)
    torch.manual_seed(case.seed)
    module, x = Reader(rng).eval(), torch.randn(rng.choice([2, 3]), 3, rng.randint(3, 12))
    source, inputs = rng.choice(["fixed", "dynamic", "onnx"]), [x]
    source = "fixed" if source == "onnx" and module.layer.proj_size else source
    if source == "onnx":
        graph = tc.from_onnx(export_onnx(module, (x,), opset_version=17))
    elif source == "dynamic":
        graph = tc.from_torch(module, x, shapes=[("n", 3, "t")])
        inputs += [torch.randn(rng.choice([1, 5]), 3, rng.randint(1, 30)) for _ in range(2)]
    else:
        graph = tc.from_torch(module, x)
    options = options or {"arch": rng.choice([None, "x86-64-v3", "x86-64-v2"])}
    program = tc.compile(graph, checked=True, threads=rng.choice([1, 2, 3]), **options)
    if source == "dynamic" and not module.layer.bidirectional:
        check_streamed(module, inputs[-1], rng, options)
    if source == "fixed":
        check_gradients(module, x, options)
    for x in inputs:
        for position, pair in enumerate(zip(program(x), module(x), strict=True)):
            assert_values(*pair, f"{module}, {source}, {x.shape}, result {position}")
    return "compiled"


RECURRENT_ROUTES = {"recurrent": recurrent, "recurrent cuda": lambda case: recurrent(case, **CUDA)}
