"""Builds CUDA C for the host, with the compiler that `CXX` names, or `c++`."""

from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from tinyconv.codegen.cuda import Launch
from tinyconv.errors import CompilerError, TargetError
from tinyconv.ir.loops import Module
from tinyconv.runtime.memory import Image

FLAGS = ["-std=c++17", "-w", "-fno-strict-aliasing", "-fno-exceptions", "-U_FORTIFY_SOURCE"]


def headers(*names: str) -> str:
    return "".join((files(__package__) / name).read_text(encoding="utf-8") for name in names)


def launch_plan(module: Module, launches: Sequence[Launch], checked: bool) -> str:
    """Defines `plan`, whose offsets are those of the module's `Image`."""
    image, lines, entries = Image(module), [], []
    for number, launch in enumerate(launches):
        slots = [module.slots[name] for name in launch.arguments]
        call = ", ".join(f"a[{i}]" for i in range(len(slots) + checked))
        spans = ", ".join(f"{{{image.offset(slot)}, {slot.buffer.bytes}}}" for slot in slots)
        lines.append(f"static const emulator::Span spans{number}[] = {{{spans}}};")
        shape = f"{launch.blocks}, {launch.threads}, {launch.shared_bytes}"
        entries.append(
            f"{{[](const emulator::Pointer *a) {{ {launch.function}({call}); }}, "
            f"{shape}, {len(slots)}, spans{number}}},"
        )
    return "\n".join([*lines, "static const emulator::Launch plan[] = {", *entries, "{}};\n"])


def build(text: str, output: Path, *options: str) -> None:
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
