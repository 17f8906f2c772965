"""No change to a weight is missed, whichever way it is made."""

import ctypes
import os

import numpy as np
import pytest
import torch
from torch import nn

from tinyconv.dynamo.weights import WeightWatcher
from tinyconv.errors import UnsupportedError
from tinyconv.runtime.cpu import written_pages


@pytest.fixture(autouse=True, params=["hashed", "protected"])
def pages(request, monkeypatch):
    """Has the watcher protect even a page at once, where the system lets it."""
    if request.param == "protected":
        for name in ("LEAST_RANGE_BYTES", "LEAST_BYTES", "CALM_BYTES", "CALM_CALLS"):
            monkeypatch.setattr(written_pages, name, 1)


def watch(weights):
    """Returns a function that tells whether the weights have changed."""
    fingerprint = WeightWatcher().fingerprint
    first = fingerprint(weights)
    assert fingerprint(weights) == first
    return lambda: fingerprint(weights) != first


def in_child(action):
    """Tells whether the action returns a true value in a forked process."""
    if not (pid := os.fork()):
        try:
            os._exit(0 if action() else 1)
        finally:
            os._exit(2)
    return os.waitpid(pid, 0)[1] == 0


def swap(array, first, second):
    array[first], array[second] = array[second].copy(), array[first].copy()


def step_fused(weight):
    weight.grad = torch.randn_like(weight)
    torch.optim.SGD([weight], lr=0.1, fused=True).step()


def flat(weight):
    return weight.detach().numpy().reshape(-1)


CHANGES = {
    "in place": lambda w: w.detach().mul_(2),
    "through data": lambda w: w.data.add_(1),
    "data replaced": lambda w: setattr(w, "data", torch.randn_like(w)),
    "storage replaced": lambda w: w.requires_grad_(False).set_(torch.randn_like(w)),
    "transposed": lambda w: setattr(w, "data", w.data.t()),
    "reshaped": lambda w: setattr(w, "data", w.data.view(64, -1)),
    "shortened": lambda w: setattr(w, "data", w.data[:1]),
    "reinterpreted": lambda w: setattr(w.requires_grad_(False), "data", w.data.view(torch.int32)),
    "negated lazily": lambda w: setattr(w, "data", torch._neg_view(w.data)),
    "through NumPy": lambda w: flat(w).fill(3),
    "through DLPack": lambda w: torch.from_dlpack(w.detach())[5].zero_(),
    "through a pointer": lambda w: ctypes.memset(w.data_ptr() + 4000, 1, 4),
    "by a fused optimiser": step_fused,
    "lowest bit of the first": lambda w: flat(w).view(np.int32)[:1].__ixor__(1),
    "sign of the last": lambda w: flat(w)[-1:].__imul__(-1),
    "two signs": lambda w: flat(w)[:2].__imul__(-1),
    "neighbours swapped": lambda w: swap(flat(w), 0, 1),
    "pairs swapped": lambda w: swap(flat(w), slice(0, 2), slice(8, 10)),
    "stretches swapped": lambda w: swap(flat(w), slice(0, 2048), slice(2048, 4096)),
    "lanes swapped": lambda w: swap(flat(w).reshape(4, -1), 0, 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(change):
    weights = [torch.randn(3), nn.Parameter(torch.randn(128, 128)), torch.randn(0)]
    has_changed = watch(weights)
    CHANGES[change](weights[1])
    assert has_changed()


def test_views_from_before_and_weights_from_numpy(rng):
    array, tensor = rng.normal(size=50), torch.randn(50)
    views = [array, tensor.numpy(), torch.from_dlpack(tensor), tensor.data]
    for view in views:
        has_changed = watch([torch.from_numpy(array), tensor])
        view[17] += 1
        assert has_changed()


def test_statistics_and_inference_tensors():
    with torch.inference_mode():
        norm = nn.BatchNorm1d(5)
        has_changed = watch([norm.running_mean, norm.running_var])
        norm(torch.randn(4, 5))
        assert has_changed()


def test_the_last_element_of_a_weight_with_gaps():
    weight = torch.randn(9, 40)[1::2, ::3].t()
    has_changed = watch([weight])
    weight[-1, -1] += 1
    assert has_changed()


def test_two_weights_that_change_places():
    weights = [torch.randn(40), torch.randn(40)]
    has_changed = watch(weights)
    weights.reverse()
    assert has_changed()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_other_processes():
    shared, private = torch.randn(50_000).share_memory_(), torch.randn(50_000)
    has_changed = watch([shared, private])
    assert in_child(lambda: not has_changed() and (flat(private).fill(1), has_changed())[1])
    assert not has_changed()
    assert in_child(lambda: flat(shared)[777:778].fill(5) is None)
    assert has_changed()


def test_a_mapped_checkpoint_that_is_written_to(tmp_path):
    path, weight = tmp_path / "weight.pt", torch.randn(5000)
    torch.save(weight, path)
    mapped = torch.load(path, mmap=True)
    has_changed = watch([mapped])
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(weight[3000:3004].numpy().tobytes()))
        file.write(bytes(4))
    assert has_changed() == (not torch.equal(mapped, weight))  # The system need not show it.
    mapped[0] += 1
    assert has_changed()


def test_equal_weights_match_wherever_they_are():
    weights = [nn.Parameter(torch.randn(70, 9)), torch.full((5,), torch.nan)]
    fingerprint = WeightWatcher().fingerprint
    first = fingerprint(weights)
    assert fingerprint([weight.detach().clone() for weight in weights]) == first
    with torch.inference_mode():
        assert fingerprint(weights) == first


def test_a_weight_on_another_device_is_not_read():
    with pytest.raises(UnsupportedError, match="left the CPU"):
        WeightWatcher().fingerprint([torch.empty(100, device="meta")])
