import ctypes
import threading

import pytest

from tinyconv.runtime.cpu.pool import pool_address

TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
RUN = ctypes.CFUNCTYPE(None, ctypes.c_void_p, TASK, ctypes.c_void_p, ctypes.c_int64)


def run(threads, tasks, work):
    pool = pool_address(threads)
    RUN(ctypes.c_void_p.from_address(pool).value)(
        pool, TASK(lambda _, *rest: work(*rest)), None, tasks
    )


@pytest.mark.parametrize("threads", [2, 3, 8])
def test_every_task_runs_once(threads):
    for tasks in [1, 2, 7, 100] * 20:
        done = []
        run(threads, tasks, lambda task, worker, done=done: done.append((task, worker)))
        assert sorted(task for task, _ in done) == list(range(tasks))
        assert all(0 <= worker < threads for _, worker in done)


def test_tasks_run_at_the_same_time():
    meeting, met = threading.Barrier(3, timeout=60), []
    run(3, 3, lambda task, worker: met.append((meeting.wait(), worker)[1]))
    assert sorted(met) == [0, 1, 2]
