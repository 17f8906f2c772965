"""Races every algorithm over several shapes, and plots its arithmetic, scratch memory and time.

    python examples/algorithms.py [CHART.png]

It tests a claim made for transposed convolution: that GEMM + col2im needs 18 to 36% of the
arithmetic of zero insertion, and runs over three times as fast.
"""

import math
import sys

import numpy as np
from matplotlib import figure, rcParams

import tinyconv as tc

ALGORITHMS = {
    "conv_transpose": ("zero_insert", "direct", "gemm_col2im", "subpixel"),
    "conv": ("direct", "im2col", "winograd"),
}
# By name, kernel and stride: the input's shape, the weight's and the stride.
SHAPES = {
    "conv_transpose": {
        "DCGAN\n4x4/2": ((1, 256, 16, 16), (256, 128, 4, 4), 2),
        "decoder\n3x3/2": ((1, 128, 28, 28), (128, 64, 3, 3), 2),
        "U-Net\n2x2/2": ((1, 128, 64, 64), (128, 64, 2, 2), 2),
        "to RGB\n5x5/2": ((1, 64, 64, 64), (64, 3, 5, 5), 2),
        "FSRCNN\n9x9/3": ((1, 56, 64, 64), (56, 1, 9, 9), 3),
        "smoothing\n3x3/1": ((1, 64, 56, 56), (64, 64, 3, 3), 1),
    },
    "conv": {
        "stem\n3x3, 3 to 32": ((1, 3, 224, 224), (32, 3, 3, 3), 1),
        "early\n3x3, 64": ((1, 64, 56, 56), (64, 64, 3, 3), 1),
        "middle\n3x3, 256": ((1, 256, 14, 14), (256, 256, 3, 3), 1),
        "late\n3x3, 512": ((1, 512, 7, 7), (512, 512, 3, 3), 1),
        "AlexNet\n5x5, 96 to 256": ((1, 96, 27, 27), (256, 96, 5, 5), 1),
    },
}
MEASURES = ("millions of multiply-adds", "scratch, kB", "time, ms")
ROUNDS = 5


def race(op, shape, weight_shape, stride, seconds=0.1):
    """The three measures for each algorithm. They take turns, and each keeps its best time."""
    weight, programs = np.random.default_rng(0).normal(size=weight_shape), {}
    for algorithm in ALGORITHMS[op]:
        graph = tc.Graph()
        options = {"stride": stride, "padding": "same", "algorithm": algorithm}
        graph.output(getattr(tc, op)(graph.input("x", shape), weight, **options))
        programs[algorithm] = tc.compile(graph)
        assert (result := tc.compare(programs[algorithm])), result
    results = dict.fromkeys(programs, (0, 0, math.inf))
    for _ in range(ROUNDS):
        for algorithm, program in programs.items():
            profile = program.profile(seconds=seconds)
            ms = min(profile.call_seconds * 1e3, results[algorithm][2])
            results[algorithm] = profile.multiply_adds / 1e6, program.arena_bytes / 1e3, ms
    return results


def draw(races, path):
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tinyconv", "font.size": 9})
    colors = dict.fromkeys(name for names in ALGORITHMS.values() for name in names)
    colors = {name: f"C{number}" for number, name in enumerate(colors)}
    chart = figure.Figure((6.2 * len(races), 7), layout="constrained")
    grid = chart.subplots(len(MEASURES), len(races), sharex="col", squeeze=False)
    for column, results in zip(grid.T, races, strict=True):
        algorithms = list(next(iter(results.values())))
        width = 0.8 / len(algorithms)
        for row, axes in enumerate(column):
            for number, algorithm in enumerate(algorithms):
                places = np.arange(len(results)) - 0.4 + (number + 0.5) * width
                heights = [result[algorithm][row] for result in results.values()]
                axes.bar(places, heights, width, label=algorithm, color=colors[algorithm])
            axes.set_ylabel(MEASURES[row])
            axes.spines[["top", "right"]].set_visible(False)
        column[-1].set_xticks(range(len(results)), results)
        column[0].legend(ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
    chart.savefig(path, metadata={"Date": None})


def main(path="algorithms.png"):
    races = {}
    for op, shapes in SHAPES.items():
        races[op] = {name: race(op, *shape) for name, shape in shapes.items()}
        print(f"\n{op:28}{'':12}", *(f"{measure:>26}" for measure in MEASURES))
        for name, results in races[op].items():
            for algorithm, figures in results.items():
                label = " ".join(name.split())
                print(f"{label:28}{algorithm:12}", *(f"{x:26,.2f}" for x in figures))

    print("\nGEMM + col2im over zero insertion; claimed: 18 to 36% of the arithmetic, over 3x")
    for name, results in races["conv_transpose"].items():
        work, time = np.divide(results["gemm_col2im"][::2], results["zero_insert"][::2])
        print(f"{' '.join(name.split()):28}{work:5.0%} of the arithmetic, {1 / time:5.1f}x as fast")
    draw(list(races.values()), path)
    print(f"\nThe chart is in {path}.")


if __name__ == "__main__":
    main(*sys.argv[1:2])
