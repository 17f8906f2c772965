"""Runs generated CUDA C on the host, in a process of its own so that a fault harms nobody."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np

from tinyconv.codegen.cuda import Source
from tinyconv.errors import CompilerError, TargetError
from tinyconv.ir.evaluate import Array
from tinyconv.ir.loops import Module
from tinyconv.runtime.memory import Image, check_status, pack_weights, view_of

HEADERS = ["builtins.h", "emulator.h", "instructions.h"]
FLAGS = [
    *("-std=c++17", "-O1", "-w", "-fno-strict-aliasing", "-fno-exceptions", "-U_FORTIFY_SOURCE"),
    # A misaligned vector or an index outside a shared array traps, with no library needed.
    *("-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"),
]

OUTSIDE = "reached outside a buffer"
FAULTS = {
    10: "gives results that depend on the order of its threads; a barrier may be missing",
    11: "has a barrier that only some threads reach",
    12: OUTSIDE,
    13: "made a misaligned access",
    14: "has a warp instruction that only some lanes reach",
    15: "writes where an asynchronous copy is still due; a wait or a barrier may be missing",
    -signal.SIGSEGV: OUTSIDE,
    -signal.SIGBUS: OUTSIDE,
    -signal.SIGILL: f"{OUTSIDE}, or made a misaligned access",
    -signal.SIGTRAP: f"{OUTSIDE}, or made a misaligned access",
}


def _main(module: Module, source: Source, image: Image, checked: bool) -> str:
    """The launch plan as C++."""
    lines: list[str] = []
    launches: list[str] = []
    for launch in source.launches:
        slots = [module.slots[name] for name in launch.arguments]
        call = ", ".join(f"a[{i}]" for i in range(len(slots) + checked))
        spans = ", ".join(f"{{{image.offset(slot)}, {slot.buffer.bytes}}}" for slot in slots)
        lines.append(f"static const emulator::Span spans{len(lines)}[] = {{{spans}}};")
        shape = f"{launch.blocks}, {launch.threads}, {getattr(launch, 'shared_bytes', 0)}"
        launches.append(
            f"{{[](const emulator::Pointer *a) {{ {launch.function}({call}); }}, "
            f"{shape}, {len(slots)}, spans{len(launches)}}},"
        )
    plan = ["static const emulator::Launch plan[] = {", *launches, "{}};"]
    return "\n".join(
        [*lines, *plan, "int main(int, char **a) { return emulator::run(a[1], plan); }"]
    )


class Emulator:
    """Uses the compiler that `CXX` names, or `c++`."""

    def __init__(self, module: Module, source: Source, checked: bool = False) -> None:
        self._module, self._source, self._image = module, source, Image(module)
        self._folder = Path(tempfile.mkdtemp(prefix="tinyconv-"))
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        shim = "".join((files(__package__) / name).read_text(encoding="utf-8") for name in HEADERS)
        text = shim + source.text + _main(module, source, self._image, checked)
        compiler = shlex.split(os.environ.get("CXX") or "c++")
        command = [*compiler, *FLAGS, "-x", "c++", "-", "-o", str(self._folder / "program")]
        try:
            built = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
        except OSError as error:
            raise TargetError(
                f"emulate=True needs a C++ compiler ({error}); install g++, or name one in CXX"
            ) from None
        if built.returncode:
            raise CompilerError(f"{compiler[0]} refused the CUDA C:\n{built.stderr[:2000]}")

    def run(self, inputs: Sequence[Array], into: Sequence[Array] = ()) -> list[Array]:
        image, slots = self._image, self._module.arguments
        with tempfile.NamedTemporaryFile(dir=self._folder) as file:
            memory = np.memmap(file, np.uint8, "w+", shape=image.bytes)
            memory[image.arena :] = 0xFF  # NaN, in the results too
            pack_weights(self._module, memory[image.weights : image.arena])
            views = [view_of(memory, image.offset(slot), slot.buffer) for slot in slots]
            for view, array in zip(views, inputs, strict=False):
                view[...] = array
            ending = subprocess.run([self._folder / "program", file.name], check=False).returncode
        status, launch = memory[:8].view(np.int32)
        check_status(self._module, status)
        if ending:
            fault = FAULTS.get(ending, f"ended the emulator with status {ending}")
            raise CompilerError(f"{self._source.launches[launch].function} {fault}")
        results = list(into) or [np.empty(v.shape, v.dtype) for v in views[len(inputs) :]]
        for result, view in zip(results, views[len(inputs) :], strict=True):
            result[...] = view
        return results
