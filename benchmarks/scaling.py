"""How time grows with the batch and the area, and how it divides between threads.

python benchmarks/scaling.py [NAME ...]
"""

import math
import sys
from dataclasses import replace

import numpy as np
import torch
from networks import NETWORKS, build
from race import time_calls

import tinyconv as tc
from tinyconv.ir.loops import For, walk
from tinyconv.runtime.cpu.building import backend_of

MANY_THREADS = (8, 32)


def compiled(network, shape, threads=2):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    return tc.compile(tc.from_torch(network, torch.from_numpy(x)), threads=threads), x


def larger_area(shape):
    """About ten times the pixels, with sides that a network can halve several times."""
    batch, channels, *size = shape
    return batch, channels, *(16 * round(side * 10 ** (1 / len(size)) / 16) for side in size)


def balance(program, x):
    """The share of its threads' time that a program would fill, given a core for each thread.

    It needs no such cores: it counts each kernel's tasks, and weighs them by the kernel's time.
    """
    module, threads = program.ir(), program.target.threads
    rounds, workers = {}, {}
    for kernel in module.kernels:
        loops = [s for s in walk(kernel.body) if isinstance(s, For) and s.kind == "parallel"]
        counts = [loop.var.extent for loop in loops] or [1]
        rounds[kernel.name] = np.mean([math.ceil(count / threads) / count for count in counts])
        workers[kernel.name] = 2 if loops else 1
    on_two = backend_of(module, replace(program.target, threads=2), checked=False)
    seconds = np.median([on_two.time_kernels([x])[0] for _ in range(30)], axis=0)
    work = seconds * [workers[call.kernel] for call in module.calls]
    return work.sum() / threads / (work @ [rounds[call.kernel] for call in module.calls])


def main(names):
    for name in names:
        make, shape = NETWORKS[name]
        network = build(make, shape)[0]
        shapes = {"plain": shape, "batch": (10 * shape[0], *shape[1:])}
        if math.prod(shape[2:]) > 1:  # a generator's seed has no area
            shapes["area"] = larger_area(shape)
        runs = {label: compiled(network, size) for label, size in shapes.items()}
        runs["one thread"] = compiled(network, shape, threads=1)
        ms = time_calls({k: lambda p=p, x=x: p(x) for k, (p, x) in runs.items()}, rounds=7)
        each = {label: ms[label] / math.prod(size) for label, size in shapes.items()}
        columns = [f"two threads {ms['one thread'] / ms['plain']:.2f}x one"]
        columns += [f"10x {label} {each[label] / each['plain']:.2f}" for label in list(shapes)[1:]]
        for threads in MANY_THREADS:
            columns.append(
                f"balance on {threads} {balance(*compiled(network, shape, threads)):.0%}"
            )
        print(f"{name:14}", "  ".join(columns), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or NETWORKS)
