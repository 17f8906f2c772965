"""One visit to a GPU: check results, race cuDNN, and time the planner's leading candidates.

    python -m benchmarks.gpu [check] [race] [candidates] [--out FILE]

Each finding is a line of JSON, written at once, so a visit that is cut short keeps what it has.
`python -m benchmarks.gpu.refit FILE` then fits the cost model to it, on any machine.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict
from functools import partial
from itertools import product

import torch

from benchmarks.gpu import building, racing
from benchmarks.networks import NETWORKS
from tinyconv.runtime.cuda.backend import resolve_gpu

PARTS = ("check", "race", "candidates")
TESTS = [sys.executable, "-m", "pytest", "tests/cuda", "--gpu", "--quiet", "-p", "no:cacheprovider"]
SANITIZER = ["compute-sanitizer", "--error-exitcode", "1", "--tool"]
# Without torch's caching allocator each buffer is an allocation, so the sanitizer sees an overrun.
APART = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
CHECKS = {
    "tests": (
        [*TESTS, "--numprocesses", "10", "--dist", "worksteal", "-m", "not slow or device"],
        {},
    ),
    "memcheck": ([*SANITIZER, "memcheck", *TESTS, "-m", "sanitize"], APART),
    "racecheck": ([*SANITIZER, "racecheck", *TESTS, "-m", "sanitize"], {}),
}


def check(note):
    def run(name):
        command, variables = CHECKS[name]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        text = done.stdout + done.stderr
        print(
            f"{name}:",
            text[-6000:] if done.returncode else " ".join(text.splitlines()[-2:]),
            flush=True,
        )
        return {"check": name, "ok": not done.returncode, "output": text[-20000:]}

    for finding in ThreadPoolExecutor().map(run, CHECKS):
        note(finding)


def _measured(builds, device, note, deadline=float("inf")):
    for future in as_completed(builds):
        built = future.result()
        builds.remove(future)
        found = built.job._asdict() | racing.measure(built, device)
        found["ok"] = found["error"] <= found["bound"]
        found["layers"] = [
            {
                "sizes": sizes,
                "tiling": asdict(tiling),
                "seconds": sum(found["calls"][n] for n in calls),
            }
            for sizes, tiling, calls in built.layers
        ]
        found["kernels"] = [call.kernel for call in built.module.calls]
        note(found)
        yield built.job, found
        if time.monotonic() > deadline:
            return


def race(jobs, start, device, note):
    builds, rivals, speedups = set(map(start, jobs)), {}, defaultdict(list)
    for job in jobs:
        rivals[job] = racing.cudnn_seconds(job, device)
        note(job._asdict() | {"cudnn": rivals[job]})
    results = dict(_measured(builds, device, note))
    for job in jobs:
        found = results[job]
        speedups[job.precision].append(speedup := rivals[job] / found["seconds"])
        print(
            f"{job.network:13} {job.batch:2} {job.precision:8} {speedup:5.2f}x  "
            f"ms: tinyconv {found['seconds'] * 1e3:<6.3g} cudnn {rivals[job] * 1e3:<6.3g} "
            f"{found['launches']:3} launches  error {found['error']:.0e}",
            *["WRONG"] * (not found["ok"]),
        )
    for precision, values in speedups.items():
        mean = statistics.geometric_mean(values)
        print(f"over cuDNN in {precision}: geometric mean {mean:.2f}x, least {min(values):.2f}x")


def candidates(jobs, start, device, note, variants, seconds):
    builds = {start(job._replace(variant=v)) for v in variants for job in jobs}
    results = [found for _, found in _measured(builds, device, note, time.monotonic() + seconds)]
    layers, wrong = sum(len(r["layers"]) for r in results), sum(not r["ok"] for r in results)
    print(f"timed {layers} layers in {len(results)} programs, of which {wrong} were wrong")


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
    parser.add_argument("--precisions", nargs="+", default=["float32", "tf32", "float16"])
    parser.add_argument(
        "--variants", nargs="+", type=int, default=range(1, 9), help="seeds of the candidates"
    )
    parser.add_argument(
        "--seconds", type=float, default=150, help="the most to spend on candidates"
    )
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    return options


def visit(options, gpu, device, title, pool):
    """Whether every result was right."""
    findings, parts = [], options.parts or PARTS
    jobs = [
        building.Job(*job) for job in product(options.networks, options.batches, options.precisions)
    ]
    start = partial(pool.submit, building.build, gpu=gpu)

    def note(finding):
        findings.append(finding)
        with open(options.out, "a", encoding="utf-8") as file:
            print(json.dumps(finding), file=file)

    print(title, flush=True)
    note({"device": title, "gpu": asdict(gpu)})
    if "check" in parts:
        check(note)
    if "race" in parts:
        race(jobs, start, device, note)
    if "candidates" in parts:
        candidates(jobs, start, device, note, options.variants, options.seconds)
    pool.shutdown(wait=False, cancel_futures=True)
    return all(finding.get("ok", True) for finding in findings)


def main():
    options = parse()
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU")
    cudnn = torch.backends.cudnn.version()
    title = f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuDNN {cudnn}"
    if not visit(options, resolve_gpu(None), torch.device("cuda", 0), title, building.workers()):
        sys.exit("a result was wrong")


if __name__ == "__main__":
    main()
