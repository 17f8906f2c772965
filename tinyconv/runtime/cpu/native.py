"""The native runtime as this process has it: its functions, its thread pools and its records.

`runtime_code.py` says what is in it. Every program carries its object code, so that a saved one
compiles nothing, and the first to be loaded supplies it for all.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_int64, c_void_p
from functools import cache
from typing import Any, cast

from tinyconv.codegen.llvm.interface import (
    BLOCK_BYTES,
    BLOCKS_OFFSET,
    LIMIT_OFFSET,
    QUEUE_BYTES,
    WORKSPACE_BYTES,
)
from tinyconv.errors import LimitError
from tinyconv.forks import is_forked
from tinyconv.runtime.cpu.jit import LOCK, link
from tinyconv.runtime.memory import address_of, aligned_bytes

SIGNATURES = {
    "tinyconv_call": CFUNCTYPE(c_int64, c_void_p),
    "tinyconv_call_with_team": CFUNCTYPE(c_int64, c_void_p),
    "tinyconv_reserve": CFUNCTYPE(c_void_p, c_void_p),
    "tinyconv_release": CFUNCTYPE(None, c_void_p, c_void_p, c_int64),
    "tinyconv_pool_create": CFUNCTYPE(c_void_p, c_int64),
    "tinyconv_pool_for_team": CFUNCTYPE(None, c_void_p, c_int64, c_void_p, c_void_p),
}
POOL_BYTES = 512  # before its workers' records, as pool.ll has them
WORKER_BYTES = 64


@cache
def _openmp() -> tuple[Any, Any] | None:
    """Finds the functions that start and end a parallel region, if the process has loaded any."""
    process = ctypes.CDLL(None)
    try:
        return process.GOMP_parallel_start, process.GOMP_parallel_end
    except AttributeError:
        return None


class Runtime:
    """The linked runtime. Programs with the same number of threads share one of its pools."""

    def __init__(self, object_code: bytes) -> None:
        library = link([object_code], *SIGNATURES)
        # Workers outlive the interpreter, so their code must too.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
        functions = (signature(library.address(name)) for name, signature in SIGNATURES.items())
        self.call, self._call_with_team, self.reserve, self.release, *for_pools = functions
        self._create_pool, self._make_team_pool = for_pools
        self._team_pools = threading.local()  # Its attributes are this thread's, by their sizes.
        self._pools: dict[int, int] = {}
        # A child has none of its parent's threads, so it starts pools of its own.
        os.register_at_fork(after_in_child=self._pools.clear)

    def pool(self, threads: int) -> int:
        """Returns the address of the pool with this many threads, which it starts if need be."""
        if threads not in self._pools:
            with LOCK:
                if threads not in self._pools:
                    if not (address := self._create_pool(threads)):
                        raise LimitError("there is no memory left for a thread pool")
                    self._pools[threads] = address
        return self._pools[threads]

    def team_pool(self, threads: int) -> int:
        """Returns a pool for this thread's next job, whose workers are its OpenMP team if possible.

        Work that alternates with torch's ops should use it, so as not to compete with that team.
        """
        if not _can_borrow(threads):
            return self.pool(threads)
        pools = vars(self._team_pools)
        if (key := str(threads)) not in pools:
            memory = aligned_bytes(POOL_BYTES + threads * WORKER_BYTES)
            self._make_team_pool(address_of(memory), threads, *_openmp() or ())
            pools[key] = address_of(memory), memory
        return cast(int, pools[key][0])

    def team_call(self, threads: int) -> Callable[[bytes], int]:
        """Returns what stands for `call` where the pool comes from `team_pool`."""
        return self._call_with_team if _can_borrow(threads) else self.call


def _can_borrow(threads: int) -> bool:
    # GNU's OpenMP would wait for ever for the threads that a fork has left behind.
    return threads > 1 and not is_forked() and _openmp() is not None


_loaded: list[Runtime] = []


def load_runtime(object_code: bytes) -> Runtime:
    """Returns the process's runtime, which is linked from `object_code` if there is none yet."""
    with LOCK:
        if not _loaded:
            _loaded.append(Runtime(object_code))
    return _loaded[0]


class Workspace:
    """Owns the arena and the heap of one call at a time, which native code grows and shrinks."""

    def __init__(self, runtime: Runtime, most_bytes: int) -> None:
        self.table: tuple[Any, Any] = None, None  # a call's sizes, and its private copy of them
        self._release = runtime.release
        self._record = (c_int64 * (WORKSPACE_BYTES // 8))()
        self._record[LIMIT_OFFSET // 8] = most_bytes
        self.address = ctypes.addressof(self._record)

    def block(self, number: int) -> int:
        """Returns the address of a block's memory."""
        return c_int64.from_address(self._record[BLOCKS_OFFSET // 8] + number * BLOCK_BYTES).value

    @property
    def arena_bytes(self) -> int:
        return int(self._record[1])

    def __del__(self) -> None:
        self._release(self._record, None, 0)


class Queues:
    """Owns the past values of one stream."""

    def __init__(self, runtime: Runtime, count: int) -> None:
        self._release, self._count = runtime.release, count
        self._records = (c_int64 * (count * QUEUE_BYTES // 8))()
        self.address = ctypes.addressof(self._records)

    def __del__(self) -> None:
        self._release(None, self._records, self._count)
