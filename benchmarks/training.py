"""A training step against torch's: its time, and the most memory that it holds at once.

python benchmarks/training.py [NAME ...]
"""

import copy
import ctypes
import multiprocessing
import re
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from networks import NETWORKS, build

from tinyconv.dynamo.running import WORKSPACES

SHAPES = {
    "resnet18": (8, 3, 128, 128),
    "mobilenet_v2": (8, 3, 128, 128),
    "unet": (2, 3, 128, 128),
    "dcgan": (16, 100, 1, 1),
    "fsrcnn": (8, 1, 64, 64),
    "hifigan_v3": (2, 80, 32),
}
ROUNDS, STEPS = 4, 4
M_MMAP_THRESHOLD = -3


def stepper(name, backend=None, **form):
    """A function that takes one step of SGD, and the model."""
    network, x = build(NETWORKS[name][0], SHAPES[name])
    target = torch.randn_like(network(x))
    model, x = copy.deepcopy(network).train().requires_grad_().to(**form), x.to(**form)
    run = torch.compile(model, backend=backend) if backend else model
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-5)

    def step():
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(run(x), target).backward()
        optimiser.step()

    return step, model


def milliseconds(name):
    """Each engine's lowest median of bursts that take turns, and our first step's seconds."""
    torch.compiler.reset()
    steps = {"eager": stepper(name)[0], "inductor": stepper(name, "inductor")[0]}
    if len(SHAPES[name]) == 4:
        steps["channels last"] = stepper(name, memory_format=torch.channels_last)[0]
    steps["tinyconv"] = stepper(name, "tinyconv")[0]

    def timed(step):
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    first, bursts = list(map(timed, steps.values()))[-1], {engine: [] for engine in steps}
    for _ in range(ROUNDS):
        for engine, step in steps.items():
            time.sleep(0.1)  # the last engine's threads fall asleep
            bursts[engine].append(statistics.median(timed(step) for _ in range(STEPS)))
    return {engine: 1e3 * min(own) for engine, own in bursts.items()}, first


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def mebibytes(name, backend):
    """A step's peak over what is resident between steps, with any arenas that wait there."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)  # so that what is freed is given back
    step, model = stepper(name, backend)
    step()
    step()
    model.zero_grad()
    waiting = sum(idle.arena_bytes for own in WORKSPACES.values() for idle in own.idle) / 2**20
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    step()
    return resident("VmHWM") - before + waiting


def main():
    gains = []
    for name in sys.argv[1:] or SHAPES:
        times, first = milliseconds(name)
        gains.append(min(list(times.values())[:-1]) / times["tinyconv"])
        with ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
        ) as pool:
            theirs, ours = pool.map(mebibytes, [name] * 2, [None, "tinyconv"])
        columns = ", ".join(f"{engine} {ms:.3g}" for engine, ms in times.items())
        memory = f"MiB: eager {theirs:.0f}, tinyconv {ours:.0f}"
        print(f"{name:13} {gains[-1]:.2f}x  ms: {columns}; {memory}; first step {first:.0f} s")
    print(f"over the best peer: geometric mean {statistics.geometric_mean(gains):.2f}x")


if __name__ == "__main__":
    main()
