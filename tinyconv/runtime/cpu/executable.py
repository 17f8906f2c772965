"""A module of the loop IR as native code, with its weights and its arenas."""

from __future__ import annotations

import ctypes
import struct
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tinyconv.codegen.llvm import CANCELLED, ENTRY, STATUS_BYTES, STEP, emit_module
from tinyconv.ir.evaluate import Array
from tinyconv.ir.loops import Module
from tinyconv.ir.target import Cpu
from tinyconv.runtime.cpu.assembler import Assembler, MachineCode
from tinyconv.runtime.cpu.host import check_runnable, is_runnable
from tinyconv.runtime.cpu.interrupts import run_interruptibly
from tinyconv.runtime.cpu.jit import assembly, link
from tinyconv.runtime.cpu.pool import pool_address
from tinyconv.runtime.cpu.weights import prepare_weights
from tinyconv.runtime.memory import (
    address_of,
    aligned_bytes,
    check_status,
    result_maker,
    view_of,
)
from tinyconv.runtime.quotas import check_fits

POINTERS = [ctypes.c_void_p] * 5
NO_STEP = -1


class Executable:
    """Callable from several threads at once: each call borrows an arena of its own."""

    def __init__(
        self, module: Module, cpu: Cpu, checked: bool = False, code: MachineCode | None = None
    ) -> None:
        """With its `code`, the module's outline is enough."""
        check_runnable(cpu)
        code = code or Assembler(cpu, checked).finish(module)
        self._module = module
        self._threads, self._checked, self._is_long = cpu.threads, checked, code.is_long
        self._library = link(code.objects, ENTRY, STEP)
        self._entry = ctypes.CFUNCTYPE(None, *POINTERS)(self._library.address(ENTRY))
        self._step = ctypes.CFUNCTYPE(None, *POINTERS, ctypes.c_int64)(self._library.address(STEP))
        self._weights = aligned_bytes(module.weight_bytes)
        prepare_weights(module, self._weights, cpu.threads)
        self._weights_address = address_of(self._weights)
        self._arena_bytes = module.arena_bytes(cpu.threads)
        self._pack_pointers = struct.Struct("P" * len(module.arguments)).pack
        self._idle_arenas: list[tuple[Array, int]] = []

    def __call__(
        self, arguments: Sequence[Array], entry: Callable[..., None] | None = None
    ) -> None:
        """`arguments` are the inputs and the outputs, each dense and of its slot's type."""
        if not (self._checked or self._is_long):
            return self._call(arguments, entry or self._entry, None)
        status = aligned_bytes(STATUS_BYTES).view(np.int64)
        call = partial(self._call, arguments, entry or self._entry, status)
        if self._is_long and not entry:
            run_interruptibly(call, partial(status.__setitem__, CANCELLED, 1))
        else:
            call()
        check_status(self._module, status[0])

    def _call(
        self, arguments: Sequence[Array], entry: Callable[..., None], status: Array | None
    ) -> None:
        pointers = self._pack_pointers(*map(address_of, arguments))
        pool = pool_address(self._threads) if self._threads > 1 else None
        try:
            arena = self._idle_arenas.pop()
        except IndexError:
            memory = aligned_bytes(self._arena_bytes)
            arena = memory, address_of(memory)
        report = None if status is None else address_of(status)
        entry(pointers, self._weights_address, arena[1], pool, report)
        self._idle_arenas.append(arena)

    def time_steps(self, arguments: Sequence[Array]) -> list[float]:
        """The seconds that each kernel takes within one call, less what an empty step takes."""
        numbers, stamps = [*[NO_STEP] * 3, *range(len(self._module.calls))], [0.0]

        def run(*pointers: Any) -> None:
            for number in numbers:
                self._step(*pointers, number)
                stamps.append(time.perf_counter())

        self(arguments, run)
        seconds = np.diff(stamps)
        return list(np.maximum(seconds[3:] - seconds[:3].min(), 0))

    def step_results(self, arguments: Sequence[Array]) -> dict[str, Array]:
        """Each kernel's result, copied before a later one can take its memory."""
        module, results = self._module, {}

        def run(pointers: bytes, weights: int, arena: int, *context: Any) -> None:
            memory = np.ctypeslib.as_array((ctypes.c_uint8 * self._arena_bytes).from_address(arena))
            for number, call in enumerate(module.calls):
                self._step(pointers, weights, arena, *context, number)
                for name in call.results:
                    slot = module.slots[name]
                    if slot.space == "argument":
                        results[name] = arguments[slot.position].copy()
                    else:
                        results[name] = view_of(memory, slot.position, slot.buffer).copy()

        self(arguments, run)
        return results


class CpuBackend:
    """What a `Program` uses for the CPU. Code for another processor can be read, but not run."""

    stages: tuple[str, ...] = ("llvm", "asm")
    on_device = False

    def __init__(
        self, module: Module, cpu: Cpu, checked: bool, code: MachineCode | None = None
    ) -> None:
        self._module, self._cpu, self._checked = module, cpu, checked
        self._makers = [result_maker(slot.buffer) for slot in module.arguments]
        self.is_runnable = is_runnable(cpu)
        if self.is_runnable:
            arrays = sum(slot.buffer.bytes for slot in module.arguments)
            check_fits(
                "the program", module.weight_bytes + module.arena_bytes(cpu.threads) + arrays
            )
            self._executable = Executable(module, cpu, checked, code)

    def dump(self, stage: str, module: Module) -> str:
        text = emit_module(module, self._cpu, self._checked)
        return text if stage == "llvm" else assembly(text, self._cpu)

    def run(self, inputs: Sequence[Array], into: Sequence[Array] = ()) -> list[Array]:
        arguments = self._with_results([*inputs, *into])
        self._executable(arguments)
        return arguments[len(inputs) :]

    def kernel_results(self, inputs: Sequence[Array]) -> dict[str, Array]:
        arguments = self._with_results(inputs)
        return self._executable.step_results(arguments)

    def time_kernels(self, inputs: Sequence[Array]) -> tuple[list[float], float]:
        arguments, start = self._with_results(inputs), time.perf_counter()
        self._executable(arguments)
        whole = time.perf_counter() - start
        return self._executable.time_steps(arguments), whole

    def _with_results(self, inputs: Sequence[Array]) -> list[Array]:
        if not self.is_runnable:
            check_runnable(self._cpu)
        return [*inputs, *[make() for make in self._makers[len(inputs) :]]]
