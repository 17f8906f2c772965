"""A rehearsal of the visit to a GPU and of the fit after it, against the stub of the driver."""

import json
from concurrent.futures import Executor, Future

import pytest
import torch
from torch import nn

from benchmarks import networks
from benchmarks.gpu import __main__ as visiting
from benchmarks.gpu import building, racing
from tests.cuda.stub import Driver
from tinyconv.ir.target import GPUS
from tinyconv.runtime.cuda import nvrtc

pytestmark = pytest.mark.skipif(not nvrtc.is_available(), reason="torch was built without CUDA")


class AtOnce(Executor):
    def submit(self, function, *arguments, **options):
        (future := Future()).set_result(function(*arguments, **options))
        return future


def tiny():
    layers = (
        networks.conv_bn(3, 16),
        networks.conv_bn(16, 16, groups=16),
        networks.conv_bn(16, 8, 1),
    )
    return nn.Sequential(*layers)


@pytest.fixture
def visit(monkeypatch, tmp_path):
    driver = Driver(monkeypatch)
    monkeypatch.setitem(building.ALL_NETWORKS, "tiny", (tiny, (1, 3, 6, 6)))
    monkeypatch.setattr(racing, "Resident", driver.load)
    monkeypatch.setattr(racing, "REPEATS", 1)
    monkeypatch.setattr(racing, "SPAN", 0)

    def run(*arguments):
        path = tmp_path / "visit.jsonl"
        options = visiting.parse(
            [*arguments, "--networks", "tiny", "--batches", "2", "--out", str(path)]
        )
        ok = visiting.visit(options, GPUS[90], torch.device("cpu"), "stub", AtOnce())
        return ok, path, [json.loads(line) for line in path.read_text().splitlines()]

    return run


def test_a_visit_races_and_times_candidates(visit, capsys):
    ok, path, findings = visit(
        "race", "candidates", "--precisions", "float16", "--variants", "1", "2"
    )
    assert ok and "over cuDNN in float16" in capsys.readouterr().out
    timed = {finding["variant"]: finding for finding in findings if "layers" in finding}
    assert [len(timed[variant]["layers"]) for variant in (1, 2)] == [3, 2]
    assert all(0 < finding["error"] < finding["bound"] < 1e-2 for finding in timed.values())
