"""`Executable`: a program's machine code, linked into this process, with its prepacked weights.

A call packs its arrays' addresses into a record, borrows a workspace for the values between
kernels, and makes one native call. It is a hot path: a tiny program spends most of its time here.
"""

from __future__ import annotations

import ctypes
import math
import struct
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tinyconv.codegen.llvm.interface import (
    CALL_FIELDS,
    CANCELLED,
    FIRST_PROBLEM,
    PROGRAM,
    SHAPE_FUNCTION,
    STATUS_BYTES,
    STEP,
    TOO_LARGE,
)
from tinyconv.errors import InputError, LimitError
from tinyconv.runtime.cpu.artefact import MachineCode
from tinyconv.runtime.cpu.host import check_runnable
from tinyconv.runtime.cpu.interrupts import run_interruptibly
from tinyconv.runtime.cpu.jit import Library, link
from tinyconv.runtime.cpu.native import Queues, Workspace, load_runtime
from tinyconv.runtime.cpu.shape_function import CallSizes, NativeShapeFunction
from tinyconv.runtime.memory import OutputAllocator, address_of, aligned_bytes
from tinyconv.runtime.quotas import usable_memory

if TYPE_CHECKING:
    from tinyconv.ir.evaluate import Array

# So many loads and stores take some tenths of a second, beside which a new thread costs nothing.
LONG_CALL = 1 << 31

Deliver = Callable[[int, "Array"], None] | None
"""Takes each output that has a late size, with its place among the arguments."""

NO_STEP = -1  # a step that calls no kernel
EMPTY_STEPS = 4  # how many of those are timed, to find the overhead of a step

_STEP_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)

Entry = Callable[[bytes], int]
"""Takes a call's record, and returns 0 or an error's code."""


class Paused(NamedTuple):
    """Shows a tool the memory of a call, between two of its steps."""

    table: Any
    arena: int  # its address
    workspace: Workspace


class Workspaces:
    """The workspaces that no call is using. Several programs may share them."""

    def __init__(self) -> None:
        self.idle: list[Workspace] = []


def link_program(code: MachineCode) -> Library:
    """Links a program's object files into this process."""
    check_runnable(code.cpu)
    return link(code.objects, PROGRAM, SHAPE_FUNCTION, STEP)


