"""Layers whose weight is an input of the graph: "auto" against each named algorithm.

python benchmarks/passed_weights.py
"""

from functools import partial

import numpy as np
from race import time_calls

import tinyconv as tc

NAMED = {"conv": ("direct", "winograd"), "conv_transpose": ("direct", "gemm_col2im", "subpixel")}

# The op, the shapes of the input and the weight, and the stride.
LAYERS = [
    ("conv", (1, 512, 7, 7), (512, 512, 3, 3), 1),
    ("conv", (1, 256, 14, 14), (256, 256, 3, 3), 1),
    ("conv", (8, 256, 14, 14), (256, 256, 3, 3), 1),
    ("conv", (1, 128, 28, 28), (128, 128, 3, 3), 1),
    ("conv", (4, 128, 28, 28), (128, 128, 3, 3), 1),
    ("conv", (1, 64, 28, 28), (64, 64, 3, 3), 1),
    ("conv", (1, 64, 56, 56), (64, 64, 3, 3), 1),
    ("conv", (1, 32, 128, 128), (32, 32, 3, 3), 1),
    ("conv", (1, 48, 35, 35), (64, 48, 5, 5), 1),
    ("conv", (1, 256, 200), (256, 256, 7), 1),
    ("conv", (1, 64, 4000), (64, 64, 5), 1),
    ("conv", (1, 32, 16, 16, 16), (32, 32, 3, 3, 3), 1),
    ("conv_transpose", (1, 512, 4, 4), (512, 256, 4, 4), 2),
    ("conv_transpose", (16, 256, 8, 8), (256, 128, 4, 4), 2),
    ("conv_transpose", (1, 128, 32, 32), (128, 64, 4, 4), 2),
    ("conv_transpose", (1, 64, 64, 64), (64, 32, 3, 3), 2),
    ("conv_transpose", (1, 128, 64, 64), (128, 64, 2, 2), 2),
    ("conv_transpose", (1, 256, 128), (256, 128, 16), 8),
]


def compiled(op, x, weight, stride, algorithm):
    graph, padding = tc.Graph(), (weight[-1] - stride + 1) // 2
    operands = graph.input("x", x), graph.input("weight", weight)
    graph.output(getattr(tc, op)(*operands, stride=stride, padding=padding, algorithm=algorithm))
    return tc.compile(graph)


def main():
    rng, ratios = np.random.default_rng(0), []
    for op, x, weight, stride in LAYERS:
        arrays = [rng.normal(size=shape).astype(np.float32) for shape in (x, weight)]
        programs = {name: compiled(op, x, weight, stride, name) for name in ("auto", *NAMED[op])}
        # Equal programs are timed once, so that noise does not count as a wrong choice.
        codes = {name: str(program.dump("llvm")) for name, program in programs.items()}
        calls = {codes[name]: partial(program, *arrays) for name, program in programs.items()}
        taken = time_calls(calls, rounds=9)
        times = {name: taken[code] for name, code in codes.items()}
        auto = times.pop("auto")
        ratios.append(auto / min(times.values()))
        named = ", ".join(f"{name} {time:.2f}" for name, time in times.items())
        print(f"{op} {x} {weight}: {ratios[-1]:.2f} of the best; ms: auto {auto:.2f}, {named}")
    print(f"at worst {max(ratios):.2f}")


if __name__ == "__main__":
    main()
