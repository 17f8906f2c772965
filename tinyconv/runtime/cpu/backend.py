"""The back end for `target="cpu"`."""

from __future__ import annotations

import operator
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from tinyconv.ir.target import Cpu
from tinyconv.runtime.cpu.executable import Executable, Paused, Workspaces
from tinyconv.runtime.cpu.host import check_runnable
from tinyconv.runtime.cpu.shape_function import CallSizes
from tinyconv.runtime.memory import bytes_at, view_of

if TYPE_CHECKING:
    from tinyconv.ir.evaluate import Array
    from tinyconv.ir.module import Module
    from tinyconv.ir.types import Shape
    from tinyconv.runtime.backend import KernelWatcher, Push


class CpuBackend:
    """The CPU's implementation of `runtime.backend.Backend`, which documents the methods.

    It allocates the outputs, and leaves the call to an `Executable`. Code for another processor has
    none: it can be dumped, but not run.
    """

    stages: tuple[str, ...] = ("llvm", "asm")
    on_device = False

    def __init__(self, cpu: Cpu, checked: bool, executable: Executable | None) -> None:
        self.target = cpu
        self.is_runnable = executable is not None
        self.threads = executable.threads if executable else cpu.threads
        self.argument_count = len(executable.allocators) if executable else 0
        self._checked = checked
        if executable:
            self.executable = executable
            self._allocators = executable.allocators

    def borrow_from(self, workspaces: Workspaces) -> None:
        """Makes later calls take their memory from `workspaces`, which other programs may share."""
        self.executable.workspaces = workspaces

    def borrow_team(self) -> None:
        """Makes later calls run on their caller's OpenMP threads, as torch's own ops do."""
        self.executable.borrows_team = True

    def dump(self, stage: str, module: Module) -> str:
        from tinyconv.codegen.llvm.module import emit_module
        from tinyconv.runtime.cpu.jit import assembly

        text = emit_module(module, self.target, self._checked)
        return text if stage == "llvm" else assembly(text, self.target)

    def admit(self, *shapes: Shape) -> CallSizes:
        if not self.is_runnable:
            check_runnable(self.target)
        return self.executable.static_sizes or self.executable.shape_function.for_shapes(*shapes)

    def output_shapes(self, *shapes: Shape) -> list[Shape]:
        return self.admit(*shapes).shapes[len(shapes) :]

    def run(self, inputs: Sequence[Array], into: Sequence[Array] = ()) -> list[Array]:
        arguments, sizes = self._with_outputs(inputs, into)
        self.executable(arguments, sizes)
        return arguments[len(inputs) :]

    def new_stream(self, queues: int) -> Push:
        check_runnable(self.target)
        run, sizes_for = self.executable.new_stream(), self.executable.shape_function.for_push

        def push(
            shapes: Sequence[Shape], chunks: Iterable[Array], position: int, is_last: bool
        ) -> list[Array]:
            sizes, count = sizes_for(shapes, position, is_last), len(shapes)
            outputs = map(operator.call, self._allocators[count:], sizes.shapes[count:])
            arguments = [*chunks, *outputs]
            run(arguments, sizes)
            return arguments[count:]

        return push

    def watch_kernels(self, module: Module, inputs: Sequence[Array], watch: KernelWatcher) -> None:
        from tinyconv.ir.binding import bind
        from tinyconv.runtime.backend import KernelRun

        arguments, sizes = self._with_outputs(inputs)
        symbols = (*module.shape_constraints.sizes, *module.late_sizes)

        def after(call: int | None, paused: Paused) -> None:
            known = {symbol.name: n for symbol, n in zip(symbols, paused.table, strict=False)}

            def read(name: str) -> Array:
                slot = bind(module.slots[name], known)
                if slot.block is None and slot.space == "argument":
                    return arguments[slot.position].copy()
                start = paused.arena + slot.position
                address = start if slot.block is None else paused.workspace.block(slot.block)
                return view_of(bytes_at(address, slot.buffer.bytes), 0, slot.buffer).copy()

            if call is not None:
                watch(KernelRun(call, known, read))

        self.executable.take_steps(arguments, sizes, after)

    def time_kernels(self, inputs: Sequence[Array]) -> tuple[list[float], float]:
        arguments, sizes = self._with_outputs(inputs)
        start = time.perf_counter()
        self.executable(arguments, sizes)
        whole_call = time.perf_counter() - start
        return self.executable.time_steps(arguments, sizes), whole_call

    def _with_outputs(
        self, inputs: Sequence[Array], into: Sequence[Array] = ()
    ) -> tuple[list[Array], CallSizes]:
        """Returns a call's arguments, with new arrays for outputs not in `into`, and its sizes."""
        sizes = self.admit(*[x.shape for x in inputs])
        arguments = [*inputs, *into]
        for place in range(len(arguments), len(self._allocators)):
            arguments.append(self._allocators[place](sizes.shapes[place]))
        return arguments, sizes
