"""Turns the error that generated code reports in its status word into an exception."""

from __future__ import annotations

from tinyconv.errors import CompilerError, InputError
from tinyconv.ir.module import BAD_INDEX, Module


def check_status(module: Module, status: int) -> None:
    """Raises unless `status` is 0.

    `BAD_INDEX` means that an index which an input gave was out of range. Any other value is the
    number, counting from 1, of a checked kernel that left its buffers.
    """
    if status == BAD_INDEX:
        kernels = [kernel for kernel in module.kernels if kernel.checks_indices]
        layers = [call.layers[0] for kernel in kernels for call in module.calls_of(kernel)]
        suspects = " or ".join(map(repr, dict.fromkeys(layers)))
        raise InputError(f"an index is out of range, in the layer {suspects}")
    if status:
        raise CompilerError(f"{module.kernels[status - 1].name} reached outside a buffer")
