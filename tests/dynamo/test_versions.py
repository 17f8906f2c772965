"""Weights are packed when that pays, and no packed copy outlasts its use."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import tinyconv as tc
from tests.helpers import assert_close
from tinyconv.dynamo import payoff, plans, running, versions

pytestmark = pytest.mark.filterwarnings("error:tinyconv")


@pytest.fixture
def packed(monkeypatch, programs):
    """Weak references to all packed copies of weights. The garbage collector frees none."""
    made, real = Packed(), running.Runner._load

    def recording(runner, weights):
        made.most_alive = max(made.most_alive, made.alive() + bool(weights))
        loaded = real(runner, weights)
        if weights:
            made.append(weakref.ref(loaded.backend.executable.weights))
        return loaded

    monkeypatch.setattr(running.Runner, "_load", recording)
    monkeypatch.setattr(payoff, "WORTHWHILE_BYTES", 1 << 14)
    gc.disable()
    yield made
    gc.enable()


class Packed(list):
    most_alive = 0

    def alive(self):
        return sum(reference() is not None for reference in self)


def net():
    return nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6))


def compiled(model, **options):
    return torch.compile(model, backend="tinyconv", options=options)


@torch.no_grad()
def agrees(fast, model, width=6):
    x = torch.randn(1, width)
    assert_close(fast(x), model(x))


def change(model):
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.1)


def replace_data(model):
    model[1].weight.data = torch.randn(6, 6)


def replace_parameter(model):
    model[1].weight = nn.Parameter(torch.randn(6, 6))


def swap_tensors(model):
    torch.utils.swap_tensors(model[1].bias, nn.Parameter(torch.randn(6)))


def test_a_changed_weight_takes_the_place_of_its_old_version(packed):
    agrees(fast := compiled(model := net()), model)
    gc.collect()  # Tracing leaves cycles that hold the first weights.
    changes = [change, replace_data, replace_parameter] * 2
    for each in changes:
        each(model)
        agrees(fast, model)
        agrees(fast, model)
    assert (len(packed), packed.most_alive) == (1 + len(changes), 1)


@pytest.mark.slow
def test_instances_keep_their_versions_and_equal_ones_share(packed):
    models = [net(), net()]
    models.append(copy.deepcopy(models[0]))
    for model in models * 2:
        agrees(compiled(model), model)
    assert len(packed) == 2
    change(models[0])
    for model in models * 2:
        agrees(compiled(model), model)
    assert packed.alive() == 3


@pytest.mark.slow
def test_frozen_models_that_share_a_plan_and_some_layers_stay_apart(packed):
    first = net()
    second = nn.Sequential(first[0], nn.Linear(6, 6), first[2])
    for model in (first, second, first, second):
        agrees(compiled(model, freezing=True), model)
    assert len(packed) == 2


@pytest.mark.slow
def test_training_frees_the_packed_copy_of_what_it_trains(packed):
    student, teacher = net(), net()
    fast, fast_teacher = compiled(student), compiled(teacher)
    for _ in range(3):
        agrees(fast_teacher, teacher)
        agrees(fast, student)
        agrees(fast, student)
        assert packed.alive() == 2
        loss = fast(torch.randn(1, 6)).sum()
        assert packed.alive() == 1
        loss.backward()
        change(student)
    assert (len(packed), packed.most_alive) == (4, 2)


@pytest.mark.slow
def test_gradients_without_an_optimiser_do_not_cost_a_packing_each(packed):
    fast = compiled(model := net())
    for _ in range(5):
        agrees(fast, model)
        fast(torch.randn(1, 6)).sum().backward()
    assert len(packed) == 2


@pytest.mark.parametrize("repays", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_restless_weights_are_packed_only_if_one_call_repays_it(repays, packed, monkeypatch):
    if repays:
        monkeypatch.setattr(plans, "WORK_PER_PACKED_BYTE", 0)
        monkeypatch.setattr(plans, "WORK_PER_WEIGHT", 0)
    restless, steady = net(), net()
    for _ in range(12):
        change(restless)
        agrees(compiled(restless), restless)
        agrees(compiled(steady), steady)
    assert len(packed) == (13 if repays else 2 + 1 + versions.MOST_WASTED)
    assert ("changed before every call" in str(tc.explain())) == (not repays)

    packed.clear()
    change(restless)
    for _ in range(3):
        agrees(compiled(restless), restless)
    assert len(packed) == 1, "once they rest, they are packed again"


@pytest.mark.slow
@pytest.mark.parametrize(("freezing", "rows", "large_is_packed"), [(0, 1, 0), (1, 1, 1), (0, 3, 1)])
@torch.no_grad()
def test_one_row_times_a_large_weight_is_left_to_torch(freezing, rows, large_is_packed, packed):
    model, x = nn.Sequential(nn.Linear(6, 100), nn.Linear(100, 100)), torch.randn(rows, 6)
    fast = compiled(model, freezing=freezing)
    assert_close(fast(x), model(x))
    assert (packed[0]().nbytes > model[1].weight.nbytes) == large_is_packed
    if not large_is_packed:
        model[1].weight.data[50, 50] += 9
        assert_close(fast(x), model(x))
        assert len(packed) == 1


@pytest.mark.slow
def test_a_weight_can_still_be_swapped(packed):
    agrees(fast := compiled(model := net()), model)
    gc.collect()
    swap_tensors(model)
    agrees(fast, model)


@pytest.mark.slow
def test_a_write_while_weights_are_packed_does_not_spoil_later_calls(packed, monkeypatch):
    agrees(fast := compiled(model := net()), model)
    change(model)
    before, load = copy.deepcopy(model.state_dict()), plans.CallPlan.load
    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr(plans.CallPlan, "load", lambda *args: change(model) or load(*args))
        fast(torch.randn(1, 6))
    model.load_state_dict(before)
    agrees(fast, model)


def test_packed_weights_die_with_their_model(packed):
    twin = copy.deepcopy(model := net())
    agrees(compiled(model), model)
    del model
    gc.collect()
    assert (len(packed), packed.alive()) == (1, 0)
    agrees(compiled(twin), twin)


def test_state_that_each_call_replaces_is_no_weight(packed):
    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.hidden = net(), torch.randn(1, 6)
            self.register_buffer("level", torch.randn(()))

        def forward(self, x):
            self.hidden = self.layers(x + self.hidden).tanh()
            self.level = self.level / 2 + x.mean()
            return (self.hidden * self.level).sum(1)

    twin = copy.deepcopy(model := Cell())
    fast = compiled(model)
    for _ in range(4):
        agrees(fast, twin)
    assert len(packed) == 1
