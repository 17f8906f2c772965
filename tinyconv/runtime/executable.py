"""A module of the loop IR as native code, with its weights and its arenas."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence

import numpy as np

from tinyconv.codegen.llvm import ENTRY, STATUS_BYTES, emit_module
from tinyconv.ir.evaluate import Array
from tinyconv.ir.loops import Module
from tinyconv.ir.target import Cpu
from tinyconv.runtime.host import check_runnable, is_runnable
from tinyconv.runtime.jit import assembly, link, optimize
from tinyconv.runtime.memory import (
    address_of,
    aligned_bytes,
    check_fits,
    check_status,
    pack_weights,
    result_maker,
)
from tinyconv.runtime.pool import pool_address

SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5)


class Executable:
    """Callable from several threads at once: each call borrows an arena of its own."""

    def __init__(self, module: Module, cpu: Cpu, checked: bool = False) -> None:
        check_runnable(cpu)
        self._module = module
        self._threads, self._checked = cpu.threads, checked
        self._library = link(optimize(emit_module(module, cpu, checked), cpu), cpu, ENTRY)
        self._entry = SIGNATURE(self._library.address)
        self._weights = aligned_bytes(module.weight_bytes)
        pack_weights(module, self._weights)
        self._weights_address = address_of(self._weights)
        self._arena_bytes = module.arena_bytes(cpu.threads)
        self._pack_pointers = struct.Struct("P" * len(module.arguments)).pack
        self._idle_arenas: list[tuple[Array, int]] = []

    def __call__(self, arguments: Sequence[Array]) -> None:
        """`arguments` are the inputs and the outputs, each dense and of its slot's type."""
        pointers = self._pack_pointers(*map(address_of, arguments))
        pool = pool_address(self._threads) if self._threads > 1 else None
        status = aligned_bytes(STATUS_BYTES).view(np.int64) if self._checked else None
        try:
            arena = self._idle_arenas.pop()
        except IndexError:
            memory = aligned_bytes(self._arena_bytes)
            arena = memory, address_of(memory)
        report = None if status is None else address_of(status)
        self._entry(pointers, self._weights_address, arena[1], pool, report)
        self._idle_arenas.append(arena)
        if status is not None:
            check_status(self._module, status[0])


class CpuBackend:
    """What a `Program` uses for the CPU. Code for another processor can be read, but not run."""

    stages: tuple[str, ...] = ("llvm", "asm")
    on_device = False

    def __init__(self, module: Module, cpu: Cpu, checked: bool) -> None:
        self._module, self._cpu, self._checked = module, cpu, checked
        self._makers = [result_maker(slot.buffer) for slot in module.arguments]
        self.is_runnable = is_runnable(cpu)
        if self.is_runnable:
            check_fits("the program", module.weight_bytes + module.arena_bytes(cpu.threads))
            self._executable = Executable(module, cpu, checked)

    def dump(self, stage: str) -> str:
        text = emit_module(self._module, self._cpu, self._checked)
        return text if stage == "llvm" else assembly(optimize(text, self._cpu), self._cpu)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        if not self.is_runnable:
            check_runnable(self._cpu)
        results = [make() for make in self._makers[len(inputs) :]]
        self._executable([*inputs, *results])
        return results
