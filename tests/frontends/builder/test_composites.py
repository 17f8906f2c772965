"""Builder functions that are made of other ops, against torch's own."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

import tinyconv as tc
from tests.helpers import LAYOUTS, assert_close, graph_of
from tinyconv.ir.interpreter import values_with_numpy

PLANE_OPS = {
    "mean": (lambda x: tc.mean(x, (2, 3)), lambda x: x.mean((2, 3))),
    "global_avg_pool": (tc.global_avg_pool, lambda x: x.mean((2, 3), True)),
    "var": (lambda x: tc.var(x, (2, 3)), lambda x: x.var((2, 3))),
    "instance_norm": (tc.instance_norm, functional.instance_norm),
    "group_norm": (lambda x: tc.group_norm(x, 1), lambda x: functional.group_norm(x, 1)),
    "layer_norm": (
        lambda x: tc.layer_norm(x, x.shape[2:]),
        lambda x: functional.layer_norm(x, x.shape[2:]),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", PLANE_OPS)
def test_flat_and_offset_1080p_planes(name, layout, rng):
    ours, theirs = PLANE_OPS[name]
    shape, graph = (1, 2, 1080, 1920), tc.Graph()
    order = (0, 2, 3, 1) if layout == "NHWC" else (0, 1, 2, 3)
    graph.output(ours(graph.input("x", [shape[axis] for axis in order], layout=layout)))
    program = tc.compile(graph)
    for x in (np.full(shape, 0.7, "f4"), (1000 + rng.normal(size=shape)).astype("f4")):
        assert_close(program(x.transpose(order)), theirs(torch.tensor(x).double()))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_nearest_picks_torchs_pixels(mode, dtype, rank):
    factors = [{"scale_factor": factor} for factor in (0.3, 0.7, 1.02, 1.1, 2, 2.03, 2.6)]
    for size, option in itertools.product(
        [7, 10, 14, 26, 44], factors + [{"size": n} for n in (6, 22, 46, 82)]
    ):
        x = torch.arange(size, dtype=getattr(torch, dtype)).expand(1, 1, *[4] * (rank - 1), size)
        graph = graph_of(
            lambda x, option=option: tc.interpolate(x, mode=mode, **option), x.shape, dtype=dtype
        )
        got = values_with_numpy(graph.network, {"x0": x.numpy()})["interpolate"]
        np.testing.assert_array_equal(
            got, functional.interpolate(x, mode=mode, **option), f"{size} {option}"
        )


@pytest.mark.parametrize(
    "key",
    [
        np.s_[1], np.s_[::-1, 1:-1:2], np.s_[..., None, -1], np.s_[:, [3, 0, 0]], np.s_[5:],
        np.s_[[0, 2], :, [1, 4]], np.s_[:, np.array([True, False, True, True])], np.s_[1, 2, 3],
    ],
)  # fmt: skip
def test_indexing_follows_numpy(key, rng):
    x = rng.normal(size=(3, 4, 5)).astype("f4")
    program = tc.compile(
        graph_of(lambda x: (x[key], tc.assign(x, key, -x[key])), x.shape), checked=True
    )
    want = x.copy()
    want[key] = -x[key]
    read, written = program(x)
    np.testing.assert_array_equal(read, x[key])
    np.testing.assert_array_equal(written, want)


def test_a_composite_has_its_name_and_blames_it():
    graph = tc.Graph()
    x = graph.input("x", (2, 6, 5))
    assert tc.group_norm(x, 3, name="norm").name == "norm"
    assert {node.layer for node in graph.network.nodes} == {"x", "norm"}
    before = str(graph)
    with pytest.raises(tc.GraphError, match=r"^group_norm 'other': the bias has shape \(2,\)"):
        tc.group_norm(x, 3, bias=[1, 2], name="other")
    assert str(graph) == before


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x[7], "out of bounds"),
        (lambda x: x[::0], "step is 0"),
        (lambda x: tc.select(x, 1, 6), "from -6 to 5"),
        (lambda x: tc.index_select(x, 1, [0.5]), "must be integers"),
        (lambda x: tc.split(x, [2, 2], 1), "add up to"),
        (lambda x: tc.permute(x, (0, 1, 1)), "each axis"),
        (lambda x: tc.expand(x, (2, 3, 5)), "do not broadcast"),
        (lambda x: tc.glu(x, 2), "must be even"),
        (lambda x: tc.group_norm(x, 4), "divide into 4 groups"),
        (lambda x: tc.layer_norm(x, 6), "must end with"),
        (lambda x: x @ x, r"\(\.\.\., m, k\)"),
        (lambda x: tc.interpolate(x), "either size or scale_factor"),
        (lambda x: tc.interpolate(x, scale_factor=0.01), "leave an element"),
        (lambda x: tc.pixel_shuffle(x, 2), "multiple of 4"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(tc.GraphError, match=message):
        graph_of(mistake, (2, 6, 5))


def random_key(rng, shape):
    def part(size):
        return [
            int(rng.integers(-size, size)),
            slice(None),
            slice(*rng.integers(-size, size + 1, 2).tolist(), int(rng.choice([1, 2, 3, -1, -2]))),
            slice(None, None, int(rng.choice([2, -1]))),
            rng.integers(-size, size, [(2,), (3, 1), (1,)][rng.integers(3)]),
            np.arange(size) < 2,
        ][rng.integers(6)]

    parts = [part(size) for size in shape]
    start, end = sorted(rng.integers(0, len(shape) + 1, 2))
    if rng.random() < 0.4:
        parts[start:end] = [...]
    for extra in [None, True][: rng.choice([0, 0, 1, 2])]:
        parts.insert(rng.integers(len(parts) + 1), extra)
    return tuple(parts)


def test_random_keys_read_and_write_as_in_numpy(rng):
    x = rng.normal(size=(3, 4, 5, 6))
    for key in (random_key(rng, x.shape) for _ in range(400)):
        src = rng.normal(size=x[key].shape[rng.integers(2) :])
        (written := x.copy())[key] = src
        graph = graph_of(lambda x, k=key, s=src: (x[k], tc.assign(x, k, s)), x.shape, dtype="f8")
        values = values_with_numpy(graph.network, {"x0": x})
        for output, want in zip(graph.network.outputs, (x[key], written), strict=True):
            np.testing.assert_array_equal(values[output.value], want, str(key), strict=True)
