import ctypes
import threading

import pytest
import torch

import tinyconv as tc
from tests.helpers import assert_close, graph_of
from tinyconv.runtime.cpu.host import host_cpu
from tinyconv.runtime.cpu.native import load_runtime
from tinyconv.runtime.cpu.runtime_code import runtime_code

TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
RUN = ctypes.CFUNCTYPE(None, ctypes.c_void_p, TASK, ctypes.c_void_p, ctypes.c_int64)


def run(threads, tasks, work):
    pool = load_runtime(runtime_code(host_cpu())).pool(threads)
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


def test_parallel_loops_run_on_one_thread(rng):
    x, weight = rng.normal(size=(1, 2, 3, 3)), rng.normal(size=(2, 2, 3, 3))
    graph = graph_of(lambda x: tc.conv_transpose(x, weight, algorithm="zero_insert"), x.shape)
    program = tc.compile(graph, threads=1)
    want = torch.conv_transpose2d(torch.tensor(x), torch.tensor(weight))
    assert "parallel" in program.dump("tile")
    assert_close(program.run_stage("tile", x), want)
    assert_close(tc.compile(program.ir("tile"), threads=1)(x.astype("f4")), want)
