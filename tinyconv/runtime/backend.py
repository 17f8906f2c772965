"""The interface between a `Program` and its target, which `CpuBackend` and `CudaBackend` meet."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from tinyconv.ir.evaluate import Array
from tinyconv.ir.module import Module
from tinyconv.ir.target import Target
from tinyconv.ir.types import Shape

Push = Callable[[Sequence[Shape], Iterable[Any], int, bool], list[Any]]
"""Runs one chunk of a stream: `push(shapes, inputs, position, is_last)` returns the outputs.

The inputs are dense. Their shapes are checked before any is taken from the iterable. `position`
counts the steps so far. A push that raises leaves the stream as it was.
"""


class KernelRun(NamedTuple):
    """Shows a tool a kernel that has just run. It is valid until the next step."""

    call: int  # its number among the module's calls
    sizes: Mapping[str, int]  # by name, with every late size that is set by now
    read: Callable[[str], Array]  # copies one of its results, as stored but in the slot's dtype


KernelWatcher = Callable[[KernelRun], None]


class Backend(Protocol):
    """Generates code for one module of the loop IR, and runs it."""

    stages: tuple[str, ...]  # the stages that `dump` can show, such as "llvm"
    on_device: bool  # whether `run` also takes CUDA tensors, and then returns them

    @property
    def target(self) -> Target:
        """The processor that the code was planned for."""

    @property
    def argument_count(self) -> int:
        """Counts the module's arguments. It may be 0 unless `is_runnable`."""

    @property
    def is_runnable(self) -> bool:
        """Tells whether this machine can run the code. It can always be dumped."""

    def dump(self, stage: str, module: Module) -> str:
        """Returns the generated code for `module`, which is the back end's own or a part of it."""

    def admit(self, *shapes: Shape) -> object:
        """Runs the shape function, if there is one, on the shapes of a call's inputs.

        It raises InputError if they break a shape constraint, and LimitError if they are too large.
        """

    def output_shapes(self, *shapes: Shape) -> list[Shape]:
        """Returns the shapes of the outputs, for inputs that `admit` accepts."""

    def run(self, inputs: Sequence[Any], into: Sequence[Any] = ()) -> list[Any]:
        """Runs the program on dense inputs, and returns its outputs.

        Those are new arrays, or else `into`, which must be dense and overlap nothing. It raises
        TargetError unless `is_runnable`.
        """

    def new_stream(self, queues: int) -> Push:
        """Starts a stream with `queues` empty queues. The module must be compiled for chunks.

        The last two sizes of such a module are the stream's position, and whether the signal ends.
        """

    def watch_kernels(self, module: Module, inputs: Sequence[Array], watch: KernelWatcher) -> None:
        """Runs the back end's `module`, and calls `watch` after each run of a kernel."""

    def time_kernels(self, inputs: Sequence[Array]) -> tuple[list[float], float]:
        """Returns the seconds of each kernel's runs in one call, and those of an ordinary call."""
