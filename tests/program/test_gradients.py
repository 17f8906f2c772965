"""`tc.grad`, which `compare` holds against torch.autograd."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import tinyconv as tc
from tests.helpers import Lambda, assert_close, assert_matches_torch, graph_of, labels, slow_except
from tinyconv.ir.formula import Formula
from tinyconv.ir.frozen import frozen

IMAGE, ROWS = (2, 5, 7, 6), (2, 5, 9)
EMULATED = {"target": "cuda", "arch": "sm_80", "emulate": True}
UNARY = (
    "abs cos elu erf exp expm1 gelu hardsigmoid hardswish leaky_relu mish neg relu sigmoid silu "
    "sin softplus tanh floor softmax log_softmax var std vector_norm amax amin mean"
)
OPS = {
    "unary": (lambda x: tuple(getattr(tc, name)(x * 2) for name in UNARY.split()), ROWS),
    "positive": (
        lambda x, y: tuple(
            f(x * x + 1)
            for f in (
                tc.log,
                tc.log1p,
                tc.rsqrt,
                lambda z: z**y,
                lambda z: y / z,
                lambda z: y % z,
                lambda z: z**-3,
            )
        ),
        ROWS,
        (9,),
    ),
    "choices": (
        lambda x, y: tc.where(x > y, tc.maximum(x * 2, y), tc.clip(y * x, -1, 0.5)),
        ROWS,
        (5, 1),
    ),
    "movement": (
        lambda x, y: tc.concat([tc.flip(x, 1)[:, ::2], tc.expand(y, (2, 2, 9))], 1)[..., [0, 3, 3]],
        ROWS,
        (9,),
    ),
    "shuffle": (lambda x: tc.pixel_shuffle(x[:, :4], 2), IMAGE),
    "pads": (
        lambda x: tuple(
            tc.pad(x, (2, -1, 0, 3), mode)
            for mode in ("constant", "reflect", "replicate", "circular")
        ),
        IMAGE,
    ),
    "pools": (
        lambda x: (
            tc.max_pool(x, 3, 2, 1),
            tc.avg_pool(x, 3, 2, 1, True, False),
            tc.adaptive_max_pool(x, (3, 4)),
        ),
        IMAGE,
    ),
    "resize": (
        lambda x: tuple(
            tc.interpolate(x, (9, 4), mode=mode) for mode in ("nearest", "linear", "cubic")
        ),
        IMAGE,
    ),
    "products": (
        lambda x, w, b: tc.linear(x, w, b) @ tc.transpose(x, 1, 2)[:1, :4],
        ROWS,
        (4, 9),
        (4,),
    ),
    "norms": (
        lambda x, m, w, b: tc.group_norm(
            tc.batch_norm(tc.prelu(x, w), m, m * m + 1, w, b), 1, w, b
        ),
        IMAGE,
        *[(5,)] * 3,
    ),
    "attention": (
        lambda q, k: tc.scaled_dot_product_attention(q, k, k, is_causal=True),
        ROWS,
        ROWS,
    ),
    "lookups": (lambda x, grid: (tc.grid_sample(x, grid), tc.topk(x, 2)[0]), IMAGE, (2, 3, 3, 2)),
    "cumsum": (lambda x: tc.cumsum(x, 1), ROWS),
    "lstm": (
        lambda x, a, b, c, h: tc.lstm(x, a, b, c, c, h0=h, c0=h * 2),
        ROWS,
        (16, 9),
        (16, 4),
        (16,),
        (2, 4),
    ),
    "gru": (lambda x, a, b, c: tc.gru(x, a, b, c, c, reverse=True), ROWS, (12, 9), (12, 4), (12,)),
}


@pytest.mark.parametrize("name", OPS)
def test_each_op(name):
    assert_matches_torch(tc.grad(graph_of(*OPS[name])), checked=True)


@pytest.mark.parametrize("name", slow_except(OPS, "pools"))
def test_each_op_on_a_gpu(name):
    assert_matches_torch(tc.grad(graph_of(*OPS[name])), **EMULATED)


@pytest.mark.parametrize("name", slow_except(OPS, "norms"))
def test_each_op_twice(name):
    assert_matches_torch(tc.grad(tc.grad(graph_of(*OPS[name], dtype="float64"))))


@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((4, 16, 32, 32), (24, 16, 3, 3), {"padding": 1}),
        ((2, 16, 17, 12), (24, 8, 4, 5), {"stride": 2, "groups": 2}),
        ((2, 16, 300), (16, 16, 5), {"dilation": 3, "padding": "same", "padding_mode": "reflect"}),
    ],
)
def test_winograd_serves_both_gradients(x, weight, options):
    graph = graph_of(lambda x, w: tc.conv(x, w, algorithm="winograd", **options), x, weight)
    found = labels(assert_matches_torch(tc.grad(graph), checked=True), "lower_conv")
    assert "taps" in found and "tiles" in found
    with pytest.raises(tc.UnsupportedError, match="for the CPU"):
        tc.compile(tc.grad(graph), **EMULATED)


def test_large_weights_are_prepared_by_the_tasks_that_read_them():
    graph = graph_of(lambda x, w: tc.conv(x, w, padding=1), (8, 256, 8, 8), (256, 256, 3, 3))
    program = assert_matches_torch(tc.grad(graph, "x0"), checked=True)
    assert len(program.module.calls) == 1


@pytest.mark.parametrize("target", [{}, pytest.param(EMULATED, marks=pytest.mark.slow)])
def test_dynamic_sizes(target, rng):
    def layers(x, w, b):
        return tc.interpolate(tc.max_pool(tc.relu(tc.conv(x, w, b, stride=2)), 2), scale_factor=2)

    graph = tc.grad(graph_of(layers, ("n", 3, "h", "w"), (8, 3, 3, 3), (8,)))
    program = assert_matches_torch(graph, typical={"h": 12, "w": 20}, checked=True, **target)
    weights = rng.normal(size=(8, 3, 3, 3)), rng.normal(size=8)
    dx, dw, db = program(np.ones((0, 3, 9, 9)), *weights, np.ones((0, 8, 4, 4)))
    assert dx.shape == (0, 3, 9, 9) and not dw.any() and not db.any()
    with pytest.raises(tc.InputError, match="grad_output"):
        program(np.ones((1, 3, 9, 9)), *weights, np.ones((1, 8, 4, 6)))


PADDED = np.maximum(np.random.default_rng(0).integers(-60, 60, 120), 0)  # Half of them are 0.
LOOKUPS = {
    "repeats": lambda x: tc.index_select(x, 1, PADDED),
    "two axes": lambda x: x[PADDED % 20, PADDED[::-1]],
    "each element": lambda x: tc.gather(x, 1, PADDED.reshape(1, 40, 3) * np.ones((20, 1, 1), int)),
}


@pytest.mark.parametrize("target", [{}, pytest.param(EMULATED, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", slow_except(LOOKUPS, "repeats"))
def test_a_lookup_at_constant_indices_has_a_linear_gradient(name, target):
    backward = tc.grad(graph_of(lambda x: tc.sin(LOOKUPS[name](x)), (20, 60, 3)))
    network = backward.network
    for node in network.nodes:
        if node.op.has_formula and not node.op.is_source:
            assert all(axis.extent <= 4 for axis in network.formula(node).over)
    assert_matches_torch(backward, checked=True, **target)
    assert_matches_torch(tc.grad(backward), checked=True, **target)


RESIZES = {
    "linear": {"scale_factor": 2, "mode": "bilinear"},
    "corners": {"size": (5, 9), "mode": "bilinear", "align_corners": True},
    "cubic": {"scale_factor": 1.7, "mode": "bicubic"},
    "nearest": {"scale_factor": 0.7},
}


@pytest.mark.parametrize("case", slow_except(RESIZES, "linear"))
def test_a_dynamic_resize_scatters_its_gradient(case, rng):
    layer = graph_of(lambda x: tc.interpolate(x, **RESIZES[case]), ("n", 3, "h", "w"))
    program = assert_matches_torch(tc.grad(layer), typical={"h": 7, "w": 6})
    assert "scatter" in labels(program, "graph")
    for shape in (2, 3, 2, 11), (1, 3, 23, 3):
        x = torch.randn(shape, requires_grad=True)
        y = functional.interpolate(x, **RESIZES[case])
        y.backward(dy := torch.randn_like(y))
        assert_close(program(x.detach(), dy), x.grad)


@pytest.mark.slow
@pytest.mark.parametrize("target", [{}, EMULATED])
def test_a_scattered_resize_has_second_gradients_and_pickles(target):
    layer = graph_of(lambda x: tc.interpolate(x, scale_factor=2, mode="linear") ** 2, (2, 3, "w"))
    graph = pickle.loads(pickle.dumps(tc.grad(tc.grad(layer))))
    assert_matches_torch(graph, typical={"w": 9}, **target)


@pytest.mark.slow
def test_a_scattered_resize_of_halves(rng):
    options = RESIZES["linear"]
    layer = graph_of(lambda x: tc.interpolate(x, **options), (2, 3, "h", "w"), dtype="float16")
    x, dy = torch.randn(2, 3, 5, 6, requires_grad=True), torch.randn(2, 3, 10, 12).half()
    functional.interpolate(x, **options).backward(dy.float())
    assert_close(tc.compile(tc.grad(layer))(x.detach().half(), dy), x.grad, 1e-3)


def test_ties_and_kinks_go_as_in_torch():
    def function(x):
        kinks = functional.relu6(x), functional.hardswish(x), functional.elu(x, 2.0), x.abs()
        ties = x.amax(2), x.max(2)[0], x.min(1)[0], torch.maximum(x, x.flip(2))
        pools = functional.max_pool1d(x, 3, 2, 1), functional.adaptive_max_pool1d(x, 1)
        steep = (x * 40).sigmoid(), functional.celu(x * 40, 0.5)
        return *kinks, *ties, *pools, x.norm(dim=2), x.std(2), *steep

    x = torch.tensor([[[0, 6, 6, -3, 3, 0.0], [0, 0, 0, 0, 0, 0]]])
    graph = tc.grad(tc.from_torch(Lambda(function), x))
    cotangents = [torch.randn(port.shape) for port in graph.inputs[1:]]
    (want,) = torch.autograd.grad(function(leaf := x.double().requires_grad_()), leaf, cotangents)
    assert_close(tc.compile(graph)(x, *cotangents), want)


def test_a_negative_power_has_its_gradient_at_the_ends_of_the_range():
    x = torch.tensor([0.0, 1e-11, -3.0, torch.inf], requires_grad=True)
    program = tc.compile(tc.grad(graph_of(lambda x: x**-2, x.shape)))
    want = torch.autograd.grad(x**-2, x, dy := torch.randn(4))[0]
    torch.testing.assert_close(program(x.detach(), dy), want)


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_a_grid_on_borders_and_centres_has_torchs_gradient(padding, aligned):
    height, width = (3, 5) if aligned else (2, 4)
    steps = torch.linspace(-2, 2, 17)
    x, grid = torch.randn(1, 2, height, width) + 4, torch.cartesian_prod(steps, steps)[None, None]
    options = {"padding_mode": padding, "align_corners": aligned}
    graph = graph_of(lambda x, grid: tc.grid_sample(x, grid, **options), x.shape, grid.shape)
    y = functional.grid_sample(x, grid.requires_grad_(), **options)
    (want,) = torch.autograd.grad(y, grid, dy := torch.randn_like(y))
    assert_close(tc.compile(tc.grad(graph, "x1"))(x, grid.detach(), dy), want)


def test_ports(rng):
    graph = tc.Graph()
    x, unused = graph.input("x", (1, 4, 4, 3), layout="NHWC"), graph.input("unused", (2,))
    mask = graph.input("mask", (1,), "bool")
    graph.output(tc.where(mask, x * tc.detach(x), 0), "y", layout="NHWC")
    graph.output(tc.argmax(x, 1), "label")
    backward = tc.grad(graph)
    assert [p.name for p in backward.inputs] == ["x", "unused", "mask", "grad_y", "grad_label"]
    image, dy = rng.normal(size=(2, 1, 4, 4, 3))
    dx, zeros = tc.compile(backward)(image, [1, 2], [True], dy, np.zeros((1, 4, 4), int))
    assert_close(dx, image * dy)
    assert zeros.tolist() == [0, 0]
    assert [p.name for p in tc.grad(graph, [unused, "x"]).outputs] == ["grad_unused", "grad_x"]
    for wrt, message in [("w", "the inputs are 'x'"), ("mask", "must be a float"), ([], "nothing")]:
        with pytest.raises(tc.GraphError, match=message):
            tc.grad(graph, wrt)


def test_halves_and_a_narrow_precision():
    def layer(x, w):
        return tc.tanh(tc.conv(x, w) * 0.1)

    assert_matches_torch(tc.grad(graph_of(layer, IMAGE, (8, 5, 3, 3), dtype="float16")))
    graph = tc.grad(
        graph_of(
            lambda x, w, v: tc.linear(layer(x, w), v), (2, 32, 10, 34), (32, 32, 3, 3), (32, 32)
        )
    )
    assert_matches_torch(graph, precision="tf32", **EMULATED)


def test_every_tool_takes_a_backward_graph(tmp_path):
    graph = graph_of(lambda x, w: tc.max_pool(tc.relu(tc.conv(x, w)), 2), IMAGE, (8, 5, 3, 3))
    program = pickle.loads(pickle.dumps(tc.compile(tc.grad(graph))))
    assert tc.compare(program).ok
    inputs = program.sample_inputs()
    for stage in ("graph", "lower_conv", "tile"):
        assert_close(program.run_stage(stage, *inputs)[1], program(*inputs)[1])
    assert tc.summary(program.graph).multiply_adds == 3 * tc.summary(graph).multiply_adds
    assert "conv.grad_weight" in str(program.profile(seconds=0.01))
    program.report(tmp_path / "report.html")
    assert "weight_gradient" in (tmp_path / "report.html").read_text()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(7, 4, padding_idx=2), nn.Linear(4, 7)
        self.head.weight, self.unused = self.table.weight, nn.Parameter(torch.randn(3))

    def forward(self, tokens):
        x = self.table(tokens)
        with torch.no_grad():
            scale = x.abs().amax()
        return self.head(x / scale)


def test_parameters_as_inputs():
    module, tokens, dy = Tied(), torch.tensor([[2, 5, 5, 0]]), torch.randn(1, 4, 7)
    with torch.no_grad():
        graph = tc.from_torch(module, tokens, parameters="inputs")
    assert [port.name for port in graph.inputs[1:]] == list(dict(module.named_parameters()))
    wanted = torch.autograd.grad(module(tokens), [*module.parameters()], dy, materialize_grads=True)
    program = tc.compile(tc.grad(graph))
    for pair in zip(program(tokens, *module.parameters(), dy), wanted, strict=True):
        torch.testing.assert_close(*pair)
    assert tc.compare(program).ok


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, dy: dy)


def test_refusals():
    graph = tc.from_torch(Lambda(lambda x: StraightThrough.apply(x)), torch.randn(3))
    with pytest.raises(tc.UnsupportedError, match="StraightThrough has a backward of its own"):
        tc.grad(graph)
    graph = graph_of(lambda x: tc.dequantize_linear(tc.quantize_linear(x, 0.1, 3), 0.1, 3), ROWS)
    with pytest.raises(tc.UnsupportedError, match=r"dequantize_linear.*float graph"):
        tc.grad(graph)


@frozen
class Difference(tc.ops.Op):
    def shape(self, x):
        return (x[0] - 1,)

    def formula(self, axes, x):
        return Formula(axes, x[axes[0] + 1] * x[axes[0] + 1] - x[axes[0]])


def test_an_op_of_ones_own_needs_only_its_formula(rng):
    graph = graph_of(tc.relu, (9,))
    (x, y), output = graph.network.nodes, graph.network.outputs
    own = tc.Node(y.name, Difference(), y.inputs, Difference().infer(x.type), y.layer)
    x, dy = rng.normal(size=9), rng.normal(size=8)
    dx = tc.compile(tc.grad(graph.with_network(tc.Network((graph.network.nodes[0], own), output))))(
        x, dy
    )
    assert_close(dx, 2 * x * np.pad(dy, (1, 0)) - np.pad(dy, (0, 1)))


def test_windows_that_lie_an_open_distance_apart_all_get_their_gradient():
    graph = graph_of(
        lambda x: tc.adaptive_max_pool(x, (2, 1, 1)), ("n", 2, "d", "h", "w"), dtype="float64"
    )
    assert_matches_torch(tc.grad(graph), typical={"n": 2, "d": 5, "h": 6, "w": 1})


def test_a_write_that_autograd_does_not_see_is_refused():
    def forward(x):
        y = x.sin()
        y.detach()[0] = 1.5
        return y

    with pytest.raises(tc.UnsupportedError, match="through detach"):
        tc.grad(tc.from_torch(Lambda(forward), torch.randn(3, 2)))


def test_a_window_wholly_in_the_padding_passes_no_gradient():
    graph = graph_of(lambda x: tc.max_pool(x, (2, 1, 2), 1, (1, 0, 1), (3, 1, 1)), (1, 76, 2, 3, 4))
    program = assert_matches_torch(tc.grad(graph))
    assert not program(*program.sample_inputs()).any()
