"""Profiles networks, and checks the kernels' times against a whole call and the cost model.

python benchmarks/kernels.py [NAME ...]     # networks or layers; all the networks by default
"""

import sys
from collections import Counter

import numpy as np
from networks import NETWORKS, OTHER_NETWORKS, build
from race import LAYERS

import tinyconv as tc
from tinyconv.passes.cpu.problem import describe
from tinyconv.passes.cpu.tiles import best_tiling
from tinyconv.passes.graph.fusion import is_reduction


def predicted_cycles(program):
    """For each call. A chain of layers counts as if they ran apart."""
    planned, fused = program.ir("assign_layout"), program.ir("fuse_gathers")
    cycles = Counter()
    for node in filter(is_reduction, planned.nodes):
        cycles[fused[node.name].kernel] += best_tiling(describe(planned, node), program.target)[0]
    return np.array([cycles[name] for name in fused.kernels])


def main(names):
    times, cycles, sums = [], [], []
    for name in names:
        network, x = build(*(NETWORKS | OTHER_NETWORKS | LAYERS)[name])
        program = tc.compile(tc.from_torch(network, x), threads=2)
        profile = program.profile(x, seconds=3)
        sums.append(f"{name} {profile.kernel_seconds / profile.call_seconds:.2f}")
        for kernel, predicted in zip(profile.kernels, predicted_cycles(program), strict=True):
            microseconds = kernel.seconds * 1e6
            print(f"{name:14} {kernel.name:16} {microseconds:8.1f} µs {predicted:9.0f} cycles")
            if predicted:
                times.append(microseconds)
                cycles.append(predicted)
    print("the kernels' times over a call's:", ", ".join(sums))
    rates = np.divide(cycles, times)
    off = np.exp(np.abs(np.log(rates / np.median(rates))))
    print(
        f"{len(times)} kernels at a median of {np.median(rates):.0f} predicted cycles a µs; "
        f"half are within {np.median(off):.2f}x of that, and nine in ten within "
        f"{np.percentile(off, 90):.2f}x"
    )


if __name__ == "__main__":
    main(sys.argv[1:] or NETWORKS)
