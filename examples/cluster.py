"""Spreads batch inference over a Dask cluster.

    python examples/cluster.py [SCHEDULER]

Without a scheduler's address it starts two workers on this machine. Each worker needs tinyconv,
but not the model's class, and compiles for its own processor.
"""

import operator
import sys
import time

import numpy as np
import torch
from distributed import Client
from torch import nn

import tinyconv as tc

BATCH, IMAGE = 16, (3, 64, 64)


def classifier():
    torch.manual_seed(0)
    layers = []
    for inputs, outputs in [(3, 32), (32, 64), (64, 128)]:
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 8 * 8, 10)).eval()


def predict(client, remote_program, images):
    """A program has one batch size, so the last is filled up and its extra results dropped."""
    filled = np.resize(images, (len(images) + -len(images) % BATCH, *IMAGE))
    batches = client.scatter(np.split(filled, len(filled) // BATCH), hash=False)
    results = [client.submit(operator.call, remote_program, batch) for batch in batches]
    return np.concatenate(client.gather(results))[: len(images)]


def connect(address=None):
    if address:
        return Client(address)
    return Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)


def main(address=None):
    model = classifier()
    images = np.random.default_rng(0).normal(size=(250, *IMAGE)).astype(np.float32)
    # Dask already runs a task on each core, so a call needs no threads of its own.
    program = tc.compile(tc.from_torch(model, torch.from_numpy(images[:BATCH])), threads=1)

    with connect(address) as client:
        # Sent once, so that each worker compiles it once. As a task's argument it would travel
        # with every task.
        remote_program = client.scatter(program, broadcast=True, hash=False)
        for label in ("with compiling", "compiled"):
            start = time.perf_counter()
            scores = predict(client, remote_program, images)
            rate = len(images) / (time.perf_counter() - start)
            print(f"{label}: {rate:.0f} images a second on {len(client.nthreads())} workers")

    with torch.no_grad():
        want = model.double()(torch.from_numpy(images).double()).numpy()
    error = np.abs(scores - want).max() / np.abs(want).max()
    print(f"{len(scores)} results, {error:.1e} from torch's")
    return not error < 1e-4


if __name__ == "__main__":
    raise SystemExit(main(*sys.argv[1:]))
