"""Turns the error that generated code reports in its status word into an exception."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from tinyconv.errors import CompilerError, InputError

if TYPE_CHECKING:
    from tinyconv.ir.module import Module

OUT_OF_MEMORY = "the call has run out of memory; use a smaller input"
COPY_OUTSIDE = "a copy reached outside a buffer"


class Suspects(NamedTuple):
    """Holds the names that an error may have to blame."""

    kernels: tuple[str, ...]
    indexing_layers: tuple[str, ...]  # those that take indices from the data

    @staticmethod
    def of(module: Module) -> Suspects:
        indexing = (kernel for kernel in module.kernels if kernel.checks_indices)
        layers = (x for k in indexing for call in module.calls_of(k) for x in call.layers[:1])
        return Suspects(tuple(k.name for k in module.kernels), tuple(dict.fromkeys(layers)))

    def check(self, status: int) -> None:
        """Raises unless `status` is 0.

        A negative one is `BAD_INDEX`: an index which an input gave was out of range. Any other is
        the number, counting from 1, of a checked kernel that left its buffers. The number after
        the last kernel's stands for a copy.
        """
        if status < 0:
            layers = " or ".join(map(repr, self.indexing_layers))
            raise InputError(f"an index is out of range, in the layer {layers}")
        if status > len(self.kernels):
            raise CompilerError(COPY_OUTSIDE)
        if status:
            raise CompilerError(f"{self.kernels[status - 1]} reached outside a buffer")


def check_status(module: Module, status: int) -> None:
    """Raises unless the status that a module's code has left is 0."""
    if status:
        Suspects.of(module).check(status)
