"""Training through torch.compile, against eager torch from the same seed."""

import copy
import runpy
import warnings
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.helpers import Lambda, slow_except

pytestmark = pytest.mark.filterwarnings("error:tinyconv")


def close(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=2e-4)


def twins(model):
    """Each module, and what calls it."""
    other = copy.deepcopy(model)
    return [(model, torch.compile(model, backend="tinyconv")), (other, other)]


def alike(model, use):
    """`use` takes a module and what calls it, and may give further tensors to compare."""
    seen = []
    for module, run in twins(model):
        torch.manual_seed(1)
        more = use(module, run) or ()
        gradients = [parameter.grad for parameter in module.parameters()]
        seen.append([*more, *module.state_dict().values(), *gradients, torch.rand(1)])
    close(*seen)


def network():
    down = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.Dropout2d(0.3)
    up = nn.MaxPool2d(2), nn.ConvTranspose2d(8, 4, 2, 2), nn.BatchNorm2d(4, momentum=0.5), nn.SiLU()
    return nn.Sequential(*down, *up, nn.Flatten(), nn.Dropout(), nn.Linear(4 * 6 * 6, 5))


def batch():
    return torch.randn(4, 3, 6, 6)


def test_steps_with_accumulation_and_several_passes_before_each_backward(programs):
    def use(module, run):
        optimiser = torch.optim.SGD(module.parameters(), 0.01, momentum=0.9, fused=True)
        for _ in range(3):
            optimiser.zero_grad()
            for _ in range(2):
                (run(batch()) * run(batch()) + module(batch())).mean().backward()
            optimiser.step()
        with torch.no_grad():
            return [run.eval()(batch())]

    alike(network(), use)
    assert len(programs) == 3  # forward, backward and inference


def test_torch_runs_no_layer():
    run = torch.compile(network(), backend="tinyconv")
    run(batch())
    with torch.profiler.profile() as profile:
        run(batch()).sum().backward()
    names = " ".join(event.name for event in profile.events())
    assert "aten::sum" in names
    assert not any(layer in names for layer in ("conv", "batch_norm", "pool", "addmm"))


def test_frozen_layers_and_a_gradient_for_the_input():
    def use(module, run):
        module[:2].requires_grad_(False).eval()
        run(x := batch().requires_grad_()).square().sum().backward()
        return [x.grad]

    alike(network(), use)


def test_a_gradient_penalty():
    def use(module, run):
        x = batch().requires_grad_()
        (slope,) = torch.autograd.grad(run(x).sum(), x, create_graph=True)
        slope.square().mean().backward()
        return [x.grad]

    alike(nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.Tanh(), nn.Conv2d(4, 1, 2, bias=False)), use)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.first, self.second = (nn.Conv2d(3, 3, 3, padding=1) for _ in range(3))

    def forward(self, x):
        x = self.body(x).relu()
        with torch.no_grad():
            scale = x.amax()
        return self.first(x / scale).sigmoid(), self.second(x.detach()) + x, x.argmax(1)


def test_an_unused_result_leaves_its_parameters_without_gradients():
    def use(module, run):
        first, second, labels = run(batch())
        assert not labels.requires_grad
        first.sum().backward(retain_graph=True)
        assert module.second.weight.grad is None
        second.mul_(2).mean().backward()

    alike(Heads(), use)


def test_a_weight_that_changes_before_the_backward_pass_raises():
    (model, run), _ = twins(Heads())
    loss = run(batch())[0].sum()
    with torch.no_grad():
        model.first.weight += 1
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_an_argument_that_torch_would_not_keep_may_be_overwritten():
    leaf = batch().requires_grad_()
    y = torch.compile(lambda x: x.sigmoid(), backend="tinyconv")(x := leaf.clone())
    x.zero_()
    close(torch.autograd.grad(y.sum(), leaf), torch.autograd.grad(leaf.sigmoid().sum(), leaf))


def test_heavy_gradients_come_from_a_program_of_their_own(programs):
    model = nn.Sequential(nn.Conv2d(8, 256, 1), nn.ReLU(), nn.Conv2d(256, 256, 3))
    alike(model, lambda module, run: run(torch.randn(2, 8, 4, 4)).mean().backward())
    assert [(256, 256, 3, 3)] in [[port.shape for port in p.outputs] for p in programs]


def test_separate_results_have_backward_passes_of_their_own():
    x, y = (batch().requires_grad_() for _ in range(2))
    for result in torch.compile(lambda a, b: (a.sin(), b.cos()), backend="tinyconv")(x, y):
        result.sum().backward()
    close([x.grad, y.grad], [x.cos(), -y.sin()])


class Remembering(nn.Conv2d):
    """Its buffer keeps the history of the step before, in which a convolution has no part."""

    def __init__(self, remember):
        super().__init__(3, 3, 1)
        self.remember, self.offset = remember, nn.Parameter(torch.randn(3, 1, 1))
        self.register_buffer("last", torch.zeros(4, 3, 6, 6))

    def forward(self, x):
        y = super().forward(x).tanh() + self.last
        self.last.copy_(self.remember(x, self.offset))
        return y


def two_steps(module, run):
    """Each step seeds the buffer too, so that nothing of its graph is left for the next."""
    gradients = []
    for _ in range(2):
        loss = run(x := batch().requires_grad_()).square().sum() + module.last.sum()
        gradients += torch.autograd.grad(loss, [x, *module.parameters()])
    return gradients


