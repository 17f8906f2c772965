"""Products, tests and sums of exponentials along axes, and reductions of no elements."""

import math

import numpy as np
import onnx.parser
import pytest
import torch

import tinyconv as tc
from tests.helpers import Lambda, assert_close, check_op, graph_of

CUDA = {"target": "cuda", "emulate": True}
TARGETS = pytest.mark.parametrize(
    "options", [{}, pytest.param(CUDA, marks=pytest.mark.slow)], ids=str
)


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=2e-4, atol=1e-5, equal_nan=True)


@pytest.mark.slow
def test_a_product_with_zeros(rng):
    x = rng.normal(size=(4, 5))
    x[0, 2] = x[1, :2] = 0
    check_op(lambda x: tc.prod(x, 1), lambda x: torch.prod(x, 1), x)

    first = tc.grad(graph_of(lambda x: tc.prod(x, 1), x.shape))
    dy, ddx = torch.randn(4).double(), torch.randn(4, 5).double()
    tensor = torch.tensor(x, requires_grad=True)
    (dx,) = torch.autograd.grad(tensor.prod(1), tensor, dy, create_graph=True)
    got = tc.compile(tc.grad(first))(x, dy, ddx)[0]
    assert_close(got, torch.autograd.grad(dx, tensor, ddx)[0])


@pytest.mark.slow
@TARGETS
def test_products_in_every_kind_of_kernel(options):
    def function(x, whole):
        repeated = x[:, :1, :3].expand(3, 5, 3).prod(1)
        long = x.prod(), x.prod(0), x.prod(1), x.prod(2), x / x.prod(2, True), x.prod(2).prod(1)
        return *long, repeated, whole.prod(2), whole.prod(1), (whole > -100).prod(2)

    x = (torch.randn(3, 37, 700) / 300).exp() * torch.randn(3, 37, 700).sign()
    whole = torch.randint(-60, 60, (3, 37, 70), dtype=torch.int8) * 2 + 1
    program = tc.compile(tc.from_torch(Lambda(function), x, whole), checked=True, **options)
    wanted = [y.float() if y.is_floating_point() else y for y in function(x.double(), whole)]
    for got, want in zip(program(x, whole), wanted, strict=True):
        tolerance = 2e-4 if want.is_floating_point() else 0
        torch.testing.assert_close(got, want, rtol=tolerance, atol=0)
    text = str(program.dump("lower_to_loops"))
    assert "*=" in text and "*=" in str(tc.parse(text))


@TARGETS
def test_an_axis_may_be_empty(options):
    def function(x):
        sums = x.sum(), x.sum(0), x.sum(2), x.mean(2), x.prod(2), x.logsumexp(2), x.norm(dim=2)
        tests = (x > 1).any(2), (x > -1).all(0), (x > 9).any()
        return *sums, *tests, x.softmax(2), x - x.mean(2, True), x @ x.mT, x.mT @ x

    shapes = [("n", 3, "t")]
    graph = tc.from_torch(Lambda(function), torch.randn(2, 3, 40), shapes=shapes)
    program = tc.compile(graph, checked=True, **options)
    for n, t in [(2, 21), (2, 0), (0, 5), (0, 0), (1, 1), (3, 0)]:
        x = torch.randn(n, 3, t)
        assert_same(program(x), function(x))
    x = torch.randn(2, 3, 0)
    assert tc.compare(program, x).ok
    assert_same(tc.compile(graph.at({"t": 0}), **options)(x), function(x))


@pytest.mark.slow
def test_running_products():
    def function(x):
        return x.cumprod(0), x.cumprod(-1), (x * 3).int().cumprod(1), x[0, 0, 0].cumprod(0)

    x = torch.randn(3, 4, 5)
    program = tc.compile(tc.from_torch(Lambda(function), x, shapes=[("n", 4, "t")]))
    for x in (torch.randn(2, 4, 9), torch.randn(1, 4, 1)):
        assert_same(program(x), function(x))
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 26]>
        one (float[4] x) => (float[4] y) <int64 axis = {0}> {
            y = CumProd<exclusive=1, reverse=1>(x, axis)
        }""")
    assert tc.compile(tc.from_onnx(model))([2, 3, 5, 7]).tolist() == [105, 35, 7, 1]


def test_a_maximum_still_needs_an_element():
    program = tc.compile(graph_of(tc.amax, ("n",)))
    with pytest.raises(tc.InputError, match="hold no elements"):
        program(np.zeros(0))


def test_logsumexp_neither_overflows_nor_loses_infinities(rng):
    x = torch.tensor([[900, 901.5], [-900, -903], [math.inf, 0], [-math.inf] * 2, [math.nan, 1]])
    assert_same(tc.compile(graph_of(lambda x: tc.logsumexp(x, 1), x.shape))(x), x.logsumexp(1))
    x = rng.normal(size=(3, 4, 5))
    check_op(lambda x: tc.logsumexp(x, (0, 2)), lambda x: torch.logsumexp(x, (0, 2)), x)
