"""One run on a GPU: check results, race cuDNN, and time the planner's leading candidates.

    python -m benchmarks.gpu [check] [race] [candidates] [--out FILE] [--limit SECONDS]

Each finding is a line of JSON, written at once, so a run that is cut short keeps what it has.
A failure is a finding too, and the run goes on.
`python -m benchmarks.gpu.refit FILE` then fits the cost model to it, on any machine.
"""

import argparse
import json
import math
import operator
import statistics
import sys
import time
import traceback
from collections import defaultdict
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import closing
from dataclasses import asdict
from functools import partial
from itertools import product
from pathlib import Path

import torch

from benchmarks.gpu import building, racing
from benchmarks.gpu.checking import CHECKS, run_checks, seconds_until
from benchmarks.gpu.isolation import DeviceProcess
from benchmarks.networks import NETWORKS
from tinyconv.frontends.arguments import PRECISIONS
from tinyconv.runtime.cuda.backend import resolve_gpu

# Each part may take this share of the time that is left, unless it is the last.
PARTS = {"check": 0.5, "race": 0.8, "candidates": 1.0}
WHOLE_RUN_SECONDS = 480  # of ten minutes; the rest is for starting, and for work in flight


def check(note, deadline):
    for name, ok, text in run_checks(CHECKS, deadline):
        print(f"{name}:", " ".join(text.splitlines()[-2:]) if ok else text[-3500:])
        note({"check": name, "ok": ok, "output": text[-100_000:]})


def _measured(jobs, start, measure, note, deadline):
    """Yields the finding of each job as its build ends, until the deadline."""
    builds = {start(job): job for job in jobs}
    while builds and time.monotonic() < deadline:
        done, _ = wait(builds, seconds_until(deadline), FIRST_COMPLETED)
        if build := next((build for build in builds if build in done), None):
            job = builds.pop(build)
            try:
                found = measure(build.result())
            except Exception as error:
                found = {"ok": False, "failure": traceback.format_exc()}
                print(*job, "FAILED:", repr(error)[:300])
            note(finding := job._asdict() | found)
            yield finding
    for build in builds:
        build.cancel()


def race(jobs, start, measure, note, deadline):
    speedups, missing = defaultdict(list), len(jobs)
    for found in _measured(jobs, start, measure, note, deadline):
        missing -= 1
        if "failure" in found:
            continue
        speedups[found["precision"]].append(speedup := found["cudnn"] / found["seconds"])
        print(
            f"{found['network']:13} {found['batch']:2} {found['precision']:8} {speedup:5.2f}x  "
            f"ms: tinyconv {found['seconds'] * 1e3:<6.3g} cudnn {found['cudnn'] * 1e3:<6.3g} "
            f"{found['launches']:3} launches  error {found['error']:.0e}"
            + ("" if found["ok"] else " WRONG")
        )
    for precision, values in speedups.items():
        mean = statistics.geometric_mean(values)
        print(f"over cuDNN in {precision}: geometric mean {mean:.2f}x, least {min(values):.2f}x")
    if missing:
        print(failure := f"the race ran out of time before {missing} of {len(jobs)} programs")
        note({"ok": False, "failure": failure})


def candidates(jobs, start, measure, note, deadline):
    results = list(_measured(jobs, start, measure, note, deadline))
    layers = sum(len(found.get("layers", ())) for found in results)
    wrong = sum(not found["ok"] for found in results)
    print(f"timed {layers} layers in {len(results)} programs, of which {wrong} were not right")


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default all"
    )
    parser.add_argument("--out", default="gpu.jsonl", help="findings are added to this file")
    parser.add_argument(
        "--networks", nargs="+", default=list(NETWORKS), choices=building.ALL_NETWORKS
    )
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument(
        "--precisions", nargs="+", default=["float32", "tf32", "float16"], choices=PRECISIONS
    )
    parser.add_argument(
        "--variants", nargs="+", type=int, default=range(1, 9), help="seeds of the candidates"
    )
    parser.add_argument(
        "--seconds", type=float, default=150, help="the most to spend on candidates"
    )
    parser.add_argument(
        "--limit",
        type=float,
        metavar="SECONDS",
        help=f"for all parts together; by default {WHOLE_RUN_SECONDS}, or none if parts are named",
    )
    options = parser.parse_args(arguments)
    if options.limit is None:
        options.limit = math.inf if options.parts else WHOLE_RUN_SECONDS
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    return options


def run_parts(options, gpu, device, title, pool, call=operator.call):
    """Runs the chosen parts, and tells whether every result was right.

    `pool` compiles the programs, and `call` runs a function where it may use the device.
    """
    findings, end = [], time.monotonic() + options.limit
    parts = [part for part in PARTS if part in options.parts or not options.parts]
    jobs = [
        building.Job(*job) for job in product(options.networks, options.batches, options.precisions)
    ]
    start = partial(pool.submit, building.build, gpu=gpu)

    def on_device(function):
        return lambda built: call(function, built, device)

    def note(finding):
        findings.append(finding)
        with open(options.out, "a", encoding="utf-8") as file:
            print(json.dumps(finding), file=file)

    print(title)
    Path(options.out).parent.mkdir(parents=True, exist_ok=True)
    note({"device": title, "gpu": asdict(gpu)})
    for part in parts:
        now, share = time.monotonic(), 1 if part == parts[-1] else PARTS[part]
        deadline = now + share * (end - now)
        if part == "check":
            check(note, deadline)
        elif part == "race":
            race(jobs, start, on_device(racing.measure_against_cudnn), note, deadline)
        else:
            variants = [job._replace(variant=v) for v in options.variants for job in jobs]
            deadline = min(deadline, now + options.seconds)
            candidates(variants, start, on_device(racing.measure), note, deadline)
    return all(finding.get("ok", True) for finding in findings)


def main():
    options = parse()
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU")
    sys.stdout.reconfigure(line_buffering=True)  # or a run that is killed shows nothing in a pipe
    cudnn = torch.backends.cudnn.version()
    title = f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuDNN {cudnn}"
    pool = building.workers()
    try:
        with closing(DeviceProcess()) as call:
            ok = run_parts(options, resolve_gpu(None), torch.device("cuda", 0), title, pool, call)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    if not ok:
        sys.exit(f"something failed or was wrong; see {options.out}")


if __name__ == "__main__":
    main()
