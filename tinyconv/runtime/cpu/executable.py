"""`Executable`: a program's machine code, linked into this process, with its prepacked weights.

A call packs its arrays' addresses into a record, borrows a workspace for the values between
kernels, and makes one native call. It is a hot path: a tiny program spends most of its time here.
"""

from __future__ import annotations

import ctypes
import math
import struct
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from tinyconv.codegen.llvm.interface import (
    CALL_FIELDS,
    CANCELLED,
    PROGRAM,
    SHAPE_FUNCTION,
    STATUS_BYTES,
    STEP,
)
from tinyconv.errors import LimitError
from tinyconv.runtime.cpu.artefact import MachineCode
from tinyconv.runtime.cpu.host import check_runnable
from tinyconv.runtime.cpu.interrupts import run_interruptibly
from tinyconv.runtime.cpu.jit import link
from tinyconv.runtime.cpu.native import Queues, Workspace, load_runtime
from tinyconv.runtime.cpu.shape_function import CallSizes, NativeShapeFunction
from tinyconv.runtime.memory import address_of, aligned_bytes

if TYPE_CHECKING:
    from tinyconv.ir.evaluate import Array

# So many loads and stores take some tenths of a second, beside which a new thread costs nothing.
LONG_CALL = 1 << 31

NO_STEP = -1  # a step that calls no kernel
EMPTY_STEPS = 3  # how many of those are timed, to find the overhead of a step

_STEP_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)

Entry = Callable[[bytes], int]
"""Takes a call's record, and returns 0 unless memory has run out."""


class Workspaces:
    """The workspaces that no call is using. Several programs may share them."""

    def __init__(self) -> None:
        self.idle: list[Workspace] = []


class Executable:
    """A loaded program. Several threads may call it at once, since each call borrows a workspace.

    `weights` returns them prepacked. It is called only once the program is known to fit in memory.
    """

    def __init__(self, code: MachineCode, weights: Callable[[], Array], threads: int) -> None:
        check_runnable(code.cpu)
        self.code = code
        self.threads = threads
        self.workspaces = Workspaces()
        self._runtime = load_runtime(code.runtime)
        self._library = link(code.objects, PROGRAM, SHAPE_FUNCTION, STEP)
        self._program = self._library.address(PROGRAM)
        self._pack_call = struct.Struct(f"{len(CALL_FIELDS) + len(code.dtypes)}P").pack

        self.shape_function = NativeShapeFunction(code.table, self._library, threads)
        self.static_sizes: CallSizes | None = None
        if not code.table.sources:
            self.static_sizes = self.shape_function.for_static_shapes()
        self.weights = weights()
        self._weights_address = address_of(self.weights)

        # A long call must let Ctrl-C in. With dynamic sizes, the work is taken to be proportional
        # to the number of elements in the arguments.
        self._is_long = code.work > LONG_CALL
        self._long_elements = LONG_CALL * max(code.elements, 1) / max(code.work, 1)

    def __call__(self, arguments: Sequence[Array], sizes: CallSizes) -> None:
        """Runs the program on its inputs and outputs, which are dense and of the right types."""
        is_long = self._is_long
        if not self.static_sizes:
            is_long = sum(map(math.prod, sizes.shapes)) > self._long_elements
        if is_long:
            self._run_interruptibly(arguments, sizes)
        elif self.code.suspects:
            self._run(arguments, sizes, self._runtime.call)
        else:
            self._call(arguments, sizes, 0, 0, self._runtime.call)

    def _call(
        self, arguments: Sequence[Array], sizes: CallSizes, queues: int, status: int, entry: Entry
    ) -> None:
        """Calls `entry` with a borrowed workspace. `queues` and `status` are addresses, or 0."""
        # Even one thread has a pool, since an early stage or edited loops may have parallel loops.
        pool = self._runtime.pool(self.threads)
        idle = self.workspaces.idle
        try:
            workspace = idle.pop()
        except IndexError:
            workspace = Workspace(self._runtime)
        record = self._pack_call(
            self._program,
            self._weights_address,
            pool,
            workspace.address,
            sizes.address,
            queues,
            status,
            *map(address_of, arguments),
        )
        if entry(record):
            raise LimitError("the call has run out of memory; use a smaller input")
        idle.append(workspace)

    def _run(
        self, arguments: Sequence[Array], sizes: CallSizes, entry: Entry, queues: int = 0
    ) -> None:
        """Makes a call that Ctrl-C waits for, and raises any error that the code reports."""
        if not self.code.suspects:
            return self._call(arguments, sizes, queues, 0, entry)
        status = aligned_bytes(STATUS_BYTES).view(np.int64)
        self._call(arguments, sizes, queues, address_of(status), entry)
        self.code.suspects.check(status[0])

    def _run_interruptibly(self, arguments: Sequence[Array], sizes: CallSizes) -> None:
        status = aligned_bytes(STATUS_BYTES).view(np.int64)

        def call(entry: Entry) -> None:  # It keeps `status` alive, if it outlasts a Ctrl-C.
            self._call(arguments, sizes, 0, address_of(status), entry)

        run_interruptibly(call, self._runtime.call, partial(status.__setitem__, CANCELLED, 1))
        if self.code.suspects:
            self.code.suspects.check(status[0])

    def new_stream(self) -> Callable[[Sequence[Array], CallSizes], None]:
        """Returns a function `push(arguments, sizes)` that calls the program with its own queues.

        Ctrl-C waits for a push to end. Otherwise a later push could move the queues under it.
        """
        if not self.code.queues:
            return self
        queues, entry = Queues(self._runtime, self.code.queues), self._runtime.call
        return lambda arguments, sizes: self._run(arguments, sizes, entry, queues.address)

    # For the tools.

    def take_steps(
        self,
        arguments: Sequence[Array],
        sizes: CallSizes,
        walk: Callable[[Callable[[int], None], Array], None],
    ) -> None:
        """Makes a call in which `walk(step, arena)` takes each step itself, by `step(number)`."""
        step = _STEP_SIGNATURE(self._library.address(STEP))

        def entry(record: bytes) -> int:
            arena = self._runtime.reserve(record)
            if arena:
                memory = (ctypes.c_uint8 * sizes.table[self.code.table.arena]).from_address(arena)
                walk(partial(step, record, arena), np.ctypeslib.as_array(memory))
            return not arena

        self._run(arguments, sizes, entry)

    def time_steps(self, arguments: Sequence[Array], sizes: CallSizes) -> list[float]:
        """Returns the seconds that each kernel takes in one call, less those of an empty step."""
        numbers = [NO_STEP] * EMPTY_STEPS + list(range(self.code.steps))
        timestamps = []

        def walk(step: Callable[[int], None], _: Array) -> None:
            timestamps.append(time.perf_counter())
            for number in numbers:
                step(number)
                timestamps.append(time.perf_counter())

        self.take_steps(arguments, sizes, walk)
        seconds = np.diff(timestamps)
        overhead = seconds[:EMPTY_STEPS].min()
        return list(np.maximum(seconds[EMPTY_STEPS:] - overhead, 0))
