"""Lookups in a trained model have torch's gradients and errors, and give no warning."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import tinyconv as tc
from tests.dynamo.loops import Around, assert_like_eager, layers_in_torch, steps
from tests.helpers import slow_except


def labels(x):
    return torch.randint(5, (x.shape[0],))


def sampled(module, x):
    grid = module.flow(x).permute(0, 2, 3, 1).tanh()
    return functional.grid_sample(x, grid, align_corners=False)


# Each has the most programs that it leaves in each direction.
LOOKUPS = {
    "embedding": (lambda m, x: x * m.table(labels(x))[..., None, None], 1),
    "sparse": (lambda m, x: x * m.sparse(labels(x))[..., None, None], 1),
    "positions": (lambda m, x: x + m.table(torch.arange(4)), 1),
    "sparse positions": (lambda m, x: x + m.sparse(torch.arange(4)), 1),
    "bag": (lambda m, x: x * m.bag(labels(x)[:, None])[..., None, None], 2),
    "index_select": (lambda m, x: x.index_select(0, labels(x) % 2), 2),
    "gather": (lambda m, x: x.gather(1, torch.randint_like(x, 4, dtype=torch.long)), 2),
    "index": (lambda m, x: x[torch.randperm(x.shape[0])] + x, 2),
    "grid_sample": (sampled, 2),
}


def model(between):
    tables = {"table": nn.Embedding(5, 4, 2), "sparse": nn.Embedding(5, 4, 1, sparse=True)}
    return Around(between, **tables, bag=nn.EmbeddingBag(5, 4), flow=nn.Conv2d(4, 2, 1))


@pytest.mark.parametrize("name", slow_except(LOOKUPS, "sparse positions"))
def test_a_lookup_between_layers(name, programs):
    between, count = LOOKUPS[name]
    fast = assert_like_eager(model(between))
    assert len(programs) <= 2 * count
    assert not layers_in_torch(lambda: steps(None, fast))


@pytest.mark.slow
def test_a_lookup_at_the_start_keeps_torchs_error_and_is_explained():
    fast = torch.compile(nn.Sequential(nn.Embedding(9, 4), nn.Conv1d(6, 2, 3)), backend="tinyconv")
    fast(torch.randint(9, (3, 6))).sum().backward()
    assert "embedding: it is a lookup" in str(tc.explain())
    with pytest.raises(IndexError):
        fast(torch.full((3, 6), 9))
