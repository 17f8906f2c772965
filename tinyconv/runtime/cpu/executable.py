"""Runs a program on this machine's CPU: `CpuBackend`, and the `Executable` that it calls.

An executable is a module of the loop IR as linked machine code, with its prepacked weights. A call
packs its arrays' addresses, borrows an arena for the values between kernels, and makes one native
call. It is a hot path: a tiny program spends most of its time here.
"""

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
from tinyconv.codegen.llvm.queues import QUEUE_BYTES, RELEASE, RESERVE
from tinyconv.codegen.llvm.shape_function import SHAPE_FUNCTION
from tinyconv.errors import LimitError
from tinyconv.ir.evaluate import Array
from tinyconv.ir.module import Module
from tinyconv.ir.sizes import size_hint
from tinyconv.ir.target import Cpu
from tinyconv.ir.types import Shape
from tinyconv.runtime.backend import Push
from tinyconv.runtime.cpu.host import check_runnable, is_runnable
from tinyconv.runtime.cpu.interrupts import LONG_CALL, run_interruptibly
from tinyconv.runtime.cpu.jit import assembly, link
from tinyconv.runtime.cpu.object_compiler import MachineCode, ObjectCompiler
from tinyconv.runtime.cpu.pool import pool_address
from tinyconv.runtime.cpu.shape_function import CallSizes, NativeShapeFunction
from tinyconv.runtime.cpu.weights import prepack_weights
from tinyconv.runtime.memory import OutputAllocator, address_of, aligned_bytes, view_of
from tinyconv.runtime.quotas import check_fits
from tinyconv.runtime.status import check_status

# The signatures of the functions that `codegen/llvm/module.py` and `queues.py` describe.
_POINTER = ctypes.c_void_p
_ENTRY_PARAMETERS = [_POINTER] * 5
_ENTRY_TYPE = ctypes.CFUNCTYPE(None, *_ENTRY_PARAMETERS)
_STEP_TYPE = ctypes.CFUNCTYPE(None, *_ENTRY_PARAMETERS, ctypes.c_int64)
_RESERVE_TYPE = ctypes.CFUNCTYPE(ctypes.c_int64, _POINTER, _POINTER)
_RELEASE_TYPE = ctypes.CFUNCTYPE(None, _POINTER)

NO_STEP = -1  # a step that calls no kernel
EMPTY_STEPS = 3  # how many of those are timed, to find the overhead of a step

# An arena is oversized for a call if it exceeds four times the need by `SPARE_BYTES`. It is freed
# once it has been oversized for `MOST_OVERSIZED_CALLS` in a row.
SPARE_BYTES = 1 << 25
MOST_OVERSIZED_CALLS = 16
NO_ARENA = np.empty(0, np.uint8), 0, MOST_OVERSIZED_CALLS  # The first call replaces this one.


def _elements(shapes: Sequence[Shape]) -> int:
    return sum(map(math.prod, shapes))


class Arenas:
    """The arenas that no call is using. Several programs may share them."""

    def __init__(self) -> None:
        # Each is (memory, its address, calls in a row for which it was oversized).
        self.idle: list[tuple[Array, int, int]] = []


