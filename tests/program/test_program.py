"""The promises that a compiled program makes."""

import inspect
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import tinyconv as tc
from tests.helpers import ALGORITHMS, assert_close, graph_of

SHAPE = (2, 3, 20, 22)


def small_network(x):
    rng = np.random.default_rng(0)
    y = tc.relu(tc.conv(x, rng.normal(size=(32, 3, 3, 3)), stride=2, padding="same"))
    return tc.conv_transpose(y, rng.normal(size=(32, 3, 4, 4)), stride=2, padding=1) + x


@pytest.fixture(scope="module")
def program():
    return tc.compile(graph_of(small_network, SHAPE), threads=3)


def unaligned(x):
    shifted = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    shifted[...] = x
    return shifted


@pytest.mark.parametrize(
    "disguise",
    [
        lambda x: np.repeat(x, 2, -1)[..., ::2],
        lambda x: x[:, ::-1].copy()[:, ::-1],
        lambda x: np.broadcast_to(x[:1], x.shape),
        np.asfortranarray,
        unaligned,
        lambda x: x.astype(">f4"),
        lambda x: x.astype(np.float64),
        lambda x: x.astype(np.int8),
        lambda x: x.tolist(),
        lambda x: torch.tensor(x).to(memory_format=torch.channels_last),
        lambda x: torch.tensor(x, requires_grad=True),
        lambda x: torch.tensor(x, dtype=torch.bfloat16),
    ],
)
def test_any_array_will_do(program, disguise, rng):
    x = np.tile(rng.integers(-9, 9, (1, *SHAPE[1:])), (2, 1, 1, 1)).astype(np.float32)
    given = disguise(x)
    got = program(given)
    assert isinstance(got, torch.Tensor if isinstance(given, torch.Tensor) else np.ndarray)
    np.testing.assert_array_equal(got.tolist(), program(x))


@pytest.mark.parametrize(
    ("arrays", "by_name", "message"),
    [
        ([np.zeros((1, 3, 20, 22))], {}, r"'x0' has shape \(1, 3, 20, 22\).*\(2, 3, 20, 22\)"),
        ([np.zeros(SHAPE, complex)], {}, "'x0'.*real numbers"),
        ([np.full(SHAPE, "1")], {}, "real numbers"),
        ([None], {}, "NoneType"),
        ([[[1], [1, 2]]], {}, "'x0'"),
        ([torch.empty(SHAPE, device="meta")], {}, "'x0'"),
        ([], {}, "'x0' is missing"),
        ([np.zeros(SHAPE)] * 2, {}, "got 2 arrays"),
        ([], {"y": 1}, "got 'y', but the inputs are 'x0'"),
        ([np.zeros(SHAPE)], {"x0": 1}, "twice"),
    ],
)
def test_bad_inputs(program, arrays, by_name, message):
    with pytest.raises(tc.InputError, match=message):
        program(*arrays, **by_name)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"threads": 0}, tc.GraphError, "threads is 0"),
        ({"threads": 10**6}, tc.LimitError, "the most is"),
        ({"layout": "CHWN"}, tc.GraphError, "choose from"),
        ({"target": "tpu"}, tc.TargetError, "'cpu'"),
        ({"arch": "z80"}, tc.TargetError, "'aarch64'"),
        ({"algorithms": {"stem": "direct"}}, tc.GraphError, "'conv', 'conv_transpose'"),
        ({"algorithms": {"conv": "subpixel"}}, tc.GraphError, "choose from"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        tc.compile(graph_of(small_network, SHAPE), **options)


def test_an_algorithm_that_does_not_apply_is_refused(rng):
    graph = graph_of(lambda x: tc.conv(x, rng.normal(size=(4, 3, 2, 2)), stride=2), (1, 3, 8, 8))
    with pytest.raises(tc.UnsupportedError, match="longer than the stride"):
        tc.compile(graph, algorithms={"conv": "winograd"})


def test_graphs_that_cannot_be_compiled():
    with pytest.raises(tc.GraphError, match="no outputs"):
        tc.compile(tc.Graph())
    with pytest.raises(tc.GraphError, match="from_torch"):
        tc.compile(torch.nn.ReLU())
    with pytest.raises(tc.LimitError, match="GiB"):
        tc.compile(graph_of(tc.relu, (10**6, 10**6, 100)))


def test_inputs_by_name_and_several_results(rng):
    program = tc.compile(graph_of(lambda a, b: (a - b, a), (3,), (3,)))
    a, b = rng.normal(size=(2, 3)).astype("f4")
    difference, same = program(x1=b, x0=a)
    np.testing.assert_array_equal(difference, a - b)
    np.testing.assert_array_equal(same, a)
    assert not np.shares_memory(same, a)


def test_calls_repeat_exactly_from_any_thread(program, rng):
    inputs = rng.normal(size=(4, *SHAPE)).astype("f4")
    inputs.flags.writeable = False
    kept, first = inputs.copy(), [program(x) for x in inputs]
    copies = [y.copy() for y in first]
    with ThreadPoolExecutor(4) as pool:
        for number, y in enumerate(pool.map(program, list(inputs) * 100)):
            np.testing.assert_array_equal(y, first[number % 4])
    np.testing.assert_array_equal(first, copies)
    np.testing.assert_array_equal(inputs, kept)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize(("op", "algorithm"), ALGORITHMS)
def test_a_nan_reaches_its_windows_and_no_more(op, algorithm, poison, rng):
    weight = rng.uniform(0.5, 1, (5, 5, 3, 3))

    def network(x):
        y = getattr(tc, op)(x, weight, stride=2, padding=1, algorithm=algorithm)
        return y, tc.max_pool(tc.clip(tc.relu(y), 0, 99), 2)

    x = rng.normal(size=(2, 5, 9, 9))
    x[1, 4, 3, 8] = poison
    program = tc.compile(graph_of(network, x.shape))
    result = tc.compare(program, x)
    assert result.ok, result
    y = program(x)[0]
    assert np.isfinite(y[0]).all() and not np.isfinite(y[1]).all()


def test_an_empty_batch_gives_an_empty_result():
    program = tc.compile(graph_of(lambda x: tc.global_avg_pool(small_network(x)), (0, 3, 8, 8)))
    assert program(np.zeros((0, 3, 8, 8))).shape == (0, 3, 1, 1)
    assert tc.compare(program).ok


def test_stages(program, rng):
    named = ["graph", "canonicalize_padding", "lower_transposed", "assign_layout"]
    named += ["lower_to_loops", "tile", "vectorize", "loops", "llvm", "asm"]
    assert [stage for stage in program.stages if stage in named] == named
    assert all(program.dump(stage) for stage in program.stages)
    with pytest.raises(tc.GraphError, match="choose from 'graph'"):
        program.dump("parse")
    with pytest.raises(tc.GraphError, match="loop stage"):
        program.run_stage("tile", rng.normal(size=SHAPE), values=True)


def test_values_show_the_im2col_matrix(rng):
    x, weight = rng.normal(size=(1, 2, 5, 6)), rng.normal(size=(3, 2, 2, 3))
    graph = graph_of(lambda x: tc.conv(x, weight, padding=1, algorithm="im2col"), x.shape)
    values = tc.compile(graph).run_stage("lower_conv", x, values=True)
    want = torch.nn.functional.unfold(torch.tensor(x), (2, 3), padding=1)
    assert_close(values["conv.im2col"].reshape(want.shape), want)


def test_dumps_are_the_same_on_every_run():
    """The children get the network's source, since importing this file would import torch."""
    code = f"""
import numpy as np, tinyconv as tc
{inspect.getsource(small_network)}
graph = tc.Graph()
graph.output(small_network(graph.input("x", {SHAPE})))
program = tc.compile(graph, threads=2)
print(*map(program.dump, program.stages))
"""
    options = {"capture_output": True, "check": True, "cwd": Path(__file__).parents[2]}
    first, second = (
        subprocess.run(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed}, **options
        )
        for seed in "12"
    )
    assert first.stdout == second.stdout


