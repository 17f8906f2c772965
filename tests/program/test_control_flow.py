"""Branches, loops and sizes from the data, against NumPy and torch."""

import pickle
import tracemalloc
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.nn import functional

import tinyconv as tc
from tests.helpers import assert_close, graph_of, saved_and_loaded

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape).astype("float32")


def count_of(mask, **options):
    return tc.measure(tc.sum(mask), **options)


def assert_runs_at_every_stage(program, arrays, want):
    for stage in ("graph", program.stage_before("lower_to_loops"), "lower_to_loops"):
        got = program.run_stage(stage, *arrays)
        for result, expected in zip(got if isinstance(got, tuple) else [got], want, strict=True):
            assert result.shape == expected.shape
            assert_close(result, expected)


def test_a_size_from_the_data_is_a_dynamic_size_from_there_on():
    weight = normal(8, 3, 3, 3)

    def model(x, scores):
        kept = x[: count_of(scores > 0)]
        y = tc.relu(tc.conv(kept, weight, padding=1))
        return y, tc.sum(y, 1)

    graph = graph_of(model, (6, 3, 9, 9), (6,))
    program = tc.compile(graph, checked=True)
    assert program.outputs[0].shape == ("min(count, 6)", 8, 9, 9)
    x = normal(6, 3, 9, 9)
    for count in (2, 0, 6, 1):
        scores = np.where(np.arange(6) < count, 1, -1).astype("float32")
        want = functional.conv2d(torch.tensor(x), torch.tensor(weight), padding=1).relu()[:count]
        y, total = program(x, scores)
        assert y.shape == want.shape
        assert_close(y, want)
        assert_close(total, want.sum(1))
    assert_runs_at_every_stage(program, (x, scores), (want.numpy(), want.sum(1).numpy()))
    out = np.empty((1, 8, 9, 9), "float32"), np.empty((1, 9, 9), "float32")
    assert_close(program(x, scores, out=out)[0], want)
    assert_close(saved_and_loaded(program)(x, scores)[0], want)


def test_layers_that_are_empty_at_the_size_hints_are_planned():
    x, weight = normal(5, 16, 9), normal(16, 16, 3)

    def of_the_rest(x):
        rest = x[: count_of(x[:, 0, 0] > -9, hint=1)][1:]
        return tc.softmax(tc.transpose(rest, 0, 2), 2), tc.conv(rest, weight)

    rest = torch.tensor(x[1:])
    wanted = rest.transpose(0, 2).softmax(2), functional.conv1d(rest, torch.tensor(weight))
    for got, want in zip(tc.compile(graph_of(of_the_rest, x.shape))(x), wanted, strict=True):
        assert_close(got, want)


def test_a_count_from_the_data_is_checked():
    graph = tc.Graph()
    n, x = graph.input("n", (), "int64"), graph.input("x", (5,))
    count = tc.measure(n, name="length")
    graph.output(tc.expand(x, (count, count, 5)) + 1)
    graph.require(count >= 1, "it needs a row")
    program, x = tc.compile(graph, typical={"length": 3}), normal(5)
    with pytest.raises(tc.InputError, match="'length': a size from the data is negative"):
        program(-1, x)
    with pytest.raises(tc.InputError, match="it needs a row"):
        program(0, x)
    for huge in (1 << 20, 1 << 35, 1 << 62):
        with pytest.raises(tc.LimitError, match="memory"):
            program(huge, x)
    assert_close(program(3, x), np.broadcast_to(x + 1, (3, 3, 5)))


def test_a_stated_constraint_is_checked_although_nothing_reads_its_size():
    def doubled(x):
        x.graph.require(count_of(x > 0) >= 1, "it needs a row")
        return x * 2

    def model(x):
        tc.amax(x[x > 9])  # This is dead, and its constraint goes with it.
        return tc.cond(x[0] > 0, lambda y: doubled(y - 3) + x, abs, doubled(x))

    program = tc.compile(pickle.loads(pickle.dumps(graph_of(model, (3,)))))
    assert program(np.float32([1, 2, 3])).tolist() == [-1, 4, 9]
    for x in [-1, 0, -2], [1, 1, 0]:  # They break the outer constraint, and the inner one.
        with pytest.raises(tc.InputError, match="it needs a row"):
            program(np.float32(x))