class Executable:
    """A loaded program. Several threads may call it at once, since each call borrows a workspace.

    `weights` returns them prepacked. It is called only once the program is known to fit in memory.
    `library` is the code, if that is linked already. It serves any weights.
    """

    def __init__(
        self,
        code: MachineCode,
        weights: Callable[[], Array],
        threads: int,
        library: Library | None = None,
    ) -> None:
        self._library = library or link_program(code)
        self.code = code
        self.threads = threads
        self.workspaces = Workspaces()
        self.borrows_team = False  # whether its workers are the caller's OpenMP threads
        self._runtime = load_runtime(code.runtime)
        self._program = self._library.address(PROGRAM)
        self._pack_call = struct.Struct(f"{len(CALL_FIELDS) + len(code.dtypes)}P").pack

        self.allocators = list(map(OutputAllocator, code.dtypes))  # for each argument
        self._on_heap = [(n, b) for n, b in enumerate(code.table.blocks) if b is not None]
        self.shape_function = NativeShapeFunction(code.table, self._library, threads)
        self.static_sizes: CallSizes | None = None
        if not code.table.sources:
            self.static_sizes = self.shape_function.for_static_shapes()
        self.weights = weights()
        self._weights_address = address_of(self.weights)

    def work(self, sizes: CallSizes) -> float:
        """Estimates a call's time. It takes that to grow with the elements in the arguments."""
        if self.static_sizes:
            return self.code.work
        return self.code.work * sum(map(math.prod, sizes.shapes)) / max(self.code.elements, 1)

    def __call__(self, arguments: list[Array], sizes: CallSizes, queues: int = 0) -> None:
        """Runs the program on its inputs and outputs, which are dense and of the right types.

        An output that has a late size is replaced in `arguments` by a new array.
        """
        self.call_at(list(map(address_of, arguments)), sizes, queues, arguments.__setitem__)

    def call_at(
        self, addresses: list[int], sizes: CallSizes, queues: int = 0, deliver: Deliver = None
    ) -> None:
        """Runs the program on the memory at these addresses."""
        entry = self._runtime.team_call(self.threads) if self.borrows_team else self._runtime.call
        is_long = self.code.may_never_end or self.work(sizes) > LONG_CALL
        if not (is_long or self.code.suspects):
            self._call(addresses, deliver, sizes, queues, None, entry)
            return
        # Kernels report their errors in the status, by which Ctrl-C can also end a long call.
        status = aligned_bytes(STATUS_BYTES).view(np.int64)
        call = partial(self._call, addresses, deliver, sizes, queues, status)
        if is_long:
            run_interruptibly(call, entry, partial(status.__setitem__, CANCELLED, 1))
        else:
            call(entry)

    def _call(
        self,
        addresses: list[int],
        deliver: Deliver,
        sizes: CallSizes,
        queues: int,
        status: Array | None,
        entry: Entry,
        workspace: Workspace | None = None,
    ) -> None:
        """Calls `entry`, by default with a borrowed workspace. `queues` is an address, or 0."""
        # Even one thread has a pool, since an early stage or edited loops may have parallel loops.
        runtime, threads = self._runtime, self.threads
        pool = runtime.team_pool(threads) if self.borrows_team else runtime.pool(threads)
        workspace = workspace or self._borrow()
        if not self.code.table.is_shared:
            # A call sets each late size before it reads it, so the last call's copy can serve.
            if workspace.table[0] is not sizes:
                workspace.table = sizes, self.shape_function.own_copy(sizes)
            sizes = workspace.table[1]
        record = self._pack_call(
            self._program,
            self._weights_address,
            pool,
            workspace.address,
            sizes.address,
            queues,
            0 if status is None else address_of(status),
            *addresses,
        )
        error = entry(record)
        if status is not None:
            if self.code.suspects:
                self.code.suspects.check(status[0])
            if status[CANCELLED]:
                return
        if error:
            self._raise(error)
        for place, block in self._on_heap:
            assert deliver
            output = self.allocators[place](self.shape_function.shape_in(sizes, place))
            ctypes.memmove(address_of(output), workspace.block(block), output.nbytes)
            deliver(place, output)
        self.workspaces.idle.append(workspace)

    def _borrow(self) -> Workspace:
        try:
            return self.workspaces.idle.pop()
        except IndexError:
            return Workspace(self._runtime, usable_memory())

    def _raise(self, error: int) -> None:
        if error <= FIRST_PROBLEM:
            raise InputError(self.code.problems[FIRST_PROBLEM - error])
        raise LimitError("the call has run out of memory; use a smaller input")

    def new_stream(self) -> Callable[[list[Array], CallSizes], None]:
        """Returns a function `push(arguments, sizes)` that calls the program with new queues."""
        if not self.code.queues:
            return self
        queues = Queues(self._runtime, self.code.queues)
        return lambda arguments, sizes: self(arguments, sizes, queues.address)

    # For the tools.

    def take_steps(
        self, arguments: list[Array], sizes: CallSizes, after: Callable[[int | None, Paused], None]
    ) -> None:
        """Makes a call step by step, and then gives `after` each step's entry in `code.calls`.

        Some steps that do nothing come first.
        """
        step, workspace = _STEP_SIGNATURE(self._library.address(STEP)), self._borrow()
        status = aligned_bytes(STATUS_BYTES).view(np.int64)

        def entry(record: bytes) -> int:
            if not (arena := self._runtime.reserve(record)):
                return TOO_LARGE
            address = struct.unpack_from("P", record, 8 * CALL_FIELDS.index("table"))[0]
            paused = Paused(type(sizes.table).from_address(address), arena, workspace)
            for _ in range(EMPTY_STEPS):
                step(record, arena, NO_STEP)
                after(None, paused)
            number = 0
            while 0 <= number < len(self.code.calls) and not status[0]:
                call, number = self.code.calls[number], step(record, arena, number)
                if number >= 0:
                    after(call, paused)
            return min(number, 0)

        addresses = list(map(address_of, arguments))
        self._call(addresses, arguments.__setitem__, sizes, 0, status, entry, workspace)

    def time_steps(self, arguments: list[Array], sizes: CallSizes) -> list[float]:
        """Returns the seconds that each kernel call takes in all, less those of an empty step."""
        calls: list[int | None] = []
        timestamps: list[float] = []

        def after(call: int | None, _: Paused) -> None:
            timestamps.append(time.perf_counter())
            calls.append(call)

        self.take_steps(arguments, sizes, after)
        seconds = np.diff(timestamps)
        overhead = seconds[: EMPTY_STEPS - 1].min()
        totals = [0.0 for call in self.code.calls if call is not None]
        for call, spent in zip(calls[1:], seconds, strict=True):
            if call is not None:
                totals[call] += max(spent - overhead, 0)
        return totals
