"""Each row of the table of math functions, through all that is read from it, against torch."""

import math

import numpy as np
import onnx.parser
import pytest
import torch

import tinyconv as tc
from tests.helpers import Lambda, assert_close, graph_of
from tinyconv.ir.scalar_functions import MATH_FUNCTIONS

TARGETS = pytest.mark.parametrize("options", [{}, {"target": "cuda", "emulate": True}], ids=str)
EXPANDED = [name for name, function in MATH_FUNCTIONS.items() if function.expansion]
EDGES = [0.0, -0.0, 1e-30, -1e-30, 1e-6, -3e-4, 0.5, -0.999, 1, -1, -1.5, 7, 6e4]
EDGES += [math.inf, -math.inf, math.nan]


def operands_of(name, x):
    return [x + 1 if name == "acosh" else x, 1 - x][: MATH_FUNCTIONS[name].arity]


def every_function(x, library):
    return tuple(getattr(library, name)(*operands_of(name, x)) for name in MATH_FUNCTIONS)


@TARGETS
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_expansions_at_their_edges(dtype, options):
    def function(x, library=tc):
        rows = ((getattr(library, name), MATH_FUNCTIONS[name].arity) for name in EXPANDED)
        return tuple(f(x) if arity == 1 else f(x[:, None], x) for f, arity in rows)

    x = torch.tensor(EDGES, dtype=getattr(torch, dtype))
    program = tc.compile(graph_of(lambda x: (*function(x), x), x.shape, dtype=dtype), **options)
    for got, want in zip(program(x), function(x.double(), torch), strict=False):
        want = want.to(x.dtype)
        rtol = 2 * torch.finfo(x.dtype).eps
        torch.testing.assert_close(got, want, rtol=rtol, atol=0, equal_nan=True)
        assert torch.equal(got.signbit()[want == 0], want.signbit()[want == 0])


@TARGETS
def test_from_torch_through_text(options):
    x = torch.rand(3, 21) * 0.9 + 0.05
    graph = tc.from_torch(Lambda(lambda x: every_function(x, torch)), x)
    assert {node.op.label for node in graph.network.nodes} >= set(MATH_FUNCTIONS)
    program = tc.compile(tc.parse(str(graph)), **options)
    wanted = every_function(x.double(), torch)
    for results in (program(x), program.run_stage("fold_constants", x)):
        for got, want in zip(results, wanted, strict=True):
            assert_close(got, want)
    assert tc.compare(program, x).ok


@TARGETS
def test_gradients(options):
    x = (torch.rand(3, 21, dtype=torch.float64) * 0.9 + 0.05).requires_grad_()
    graph = graph_of(lambda x: tc.stack(every_function(x, tc)), x.shape, dtype="float64")
    y = torch.stack(every_function(x, torch))
    dy = torch.randn_like(y)
    got = tc.compile(tc.grad(graph), **options)(x.detach(), dy)
    assert_close(got[-1] if isinstance(got, tuple) else got, torch.autograd.grad(y, x, dy)[0])


def test_in_a_formula():
    class Total(tc.Op):
        def formula(self, axes, x):
            first, *others = every_function(x[axes], tc.formula)
            return sum(others, first)

    x = torch.rand(3, 21) * 0.9 + 0.05
    program = tc.compile(graph_of(lambda x: tc.apply(Total(), x), x.shape))
    assert_close(program(x), sum(every_function(x.double(), torch)))
    assert tc.compare(program, x).ok
    assert "log1p" in dir(tc.formula) and not hasattr(tc.formula, "shift_right")


@pytest.mark.parametrize("name", [name for name, row in MATH_FUNCTIONS.items() if row.onnx])
def test_from_onnx(name, rng):
    inputs = ", ".join(["x"] * MATH_FUNCTIONS[name].arity)
    opset = max(onnx.defs.get_schema(MATH_FUNCTIONS[name].onnx).since_version, 17)
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : {opset}]>
        one (float[9] x) => (float[9] y) {{ y = {MATH_FUNCTIONS[name].onnx}({inputs}) }}""")
    x = rng.uniform(0.05, 0.95, 9).astype(np.float32)
    x += name == "acosh"
    assert_close(tc.compile(tc.from_onnx(model))(x), getattr(torch, name)(torch.tensor(x).double()))
