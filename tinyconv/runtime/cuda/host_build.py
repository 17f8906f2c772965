"""Builds generated CUDA C as a program for the host, which is how the emulator runs it.

Such a program consists of headers that stand in for CUDA, the kernels, and a `main` that
launches them. It finds all its buffers in one `MemoryImage`.
"""

from __future__ import annotations

import os
import shlex
import subprocess
from importlib.resources import files
from itertools import accumulate
from pathlib import Path

from tinyconv.codegen.cuda import Launch
from tinyconv.errors import CompilerError, TargetError
from tinyconv.ir.expr import CACHE_LINE
from tinyconv.ir.module import Module, Slot
from tinyconv.ir.sizes import ceil_div

# A fortified `longjmp` would refuse the emulator's jumps from one fiber's stack to another's.
FLAGS = ["-std=c++17", "-w", "-fno-strict-aliasing", "-fno-exceptions", "-U_FORTIFY_SOURCE"]


class MemoryImage:
    """The layout of all of a call's memory as one range of bytes.

    A cache line for the emulator's header comes first, then the weights, the arena and the
    arguments. `weights` and `arena` are offsets, and `bytes` is the total. Any heap follows.
    """

    def __init__(self, module: Module) -> None:
        self.weights = CACHE_LINE
        self.arena = self.weights + module.weight_bytes
        sizes = (whole_lines(s.buffer.bytes) if s.block is None else 0 for s in module.arguments)
        *self._arguments, self.bytes = accumulate(sizes, initial=self.arena + module.value_bytes)

    def offset(self, slot: Slot) -> int:
        if slot.space == "argument":
            return self._arguments[slot.position]
        return (self.weights if slot.space == "weights" else self.arena) + slot.position


def whole_lines(size: int) -> int:
    return ceil_div(size, CACHE_LINE) * CACHE_LINE


def headers(*names: str) -> str:
    """Returns the text of some headers in this folder, joined."""
    return "".join((files(__package__) / name).read_text(encoding="utf-8") for name in names)


def entry_point(launch: Launch, has_status_word: bool) -> str:
    """Returns the C++ of an `emulator::Kernel`, which calls a launch's function."""
    pointers = len(launch.arguments) + 1 if has_status_word else len(launch.arguments)
    arguments = [f"pointers[{i}]" for i in range(pointers)]
    arguments += [f"emulator::sizes[{i}]" for i in range(len(launch.sizes))]
    return f"[](const emulator::Pointer *pointers) {{ {launch.function}({', '.join(arguments)}); }}"


def build(text: str, output: Path, *options: str) -> None:
    """Compiles the C++ `text` with the compiler that `CXX` names, or `c++`."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    command = [*compiler, *FLAGS, *options, "-x", "c++", "-", "-o", str(output)]
    try:
        built = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    except OSError as error:
        raise TargetError(
            f"emulate=True needs a C++ compiler ({error}); install g++, or name one in CXX"
        ) from None
    if built.returncode:
        raise CompilerError(f"{compiler[0]} refused the CUDA C:\n{built.stderr[:2000]}")
