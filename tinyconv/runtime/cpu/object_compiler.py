"""Compiles each kernel as soon as its passes end, in helper processes where there are many.

Threads would not do: llvmlite lets one at a time into LLVM, and the passes hold the GIL. A helper
that fails costs only time, since this process compiles whatever is missing at the end.
"""

from __future__ import annotations

import hashlib
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import llvmlite

from tinyconv.cache import keep, recall
from tinyconv.codegen.llvm import emit_alone, emit_module
from tinyconv.codegen.llvm.prepare import emit_prepare
from tinyconv.ir.loops import Kernel, Module
from tinyconv.ir.target import Cpu
from tinyconv.runtime.cpu import jit, machine_code
from tinyconv.runtime.cpu.interrupts import work_of
from tinyconv.runtime.cpu.pool import pool_source
from tinyconv.runtime.quotas import usable_cores

KERNELS_FOR_A_HELPER, MOST_HELPERS = 5, 7
UNNAMED = "unnamed.kernel"


class MachineCode(NamedTuple):
    objects: list[bytes]
    work: int  # which decides whether a call should let Ctrl-C in


class ObjectCompiler(ExitStack):
    """Each kernel is an object file named by its content, so that programs can share it."""

    def __init__(self, cpu: Cpu, checked: bool, expected_kernels: int = 0) -> None:
        super().__init__()
        self.cpu, self.checked = cpu, checked
        self.symbols: dict[str, str] = {}
        self.objects: dict[str, bytes] = {}
        self.pending: dict[str, str] = {}
        self.helpers: list[subprocess.Popen[bytes]] = []
        cores = min(cpu.threads, usable_cores())
        count = min(cores - 1, expected_kernels // KERNELS_FOR_A_HELPER, MOST_HELPERS)
        # Where Python is embedded, `sys.executable` is some other program.
        if count and Path(sys.executable or "").name.lower().startswith("python"):
            with suppress(OSError):
                self._start_helpers(count)

    def _start_helpers(self, count: int) -> None:
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="tinyconv-")))
        processor = self.cpu.triple, self.cpu.model, self.cpu.features
        command = [sys.executable, "-SP", machine_code.__file__, str(self.folder), *processor]
        variables = os.environ | {"PYTHONPATH": str(Path(llvmlite.__file__).parents[1])}
        quiet = subprocess.DEVNULL
        for _ in range(count):
            helper = subprocess.Popen(
                command, 0, None, subprocess.PIPE, quiet, quiet, env=variables
            )
            self.helpers.append(self.enter_context(helper))
            self.callback(helper.kill)
        # While the graph's passes run, they are free for the code that every program needs.
        for text in pool_source(self.cpu), emit_prepare("float32"):
            if not recall(key := jit.code_key(text, self.cpu)):
                self._offer(key, text)
                self.callback(self._keep_if_done, key)

    def _keep_if_done(self, key: str) -> None:
        with suppress(OSError):
            keep(key, (self.folder / f"{key}.o").read_bytes())

    def _tell_helpers(self, line: str) -> None:
        for helper in (helper for helper in self.helpers if helper.poll() is None):
            assert helper.stdin
            with suppress(OSError):
                helper.stdin.write(f"{line}\n".encode())

    def add(self, kernel: Kernel) -> None:
        """Kernels come in the module's order, with their scratch placed."""
        checked_as = len(self.symbols) + 1 if self.checked else None
        text = emit_alone(replace(kernel, name=UNNAMED), self.cpu, checked_as)
        symbol = self.symbols[kernel.name] = f"k{hashlib.sha256(text.encode()).hexdigest()[:32]}"
        if symbol in self.objects or symbol in self.pending:
            return
        if code := recall(jit.code_key(symbol, self.cpu)):
            self.objects[symbol] = code
            return
        self.pending[symbol] = text.replace(f"@{UNNAMED}", f"@{symbol}")
        self._offer(symbol, self.pending[symbol])

    def _offer(self, job: str, text: str) -> None:
        if self.helpers:
            with suppress(OSError):
                (self.folder / job).write_text(text, encoding="utf-8")
                self._tell_helpers(job)

    def finish(self, module: Module) -> MachineCode:
        for kernel in module.kernels[len(self.symbols) :]:
            self.add(kernel)
        self._tell_helpers("")
        entry = emit_module(module, self.cpu, self.checked, self.symbols)
        own = [jit.cached_object_code(entry, self.cpu)]
        made = {}
        for symbol in reversed(self.pending) if self.helpers else ():
            if machine_code.claim(self.folder / symbol):
                made[symbol] = jit.object_code(self.pending[symbol], self.cpu)
        for helper in self.helpers if self.pending else ():
            helper.wait()
        for symbol, text in self.pending.items():
            if self.helpers and (done := self.folder / f"{symbol}.o").exists():
                made[symbol] = done.read_bytes()
            self.objects[symbol] = made.get(symbol) or jit.object_code(text, self.cpu)
            keep(jit.code_key(symbol, self.cpu), self.objects[symbol])
        return MachineCode([*self.objects.values(), *own], work_of(module))
