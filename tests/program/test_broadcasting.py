"""A dynamic size of 1 broadcasts, and two forms of one size need no code for that."""

import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn

import tinyconv as tc
from tests.frontends.onnx.test_onnx import model_of, node
from tests.helpers import Lambda, assert_close, graph_of

CUDA = {"target": "cuda", "emulate": True}
TARGETS = pytest.mark.parametrize(
    "options", [{}, pytest.param(CUDA, marks=pytest.mark.slow)], ids=str
)
SHAPES = [("n", 3, "t"), ("m", 3, "u")]
SIZES = [(2, 19, 2, 19), (1, 19, 3, 1), (3, 1, 1, 9), (1, 1, 1, 1), (0, 5, 1, 5), (1, 1, 2, 0)]


def pairs():
    return [(torch.randn(n, 3, t), torch.randn(m, 3, u)) for n, t, m, u in SIZES]


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def stretches(graph):
    return [x for x in graph.network.nodes if getattr(x.op, "stretched", ())]


def mixed(x, y, library):
    total = library.where(x > y, x * y, y) + x
    columns = library.sum(x, 2, True), library.sum(y, 2, True)
    products = columns[0] @ library.transpose(columns[1], 1, 2)
    return total, products, library.einsum("nct,nct->nt", x, y)


@TARGETS
def test_in_the_builder_with_gradients(options):
    graph = graph_of(lambda x, y: mixed(x, y, tc), *SHAPES)
    assert graph.outputs[0].shape[0] == "max(m, n)*min(m, 1)*min(n, 1)"
    assert str(tc.parse(str(graph))) == str(graph)
    program = tc.compile(pickle.loads(pickle.dumps(graph)), checked=True, **options)
    backward = tc.compile(tc.grad(graph), checked=True, **options)
    for x, y in pairs():
        wanted = mixed(x.requires_grad_(), y.requires_grad_(), torch)
        assert_same(program(x.detach(), y.detach()), wanted)
        seeds = [torch.randn_like(result) for result in wanted]
        gradients = torch.autograd.grad(wanted, (x, y), seeds)
        assert_same(backward(x.detach(), y.detach(), *seeds), gradients)
    with pytest.raises(tc.InputError, match="do not broadcast"):
        program(np.zeros((2, 3, 4)), np.zeros((3, 3, 4)))
    assert tc.compare(program, *pairs()[1]).ok


@pytest.mark.slow
@pytest.mark.parametrize("example", [0, 1])
def test_from_torch(example):
    def function(x, y):
        total, *others = mixed(x, y, torch)
        total += y
        return total / total.shape[0] + y.shape[0], x.expand_as(total).reshape(-1), *others

    program = tc.compile(tc.from_torch(Lambda(function), *pairs()[example], shapes=SHAPES))
    for x, y in pairs()[:4]:
        assert_same(program(x, y), function(x, y))
    with pytest.raises(tc.InputError):  # The trace's result is never empty.
        program(*pairs()[4])
    assert tc.compare(program, *pairs()[2]).ok


def test_a_sum_from_torch():
    x, y = torch.randn(3, 4), torch.randn(1, 4)
    graph = tc.from_torch(Lambda(torch.add), x, x.clone(), shapes=[("n", 4), ("m", 4)])
    program = tc.compile(graph)
    assert_same((program(x, y), program(y, x), program(x, -x)), (x + y, x + y, x - x))


def test_from_onnx():
    nodes = [node("Mul", "x y", "product"), node("Shape", "y", "shape")]
    nodes += [node("Expand", "x shape", "wide"), node("Add", "x w", "fixed")]
    weight = torch.randn(3, 1, 1)
    inputs = dict(zip("xy", map(list, SHAPES), strict=True))
    model = model_of(nodes, inputs, ["product", "wide", "fixed"], w=weight.numpy())
    program = tc.compile(tc.from_onnx(model))
    for x, y in pairs():
        if len(x) in (1, 3):
            assert_same(program(x, y), (x * y, x.expand_as(x * y), x + weight))


def test_a_pooled_size_broadcasts_over_its_source():
    graph = graph_of(lambda x: x * tc.avg_pool(x, (7,)), (1, 4, "t"))
    assert graph.outputs[0].shape == (1, 4, "t")
    x = torch.randn(1, 4, 12)
    assert_same(tc.compile(graph)(x), x * x[..., :7].mean(2, True))


def test_two_forms_of_one_size_are_not_stretched():
    def skips(x):
        down = tc.max_pool(x, (2, 2), ceil_mode=True)
        up = tc.interpolate(down, scale_factor=2)
        return up + x, tc.flatten(up, 2) * tc.flatten(x, 2), x * x[:, :, :1]

    assert not stretches(graph_of(skips, ("n", 3, "h", "w")))
    module = Lambda(lambda x, y: nn.functional.interpolate(x[..., ::2], scale_factor=2) + y)
    x = torch.randn(2, 3, 8)
    assert not stretches(tc.from_torch(module, x, x.clone(), shapes=SHAPES[:1] * 2))
    dynamic = [{0: torch.export.Dim.AUTO}] * 2
    exported = torch.export.export(module, (x, x.clone()), dynamic_shapes=[tuple(dynamic)])
    assert not stretches(tc.from_torch(exported))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_layers_around_a_broadcast(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    channels = rng.choice([3, 16, 20])
    weight = torch.randn(channels, channels, 3, 3) / channels / 3
    layers = [
        lambda x: x,
        lambda x: nn.functional.conv2d(x, weight, padding=1).relu(),
        lambda x: nn.functional.conv2d(x, weight[..., :1, :1]),
        lambda x: nn.functional.max_pool2d(x, 3, 2, 1),
        lambda x: x.softmax(1),
        lambda x: x - x.mean((2, 3), True),
    ]
    before, after = rng.choice(layers), rng.choices(layers, k=2)
    combine = rng.choice([torch.add, torch.mul, torch.maximum])

    def function(x, y):
        return after[1](after[0](combine(before(x), before(y))))

    names = "nhw", [rng.choice(pair) for pair in ("nm", "hu", "wv")]
    shapes = [(n, channels, h, w) for n, h, w in names]
    examples = torch.randn(2, 2, channels, 12, 12)
    graph = tc.from_torch(Lambda(function), *examples, shapes=shapes)
    options = CUDA if seed % 3 == 2 else {"layout": rng.choice(["auto", "NCHW", "NHWC"])}
    program, backward = (tc.compile(g, checked=True, **options) for g in (graph, tc.grad(graph)))
    for _ in range(6):
        sizes = {}
        for pair, most in (("nm", 3), ("hu", 21), ("wv", 37)):
            size = rng.randint(2, most)
            sizes |= {name: rng.choice([1, size, size]) for name in pair}
        x, y = (torch.randn([sizes.get(n, n) for n in shape]).requires_grad_() for shape in shapes)
        want = function(x, y)
        assert_same(program(x.detach(), y.detach()), want)
        dy = torch.randn_like(want)
        if layers[3] not in after:  # Repeated elements tie in a pool.
            assert_same(backward(x.detach(), y.detach(), dy), torch.autograd.grad(want, (x, y), dy))


def test_many_distinct_sizes_broadcast_in_a_chain(rng):
    program = tc.compile(graph_of(lambda *xs: sum(xs), *[(f"n{i}",) for i in range(10)]))
    for length in 0, 1, 5:
        xs = [rng.normal(size=length if i % 3 == 2 else 1) for i in range(10)]
        assert_close(program(*xs), sum(xs))
        assert program(*xs).shape == (length,)
