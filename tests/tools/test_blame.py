"""Plants a bug in one place at a time, and checks that `compare` names that place."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import tinyconv as tc
from tests.helpers import export_onnx, graph_of
from tinyconv.codegen.cuda import expressions
from tinyconv.frontends.onnx.importer import CONVERTERS as ONNX_OPS
from tinyconv.frontends.pytorch.aten import CONVERTERS as TORCH_OPS
from tinyconv.ir.expr import Apply
from tinyconv.ir.loops import Store, map_bodies
from tinyconv.passes import pipeline
from tinyconv.passes.loop import memory


@pytest.fixture
def graph(rng):
    def network(x):
        y = tc.relu(tc.conv(x, rng.normal(size=(8, 3, 3, 3)), padding=1, name="first"))
        y = tc.conv(y, rng.normal(size=(8, 8, 3, 3)), padding=((1, 0), (1, 0)), name="second")
        y = tc.conv_transpose(y * 0.01, rng.normal(size=(8, 4, 2, 2)), stride=2, name="third")
        return tc.conv(tc.tanh(y), rng.normal(size=(2, 4, 1, 1)), name="fourth")

    return graph_of(network, (1, 3, 9, 10))


def plant(monkeypatch, name, spoil):
    honest = getattr(pipeline, name)
    monkeypatch.setattr(pipeline, name, lambda *a, **k: spoil(honest(*a, **k)))


def test_a_bug_in_a_graph_pass(graph, monkeypatch):
    def pad_the_wrong_end(rewriter, node):
        if isinstance(node.op, tc.ops.Conv):
            return replace(
                node, op=replace(node.op, padding=tuple(p[::-1] for p in node.op.padding))
            )

    plant(monkeypatch, "canonicalize_padding", lambda net: tc.rewrite(net, pad_the_wrong_end))
    result = tc.compare(program := tc.compile(graph))
    assert (result.blame.stage, result.blame.node) == ("canonicalize_padding", "second")
    assert "first wrong pass: canonicalize_padding\n  first wrong node: second" in str(result)

    got, want = (program.intermediate("second", stage=s) for s in (result.blame.stage, "graph"))
    element = result.blame.element
    assert (element.got, element.want) == (got[element.index], want[element.index])
    assert abs(element.got - element.want) == pytest.approx(abs(got - want).max())
    assert tc.compare(program, blame=False).blame is None


@pytest.mark.parametrize("name", ["tile", "unroll", "peel", "vectorize", "parallelize"])
def test_a_bug_in_a_loop_pass(graph, name, monkeypatch):
    def drop_tanh(statement):
        match statement:
            case Store(value=Apply("tanh", (x,))):
                return replace(statement, value=x)
        return map_bodies(statement, lambda body: tuple(map(drop_tanh, body)))

    plant(monkeypatch, name, lambda k: replace(k, body=tuple(map(drop_tanh, k.body))))
    blame = tc.compare(program := tc.compile(graph, algorithms={"third": "direct"})).blame
    assert (blame.stage, blame.node, blame.layers) == (name, "tanh", ("third", "tanh"))
    assert f"def {blame.kernel}(" in program.dump(kernel="third")
    assert (
        blame.element.want
        == program.intermediate("tanh", stage="fuse_gathers")[blame.element.index]
    )


def test_a_bug_in_the_memory_plan(graph, monkeypatch):
    honest = memory._place_values
    monkeypatch.setattr(memory, "_place_values", lambda module: dict.fromkeys(honest(module), 0))
    assert tc.compare(tc.compile(graph, winograd=False, threads=1)).blame.stage == "plan_memory"


def test_a_bug_in_the_cuda_back_end(graph, monkeypatch):
    honest = expressions.Expressions.value
    monkeypatch.setattr(
        expressions.Expressions, "value", lambda *a: honest(*a).replace("tanh", "sin")
    )
    blame = tc.compare(tc.compile(graph, target="cuda", emulate=True)).blame
    assert (blame.stage, blame.node) == ("cuda", "tanh")


def test_a_small_bug_in_a_users_pass(graph):
    def nudge(network):
        def rule(rewriter, node):
            if node.name == "third.weight":
                return replace(node, op=tc.ops.Constant(node.op.array * 1.001))

        return tc.rewrite(network, rule)

    blame = tc.compare(tc.compile(graph, passes=[lambda network: network, nudge])).blame
    assert (blame.stage, blame.node, blame.layers) == ("nudge", "third.weight", ("third",))


@pytest.mark.parametrize("route", ["torch", "onnx"])
def test_a_bug_in_an_importer(route, monkeypatch, rng):
    model = nn.Sequential(nn.Conv1d(2, 3, 3), nn.Tanh(), nn.Conv1d(3, 2, 3)).eval()
    monkeypatch.setitem(TORCH_OPS, "tanh", TORCH_OPS["sigmoid"])
    monkeypatch.setitem(ONNX_OPS, "Tanh", ONNX_OPS["Sigmoid"])
    x = torch.randn(1, 2, 9)
    graph = tc.from_torch(model, x) if route == "torch" else tc.from_onnx(export_onnx(model, (x,)))
    blame = tc.compare(tc.compile(graph)).blame
    assert (blame.stage, blame.node) == ("import", "1" if route == "torch" else "/1/Tanh")


def test_another_reference_blames_no_pass():
    result = tc.compare(tc.compile(graph_of(tc.relu, (3,))), [1, -5, -2], reference=torch.abs)
    assert result.blame.stage == "reference" and "[1] is 0, not 5" in str(result)
