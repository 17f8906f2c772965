"""Worked examples, and shapes that have broken other engines. Each case names its source."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import tinyconv as tc
from tests.helpers import ALGORITHMS, LAYOUTS, graph_of, small_integers


def cases(file):
    lines = (Path(__file__).parent / "cases" / file).read_text().splitlines()
    return [
        pytest.param(case, algorithm, id=f"{case['id']}-{algorithm}")
        for case in map(json.loads, lines)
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


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("case", "algorithm"), cases("reported.jsonl"))
def test_reported_fault(case, algorithm, layout, rng):
    module = torch_module(case)
    for parameter in module.parameters():
        parameter.copy_(torch.from_numpy(small_integers(rng, parameter.shape)))
    x = small_integers(rng, case["x"])
    own = "padding_mode" if case["op"] == "conv" else "output_padding"
    options = {key: case[key] for key in ("stride", "padding", "dilation", "groups", own)}

    def build(edge):
        graph = tc.Graph()
        array = np.moveaxis(x, 1, -1) if edge == "NHWC" else x
        value = graph.input("x", array.shape, layout=edge)
        op = getattr(tc, case["op"])
        graph.output(
            op(value, module.weight, module.bias, **options, algorithm=algorithm), layout=edge
        )
        return graph, array

    # The edges take the layout too: with one layer there is nothing in between.
    edge = layout if len(case["x"]) == len(case["w"]) else "NCHW"
    if case["expect"] == "error":
        with pytest.raises(tc.GraphError):
            build(edge)
        return
    graph, array = build(edge)
    got = tc.compile(graph, layout=layout, checked=True)(array)
    want = module(torch.from_numpy(x).double()).numpy()
    np.testing.assert_array_equal(got, np.moveaxis(want, 1, -1) if edge == "NHWC" else want)