class Executable:
    """A loaded program. Several threads may call it at once, since each call borrows an arena."""

    def __init__(
        self, module: Module, cpu: Cpu, checked: bool = False, code: MachineCode | None = None
    ) -> None:
        """Compiles and loads `module`. If `code` is given, `module.outline` is enough."""
        check_runnable(cpu)
        code = code or ObjectCompiler(cpu, checked).finish(module)
        is_dynamic = bool(module.shape_constraints.sizes)
        self._module = module
        self._threads = cpu.threads
        self._reports_errors = checked or module.checks_indices
        self.arenas = Arenas()

        symbols, pointer_count = [ENTRY, STEP], len(module.arguments)
        if module.queues:
            symbols += [RESERVE, RELEASE]
            pointer_count += 1
        if is_dynamic:
            symbols.append(SHAPE_FUNCTION)
            pointer_count += 1
        self._library = link(code.objects, *symbols)
        self._entry = _ENTRY_TYPE(self._library.address(ENTRY))
        self._step = _STEP_TYPE(self._library.address(STEP))
        self._pack_pointers = struct.Struct(f"{pointer_count}P").pack

        self._weights = aligned_bytes(module.weight_bytes)
        prepack_weights(module, self._weights, cpu.threads)
        self._weights_address = address_of(self._weights)

        shapes = [slot.buffer.shape for slot in module.arguments]
        self.static_sizes = CallSizes(None, shapes, module.arena_bytes(cpu.threads))
        self.shape_function: NativeShapeFunction | None = None
        if is_dynamic:
            self.shape_function = NativeShapeFunction(module, self._library, cpu.threads)

        # A long call must let Ctrl-C in. With dynamic sizes, the work is taken to be proportional
        # to the number of elements in the arguments.
        self._is_long = code.work > LONG_CALL
        self._long_elements = LONG_CALL * max(size_hint(_elements(shapes)), 1) / max(code.work, 1)

    def __call__(
        self,
        arguments: Sequence[Array],
        entry: Callable[..., None] | None = None,
        sizes: CallSizes | None = None,
        queues: tuple[int, ...] = (),
    ) -> None:
        """Runs the program. `arguments` are its inputs and outputs, dense and of the right types.

        `entry` is called in the place of the entry point, and Ctrl-C then waits for it. A program
        with dynamic sizes needs `sizes`. `queues` holds the address of a stream's queues, if any.
        """
        sizes = sizes or self.static_sizes
        if self.shape_function:
            is_long = not entry and _elements(sizes.shapes) > self._long_elements
            table = ctypes.addressof(sizes.table)
            pointers = self._pack_pointers(*map(address_of, arguments), *queues, table)
        else:
            is_long = not entry and self._is_long
            pointers = self._pack_pointers(*map(address_of, arguments))
        if not (self._reports_errors or is_long):
            return self._call(pointers, sizes, None, entry or self._entry)
        status = aligned_bytes(STATUS_BYTES).view(np.int64)
        call = partial(self._call, pointers, sizes, status)
        if is_long:
            run_interruptibly(call, self._entry, cancel=partial(status.__setitem__, CANCELLED, 1))
        else:
            call(entry or self._entry)
        check_status(self._module, status[0])

    def _call(
        self, pointers: bytes, sizes: CallSizes, status: Array | None, entry: Callable[..., None]
    ) -> None:
        """Calls `entry` with a borrowed arena that is large enough, and gives the arena back."""
        # Even one thread has a pool, since an early stage or edited loops may have parallel loops.
        pool = pool_address(self._threads)
        try:
            memory, address, oversized_calls = self.arenas.idle.pop()
        except IndexError:
            memory, address, oversized_calls = NO_ARENA
        if len(memory) < sizes.arena_bytes or oversized_calls == MOST_OVERSIZED_CALLS:
            del memory  # The old arena goes first, so that the two never exist together.
            memory = aligned_bytes(sizes.arena_bytes)
            address = address_of(memory)
        status_address = None if status is None else address_of(status)
        entry(pointers, self._weights_address, address, pool, status_address)
        is_oversized = len(memory) > 4 * sizes.arena_bytes + SPARE_BYTES
        self.arenas.idle.append((memory, address, oversized_calls + 1 if is_oversized else 0))

    def new_stream(self) -> Callable[[Sequence[Array], CallSizes], None]:
        """Returns a function `push(arguments, sizes)` that calls the program with its own queues.

        Ctrl-C waits for a push to end. Otherwise a later push could move the queues under it.
        """
        if not self._module.queues:
            return lambda arguments, sizes: self(arguments, None, sizes)
        queues = np.zeros(len(self._module.queues) * QUEUE_BYTES, np.uint8)
        address = address_of(queues)
        reserve = _RESERVE_TYPE(self._library.address(RESERVE))
        release = _RELEASE_TYPE(self._library.address(RELEASE))

        def push(arguments: Sequence[Array], sizes: CallSizes) -> None:
            if not reserve(address, sizes.table):
                raise LimitError("the stream has run out of memory; push a shorter chunk")
            self(arguments, self._entry, sizes, (address,))

        # The finalizer's arguments keep the records and the code alive until it has run.
        finalizer = weakref.finalize(push, lambda *_: release(address), queues, self._library)
        finalizer.atexit = False
        return push

    def time_steps(self, arguments: Sequence[Array], sizes: CallSizes) -> list[float]:
        """Returns the seconds that each kernel takes in one call, less those of an empty step."""
        numbers = [NO_STEP] * EMPTY_STEPS + list(range(len(self._module.calls)))
        timestamps = [0.0]

        def run_steps(*pointers: Any) -> None:
            for number in numbers:
                self._step(*pointers, number)
                timestamps.append(time.perf_counter())

        self(arguments, run_steps, sizes)
        seconds = np.diff(timestamps)
        overhead = seconds[:EMPTY_STEPS].min()
        return list(np.maximum(seconds[EMPTY_STEPS:] - overhead, 0))

    def step_results(self, arguments: Sequence[Array], sizes: CallSizes) -> dict[str, Array]:
        """Returns each kernel's results, copied before a later kernel can reuse their memory."""
        module = self._module.at(sizes.table or ())
        results = {}

        def run_steps(pointers: bytes, weights: int, arena: int, *context: Any) -> None:
            memory = np.ctypeslib.as_array((ctypes.c_uint8 * sizes.arena_bytes).from_address(arena))
            for number, call in enumerate(module.calls):
                self._step(pointers, weights, arena, *context, number)
                for name in call.results:
                    slot = module.slots[name]
                    if slot.space == "argument":
                        results[name] = arguments[slot.position].copy()
                    else:
                        results[name] = view_of(memory, slot.position, slot.buffer).copy()

        self(arguments, run_steps, sizes)
        return results


