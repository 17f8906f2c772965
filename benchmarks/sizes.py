"""Mixed traffic: one program serves several sizes in turn. A time is for all of them.

python benchmarks/sizes.py [NAME ...]
"""

import copy
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import torch
from networks import NETWORKS, build
from peers import PEERS
from race import TOLERANCE, error, geomean, time_calls

import tinyconv as tc

THREADS = 2
IMAGES = ("n", 3, "h", "w"), [(1, 3, 224, 224), (3, 3, 160, 200), (1, 3, 97, 333), (1, 3, 301, 257)]
SIZES = {
    "resnet18": IMAGES,
    "mobilenet_v2": IMAGES,
    "unet": ((1, 3, "h", "w"), [(1, 3, 256, 256), (1, 3, 120, 200), (1, 3, 344, 184)]),
    "dcgan": (("n", 100, 1, 1), [(n, 100, 1, 1) for n in (16, 1, 5, 23)]),
    "fsrcnn": ((1, 1, "h", "w"), [(1, 1, 180, 320), (1, 1, 101, 77), (1, 1, 333, 251)]),
    "hifigan_v3": ((1, 80, "t"), [(1, 80, t) for t in (128, 37, 311)]),
}


def _compile_seconds(graph):
    with tempfile.TemporaryDirectory() as os.environ["TINYCONV_CACHE_DIR"]:
        start = time.perf_counter()
        tc.compile(graph, threads=THREADS)
        return time.perf_counter() - start


def compile_seconds(*graphs):
    """Each in new processes with no cache; the median of three."""
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        return np.median([list(pool.map(_compile_seconds, graphs)) for _ in range(3)], 0)


def new_size_microseconds(program, pattern):
    """All that a call does only the first time that it meets a size, unless its arena grows."""
    extra = []
    for size in range(32, 1632, 16):
        sizes = {"n": size // 16 if "h" not in pattern else 1, "h": size, "w": size, "t": size}
        shape, stamps = tuple(sizes.get(n, n) for n in pattern), []
        for _ in range(3):
            stamps.append(time.perf_counter())
            program.backend.admit(shape)
        extra.append(2 * stamps[1] - stamps[0] - stamps[2])
    return statistics.median(extra) * 1e6


def race(name):
    (pattern, shapes), (network, x) = SIZES[name], build(*NETWORKS[name])
    inputs, exact = [torch.randn(shape) for shape in shapes], copy.deepcopy(network).double()
    cases = [(given.numpy(), exact(given.double())) for given in inputs]
    graph = tc.from_torch(network, x, shapes=[pattern])
    runs = {peer.__name__: peer(network, x, THREADS, pattern) for peer in PEERS}
    runs["tinyconv"] = program = tc.compile(graph, threads=THREADS)
    right = (
        k for k, run in runs.items() if run and all(error(run(a), y) <= TOLERANCE for a, y in cases)
    )
    engines = {k: [runs[k]] * len(cases) for k in right}
    engines["fixed"] = [
        tc.compile(tc.from_torch(network, given), threads=THREADS) for given in inputs
    ]

    def serve(runs):
        for run, (array, _) in zip(runs, cases, strict=True):
            run(array)

    ms = time_calls({k: partial(serve, own) for k, own in engines.items()}, rounds=3)
    ours, fixed = ms.pop("tinyconv"), ms.pop("fixed")
    peer, seconds = min(ms, key=ms.get), compile_seconds(graph, engines["fixed"][0].graph)
    print(
        f"{name:13} {ms[peer] / ours:.2f}x  ms: {peer} {ms[peer]:.3g}  tinyconv {ours:.3g}  "
        f"over fixed shapes: time {ours / fixed:.2f}, compiling {seconds[0] / seconds[1]:.2f}  "
        f"a new size: {new_size_microseconds(program, pattern):.0f} µs",
        flush=True,
    )
    return ms[peer] / ours


if __name__ == "__main__":
    warnings.filterwarnings("ignore")
    print(f"over the best peer: geometric mean {geomean(map(race, sys.argv[1:] or SIZES)):.2f}x")
