"""What `tc.tune` gains on the benchmark networks, timed afresh against the planner's program.

python benchmarks/tuning.py [--seconds 60] [NETWORK ...]
"""

import argparse
import statistics
import time

from networks import NETWORKS, ZOO, build

import tinyconv as tc


def gain(planned, tuned, x, seconds=3):
    ratios, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end:
        times = {planned: 0.0, tuned: 0.0}
        for program in (planned, tuned, tuned, planned):
            start = time.perf_counter()
            program(x)
            times[program] += time.perf_counter() - start
        ratios.append(times[planned] / times[tuned])
    return statistics.median(ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("networks", nargs="*", default=NETWORKS)
    parser.add_argument("--seconds", type=float, default=60)
    options, gains = parser.parse_args(), []
    for name in options.networks:
        model, x = build(*(NETWORKS | ZOO)[name])
        graph, start = tc.from_torch(model, x), time.perf_counter()
        choices = tc.tune(graph, seconds=options.seconds)
        spent, tuned = time.perf_counter() - start, tc.compile(graph, choices=choices)
        gains.append(gain(tc.compile(graph), tuned, x.numpy()))
        assert tc.compare(tuned, x, blame=False).ok, name
        changed = f"{len(choices.layers)} layers changed in {spent:.0f} s"
        print(f"{name:16} {gains[-1]:.3f}  {changed}, claiming {choices.speedup:.3f}", flush=True)
    print(f"geometric mean {statistics.geometric_mean(gains):.3f}, least {min(gains):.3f}")


if __name__ == "__main__":
    main()
