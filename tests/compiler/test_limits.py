"""Programs that are too large, very long or very wide, and a process that keeps running."""

import cProfile
import pstats
import subprocess
import sys
import tracemalloc
from functools import reduce

import numpy as np
import pytest

import tinyconv as tc
from tests.helpers import ALGORITHMS, assert_matches_torch, graph_of, small_integers
from tinyconv.runtime.quotas import usable_memory


def many_live_values(x):
    """Each is an eighth of the memory, and all are needed again at the end."""
    values = [tc.conv(x, np.arange(2.0, 34).reshape(32, 1, 1))]
    for number in range(10):
        values.append(tc.conv(values[-1], np.eye(32)[..., None] * number))
    return tc.sum(reduce(lambda total, y: tc.conv(total, np.eye(32)[..., None]) + y, values[::-1]))


TOO_LARGE = {
    "an input": (tc.relu, lambda elements: (2 * elements,)),
    "a result": (
        lambda x: tc.conv_transpose(x, [[[1.5]]], stride=10**4),
        lambda c: (1, c // 10**3),
    ),
    "the results together": (lambda x: (x + 1, x + 2, x + 3), lambda elements: (elements // 3,)),
    "values that are live together": (many_live_values, lambda elements: (1, 1, elements // 256)),
    "every address": (tc.relu, lambda elements: (2**40, 2**40)),
}


@pytest.mark.parametrize(("function", "shape"), TOO_LARGE.values(), ids=TOO_LARGE)
def test_too_large_a_program_is_refused_before_any_pass(function, shape, monkeypatch):
    monkeypatch.delattr("tinyconv.compiler.compiling.run_passes")
    tracemalloc.start()
    try:
        with pytest.raises(tc.LimitError, match=r"needs \S+ GiB, and this process may use"):
            tc.compile(graph_of(function, shape(usable_memory() // 4)))
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


def test_too_large_a_plan_is_refused_before_it_is_loaded(monkeypatch, rng):
    """Only the plan shows that two of these are live at once."""
    monkeypatch.delattr("tinyconv.runtime.cpu.building.stored_weights")
    elements = usable_memory() // 6
    graph = graph_of(
        lambda x: tc.sum(tc.softmax(tc.softmax(x * rng.normal(size=(1000, 1)), 0), 1)),
        (elements // 1000,),
    )
    with pytest.raises(tc.LimitError, match="the program needs"):
        tc.compile(graph)


def chain(length):
    """Convolutions, their weights and other ops: `length` nodes after the input."""
    rng = np.random.default_rng(0)

    def link(x, _):
        y = tc.conv(x, rng.normal(size=(4, 4, 3)) / 8, padding=1)
        return tc.flip(tc.tanh(y) + x, 2)

    return graph_of(lambda x: reduce(link, range(length // 5), x), (1, 4, 16))


@pytest.mark.slow
def test_a_chain_of_5000_nodes_compiles():
    graph = chain(5000)
    assert len(graph.network.nodes) > 5000
    assert_matches_torch(graph)


def test_the_work_of_compiling_a_chain_is_linear():
    def python_calls(length):
        with cProfile.Profile() as profile:
            tc.compile(chain(length))
        return pstats.Stats(profile).total_calls

    _, short, long = map(python_calls, (205, 200, 1000))
    assert long < 5.2 * short


@pytest.mark.parametrize(("op", "algorithm"), [*ALGORITHMS, ("conv", "auto")])
@pytest.mark.parametrize("channels", [1, 8])
def test_code_does_not_grow_with_the_kernel(op, algorithm, channels, rng):
    weight, options = rng.normal(size=(channels, channels, 4001)), {"algorithm": algorithm}
    stride, length = (1, 600) if op == "conv" else (2, 100)
    graph = graph_of(
        lambda x: getattr(tc, op)(x, weight, stride=stride, padding=2000, **options),
        (1, channels, length),
    )
    assert assert_matches_torch(graph).dump("llvm").count("\n") < 8000


@pytest.mark.slow
@pytest.mark.skipif(usable_memory() < 12 << 30, reason="needs 12 GiB")
def test_more_than_two_billion_elements(rng):
    """One program writes such a tensor, and another reads it."""
    x, weight = small_integers(rng, (1, 1, 4200, 4096)), small_integers(rng, (128, 1, 1, 1))
    wide = tc.compile(graph_of(lambda x: tc.conv(x, weight), x.shape))(x)
    assert wide.size > 2**31
    for plane, factor in zip(wide[0], weight.flat, strict=True):
        assert np.array_equal(plane, factor * x[0, 0])

    taps = small_integers(rng, (1, 128, 2, 1))
    narrow = tc.compile(graph_of(lambda y: tc.conv(y, taps), wide.shape), winograd=False)(wide)
    upper, lower = weight.reshape(128) @ taps.reshape(128, 2)
    assert np.array_equal(narrow, upper * x[:, :, :-1] + lower * x[:, :, 1:])


# Prints how many bytes the process grew by, over calls and then over programs.
SERVER = """
import gc, resource, numpy as np, tinyconv as tc

def resident():
    gc.collect()
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

def growth(work, warm_up, count):
    for step in range(warm_up + count):
        if step == warm_up:
            before = resident()
        work(step)
    return resident() - before

def serve(length):
    graph, weight = tc.Graph(), rng.normal(size=(256, 64, 3))
    x = graph.input("x", (1, 100 + length, 64), layout="NHWC")
    graph.output(tc.conv(x, weight, algorithm="direct"), layout="NHWC")
    program = tc.compile(graph, threads=2)
    return program, rng.normal(size=program.inputs[0].shape)

def call(program, x):
    program(x)

rng = np.random.default_rng(0)
served = serve(0)
print(growth(lambda _: call(*served), 100, 10_000), growth(lambda n: call(*serve(n)), 150, 300))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat():
    """A leak of one result for each call would be 1 GB; of each program's weights, 59 MB."""
    calls, programs = map(int, subprocess.check_output([sys.executable, "-c", SERVER]).split())
    assert calls < 1 << 20 and programs < 8 << 20
