"""A second run of a script finds its plans in the disk cache, and `tc.explain()` says so."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import tinyconv as tc
from tests.dynamo.test_backend import compiled
from tests.dynamo.test_symbolic import Classifier
from tests.helpers import assert_close
from tinyconv.compiler import compiling
from tinyconv.dynamo import payoff, tracing


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TINYCONV_CACHE_DIR", str(tmp_path))


def origins():
    return [origin for graph in tc.explain().graphs for origin in graph.plans]


def job(model):
    """Trains and evaluates, with short last batches, and returns all that it has computed."""
    torch.compiler.reset()
    torch.manual_seed(1)
    run, seen = compiled(model), []
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        for size in (4, 3):
            optimiser.zero_grad()
            seen.append(run.train()(torch.randn(size, 3, 6, 6)))
            seen[-1].square().mean().backward()
            optimiser.step()
        with torch.no_grad():
            seen += [run.eval()(torch.randn(size, 3, 6, 6)) for size in (5, 2)]
    return [*seen, *model.state_dict().values()]


def test_a_second_run_records_and_compiles_nothing_and_gives_the_same_bits(monkeypatch):
    model = Classifier()
    cold = job(copy.deepcopy(model))
    assert origins() == ["compiled", "shared", "compiled"]
    assert sum(graph.repacks for graph in tc.explain().graphs) == 1

    monkeypatch.delattr(tracing.Recorder, "finish")
    monkeypatch.delattr(compiling, "prepare")
    warm = job(model)
    assert origins() == ["cached", "shared", "cached"]
    assert all(map(torch.equal, cold, warm))


@pytest.mark.filterwarnings("error:tinyconv")
def test_a_cached_plan_has_gradients_of_the_second_order():
    conv, x = nn.Conv1d(2, 3, 2), torch.randn(3, 2, 5, requires_grad=True)

    def function(x):
        return conv(x).tanh()

    def penalty_gradient(run):
        (slope,) = torch.autograd.grad(run(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), conv.weight)[0]

    compiled(function)(x)
    torch.compiler.reset()
    assert_close(penalty_gradient(compiled(function)), penalty_gradient(function))
    assert origins() == ["cached"]


@torch.no_grad()
def test_graphs_that_differ_a_little_have_plans_of_their_own():
    """The first two functions are closures of one name."""
    x = torch.randn(1, 2, 6, 6)
    pools = [
        partial(pool, x, 2) for pool in (functional.max_pool2d, functional.adaptive_max_pool2d)
    ]
    for function in *pools, lambda: x * 0.0, lambda: x * -0.0, lambda: x * torch.tensor([-0.0]):
        torch.compiler.reset()
        got, want = compiled(lambda: function())(), function()  # noqa: B023
        assert torch.equal(got, want) and torch.equal(got.signbit(), want.signbit())
        assert origins() == ["compiled"]


@torch.no_grad()
def test_a_function_whose_body_the_graph_hides_is_not_cached():
    x = torch.randn(5)
    for gain in (2, 3):
        torch.compiler.reset()
        scale = torch.compiler.allow_in_graph(lambda x: x * gain)  # noqa: B023
        assert_close(compiled(lambda x: scale(x).sin())(x), (x * gain).sin())  # noqa: B023


@torch.no_grad()
def test_explain_says_what_was_compiled_and_what_was_left(monkeypatch):
    assert "No graph" in str(tc.explain())
    monkeypatch.setattr(payoff, "WORTHWHILE_BYTES", 1 << 20)
    conv = nn.Conv1d(2, 3, 2)

    def ranked(x):
        return conv(x).relu().sort()[0].exp()

    def tiny(x):
        return x + 1

    with pytest.warns(UserWarning, match="sort"):
        assert_close(compiled(ranked)(x := torch.randn(1, 2, 5)), ranked(x))
    compiled(tiny)(x)
    explanation = tc.explain()
    first, second = explanation.graphs
    assert (first.programs, first.compiled_ops, second.programs) == (1, 2, 0)
    assert explanation.seconds >= first.seconds > 0
    for words in (
        "Compiled 1 of 2 graphs",
        "ranked (test_caching.py, line ",
        "in torch: sort",
        "1 op in pieces that are too small",
        "in torch as a whole: it has no convolution",
    ):
        assert words in str(explanation)


@torch.no_grad()
def test_a_cached_plan_holds_nothing_as_large_as_a_weight(tmp_path):
    layer, x = nn.Linear(256, 512), torch.randn(1, 256)

    def function(x):
        return functional.linear(x, layer.weight.abs().mul_(2))

    assert_close(compiled(function)(x), function(x))
    assert max(path.stat().st_size for path in tmp_path.rglob("*.entry")) < layer.weight.nbytes / 2
