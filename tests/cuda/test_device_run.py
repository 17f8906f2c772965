"""A run on a device and the fit after it, both tried against the stub of the driver."""

import json
import math
import os
import subprocess
import sys
import time
from concurrent.futures import Executor, Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import asdict
from itertools import product
from multiprocessing import forkserver

import pytest
import torch
from torch import nn

import tinyconv as tc
from benchmarks import networks
from benchmarks.gpu import __main__ as gpu_main
from benchmarks.gpu import building, checking, isolation, racing, refit
from tests.cuda.stub import Driver
from tests.helpers import graph_of
from tinyconv.ir.target import GPUS
from tinyconv.passes.gpu import cost, plan
from tinyconv.passes.gpu.problem import GpuProblem
from tinyconv.passes.graph.queries import is_reduction
from tinyconv.runtime.cuda import nvrtc

pytestmark = pytest.mark.skipif(not nvrtc.is_available(), reason="torch was built without CUDA")


class AtOnce(Executor):
    def submit(self, function, *arguments, **options):
        future = Future()
        try:
            future.set_result(function(*arguments, **options))
        except Exception as error:
            future.set_exception(error)
        return future


class Never(Executor):
    def submit(self, function, *arguments, **options):
        return Future()


def tiny():
    layers = (
        networks.conv_bn(3, 16),
        networks.conv_bn(16, 16, groups=16),
        networks.conv_bn(16, 8, 1),
    )
    return nn.Sequential(*layers)


@pytest.fixture
def device_run(monkeypatch, tmp_path):
    driver = Driver(monkeypatch)
    monkeypatch.setitem(building.ALL_NETWORKS, "tiny", (tiny, (1, 3, 6, 6)))
    monkeypatch.setattr(racing, "Resident", driver.load)
    monkeypatch.setattr(racing, "REPEATS", 1)
    monkeypatch.setattr(racing, "SPAN", 0)

    def run(*arguments, pool=AtOnce):
        path = tmp_path / "gpu.jsonl"
        options = gpu_main.parse(
            [*arguments, "--networks", "tiny", "--batches", "2", "--out", str(path)]
        )
        ok = gpu_main.run_parts(options, GPUS[90], torch.device("cpu"), "stub", pool())
        return ok, path, [json.loads(line) for line in path.read_text().splitlines()]

    return run


def test_a_run_races_and_times_candidates(device_run, capsys):
    ok, path, findings = device_run(
        "race", "candidates", "--precisions", "float16", "--variants", "1", "2"
    )
    assert ok and "over cuDNN in float16" in capsys.readouterr().out
    timed = {finding["variant"]: finding for finding in findings if "layers" in finding}
    assert [len(timed[variant]["layers"]) for variant in (1, 2)] == [3, 2]
    assert all(0 < finding["error"] < finding["bound"] < 1e-2 for finding in timed.values())
    refit.main([str(path)])
    assert "fitted to all" in capsys.readouterr().out


def test_a_wrong_result_fails_the_run(device_run, monkeypatch, capsys):
    monkeypatch.setattr(racing, "sample", lambda job: torch.randn(2, 3, 6, 6))
    assert not device_run("race", "--precisions", "tf32")[0]
    assert "WRONG" in capsys.readouterr().out


def test_the_checks_are_recorded_and_one_failure_fails_the_run(device_run, monkeypatch):
    for command, _ in gpu_main.CHECKS.values():
        assert "--gpu" in command
    script = "import os, sys; print('ran'); sys.exit(int(os.environ['STATUS']))"
    checks = {name: ([sys.executable, "-c", script], {"STATUS": name}) for name in "01"}
    monkeypatch.setattr(gpu_main, "CHECKS", checks)
    ok, _, (_, *findings) = device_run("check")
    assert not ok
    assert [(f["ok"], f["output"]) for f in findings] == [
        (True, "ran\n"),
        (False, "ran\n"),
    ]


def test_a_job_that_fails_is_recorded_and_the_rest_go_on(device_run, monkeypatch):
    def build(job, gpu):
        if job.precision == "float32":
            raise tc.CompilerError("planted in the compiler")
        return job

    def measure(job, device):
        if job.precision == "tf32":
            raise RuntimeError("planted on the device")
        return {"ok": True}

    monkeypatch.setattr(building, "build", build)
    monkeypatch.setattr(racing, "measure", measure)
    ok, _, (_, first, second, third) = device_run("candidates", "--variants", "1")
    assert not ok and third["ok"]
    assert "in the compiler" in first["failure"] and "on the device" in second["failure"]


