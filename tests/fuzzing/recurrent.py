"""Random recurrent layers after a convolution, against eager torch."""

import random

import torch
from torch import nn

import tinyconv as tc
from tests.fuzzing.routes import assert_values
from tests.fuzzing.sizes import CUDA
from tests.helpers import export_onnx


class Reader(nn.Module):
    def __init__(self, rng):
        super().__init__()
        features, hidden = rng.choice([1, 5, 16, 35]), rng.choice([1, 3, 8, 16, 21, 70])
        options = {name: rng.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
        kind = rng.choice([nn.LSTM, nn.GRU, nn.RNN])
        self.conv = nn.Conv1d(3, features, 3, stride=rng.choice([1, 2]), padding=1)
        self.layer = kind(features, hidden, rng.choice([1, 1, 2]), **options)

    def forward(self, x):
        order = (0, 2, 1) if self.layer.batch_first else (2, 0, 1)
        steps, last = self.layer(self.conv(x).relu().permute(order))
        return steps * 2 + 1, *([last] if torch.is_tensor(last) else last)


def recurrent(case, **options):
    rng = random.Random(case.seed)
    torch.manual_seed(case.seed)
    module, x = Reader(rng).eval(), torch.randn(rng.choice([2, 3]), 3, rng.randint(3, 12))
    source, inputs = rng.choice(["fixed", "dynamic", "onnx"]), [x]
    if source == "onnx":
        graph = tc.from_onnx(export_onnx(module, (x,), opset_version=17))
    elif source == "dynamic":
        graph = tc.from_torch(module, x, shapes=[("n", 3, "t")])
        inputs += [torch.randn(rng.choice([1, 5]), 3, rng.randint(1, 30)) for _ in range(2)]
    else:
        graph = tc.from_torch(module, x)
    options = options or {"arch": rng.choice([None, "x86-64-v3", "x86-64-v2"])}
    program = tc.compile(graph, checked=True, threads=rng.choice([1, 2, 3]), **options)
    for x in inputs:
        for position, pair in enumerate(zip(program(x), module(x), strict=True)):
            assert_values(*pair, f"{module}, {source}, {x.shape}, result {position}")
    return "compiled"


RECURRENT_ROUTES = {"recurrent": recurrent, "recurrent cuda": lambda case: recurrent(case, **CUDA)}
