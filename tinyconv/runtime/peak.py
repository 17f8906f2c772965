"""Measures the roofs of a machine: how fast it can multiply and add, and how fast it can read."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from tinyconv.ir.dtypes import DType
from tinyconv.ir.expr import Buffer, Load
from tinyconv.ir.index import IndexLike, Var, index
from tinyconv.ir.loops import Allocate, Body, Call, For, Kernel, Module, Slot, Store
from tinyconv.ir.target import Cpu, Target
from tinyconv.runtime.cpu.executable import Executable
from tinyconv.runtime.memory import aligned_bytes, view_of

TASKS_EACH, STEPS = 8, 40_000  # for a thread; together a few milliseconds
CACHED_BYTES_EACH, MOST_STREAMED_BYTES = 1 << 28, 1 << 29


@dataclass(frozen=True)
class Roofs:
    """Rates for a second, on all of a program's threads."""

    flops: float
    memory_bytes: float
    cache_bytes: float | None = None  # from each core's second cache


def _probe(cpu: Cpu, dtype: DType, rows: int, repeats: int, multiply: bool) -> Callable[[], None]:
    """Each task feeds `rows` of its own data, `repeats` times over, to independent sums."""
    lanes, chain = cpu.lanes(dtype), Var("chain", 3 * cpu.registers // 4)
    task, row = Var("task", cpu.threads * TASKS_EACH), Var("row", rows)
    x = Buffer("x", (task.extent, rows, chain.extent, lanes), dtype)
    y = Buffer("y", (task.extent, chain.extent, lanes), dtype)
    sums = Buffer("sums", (chain.extent, lanes), dtype, "register")

    def vector(buffer: Buffer, *at: IndexLike) -> Load:
        return Load(buffer, tuple(map(index, (*at, 0))), lanes)

    def each(store: Store) -> Body:
        return (For(chain, (store,), "unrolled"),)

    own = vector(sums, chain)
    term = own * vector(x, task, 0, 0) if multiply else vector(x, task, row, chain)
    body: Body = (
        Allocate(sums),
        *each(Store(own, vector(x, task, 0, chain))),  # LLVM would merge sums that start alike
        For(Var("repeat", repeats), (For(row, each(Store(own, term, "add"))),)),
        *each(Store(vector(y, task, chain), own)),
    )
    kernel = Kernel(
        "probe", (x, y), (For(task, body, "parallel" if cpu.threads > 1 else "serial"),)
    )
    slots = {b.name: Slot(b, "argument", position) for position, b in enumerate((x, y))}
    arrays = [view_of(aligned_bytes(buffer.bytes), 0, buffer) for buffer in (x, y)]
    arrays[0][...] = 0  # untouched pages would all be one page, which stays in the cache
    return partial(Executable(Module((kernel,), (Call("probe", ("x", "y")),), slots), cpu), arrays)


def _round_bytes(cpu: Cpu) -> int:
    """Of one row of every task of a probe."""
    return cpu.threads * TASKS_EACH * (3 * cpu.registers // 4) * cpu.vector_bytes


def multiply_add_loop(cpu: Cpu, dtype: DType) -> tuple[Callable[[], None], int]:
    """A call that keeps every multiply-add unit busy, and its floating-point operations."""
    elements = _round_bytes(cpu) // np.dtype(dtype).itemsize
    return _probe(cpu, dtype, 1, STEPS, multiply=True), 2 * elements * STEPS


def _read_loop(cpu: Cpu, held: int, read: int) -> tuple[Callable[[], None], int]:
    """A call that reads about `read` bytes from `held`, and how many it does read."""
    rows, repeats = max(held // _round_bytes(cpu), 1), max(read // held, 1)
    return _probe(cpu, "float32", rows, repeats, multiply=False), rows * repeats * _round_bytes(cpu)


def _best_rate(run: Callable[[], None], amount: int, seconds: float = 0.1) -> float:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < 3:
        run()
        times.append(time.perf_counter() - start)
    return amount / min(times)


@cache
def measure_roofs(target: Target, dtype: DType) -> Roofs:
    if not isinstance(target, Cpu):
        from tinyconv.runtime.cuda.timing import device_rates

        return Roofs(*device_rates(target, dtype))
    streamed = min(4 * target.l3, MOST_STREAMED_BYTES)
    cached = target.threads * TASKS_EACH * target.l2 // 2  # a task repeats its own part
    return Roofs(
        _best_rate(*multiply_add_loop(target, dtype)),
        _best_rate(*_read_loop(target, streamed, streamed)),
        _best_rate(*_read_loop(target, cached, target.threads * CACHED_BYTES_EACH)),
    )
