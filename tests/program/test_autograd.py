"""A call with tensors follows autograd's rules. The reference is the same function in torch."""

from functools import cache

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import tinyconv as tc
from tests.helpers import Lambda, graph_of

pytestmark = pytest.mark.usefixtures("rng")


def function(x, gain, shift):
    return (x * gain).tanh(), shift.sqrt(), x > 0


@cache
def program():
    graph = tc.Graph()
    x, gain, shift = graph.input("x", ("n", 3)), graph.input("gain", 3), graph.input("shift", 3)
    for value in (tc.tanh(x * gain), tc.sqrt(shift), x > 0):
        graph.output(value)
    return tc.compile(graph, threads=1)


@cache
def doubling():
    return tc.compile(graph_of(lambda x: x * 2, (1, 2, "t")), threads=1)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def test_first_and_second_gradients_and_none_for_what_no_cotangent_reaches():
    inputs, found = (leaf(5, 3), leaf(3), torch.zeros(3, requires_grad=True)), []
    for run in (program(), function):
        y, _, mask = run(*inputs)
        assert not mask.requires_grad
        first = torch.autograd.grad(y.mul(y).sum(), inputs, create_graph=True, allow_unused=True)
        found.append([*first, *torch.autograd.grad(first[0].square().sum(), inputs[:2])])
    assert found[0][2] is None
    assert_close(*found)


def test_a_module_whose_parameters_are_inputs():
    module, x = nn.Conv1d(2, 3, 3), torch.randn(2, 2, 7)
    run = tc.compile(tc.from_torch(module, x, parameters="inputs"), threads=1)
    array, parameters = x.numpy().copy(), list(module.parameters())
    y = run(array, *parameters)
    array[:] = 0
    losses = y.relu_().sum(), module(x).relu().sum()
    assert_close(*(torch.autograd.grad(loss, parameters) for loss in losses))


def test_only_inputs_that_the_gradient_reads_must_hold_still():
    x = leaf(1, 2, 4)
    y = doubling()(given := x.double())
    given.zero_()
    assert_close(torch.autograd.grad((y + x).sum(), x)[0], torch.full_like(x, 3))
    y = program()(leaf(2, 3), gain := torch.randn(3), torch.rand(3))[0]
    gain += 1
    with pytest.raises(RuntimeError, match="inplace operation"):
        y.sum().backward()


def test_nothing_is_tracked_without_need():
    assert not program()(torch.randn(2, 3), torch.randn(3), leaf(3))[0].requires_grad
    with torch.no_grad():
        assert not doubling()(leaf(1, 2, 4)).requires_grad
    assert isinstance(doubling().run_flat(leaf(1, 2, 4))[0], np.ndarray)


class Step(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (x > 0).float())
    backward = staticmethod(lambda ctx, dy: dy)


ROUTES = {
    "Step": lambda x: tc.compile(tc.from_torch(Lambda(lambda x: Step.apply(x)), x.detach()))(x),
    "run_stage": lambda x: doubling().run_stage("graph", x),
    "intermediate": lambda x: doubling().intermediate("x0", x),
    "loops": lambda x: tc.compile(doubling().ir(), threads=1)(x),
}


@pytest.mark.parametrize("route", ROUTES)
def test_what_has_no_backward_pass_runs_and_is_refused_when_one_comes(route):
    y = ROUTES[route](x := leaf(1, 2, 4))
    with pytest.raises(tc.UnsupportedError, match=route):
        (y + x).sum().backward()


def test_a_forward_mode_tangent_is_refused():
    with forward_ad.dual_level(), pytest.raises(tc.UnsupportedError, match="forward-mode"):
        doubling()(forward_ad.make_dual(torch.randn(1, 2, 4), torch.randn(1, 2, 4)))


@pytest.mark.parametrize("step", [1, 2], ids=["dense", "strided"])
def test_out_tells_autograd_that_it_wrote(step):
    whole = torch.randn(1, 2, 4 * step)
    loss = (whole * leaf(1)).sum()
    doubling()(torch.randn(1, 2, 4), out=whole[..., ::step])
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_out_takes_part_in_no_gradient():
    x, out = leaf(1, 2, 4), leaf(1, 2, 4)
    with pytest.raises(tc.InputError, match="cannot carry gradients"):
        doubling()(x, out=out.detach())
    with torch.no_grad():
        assert_close(doubling()(x, out=out), x * 2)


def test_torch_compile_traces_neither_direction_of_a_program():
    def step(run, *inputs):
        loss = run(*(x * 2 for x in inputs))[0].square().sum()
        loss.backward()
        return loss, inputs[0].grad, inputs[1].grad

    inputs = leaf(5, 3), leaf(3), torch.rand(3)
    twins = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
    got = torch.compile(step, backend="eager")(program(), *inputs)
    assert_close(got, step(function, *twins))
