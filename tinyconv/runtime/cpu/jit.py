"""Compiles LLVM IR text to object code, and links object code into this process, with llvmlite."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any

import llvmlite.binding as llvm

from tinyconv.cache import fetch, key_of
from tinyconv.forks import wait_for_at_fork
from tinyconv.ir.target import Cpu
from tinyconv.runtime.cpu.machine_code import optimized

# llvmlite takes this around every call. A fork waits for it, or the child would find it locked.
LOCK = llvm.ffi.lib._lock._lock
wait_for_at_fork(LOCK)

_library_numbers = count()


@dataclass(frozen=True)
class Library:
    """Linked code. It is unloaded when this object is dropped."""

    tracker: Any  # llvmlite's resource tracker, which owns the code

    def address(self, symbol: str) -> int:
        return int(self.tracker[symbol])


@cache
def _linker() -> Any:
    """Returns the one ORC JIT of this process, which uses JITLink."""
    # The older linker maps code and constants separately, and aborts if they land 2 GB apart.
    return llvm.create_lljit_compiler(use_jit_link=True)


def assembly(text: str, cpu: Cpu) -> str:
    """Compiles LLVM IR to assembly text."""
    with LOCK, optimized(text, cpu.triple, cpu.model, cpu.features) as (machine, module):
        return str(machine.emit_assembly(module))


def object_code(text: str, cpu: Cpu) -> bytes:
    """Compiles LLVM IR to the bytes of an object file."""
    with LOCK, optimized(text, cpu.triple, cpu.model, cpu.features) as (machine, module):
        return bytes(machine.emit_object(module))


def code_key(source: object, cpu: Cpu) -> str:
    """Returns the disk cache's key for the code of `source`, which is LLVM IR or a hash of it."""
    return key_of(source, llvm.llvm_version_info, cpu.triple, cpu.model, cpu.features)


def cached_object_code(text: str, cpu: Cpu) -> bytes:
    """Returns `object_code(text, cpu)`, from the disk cache if it is there."""
    with LOCK:  # Of two threads that want the same code, the second then finds it.
        return fetch(code_key(text, cpu), lambda: object_code(text, cpu))


def link(objects: Iterable[bytes], *symbols: str) -> Library:
    """Links object files with each other and with this process, and exposes `symbols`."""
    builder = llvm.JITLibraryBuilder()
    for code in objects:
        builder.add_object_img(code)
    for symbol in symbols:
        builder.export_symbol(symbol)
    with LOCK:
        name = f"tinyconv{next(_library_numbers)}"  # ORC never accepts a name twice.
        return Library(builder.add_current_process().link(_linker(), name))
