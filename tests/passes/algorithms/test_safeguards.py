"""Winograd's algorithm keeps the meaning of a convolution, whatever values it is given."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tinyconv as tc
from tests.helpers import as_tensors, graph_of, small_integers
from tinyconv.ir import ops
from tinyconv.passes.graph.queries import is_safeguard

NO_DATA = [np.nan, np.inf, -np.inf, -3.4e38, -1e9, -9999.0]

# The op, the shapes of the input and the weight, and the op's options.
LAYERS = {
    "3x3": ("conv", (1, 32, 22, 23), (24, 32, 3, 3), {"padding": 1}),
    "dilated": ("conv", (2, 17, 90), (33, 17, 3), {"dilation": 4}),
    "stem": ("conv", (1, 3, 48, 44), (16, 3, 7, 7), {"stride": 2, "padding": 3}),
    "chunks": ("conv", (1, 16, 100), (16, 16, 11), {"padding": 5}),
    "groups": ("conv", (1, 16, 5, 9, 10), (16, 8, 3, 1, 3), {"groups": 2}),
    "phases": ("conv_transpose", (1, 64, 13, 14), (64, 16, 4, 4), {"stride": 2, "padding": 1}),
}


def in_torch(op, x, weight, **options):
    function = getattr(F, f"{op}{x.ndim - 2}d")
    return function(*as_tensors(x, weight), **options).numpy()


def by_winograd(op, x, weight, **options):
    if op == "conv":
        return tc.conv(x, weight, algorithm="winograd", **options)
    stride, padding = (options["stride"],) * 2, (options["padding"],) * 2
    named = {"algorithm": "subpixel", "phase_algorithm": "winograd"}
    weight = x.graph.constant(weight) if isinstance(weight, np.ndarray) else weight
    return tc.apply(ops.ConvTranspose(stride, padding, (1, 1), **named), x, weight)


def takes_winograd(program):
    return any("winograd" in kernel.algorithm for kernel in program.module.kernels)


def hostile_inputs(rng, shape):
    def noise():
        return rng.normal(size=shape).astype("float32")

    for value in NO_DATA:
        x = noise()
        x.flat[rng.choice(x.size, 2)] = value
        yield x
    patch = (..., *(slice(size // 4, size - 2) for size in shape[2:]))
    for value in (0.0, np.nan, -9999.0):
        x = noise()
        x[patch] = value
        yield x
    x = noise()
    x[patch] *= 1e-6
    yield x


def assert_right_in_each_window(got, layer, x, weight):
    """An error may follow only the values in the output's own window."""
    want = layer(x, weight)
    is_finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~is_finite], want[~is_finite])
    energy = layer(np.square(x, dtype="float64"), np.ones_like(weight))
    bound = 1e-4 * weight.std() * np.sqrt(energy)
    assert (abs(got[is_finite] - want[is_finite]) <= bound[is_finite]).all()


@pytest.mark.parametrize(
    ("name", "how"),
    [
        *((name, "constant") for name in LAYERS),
        ("3x3", "open"),
        ("3x3", "passed"),
        ("stem", "open"),
        ("phases", "passed"),
    ],
)
def test_a_value_stays_inside_its_window(rng, name, how):
    op, shape, filters, options = LAYERS[name]
    weight = (rng.normal(size=filters) / 16).astype("float32")
    build = partial(by_winograd, op, **options)
    if how == "passed":
        graph, more = graph_of(build, shape, filters), [weight]
    else:
        form = (*shape[:2], "h", "w") if how == "open" else shape
        graph, more = graph_of(lambda x: build(x, weight), form), []
    program = tc.compile(graph, threads=2, checked=how == "open")
    assert takes_winograd(program)
    for x in hostile_inputs(rng, shape):
        assert_right_in_each_window(program(x, *more), partial(in_torch, op, **options), x, weight)


@pytest.mark.parametrize("taps", [2, 3, 5])
def test_a_lone_window_of_zeros_gives_zero_wherever_it_lies(rng, taps):
    weight, x = rng.normal(size=(8, 8, taps)), rng.normal(size=(12, 8, 24))
    for place, sample in enumerate(x):
        sample[:, place : place + taps] = 0
    program = tc.compile(graph_of(lambda x: by_winograd("conv", x, weight), x.shape))
    assert not program(x)[range(12), :, range(12)].any()


def test_every_stage_keeps_a_nan_inside_its_window(rng):
    weight, x = rng.normal(size=(8, 8, 3)), rng.normal(size=(1, 8, 30))
    x[0, 3, 13] = np.nan
    program = tc.compile(graph_of(lambda x: tc.conv(x, weight, algorithm="winograd"), x.shape))
    for stage in ("lower_conv", "lower_to_loops", "tile", "peel"):
        got = program.run_stage(stage, x)
        assert_right_in_each_window(got, partial(in_torch, "conv"), x, weight)
    text = program.dump()
    assert "when exact_needed[]:" in text
    assert str(tc.parse(text)) == text


