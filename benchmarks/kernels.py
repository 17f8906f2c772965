"""Times each kernel inside a whole call, and checks the cost model against those times.

python benchmarks/kernels.py [NAME ...]     # networks or layers; all the networks by default
"""

import re
import sys
import time
from collections import Counter
from itertools import count

import numpy as np
from networks import NETWORKS, OTHER_NETWORKS, build
from race import LAYERS

import tinyconv as tc
from tinyconv.codegen.llvm import ENTRY, emit_module
from tinyconv.passes.graph.fusion import is_reduction
from tinyconv.passes.plan.problem import describe
from tinyconv.passes.plan.tiles import best_tiling
from tinyconv.runtime import jit
from tinyconv.runtime.executable import SIGNATURE


class Stopwatch:
    """Makes a program read the cycle counter between its kernels."""

    def __init__(self, program, x, workers=None):
        self.program, self.x, self.samples = program, x, []
        self.ticks = np.zeros(len(program.ir().calls) + 1, np.int64)
        numbers = count()

        def stamp(match):
            n = next(numbers)
            cell = f"ptr inttoptr (i64 {self.ticks[n:].ctypes.data} to ptr)"
            read = f"%tick{n} = call i64 @llvm.readcyclecounter()"
            return f"{read}\nstore volatile i64 %tick{n}, {cell}\n{match[0]}"

        kernels, name, entry = emit_module(program.ir(), program.target).partition(f"@{ENTRY}(")
        text = kernels + name + re.sub("call void @|ret void", stamp, entry)
        text += "declare i64 @llvm.readcyclecounter()\n"
        self.library = jit.link(jit.optimize(text, program.target), program.target, ENTRY)
        executable = program.backend._executable
        executable._entry = SIGNATURE(self.library.address)
        executable._threads = workers or executable._threads

    def run(self, seconds):
        self.program(self.x)
        first, start = self.ticks[-1], time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            self.program(self.x)
            self.samples.append(np.diff(self.ticks))
        self.rate = (self.ticks[-1] - first) / elapsed

    def microseconds(self):
        """For each kernel. The lower quartile leaves out what other tenants of the machine add."""
        return np.percentile(self.samples, 25, axis=0) / self.rate * 1e6


def predicted_cycles(program):
    """For each call. A chain of layers counts as if they ran apart."""
    planned, fused = program.ir("assign_layout"), program.ir("fuse_gathers")
    cycles = Counter()
    for node in filter(is_reduction, planned.nodes):
        cycles[fused[node.name].kernel] += best_tiling(describe(planned, node), program.target)[0]
    return np.array([cycles[name] for name in fused.kernels])


def main(names):
    times, cycles = [], []
    for name in names:
        network, x = build(*(NETWORKS | OTHER_NETWORKS | LAYERS)[name])
        program = tc.compile(tc.from_torch(network, x), threads=2)
        stopwatch = Stopwatch(program, x.numpy())
        stopwatch.run(1.5)
        rows = zip(
            program.ir().calls, stopwatch.microseconds(), predicted_cycles(program), strict=True
        )
        for call, microseconds, predicted in rows:
            print(f"{name:14} {call.kernel:16} {microseconds:8.1f} µs {predicted:9.0f} cycles")
            if predicted:
                times.append(microseconds)
                cycles.append(predicted)
    rates = np.divide(cycles, times)
    off = np.exp(np.abs(np.log(rates / np.median(rates))))
    print(
        f"{len(times)} kernels at a median of {np.median(rates):.0f} predicted cycles a µs; "
        f"half are within {np.median(off):.2f}x of that, and nine in ten within "
        f"{np.percentile(off, 90):.2f}x"
    )


if __name__ == "__main__":
    main(sys.argv[1:] or NETWORKS)
