"""Race tinyconv against its CPU peers in one process.

    python benchmarks/race.py networks [NAME ...]
    python benchmarks/race.py layers [NAME ...]

Needs the `bench` extra and an otherwise idle machine.
"""

import argparse
import copy
import json
import math
import statistics
import time
import warnings
from pathlib import Path

import numpy as np
from networks import NETWORKS, build, layer
from peers import PEERS

TOLERANCE = 1e-4
CASES = map(json.loads, Path(__file__).with_name("layers.jsonl").read_text().splitlines())
LAYERS = {case["id"]: layer(case) for case in CASES}


def error(got, want):
    """Largest absolute error over the reference's largest magnitude."""
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    if got.shape != want.shape or np.isnan(got).any():
        return math.inf
    return np.abs(got - want).max(initial=0) / np.abs(want).max(initial=1e-30)


def time_calls(calls, rounds=5, burst=0.12, rest=0.06):
    """Milliseconds a call: the lowest median over interleaved bursts."""
    best = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(rest)  # lets the previous engine's spinning workers fall asleep
            call()
            times, end = [], time.perf_counter() + burst
            while len(times) < 3 or time.perf_counter() < end:
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            best[name] = min(best[name], statistics.median(times) * 1e3)
    return best


def race(workloads, threads=2, peers=PEERS):
    """Print a row a workload; return each speed-up over the best peer, or 0 if it is wrong."""
    import tinyconv as tc

    warnings.filterwarnings("ignore")
    speedups = {}
    for name, recipe in workloads.items():
        network, x = build(*recipe)
        want = copy.deepcopy(network).double()(x.double())
        calls = {peer.__name__: peer(network, x, threads) for peer in peers}
        calls = {k: call for k, call in calls.items() if call and error(call(), want) <= TOLERANCE}
        program, array = tc.compile(tc.from_torch(network, x), threads=threads), x.numpy()
        ms = time_calls({**calls, "tinyconv": lambda p=program, a=array: p(a)})
        off = error(program(array), want)
        speedups[name] = min(ms[k] for k in calls) / ms["tinyconv"] if off <= TOLERANCE else 0.0
        cells = "  ".join(f"{engine} {t:.3g}" for engine, t in ms.items())
        print(f"{name:20} {speedups[name]:5.2f}x  error {off:.0e}  ms: {cells}", flush=True)
    return speedups


def geomean(values):
    values = list(values)
    return math.prod(values) ** (1 / len(values))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suite", choices=["networks", "layers"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    suite = NETWORKS if args.suite == "networks" else LAYERS
    speedups = race({name: suite[name] for name in args.names or suite}, args.threads).values()
    print(
        f"over the best peer: geometric mean {geomean(speedups):.2f}x, least {min(speedups):.2f}x"
    )
