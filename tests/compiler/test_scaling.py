"""The work and the memory of compiling follow the graph, and not its data."""

import cProfile
import pstats
import tracemalloc
from functools import partial, reduce

import pytest
import torch
from torch.nn import functional

import tinyconv as tc
from tests.helpers import Lambda, assert_close, assert_matches_torch, graph_of
from tinyconv.codegen.llvm import shape_function
from tinyconv.frontends.builder import resize

LONG = (1, 2, 10**7)


def overwritten(x):
    y = x.clone()
    y[:, 1, ::3] = 1.5
    y[:, [0]] = x[:, 1:]
    return y


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        partial(functional.interpolate, scale_factor=2, mode="linear"),
        partial(functional.interpolate, size=12_345_678, mode="linear", align_corners=True),
        partial(functional.interpolate, scale_factor=1.7, mode="nearest-exact"),
        lambda x: functional.interpolate(x[None], scale_factor=(1, 0.7), mode="bicubic"),
        lambda x: (x[:, [1, 0]], x.index_select(1, torch.tensor([1])), x.roll(5, 2)),
        lambda x: (x.repeat(1, 1, 2), x.unfold(2, 4, 3), functional.channel_shuffle(x, 2)),
        overwritten,
    ],
    ids=["linear", "corners", "nearest", "cubic", "indexing", "moving", "writing"],
)
def test_a_long_signal_costs_no_memory_to_compile(function):
    exported = torch.export.export(Lambda(function), (torch.empty(LONG),)).run_decompositions({})
    tracemalloc.start()
    try:
        program = tc.compile(tc.from_torch(exported))
        assert tracemalloc.get_traced_memory()[1] < 30 << 20  # the signal has 80 MB
    finally:
        tracemalloc.stop()
    assert program.ir().weight_bytes < 1024 and len(program.dump("llvm")) < 1 << 20


def resizes(x):
    options = [{"scale_factor": (2, 2)}, {"scale_factor": (0.6, 1.7)}, {"size": (13, 1)}]
    modes = [(mode, None) for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")]
    interpolate = functional.interpolate if isinstance(x, torch.Tensor) else tc.interpolate
    return tuple(
        interpolate(x, mode=mode, align_corners=corners, **option)
        for mode, corners in [*modes, ("bilinear", True)]
        for option in options
    )


@pytest.mark.parametrize("options", [{"checked": True}, {"target": "cuda", "emulate": True}])
def test_computed_places_are_those_of_the_tables(options, monkeypatch, rng):
    monkeypatch.setattr(resize, "LONGEST_TABLE", 0)
    monkeypatch.setattr("tinyconv.ir.ops.resampling.MOST_POSITIONS_TRIED", 10)
    x = torch.randn(1, 3, 7, 11)
    program = assert_matches_torch(graph_of(resizes, x.shape), **options)
    for got, want in zip(program(x), resizes(x), strict=True):
        assert_close(got, want)


def test_cells_past_the_edge_can_be_left_out(monkeypatch, rng):
    def cubic(x):
        return resize.resample(x, 1, 23, resize.centre_to_centre(9 / 23), "cubic", -0.5, True)

    x, from_tables = rng.normal(size=(2, 9)), tc.compile(graph_of(cubic, (2, 9)))
    monkeypatch.setattr(resize, "LONGEST_TABLE", 0)
    assert_close(assert_matches_torch(graph_of(cubic, x.shape))(x), from_tables(x))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear"])
def test_a_resize_past_the_precision_of_float32(mode):
    x = torch.randn(1, 1, 6_000_000)
    got = tc.compile(graph_of(partial(tc.interpolate, scale_factor=3, mode=mode), x.shape))(x)
    want = functional.interpolate(x.double() if mode == "linear" else x, scale_factor=3, mode=mode)
    assert (got - want).abs().max() < 1e-5


def test_a_long_table_of_the_users_own(rng):
    x, picks = rng.normal(size=50_000), rng.integers(0, 50_000, 50_000)
    assert_close(tc.compile(graph_of(lambda x: x[picks], x.shape))(x), x[picks])


def test_too_large_a_table_is_refused():
    with pytest.raises(tc.LimitError, match="use slices"):
        graph_of(lambda x: tc.assign(x, ([0], [1]), 1.5), (2**20, 2**20))


def branch(x, rng):
    return tc.conv(x, rng.normal(size=(4, x.shape[1], 3)) / x.shape[1], padding=1)


WIDE = {
    "concat": lambda x, n, rng: tc.concat([branch(x, rng) for _ in range(n)], 1),
    "nested": lambda x, n, rng: reduce(lambda y, _: tc.concat([y, branch(x, rng)], 1), range(n), x),
}


@pytest.mark.parametrize("name", WIDE)
def test_a_wide_graph_costs_no_more_for_each_part(name, rng):
    def python_calls(parts):
        graph = graph_of(lambda x: WIDE[name](x, parts, rng), (1, 4, 16))
        with cProfile.Profile() as profile:
            program = tc.compile(graph)
        assert tc.compare(program).ok
        return pstats.Stats(profile).total_calls / parts

    few, many = map(python_calls, (20, 100))
    assert many < few


def test_the_concatenations_of_a_dense_block_share_their_groups(rng):
    def block(x):
        features = [x]
        for _ in range(18):
            features.append(branch(tc.relu(tc.concat(features, 1)), rng))
        return features[-1]

    nodes = assert_matches_torch(graph_of(block, (1, 4, 8))).ir("group_concats").nodes
    assert sum(node.name.endswith("group") for node in nodes) == 2
    assert max(len(node.inputs) for node in nodes) == 8


def chain(x, layers, rng):
    """Each layer lags the one before, so that in a stream no two have the same sizes."""
    for _ in range(layers):
        x = x + tc.relu(branch(x, rng))
    return x


@pytest.mark.slow
@pytest.mark.parametrize(("length", "streams"), [(64, False), ("t", False), ("t", True)])
def test_a_deep_graph_costs_no_more_for_each_layer(length, streams, rng):
    def python_calls(layers):
        graph = graph_of(partial(chain, layers=layers, rng=rng), (1, 4, length))
        with cProfile.Profile() as profile:
            program = tc.compile(graph)
            if streams:
                program.stream()
        return pstats.Stats(profile).total_calls / layers

    few, many = map(python_calls, (15, 150))
    assert many < few


def test_a_long_shape_function_comes_in_sections(monkeypatch, rng):
    monkeypatch.setenv("TINYCONV_CACHE_MB", "0")
    monkeypatch.setattr(shape_function, "SECTION_LINES", 10)
    weights = torch.randn(3, 4, 4, 3)
    graph = graph_of(lambda x: reduce(tc.conv, weights, x), (1, 4, "t"))
    program, x = tc.compile(graph), torch.randn(1, 4, 40)
    stream = program.stream()
    assert "@tinyconv_shape_function.9(" in stream.dump("llvm")
    want = reduce(functional.conv1d, weights, x)
    assert_close(program(x), want)
    assert_close(torch.cat([*map(stream.push, x.split(7, -1)), stream.flush()], -1), want)
    with pytest.raises(tc.InputError):
        program(x[..., :5])
