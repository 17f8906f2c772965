"""Checks the CPU's cost model on this machine, and fits its prices.

    python benchmarks/refit.py time FILE [NAME ...] [--rounds N] [--arch ARCH]
    python benchmarks/refit.py fit FILE ...

`time` compiles each workload again and again with its prices shaken, so that the planner takes
other likely tilings, algorithms and chains. It adds each kernel's time within whole calls to FILE.
`fit` prints how well the present prices choose among those, and the prices that choose best.
"""

import argparse
import dataclasses
import math
import os
import pickle
import random
import time
import warnings
from collections import defaultdict
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from networks import build
from race import WORKLOADS

import tinyconv as tc
from tinyconv.compiler import options
from tinyconv.ir.target import Cpu
from tinyconv.passes.cpu import cost, depth_first, tiles
from tinyconv.passes.cpu.fusible_chains import find_chains, uses_in_chain
from tinyconv.passes.graph.queries import is_reduction
from tinyconv.runtime.cpu.host import host_cpu, resolve_cpu

SHAKE, JITTER = 0.8, 0.08  # of the logarithms of each price, and of each prediction
ACROSS_LAYERS, PRIOR = 0.4, 0.02  # weights, beside that of errors among one layer's rivals
UNFITTED = ("far_copy",)  # benchmarks/passed_weights.py checks it


class Sample(NamedTuple):
    rivals: tuple  # equal for kernels that do the same work
    cpu: Cpu
    chain: tuple
    tilings: list
    seconds: float
    share: float  # of its workload's time

    def predicted(self, prices):
        return depth_first.planned_cycles(
            self.chain, self.tilings, dataclasses.replace(self.cpu, prices=prices)
        )


def planned_kernels(program):
    """By the name of its result, the chain and the tilings of each kernel that is made of sums."""
    apart, fused = program.ir("plan_tiles"), program.ir("fuse_bands")
    order = {name: place for place, name in enumerate(apart.kernels)}
    chains = defaultdict(list)
    for member in (member for run in find_chains(apart, 0) for member in run):
        chains[fused[member.kernel].kernel].append(member)
    for name, members in chains.items():
        if not any(member.layer.is_fused_reduction for member in members):
            members.sort(key=lambda member: order[member.kernel])
            chain = tuple(
                zip((x.layer for x in members), uses_in_chain(apart, members, order), strict=True)
            )
            yield name, chain, [n.tiling for n in filter(is_reduction, fused.kernels[name])]


def compiled(graph, cpu, rng=None):
    def jittered(*arguments):
        return cost.kernel_cycles(*arguments) * (rng.lognormvariate(0, JITTER) if rng else 1)

    if rng:
        shaken = {k: v * rng.lognormvariate(0, SHAKE) for k, v in vars_of(cpu.prices).items()}
        cpu = dataclasses.replace(cpu, prices=dataclasses.replace(cpu.prices, **shaken))
    with (
        patch.object(options, "resolve_cpu", lambda *_: cpu),
        patch.object(tiles, "kernel_cycles", jittered),
        patch.object(depth_first, "kernel_cycles", jittered),
    ):
        program = tc.compile(graph)
        return program, list(planned_kernels(program))


def vars_of(prices):
    return {k: v for k, v in dataclasses.asdict(prices).items() if k not in UNFITTED}


def kernel_times(program, reference, x, seconds=0.6):
    """Each kernel's time as a share of the reference's call, which cancels the machine's moods."""
    shares, wholes, end = [], [], time.perf_counter() + seconds
    while time.perf_counter() < end or len(shares) < 5:
        (*_, (whole, _)), (*_, (each, _)) = (
            [p.backend.time_kernels([x]) for _ in range(2)] for p in (reference, program)
        )
        wholes.append(sum(whole))
        shares.append(np.divide(each, wholes[-1]))
    return np.median(shares, axis=0), min(wholes)


