"""A module of the loop IR as native code, with its weights and its arenas."""

from __future__ import annotations

import ctypes
import math
import operator
import struct
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tinyconv.codegen.llvm import CANCELLED, ENTRY, STATUS_BYTES, STEP, emit_module
from tinyconv.codegen.llvm.plan import PLAN
from tinyconv.codegen.llvm.queues import QUEUE_BYTES, RELEASE, RESERVE
from tinyconv.errors import LimitError
from tinyconv.ir.evaluate import Array
from tinyconv.ir.loops import Module
from tinyconv.ir.sizes import size_hint
from tinyconv.ir.target import Cpu
from tinyconv.ir.types import Shape
from tinyconv.runtime.backend import Push
from tinyconv.runtime.cpu.host import check_runnable, is_runnable
from tinyconv.runtime.cpu.interrupts import LONG_CALL, run_interruptibly
from tinyconv.runtime.cpu.jit import assembly, link
from tinyconv.runtime.cpu.object_compiler import MachineCode, ObjectCompiler
from tinyconv.runtime.cpu.pool import pool_address
from tinyconv.runtime.cpu.sizes import Sized, Sizer
from tinyconv.runtime.cpu.weights import prepare_weights
from tinyconv.runtime.memory import (
    Results,
    address_of,
    aligned_bytes,
    check_status,
    view_of,
)
from tinyconv.runtime.quotas import check_fits

POINTERS = [ctypes.c_void_p] * 5
NO_STEP = -1
# An arena is given up once so many calls in a row have left most of it, and so many bytes, unused.
IDLE_CALLS, IDLE_BYTES = 16, 1 << 25
NO_ARENA = np.empty(0, np.uint8), 0, IDLE_CALLS


def _cells(shapes: Sequence[Shape]) -> int:
    return sum(map(math.prod, shapes))


class Arenas:
    """Those that no call is using, each with its address and the calls that have left it idle."""

    def __init__(self) -> None:
        self.idle: list[tuple[Array, int, int]] = []


class Executable:
    """Callable from several threads at once: each call borrows an arena of its own."""

    def __init__(
        self, module: Module, cpu: Cpu, checked: bool = False, code: MachineCode | None = None
    ) -> None:
        """With its `code`, the module's outline is enough."""
        check_runnable(cpu)
        code = code or ObjectCompiler(cpu, checked).finish(module)
        self._module = module
        self._threads, self._reports = cpu.threads, checked or module.checks_indices
        extras = [PLAN] * bool(module.shape_constraints.sizes) + [RESERVE, RELEASE] * bool(
            module.queues
        )
        self._library = link(code.objects, ENTRY, STEP, *extras)
        self._entry = ctypes.CFUNCTYPE(None, *POINTERS)(self._library.address(ENTRY))
        self._step = ctypes.CFUNCTYPE(None, *POINTERS, ctypes.c_int64)(self._library.address(STEP))
        self._weights = aligned_bytes(module.weight_bytes)
        prepare_weights(module, self._weights, cpu.threads)
        self._weights_address = address_of(self._weights)
        shapes = [slot.buffer.shape for slot in module.arguments]
        self.fixed = Sized(None, shapes, module.arena_bytes(cpu.threads))
        self.sizer = (
            Sizer(module, self._library, cpu.threads) if module.shape_constraints.sizes else None
        )
        # The work is taken to grow with the arguments.
        self._long = LONG_CALL * max(size_hint(_cells(shapes)), 1) / max(code.work, 1)
        self._is_long = code.work > LONG_CALL
        self._pack_pointers = struct.Struct(
            "P" * (len(shapes) + bool(module.queues) + bool(self.sizer))
        ).pack
        self.arenas = Arenas()

    def __call__(
        self,
        arguments: Sequence[Array],
        entry: Callable[..., None] | None = None,
        sized: Sized | None = None,
        queues: tuple[int, ...] = (),
    ) -> None:
        """`arguments` are the inputs and the outputs, each dense and of its slot's type."""
        sized = sized or self.fixed
        is_long = not entry and (_cells(sized.shapes) > self._long if self.sizer else self._is_long)
        extras = (*queues, ctypes.addressof(sized.table)) if self.sizer else ()
        pointers = self._pack_pointers(*map(address_of, arguments), *extras)
        if not (self._reports or is_long):
            return self._call(pointers, sized, None, entry or self._entry)
        status = aligned_bytes(STATUS_BYTES).view(np.int64)
        call = partial(self._call, pointers, sized, status)
        if is_long:
            run_interruptibly(call, self._entry, partial(status.__setitem__, CANCELLED, 1))
        else:
            call(entry or self._entry)
        check_status(self._module, status[0])

    def _call(
        self,
        pointers: bytes,
        sized: Sized,
        status: Array | None,
        entry: Callable[..., None],
    ) -> None:
        # Even one thread has a pool, since an early stage or edited loops may have parallel loops.
        pool = pool_address(self._threads)
        try:
            memory, address, idle = self.arenas.idle.pop()
        except IndexError:
            memory, address, idle = NO_ARENA
        if len(memory) < sized.arena_bytes or idle == IDLE_CALLS:
            del memory
            memory = aligned_bytes(sized.arena_bytes)
            address = address_of(memory)
        report = None if status is None else address_of(status)
        entry(pointers, self._weights_address, address, pool, report)
        is_idle = len(memory) > 4 * sized.arena_bytes + IDLE_BYTES
        self.arenas.idle.append((memory, address, idle + 1 if is_idle else 0))

    def new_stream(self) -> Callable[[Sequence[Array], Sized], None]:
        """Like a call, with queues of its own. Ctrl-C waits, or a later push could move them."""
        if not self._module.queues:
            return lambda arguments, sized: self(arguments, None, sized)
        queues = np.zeros(len(self._module.queues) * QUEUE_BYTES, np.uint8)
        reserve = ctypes.CFUNCTYPE(ctypes.c_int64, *POINTERS[:2])(self._library.address(RESERVE))
        release = ctypes.CFUNCTYPE(None, POINTERS[0])(self._library.address(RELEASE))
        address = address_of(queues)

        def push(arguments: Sequence[Array], sized: Sized) -> None:
            if not reserve(address, sized.table):
                raise LimitError("the stream has run out of memory; push a shorter chunk")
            self(arguments, self._entry, sized, (address,))

        weakref.finalize(push, lambda *_: release(address), queues, self._library).atexit = False
        return push

    def time_steps(self, arguments: Sequence[Array], sized: Sized) -> list[float]:
        """The seconds that each kernel takes within one call, less what an empty step takes."""
        numbers, stamps = [*[NO_STEP] * 3, *range(len(self._module.calls))], [0.0]

        def run(*pointers: Any) -> None:
            for number in numbers:
                self._step(*pointers, number)
                stamps.append(time.perf_counter())

        self(arguments, run, sized)
        seconds = np.diff(stamps)
        return list(np.maximum(seconds[3:] - seconds[:3].min(), 0))

    def step_results(self, arguments: Sequence[Array], sized: Sized) -> dict[str, Array]:
        """Each kernel's result, copied before a later one can take its memory."""
        module, results = self._module.at(sized.table or ()), {}

        def run(pointers: bytes, weights: int, arena: int, *context: Any) -> None:
            memory = np.ctypeslib.as_array((ctypes.c_uint8 * sized.arena_bytes).from_address(arena))
            for number, call in enumerate(module.calls):
                self._step(pointers, weights, arena, *context, number)
                for name in call.results:
                    slot = module.slots[name]
                    if slot.space == "argument":
                        results[name] = arguments[slot.position].copy()
                    else:
                        results[name] = view_of(memory, slot.position, slot.buffer).copy()

        self(arguments, run, sized)
        return results


