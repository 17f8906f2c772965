"""Worked examples, and shapes that have broken other engines. Each case names its source."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import tinyconv as tc
from tests.helpers import ALGORITHMS, LAYOUTS, graph_of, small_integers


def read_cases(file):
    return list(map(json.loads, (Path(__file__).parent / "cases" / file).read_text().splitlines()))


def cases(file):
    return [
        pytest.param(case, algorithm, id=f"{case['id']}-{algorithm}")
        for case in read_cases(file)
        for op, algorithm in ALGORITHMS
        if op == case["op"]
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("case", "algorithm"), cases("worked.jsonl"))
def test_worked_example(case, algorithm, layout):
    options = {"stride": case["stride"], "padding": case["padding"], "algorithm": algorithm}
    op = getattr(tc, case["op"])
    graph = graph_of(lambda x: op(x, case["w"], **options), np.shape(case["x"]))
    program = tc.compile(graph, layout=layout)
    for stage in program.stages:
        np.testing.assert_array_equal(program.run_stage(stage, case["x"]), case["y"], stage)


def torch_module(case):
    first, second, *kernel = case["w"]
    options = {key: case[key] for key in ("stride", "padding", "dilation", "groups", "bias")}
    if case["op"] == "conv":
        module = getattr(torch.nn, f"Conv{len(kernel)}d")
        channels, options["padding_mode"] = (second * case["groups"], first), case["padding_mode"]
    else:
        module = getattr(torch.nn, f"ConvTranspose{len(kernel)}d")
        channels = first, second * case["groups"]
        options["output_padding"] = case["output_padding"]
    return module(*channels, kernel, **options).double().requires_grad_(False)


def add_reported(graph, case, algorithm, layout, rng):
    """Add the case to `graph`, with small integers for weights; gives its input and its result."""
    module = torch_module(case)
    for parameter in module.parameters():
        parameter.copy_(torch.from_numpy(small_integers(rng, parameter.shape)))
    x = small_integers(rng, case["x"])
    own = "padding_mode" if case["op"] == "conv" else "output_padding"
    options = {key: case[key] for key in ("stride", "padding", "dilation", "groups", own)}

    # The edges take the layout too: with one layer there is nothing in between.
    edge = layout if len(case["x"]) == len(case["w"]) else "NCHW"

    def stored(array):
        return np.moveaxis(array, 1, -1) if edge == "NHWC" else array

    value = graph.input(f"x{len(graph.inputs)}", stored(x).shape, layout=edge)
    op = getattr(tc, case["op"])
    graph.output(op(value, module.weight, module.bias, **options, algorithm=algorithm), layout=edge)
    with warnings.catch_warnings(action="ignore"):  # torch finds some "same" padding costly
        return stored(x), stored(module(torch.from_numpy(x).double()).numpy())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("case", "algorithm"), cases("reported.jsonl"))
def test_reported_fault(case, algorithm, layout, rng):
    graph = tc.Graph()
    if case["expect"] == "error":
        with pytest.raises(tc.GraphError):
            add_reported(graph, case, algorithm, layout, rng)
        return
    x, want = add_reported(graph, case, algorithm, layout, rng)
    np.testing.assert_array_equal(tc.compile(graph, layout=layout, checked=True)(x), want)
