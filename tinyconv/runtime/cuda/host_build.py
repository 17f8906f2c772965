"""Builds generated CUDA C as a program for the host, which is how the emulator runs it.

Such a program consists of headers that stand in for CUDA, the kernels, and a table of their
launches. It finds all its buffers in one `MemoryImage`.
"""

from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Sequence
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

READ_NUMBER = """\
#include <stdio.h>
static long read_number() { long n = 0; scanf("%ld", &n); return n; }"""


class MemoryImage:
    """The layout of all of a call's memory as one range of bytes.

    A cache line for the emulator's header comes first, then the weights, the arena and the
    arguments. `weights` and `arena` are offsets, and `bytes` is the total.
    """

    def __init__(self, module: Module) -> None:
        self.weights = CACHE_LINE
        self.arena = self.weights + module.weight_bytes
        sizes = (ceil_div(s.buffer.bytes, CACHE_LINE) * CACHE_LINE for s in module.arguments)
        *self._arguments, self.bytes = accumulate(sizes, initial=self.arena + module.value_bytes)

    def offset(self, slot: Slot) -> int:
        if slot.space == "argument":
            return self._arguments[slot.position]
        return (self.weights if slot.space == "weights" else self.arena) + slot.position


def headers(*names: str) -> str:
    """Returns the text of some headers in this folder, joined."""
    return "".join((files(__package__) / name).read_text(encoding="utf-8") for name in names)


def _launch_numbers(module: Module, launch: Launch, image: MemoryImage) -> list[int]:
    """Returns the offset and bytes of each buffer of a launch, its sizes, and its blocks."""
    numbers = []
    for name in launch.arguments:
        slot = module.slots[name]
        numbers += [image.offset(slot), slot.buffer.bytes]
    return [*numbers, *launch.sizes, launch.blocks]


def launch_table(module: Module, launches: Sequence[Launch], checked: bool) -> str:
    """Returns C++ that defines `launches`, an array of `emulator::Launch` that ends in a null one.

    With dynamic sizes, the program reads the table's numbers from stdin: see `launch_table_input`.
    """
    image = MemoryImage(module)
    is_dynamic = bool(module.shape_constraints.sizes)
    has_status_word = checked or module.checks_indices
    lines = [READ_NUMBER] if is_dynamic else []
    entries = []
    for position, launch in enumerate(launches):
        array, buffers = f"numbers{position}", len(launch.arguments)
        numbers = _launch_numbers(module, launch, image)
        initializers = ["read_number()" if is_dynamic else str(n) for n in numbers]
        lines.append(f"static const long {array}[] = {{{', '.join(initializers)}}};")

        pointers = buffers + 1 if has_status_word else buffers
        arguments = [f"pointers[{i}]" for i in range(pointers)]
        arguments += [f"{array}[{2 * buffers + i}]" for i in range(len(launch.sizes))]
        call = f"{launch.function}({', '.join(arguments)});"
        fields = [
            f"[](const emulator::Pointer *pointers) {{ {call} }}",
            f"unsigned({array}[{len(numbers) - 1}])",
            str(launch.threads),
            str(launch.shared_bytes),
            str(buffers),
            f"(const emulator::Span *){array}",
        ]
        entries.append(f"{{{', '.join(fields)}}},")
    return "\n".join([*lines, "static const emulator::Launch launches[] = {", *entries, "{}};\n"])


def launch_table_input(module: Module, launches: Sequence[Launch]) -> str:
    """Returns what a program with dynamic sizes reads from stdin, given one call's numbers."""
    image = MemoryImage(module)
    return " ".join(str(n) for launch in launches for n in _launch_numbers(module, launch, image))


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
