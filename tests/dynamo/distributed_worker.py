"""One of two processes that train together, in eager torch and then compiled, and compare the two.

python distributed_worker.py FOLDER RANK [JOB ...]
"""

import sys
import warnings
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile

EPOCHS, SAMPLES, BATCH = 2, 11, 4
# Dynamo cuts the graph wherever a bucket is full, and takes no smaller bucket than this.
SPLIT = {"bucket_cap_mb": 1}
WIDTH = 176  # One 3x3 layer of this width fills a bucket.
# Each job has whether the compiled module goes around the parallel one, and the latter's options.
JOBS = {
    "outside": (True, SPLIT | {"gradient_as_bucket_view": True}),
    "inside": (False, SPLIT | {"find_unused_parameters": True}),
    "one bucket": (True, {"static_graph": True}),
}
COMPILE = partial(torch.compile, backend="tinyconv")


class Network(nn.Module):
    def __init__(self, has_unused):
        super().__init__()
        wide = partial(nn.Conv2d, WIDTH, WIDTH, 3, padding=1)
        self.stem = nn.Sequential(nn.Conv2d(3, WIDTH, 3, 2, 1, bias=False), nn.BatchNorm2d(WIDTH))
        self.block = nn.Sequential(wide(), nn.SiLU(True), nn.Dropout2d(0.2))
        self.last = nn.Sequential(wide(bias=False), nn.BatchNorm2d(WIDTH))
        self.head = nn.Linear(WIDTH, 5)
        self.unused = nn.Linear(WIDTH, 5) if has_unused else None

    def forward(self, x):
        batch, y = x.shape[0], self.stem(x).tanh()
        y = self.last(self.block(y)).add_(y).sigmoid()
        return self.head(y.view(batch, WIDTH, -1).mean(2))


def train(is_outside, options, compile_):
    """Returns the parameters, all else that the job shows, and the ops that torch ran last."""
    torch.manual_seed(distributed.get_rank())  # Rank 0 must broadcast its weights and buffers.
    model = Network(options.get("find_unused_parameters"))
    parallel = DistributedDataParallel(model if is_outside else compile_(model), **options)
    run = compile_(parallel) if is_outside else parallel
    optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    x, y, seen = torch.randn(SAMPLES, 3, 6, 6), torch.randint(5, (SAMPLES,)), []

    def epoch():
        run.train()
        for step, batch in enumerate(torch.randperm(SAMPLES).split(BATCH)):
            accumulates = step == 1
            with parallel.no_sync() if accumulates else nullcontext():
                loss = nn.functional.cross_entropy(run(x[batch]), y[batch])
                loss.backward()
            seen.append(loss.detach())
            if not accumulates:
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimiser.step()
                optimiser.zero_grad()
        run.eval()
        with torch.no_grad():
            seen.extend(map(run, x.split(BATCH + 2)))

    for _ in range(EPOCHS - 1):
        epoch()
    with profile(activities=[ProfilerActivity.CPU]) as profiled:
        epoch()
    parameters = [parameter.detach() for parameter in model.parameters()]
    return parameters, [*seen, *model.buffers(), torch.rand(1)], {e.name for e in profiled.events()}


def main(folder, rank, *jobs):
    torch.set_num_threads(1)
    warnings.filterwarnings("error", "tinyconv")
    store, patience = Path(folder, "store").as_uri(), timedelta(minutes=10)
    distributed.init_process_group("gloo", store, patience, world_size=2, rank=int(rank))
    results = {"parameters": {}, "others": {}}
    for job in jobs or JOBS:
        torch.compiler.reset()
        *want, torch_ops = train(*JOBS[job], lambda module: module)
        *got, left_to_torch = train(*JOBS[job], COMPILE)
        torch.testing.assert_close(got, want, atol=2e-5, rtol=2e-4)
        heavy = {"aten::convolution", "aten::convolution_backward"}
        assert heavy <= torch_ops and not heavy & left_to_torch, job
        results["parameters"][job], results["others"][job] = got
    torch.save(results, Path(folder, f"{rank}.pt"))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