def test_only_one_branch_runs_and_their_sizes_may_differ():
    graph = tc.Graph()
    x, at = graph.input("x", ("n", 4)), graph.input("at", (2,), "int64")
    weight = normal(4, 4)
    y = tc.cond(
        x.shape[0] >= 3,
        lambda x: {"y": tc.linear(x[at], weight), "top": tc.amax(x[2:], 0)},
        lambda x: {"top": np.float32([1, 2, 3, 4]), "y": -x},
        x,
    )
    graph.output(y["y"] * 2)
    graph.output(y["top"])
    program = tc.compile(pickle.loads(pickle.dumps(graph)), checked=True)
    for rows in (0, 1, 2):
        x = normal(rows, 4)
        got, top = program(x, [7, 9])  # These indices, and the maximum of nothing, would fail.
        assert got.shape == x.shape and top.tolist() == [1, 2, 3, 4]
        assert_close(got, -2 * x)
    x = normal(5, 4)
    assert_runs_at_every_stage(program, (x, [4, 1]), (2 * x[[4, 1]] @ weight.T, x[2:].max(0)))
    assert_close(program(x, [4, 1])[0], 2 * x[[4, 1]] @ weight.T)
    with pytest.raises(tc.InputError, match="out of range"):
        program(x, [7, 9])


@pytest.mark.parametrize(("reverse", "dtype"), [(False, "float32"), (True, "float16")])
def test_a_scan_carries_states_and_stacks_rows(reverse, dtype):
    weight, Pair = normal(5, 5).astype(dtype), namedtuple("Pair", "hidden steps")

    def model(xs, first, scale):
        def step(state, x):
            hidden = tc.tanh(tc.linear(state.hidden, weight) + x * scale)
            return Pair(hidden, state.steps + 1), (hidden, tc.sum(x))

        last, (all_hidden, sums) = tc.scan(step, Pair(first, 0), xs, dim=1, reverse=reverse)
        return last.hidden, last.steps, all_hidden, sums

    program = tc.compile(graph_of(model, (2, "t", 5), (2, 5), (5,), dtype=dtype), checked=True)
    for steps in (0, 1, 7):
        arrays = [normal(*shape).astype(dtype) for shape in [(2, steps, 5), (2, 5), (5,)]]
        xs, hidden, scale = (array.astype("float64") for array in arrays)
        want = np.zeros_like(xs)
        for t in range(steps)[:: -1 if reverse else 1]:
            want[:, t] = hidden = np.tanh(hidden @ weight.T + xs[:, t] * scale)
        expected = hidden, np.array(steps), want, xs.sum((0, 2))
        for got, result in zip(program(*arrays), expected, strict=True):
            assert got.shape == result.shape
            assert_close(got, result, 2e-5 if dtype == "float32" else 1e-3)
    if dtype == "float32":
        assert_runs_at_every_stage(program, arrays, expected)


