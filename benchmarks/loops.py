"""Whole jobs in torch by the wall clock, each in a new process, with all compiling counted.

    python benchmarks/loops.py [--quick] [JOB ...]

A job runs in eager torch, through `torch.compile` with an empty cache, and again with the cache
that this filled. The clock starts once the model and its data exist.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial

import torch
from torch.nn import functional

import tinyconv as tc

THREADS, CLASSES = 2, 10
TRAINING_SAMPLES, BATCH, TEST_SAMPLES, TEST_BATCH = 150, 16, 100, 32  # Both last batches are short.


def fine_tuning(network, is_quick):
    """Returns a model, and a loop that trains and evaluates it and yields each epoch's loss."""
    import timm

    epochs, side = (2, 32) if is_quick else (15, 64)
    model = timm.create_model(network, num_classes=CLASSES, drop_rate=0.2)
    x, y = torch.randn(TRAINING_SAMPLES, 3, side, side), torch.randint(CLASSES, (TRAINING_SAMPLES,))
    test = torch.randn(TEST_SAMPLES, 3, side, side)

    def loop(run):
        optimiser = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
        for _ in range(epochs):
            model.train()
            losses = []
            for batch in torch.randperm(TRAINING_SAMPLES).split(BATCH):
                optimiser.zero_grad()
                loss = functional.cross_entropy(run(x[batch]), y[batch])
                loss.backward()
                optimiser.step()
                losses.append(loss.item())
            model.eval()
            with torch.no_grad():
                assert all(run(batch).isfinite().all() for batch in test.split(TEST_BATCH))
            yield sum(losses) / len(losses)

    return model, loop


def detecting(network, is_quick):
    """Returns a model, and a loop that shows it new pictures and yields each one's best score."""
    from detectors import DETECTORS, SIDE, Detector

    model = Detector(DETECTORS[network]).model
    blotches = [torch.rand(1, 3, 5 + n % 60, 5 + n % 60) for n in range(3 if is_quick else 150)]
    pictures = [functional.interpolate(x, SIDE, mode="bilinear")[0] for x in blotches]

    @torch.no_grad()
    def loop(run):
        for picture in pictures:
            (found,) = run([picture])
            yield max(found["scores"].tolist(), default=0)

    return model, loop


# Each job has what one turn of its loop is called, and the function that sets it up.
JOBS = {
    "resnet18": ("epoch", partial(fine_tuning, "resnet18")),
    "mobilenet_v3": ("epoch", partial(fine_tuning, "mobilenetv3_large_100")),
    "mask_rcnn": ("picture", partial(detecting, "mask_rcnn")),
}


def compiling_so_far():
    """Returns a value that changes whenever Dynamo hands over a graph, or one gets a plan."""
    graphs = tc.explain().graphs
    return len(graphs), sum(graph.plans.total() for graph in graphs)


def measure(job, is_compiled, is_quick):
    """Runs a job in this process, and returns its figures."""
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    model, loop = JOBS[job][1](is_quick)
    began, values, compiled, last = time.perf_counter(), [], None, None
    for value in loop(torch.compile(model, backend="tinyconv") if is_compiled else model):
        values.append(value)
        if is_compiled and compiled != (compiled := compiling_so_far()):
            last = len(values), time.perf_counter() - began
    seconds = time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    return {"seconds": seconds, "peak": peak, "values": values, "last": last}


def race(job, is_quick):
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TINYCONV_CACHE_DIR": cache}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)

        def in_new_process(side):
            command = [sys.executable, __file__, job, "--side", side]
            command += ["--quick"] if is_quick else []
            return json.loads(subprocess.check_output(command, env=environment))

        eager, cold, warm = map(in_new_process, ["eager", "tinyconv", "tinyconv"])

    assert warm["values"] == cold["values"], "the cache has changed a result"
    print(job)
    for label, run in {"eager": eager, "empty cache": cold, "filled cache": warm}.items():
        line = f"  {label:12} {eager['seconds'] / run['seconds']:5.2f}x {run['seconds']:6.1f} s"
        line += f" {run['peak'] / 1e9:5.2f} GB  last value {run['values'][-1]:.4f}"
        if run["last"]:
            turn, seconds = run["last"]
            line += f"  last compiled in {JOBS[job][0]} {turn}, by {seconds:.1f} s"
        print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"default: {', '.join(JOBS)}")
    parser.add_argument("--quick", action="store_true", help="only show that each job runs")
    parser.add_argument("--side", choices=["eager", "tinyconv"], help="run one, and print JSON")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"there is no job {min(unknown)}")
    for name in options.jobs or JOBS:
        if options.side:
            print(json.dumps(measure(name, options.side == "tinyconv", options.quick)))
        else:
            race(name, options.quick)
