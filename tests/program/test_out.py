"""`out=`."""

from functools import cache

import numpy as np
import pytest
import torch

import tinyconv as tc
from tests.helpers import graph_of


@cache
def program(target="cpu"):
    graph = tc.Graph()
    x = graph.input("x", ("n", 40))
    graph.output(tc.flip(x, 1))
    graph.output(x > 0)
    return tc.compile(graph, target=target, emulate=target == "cuda")


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("place", ["array", "tensor", "strided", "the input"])
def test_results_go_where_they_are_wanted(place, target, rng):
    x = rng.normal(size=(3, 40)).astype("float32")
    wanted = x[:, ::-1].copy(), x > 0
    places = {"array": np.empty_like(x), "tensor": torch.empty(3, 40), "the input": x}
    out = places.get(place, np.empty((40, 3), "float32").T), np.empty((3, 40), bool)
    assert program(target)(x, out=out) is out
    assert all(map(np.array_equal, out, wanted))


@pytest.mark.parametrize(
    ("first", "message"),
    [
        (np.ones((2, 40), "float32"), r"is float32\[2, 40\]; it must be float32\[3, 40\]"),
        (np.ones((3, 40)), "is float64"),
        (np.broadcast_to(np.float32(1), (3, 40)), "read-only"),
        (torch.ones(40).expand(3, 40), "repeats its elements"),
        (torch.ones(3, 40, requires_grad=True), "detach"),
        ([1.0], "is list"),
    ],
)
def test_a_bad_place_is_refused_before_any_write(first, message):
    with pytest.raises(tc.InputError, match=message):
        program()(np.ones((3, 40)), out=(first, second := np.zeros((3, 40), bool)))
    assert not second.any()


def test_an_input_named_out_keeps_its_meaning():
    graph = tc.Graph()
    graph.output(-graph.input("out", 2))
    assert tc.compile(graph)(out=[1, -2]).tolist() == [-1, 2]


def test_one_result_needs_no_tuple():
    out = np.empty(2, "float32")
    assert tc.compile(graph_of(tc.relu, (2,)))([3, -2], out=out) is out and out.tolist() == [3, 0]
