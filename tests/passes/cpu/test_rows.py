"""Softmax and the norms are one kernel each, which may have several results."""

import numpy as np
import pytest
import torch
from torch import nn

import tinyconv as tc
from tests.cuda.test_rows import FUNCTIONS, ODD_ROWS, SHAPES, several_results
from tests.cuda.test_transposes import new_input
from tests.helpers import assert_close, assert_matches_torch, export_onnx, graph_of
from tinyconv.ir.loops import For, walk
from tinyconv.tools.checking.stages import trace_at

SEVERAL_KERNELS = ("group norm", "pooling", "sum")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_rows_match_torch(name):
    graph = tc.Graph()
    for number, shape in enumerate(SHAPES * 2):
        dtype, layout = ("float64" if number % 3 == 2 else "float32"), ("NCHW", "NHWC")[number % 2]
        graph.output(FUNCTIONS[name](new_input(graph, shape, dtype, layout)))
    program = tc.compile(graph, threads=2, checked=len(name) % 2)
    assert name in SEVERAL_KERNELS or len(program.module.calls) == len(graph.outputs)
    result = tc.compare(program)
    assert result.ok and result.error < 2e-5, result


@pytest.mark.parametrize("checked", [False, True])
def test_rows_of_every_size(checked):
    shapes = [(1, 1), (70, 1), (1, 2), (300, 3), (33, 31), (5, 128), (2, 4096), (2, 33001), (0, 9)]

    def both_ways(*xs):
        return tuple(tc.softmax(x, dim) for x in xs for dim in (0, 1) if x.shape[dim])

    program = tc.compile(graph_of(both_ways, *shapes), threads=2, checked=checked)
    assert len(program.module.calls) == 2 * (len(shapes) - 1)
    result = tc.compare(program)
    assert result.ok and result.error < 2e-5, result


def test_imported_norms_are_one_vectorised_kernel_each():
    model = nn.Sequential(nn.LayerNorm(50), nn.Softmax(1), nn.LayerNorm((5, 50)), nn.LogSoftmax(3))
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    x = torch.randn(2, 8, 5, 50)
    for graph in (tc.from_torch(model.eval(), x), tc.from_onnx(export_onnx(model, (x,)))):
        program = tc.compile(graph)
        assert len(program.module.calls) == len(model)
        assert_close(program(x), model(x).detach())
        loops = (s for k in program.ir("vectorize").kernels for s in walk(k.body))
        assert not [s for s in loops if isinstance(s, For) and s.var.name.endswith(".lane")]


@pytest.mark.parametrize("name", ODD_ROWS)
def test_odd_rows(name):
    assert_matches_torch(graph_of(ODD_ROWS[name], (4, 32)), checked=True)


def test_the_exponentials_of_a_softmax_are_taken_once():
    assert tc.compile(graph_of(tc.softmax, (64, 256))).dump("loops").count("exp(") == 1


@pytest.mark.parametrize("checked", [False, True])
def test_a_kernel_has_several_results(checked, rng):
    program = tc.compile(graph_of(several_results, (3, 20, 37)), checked=checked)
    assert [len(call.results) for call in program.module.calls] == [3, 1]
    assert (result := tc.compare(program)).ok, result
    x = rng.normal(size=(3, 20, 37))
    for stage in ("fuse_rows", "lower_to_loops", "tile"):
        for got, want in zip(program.run_stage(stage, x), program(x), strict=True):
            assert_close(got, want)
    written = {name for name, _ in trace_at(program, "loops", [x.astype("f4")])}
    assert written >= {name for call in program.module.calls for name in call.results}


@pytest.mark.parametrize("shape", [(1, 5_000_001), (3000, 17)])
def test_long_rows_hold_the_bound_on_flat_and_offset_data(shape, rng):
    dim = int(np.argmax(shape))
    graph = graph_of(lambda x: (tc.var(x, dim), tc.softmax(x * 0.01, dim)), shape)
    assert tc.compare(tc.compile(graph, threads=1), 1000 + rng.normal(size=shape)).error < 2e-5


def test_nan_infinity_and_huge_scores_stay_in_their_rows(rng):
    x = rng.normal(size=(6, 77)) * 1e9
    x[1, 76], x[2, 3], x[3], x[4, :70] = np.nan, np.inf, -np.inf, -np.inf
    program = tc.compile(graph_of(lambda x: tc.softmax(x * 0.37), x.shape))
    want = torch.softmax(torch.tensor(x, dtype=torch.float32) * 0.37, -1)
    np.testing.assert_allclose(program(x), want, atol=1e-6)
