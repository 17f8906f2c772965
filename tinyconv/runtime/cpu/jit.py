"""LLVM, through llvmlite: IR text to machine code, and machine code into this process."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding.newpassmanagers import NewPassManager

from tinyconv.cache import fetch, key_of
from tinyconv.ir.target import Cpu

# llvmlite takes this around every call. A fork waits for it, or the child would find it locked.
LOCK = llvm.ffi.lib._lock._lock
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()

_library_numbers = count()


@dataclass(frozen=True)
class Library:
    """Linked code. It is unloaded when this object is dropped."""

    tracker: Any

    def address(self, symbol: str) -> int:
        return int(self.tracker[symbol])


@cache
def _machine(triple: str, model: str, features: str) -> Any:
    return llvm.Target.from_triple(triple).create_target_machine(
        model, features, opt=2, reloc="pic", codemodel="small"
    )


@cache
def _linker() -> Any:
    # The older linker maps code and constants separately, and aborts if they land 2 GB apart.
    return llvm.create_lljit_compiler(use_jit_link=True)


@contextmanager
def _optimized(text: str, cpu: Cpu) -> Iterator[tuple[Any, Any]]:
    """A target machine and a module. Loops come vectorised and unrolled; LLVM only cleans up."""
    with LOCK, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        machine = _machine(cpu.triple, cpu.model, cpu.features)
        module.triple, module.data_layout = cpu.triple, str(machine.target_data)
        module.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=1)
        tuning.loop_vectorization = tuning.slp_vectorization = False
        tuning.loop_unrolling = tuning.loop_interleaving = False
        with llvm.create_pass_builder(machine, tuning) as builder:
            manager = builder.getModulePassManager()
            manager.run(module, builder)
            NewPassManager._dispose(manager)  # its own `close` finds an empty `_dispose`, and leaks
            manager.detach()
        yield machine, module


def assembly(text: str, cpu: Cpu) -> str:
    with _optimized(text, cpu) as (machine, module):
        return str(machine.emit_assembly(module))


def object_code(text: str, cpu: Cpu) -> bytes:
    with _optimized(text, cpu) as (machine, module):
        return bytes(machine.emit_object(module))


def cached_object_code(source: object, emit: Callable[[], str], cpu: Cpu) -> bytes:
    """`source` is all that the text from `emit` depends on."""
    key = key_of(source, llvm.llvm_version_info, cpu.triple, cpu.model, cpu.features)
    with LOCK:  # of two threads that want the same code, the second then finds it
        return fetch(key, lambda: object_code(emit(), cpu))


def link(objects: Iterable[bytes], *symbols: str) -> Library:
    builder = llvm.JITLibraryBuilder()
    for code in objects:
        builder.add_object_img(code)
    for symbol in symbols:
        builder.export_symbol(symbol)
    with LOCK:
        name = f"tinyconv{next(_library_numbers)}"
        return Library(builder.add_current_process().link(_linker(), name))
