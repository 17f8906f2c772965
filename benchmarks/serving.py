"""A program in a crowded process, and the compiler at its limits.

python benchmarks/serving.py
"""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial, reduce

import numpy as np
import torch
from networks import NETWORKS, build

import tinyconv as tc
from tinyconv.runtime.quotas import usable_cores, usable_memory

CORES = usable_cores()
EXIT = """
import time, numpy as np, tinyconv as tc
graph = tc.Graph()
graph.output(tc.tanh(graph.input("x", (1 << 20,))))
tc.compile(graph, threads=8)(np.arange(1 << 20))
print(time.time())
"""


def mean_seconds(call, seconds=0.5):
    """A mean, since a median would hide the stalls that crowding causes."""
    time.sleep(0.1)  # lets the last workers fall asleep
    call()
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        call()
        calls += 1
    return (time.perf_counter() - start) / calls


@contextmanager
def running(call):
    stop = threading.Event()
    thread = threading.Thread(target=lambda: [call() for _ in iter(stop.is_set, True)])
    thread.start()
    yield
    stop.set()
    thread.join()


def crowding(name):
    network, x = build(*NETWORKS[name])
    graph, array = tc.from_torch(network, x), x.numpy()
    calls = {n: partial(tc.compile(graph, threads=n * CORES), array) for n in (1, 2, 4, 16)}
    ours, theirs = calls[1], partial(torch.no_grad()(network), x)

    def in_turn():
        return mean_seconds(lambda: (theirs(), ours())) / (
            mean_seconds(theirs) + mean_seconds(ours)
        )

    def beside_torch():
        with running(theirs):
            return mean_seconds(ours)

    def callers(count):
        with ThreadPoolExecutor(count) as pool:
            rounds = mean_seconds(lambda: list(pool.map(lambda _: ours(), range(4 * count))))
        return rounds / (4 * count)

    trials = {f"{n}x the threads": partial(mean_seconds, call) for n, call in calls.items()}
    trials |= {f"{4 * CORES} callers": partial(callers, 4 * CORES), "beside torch": beside_torch}
    rounds = np.array([[trial() for trial in trials.values()] for _ in range(5)])
    ratios = np.median(rounds / rounds[:, :1], axis=0)
    columns = [f"{label} {ratio:.2f}" for label, ratio in zip(trials, ratios, strict=True)][1:]
    columns.append(f"in turn with torch {np.median([in_turn() for _ in range(5)]):.2f}")
    print(f"{name:14}", "  ".join(columns), flush=True)


def chain_seconds(nodes):
    rng, graph = np.random.default_rng(0), tc.Graph()

    def link(x, _):
        return tc.flip(tc.tanh(tc.conv(x, rng.normal(size=(4, 4, 3)), padding=1)) + x, 2)

    graph.output(reduce(link, range(nodes // 5), graph.input("x", (1, 4, 16))))
    start = time.perf_counter()
    tc.compile(graph)
    return time.perf_counter() - start


def refusal_seconds(name):
    """For the smallest batch, of those ten times apart, whose values cannot fit in memory."""
    make, shape = NETWORKS[name]
    network, x = build(make, shape)
    each = tc.compile(tc.from_torch(network, x)).module.value_bytes
    batch = 10 ** int(np.ceil(np.log10(2 * usable_memory() / each)))
    graph = tc.from_torch(network, x[:1].expand(batch, *shape[1:]))
    start = time.perf_counter()
    with suppress(tc.LimitError):
        tc.compile(graph)
        raise AssertionError("it fits")
    return batch, time.perf_counter() - start


def main():
    print(f"Time for a call, over that of one caller with {CORES} threads:")
    for name in ("resnet18", "mobilenet_v2", "fsrcnn"):
        crowding(name)
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(2)
    print(f"idle: {(time.process_time() - before) / 2:.2%} of a core")
    last = float(subprocess.check_output([sys.executable, "-c", EXIT]))
    print(f"exit: {time.time() - last:.2f} s after the last call")

    os.environ["TINYCONV_CACHE_MB"] = "0"
    chain_seconds(50)
    for nodes in (1000, 5000, 20000):
        print(f"a chain of {nodes} nodes: {chain_seconds(nodes):.1f} s", flush=True)
    for name in ("resnet50", "unet"):
        print("{} with a batch of {} is refused in {:.2f} s".format(name, *refusal_seconds(name)))


if __name__ == "__main__":
    main()
