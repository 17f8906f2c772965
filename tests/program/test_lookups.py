"""Indexing by an input, and what is made of it: topk and grid_sample."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import tinyconv as tc
from tests.fuzzing.sizes import CUDA
from tests.helpers import Lambda, compile_everything, export_onnx, graph_of, slow_except
from tests.runtime.cpu.test_export import run_c

TARGETS = pytest.mark.parametrize("options", [{}, CUDA], ids=["cpu", "cuda"])


def assert_like_torch(function, *inputs, onnx=False, shapes=None, others=(), **options):
    module = function if isinstance(function, nn.Module) else Lambda(function)
    if onnx:
        graph = tc.from_onnx(export_onnx(module, inputs, opset_version=20))
    else:
        graph = tc.from_torch(module, *inputs, shapes=shapes)
    program = tc.compile(graph, checked=True, **options)
    for given in (inputs, *others):
        with torch.no_grad():
            wanted = torch.utils._pytree.tree_leaves(module(*given))
        results = program.run_flat(*given)
        for got, want in zip(results, wanted, strict=True):
            torch.testing.assert_close(
                torch.tensor(got), want, rtol=1e-5, atol=2e-5, equal_nan=True
            )
    return program


def reads(x, i):
    j = i.flip(0)[:, :1]
    return (
        *(x[i], x[:, i], x[i, :, j], x[:, i, j].relu(), x[1:, ..., i[0, 0]], x[None, i, 1]),
        x.index_select(2, i[0].abs()) * 2,
        x.gather(1, i.abs()[..., None].expand(-1, -1, 7)),
    )


def writes(x, i):
    first, second, third = x.clone(), x.clone(), x.clone()
    first[i[0, :1]] = x[:1] * 2
    second[torch.arange(2), i[:, 0]] = 1.5
    third[x > 0] = -3
    return first, second, third


@TARGETS
def test_indexing_by_an_input(options, rng):
    x, i = torch.randn(4, 5, 37), torch.randint(-3, 4, (2, 3))
    program = assert_like_torch(lambda *xs: (reads(*xs), writes(*xs)), x, i, **options)
    assert options or tc.compare(program, x, i).ok


@pytest.mark.parametrize("function", [reads, writes])
def test_indexing_in_onnx(function, rng):
    assert_like_torch(function, torch.randn(4, 5, 9), torch.randint(0, 4, (2, 3)), onnx=True)


@TARGETS
def test_indices_from_the_padding_of_a_half_that_is_never_read(options, rng):
    def read(x, halves):
        return x[:, functional.pad(halves, (2, 1), value=1)[:, 0].long()]

    assert_like_torch(read, torch.randn(2, 3), torch.randn(4, 5).half(), **options)


def test_of_several_writes_to_a_place_the_last_counts():
    graph = tc.Graph()
    graph.output(tc.assign(np.zeros(4, "float32"), graph.input("i", (3,), "int32"), [1.0, 2, 3]))
    assert tc.compile(graph)([2, -1, 2]).tolist() == [0, 0, 3, 2]


@TARGETS
@pytest.mark.parametrize("shapes", [None, [("n", "t")]], ids=["fixed", "open"])
def test_an_index_out_of_range_is_refused(shapes, options, rng):
    module = nn.Sequential(nn.Embedding(11, 40), nn.Linear(40, 3))
    good = torch.randint(11, (2, 6))
    program = assert_like_torch(module, good, shapes=shapes, **options)
    for bad in (11, -1, 2**40):
        with pytest.raises(tc.InputError, match="out of range, in the layer '0'"):
            program(good.index_fill(1, torch.tensor(5), bad))
    with pytest.raises(tc.InputError, match="out of range"):
        program.run_stage("graph", good + 11)
    torch.testing.assert_close(program(good), module(good))


@pytest.mark.parametrize("size", [2, "n"])
def test_exported_code_reports_an_index_out_of_range(size, tmp_path):
    graph = tc.Graph()
    graph.output(tc.index(np.float32([5, 6, 7]), graph.input("i", (size,), "int32")))
    tc.compile(graph).export(tmp_path)
    call = "model_run(context, " + "2, " * (size == "n")
    source = f"""#include "model.h"
    int main(void) {{
        int32_t good[] = {{2, -3}}, bad[] = {{0, 3}};
        float y[2];
        model_context *context = model_create(1);
        int first = {call}bad, y) == MODEL_BAD_INDEX, second = {call}good, y);
        printf("%d %d %g %g", first, second, y[0], y[1]);
        return 0;
    }}"""
    assert run_c(tmp_path, source) == b"1 0 7 5"


@TARGETS
def test_topk_is_a_stable_sort_with_nan_as_the_largest(options, rng):
    x = torch.randint(-40, 40, (3, 700)).float()
    x[0, [3, 650]], x[1, 9], x[2, 600:] = math.nan, math.inf, -math.inf
    cases = [(x, 5, 1, True), (x, 20, -1, False), (x, 2, 0, False), (x[:, :90], 90, 1, True)]
    cases += [(x[2:, :600].long(), 7, 1, False), (x > 0, 3, 1, True)]
    graph = tc.Graph()
    for number, (given, *how) in enumerate(cases):
        for result in tc.topk(graph.input(f"x{number}", given.shape, given.dtype), *how):
            graph.output(result)
    results = iter(tc.compile(graph, checked=True, **options)(*(case[0] for case in cases)))
    for given, k, dim, largest in cases:
        for want in given.sort(dim=dim, descending=largest, stable=True):
            torch.testing.assert_close(next(results), want.narrow(dim, 0, k), equal_nan=True)


def test_topk_imports(rng):
    x, longer = torch.randn(2, 300), torch.randn(3, 1000)
    assert_like_torch(lambda x: (x.topk(4), x.topk(2, 0, False)), x, onnx=True)
    program = assert_like_torch(
        lambda x: (x.topk(4), x.sort()), x, shapes=[("n", "t")], others=[[longer], [x[:, :4]]]
    )
    with pytest.raises(tc.InputError):
        program(x[:, :3])
    with pytest.raises(tc.GraphError, match="k is 9, but the axis has only 5"):
        graph_of(lambda x: tc.topk(x, 9), (5,))


@pytest.mark.parametrize("route", slow_except(["cpu", "cuda", "onnx", "open"], "cpu"))
@pytest.mark.parametrize("mode", slow_except(["bilinear", "nearest", "bicubic"], "bilinear"))
def test_grid_sample(mode, route, rng):
    def sample(x, grid):
        paddings = "zeros", "border", "reflection"
        return [
            functional.grid_sample(x, grid, mode, p, a) for p in paddings for a in (False, True)
        ]

    inputs = torch.randn(2, 18, 5, 7), torch.randn(2, 3, 9, 2)
    others = [(torch.randn(1, 18, 1, 11), torch.randn(1, 4, 2, 2))] * (route == "open")
    options = {"cuda": CUDA, "open": {"shapes": [("n", 18, "h", "w"), ("n", "a", "b", 2)]}}
    assert_like_torch(
        sample, *inputs, onnx=route == "onnx", others=others, **options.get(route, {})
    )


def test_grid_sample_in_three_dimensions_and_far_outside(rng):
    grid = torch.randn(1, 2, 3, 4, 3)
    grid[0, 0, 0, :2, 0] = torch.tensor([1e20, -1e9])
    assert_like_torch(
        lambda *xs: functional.grid_sample(*xs, align_corners=False),
        torch.randn(1, 2, 3, 4, 5),
        grid,
    )


def test_torch_compile_keeps_torchs_error_for_an_index():
    run = compile_everything(lambda x, i: x[i].relu())
    assert run(torch.tensor([1.0, -2]), torch.tensor([1, 0])).tolist() == [0, 1]
    with pytest.raises(IndexError):
        run(torch.tensor([1.0, -2]), torch.tensor([2, 0]))