class CpuBackend:
    """The CPU's implementation of `runtime.backend.Backend`, which documents the methods.

    It allocates the outputs, and leaves the call to an `Executable`. Code for another processor has
    none: it can be dumped, but not run.
    """

    stages: tuple[str, ...] = ("llvm", "asm")
    on_device = False

    def __init__(
        self, module: Module, cpu: Cpu, checked: bool, code: MachineCode | None = None
    ) -> None:
        self._cpu = cpu
        self._checked = checked
        self._allocators = [OutputAllocator(slot.buffer) for slot in module.arguments]
        self.is_runnable = is_runnable(cpu)
        if self.is_runnable:
            needed = module.weight_bytes
            if not module.shape_constraints.sizes:  # Otherwise each call checks its own needs.
                needed += module.arena_bytes(cpu.threads)
                needed += sum(slot.buffer.bytes for slot in module.arguments)
            check_fits("the program", needed)
            self._executable = Executable(module, cpu, checked, code)

    def borrow_from(self, arenas: Arenas) -> None:
        """Makes later calls take their arenas from `arenas`, which other programs may share."""
        self._executable.arenas = arenas

    def dump(self, stage: str, module: Module) -> str:
        text = emit_module(module, self._cpu, self._checked)
        return text if stage == "llvm" else assembly(text, self._cpu)

    def admit(self, *shapes: Shape) -> CallSizes:
        if not self.is_runnable:
            check_runnable(self._cpu)
        if shape_function := self._executable.shape_function:
            return shape_function.for_shapes(*shapes)
        return self._executable.static_sizes

    def run(self, inputs: Sequence[Array], into: Sequence[Array] = ()) -> list[Array]:
        arguments, sizes = self._with_outputs(inputs, into)
        self._executable(arguments, None, sizes)
        return arguments[len(inputs) :]

    def new_stream(self, queues: int) -> Push:
        check_runnable(self._cpu)
        run = self._executable.new_stream()
        shape_function = self._executable.shape_function
        assert shape_function

        def push(chunks: Iterable[Array], dynamic_sizes: Sequence[int]) -> list[Array]:
            sizes = shape_function.for_sizes(dynamic_sizes)
            inputs = list(chunks)
            count = len(inputs)
            outputs = list(map(operator.call, self._allocators[count:], sizes.shapes[count:]))
            run(inputs + outputs, sizes)
            return outputs

        return push

    def kernel_results(self, inputs: Sequence[Array]) -> dict[str, Array]:
        arguments, sizes = self._with_outputs(inputs)
        return self._executable.step_results(arguments, sizes)

    def time_kernels(self, inputs: Sequence[Array]) -> tuple[list[float], float]:
        arguments, sizes = self._with_outputs(inputs)
        start = time.perf_counter()
        self._executable(arguments, None, sizes)
        whole_call = time.perf_counter() - start
        return self._executable.time_steps(arguments, sizes), whole_call

    def _with_outputs(
        self, inputs: Sequence[Array], into: Sequence[Array] = ()
    ) -> tuple[list[Array], CallSizes]:
        """Returns a call's arguments, with new arrays for outputs not in `into`, and its sizes."""
        sizes = self.admit(*[x.shape for x in inputs])
        arguments = [*inputs, *into]
        for place in range(len(arguments), len(self._allocators)):
            arguments.append(self._allocators[place](sizes.shapes[place]))
        return arguments, sizes
