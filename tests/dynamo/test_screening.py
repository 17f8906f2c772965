"""Which frames Dynamo is kept from tracing, and that nothing else about it changes."""

import copy
import functools
import operator
import pickle
import sys
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import tinyconv as tc
from tinyconv.dynamo import payoff, screening

this_module = sys.modules[__name__]
CONV = nn.Conv1d(2, 2, 1)
WEIGHT = CONV.weight
REBOUND = torch.neg


@pytest.fixture(autouse=True)
def traced(programs, monkeypatch):
    """The names of the calls in each graph that reaches the backend. All are left to torch."""
    graphs = []

    def note(module):
        calls = [node.target for node in module.graph.nodes if node.op.startswith("call")]
        graphs.append(" ".join(getattr(target, "__name__", target) for target in calls))
        return "it is a test"

    monkeypatch.setattr(payoff, "WORTHWHILE_BYTES", 1 << 16)
    monkeypatch.setattr(payoff, "why_not_worthwhile", note)
    return graphs


def apply(function, x):
    return function(x).sin()


def convolve(x):
    return functional.conv1d(x, WEIGHT)


def rebound(x):
    return REBOUND(x).cos()


def call_apart(function, *arguments):
    """Gives the function a frame of its own, since Dynamo cannot resume inside a loop."""
    for _ in range(1):
        torch._dynamo.graph_break()
    return function(*arguments)


def broken(function, *arguments):
    return call_apart(function, *arguments[:-1], arguments[-1].abs())


def agrees(fast, *arguments):
    assert_close(fast(*arguments), broken(*arguments))


class Holder:
    def __init__(self, held):
        self.held = held

    def __call__(self, x):
        return self.held(x)


class Product:
    def __call__(self, x):
        return x @ x


class Plain(nn.Module):
    def forward(self, x):
        return functional.interpolate(x, scale_factor=2, mode="linear").clamp(0, 1)


def is_left(function, *arguments):
    variables = dict(enumerate(arguments))
    return bool(screening._guard_if_idle(function.__code__, function.__globals__, variables))


LEADS_TO_A_LAYER = {
    "module": CONV,
    "nested module": nn.Sequential(nn.ReLU(), nn.Sequential(nn.Linear(2, 2))),
    "recurrent": nn.GRU(2, 2),
    "attention": nn.MultiheadAttention(2, 1),
    "bound method": CONV.forward,
    "built-in": functional.conv2d,
    "method": torch.Tensor.mm,
    "operator": operator.matmul,
    "op": torch.ops.aten.mm.default,
    "partial": functools.partial(functional.linear, weight=WEIGHT),
    "function": convolve,
    "callee": lambda x: convolve(x),
    "global": lambda x: CONV(x),
    "global of a module": lambda x: this_module.CONV(x),
    "closure": (lambda layer: lambda x: layer(x))(CONV),
    "default": lambda x, layer=CONV: layer(x),
    "decorated": torch.no_grad()(convolve),
    "cached": functools.cache(convolve),
    "comprehension": lambda xs: [x @ x for x in xs],
    "containers": {"a": [(CONV,)]},
    "attribute": Holder(CONV),
    "namespace": types.SimpleNamespace(layer=CONV),
    "class": Product,
    "base class": type("Derived", (Product,), {})(),
    "weak reference": weakref.ref(CONV),
    "large tensor": [torch.randn(1 << 12)],
    "too many values": list(range(1000)),
}


def test_the_search_finds_a_layer_by_any_route():
    assert [name for name, x in LEADS_TO_A_LAYER.items() if is_left(apply, x)] == []
    assert not is_left(convolve) and not is_left(lambda x, name: getattr(functional, name)(x))
    assert not is_left(lambda: weakref.proxy(CONV)) and not is_left(apply, weakref.proxy(CONV))


def test_the_search_finds_nothing_in_other_values():
    cycle = [torch.randn(4).to_sparse()]
    cycle.append(cycle)
    values = torch.relu, functional.max_pool2d, Plain(), nn.BatchNorm1d(2), Holder(rebound), cycle
    assert [x for x in values if not is_left(apply, x)] == []


def test_a_frame_is_traced_only_for_the_calls_that_need_it(traced):
    fast, x = torch.compile(broken, backend="tinyconv"), torch.randn(1, 2, 3)
    for function in torch.neg, Plain():
        agrees(fast, apply, function, x)
    assert set(traced) == {"abs"}
    assert "no large tensor:\n" in str(tc.explain()) and "\n    apply (test_" in str(tc.explain())
    agrees(fast, apply, CONV, x)
    assert traced[-1] == "conv1d sin"
    agrees(fast, apply, torch.neg, torch.randn(1 << 12))
    assert traced[-1] == "neg sin"


def test_an_object_that_refuses_to_be_searched_is_left_to_dynamo(traced):
    class Odd:
        @property
        def __class__(self):
            raise LookupError

    def ignore(unused, x):
        return x + 1

    fast = torch.compile(broken, backend="tinyconv")
    for held in None, Odd():
        agrees(fast, ignore, Holder(held), torch.randn(3))
    assert traced == ["abs", "add"]


def test_a_global_that_becomes_a_layer_is_noticed(traced, monkeypatch):
    fast, x = torch.compile(broken, backend="tinyconv"), torch.randn(1, 2, 3)
    agrees(fast, rebound, x)
    monkeypatch.setattr(this_module, "REBOUND", CONV)
    agrees(fast, rebound, x)
    assert traced == ["abs", "conv1d cos"]


def test_other_backends_and_a_reset_find_dynamo_as_it_was(traced):
    x, seen = torch.randn(3), []
    agrees(torch.compile(broken, backend="tinyconv"), rebound, x)
    agrees(torch.compile(broken, backend=lambda graph, _: seen.append(graph) or graph), rebound, x)
    assert (len(traced), len(seen)) == (1, 2)
    torch.compiler.reset()
    assert_close(torch.compile(rebound, backend="tinyconv")(x), rebound(x))
    assert traced == ["abs", "neg cos"]


@pytest.mark.parametrize(
    "stance", [{"stance": "fail_on_recompile"}, {"skip_guard_eval_unsafe": True}], ids=str
)
def test_a_frame_that_is_left_does_not_count_as_a_recompilation(stance):
    fast, x = torch.compile(broken, backend="tinyconv"), torch.randn(3)
    agrees(fast, rebound, x)
    with torch.compiler.set_stance(**stance):
        agrees(fast, rebound, x)


def test_the_compiled_function_itself_is_always_traced(traced):
    fast = torch.compile(rebound, backend="tinyconv")
    for x in torch.randn(3), torch.randn(3, 2):
        assert_close(fast(x), rebound(x))
    assert traced == ["neg cos"] * 2


def test_a_function_that_is_disabled_without_its_callees_stays_so(traced):
    disabled = torch.compiler.disable(apply, recursive=False)
    agrees(torch.compile(broken, backend="tinyconv"), disabled, convolve, torch.randn(1, 2, 3))
    assert traced == ["abs", "conv1d"]


def test_everything_is_traced_on_request(programs):
    fast = torch.compile(broken, backend="tinyconv", options={"everything": True})
    agrees(fast, rebound, torch.randn(3))
    assert len(programs) == 2


def test_a_compiled_module_can_still_be_copied():
    fast, x = torch.compile(Plain(), backend="tinyconv"), torch.randn(1, 2, 3)
    y = fast(x)
    for other in copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)):
        assert_close(other(x), y)