def test_a_repaired_tile_gets_its_epilogue_and_feeds_its_band(rng):
    first, second = rng.normal(size=(32, 32, 3, 3)) / 17, rng.normal(size=(32, 32, 1, 1)) / 6
    bias, x = rng.normal(size=32), rng.normal(size=(1, 32, 40, 40))

    def network(lib, conv, x, first, bias, second):
        return conv(lib.tanh(conv(x, first, bias, padding=1) + x), second)

    graph = graph_of(lambda x: network(tc, tc.conv, x, first, bias, second), x.shape)
    program = tc.compile(graph, threads=2)
    assert takes_winograd(program)
    x[0, 5, 9, 9], x[0, :, 20:, 25:] = -1e9, 0
    want = network(torch, F.conv2d, *as_tensors(x, first, bias, second))
    np.testing.assert_allclose(program(x), want, atol=1e-4)


def test_ordinary_tiles_take_the_fast_path(rng):
    weight, x = rng.normal(size=(16, 16, 3, 3)), np.maximum(rng.normal(size=(1, 16, 21, 29)), 0)
    graph = graph_of(lambda x: tc.conv(x, weight, padding=1, algorithm="winograd"), x.shape)
    program = tc.compile(graph)

    def unsafe_tiles(x):
        return np.count_nonzero(program.run_stage("lower_conv", x, values=True)["conv.unsafe"])

    assert unsafe_tiles(x) == unsafe_tiles(x * 1e-12) == unsafe_tiles(x * 1e12) == 0
    assert unsafe_tiles(x * 0) == 0
    x[0, 0, 10, 10] = np.nan
    assert 1 <= unsafe_tiles(x) <= 4


def designed_filters(rng, shape):
    learned = rng.normal(size=shape)
    one_whole, infinite = learned.copy(), learned.copy()
    one_whole[5], infinite[0, 7, 1, 1] = small_integers(rng, shape[1:]), np.inf
    return {
        "whole": small_integers(rng, shape),
        "sixteenths": small_integers(rng, shape) / 16,
        "one whole filter": one_whole,
        "positive": abs(learned),
        "negative": -abs(learned),
        "diagonal": learned * np.eye(shape[0])[..., None, None],
        "masked": learned * (np.arange(9) < 5).reshape(3, 3),
        "pruned": learned * (rng.random(shape) < 0.7),
        "infinite": infinite,
    }


def test_auto_gives_a_designed_filter_the_products_of_the_definition(rng):
    shape, statistics = (32, 32, 3, 3), rng.uniform(0.5, 2, (2, 32))

    def compiled(weight):
        return tc.compile(
            graph_of(lambda x: tc.batch_norm(tc.conv(x, weight), *statistics), (1, 32, 30, 30))
        )

    assert takes_winograd(compiled(rng.normal(size=shape)))
    for kind, weight in designed_filters(rng, shape).items():
        assert not takes_winograd(compiled(weight)), kind


@pytest.mark.parametrize("name", ["3x3", "phases"])
@pytest.mark.parametrize("is_passed", [False, True])
def test_whole_filters_give_whole_numbers(rng, name, is_passed):
    op, shape, filters, options = LAYERS[name]
    x, weight = rng.integers(0, 256, shape), small_integers(rng, filters)
    if is_passed:
        got = tc.compile(graph_of(partial(by_winograd, op, **options), shape, filters))(x, weight)
    else:
        got = tc.compile(graph_of(lambda x: getattr(tc, op)(x, weight, **options), shape))(x)
    np.testing.assert_array_equal(got, in_torch(op, x, weight, **options))


def test_a_blur_that_comes_with_the_call_gives_nothing_negative(rng):
    shape, filters = (1, 8, 200), (8, 8, 7)
    weight = rng.uniform(0.5, 1, filters) * np.exp(-3.0 * np.arange(-3, 4) ** 2)
    x = rng.uniform(1, 2, shape) * (np.arange(200) % 7 == 0)
    program = tc.compile(graph_of(partial(tc.conv, algorithm="winograd"), shape, filters))
    np.testing.assert_allclose(program(x, weight), in_torch("conv", x, weight), rtol=1e-5)


@pytest.mark.parametrize("name", ["3x3", "chunks"])
def test_gradients_keep_masked_values_out(rng, name):
    op, shape, filters, options = LAYERS[name]
    shape = (6, *shape[1:])
    graph = graph_of(partial(tc.conv, algorithm="winograd", **options), shape, filters)
    program = tc.compile(tc.grad(graph), threads=2)
    assert {"conv.grad_x.phase", "conv.grad_weight"} <= {
        node.name.removesuffix(".exact")
        for node in program.ir("lower_conv").nodes
        if is_safeguard(node)
    }
    weight, hole = rng.normal(size=filters) / 16, np.zeros(shape)
    hole[..., 7:10] = 1
    is_clean = in_torch(op, hole, np.ones(filters), **options) == 0
    dy = rng.normal(size=is_clean.shape) * is_clean
    for value in (0.5, -9999.0, -3.4e38):
        x = np.where(hole, value, rng.normal(size=shape))
        operands = [tensor.requires_grad_() for tensor in as_tensors(x, weight)]
        getattr(F, f"conv{len(shape) - 2}d")(*operands, **options).backward(torch.tensor(dy))
        dx, dw = program(x, weight, dy)
        for got, want in zip((dx, dw), (t.grad.numpy() for t in operands), strict=True):
            np.testing.assert_allclose(got, want, atol=2e-5 * abs(want).max())
        assert not dx[hole == 1].any()
