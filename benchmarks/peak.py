"""Races one dense 3x3 layer, direct and under Winograd, against the core's multiply-add peak.

python benchmarks/peak.py [ARCH]
"""

import sys

import numpy as np
from race import time_calls

import tinyconv as tc
from tinyconv.runtime.cpu.host import resolve_cpu
from tinyconv.runtime.peak import multiply_add_loop

CHANNELS, SIZE = 64, 56


def layer(algorithm, layout, arch):
    rng = np.random.default_rng(0)
    shape = (1, SIZE, SIZE, CHANNELS) if layout == "NHWC" else (1, CHANNELS, SIZE, SIZE)
    graph = tc.Graph()
    x, weight = graph.input("x", shape, layout=layout), rng.normal(size=(CHANNELS, CHANNELS, 3, 3))
    graph.output(tc.conv(x, weight, padding=1, algorithm=algorithm), layout=layout)
    program = tc.compile(graph, arch=arch, threads=1)
    array = rng.normal(size=shape).astype(np.float32)
    assert tc.compare(program)
    return lambda: program(array)


def main(arch=None):
    spin, spin_operations = multiply_add_loop(resolve_cpu(arch, 1), "float32")
    calls = {
        f"{algorithm} {layout}": layer(algorithm, layout, arch)
        for layout in ("NHWC", "NCHW")
        for algorithm in ("direct", "winograd")
    }
    ms = time_calls({"peak": spin, **calls}, rounds=10)
    peak = spin_operations / ms["peak"] / 1e6
    print(f"one core's peak: {peak:.1f} GFLOP/s")
    print(f"{CHANNELS} channels at {SIZE}x{SIZE}, with operations counted as for direct:")
    for name in calls:
        rate = 2 * 9 * (CHANNELS * SIZE) ** 2 / ms[name] / 1e6
        speedup = ms[f"direct {name.split()[1]}"] / ms[name]
        print(
            f"{name:14} {ms[name]:6.2f} ms {rate:6.1f} GFLOP/s "
            f"{rate / peak:5.0%} of peak {speedup:5.2f}x direct"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
