"""Ctrl-C during a long call."""

import signal
import threading

import numpy as np
import pytest

import tinyconv as tc
from tests.helpers import graph_of, small_integers
from tinyconv.runtime.cpu import executable, interrupts


def test_only_long_programs_pay_for_it(rng):
    def is_long(length):
        weight = rng.normal(size=(64, 64, 101))
        return (
            interrupts.work_of(
                tc.compile(graph_of(lambda x: tc.conv(x, weight), (64, length))).ir()
            )
            > interrupts.LONG_CALL
        )

    assert is_long(10**6) and not is_long(10**3)


@pytest.mark.parametrize("threads", [1, 2])
def test_the_caller_is_free_at_once_and_the_rest_is_skipped(threads, rng, monkeypatch):
    monkeypatch.setattr(executable, "LONG_CALL", 0)
    weight, x = small_integers(rng, (16, 16, 3)), small_integers(rng, (1, 16, 4000))
    graph = graph_of(lambda x: tc.conv(x, weight), x.shape)
    program = tc.compile(graph, threads=threads, winograd=False)
    real, interrupted, ended = executable.Executable._call, threading.Event(), threading.Event()

    def slow_to_start(*arguments):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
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
