"""What a program costs apart from its kernels: a call, its arena and its compilation.

python benchmarks/overheads.py
"""

import multiprocessing
import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from networks import NETWORKS, build
from race import time_calls

import tinyconv as tc


def tiny_call_microseconds():
    rng, graph = np.random.default_rng(0), tc.Graph()
    graph.output(tc.conv(graph.input("x", (1, 3, 8, 8)), rng.normal(size=(4, 3, 3, 3))))
    program, x = tc.compile(graph), rng.normal(size=(1, 3, 8, 8)).astype(np.float32)
    return time_calls({"tiny": lambda: program(x)})["tiny"] * 1e3


@torch.no_grad()
def through_torch_compile(name):
    """Its time over that of `from_torch`: with "freezing", and by default."""
    network, x = build(*NETWORKS[name])
    routes = {
        "from_torch": tc.compile(tc.from_torch(network, x), threads=torch.get_num_threads()),
        "freezing": torch.compile(network, backend="tinyconv", options={"freezing": True}),
        "default": torch.compile(network, backend="tinyconv"),
    }
    for route in routes.values():
        route(x)
    times = time_calls({key: partial(route, x) for key, route in routes.items()}, rounds=15)
    return times["freezing"] / times["from_torch"], times["default"] / times["from_torch"]


def most_live_bytes(module):
    """The size of the largest set of arena values that are needed at one time."""
    uses = {}
    for step, call in enumerate(module.calls):
        for name in call.arguments:
            uses.setdefault(name, []).append(step)
    live = np.zeros(len(module.calls), int)
    for name, steps in uses.items():
        if module.slots[name].space == "arena":
            live[steps[0] : steps[-1] + 1] += module.slots[name].buffer.bytes
    return live.max()


def _memory(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def compile_seconds(engine, cache, scale):
    """For ResNet-50 with its weights scaled, in a new process; and the rise in peak memory."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TINYCONV_CACHE_DIR"] = cache
    network, x = build(*NETWORKS["resnet50"])
    with torch.no_grad():
        for parameter in network.parameters():
            parameter *= scale
        graph = tc.from_torch(network, x) if engine == "tc.compile" else None
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        before, start = _memory("VmRSS"), time.perf_counter()
        (tc.compile(graph) if graph else torch.compile(network))(x)
        return time.perf_counter() - start, _memory("VmHWM") - before


def cold_and_cached(engine):
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as cache, fresh:
        return list(fresh.map(partial(compile_seconds, engine, cache), [1, 1, 0.9]))


def compile_times():
    for engine, rounds in (("tc.compile", 3), ("torch.compile", 1)):
        runs = np.median([cold_and_cached(engine) for _ in range(rounds)], axis=0)
        print(
            "{} and a first call of ResNet-50: {:.2f} s cold, {:.2f} s cached, {:.2f} s with other "
            "weights; peak memory rises {:.0f} MiB".format(engine, *runs[:, 0], runs[0, 1] / 2**20)
        )


def main():
    print(f"a call of a tiny program: {tiny_call_microseconds():.1f} µs")
    for name in ("resnet18", "mobilenet_v2"):
        frozen, checked = through_torch_compile(name)
        print(
            f"{name:14} torch.compile over from_torch: freezing {frozen:.2f}, default {checked:.2f}"
        )
    for name, workload in NETWORKS.items():
        module = tc.compile(tc.from_torch(*build(*workload)), threads=2).ir()
        values, scratch = module.value_bytes, module.arena_bytes(2) - module.value_bytes
        print(
            f"{name:14} values {values / 1e6:5.1f} MB, {values / most_live_bytes(module):.2f}x "
            f"the most live at once; scratch {scratch / 1e6:.1f} MB"
        )
    compile_times()


if __name__ == "__main__":
    main()
