import ctypes
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tinyconv as tc
from tests.helpers import assert_close, graph_of
from tinyconv.runtime.cpu.host import host_cpu
from tinyconv.runtime.cpu.native import load_runtime
from tinyconv.runtime.cpu.runtime_code import runtime_code

TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
RUN = ctypes.CFUNCTYPE(None, ctypes.c_void_p, TASK, ctypes.c_void_p, ctypes.c_int64)


def run(threads, tasks, work, kind="pool"):
    pool = getattr(load_runtime(runtime_code(host_cpu())), kind)(threads)
    RUN(ctypes.c_void_p.from_address(pool).value)(
        pool, TASK(lambda _, *rest: work(*rest)), None, tasks
    )


@pytest.mark.parametrize(
    ("threads", "kind"), [(2, "pool"), (3, "pool"), (8, "pool"), (3, "team_pool")]
)
def test_every_task_runs_once(threads, kind):
    for tasks in [1, 2, 7, 100] * 20:
        done = []
        run(threads, tasks, lambda task, worker, done=done: done.append((task, worker)), kind)
        assert sorted(task for task, _ in done) == list(range(tasks))
        assert all(0 <= worker < threads for _, worker in done)


def test_tasks_run_at_the_same_time():
    meeting, met = threading.Barrier(3, timeout=60), []
    run(3, 3, lambda task, worker: met.append((meeting.wait(), worker)[1]))
    assert sorted(met) == [0, 1, 2]


def test_a_team_pool_has_openmps_threads_and_gives_them_back():
    openmp = ctypes.CDLL(None)
    if not hasattr(openmp, "GOMP_parallel_start"):
        pytest.skip("torch has no OpenMP with GNU's interface here")
    meeting, met = threading.Barrier(3, timeout=60), []
    run(3, 3, lambda *_: (meeting.wait(), met.append(openmp.omp_get_thread_num())), "team_pool")
    assert sorted(met) == [0, 1, 2] and not openmp.omp_in_parallel()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_program_borrows_a_team_in_any_thread_but_not_after_a_fork(rng):
    x = rng.standard_normal((64, 4096), "f4")
    program = tc.compile(graph_of(lambda x: tc.softmax(tc.softmax(x, 0) * 64), x.shape), threads=2)
    want = program(x)
    assert "parallel" in program.dump("loops")
    program.backend.borrow_team()

    def check(_=None):
        assert (program(x) == want).all()

    check()
    with ThreadPoolExecutor(3) as callers:
        list(callers.map(check, range(9)))
    (child := multiprocessing.get_context("fork").Process(target=check, daemon=True)).start()
    child.join(60)
    assert child.exitcode == 0


def test_parallel_loops_run_on_one_thread(rng):
    x, weight = rng.normal(size=(1, 2, 3, 3)), rng.normal(size=(2, 2, 3, 3))
    graph = graph_of(lambda x: tc.conv_transpose(x, weight, algorithm="zero_insert"), x.shape)
    program = tc.compile(graph, threads=1)
    want = torch.conv_transpose2d(torch.tensor(x), torch.tensor(weight))
    assert "parallel" in program.dump("tile")
    assert_close(program.run_stage("tile", x), want)
    assert_close(tc.compile(program.ir("tile"), threads=1)(x.astype("f4")), want)
