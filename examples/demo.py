"""Builds a Conv + ConvTranspose graph, shows its IR, and compares it with torch."""

import timeit

import numpy as np
import torch
from torch.nn import functional

import tinyconv as tc

rng = np.random.default_rng(0)
down = rng.normal(size=(32, 16, 3, 3)).astype(np.float32)
up = rng.normal(size=(32, 16, 2, 2)).astype(np.float32)

graph = tc.Graph()
x = graph.input("x", (1, 16, 128, 128))
y = tc.relu(tc.conv(x, down, stride=2, padding=1, name="down"))
graph.output(tc.conv_transpose(y, up, stride=2, name="up") + x)
program = tc.compile(graph)

for stage in ("graph", "lower_transposed", "fuse_gathers", "lower_to_loops", "loops"):
    print(f"\n{f' {stage} ':=^80}\n{program.dump(stage)}")
print("\nEvery stage:", ", ".join(program.stages))


def with_torch(x):
    y = functional.conv2d(x, torch.from_numpy(down), stride=2, padding=1).relu()
    return functional.conv_transpose2d(y, torch.from_numpy(up), stride=2) + x


image = torch.randn(1, 16, 128, 128)
result = tc.compare(program, image)
print(f"\n{result}")
for name, run in (("torch", with_torch), ("tinyconv", program)):
    seconds = min(timeit.repeat(lambda run=run: run(image), number=20, repeat=10)) / 20
    print(f"{name:9}{seconds * 1e3:6.2f} ms")
raise SystemExit(not result.ok)
