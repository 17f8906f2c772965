"""Memory that native code can use."""

from __future__ import annotations

import ctypes
import math
from collections import deque
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np

from tinyconv.errors import CompilerError, InputError
from tinyconv.ir.dtypes import teach_numpy
from tinyconv.ir.evaluate import Array
from tinyconv.ir.expr import CACHE_LINE, Buffer
from tinyconv.ir.index import ceil_div
from tinyconv.ir.loops import BAD_INDEX, Module, Slot

WORTH_RECYCLING = 1 << 16  # bytes; for fewer, aligning and recycling take longer than they save


def address_of(array: Array) -> int:
    # A third of the time, which a tiny program notices. bfloat16 has no buffer.
    if array.size and array.flags.writeable and array.dtype.kind != "V":
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    return array.ctypes.data


def aligned_bytes(size: int, allocate: Callable[..., Array] = np.zeros) -> Array:
    """Memory that starts on a cache line. Accesses that straddle two lines cost two."""
    raw = allocate(size + CACHE_LINE, np.uint8)
    start = -address_of(raw) % CACHE_LINE
    return raw[start : start + size]


_Described = tuple[Array, dict[str, Any]]  # an array, and its `__array_interface__`


class _Lease:
    """Owns a result's memory, and hands it back when the last array that views it is gone."""

    def __init__(self, memory: _Described, idle: deque[_Described]) -> None:
        self._owner, self.__array_interface__ = memory
        self._idle = idle

    def __del__(self) -> None:
        self._idle.append((self._owner, self.__array_interface__))


class Results:
    """Makes arrays for one output. Fresh pages can cost more than the arithmetic that fills them.

    So a large result takes the memory of an earlier one that the caller has let go of, unless that
    was more than twice its size.
    """

    def __init__(self, buffer: Buffer) -> None:
        self._dtype, self._idle = np.dtype(buffer.dtype), deque[_Described](maxlen=1)

    def __call__(self, shape: tuple[int, ...]) -> Array:
        if (size := math.prod(shape) * self._dtype.itemsize) < WORTH_RECYCLING:
            return np.empty(shape, self._dtype)
        try:
            owner, interface = self._idle.pop()
        except IndexError:
            owner = np.empty(0)
        if not size <= owner.nbytes <= 2 * size:
            owner = aligned_bytes(size, np.empty).view(self._dtype)
            interface = owner.__array_interface__
        array = np.asarray(_Lease((owner, interface | {"shape": shape}), self._idle))
        return array if array.dtype == self._dtype else array.view(self._dtype)


def check_status(module: Module, status: int) -> None:
    """`status` is what the code left in its status word."""
    if status == BAD_INDEX:
        calls = (c for k in module.kernels if k.checks_indices for c in module.calls_of(k))
        layers = " or ".join(dict.fromkeys(repr(call.layers[0]) for call in calls))
        raise InputError(f"an index is out of range, in the layer {layers}")
    if status:
        raise CompilerError(f"{module.kernels[status - 1].name} reached outside a buffer")


def view_of(memory: Array, offset: int, buffer: Buffer) -> Array:
    """A narrow buffer shows as its bits."""
    dtype = f"u{buffer.item_size}" if buffer.storage else buffer.dtype
    teach_numpy(buffer.dtype)
    cells = memory[offset : offset + buffer.bytes].view(dtype)
    if buffer.aligned:
        return cells.reshape(*buffer.shape[:-1], -1)[..., : buffer.shape[-1]]
    return cells.reshape(buffer.shape)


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