def test_a_while_loop_may_branch_and_grow_its_state():
    def collatz(n, path):
        following = tc.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1)
        return following, tc.concat([path, following[None]])

    graph = tc.Graph()
    start = graph.input("start", (), "int64")
    graph.output(tc.while_loop(lambda state: state[0] > 1, collatz, (start, start[None]))[1])
    program = tc.compile(graph, checked=True)
    for start in (1, 27, 6):
        want = [start]
        while want[-1] > 1:
            want.append(3 * want[-1] + 1 if want[-1] % 2 else want[-1] // 2)
        assert program(start).tolist() == want
    assert_runs_at_every_stage(program, [np.array(start)], [np.array(want)])
    assert saved_and_loaded(program)(start).tolist() == want


def test_constants_take_the_dtypes_that_they_meet_and_need_no_operand_beside_them():
    def model(x):
        (total, _), _ = tc.scan(lambda s, y: ((s[0] + s[1], s[1] + y), None), (0, 0.0), x)
        _, doubled = tc.while_loop(
            lambda state, limit=2: state[0] < limit,
            lambda i, kept: (i + 1, tc.concat([kept, x[i][None] * 2])),
            (0, np.zeros(0)),
        )
        first = tc.cond(x.shape[0] > 3, lambda: 0.1, lambda: x[0])
        return total, doubled, first, tc.cond(x[0] > 0, lambda: 1, lambda: 0.5)

    x = np.array([-0.1, 0.7, 0.3, 0.9])
    got = tc.compile(graph_of(model, ("n",), dtype="float64"))(x)
    for result, want in zip(got, [np.cumsum(x)[:3].sum(), 2 * x[:2], 0.1, 0.5], strict=True):
        assert_close(result, np.array(want), 1e-15)


def test_a_loop_may_test_a_size_that_is_fixed_at_first():
    def model(x, y):
        return tc.while_loop(lambda s: s.shape[0] < 9, lambda s: tc.concat([s, s]), x), y

    x = normal(3)
    assert_close(tc.compile(graph_of(model, (3,), ("n",)))(x, x)[0], np.tile(x, 4))


def test_a_constant_index_is_wrong_only_in_a_branch_that_runs():
    def model(x):
        table, at = x.graph.constant(normal(4)), x.graph.constant(9, "int64")
        return tc.cond(x > 0, lambda: table[at], lambda: x)

    program = tc.compile(graph_of(model, ()))
    assert program(-2) == -2
    with pytest.raises(tc.InputError, match="out of range"):
        program(2)


def test_a_nan_offset_and_a_negative_scatter_do_not_pass_unseen():
    def model(x, offset):
        noise = tc.rand(x.graph, (tc.sum(x > 0), 2))
        at = tc.cast(x, "int64")
        return tc.deform_conv(x, offset, normal(1, 1, 1)), tc.scatter_add(x, 2, at, x), noise

    program = tc.compile(graph_of(model, (1, 1, 3), (1, 1, 3)))
    moved, _, noise = program([[[0, 1, 2]]], [[[0.5, np.nan, np.inf]]])
    assert np.isnan(moved).tolist() == [[[False, True, False]]] and noise.shape == (2, 2)
    with pytest.raises(tc.InputError, match="out of range"):
        program([[[0, -1, 2]]], [[[0, 0, 0]]])


def test_a_small_result_frees_the_memory_of_a_large_one():
    program = tc.compile(graph_of(tc.arange, (), dtype="int64"))
    tracemalloc.start()
    try:
        assert [len(program(count)) for count in (1 << 20, 3)] == [1 << 20, 3]
        assert tracemalloc.get_traced_memory()[0] < 1 << 20
    finally:
        tracemalloc.stop()


def test_orders_and_indices_come_in_torchs_forms():
    def model(x, lib=tc):
        best, order = lib.topk(x, 2, 0, False, True), lib.sort(x, stable=True)
        return best.values, order.indices, *lib.nonzero(x > 0, as_tuple=True)

    x = normal(4, 3)
    got = tc.compile(graph_of(model, x.shape))(x)
    assert [y.tolist() for y in got] == [y.tolist() for y in model(torch.tensor(x), torch)]


def test_a_call_puts_one_graph_inside_another():
    weight = normal(4, 3, 3, 3)
    inner = graph_of(lambda x: tc.conv(x[: count_of(x[:, 0, 0, 0] > 0)], weight), ("n", 3, "h", 8))
    outer = graph_of(lambda x: (tc.call(inner, x), tc.call(inner, x0=-x)), (4, 3, 6, 8))
    x = normal(4, 3, 6, 8)
    for got, given in zip(tc.compile(outer)(x), (x, -x), strict=True):
        kept = torch.tensor(given[: (given[:, 0, 0, 0] > 0).sum()])
        assert_close(got, functional.conv2d(kept, torch.tensor(weight)))
    with pytest.raises(tc.GraphError, match="call 'call': its input 'x0' is"):
        graph_of(lambda x: tc.call(inner, x), (4, 2, 6, 8))
    with pytest.raises(tc.GraphError, match="conv"):
        graph_of(lambda x: tc.call(inner, x), (4, 3, 2, 8))


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (lambda x: tc.cond(x > 0, abs, abs, x), "it must be one element"),
        (lambda x: tc.cond(x[0] > 0, abs, tc.sum, x), "same ranks and dtypes"),
        (lambda x: tc.cond(x[0] > 0, lambda: (x, x), lambda: x), "nested as"),
        (lambda x: tc.scan(lambda s, y: s + y, x[0], x), "must return a pair"),
        (lambda x: tc.scan(lambda s, y: (s + x, None), 0, x), "same ranks and dtypes"),
        (lambda x: tc.scan(lambda s, y: (s > y, None), x[0], x), "same ranks and dtypes"),
        (lambda x: tc.cond(x[0] > 0, x, -x), "where a function goes"),
        (lambda x: tc.scan(lambda s, y: (s, None), x, (x, x[1:])), "must have 3 steps"),
        (lambda x: tc.while_loop(lambda i: i < 3, lambda i: i + 1, 0), "must be a value"),
        (lambda x: tc.cond(count_of(x > 0) == 0, abs, abs, x), "Python's False"),
        (lambda x: tc.while_loop(lambda s: s.shape[0] != 1, lambda s: s[1:], x), "Python's True"),
        (lambda x: tc.sum(x, tc.argmax(x)), "must be an integer"),
        (lambda x: tc.measure(x[0]), "must be one integer"),
    ],
)
def test_a_mistake_is_named(build, problem):
    with pytest.raises(tc.GraphError, match=problem):
        graph_of(build, (3,))


def test_nothing_escapes_from_a_region_but_its_results():
    graph, leaked = tc.Graph(), []
    x = graph.input("x", (3,))

    def branch():
        leaked.extend([x + 1, count_of(x > 0)])
        return leaked[0]

    y = tc.cond(x[0] > 0, branch, lambda: x)
    with pytest.raises(tc.GraphError, match="only inside a branch"):
        leaked[0] * 2
    graph.output(tc.expand(y, (leaked[1], 3)))
    with pytest.raises(tc.GraphError, match="so no call gives it"):
        tc.compile(graph)
