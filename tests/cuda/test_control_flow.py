"""Branches, loops and sizes from the data, under the emulator, the stub of a driver, or a GPU."""

import signal

import numpy as np
import pytest
import torch

import tinyconv as tc
from tests.cuda.stub import Driver
from tests.helpers import assert_close, graph_of, saved_and_loaded
from tinyconv.runtime.cuda import nvrtc, steps

rng = np.random.default_rng(0)
WEIGHT = rng.normal(size=(4, 4)).astype("float32")


def normal(*shape):
    return rng.normal(size=shape).astype("float32")


def with_every_step():
    """Keeps some rows, branches on their number, and lengthens a path until it is long enough."""
    graph = tc.Graph()
    x, count = graph.input("x", ("n", 4)), graph.input("count", (), "int64")
    at = graph.input("at", (1,), "int64")
    rows = tc.measure(count, name="rows")
    graph.require(rows <= x.shape[0], "there are too few rows")
    kept = tc.linear(x[:rows], WEIGHT)
    graph.output(tc.cond(rows >= 2, lambda x: x[at], lambda x: -x, kept))
    grow = lambda n, path: (n - 1, tc.concat([path, n[None]]))  # noqa: E731
    graph.output(tc.while_loop(lambda state: state[0] > 0, grow, (count, count[None]))[1])
    return graph


def check_every_step(run):
    x = normal(6, 4)
    for count in (5, 0, 1):
        picked, path = run(x, np.array(count), np.array([3]))
        want = x[[3]] @ WEIGHT.T if count >= 2 else -x[:count] @ WEIGHT.T
        assert tuple(picked.shape) == want.shape
        assert_close(picked, want)
        assert path.tolist() == [count, *range(count, 0, -1)]
    for count, problem in [(-1, "is negative"), (7, "too few rows"), (2, "out of range")]:
        with pytest.raises(tc.InputError, match=problem):
            run(x, np.array(count), np.array([3]))


def recurrent():
    def model(xs):
        step = lambda h, x: (new := tc.tanh(tc.linear(h, WEIGHT) + x), new)  # noqa: E731
        return tc.scan(step, np.zeros((2, 4), "float32"), xs)[1]

    return graph_of(model, ("t", 2, 4))


def recurrence_of(xs):
    states = [np.zeros((2, 4))]
    for x in np.asarray(xs):
        states.append(np.tanh(states[-1] @ WEIGHT.T + x))
    return np.array(states)[1:]


def on_stub(driver, program):
    resident = driver.resident(program)

    def run(*arrays):
        call = program.backend.admit(*(tuple(x.shape) for x in arrays))
        return resident.run(list(map(torch.as_tensor, arrays)), (), call)

    return run


@pytest.mark.sanitize
def test_every_kind_of_step_runs(compile_cuda, monkeypatch):
    program = compile_cuda(with_every_step(), checked=True)
    check_every_step(program)
    arrays = normal(6, 4), 4, [1]
    assert tc.compare(program, *arrays)
    monkeypatch.setattr(steps, "LARGEST_INT", 3)
    with pytest.raises(tc.LimitError, match="a CUDA kernel counts up to"):
        program(*arrays)


@pytest.mark.slow
@pytest.mark.device
def test_a_scan_runs_and_is_saved(compile_cuda):
    program = saved_and_loaded(compile_cuda(recurrent()))
    for steps_taken in (5, 0, 1, 5, 5, 3000):
        xs = normal(steps_taken, 2, 4) / 100
        assert program(xs).shape == xs.shape
        assert_close(program(xs)[:5], recurrence_of(xs[:5]))


@pytest.mark.slow
@pytest.mark.device
def test_ctrl_c_ends_a_loop_and_too_large_a_size_is_refused(compile_cuda):
    graph = tc.Graph()
    n = graph.input("n", (), "int64")
    last = tc.while_loop(lambda i: i < 0, lambda i: i - 1, n)
    graph.output(tc.expand(last, (tc.measure(last),) * 2) + 1)
    program = compile_cuda(graph)
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            program(-1)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
    for huge in (1 << 20, 1 << 35, 1 << 62):
        with pytest.raises(tc.LimitError, match="memory"):
            program(huge)
    assert program(2).tolist() == [[3, 3], [3, 3]]


def test_a_callers_graph_captures_a_scan_but_no_size_from_the_data(on_gpu):
    if not on_gpu:
        pytest.skip("needs --gpu")
    scan, branching = (tc.compile(g, target="cuda") for g in (recurrent(), with_every_step()))
    xs, graph = torch.randn(5, 2, 4, device="cuda"), torch.cuda.CUDAGraph()
    others = xs[:, 0], torch.tensor(3, device="cuda"), torch.tensor([0], device="cuda")
    scan(xs), branching(*others)
    with torch.cuda.graph(graph):
        result = scan(xs)
        with pytest.raises(tc.TargetError, match="reads a size"):
            branching(*others)
    xs.normal_()
    graph.replay()
    assert_close(result.cpu(), recurrence_of(xs.cpu()))


def test_a_device_waits_only_to_read_a_size(monkeypatch):
    driver, program = Driver(monkeypatch), tc.compile(with_every_step(), target="cuda")
    run = on_stub(driver, program)
    run(normal(6, 4), np.array(3), np.array([0]))
    assert driver.waits == 1 + 1 + 4  # the rows, the branch, and each test of the loop
    check_every_step(run)
    assert driver.captures == 0
    with driver.callers_capture(), pytest.raises(tc.TargetError, match="reads a size"):
        run(normal(6, 4), np.array(3), np.array([0]))
    if nvrtc.is_available():
        assert program.backend.cubin


def test_a_scan_is_one_cuda_graph(monkeypatch):
    driver, program = Driver(monkeypatch), tc.compile(recurrent(), target="cuda", checked=True)
    run = on_stub(driver, program)
    for steps_taken in (5, 5, 5, 0, 0):
        xs = normal(steps_taken, 2, 4)
        assert_close(run(xs)[0], recurrence_of(xs))
    assert (driver.captures, driver.waits) == (2, 0)
    xs = torch.randn(3, 2, 4)
    with driver.callers_capture() as graph:
        (result,) = run(xs)
    xs.normal_()
    graph.replay()
    assert_close(result, recurrence_of(xs))
    seconds, _ = driver.resident(program).time_kernels([xs], program.backend.admit((3, 2, 4)))
    assert max(seconds) == pytest.approx(3e-3)


@pytest.mark.slow
@pytest.mark.device
def test_a_stream_carries_a_scans_state(compile_cuda):
    stream, xs = compile_cuda(recurrent()).stream("t"), normal(7, 2, 4)
    chunks = [stream.push(xs[start:end]) for start, end in [(0, 3), (3, 3), (3, 5), (5, 7)]]
    assert_close(np.concatenate(chunks), recurrence_of(xs))
