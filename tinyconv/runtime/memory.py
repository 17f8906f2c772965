"""Memory that native code can use."""

from __future__ import annotations

import math

import numpy as np

from tinyconv.ir.evaluate import Array
from tinyconv.ir.expr import CACHE_LINE, ITEM_SIZE, DType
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