def test_builds_that_never_end_do_not_hold_up_the_run(device_run):
    ok, _, findings = device_run("race", "candidates", "--limit", "0.01", pool=Never)
    assert not ok and "ran out of time before 3 of 3" in findings[-1]["failure"]


def test_a_check_that_hangs_or_cannot_start_fails_alone(monkeypatch):
    monkeypatch.setattr(checking, "GRACE_SECONDS", 0)
    checks = {"missing": (["no-such-sanitizer"], {}), "hangs": (["sleep", "600"], {})}
    missing, hangs = checking.run_checks(checks, time.monotonic())
    assert missing[:2] == ("missing", False) and "could not start" in missing[2]
    assert hangs[:2] == ("hangs", False) and "out of time" in hangs[2]
    assert [*checking.run_checks({"fine": (["true"], {})}, math.inf)] == [("fine", True, "")]


def test_the_device_gets_a_new_process_after_a_failure():
    with closing(isolation.DeviceProcess()) as call:
        processes = [call(os.getpid), call(os.getpid)]
        for failure in [(int, "no number"), (os._exit, 1)]:
            with pytest.raises((ValueError, BrokenProcessPool)):
                call(*failure)
            processes.append(call(os.getpid))
    assert processes[0] == processes[1] and len({os.getpid(), *processes}) == 4


# It stands in for CUDA's runtime, and finds one GPU unless that is hidden.
ONE_GPU = """#include <stdlib.h>
int cudaGetDeviceCount(int *count) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  *count = !visible || *visible;
  return *count ? 0 : 100;
}"""
BUILD_IN_A_WORKER = """
import torch
from benchmarks.gpu import building
from tinyconv.ir.target import GPUS
building.usable_cores = lambda: 1
with building.workers() as pool:
    assert torch.cuda.is_available() and not pool.submit(torch.cuda.is_available).result()
    assert pool.submit(building.build, building.Job("espcn", 1, "tf32"), GPUS[90]).result().cubin
"""


def test_the_device_is_hidden_while_the_fork_server_starts(monkeypatch):
    seen = []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(forkserver, "set_forkserver_preload", lambda modules: None)
    monkeypatch.setattr(
        forkserver, "ensure_running", lambda: seen.append(os.environ["CUDA_VISIBLE_DEVICES"])
    )
    building.workers().shutdown()
    assert seen == [""] and os.environ["CUDA_VISIBLE_DEVICES"] == "0"


@pytest.mark.slow
def test_workers_import_a_model_beside_a_gpu(tmp_path):
    library = tmp_path / "one_gpu.so"
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(compiler, input=ONE_GPU, text=True, check=True)
    variables = os.environ | {"LD_PRELOAD": str(library), "CUDA_VISIBLE_DEVICES": "0"}
    command = [sys.executable, "-c", BUILD_IN_A_WORKER]
    subprocess.run(command, env=variables, cwd=checking.ROOT, check=True)


def test_the_fit_finds_the_rates_that_made_the_timings(monkeypatch, tmp_path, rng):
    gpu, lines = GPUS[90], [{"gpu": asdict(GPUS[90])}]
    true = cost.FITTED._replace(launch=2000, multiply_add=1.6)
    for batch, width in product((1, 32), (32, 96, 256)):
        weight = rng.normal(size=(width, width, 3))
        graph = graph_of(lambda x: tc.conv(x, weight), (batch, width, 900))  # noqa: B023
        network = tc.compile(graph, target="cuda").ir("fold_weights")
        formula = network.formula(next(filter(is_reduction, network.nodes)))
        sizes, priced = GpuProblem(formula).sizes, plan.priced_tilings(formula, gpu)
        layers = [
            {
                "sizes": sizes,
                "tiling": asdict(tiling),
                "seconds": cost.cycles(sizes, tiling, gpu, true) / refit.CYCLES_A_SECOND,
            }
            for _, tiling in sorted(priced, key=lambda option: option[0])[:400:40]
        ]
        lines.append({"precision": "float32", "layers": layers})
    (path := tmp_path / "gpu.jsonl").write_text("\n".join(map(json.dumps, lines)))
    monkeypatch.setattr(refit, "RATES", tmp_path / "rates.json")
    refit.main([str(path), "--write"])
    fitted, layers = cost.Rates(**json.loads(refit.RATES.read_text())), refit.read_layers([path])
    assert refit.judge(layers, fitted)[0] < 0.03 < 0.1 < refit.judge(layers, cost.FITTED)[0]
    assert fitted.multiply_add == pytest.approx(true.multiply_add, rel=0.1)
