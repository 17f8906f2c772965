"""Tests how a joint graph with dynamic sizes is cut into its forward and backward halves."""

import numpy as np
import torch
from torch.nn import functional as F

import tinyconv as tc
from tinyconv.compiler.options import Options
from tinyconv.frontends.pytorch.aten.layers import _training_batch_norm
from tinyconv.ir.sizes import Symbol
from tinyconv.passes.gradients import differentiate, prepared
from tinyconv.passes.gradients.saving import as_input, backward_half, choose_saved, heavy_last
from tinyconv.passes.graph.rewriter import eliminate_dead_code


def halves(sizes):
    """Returns the names of the saved values, and the parts of the backward half."""
    n, h = sizes["n"], sizes["h"]
    graph = tc.Graph()
    graph.input("sizes", (n, h, 0))
    y = graph.input("x", (n, 256, (h + 1) // 2, 2))
    for name in "v", "w":
        y = tc.conv(y, graph.input(name, (256, 256, 3, 3)), padding=1, name=f"by_{name}")
        y = tc.relu(_training_batch_norm(y, None, None, 0, 1, True, 0.1, 1e-5)[0], name=f"{name}+")
    graph.output(y)
    network = prepared(graph.network)
    joint = eliminate_dead_code(differentiate(network, network.outputs, ["x", "v", "w"]))
    cotangents = [joint.inputs[-1].name]
    names = choose_saved(joint, cotangents)
    saved = [as_input(joint[name], joint[name].type.layout) for name in ("sizes", *names)]
    backward = backward_half(joint, cotangents, saved)
    return names, heavy_last(backward, Options().resolve().target)


def test_dynamic_sizes_are_cut_as_their_hints_are():
    hints = {"n": 8, "h": 3}
    saved, parts = halves({name: Symbol(name, hint).size for name, hint in hints.items()})
    static_saved, static_parts = halves(hints)
    assert saved == static_saved and "by_v" in saved and "v+" not in saved
    assert [part.outputs for part in parts] == [part.outputs for part in static_parts]
    assert [part.inputs[0].name for part in parts] == ["sizes", "sizes"]


def test_running_statistics_at_dynamic_sizes():
    graph = tc.Graph()
    x, mean, variance = graph.input("x", ("n", 3, "w")), graph.input("m", 3), graph.input("v", 3)
    for value in _training_batch_norm(x, None, None, mean, variance, True, 0.1, 1e-5)[3:]:
        graph.output(value)
    program = tc.compile(graph)
    torch.manual_seed(0)
    for shape in (2, 3, 1), (5, 3, 7):
        x, mean, variance = torch.randn(shape), torch.randn(3), torch.rand(3)
        results = program(x, mean, variance)
        F.batch_norm(x, mean, variance, training=True)
        np.testing.assert_allclose(results, [mean, variance], rtol=1e-5, atol=1e-6)
