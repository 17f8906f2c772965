"""A module of the loop IR as native code, with its weights and its arenas."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np

from tinyconv.codegen.llvm import ENTRY, STATUS_BYTES, emit_module
from tinyconv.errors import CompilerError
from tinyconv.ir.evaluate import Array
from tinyconv.ir.loops import Module
from tinyconv.ir.target import Cpu
from tinyconv.runtime.host import check_runnable
from tinyconv.runtime.jit import link, optimize
from tinyconv.runtime.memory import address_of, aligned_bytes
from tinyconv.runtime.pool import pool_address

SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5)


def _pack_weights(module: Module) -> Array:
    weights = aligned_bytes(module.weight_bytes)
    for slot in module.slots.values():
        if slot.data is not None:
            place = weights[slot.position : slot.position + slot.buffer.bytes]
            place.view(slot.buffer.dtype).reshape(slot.buffer.shape)[...] = slot.data
    return weights


class Executable:
    """Callable from several threads at once: each call borrows an arena of its own."""

    def __init__(self, module: Module, cpu: Cpu, checked: bool = False) -> None:
        check_runnable(cpu)
        self._kernel_names = [kernel.name for kernel in module.kernels]
        self._threads, self._checked = cpu.threads, checked
        self._library = link(optimize(emit_module(module, cpu, checked), cpu), cpu, ENTRY)
        self._entry = SIGNATURE(self._library.address)
        self._weights = _pack_weights(module)
        self._weights_address = address_of(self._weights)
        self._arena_bytes = module.arena_bytes(cpu.threads)
        self._idle_arenas: list[tuple[Array, int]] = []

    def __call__(self, arguments: Sequence[Array]) -> None:
        """`arguments` are the inputs and the outputs, each dense and of its slot's type."""
        pointers = (ctypes.c_void_p * len(arguments))(*map(address_of, arguments))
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
        if status is not None and status[0]:
            raise CompilerError(f"{self._kernel_names[status[0] - 1]} reached outside a buffer")
