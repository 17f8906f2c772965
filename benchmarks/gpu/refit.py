"""Fit the GPU's cost model to the timings of a run on a device. It needs no GPU.

    python -m benchmarks.gpu.refit FILE ... [--write]

Every fifth layer is first held out, to show how the fit does on layers that it has not seen.
`--write` replaces the compiler's rates with those fitted to all layers.
"""

import argparse
import json
import statistics
import zlib
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from tinyconv.ir.target import Gpu
from tinyconv.ir.tiling import BlockTiling, ThreadTiling
from tinyconv.passes.gpu import cost
from tinyconv.passes.gpu.problem import Feed, ProductSizes, Slide

RATES = Path(cost.__file__).with_name("rates.json")
CYCLES_A_SECOND = 1.755e9  # only ratios count, so one clock serves every device
SHARED_ERROR = 0.3  # an error that all of a layer's tilings share counts this much
PULL = 0.1  # towards the present rates, which holds those that the timings say nothing about


def read_layers(paths):
    """For each layer on each device, the cycles that its tilings took."""
    timings = defaultdict(lambda: defaultdict(list))
    for path in paths:
        for finding in map(json.loads, Path(path).read_text(encoding="utf-8").splitlines()):
            if "gpu" in finding:
                gpu = Gpu(**finding["gpu"])
            for layer in finding.get("layers", ()):
                *numbers, slide, feed = layer["sizes"]
                sizes = ProductSizes(*numbers, slide and Slide(*slide), Feed(*feed))
                fields = {k: tuple(v) if type(v) is list else v for k, v in layer["tiling"].items()}
                tiling = (BlockTiling if "block" in fields else ThreadTiling)(**fields)
                precision = None if finding["precision"] == "float32" else finding["precision"]
                own = replace(gpu, precision=precision)
                timings[sizes, own][tiling].append(layer["seconds"] * CYCLES_A_SECOND)
    return {
        layer: {tiling: statistics.mean(times) for tiling, times in tilings.items()}
        for layer, tilings in timings.items()
    }


def errors(layers, rates):
    """For each layer, the logarithms of predicted over measured time."""
    for (sizes, gpu), tilings in layers.items():
        yield np.log([cost.cycles(sizes, t, gpu, rates) / taken for t, taken in tilings.items()])


def fit(layers, start):
    def residuals(steps):
        found = errors(layers, cost.Rates(*(start * np.exp(steps)).tolist()))
        return np.concatenate([*(e - (1 - SHARED_ERROR) * e.mean() for e in found), PULL * steps])

    solution = least_squares(
        residuals, np.zeros(len(start)), loss="soft_l1", f_scale=0.1, max_nfev=15, ftol=1e-3
    )
    return cost.Rates(*(float(f"{rate:.3g}") for rate in start * np.exp(solution.x)))


def judge(layers, rates):
    """The median error, and how much longer the model's pick takes than the best that was timed."""
    found, losses = list(errors(layers, rates)), []
    for error, tilings in zip(found, layers.values(), strict=True):
        taken = np.array(list(tilings.values()))
        losses += [taken[(np.log(taken) + error).argmin()] / taken.min()] * (len(taken) > 1)
    loss = statistics.geometric_mean(losses or [1])
    return float(np.expm1(np.median(np.abs(np.concatenate(found))))), loss - 1


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", metavar="FILE")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args(arguments)
    if not (layers := read_layers(options.files)):
        parser.error("these files time no layer; run with the part `candidates`")
    print(f"{sum(map(len, layers.values()))} tilings of {len(layers)} layers")

    def report(title, layers, rates):
        print(
            "{:28} median error {:4.0%}, picks {:5.1%} over the best".format(
                title, *judge(layers, rates)
            )
        )

    report("present rates", layers, cost.FITTED)
    unseen = {key: layers[key] for key in layers if zlib.crc32(str(key[0][:4]).encode()) % 5 == 0}
    seen = {key: layers[key] for key in layers if key not in unseen}
    if seen and unseen:
        report("fitted, on held-out layers", unseen, fit(seen, cost.FITTED))
    report("fitted to all", layers, rates := fit(layers, cost.FITTED))
    if options.write:
        RATES.write_text(json.dumps(rates._asdict(), indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
