"""Measures a machine's roofline: how fast it can multiply and add, and how fast it can read.

The profiler compares each kernel with these rates. On a CPU, the probes are small kernels written
in the loop IR, so they go through the same back end as a program's.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from tinyconv.ir.dtypes import DType
from tinyconv.ir.expr import Buffer, Load
from tinyconv.ir.index import IndexLike, Var, index
from tinyconv.ir.loops import Allocate, Body, For, Kernel, Store
from tinyconv.ir.module import Call, Module, Slot
from tinyconv.ir.target import Cpu, Target
from tinyconv.runtime.cpu.executable import Executable
from tinyconv.runtime.memory import aligned_bytes, view_of

# With these two, a call of the multiply-add probe takes a few milliseconds.
TASKS_PER_THREAD = 8
STEPS = 40_000
CACHED_BYTES_PER_THREAD = 1 << 28  # that a call of the L2 probe reads
MOST_STREAMED_BYTES = 1 << 29  # that the memory probe allocates


@dataclass(frozen=True)
class Roofs:
    """A machine's peak rates per second, on all of a program's threads."""

    flops: float
    memory_bytes: float
    cache_bytes: float | None = None  # from each core's L2 cache; None on a GPU


def _accumulators(cpu: Cpu) -> int:
    """Returns how many independent sums hide an instruction's latency, without a spill."""
    return 3 * cpu.registers // 4


def _probe(cpu: Cpu, dtype: DType, rows: int, repeats: int, multiply: bool) -> Callable[[], None]:
    """Compiles this kernel over whole vectors, and returns a function that calls it.

    for task in parallel:
        for repeat, row, chain:
            sums[chain] += sums[chain] * x[task, 0, 0] if multiply else x[task, row, chain]
        y[task] = sums
    """
    lanes = cpu.lanes(dtype)
    task = Var("task", cpu.threads * TASKS_PER_THREAD)
    row = Var("row", rows)
    chain = Var("chain", _accumulators(cpu))
    x = Buffer("x", (task.extent, rows, chain.extent, lanes), dtype)
    y = Buffer("y", (task.extent, chain.extent, lanes), dtype)
    sums = Buffer("sums", (chain.extent, lanes), dtype, "register")

    def vector(buffer: Buffer, *indices: IndexLike) -> Load:
        return Load(buffer, tuple(map(index, (*indices, 0))), lanes)

    def for_each_chain(store: Store) -> For:
        return For(chain, (store,), "unrolled")

    total = vector(sums, chain)
    term = total * vector(x, task, 0, 0) if multiply else vector(x, task, row, chain)
    body: Body = (
        Allocate(sums),
        for_each_chain(Store(total, vector(x, task, 0, chain))),  # LLVM would merge equal sums.
        For(Var("repeat", repeats), (For(row, (for_each_chain(Store(total, term, "add")),)),)),
        for_each_chain(Store(vector(y, task, chain), total)),
    )
    tasks = For(task, body, "parallel" if cpu.threads > 1 else "serial")
    slots = {"x": Slot(x, "argument", 0), "y": Slot(y, "argument", 1)}
    module = Module((Kernel("probe", (x, y), (tasks,)),), (Call("probe", ("x", "y")),), slots)
    arrays = [view_of(aligned_bytes(buffer.bytes), 0, buffer) for buffer in (x, y)]
    arrays[0][...] = 0  # Untouched pages would all be one page, which stays in the cache.
    return partial(Executable(module, cpu), arrays)


def _row_bytes(cpu: Cpu) -> int:
    """Returns the bytes in one row of a probe's `x`, over all tasks."""
    return cpu.threads * TASKS_PER_THREAD * _accumulators(cpu) * cpu.vector_bytes


def multiply_add_loop(cpu: Cpu, dtype: DType) -> tuple[Callable[[], None], int]:
    """Returns a call that keeps every multiply-add unit busy, and its floating-point operations."""
    elements = _row_bytes(cpu) // np.dtype(dtype).itemsize
    return _probe(cpu, dtype, 1, STEPS, multiply=True), 2 * elements * STEPS


def _read_loop(cpu: Cpu, working_set: int, total: int) -> tuple[Callable[[], None], int]:
    """Returns a call that reads about `total` bytes from `working_set`, and the exact number."""
    rows = max(working_set // _row_bytes(cpu), 1)
    repeats = max(total // working_set, 1)
    return _probe(cpu, "float32", rows, repeats, multiply=False), rows * repeats * _row_bytes(cpu)


def _best_rate(run: Callable[[], None], amount: int, seconds: float = 0.1) -> float:
    """Returns `amount` per second for the fastest call in `seconds`, out of at least three."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return amount / min(times)


@cache
def measure_roofs(target: Target, dtype: DType) -> Roofs:
    """Measures the peak rates of this machine's CPU or GPU, once in a process."""
    if not isinstance(target, Cpu):
        from tinyconv.runtime.cuda.timing import device_rates  # This loads torch.

        return Roofs(*device_rates(target, dtype))
    beyond_l3 = min(4 * target.l3, MOST_STREAMED_BYTES)
    # Each task reads its own part again and again, and that part is half an L2 cache.
    within_l2 = target.threads * TASKS_PER_THREAD * target.l2 // 2
    cached_reads = target.threads * CACHED_BYTES_PER_THREAD
    return Roofs(
        flops=_best_rate(*multiply_add_loop(target, dtype)),
        memory_bytes=_best_rate(*_read_loop(target, beyond_l3, beyond_l3)),
        cache_bytes=_best_rate(*_read_loop(target, within_l2, cached_reads)),
    )