def test_a_finished_steps_history_serves_gradients_that_need_nothing_saved():
    alike(Remembering(lambda x, offset: x.sin() + offset), two_steps)


def test_a_finished_steps_history_raises_where_torchs_does():
    for module, run in twins(Remembering(lambda x, offset: x * offset)):
        with pytest.raises(RuntimeError, match="a second time"):
            two_steps(module, run)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy


@torch.compiler.allow_in_graph
class Opaque(Doubled):
    pass


@torch.compiler.allow_in_graph
def hooked(x):
    if (y := x + 1).requires_grad:
        y.register_hook(torch.neg)
    return y


@pytest.mark.parametrize(
    ("last", "reason"),
    [
        (lambda y: Doubled.apply(y), "these calls run in torch"),
        (lambda y: Opaque.apply(y), "may have a hook or a backward"),
        (hooked, "may have a hook or a backward"),
        (lambda y: y.sort()[0].atan_(), "these ops run in torch"),
        (lambda y: torch.fake_quantize_per_tensor_affine(y, 0.1, 0, -8, 7), "better gradient"),
    ],
)
def test_the_rest_goes_to_torch_with_a_reason(last, reason):
    class Model(nn.Conv2d):
        def forward(self, x):
            return last(super().forward(x))

    with pytest.warns(UserWarning, match=reason):
        alike(Model(3, 4, 3), lambda module, run: run(batch()).square().mean().backward())


CONVOLUTIONS = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]


@pytest.mark.parametrize("name", slow_except(CONVOLUTIONS))
def test_gradcheck_on_torchs_own_samples(name, programs):
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (op for op in op_db if op.name == f"nn.functional.{name}")
    for sample in info.sample_inputs("cpu", torch.float64, requires_grad=True):
        torch.compiler.reset()
        programs.clear()
        tensors = sample.input, *(x for x in sample.args if x is not None)
        options = sample.kwargs
        run = torch.compile(lambda *x: getattr(functional, name)(*x, **options), backend="tinyconv")  # noqa: B023
        assert torch.autograd.gradcheck(run, tensors, fast_mode=tensors[0].numel() > 200)
        assert torch.autograd.gradgradcheck(run, tensors, fast_mode=True)
        assert len(programs) >= 4


@pytest.mark.slow
def test_the_examples_loss_follows_torchs():
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train.py"))["main"]
    (theirs, _), (ours, accuracy) = main(3)
    assert [loss for loss, _ in ours] == pytest.approx([loss for loss, _ in theirs], rel=0.02)
    assert accuracy > 0.9


UNSAVED = {
    "scaled": lambda x, conv: conv(x * 2).tanh(),
    "padded": lambda x, conv: conv(functional.pad(x, (1, 1, 1, 1))),
}


@pytest.mark.parametrize("function", UNSAVED.values(), ids=UNSAVED)
def test_an_overwritten_argument_has_gradients_of_two_orders(function):
    conv, leaf, found = nn.Conv2d(3, 2, 3), batch().requires_grad_(), []
    for run in (torch.compile(function, backend="tinyconv"), function):
        y = run(x := leaf.clone(), conv)
        with torch.no_grad():
            x.normal_()
        first = torch.autograd.grad(y.square().mean(), [leaf, conv.weight], create_graph=True)
        penalty = sum(gradient.square().sum() for gradient in first)
        found.append([*first, *torch.autograd.grad(penalty, [leaf, *conv.parameters()])])
    close(*found)


def test_a_gradient_penalty_through_batch_norm_and_maxima():
    def use(module, run):
        x = batch().requires_grad_()
        (slope,) = torch.autograd.grad((y := run(x)).square().sum(), x, create_graph=True)
        (slope.square().mean() + y.mean()).backward()
        return [x.grad]

    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), Lambda(lambda x: x.amax(1))
    alike(nn.Sequential(*layers), use)


def test_checkpointing_frees_a_layers_input():
    def use(module, run):
        memory = []

        def block(x):
            memory.append(weakref.ref((hidden := x.sin()).untyped_storage()))
            return run(hidden)

        block(x := batch().requires_grad_())
        y = checkpoint(block, x, use_reentrant=False)
        assert memory[-1]() is None
        y.square().mean().backward()
        return [x.grad]

    alike(nn.Conv2d(3, 2, 1), use)


class Features(nn.Conv2d):
    def forward(self, x):
        rows = (hidden := super().forward(x)).flatten(2)
        return hidden, rows, rows.tanh().sum() + hidden.sin().sum()


def test_a_result_that_later_layers_read_sees_their_gradients():
    def use(module, run):
        hidden, rows, y = run(batch())
        hidden.register_hook(torch.neg)
        rows.retain_grad()
        y.backward()
        return [rows.grad]

    alike(Features(3, 2, 3), use)


def test_a_weight_that_changes_between_two_results_backward_passes_raises():
    first, second = (batch().requires_grad_() for _ in range(2))
    run = torch.compile(lambda a, b: (a.sin().sum(), b.sin().sum()), backend="tinyconv")
    losses = run(first, second)
    losses[0].backward()
    second.detach().add_(1)
    with pytest.raises(RuntimeError, match="inplace operation"):
        losses[1].backward()
