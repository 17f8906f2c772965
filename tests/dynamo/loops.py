"""Runs a few steps of a loop through torch.compile and in eager torch, and compares them."""

import copy
import warnings

import torch
from torch import nn

LAYERS = "convolution", "conv2d", "addmm", "batch_norm"


class Around(nn.Module):
    """Two convolutions, with a function of the module and their hidden value between them."""

    def __init__(self, between, **more):
        super().__init__()
        self.between, self.first, self.second = between, nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 1)
        for name, value in more.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.second(self.between(self, self.first(x)))


def batch(size=4, side=6):
    return torch.randn(size, 3, side, side)


def steps(module, run, shapes=((4, 6), (4, 6))):
    """Accumulates the gradients of a step for each size of batch and picture."""
    results = [run(batch(*shape)) for shape in shapes]
    for y in results:
        if y.requires_grad:
            (y * torch.randn(y.shape)).sum().backward()
    return results


def layers_in_torch(call):
    """Names the kinds of layer that torch runs in a call, in either direction."""
    with torch.profiler.profile() as profile:
        call()
    return {layer for event in profile.events() for layer in LAYERS if layer in event.name}


def assert_like_eager(model, use=steps, bound=2e-5, warns=False, compile_=torch.compile, **options):
    """Compares what `use` gives, the state, the gradients and the next random number.

    `use` takes a module and what calls it. The error is relative to each tensor's largest element.
    Unless `warns`, tinyconv must give no warning. It returns the compiled model.
    """
    twin, seen = copy.deepcopy(model), []
    fast = compile_(model, backend="tinyconv", **options)
    for module, run in ((model, fast), (twin, twin)):
        torch.manual_seed(1)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore" if warns else "error", "tinyconv")
            results = use(module, run)
        gradients = [parameter.grad for parameter in module.parameters()]
        seen.append([*results, *module.state_dict().values(), *gradients, torch.rand(1)])
    for number, (got, want) in enumerate(zip(*seen, strict=True)):
        assert (got is None) == (want is None), number
        if want is not None:
            assert (got.dtype, got.shape, got.layout) == (want.dtype, want.shape, want.layout)
            assert got.requires_grad == want.requires_grad, number
            got, want = (x.detach().to_dense().double() for x in (got, want))
            error = (got - want).abs().max() / want.abs().max().clamp(min=1)
            assert error <= bound, f"tensor {number}: {error:.1e}"
    assert torch.equal(seen[0][-1], seen[1][-1])
    return fast
