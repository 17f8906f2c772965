"""Races one dense 3x3 layer, direct and under Winograd, against the core's multiply-add peak.

python benchmarks/peak.py
"""

import ctypes

import numpy as np
from race import time_calls

import tinyconv as tc
from tinyconv.runtime import jit
from tinyconv.runtime.host import host_cpu

CHANNELS, SIZE = 64, 56
CHAINS, STEPS = 12, 400_000


def multiply_add_loop(cpu):
    """A call that keeps every multiply-add unit busy, and its floating-point operations."""
    lanes = cpu.lanes("float32")
    vector, chains = f"<{lanes} x float>", range(CHAINS)
    fma = f"{vector} @llvm.fmuladd.v{lanes}f32"
    text = "\n".join([
        f"declare {fma}({vector}, {vector}, {vector})",
        f'define void @spin(ptr %data) "min-legal-vector-width"="{32 * lanes}" {{\nentry:',
        *(f"%{x} = load volatile {vector}, ptr %data, align 4" for x in ["a", "b"]),
        *(f"%first{i} = load volatile {vector}, ptr %data, align 4" for i in chains),
        "br label %loop\nloop:\n%step = phi i64 [0, %entry], [%next, %loop]",
        *(f"%old{i} = phi {vector} [%first{i}, %entry], [%new{i}, %loop]" for i in chains),
        *(f"%new{i} = call {fma}({vector} %a, {vector} %b, {vector} %old{i})" for i in chains),
        f"%next = add i64 %step, 1\n%more = icmp ne i64 %next, {STEPS}",
        "br i1 %more, label %loop, label %done\ndone:",
        *(f"store volatile {vector} %new{i}, ptr %data, align 4" for i in chains),
        "ret void\n}",
    ])  # fmt: skip
    library = jit.link(jit.optimize(text, cpu), cpu, "spin")

    def call():
        data = np.random.default_rng(0).normal(size=lanes).astype(np.float32)
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address)(data.ctypes.data)

    return call, 2 * lanes * CHAINS * STEPS


def layer(algorithm, layout):
    rng = np.random.default_rng(0)
    shape = (1, SIZE, SIZE, CHANNELS) if layout == "NHWC" else (1, CHANNELS, SIZE, SIZE)
    graph = tc.Graph()
    x, weight = graph.input("x", shape, layout=layout), rng.normal(size=(CHANNELS, CHANNELS, 3, 3))
    graph.output(tc.conv(x, weight, padding=1, algorithm=algorithm), layout=layout)
    program, array = tc.compile(graph, threads=1), rng.normal(size=shape).astype(np.float32)
    assert tc.compare(program)
    return lambda: program(array)


def main():
    spin, spin_operations = multiply_add_loop(host_cpu())
    calls = {
        f"{algorithm} {layout}": layer(algorithm, layout)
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
    main()
