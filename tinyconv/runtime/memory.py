"""Memory that native code can use: aligned allocations, recycled outputs, and views of buffers."""

from __future__ import annotations

import ctypes
import math
import mmap
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from tinyconv.ir.dtypes import DType, teach_numpy

if TYPE_CHECKING:
    from tinyconv.ir.evaluate import Array
    from tinyconv.ir.expr import Buffer

ALIGNMENT = 64  # a cache line
WORTH_RECYCLING = 1 << 16  # bytes; for fewer, aligning and recycling take longer than they save
WORTH_HUGE_PAGES = 1 << 22  # bytes; fewer may hold no whole page of 2 MiB
WORTH_TRIMMING = 1 << 25  # bytes; glibc never takes so large a block from its heap


def address_of(array: Array) -> int:
    """Returns the address of a dense array's first element."""
    # The buffer protocol takes a third of the time of `ctypes.data`, which a tiny program notices.
    # It does not serve an empty or read-only array, or one of bfloat16, whose kind is "V".
    if array.size and array.flags.writeable and array.dtype.kind != "V":
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    return array.ctypes.data


def aligned_bytes(size: int, allocate: Callable[..., Array] = np.zeros) -> Array:
    """Returns bytes that start on a cache line, since an access that straddles two costs double."""
    raw = allocate(size + ALIGNMENT, np.uint8)
    start = -address_of(raw) % ALIGNMENT
    return raw[start : start + size]


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def use_huge_pages(address: int, size: int) -> None:
    """Asks Linux for huge pages in a block. Faulting in small ones takes many times as long."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        before = address % mmap.PAGESIZE
        start, length = ctypes.c_void_p(address - before), ctypes.c_size_t(size + before)
        _libc().madvise(start, length, mmap.MADV_HUGEPAGE)


def make_room(size: int) -> None:
    """Returns the heap's free memory to the system, before a block that could not reuse it."""
    if size >= WORTH_TRIMMING and hasattr(_libc(), "malloc_trim"):
        _libc().malloc_trim(ctypes.c_size_t(0))


def bytes_at(address: int, size: int) -> Array:
    """Returns a view of memory that native code owns."""
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


def view_of(memory: Array, offset: int, buffer: Buffer) -> Array:
    """Returns the buffer that lies at `offset` in the bytes `memory`, as an array of its shape.

    A buffer that is stored in a narrow format shows as unsigned integers that hold its bits.
    """
    dtype = f"u{buffer.item_size}" if buffer.storage else buffer.dtype
    teach_numpy(buffer.dtype)
    elements = memory[offset : offset + buffer.bytes].view(dtype)
    if buffer.aligned:  # Its rows are padded.
        return elements.reshape(*buffer.shape[:-1], -1)[..., : buffer.shape[-1]]
    return elements.reshape(buffer.shape)


_Allocation = tuple["Array", dict[str, Any]]  # an array, and its `__array_interface__`


class _Lease:
    """The base object of an output. It hands the memory back when the last view of it is gone."""

    def __init__(self, allocation: _Allocation, idle: deque[_Allocation]) -> None:
        self._owner, self.__array_interface__ = allocation
        self._idle = idle

    def __del__(self) -> None:
        self._idle.append((self._owner, self.__array_interface__))


class OutputAllocator:
    """Allocates the arrays for one output of a program, call after call.

    Faulting in fresh pages can cost more than the arithmetic that fills them. So a large array
    reuses the memory of an earlier one that the caller has dropped, up to twice its own size.
    """

    def __init__(self, dtype: DType) -> None:
        teach_numpy(dtype)
        self._dtype = np.dtype(dtype)
        self._idle: deque[_Allocation] = deque(maxlen=1)

    def __call__(self, shape: tuple[int, ...]) -> Array:
        """Returns an uninitialised array."""
        size = math.prod(shape) * self._dtype.itemsize
        if size < WORTH_RECYCLING:
            if self._idle:
                self._idle.clear()
            return np.empty(shape, self._dtype)
        try:
            owner, interface = self._idle.pop()
        except IndexError:
            owner = np.empty(0)
        if not size <= owner.nbytes <= 2 * size:
            owner = aligned_bytes(size, np.empty).view(self._dtype)
            interface = owner.__array_interface__
        array = np.asarray(_Lease((owner, interface | {"shape": shape}), self._idle))
        # The array interface has no name for bfloat16, which arrives as raw bytes.
        return array if array.dtype == self._dtype else array.view(self._dtype)