class CpuBackend:
    """What a `Program` uses for the CPU. Code for another processor can be read, but not run."""

    stages: tuple[str, ...] = ("llvm", "asm")
    on_device = False

    def __init__(
        self, module: Module, cpu: Cpu, checked: bool, code: MachineCode | None = None
    ) -> None:
        self._module, self._cpu, self._checked = module, cpu, checked
        self._makers = [Results(slot.buffer) for slot in module.arguments]
        self.is_runnable = is_runnable(cpu)
        if self.is_runnable:
            arrays = sum(slot.buffer.bytes for slot in module.arguments)
            needed = module.arena_bytes(cpu.threads) + arrays
            check_fits(
                "the program", module.weight_bytes + needed * (not module.shape_constraints.sizes)
            )
            self._executable = Executable(module, cpu, checked, code)

    def borrow_from(self, arenas: Arenas) -> None:
        self._executable.arenas = arenas

    def dump(self, stage: str, module: Module) -> str:
        text = emit_module(module, self._cpu, self._checked)
        return text if stage == "llvm" else assembly(text, self._cpu)

    def admit(self, *shapes: Shape) -> Sized:
        if not self.is_runnable:
            check_runnable(self._cpu)
        sizer = self._executable.sizer
        return sizer.for_shapes(*shapes) if sizer else self._executable.fixed

    def run(self, inputs: Sequence[Array], into: Sequence[Array] = ()) -> list[Array]:
        arguments, sized = self._with_results(inputs, into)
        self._executable(arguments, None, sized)
        return arguments[len(inputs) :]

    def new_stream(self, queues: int) -> Push:
        check_runnable(self._cpu)
        run, sizer = self._executable.new_stream(), self._executable.sizer
        assert sizer

        def push(given: Iterable[Array], sizes: Sequence[int]) -> list[Array]:
            sized, inputs = sizer.for_sizes(sizes), list(given)
            results = list(
                map(operator.call, self._makers[len(inputs) :], sized.shapes[len(inputs) :])
            )
            run(inputs + results, sized)
            return results

        return push

    def kernel_results(self, inputs: Sequence[Array]) -> dict[str, Array]:
        arguments, sized = self._with_results(inputs)
        return self._executable.step_results(arguments, sized)

    def time_kernels(self, inputs: Sequence[Array]) -> tuple[list[float], float]:
        (arguments, sized), start = self._with_results(inputs), time.perf_counter()
        self._executable(arguments, None, sized)
        whole = time.perf_counter() - start
        return self._executable.time_steps(arguments, sized), whole

    def _with_results(
        self, inputs: Sequence[Array], into: Sequence[Array] = ()
    ) -> tuple[list[Array], Sized]:
        sized, arguments = self.admit(*[x.shape for x in inputs]), [*inputs, *into]
        for place in range(len(arguments), len(self._makers)):
            arguments.append(self._makers[place](sized.shapes[place]))
        return arguments, sized
