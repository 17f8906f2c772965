"""Compiles and starts the thread pool, whose code is in `pool.ll`.

All programs with the same number of threads share one pool, which lives as long as the process.
An exported library has a copy of the same code, and a pool in each context.
"""

from __future__ import annotations

import ctypes
import os
from functools import cache
from importlib.resources import files

from tinyconv.codegen.llvm.families import family_of
from tinyconv.ir.target import Cpu
from tinyconv.runtime.cpu.host import host_cpu
from tinyconv.runtime.cpu.jit import LOCK, Library, cached_object_code, link
from tinyconv.runtime.memory import address_of, aligned_bytes

# These follow the layout that `pool.ll` describes.
HEADER_BYTES = 512
WORKER_BYTES = 64
START = "tinyconv_pool_start"

_pools: dict[int, int] = {}  # the address of the pool for each number of threads

# A child has none of its parent's threads, so it starts pools of its own.
os.register_at_fork(after_in_child=_pools.clear)


def pool_bytes(threads: int) -> int:
    return HEADER_BYTES + WORKER_BYTES * threads


def pool_source(cpu: Cpu) -> str:
    """Returns the pool's LLVM IR: `pool.ll`, and the function `pause` for this family of CPUs."""
    hint = family_of(cpu.triple).spin_hint
    call = f"call void @llvm.{hint.name}({hint.parameter} {hint.argument})"
    return (files(__package__) / "pool.ll").read_text(encoding="utf-8") + (
        f"declare void @llvm.{hint.name}({hint.parameter})\n"
        f"define internal void @pause() {{ {call} ret void }}\n"
    )


def _keep_forever(owner: object) -> None:
    """Leaks an object. Workers outlive the interpreter, so their code and memory must too."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


@cache
def _library() -> Library:
    library = link([cached_object_code(pool_source(host_cpu()), host_cpu())], START)
    _keep_forever(library)
    return library


def pool_address(threads: int) -> int:
    """Returns the address of the pool with this many threads, and starts it if there is none."""
    if threads not in _pools:
        with LOCK:
            if threads not in _pools:
                memory = aligned_bytes(pool_bytes(threads))
                _keep_forever(memory)
                signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
                start = signature(_library().address(START))
                start(address_of(memory), threads)
                _pools[threads] = address_of(memory)
    return _pools[threads]


def run_tasks(function: int, closure: int, count: int, threads: int) -> None:
    """Calls the native `function(closure, task, worker)` for each task, as a kernel would."""
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    pool = pool_address(threads)
    # A pool's first word points to the function that runs tasks.
    run = ctypes.CFUNCTYPE(None, pointer, pointer, pointer, number).from_address(pool)
    if count:
        run(pool, function, closure, count)