def collect(name, cpu, rounds):
    network, x = build(*WORKLOADS[name])
    graph, rng, found, wholes = tc.from_torch(network, x), random.Random(), [], []
    reference = compiled(graph, cpu)
    for program, kernels in (compiled(graph, cpu, rng) if n else reference for n in range(rounds)):
        shares, whole = kernel_times(program, reference[0], x.numpy())
        calls = zip(program.ir().calls, shares, strict=True)
        timed = {call.arguments[-1]: (call.layers, share) for call, share in calls}
        found += [(*timed[result], *plan) for result, *plan in kernels if result in timed]
        wholes.append(whole)
    return [
        Sample((name, cpu.vector_bytes, layers), cpu, chain, tilings, share * min(wholes), share)
        for layers, share, chain, tilings in found
    ]


def merged(samples):
    """One for each distinct plan, with its median time and the share of all its calls."""
    alike = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        work = tuple((layer.problem.x.buffer.shape, layer.shape) for layer, _ in sample.chain)
        alike[*sample.rivals[:2], sample.chain, *sample.tilings][work].append(sample)
    for plans in alike.values():
        for group in plans.values():
            shares = {sample.rivals: sample.share for sample in group}
            seconds = float(np.median([sample.seconds for sample in group]))
            share = min(sum(shares.values()), 0.1)
            yield group[0]._replace(rivals=min(shares), seconds=seconds, share=share)


def report(title, samples, prices):
    predicted = np.array([sample.predicted(prices) for sample in samples])
    for width in sorted({sample.cpu.vector_bytes for sample in samples}):
        own = [(s, c) for s, c in zip(samples, predicted, strict=True) if s.rivals[1] == width]
        rates, groups = np.log([c / s.seconds for s, c in own]), defaultdict(list)
        off = np.exp(abs(rates - np.median(rates)))
        for sample, cycles in own:
            groups[sample.rivals].append((cycles, sample.seconds, sample.share))
        rivals = [group for group in groups.values() if len(group) > 1]
        regrets = [min(group)[1] / min(seconds for _, seconds, _ in group) for group in rivals]
        regret = np.average(regrets, weights=[group[0][2] for group in rivals])
        print(
            f"{title}, {8 * width} bits: of {len(own)} kernels, half are within "
            f"{np.median(off):.2f}x and nine in ten within {np.percentile(off, 90):.2f}x; "
            f"the choice among a layer's plans takes {regret:.3f} times as long as the best"
        )


def fit(samples, prices):
    from scipy.optimize import least_squares

    start = vars_of(prices)
    groups = np.unique([repr(sample.rivals) for sample in samples], return_inverse=True)[1]
    weights = np.sqrt([sample.share for sample in samples])
    weights /= np.linalg.norm(weights)

    def scaled(logs):
        changed = {k: v * math.exp(log) for (k, v), log in zip(start.items(), logs, strict=True)}
        return dataclasses.replace(prices, **changed)

    def residuals(logs):
        trial = scaled(logs)
        errors = np.log([sample.predicted(trial) / sample.seconds for sample in samples])
        among = errors - (np.bincount(groups, errors) / np.bincount(groups))[groups]
        across = ACROSS_LAYERS * (errors - np.average(errors, weights=weights**2))
        return np.concatenate([weights * among, weights * across, PRIOR * logs / len(logs) ** 0.5])

    return scaled(least_squares(residuals, np.zeros(len(start)), diff_step=0.01, max_nfev=8).x)


def read(paths):
    for path in paths:
        with open(path, "rb") as file:
            while file.peek(1):
                yield from map(Sample._make, pickle.load(file))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=("time", "fit"))
    parser.add_argument("file")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--arch")
    args, host = parser.parse_args(), host_cpu()
    warnings.filterwarnings("ignore")
    os.environ["TINYCONV_CACHE_MB"] = "0"
    if args.command == "time":
        cpu = dataclasses.replace(resolve_cpu(args.arch, 2), l1=host.l1, l2=host.l2, l3=host.l3)
        for name in args.names or WORKLOADS:
            with open(args.file, "ab") as file:
                pickle.dump([*map(tuple, collect(name, cpu, args.rounds))], file)
        return
    samples = list(merged(read([args.file, *args.names])))
    report("present", samples, host.prices)
    report("fitted", samples, fitted := fit(samples, host.prices))
    print(", ".join(f"{name}={value:.2g}" for name, value in vars_of(fitted).items()))


if __name__ == "__main__":
    main()
