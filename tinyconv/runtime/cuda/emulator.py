"""Runs generated CUDA C on the host, for `emulate=True`.

The kernels are built once with `emulator.h`, which schedules their threads and looks for faults.
Each call runs that program in a process of its own, so that a fault harms nobody. The two processes
share the call's memory through a mapped file, and a pipe stands for the device's queue of work.
"""

from __future__ import annotations

import shutil
import signal
import subprocess
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NoReturn

import numpy as np

from tinyconv.codegen.cuda import Launch, Source
from tinyconv.errors import CompilerError, LimitError
from tinyconv.ir.evaluate import Array
from tinyconv.ir.module import Module
from tinyconv.runtime.backend import KernelWatcher
from tinyconv.runtime.cpu.weights import prepack_weights
from tinyconv.runtime.cuda.host_build import MemoryImage, build, entry_point, headers, whole_lines
from tinyconv.runtime.cuda.steps import ConcreteCall, StepWalker
from tinyconv.runtime.memory import view_of
from tinyconv.runtime.quotas import check_fits, usable_memory
from tinyconv.runtime.status import OUT_OF_MEMORY, check_status

# A misaligned vector or an index outside an array traps, with no library needed.
TRAPS = ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
MAIN = """
static const emulator::Kernel entry_points[] = {{{entry_points} nullptr}};
int main(int, char **argv) {{ return emulator::run(argv[1], entry_points); }}
"""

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


class _EmulatorWalker(StepWalker):
    """Turns a call's steps into commands for the process, which `run` in emulator.h reads."""

    def __init__(
        self,
        call: ConcreteCall,
        checked: bool,
        watch: KernelWatcher | None,
        functions: Sequence[str],
        file: IO[bytes],
        process: subprocess.Popen[str],
    ) -> None:
        super().__init__(call, checked, watch)
        assert process.stdin and process.stdout
        self._functions = {name: number for number, name in enumerate(functions)}
        self._file, self._process = file, process
        self._commands, self._answers = process.stdin, process.stdout
        self._image = MemoryImage(call.module)
        self._blocks: dict[int, int] = {}  # the offset of each
        self._map(self._image.bytes)

    def _map(self, size: int) -> None:
        """Extends the file, and has both processes map all of it."""
        self._memory = np.memmap(self._file, np.uint8, "r+", shape=size)
        self._send("m", size)

    def _send(self, *words: object) -> None:
        try:
            self._commands.write(" ".join(map(str, words)) + "\n")
        except BrokenPipeError:
            self._raise_fault()

    def _offset(self, name: str) -> int:
        slot = self.module.slots[name]
        return self._image.offset(slot) if slot.block is None else self._blocks.get(slot.block, 0)

    def _span(self, name: str) -> tuple[int, int]:
        return self._offset(name), self.slot(name).buffer.bytes

    def view(self, name: str) -> Array:
        return view_of(np.asarray(self._memory), self._offset(name), self.slot(name).buffer)

    def load(self, inputs: Sequence[Array]) -> None:
        """Writes the weights and the inputs. Whatever else is read before it is written is NaN."""
        self._memory[self._image.arena :] = 0xFF
        prepack_weights(self.module, self._memory[self._image.weights : self._image.arena])
        for name, array in zip(self.module.argument_names, inputs, strict=False):
            self.view(name)[...] = array

    def launch(self, launch: Launch) -> None:
        spans = [number for name in launch.arguments for number in self._span(name)]
        grid = launch.blocks, launch.threads, launch.shared_bytes
        sizes = len(launch.sizes), *launch.sizes
        self._send("l", self._functions[launch.function], *grid, *sizes, len(spans), *spans)

    def copy(self, target: str, source: str, size: int, to: int, start: int) -> None:
        self._send("c", self._offset(target) + to, self._offset(source) + start, size)

    def poison(self, name: str) -> None:
        self._send("p", *self._span(name))

    def grow(self, block: int, size: int, kept: int) -> None:
        start = len(self._memory)
        if start + size > usable_memory():
            raise LimitError(OUT_OF_MEMORY)
        self._map(start + whole_lines(size))
        self._send("p", start, size)
        self._send("c", start, self._blocks.get(block, 0), kept)
        self._blocks[block] = start

    def fetch(self, name: str) -> Array:
        self.wait()
        return self.view(name).copy()

    def wait(self) -> None:
        """Returns once the process has carried out every command, and no kernel has failed."""
        self._send("w")
        with suppress(BrokenPipeError):
            self._commands.flush()
        if not self._answers.readline():
            self._raise_fault()
        self._checked_header()

    def _checked_header(self) -> int:
        """Raises the error in the status word, or else returns the last kernel's number."""
        status, kernel = self._memory[:8].view(np.int32)  # These are `Header` in emulator.h.
        check_status(self.module, status)
        return int(kernel)

    def _raise_fault(self) -> NoReturn:
        exit_code = self._process.wait()
        function = [*self._functions, "the program"][self._checked_header()]
        fault = FAULTS.get(exit_code, f"ended the emulator with status {exit_code}")
        raise CompilerError(f"{function} {fault}") from None


class Emulator:
    """A CUDA program that has been built for the host. It has the same `run` as `Device`."""

    def __init__(self, module: Module, source: Source, checked: bool = False) -> None:
        self._static_call = ConcreteCall(module, source.launches)
        self._checked = checked
        self._folder = Path(tempfile.mkdtemp(prefix="tinyconv-"))
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        launches = {launch.function: launch for launch in source.launches}
        self._functions = list(launches)
        has_status_word = checked or module.checks_indices
        entries = (f"{entry_point(launch, has_status_word)},\n" for launch in launches.values())
        shim = headers("builtins.h", "emulator.h", "instructions.h")
        text = shim + source.text + MAIN.format(entry_points="".join(entries))
        # Most programs take far longer to build than to run, so this optimises only lightly.
        build(text, self._folder / "program", "-Og", *TRAPS)

    def run(
        self,
        inputs: Sequence[Array],
        into: Sequence[Array] = (),
        call: ConcreteCall | None = None,
        watch: KernelWatcher | None = None,
    ) -> list[Array]:
        """Returns the outputs, or raises CompilerError for a kernel that breaks a rule of CUDA.

        A program with dynamic sizes needs `call`.
        """
        call = call or self._static_call
        check_fits("the call", MemoryImage(call.module).bytes)
        with (
            tempfile.NamedTemporaryFile(dir=self._folder) as file,
            _running(self._folder / "program", file.name) as process,
        ):
            walker = _EmulatorWalker(call, self._checked, watch, self._functions, file, process)
            walker.load(inputs)
            walker.run()
            walker.wait()
        views = list(map(walker.view, call.module.argument_names[len(inputs) :]))
        outputs = list(into) or [np.empty(view.shape, view.dtype) for view in views]
        for output, view in zip(outputs, views, strict=True):
            output[...] = view
        return outputs


@contextmanager
def _running(*command: str | Path) -> Iterator[subprocess.Popen[str]]:
    """Starts a process with pipes, and kills it at the end, which Ctrl-C may bring early."""
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    try:
        yield process
    finally:
        process.kill()
        with suppress(BrokenPipeError), process:  # Closing a pipe flushes it.
            pass
