"""Ctrl-C during a long call."""

import signal
import threading
import time

import numpy as np
import pytest

import tinyconv as tc
from tests.helpers import graph_of, small_integers
from tinyconv.runtime.cpu import executable, interrupts
from tinyconv.runtime.cpu.object_compiler import work_of


def test_only_long_programs_pay_for_it(rng):
    def is_long(length):
        weight = rng.normal(size=(64, 64, 101))
        return (
            work_of(tc.compile(graph_of(lambda x: tc.conv(x, weight), (64, length))).ir())
            > executable.LONG_CALL
        )

    assert is_long(10**6) and not is_long(10**3)
    tiny_steps = graph_of(lambda x: tc.scan(lambda s, y: (s + y, None), 0, x)[0], (10**8,))
    assert work_of(tc.compile(tiny_steps).ir()) > executable.LONG_CALL


@pytest.fixture
def press_ctrl_c(monkeypatch):
    """Every call counts as long. A background job starts with SIGINT ignored, so it is set here."""
    monkeypatch.setattr(executable, "LONG_CALL", 0)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_call_that_has_not_started_is_skipped(threads, rng, monkeypatch, press_ctrl_c):
    weight, x = small_integers(rng, (16, 16, 3)), small_integers(rng, (1, 16, 4000))
    graph = graph_of(lambda x: tc.conv(x, weight), x.shape)
    program = tc.compile(graph, threads=threads, winograd=False)
    real, interrupted, ended = executable.Executable._call, threading.Event(), threading.Event()

    def slow_to_start(*arguments):
        press_ctrl_c()
        assert interrupted.wait(60)
        real(*arguments)
        ended.set()

    result = np.full(program.outputs[0].shape, 0.5, "f4")
    with monkeypatch.context() as patch:
        patch.setattr(executable.Executable, "_call", slow_to_start)
        with pytest.raises(KeyboardInterrupt):
            program.backend.run([x], [result])
    interrupted.set()
    assert ended.wait(60) and (result == 0.5).all()
    assert tc.compare(program, x).error == 0


@pytest.mark.parametrize(("threads", "batch"), [(1, 100), (1, "n"), (2, 100)])
def test_a_kernel_stops_part_way_and_then_writes_no_more(threads, batch, rng, press_ctrl_c):
    weight, x = rng.normal(size=(32, 32, 1001)), rng.normal(size=(100, 32, 1500)).astype("f4")
    graph = graph_of(lambda x: tc.conv(x, weight, algorithm="direct"), (batch, 32, 1500))
    program, out = tc.compile(graph, threads=threads), np.zeros((100, 32, 500), "f4")

    def press_at_the_first_write():
        while not out[:, 0, 0].any():
            time.sleep(0.001)
        press_ctrl_c()

    threading.Thread(target=press_at_the_first_write, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        program(x, out=out)
    left = out.copy()
    time.sleep(0.1)
    assert np.array_equal(out, left) and (out == 0).mean() > 0.01


def test_a_second_ctrl_c_does_not_end_the_wait(press_ctrl_c):
    cancelled, ended = threading.Semaphore(0), threading.Event()

    def entry():
        for _ in range(2):
            press_ctrl_c()
            assert cancelled.acquire(timeout=60)
            time.sleep(0.05)
        ended.set()

    with pytest.raises(KeyboardInterrupt):
        interrupts.run_interruptibly(lambda enter: enter(), entry, cancelled.release)
    assert ended.is_set()


def test_a_loop_that_never_ends_stops(monkeypatch, press_ctrl_c):
    monkeypatch.undo()  # Such a loop needs no help to count as long.
    graph = graph_of(
        lambda x: tc.while_loop(lambda n: n != 0, lambda n: n - 2, x), (), dtype="int64"
    )
    program = tc.compile(graph)
    threading.Timer(0.05, press_ctrl_c).start()
    with pytest.raises(KeyboardInterrupt):
        program(7)
    assert program(8) == 0
