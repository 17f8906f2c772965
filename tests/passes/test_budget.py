"""The budget for what Winograd's algorithm adds to a network's weights."""

import numpy as np
import pytest
import torch

import tinyconv as tc
from tests.helpers import assert_close
from tinyconv.ir import ops
from tinyconv.ir.graph import Network, Output, make_node
from tinyconv.ir.types import TensorType
from tinyconv.passes import budget
from tinyconv.passes.candidates import site_of, weight_growth
from tinyconv.passes.choice import choose_algorithms

MIB = 1 << 20


@pytest.fixture(scope="module")
def layer():
    """Gives a 3x3 convolution's op, and the setting in which it was planned."""
    g = tc.Graph()
    g.output(y := tc.conv(g.input("x", (1, 1, 3, 3)), np.ones((1, 1, 3, 3)), padding=1))
    return y.node.op, tc.compile(g, arch="x86-64-v3", threads=2).setting


def growth_of_chain(length, layer):
    """Plans layers of 9 MiB each, whose weights take no memory, and sums what they would add."""
    op, setting = layer
    weight = ops.Constant(np.broadcast_to(np.float32(0), (512, 512, 3, 3)), is_parameter=True)
    nodes = [make_node("x", ops.Input(TensorType.plain((1, 512, 28, 28), "float32")), [])]
    for n in range(length):
        x, w = nodes[-1], make_node(f"w{n}", weight, [])
        nodes += [w, make_node(f"y{n}", op, [x, w])]
    network = Network(tuple(nodes), (Output("y", nodes[-1].name, nodes[-1].type.layout),))
    planned = choose_algorithms(network, ops.Conv, setting)
    return [weight_growth(n.op, site_of(planned, n)) for n in planned.nodes[2::2]]


def test_only_large_networks_are_held_back(layer):
    assert all(growth_of_chain(20, layer))
    assert 400 * MIB < sum(growth_of_chain(60, layer)) <= (1024 - 60 * 9) * MIB
    assert sum(growth_of_chain(114, layer)) <= 114 * 9 * MIB / 16


def test_the_budget_goes_to_the_layers_that_gain_most(monkeypatch, rng):
    weights = {
        name: rng.normal(size=(32, 32, 3, 3)).astype("f4") for name in ("few", "many", "asked")
    }
    shapes = {"few": (1, 32, 24, 24), "many": (1, 32, 64, 64), "asked": (1, 32, 24, 24)}
    g = tc.Graph()
    for name, weight in weights.items():
        g.output(tc.conv(g.input(f"{name}_x", shapes[name]), weight, padding=1, name=name))
    # There is room for the 36 weights that F(4x4, 3x3) makes of each 9, in one layer.
    monkeypatch.setattr(budget, "FREE_UP_TO", (3 + 4) * weights["few"].nbytes)
    program = tc.compile(g, algorithms={"asked": "winograd"}, threads=1)
    choices = {c.layer: c for kernel in program.profile(seconds=0).kernels for c in kernel.choices}
    assert choices["few"].algorithm == "direct"
    assert any("budget" in reason for reason in choices["few"].rivals.values())
    assert "winograd" in choices["many"].algorithm and "winograd" in choices["asked"].algorithm
    inputs = [torch.randn(shape) for shape in shapes.values()]
    for got, x, weight in zip(program(*inputs), inputs, weights.values(), strict=True):
        assert_close(got, torch.conv2d(x, torch.tensor(weight), padding=1))
