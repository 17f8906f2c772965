"""Runs generated CUDA C on the host, for `emulate=True`.

The kernels are built once with `emulator.h`, which schedules their threads and looks for faults.
Each call runs that program in a process of its own, so that a fault harms nobody. The two processes
share the call's memory through a mapped file.
"""

from __future__ import annotations

import shutil
import signal
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tinyconv.codegen.cuda import Source
from tinyconv.errors import CompilerError
from tinyconv.ir.evaluate import Array
from tinyconv.ir.module import Module
from tinyconv.runtime.cpu.weights import prepack_weights
from tinyconv.runtime.cuda.host_build import (
    MemoryImage,
    build,
    headers,
    launch_table,
    launch_table_input,
)
from tinyconv.runtime.cuda.shape_function import ConcreteCall
from tinyconv.runtime.memory import view_of
from tinyconv.runtime.quotas import check_fits
from tinyconv.runtime.status import check_status

# A misaligned vector or an index outside an array traps, with no library needed.
TRAPS = ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
# `launch_table` defines `launches`.
MAIN = "int main(int, char **argv) { return emulator::run(argv[1], launches); }"

OUTSIDE = "reached outside a buffer"
# What each exit code says of a kernel. The positive ones are `Exit` in emulator.h.
FAULTS = {
    10: "gives results that depend on the order of its threads; a wait or a barrier may be missing",
    11: "has a barrier that only some threads reach",
    12: OUTSIDE,
    13: "made a misaligned access",
    14: "has a warp instruction that only some lanes reach",
    15: "writes where an asynchronous copy is still in flight; a wait or a barrier may be missing",
    -signal.SIGSEGV: OUTSIDE,
    -signal.SIGBUS: OUTSIDE,
    -signal.SIGILL: f"{OUTSIDE}, or made a misaligned access",
    -signal.SIGTRAP: f"{OUTSIDE}, or made a misaligned access",
}


class Emulator:
    """A CUDA program that has been built for the host. It has the same `run` as `Device`."""

    def __init__(self, module: Module, source: Source, checked: bool = False) -> None:
        self._static_call = ConcreteCall(module, source.launches)
        self._folder = Path(tempfile.mkdtemp(prefix="tinyconv-"))
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        shim = headers("builtins.h", "emulator.h", "instructions.h")
        text = shim + source.text + launch_table(module, source.launches, checked) + MAIN
        # Most programs take far longer to build than to run, so this optimises only lightly.
        build(text, self._folder / "program", "-Og", *TRAPS)

    def run(
        self, inputs: Sequence[Array], into: Sequence[Array] = (), call: ConcreteCall | None = None
    ) -> list[Array]:
        """Returns the outputs, or raises CompilerError for a kernel that breaks a rule of CUDA.

        A program with dynamic sizes needs `call`.
        """
        call = call or self._static_call
        module, launches = call.module, call.launches
        image = MemoryImage(module)
        check_fits("the call", image.bytes)
        with tempfile.NamedTemporaryFile(dir=self._folder) as file:
            memory = np.memmap(file, np.uint8, "w+", shape=image.bytes)
            # The arena and the arguments come last. What is read there before it is written is NaN.
            memory[image.arena :] = 0xFF
            prepack_weights(module, memory[image.weights : image.arena])
            views = [view_of(memory, image.offset(slot), slot.buffer) for slot in module.arguments]
            for view, array in zip(views[: len(inputs)], inputs, strict=True):
                view[...] = array
            command = [str(self._folder / "program"), file.name]
            sizes = launch_table_input(module, launches)  # They may differ from call to call.
            exit_code = subprocess.run(command, input=sizes, text=True, check=False).returncode
        status, last_launch = memory[:8].view(np.int32)  # These are `Header` in emulator.h.
        check_status(module, status)
        if exit_code:
            fault = FAULTS.get(exit_code, f"ended the emulator with status {exit_code}")
            raise CompilerError(f"{launches[last_launch].function} {fault}")
        output_views = views[len(inputs) :]
        outputs = list(into) or [np.empty(view.shape, view.dtype) for view in output_views]
        for output, view in zip(outputs, output_views, strict=True):
            output[...] = view
        return outputs
