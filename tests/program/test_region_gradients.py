"""Gradients through branches, loops and sizes from the data, against torch.autograd."""

import pickle

import pytest
import torch
from torch.nn import functional

import tinyconv as tc
from tests.helpers import assert_close, graph_of, slow_except
from tinyconv.compiler.options import Options
from tinyconv.dynamo.autograd import Differentiable


class Eager:
    """Stands for `tc` in a model, so that the same function runs in torch."""

    linear, conv = staticmethod(functional.linear), staticmethod(functional.conv1d)
    measure, detach = staticmethod(int), staticmethod(torch.Tensor.detach)

    def __getattr__(self, name):
        return getattr(torch, name)

    def cond(self, flag, then, otherwise, *operands):
        return (then if flag else otherwise)(*operands)

    def scan(self, step, state, xs, reverse=False):
        rows = []
        for x in xs.unbind()[:: -1 if reverse else 1]:
            state, row = step(state, x)
            rows.append(row)
        return state, torch.stack(rows[:: -1 if reverse else 1])

    def while_loop(self, test, body, state):
        while test(*state):
            state = body(*state)
        return state


def recurrent(m, xs, h, w):
    def step(state, x):
        h, older, fixed = state
        new = m.tanh(m.linear(h, w) + older @ m.permute(w, (1, 0)) + x * w[0] + fixed)
        return (new, h, m.detach(fixed) * 0.5), m.sin(new @ w) * x

    (last, *_), ys = m.scan(step, (h, h * 0 + 1, m.detach(h)), xs, reverse=True)
    return last, ys


def branching(m, xs, h, w):
    # The gradient of the root would be NaN if it ran on the wrong side.
    top = xs[0, 0, 0]
    y = m.cond(top > 0, lambda: m.sqrt(top) * (xs[1:] @ w), lambda: m.sqrt(-top) * h[None])
    return y * y, m.sum(y)


def converging(m, xs, h, w):
    def body(h, budget):
        return m.tanh(h @ w) + xs[0], budget - 1 - m.abs(h[0, 0])

    return m.while_loop(lambda h, budget: budget > 0, body, (h, xs[0, 0, 0] * 5))


def counting(m, xs, h, w):
    kept = xs[m.measure(m.sum(h[0, :2] > 0)) :][: m.measure(m.sum(xs[:, 0, 0] > 0))]
    return m.sin(kept @ w), m.sum(kept * kept) * h


def nested(m, xs, h, w):
    def inner(total, row):
        total = m.cond(row[0] > 0, lambda: total * m.cos(row), lambda: m.linear(total, w) + row)
        return total, m.tanh(total)

    def outer(h, x):
        last, rows = m.scan(inner, h[0], x + h)
        some = x[: m.measure(m.sum(x[:, 0] > 0))]
        return rows * 0.5 + m.sum(m.sin(some @ w)), m.conv(rows[None], w[:2, :2, None])[0] * last

    return m.scan(outer, h, xs)


MODELS = {f.__name__: f for f in (recurrent, branching, converging, counting, nested)}
SHAPES = (4, 2, 3), (2, 3), (3, 3)


def arguments(seed, steps=4):
    torch.manual_seed(seed)
    shapes = (steps, 2, 3), *SHAPES[1:]
    xs, h, w = (torch.randn(shape, dtype=torch.float64) for shape in shapes)
    xs[0, 0, 0] = xs[0, 0, 0].abs() * (-1) ** seed
    return [x.requires_grad_() for x in (xs, h, w)]


def built(model, xs=SHAPES[0]):
    return graph_of(lambda *values: model(tc, *values), xs, *SHAPES[1:], dtype="float64")


def gradients(function, inputs, orders):
    """Differentiates a random sum of the results, and then of those gradients, and so on."""
    results = function(*inputs)
    for _ in range(orders):
        loss = sum((y * torch.randn_like(y)).sum() for y in results)
        results = torch.autograd.grad(loss, inputs, create_graph=True, materialize_grads=True)
    return results


def assert_like_autograd(function, model, seed, orders=1, steps=4):
    want = gradients(lambda *xs: model(Eager(), *xs), arguments(seed, steps), orders)
    for got, wanted in zip(gradients(function, arguments(seed, steps), orders), want, strict=True):
        assert_close(got.detach(), wanted.detach(), 1e-10)


@pytest.mark.parametrize("name", slow_except(MODELS, "recurrent", "branching", "converging"))
@torch.enable_grad()
def test_a_backward_pass_goes_through_a_program(name):
    program = tc.compile(built(MODELS[name], ("t", 2, 3)), checked=True, typical={"t": 4})
    for seed, steps in enumerate([4, 3, 2, 6]):
        assert_like_autograd(program, MODELS[name], seed, steps=steps)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("options", [{}, {"target": "cuda", "arch": "sm_80", "emulate": True}])
@torch.enable_grad()
def test_second_gradients(name, options):
    program = tc.compile(built(MODELS[name]), checked=True, **options)
    for seed in range(2):
        assert_like_autograd(program, MODELS[name], seed, orders=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@torch.enable_grad()
def test_training_saves_what_it_can_and_computes_the_rest_again(name):
    def model(m, *values):
        return [m.sum(m.sin(y)) for y in MODELS[name](m, *values)]

    graph = built(lambda *values: tuple(model(*values)))
    node = Differentiable(graph, torch.device("cpu"), range(3), range(3), Options())
    for seed, orders in [(0, 1), (1, 1), (0, 2)]:
        assert_like_autograd(lambda *inputs: node(inputs), model, seed, orders)


@pytest.mark.parametrize("name", MODELS)
def test_a_gradient_prints_and_parses(name):
    text = str(tc.grad(built(MODELS[name])))
    assert str(tc.parse(text)) == text


def test_the_cotangent_of_a_late_size_is_checked():
    backward = pickle.loads(pickle.dumps(tc.grad(built(counting))))
    assert backward.inputs[3].shape == ("grad_count", 2, 3)
    program = tc.compile(backward, checked=True)
    for seed in range(4):
        with torch.enable_grad():
            results = counting(Eager(), *(inputs := arguments(seed)))
            seeds = [torch.randn_like(y) for y in results]
            want = torch.autograd.grad(results, inputs, seeds)
        inputs = [x.detach() for x in inputs]
        torch.testing.assert_close(program(*inputs, *seeds), want)
    for rows in (len(seeds[0]) - 1, len(seeds[0]) + 1):
        with pytest.raises(tc.InputError, match="the shape that the data gives 'output'"):
            program(*inputs, torch.ones(rows, 2, 3).double(), seeds[1])


def test_a_weights_gradient_is_one_product_after_the_loop():
    graph = graph_of(
        lambda xs, h, w: tc.scan(lambda h, x: (tc.tanh(tc.linear(h, w) + x), h), h, xs), *SHAPES
    )
    network = tc.grad(graph).network
    assert network[network.outputs[2].value].op.label == "linear_gradient"


def test_a_state_that_changes_shape_is_refused_only_if_the_gradient_needs_it():
    def model(x, log):
        def body(x, log):
            return tc.sin(x), tc.concat([log, x])

        return tc.while_loop(lambda x, log: x[0] > 0.5, body, (x, log))

    with pytest.raises(tc.UnsupportedError, match=r"'while_loop'.*shape of a state changes"):
        tc.grad(graph_of(model, (2,), (1,)))
    tc.grad(graph_of(lambda x, log: model(x, log)[0], (2,), (1,)))
