"""Slices, ranges and shapes whose sizes are values, against NumPy and torch."""

from itertools import product

import numpy as np
import pytest
import torch
from torch.nn import functional

import tinyconv as tc
from tests.helpers import assert_close
from tinyconv.ir.regions import Measure

rng = np.random.default_rng(0)
HUGE = np.iinfo("int64")


def measures(graph):
    return sum(isinstance(node.op, Measure) for node in graph.network.nodes)


def test_a_slice_by_values_follows_pythons_rules():
    def model(x, a, b):
        return x[:b], x[a:], x[a:b], x[a:b:-2], x[-3:b:2], x[a::-1]

    g = tc.Graph()
    x, a, b = g.input("x", ("n",)), g.input("a", (), "int64"), g.input("b", (1,), "int64")
    for y in model(x, a, b):
        g.output(y)
    program = tc.compile(g, checked=True)
    bounds = [HUGE.min, -8, -7, -2, -1, 0, 1, 3, 7, 8, HUGE.max]
    for count, a, b in product([0, 1, 7], bounds, bounds):
        x = rng.normal(size=count).astype("float32")
        for got, want in zip(program(x, np.array(a), np.array([b])), model(x, a, b), strict=True):
            np.testing.assert_array_equal(got, want)


def test_a_range_takes_values_sizes_and_floats():
    g = tc.Graph()
    (n,) = g.input("x", ("n",)).shape
    whole, real = g.input("whole", (3,), "int32"), g.input("real", (3,))
    for y in [
        tc.arange(*whole),
        tc.arange(whole[1]),
        tc.arange(*real),
        tc.arange(n, 0, -2, graph=g),
        tc.arange(0.5, n, 0.75, graph=g),
    ]:
        g.output(y)
    program = tc.compile(g, checked=True)
    for n, whole, real in [
        (0, (2, 9, 3), (0.5, 2.1, 0.25)),
        (5, (9, -2, -4), (3, -1, -1.5)),
        (1, (4, 4, 1), (1, 0, 1)),
    ]:
        got = program(np.zeros(n, "f4"), np.array(whole, "i4"), np.array(real, "f4"))
        ranges = [whole, whole[1:2], np.array(real, float), (n, 0, -2), (0.5, n, 0.75)]
        assert [str(y.dtype) for y in got] == ["int64", "int64", "float32", "int64", "float32"]
        for y, bounds in zip(got, ranges, strict=True):
            np.testing.assert_allclose(y, np.arange(*bounds), 1e-6, strict=False)
    for whole, real in [
        ((0, 5, 0), (0, 1, 1)),
        ((0, 5, 1), (0, np.inf, 1)),
        ((0, 5, 1), (0, 1e18, 1)),
    ]:
        with pytest.raises((tc.InputError, tc.LimitError)):
            program(np.zeros(1, "f4"), np.array(whole, "i4"), np.array(real, "f4"))


def test_shapes_take_values():
    g = tc.Graph()
    x, k = g.input("x", (1, 2, 4, 6)), g.input("k", (2,), "int64")
    for y in [
        tc.reshape(x, (k[0], -1)),
        tc.expand(x, (k[1], -1, -1, -1)),
        tc.pad(x, k - 3),
        tc.split(x, [k[0], 6 - k[0]], 3)[1],
        tc.interpolate(x, k, mode="bilinear"),
    ]:
        g.output(y)
    program = tc.compile(g, checked=True)
    x = torch.randn(1, 2, 4, 6, generator=torch.Generator().manual_seed(0))
    for a, b in [(2, 5), (6, 1)]:
        want = [
            x.reshape(a, -1),
            x.expand(b, -1, -1, -1),
            functional.pad(x, (a - 3, b - 3)),
            x[..., a:],
            functional.interpolate(x, (a, b), mode="bilinear"),
        ]
        for got, y in zip(program(x, torch.tensor([a, b])), want, strict=True):
            assert got.shape == y.shape
            assert_close(got, y)
    with pytest.raises(tc.InputError, match="48 elements"):
        program(x, torch.tensor([5, 1]))


def test_only_what_is_not_known_is_measured_and_that_once():
    g = tc.Graph()
    x, k = g.input("x", ("n", 8)), g.input("k", (), "int64")
    shape = tc.stack([g.constant(x.shape[0], "int64"), k, g.constant(8, "int64")])
    first = tc.expand(x[:, None], tc.where(shape == -1, 1, shape))
    assert (first.shape[0], first.shape[2]) == x.shape
    assert tc.expand(x[:, None], shape).shape == (x.shape[0], tc.measure(k), 8)
    assert x[:k].shape == (x + 1)[:k].shape
    assert measures(g) == 3


def test_padding_every_axis_by_values_gives_short_sizes():
    graph, x = tc.Graph(), rng.normal(size=(2, 3, 4, 5)).astype("float32")
    padded = tc.pad(graph.input("x", x.shape), graph.input("amounts", (8,), "int64"), value=2)
    graph.output(padded)
    assert all(size.symbol for size in padded.shape)
    program, amounts = tc.compile(graph, checked=True), [1, -2, 0, 3, -1, 2, 1, 0]
    assert np.array_equal(program(x, amounts), functional.pad(torch.tensor(x), amounts, value=2))
    with pytest.raises(tc.InputError):
        program(x, [-4, -2, *amounts[2:]])


def test_bad_sizes_are_refused():
    g = tc.Graph()
    x, k = g.input("x", (4, 4)), g.input("k", (), "int64")
    other = tc.Graph().input("k", (), "int64")
    for build, message in [
        (lambda: x[: x[0, 0]], "one integer"),
        (lambda: x[::k], "step is a value"),
        (lambda: x[:other], "different graphs"),
        (lambda: tc.reshape(x, (other, -1)), "different graphs"),
        (lambda: tc.arange(4), "give graph="),
        (lambda: tc.arange(0, k, 0), "step is 0"),
        (lambda: tc.arange(x), "one number"),
    ]:
        with pytest.raises(tc.Error, match=message):
            build()