def test_names_stay_text(rng):
    name = 'x"\n} define void @evil() { %s \\00 é'
    graph = tc.Graph()
    graph.output(tc.relu(graph.input(name, (4,)), name=name + "!"), name)
    program, x = tc.compile(graph), rng.normal(size=4)
    assert_close(program(**{name: x}), np.maximum(x, 0))
    assert "evil" not in program.dump("llvm") and len(program.dump("graph").splitlines()) == 3


@pytest.mark.parametrize(
    "hold",
    [lambda y: y, lambda y: y[1:, ::2], lambda y: y.view(np.int32), torch.from_numpy, memoryview],
)
def test_a_large_result_is_reused_only_after_its_last_view_is_gone(hold, rng):
    double = tc.compile(graph_of(lambda x: 2 * x, (200, 300)))
    first, second = rng.normal(size=(2, 200, 300)).astype(np.float32)
    result = double(first)
    address, held = result.ctypes.data, hold(result)
    del result
    assert all(double(second).ctypes.data != address for _ in range(3))
    np.testing.assert_array_equal(np.asarray(held), np.asarray(hold(2 * first)))
    del held
    assert double(second).ctypes.data == address


def test_one_dict_gives_the_inputs_by_name(rng):
    graph, (a, b) = tc.Graph(), rng.normal(size=(2, 5))
    graph.output(graph.input("a", (5,)) - graph.input("b/0", (5,)))
    program = tc.compile(graph)
    assert_close(program({"b/0": b, "a": a}), a - b)
    assert_close(program({"b/0": b}, a=a), a - b)
    for mistake, message in ({"a": a}, "'b/0' is missing"), ({"c": a}, "got 'c', but"):
        with pytest.raises(tc.InputError, match=message):
            program(mistake)
    with pytest.raises(tc.InputError, match="both in a dict and as a keyword"):
        program({"a": a, "b/0": b}, a=a)


def test_an_array_with_keys_is_no_dict(rng):
    class Series(np.ndarray):
        def keys(self):
            return range(len(self))

    x = rng.normal(size=5)
    assert_close(tc.compile(graph_of(tc.neg, (5,)))(x.view(Series)), -x)


def test_an_arena_grows_at_once_and_shrinks_after_many_small_calls(rng):
    program = tc.compile(graph_of(lambda x: tc.softmax(tc.cumsum(x, 0), 0), ("n", 64)))
    small, large = rng.normal(size=(3, 64)), np.zeros((200_000, 64), "f4")

    def arena_after(x):
        program(x)
        (workspace,) = program.backend.executable.workspaces.idle
        return workspace.arena_bytes

    least, most = arena_after(small), arena_after(large)
    assert most > large.nbytes > 10 * least
    assert [arena_after(small) for _ in range(17)] == [most] * 16 + [least]
