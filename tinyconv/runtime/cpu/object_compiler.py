"""Compiles a program's kernels to object files in parallel, each as soon as its passes end.

Threads would not do: llvmlite lets one at a time into LLVM, and the passes hold the GIL. So helper
processes run `machine_code.py`, and share a temporary folder with this one:

1. This process writes a job's LLVM IR to a file, and tells every helper its name.
2. Whoever renames the file first compiles it. A helper leaves the result as NAME.o.
3. When the passes have ended, this process takes jobs too, starting from the last.

A helper that fails costs only time, since this process compiles whatever is missing at the end.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import llvmlite

from tinyconv.cache import keep, recall
from tinyconv.codegen.llvm.module import emit_kernel_modules, emit_module
from tinyconv.codegen.llvm.prepack import emit_prepack
from tinyconv.codegen.llvm.shape_function import table_layout
from tinyconv.codegen.llvm.steps import numbered_steps
from tinyconv.ir.loops import Kernel
from tinyconv.ir.module import Call, Module, expected_calls
from tinyconv.ir.sizes import size_hint
from tinyconv.ir.target import Cpu
from tinyconv.ir.work import count_accesses
from tinyconv.processes import Helpers
from tinyconv.runtime.cpu import jit, machine_code
from tinyconv.runtime.cpu.artefact import MachineCode
from tinyconv.runtime.cpu.runtime_code import runtime_code, runtime_source
from tinyconv.runtime.quotas import usable_cores
from tinyconv.runtime.status import Suspects

KERNELS_FOR_A_HELPER = 5  # Fewer do not repay the start of a process.
MOST_HELPERS = 7
ACCESSES_PER_STREAMED_BYTE = 2  # A byte to or from memory takes as long as this many.
ACCESSES_PER_CALL = 128  # So does a kernel's call, with the copies that a loop makes around it.


def work_of(module: Module) -> int:
    """Estimates a call's time at the size hints, in loads and stores that hit the cache."""
    of_kernels = {kernel.name: count_accesses(kernel.body) for kernel in module.kernels}
    accesses = streamed = 0
    for call, times in expected_calls(module.steps):
        accesses += times * (of_kernels[call.kernel] + ACCESSES_PER_CALL)
        streamed += times * sum(size_hint(module.slots[x].buffer.bytes) for x in call.arguments)
    return max(accesses, ACCESSES_PER_STREAMED_BYTE * streamed)


def spare_cores(cpu: Cpu) -> int:
    """Counts the cores that helpers may use while a program is compiled."""
    return min(cpu.threads, usable_cores()) - 1


@contextmanager
def start_helpers(cpu: Cpu, expected_kernels: int) -> Iterator[Helpers]:
    """Starts as many helpers for an `ObjectCompiler` as will pay, and ends them afterwards."""
    count = min(spare_cores(cpu), expected_kernels // KERNELS_FOR_A_HELPER, MOST_HELPERS)
    command = [machine_code.__file__, cpu.triple, cpu.model, cpu.features]
    with Helpers() as helpers:
        helpers.start(count, command, [str(Path(llvmlite.__file__).parents[1])])
        yield helpers


class ObjectCompiler:
    """Compiles the kernels given to `add`, and at `finish` the rest of their module.

    A symbol is a hash of its code, so programs share equal kernels and nests by the disk cache.
    Any `helpers` must come from `start_helpers`.
    """

    def __init__(self, cpu: Cpu, checked: bool, helpers: Helpers | None = None) -> None:
        self.cpu = cpu
        self.checked = checked
        self.symbols: dict[str, str] = {}  # by the kernel's name
        self.objects: dict[str, bytes] = {}  # object code, by symbol
        self.pending: dict[str, str] = {}  # LLVM IR that was not in the cache, by symbol
        self.helpers = helpers or Helpers()
        self.common_jobs: list[str] = []  # the cache's keys for code that every program needs
        if self.helpers.processes:
            self._offer_common_jobs()

    def _offer_common_jobs(self) -> None:
        # While the graph's passes run, the helpers are free for the code that every program needs.
        for text in runtime_source(self.cpu), emit_prepack():
            key = jit.code_key(text, self.cpu)
            if not recall(key):
                self._offer(key, text)
                self.common_jobs.append(key)

    def _cache_common_jobs(self) -> None:
        for key in self.common_jobs:
            with suppress(OSError):
                keep(key, (self.helpers.folder / f"{key}.o").read_bytes())

    def _offer(self, job: str, text: str) -> None:
        """Lets the helpers, if there are any, compile the LLVM IR `text` under the name `job`."""
        if self.helpers.processes:
            with suppress(OSError):
                (self.helpers.folder / job).write_text(text, encoding="utf-8")
                self.helpers.tell(job)

    def add(self, kernel: Kernel) -> None:
        """Queues a kernel whose scratch is placed. Kernels must come in the module's order."""
        checked_as = len(self.symbols) + 1 if self.checked else None
        for symbol, text in emit_kernel_modules(kernel, self.cpu, checked_as).items():
            self.symbols[kernel.name] = symbol  # The kernel's own comes last.
            if symbol in self.objects or symbol in self.pending:
                continue
            if code := recall(jit.code_key(symbol, self.cpu)):
                self.objects[symbol] = code
            else:
                self.pending[symbol] = text
                self._offer(symbol, text)

    def _compile_with_helpers(self) -> dict[str, bytes]:
        """Compiles the jobs that no helper has, waits for the rest, and returns code by symbol."""
        compiled = {}
        for symbol in reversed(self.pending):
            if machine_code.claim(self.helpers.folder / symbol):
                compiled[symbol] = jit.object_code(self.pending[symbol], self.cpu)
        self.helpers.wait()
        for symbol in self.pending:
            path = self.helpers.folder / f"{symbol}.o"
            if path.exists():
                compiled[symbol] = path.read_bytes()
        return compiled

    def finish(self, module: Module) -> MachineCode:
        """Compiles all of `module` that is still missing, and returns its object files."""
        for kernel in module.kernels[len(self.symbols) :]:
            self.add(kernel)
        self.helpers.tell("")  # There will be no more jobs.
        entry_text = emit_module(module, self.cpu, self.checked, self.symbols)
        entry_code = jit.cached_object_code(entry_text, self.cpu)
        compiled = self._compile_with_helpers() if self.helpers.processes and self.pending else {}
        for symbol, text in self.pending.items():
            self.objects[symbol] = compiled.get(symbol) or jit.object_code(text, self.cpu)
            keep(jit.code_key(symbol, self.cpu), self.objects[symbol])
        self._cache_common_jobs()

        buffers = [slot.buffer for slot in module.arguments]
        steps, numbers = numbered_steps(module), itertools.count()
        return MachineCode(
            cpu=self.cpu,
            objects=(*self.objects.values(), entry_code),
            runtime=runtime_code(self.cpu),
            table=table_layout(module),
            dtypes=tuple(buffer.dtype for buffer in buffers),
            calls=tuple(next(numbers) if isinstance(step, Call) else None for step in steps),
            problems=module.problems,
            may_never_end=module.may_never_end,
            queues=len(module.queues),
            weight_bytes=module.weight_bytes,
            suspects=Suspects.of(module) if self.checked or module.checks_indices else None,
            work=work_of(module),
            elements=sum(size_hint(buffer.size) for buffer in buffers),
        )
