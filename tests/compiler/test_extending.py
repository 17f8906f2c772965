"""Ops, converters and later passes of the user's own."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch.nn import functional

import tinyconv as tc
from tests.helpers import Lambda, assert_close, assert_matches_torch, graph_of, relu_conv


@dataclass(frozen=True)
class Correlation(tc.Op):
    """The axes of its sum have the names of the result's, and one that is no identifier."""

    dilation: int = 1

    def shape(self, x, weight):
        return x[0], weight[0], x[2]

    def formula(self, axes, x, weight):
        n, o, w = axes
        c, k = tc.Axis("c", weight.shape[1]), tc.Axis('k"; //', weight.shape[2])
        element = tc.formula.padded(x[n, c, w + self.dilation * (k - 1)])
        return tc.Formula(axes, element * weight[o, c, k], (c, k), "add")


class Snake(tc.Op):
    def __init__(self, rate):
        self.rate = rate

    def formula(self, axes, x):
        return x[axes] + tc.formula.sin(self.rate * x[axes]) / self.rate


def both(x, weight):
    return tc.apply(Snake(2.0), tc.apply(Correlation(2), x, weight))


@pytest.mark.parametrize("target", [{}, {"target": "cuda", "emulate": True}])
@pytest.mark.parametrize("width", [9, "w"])
def test_own_ops_fuse_run_and_differentiate(target, width):
    graph = graph_of(both, (2, 3, width), (3, 3, 3))
    x, weight, dy = (torch.randn(s, dtype=torch.float64) for s in [(2, 3, 9), (3, 3, 3), (2, 3, 9)])
    with torch.enable_grad():
        y = functional.conv1d(x.requires_grad_(), weight.requires_grad_(), padding=2, dilation=2)
        wanted = torch.autograd.grad(y := y + torch.sin(2 * y) / 2, (x, weight), dy)
    program = assert_matches_torch(graph, **target)
    assert_close(program(x.detach(), weight.detach()), y.detach())
    assert program.module.calls[-1].layers == ("correlation", "snake")
    backward = assert_matches_torch(tc.grad(graph), **target)
    for got, want in zip(backward(x.detach(), weight.detach(), dy), wanted, strict=True):
        assert_close(got, want)


@dataclass(frozen=True)
class Differences(tc.Op):
    """Reduces `x[i, c, k] - other[j, c, k]` over c and k."""

    combine: str

    def shape(self, x, other):
        return x[0], other[0]

    def formula(self, axes, x, other):
        (i, j), c, k = axes, tc.Axis("c", x.shape[1]), tc.Axis("k", x.shape[2])
        return tc.Formula(axes, x[i, c, k] - other[j, c, k], (c, k), self.combine)


@pytest.mark.parametrize("target", [{}, {"target": "cuda", "emulate": True}])
@pytest.mark.parametrize("terms", [(0, 3), (40, 0), (0, 0)])
def test_a_reduction_with_no_terms_gives_its_identity(target, terms, rng):
    def build(x, other, shift):
        return tuple(tc.apply(Differences(how), x, other) + shift for how in ("add", "max"))

    arrays = np.empty((5, *terms)), np.empty((33, *terms)), rng.normal(size=(5, 33))
    total, largest = tc.compile(graph_of(build, *(x.shape for x in arrays)), **target)(*arrays)
    assert_close(total, arrays[-1])
    assert (largest == -np.inf).all()


class Projection(tc.Op):
    def shape(self, x, weight):
        return x[0], weight[0]

    def formula(self, axes, x, weight):
        (i, j), k = axes, tc.Axis("k", x.shape[1])
        return tc.Formula(axes, x[i, k] * weight[j, k], (k,), "add")


@pytest.mark.parametrize("transform", [lambda graph: graph, tc.grad], ids=["forward", "gradient"])
def test_compare_knows_that_an_own_product_takes_a_narrow_precision(transform):
    graph = transform(graph_of(lambda *x: tc.apply(Projection(), *x), (128, 64), (96, 64)))
    program = tc.compile(graph, target="cuda", emulate=True, precision="float16")
    assert "round_float16" in str(program.dump("lower_reductions"))
    comparison = tc.compare(program)
    assert comparison.ok and "ignored" not in str(comparison)


