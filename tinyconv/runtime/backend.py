"""What a `Program` needs from the CPU's back end and from CUDA's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from tinyconv.ir.evaluate import Array
from tinyconv.ir.loops import Module
from tinyconv.ir.types import Shape

Push = Callable[[Iterable[Any], Sequence[int]], list[Any]]
"""Takes dense inputs and the contract's sizes, which it checks before it asks for any input.
Unless it gives the outputs, it changes nothing."""


class Backend(Protocol):
    """Spells a module of the loop IR in some language, and runs it."""

    stages: tuple[str, ...]
    on_device: bool  # whether `run` also takes CUDA tensors, and then gives them

    @property
    def is_runnable(self) -> bool: ...

    def dump(self, stage: str, module: Module) -> str:
        """`module` is its own, or a part of it."""

    def admit(self, *shapes: Shape) -> object:
        """With open sizes, raises InputError or LimitError unless it can take such inputs."""

    def run(self, inputs: Sequence[Any], into: Sequence[Any] = ()) -> list[Any]:
        """The outputs for dense inputs: new ones, or else `into`, which must be dense and overlap
        nothing. Raises TargetError unless `is_runnable`.
        """

    def new_stream(self, queues: int) -> Push:
        """For the module of a stream with so many queues, whose sizes end with `Progress`."""

    def kernel_results(self, inputs: Sequence[Array]) -> dict[str, Array]:
        """What each kernel writes, by name, as it lies in memory."""

    def time_kernels(self, inputs: Sequence[Array]) -> tuple[list[float], float]:
        """The seconds of each kernel within one call, and of another, ordinary call."""
