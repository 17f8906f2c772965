"""Memory that native code can use."""

from __future__ import annotations

import math
import os
from itertools import accumulate

import numpy as np

from tinyconv.errors import CompilerError, LimitError
from tinyconv.ir.evaluate import Array
from tinyconv.ir.expr import CACHE_LINE, ITEM_SIZE, Buffer, DType
from tinyconv.ir.index import ceil_div
from tinyconv.ir.loops import Module, Slot
from tinyconv.ir.types import Shape

WORTH_ALIGNING = 1 << 16  # bytes; for fewer, aligning takes longer than it saves


def address_of(array: Array) -> int:
    return array.ctypes.data


def aligned_bytes(size: int) -> Array:
    """Zeroed memory that starts on a cache line."""
    raw = np.zeros(size + CACHE_LINE, np.uint8)
    start = -address_of(raw) % CACHE_LINE
    return raw[start : start + size]


def aligned_empty(shape: Shape, dtype: DType) -> Array:
    """An array for a result. Stores that straddle cache lines cost two."""
    size = math.prod(shape) * ITEM_SIZE[dtype]
    if size < WORTH_ALIGNING:
        return np.empty(shape, dtype)
    raw = np.empty(size + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -address_of(raw) % CACHE_LINE)


def check_fits(what: str, size: int) -> None:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if size > physical:
        raise LimitError(
            f"{what} needs {size / 2**30:.3g} GiB, and this machine has "
            f"{physical / 2**30:.3g}; use a smaller batch or image"
        )


def check_status(module: Module, status: int) -> None:
    """`status` is what checked code left in its status word."""
    if status:
        raise CompilerError(f"{module.kernels[status - 1].name} reached outside a buffer")


def view_of(memory: Array, offset: int, buffer: Buffer) -> Array:
    return memory[offset : offset + buffer.bytes].view(buffer.dtype).reshape(buffer.shape)


def pack_weights(module: Module, memory: Array) -> None:
    for slot in module.slots.values():
        if slot.data is not None:
            view_of(memory, slot.position, slot.buffer)[...] = slot.data


class Image:
    """Offsets in one stretch of memory: a header line, the weights, the arena and the arguments."""

    def __init__(self, module: Module) -> None:
        self.weights, self.arena = CACHE_LINE, CACHE_LINE + module.weight_bytes
        sizes = (ceil_div(s.buffer.bytes, CACHE_LINE) * CACHE_LINE for s in module.arguments)
        *self._arguments, self.bytes = accumulate(sizes, initial=self.arena + module.value_bytes)

    def offset(self, slot: Slot) -> int:
        if slot.space == "argument":
            return self._arguments[slot.position]
        return (self.weights if slot.space == "weights" else self.arena) + slot.position