def test_compare_says_that_it_takes_an_own_formula_on_trust():
    program = tc.compile(graph_of(lambda x: tc.apply(Snake(2.0), x), (3, 4)))
    assert "snake is compared with its own formula" in str(tc.compare(program))
    checked = tc.compare(program, reference=lambda x: x + torch.sin(2 * x) / 2)
    assert checked.ok and not checked.notes


def test_own_ops_count_pickle_and_take_a_schedule():
    graph = graph_of(both, (2, 3, 9), (4, 3, 3))
    assert tc.summary(graph).multiply_adds == 2 * 4 * 9 * 3 * 3
    program = assert_matches_torch(graph, schedules={"correlation": lambda s: s.vectorize("w")})
    inputs = program.sample_inputs()
    assert (pickle.loads(pickle.dumps(program))(*inputs) == program(*inputs)).all()
    graph = graph_of(lambda x, w: tc.apply(Correlation(2), x, w), (2, 3, 9), (4, 3, 3))
    assert str(tc.parse(str(graph))) == str(graph) and "dilation=2" in str(graph)


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        (lambda self, axes, x: x[axes[0] + 1], "outside the shape"),
        (lambda self, axes, x: 3, r"return a tc\.Formula"),
        (tc.Op.formula, "a formula"),
    ],
)
def test_a_bad_op_is_refused_as_it_is_added(formula, reason):
    with pytest.raises(tc.GraphError, match=reason):
        graph_of(lambda x: tc.apply(type("Bad", (tc.Op,), {"formula": formula})(), x), (4,))


@pytest.mark.parametrize("name", ["gelu", "aten::gelu", torch.ops.aten.gelu.default])
def test_a_converter_replaces_a_built_in_one(name):
    x = torch.randn(2, 5)
    graph = tc.from_torch(Lambda(functional.gelu), x, converters={name: tc.tanh})
    assert_close(tc.compile(graph)(x), x.tanh())
    assert_matches_torch(tc.from_torch(Lambda(functional.gelu), x))


def test_an_idle_converter_is_reported():
    with pytest.warns(UserWarning, match="gleu"):
        tc.from_torch(Lambda(functional.gelu), torch.randn(2), converters={"gleu": tc.tanh})


@pytest.mark.parametrize("name", ["Shift", "ours.Shift"])
def test_an_onnx_converter_gets_inputs_and_attributes(name):
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, [3]) for n in "xy")
    by, data = np.random.default_rng(0).normal(size=(2, 3)).astype("float32")
    node = helper.make_node("Shift", ["x", "by"], ["y"], domain="ours", scale=2.5)
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("ours", 1)]
    graph = helper.make_graph([node], "g", [x], [y], [numpy_helper.from_array(by, "by")])
    model = helper.make_model(graph, opset_imports=opsets)
    graph = tc.from_onnx(model, converters={name: lambda x, by, scale: x * scale + by})
    assert_close(assert_matches_torch(graph)(data), data * 2.5 + by)


def layer():
    return graph_of(lambda x: relu_conv(np.random.default_rng(0), x, 8, 3), (1, 4, 7, 7))


@pytest.mark.parametrize("stage", ["lower_conv", "tile", "loops"])
def test_a_pass_runs_after_its_stage_and_is_blamed(stage):
    def lowest(ir):
        return tc.parse(str(ir).replace("max(", "min(").replace("relu(", "abs("), constants=ir)

    program = tc.compile(layer(), passes={stage: lowest})
    before = "plan_memory" if stage == "loops" else stage
    assert program.stages[program.stages.index(before) + 1] == "lowest"
    assert tc.compare(program).blame.stage == "lowest"
    with pytest.raises(tc.UnsupportedError, match="pickled"):
        pickle.dumps(program)


def test_a_later_pass_is_verified():
    with pytest.raises(tc.CompilerError, match="NoneType, not a Module"):
        tc.compile(layer(), passes={"tile": lambda module: None})
    with pytest.raises(tc.GraphError, match="tiling"):
        tc.compile(layer(), passes={"tiling": lambda module: module})
