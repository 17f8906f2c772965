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
from tinyconv.ir.expr import Buffer, Expr, Load
from tinyconv.ir.index import IndexLike, Var, index
from tinyconv.ir.loops import Allocate, Body, For, Kernel, Store
from tinyconv.ir.module import Call, Module, Slot
from tinyconv.ir.target import Cpu, Target
from tinyconv.runtime.cpu.building import backend_of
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


class _ProbeKernel:
    """The loops and buffers that the CPU's probes share. They differ only in the term they add.

        for task in parallel:
            sums = x[task, 0]
            for repeat, row, chain:
                sums[chain] += <term>
            y[task] = sums

    Each element there is a whole vector. A *chain* is one sum in a register: each of its additions
    waits for the one before, but those of different chains overlap.
    """

    def __init__(self, cpu: Cpu, dtype: DType, rows: int) -> None:
        self.cpu = cpu
        self.lanes = cpu.lanes(dtype)
        self.task = Var("task", cpu.threads * TASKS_PER_THREAD)
        self.row = Var("row", rows)
        self.chain = Var("chain", _accumulators(cpu))
        self.x = Buffer("x", (self.task.extent, rows, self.chain.extent, self.lanes), dtype)
        self.y = Buffer("y", (self.task.extent, self.chain.extent, self.lanes), dtype)
        self.sums = Buffer("sums", (self.chain.extent, self.lanes), dtype, "register")

    def vector(self, buffer: Buffer, *indices: IndexLike) -> Load:
        """Returns the whole vector `buffer[*indices, :]`."""
        first_lane = 0
        return Load(buffer, tuple(map(index, (*indices, first_lane))), self.lanes)

    def compile(self, term: Expr, repeats: int) -> Callable[[], None]:
        """Compiles the kernel that adds `term`, and returns a function that calls it."""
        x, y, task, chain = self.x, self.y, self.task, self.chain

        def for_each_chain(store: Store) -> For:
            return For(chain, (store,), "unrolled")

        total = self.vector(self.sums, chain)
        add_rows = For(self.row, (for_each_chain(Store(total, term, "add")),))
        body: Body = (
            Allocate(self.sums),
            # Each sum starts from its own part of `x`, or LLVM would merge the chains into one.
            for_each_chain(Store(total, self.vector(x, task, 0, chain))),
            For(Var("repeat", repeats), (add_rows,)),
            for_each_chain(Store(self.vector(y, task, chain), total)),
        )
        tasks = For(task, body, "parallel" if self.cpu.threads > 1 else "serial")
        slots = {"x": Slot(x, "argument", 0), "y": Slot(y, "argument", 1)}
        module = Module((Kernel("probe", (x, y), (tasks,)),), (Call("probe", ("x", "y")),), slots)
        arrays = [view_of(aligned_bytes(buffer.bytes), 0, buffer) for buffer in (x, y)]
        arrays[0][...] = 0  # Untouched pages would all be one page, which stays in the cache.
        executable = backend_of(module, self.cpu, checked=False).executable
        return partial(executable, arrays, executable.shape_function.for_static_shapes())


def _row_bytes(cpu: Cpu) -> int:
    """Returns the bytes in one row of a probe's `x`, over all tasks."""
    return cpu.threads * TASKS_PER_THREAD * _accumulators(cpu) * cpu.vector_bytes


def multiply_add_loop(cpu: Cpu, dtype: DType) -> tuple[Callable[[], None], int]:
    """Returns a call that keeps every multiply-add unit busy, and its floating-point operations."""
    elements = _row_bytes(cpu) // np.dtype(dtype).itemsize
    probe = _ProbeKernel(cpu, dtype, rows=1)
    factor = probe.vector(probe.x, probe.task, 0, 0)  # The same one serves every step of a task.
    term = probe.vector(probe.sums, probe.chain) * factor
    return probe.compile(term, STEPS), 2 * elements * STEPS


def _read_loop(cpu: Cpu, working_set: int, total: int) -> tuple[Callable[[], None], int]:
    """Returns a call that reads about `total` bytes from `working_set`, and the exact number."""
    rows = max(working_set // _row_bytes(cpu), 1)
    repeats = max(total // working_set, 1)
    probe = _ProbeKernel(cpu, "float32", rows)
    term = probe.vector(probe.x, probe.task, probe.row, probe.chain)
    return probe.compile(term, repeats), rows * repeats * _row_bytes(cpu)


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
