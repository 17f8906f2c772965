"""Race tinyconv against its CPU peers in one process.

    python benchmarks/race.py {networks,zoo,others,layers} [NAME ...]

Needs the `bench` extra and an otherwise idle machine.
"""

import argparse
import copy
import json
import math
import statistics
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from networks import NETWORKS, OTHER_NETWORKS, ZOO, build, layer
from peers import PEERS

import tinyconv as tc

TOLERANCE = 1e-4
CASES = map(json.loads, Path(__file__).with_name("layers.jsonl").read_text().splitlines())
LAYERS = {case["id"]: layer(case) for case in CASES}
SUITES = {"networks": NETWORKS, "zoo": ZOO, "others": OTHER_NETWORKS, "layers": LAYERS}
WORKLOADS = {name: workload for suite in SUITES.values() for name, workload in suite.items()}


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


def race(workload, threads):
    """Milliseconds for tinyconv and each peer that gets the result right, and tinyconv's error."""
    network, x = build(*workload)
    want = copy.deepcopy(network).double()(x.double())
    runs, array = {peer.__name__: peer(network, x, threads) for peer in PEERS}, x.numpy()
    right = (k for k, run in runs.items() if run and error(run(array), want) <= TOLERANCE)
    calls = {k: partial(runs[k], array) for k in right}
    program = tc.compile(tc.from_torch(network, x), threads=threads)
    return time_calls({**calls, "tinyconv": lambda: program(array)}), error(program(array), want)


def geomean(values):
    values = list(values)
    return math.prod(values) ** (1 / len(values))


def draw(times, path):
    """A group of bars for each workload: each engine's speed, with the best peer's as 1."""
    from matplotlib import pyplot, rcParams

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tinyconv"})
    figure, axes = pyplot.subplots(figsize=(9, 3.2), layout="constrained")
    engines = [*(peer.__name__ for peer in PEERS), "tinyconv"]
    width = 0.8 / len(engines)
    for number, engine in enumerate(engines):
        speeds = [best_peer(ms) / ms.get(engine, math.nan) for ms in times.values()]
        places = np.arange(len(times)) - 0.4 + (number + 0.5) * width
        color = "tab:red" if engine == "tinyconv" else pyplot.cm.Blues(0.25 + 0.17 * number)
        bars = axes.bar(places, speeds, width, label=engine, color=color)
    axes.bar_label(bars, fmt="%.2f")
    axes.axhline(1, color="gray", linewidth=0.6)
    axes.set_xticks(range(len(times)), times)
    axes.set_ylabel("speed over the best peer")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(engines), frameon=False)
    figure.savefig(path, metadata={"Date": None})


def best_peer(ms):
    return min(t for engine, t in ms.items() if engine != "tinyconv")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--chart", metavar="FILE", help="draw the results as .svg or .png")
    args = parser.parse_args()
    warnings.filterwarnings("ignore")
    suite, times, speedups = SUITES[args.suite], {}, []
    for name in args.names or suite:
        ms, off = race(suite[name], args.threads)
        times[name] = ms
        speedups.append(best_peer(ms) / ms["tinyconv"] if off <= TOLERANCE else 0.0)
        columns = "  ".join(f"{engine} {t:.3g}" for engine, t in ms.items())
        print(f"{name:20} {speedups[-1]:5.2f}x  error {off:.0e}  ms: {columns}", flush=True)
    print(
        f"over the best peer: geometric mean {geomean(speedups):.2f}x, least {min(speedups):.2f}x"
    )
    if args.chart:
        draw(times, args.chart)


if __name__ == "__main__":
    main()
