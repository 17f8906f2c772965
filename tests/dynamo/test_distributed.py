"""DistributedDataParallel, and the parts into which Dynamo cuts a graph for it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import tinyconv as tc
from tests.helpers import compile_by_buckets

WORKER = Path(__file__).with_name("distributed_worker.py")
RANKS = 2


@pytest.mark.filterwarnings("error:tinyconv")
@torch.no_grad()
def test_a_graph_that_is_cut_at_buckets_resizes_at_dynamic_sizes_and_ignores_freezing():
    first, second = nn.Conv2d(2, 3, 1, 2), nn.Conv2d(3, 2, 1)

    def model(x):
        return nn.functional.interpolate(second(first(x)), x.shape[2:])

    run = compile_by_buckets(model, options={"freezing": True}, dynamic=True)
    for x in (torch.randn(3, 2, 5, 7), torch.randn(4, 2, 6, 9)):
        torch.testing.assert_close(run(x), model(x))
    assert [graph.programs for graph in tc.explain().graphs] == [1, 1]


@pytest.mark.slow
def test_two_processes_end_with_the_weights_of_eager_torch(tmp_path):
    """Both fill one empty cache at once. The second run finds it full, and gives the same bits."""
    environment = os.environ | {
        "TINYCONV_CACHE_DIR": str(tmp_path / "cache"),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }

    def run(folder):
        folder.mkdir()
        commands = ([sys.executable, WORKER, folder, str(rank)] for rank in range(RANKS))
        workers = [subprocess.Popen(command, env=environment) for command in commands]
        try:
            assert [worker.wait(900) for worker in workers] == [0] * RANKS
        finally:
            for worker in workers:
                worker.kill()
        return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]

    cold, warm = run(tmp_path / "cold"), run(tmp_path / "warm")
    torch.testing.assert_close(warm, cold, atol=0, rtol=0)
    torch.testing.assert_close(*(seen["parameters"] for seen in cold), atol=0, rtol=0)
