"""Programs among other threads and processes. Timeouts here only turn a hang into a failure."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tinyconv as tc
from tests.helpers import graph_of, small_integers
from tinyconv.runtime import quotas

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc or sets an affinity")

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np, tinyconv as tc

def build(length, threads=3):
    rng, graph = np.random.default_rng(length), tc.Graph()
    x, weight = (rng.integers(-4, 5, shape).astype("f4") for shape in [(1, 64, length), (64, 64)])
    graph.output(tc.conv(graph.input("x", x.shape), weight[..., None]))
    program, want = tc.compile(graph, threads=threads), np.einsum("oc,ncw->now", weight, x)
    return lambda: np.array_equal(program(x), want)

def forever(work):
    def repeat():
        while work():
            pass
        os._exit(3)
    threading.Thread(target=repeat, daemon=True).start()

def in_a_child(work):
    if not (child := os.fork()):
        signal.alarm(120)
        os._exit(0 if work() else 1)
    assert os.waitpid(child, 0)[1] == 0
"""


def run_script(body, **environment):
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + body]
    done = subprocess.run(command, capture_output=True, timeout=600, env=os.environ | environment)
    assert (done.returncode, done.stderr) == (0, b"")
    return done.stdout.decode().strip()


def test_threads_compile_and_call_at_once():
    def work(seed):
        rng = np.random.default_rng(seed)
        x, weight = small_integers(rng, (1, 9, 700 + seed % 4)), small_integers(rng, (17, 9, 1))
        program = tc.compile(graph_of(lambda x: tc.conv(x, weight), x.shape), threads=2 + seed % 3)
        want = np.einsum("ock,ncw->now", weight, x)
        return all(np.array_equal(program(x), want) for _ in range(50))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(12) as threads:
            assert all(threads.map(work, range(24)))
    finally:
        sys.setswitchinterval(interval)


def test_a_call_releases_the_gil():
    """Python is told never to take it from a thread, so the other runs only if a call lets it."""
    assert "True" in run_script("""
graph = tc.Graph()
graph.output(tc.sum(tc.tanh(graph.input("x", (1 << 22,)))))
program, x, gate, seen = tc.compile(graph, threads=1), np.ones(1 << 22, "f4"), threading.Lock(), []
program(x)
sys.setswitchinterval(1000)
gate.acquire()
threading.Thread(target=lambda: seen.append(gate.acquire())).start()
gate.release()
print(any((program(x), seen)[1] for _ in range(2000)))
""")


@linux_only
def test_a_child_forked_during_calls_has_threads_of_its_own():
    run_script("""
check = build(20_000)
forever(check), forever(check)
for _ in range(20):
    in_a_child(lambda: check() and check() and len(os.listdir("/proc/self/task")) == 3)
""")


def test_a_child_forked_during_a_compilation_can_compile():
    script = """
lengths = iter(range(300, 10**6))
forever(lambda: build(next(lengths))())
for length in range(100, 112):
    time.sleep(0.03)
    in_a_child(lambda: build(length)())
"""
    run_script(script, TINYCONV_CACHE_MB="0")


@pytest.mark.parametrize(
    "work", ["build(20_000)", "lambda: build(int(time.time() % 1 * 999) + 1)()"]
)
def test_the_process_exits_while_a_daemon_calls_or_compiles(work):
    assert run_script(f"forever({work}); time.sleep(1); print('end')") == "end"


@linux_only
def test_idle_workers_sleep(rng):
    def threads():
        return set(Path("/proc/self/task").iterdir())

    def states():
        return [(worker / "stat").read_text() for worker in workers]

    weight, before = rng.normal(size=(32, 32, 3)), threads()
    program = tc.compile(graph_of(lambda x: tc.conv(x, weight), (1, 32, 9000)), threads=11)
    program(*program.sample_inputs())
    workers = threads() - before
    assert len(workers) >= 10
    for _ in range(200):
        earlier = states()
        time.sleep(0.3)
        if states() == earlier:
            return
    pytest.fail("the workers keep running")


@linux_only
def test_the_default_thread_count_follows_the_affinity():
    script = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); g = tc.Graph()\n"
    script += "g.output(g.input('x', (4,)) + 1); print(tc.compile(g).target.threads)"
    assert run_script(script) == "1"


@pytest.mark.parametrize(
    ("membership", "files", "cores", "memory"),
    [
        ("0::/", {"cpu.max": "250000 100000", "memory.max": "4096000"}, 3, 4096000),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 64, None),
        ("0::/", {"cpu.max": "10000 100000"}, 1, None),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "800000 100000"}, 2, None),
        ("0::/host/path", {"cpu.max": "400000 100000"}, 4, None),
        (
            "5:memory:/pod\n4:cpu,cpuacct:/pod",
            {
                "cpu/pod/cpu.cfs_quota_us": "500000",
                "cpu/pod/cpu.cfs_period_us": "100000",
                "memory/pod/memory.limit_in_bytes": "8192000",
            },
            5,
            8192000,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64, None),
    ],
)
def test_container_quotas(membership, files, cores, memory, tmp_path, monkeypatch):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(quotas, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(quotas, "GROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert tc.compile(graph_of(tc.relu, (4,))).target.threads == cores
    if memory:
        with pytest.raises(tc.LimitError):
            tc.compile(graph_of(tc.relu, (memory // 4,)))
    else:
        assert quotas.usable_memory() > 1 << 28
