"""A snapshot of a model misses nothing that Dynamo's guards would notice, nor a new hook."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

from tests.helpers import assert_close
from tinyconv.dynamo import snapshots
from tinyconv.torch_internals import guard_absent_hooks


@pytest.fixture(autouse=True)
def every_model_gets_a_snapshot(monkeypatch):
    monkeypatch.setattr(snapshots, "FEWEST_GUARDS", 1)
    snapshots._snapshots.clear()


class Net(nn.Module):
    offset = 0.5

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2), nn.Tanh())
        self.register_buffer("shift", torch.randn(1))
        self.gain, self.powers = 2, [1]
        self.eval()

    def forward(self, x):
        return (self.layers(x) * self.gain + self.shift + self.offset) ** self.powers[0]


class Guarded:
    """Runs a model's graphs in torch, under the backend's guards, and counts them."""

    def __init__(self, **options):
        self.graphs, self.x = 0, torch.randn(2, 2, 7, 7)
        self.call = torch.compile(lambda model, x: model(x), backend=self.backend, **options)

    def backend(self, module, example_inputs, **options):
        self.graphs += 1
        guard_absent_hooks(backward_too=torch.is_grad_enabled())
        snapshots.guard_by_snapshots()
        return module.forward

    @torch.no_grad()
    def agrees(self, model):
        for _ in range(2):
            assert torch.equal(self.call(model, self.x), model(self.x))


def conv(model):
    return model.layers[0]


def reorder(model):
    registry = model.layers._modules
    registry["0"] = registry.pop("0")


def other_dict(model):
    conv(model).__dict__ = vars(conv(model)) | {"dilation": (2, 2)}


QUICK = {
    "stride": lambda m: setattr(conv(m), "stride", (2, 2)),
    "hook": lambda m: conv(m).register_forward_hook(lambda _, x, y: y + 1),
    "class": lambda m: setattr(m.layers[2], "__class__", nn.Sigmoid),
    "shape": lambda m: setattr(conv(m).weight, "data", torch.randn(2, 2, 1, 1)),
    "submodule": lambda m: m.layers.__setitem__(2, nn.ReLU()),
}
THOROUGH = {
    "mode": lambda m: m.layers[1].train(),
    "own attribute": lambda m: setattr(m, "gain", 3),
    "class attribute hidden": lambda m: setattr(m, "offset", 7),
    "list": lambda m: m.powers.__setitem__(0, 2),
    "hook before": lambda m: m.layers.register_forward_pre_hook(lambda _, x: x[0] * 2),
    "hook on the model": lambda m: m.register_forward_hook(lambda _, x, y: y + 1),
    "forward": lambda m: setattr(m.layers[2], "forward", torch.sin),
    "no bias": lambda m: setattr(conv(m), "bias", None),
    "layout": lambda m: m.to(memory_format=torch.channels_last),
    "buffer's shape": lambda m: setattr(m.shift, "data", torch.randn(5)),
    "appended": lambda m: m.layers.append(nn.ReLU()),
    "reordered": reorder,
    "another dict": other_dict,
    "parametrized": lambda m: nn.utils.parametrize.register_parametrization(
        conv(m), "weight", nn.Tanh()
    ),
}


@pytest.mark.parametrize(
    "change", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in THOROUGH)]
)
def test_a_change_of_structure_is_traced_again(change):
    guarded, model = Guarded(), Net()
    guarded.agrees(model)
    assert snapshots._snapshots
    (QUICK | THOROUGH)[change](model)
    guarded.agrees(model)
    assert guarded.graphs == 2


def test_other_weights_and_instances_need_no_new_graph():
    guarded, model = Guarded(), Net()
    for change in [
        lambda: None,
        lambda: setattr(conv(model), "weight", nn.Parameter(torch.randn(2, 2, 3, 3))),
        lambda: setattr(model.layers[1], "running_mean", torch.randn(2)),
        lambda: setattr(model, "shift", torch.randn(1)),
        lambda: model.layers.__setitem__(0, nn.Conv2d(2, 2, 3)),
        lambda: model.load_state_dict(Net().state_dict(), assign=True),
        lambda: model.train().eval(),
        lambda: setattr(model.layers[1], "bias", conv(model).bias),
    ]:
        change()
        guarded.agrees(model)
        guarded.agrees(Net())
    guarded.agrees(copy.deepcopy(model))
    assert guarded.graphs == 1


def test_an_unchanged_model_is_not_walked_again(monkeypatch):
    guarded, model = Guarded(), Net()
    guarded.agrees(model)
    gc.disable()
    try:
        guarded.agrees(model)
        monkeypatch.setattr(snapshots, "_walk", None)
        model.eval()
        guarded.agrees(model)
    finally:
        gc.enable()
    assert guarded.graphs == 1


@pytest.mark.slow
def test_an_input_that_is_a_buffer_is_noticed():
    guarded, model = Guarded(), Net()
    model.shift = torch.randn(2, 2, 1, 1)
    model.layers = nn.Identity()
    guarded.x = torch.randn(2, 2, 1, 1)
    guarded.agrees(model)
    guarded.x = model.shift
    guarded.agrees(model)
    assert guarded.graphs == 2


@pytest.mark.slow
@pytest.mark.parametrize("has_cycle", [False, True])
def test_no_model_is_kept_alive(has_cycle):
    guarded, model = Guarded(), Net()
    guarded.agrees(Net())
    if has_cycle:
        conv(model).owners = [model]
    guarded.agrees(model)
    weight = weakref.ref(conv(model).weight)
    del model
    if has_cycle:
        gc.collect()
    assert weight() is None


@pytest.mark.slow
def test_dynamo_still_says_why_it_traces_again():
    guarded, model = Guarded(), Net()
    guarded.agrees(model)
    conv(model).groups = 1.0
    with (
        torch._dynamo.config.patch(error_on_recompile=True),
        pytest.raises(torch._dynamo.exc.RecompileError, match="groups == 1"),
    ):
        guarded.agrees(model)


@pytest.mark.slow
def test_weights_are_fetched_afresh_if_the_user_drops_the_guards():
    options = {"guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe}
    guarded, model = Guarded(options=options), Net()
    guarded.agrees(model)
    conv(model).bias = nn.Parameter(torch.randn(2))
    guarded.agrees(model)


@pytest.mark.slow
@pytest.mark.parametrize("skips_guards", [False, True])
def test_dynamos_own_shortcuts_do_not_skip_the_snapshot(skips_guards):
    guarded, model = Guarded(), nn.Sequential(nn.Conv2d(2, 2, 3))
    with torch._dynamo.config.patch(use_recursive_dict_tags_for_guards=not skips_guards):
        guarded.agrees(model)
    with torch.compiler.set_stance(skip_guard_eval_unsafe=skips_guards):
        guarded.agrees(model)
        model[0].bias = nn.Parameter(torch.randn(2))
        guarded.agrees(model)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_backward_hook_is_noticed():
    guarded, model, seen = Guarded(), Net(), []
    guarded.call(model, guarded.x).sum().backward()
    model.layers[1].register_full_backward_hook(lambda *_: seen.append(1))
    guarded.call(model, guarded.x).sum().backward()
    assert seen


@torch.no_grad()
def test_the_backend_uses_snapshots_and_guards_on_hooks():
    model, x = nn.Sequential(nn.Linear(4, 4)), torch.randn(2, 4)
    fast = torch.compile(model, backend="tinyconv")
    for change in [
        lambda: None,
        lambda: setattr(model[0], "bias", nn.Parameter(torch.randn(4))),
        lambda: model[0].register_forward_hook(lambda _, x, y: y + 1),
    ]:
        change()
        assert_close(fast(x), model(x))
        assert snapshots._snapshots


def test_a_layer_that_is_unfrozen_gets_its_gradient(monkeypatch):
    monkeypatch.setattr(snapshots, "FEWEST_GUARDS", 1000)
    guarded, model = Guarded(), Net()
    conv(model).requires_grad_(False)
    with torch._dynamo.config.patch(use_recursive_dict_tags_for_guards=True):
        for _ in range(2):
            guarded.call(model, guarded.x)
        conv(model).requires_grad_(True)
        guarded.call(model, guarded.x)
    assert guarded.graphs == 2
