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
GIVEN = '#include <stdio.h>\nstatic long given() { long n = 0; scanf("%ld", &n); return n; }'


def headers(*names: str) -> str:
    return "".join((files(__package__) / name).read_text(encoding="utf-8") for name in names)


def _numbers(module: Module, launch: Launch, image: Image) -> list[int]:
    slots = (module.slots[name] for name in launch.arguments)
    spans = (n for slot in slots for n in (image.offset(slot), slot.buffer.bytes))
    return [*spans, *launch.sizes, launch.blocks]


def plan_input(module: Module, launches: Sequence[Launch]) -> str:
    """What the plan of a module with open sizes reads, for one that has been fitted to a call."""
    image = Image(module)
    return " ".join(str(n) for launch in launches for n in _numbers(module, launch, image))


def launch_plan(module: Module, launches: Sequence[Launch], checked: bool) -> str:
    """Defines `plan`, whose offsets are those of the module's `Image`."""
    image, lines, entries = Image(module), [GIVEN] * bool(module.shape_constraints.sizes), []
    for number, launch in enumerate(launches):
        own, count = f"numbers{number}", len(launch.arguments)
        numbers = [
            "given()" if module.shape_constraints.sizes else str(n)
            for n in _numbers(module, launch, image)
        ]
        lines.append(f"static const long {own}[] = {{{', '.join(numbers)}}};")
        sizes = (f"{own}[{i}]" for i in range(2 * count, len(numbers) - 1))
        call = ", ".join(
            [*(f"a[{i}]" for i in range(count + (checked or module.checks_indices))), *sizes]
        )
        shape = f"unsigned({own}[{len(numbers) - 1}]), {launch.threads}, {launch.shared_bytes}"
        entries.append(
            f"{{[](const emulator::Pointer *a) {{ {launch.function}({call}); }}, "
            f"{shape}, {count}, (const emulator::Span *){own}}},"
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
