"""Spells types and constants in LLVM IR."""

from __future__ import annotations

import math
import struct
from functools import cache, lru_cache

import numpy as np

from tinyconv.ir.dtypes import FLOATS, FORMATS, HALVES, DType, nearest_integer
from tinyconv.ir.tables import Listed

LONGEST_READABLE_TABLE = 4096  # in entries


def vector_of(scalar: str, lanes: int) -> str:
    """Spells the type of a vector. With one lane, here and below, it is a plain scalar."""
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


@cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    return vector_of(FORMATS[dtype].llvm, lanes)


def splat(scalar_type: str, text: str, lanes: int) -> str:
    """Spells a constant that has the scalar `text` in every lane."""
    return text if lanes == 1 else f"splat ({scalar_type} {text})"


def literal(value: float, dtype: DType, lanes: int = 1) -> str:
    """Spells `value`, rounded to `dtype`, in every lane."""
    return _literal(value, dtype, lanes, math.copysign(1, value))


@lru_cache(maxsize=1 << 10, typed=True)
def _literal(value: float, dtype: DType, lanes: int, sign: float) -> str:
    """Does the work of `literal`. `sign` keeps -0.0 apart from 0.0 in the cache."""
    if dtype not in FLOATS:
        return splat(type_name(dtype), str(nearest_integer(value, dtype)), lanes)
    with np.errstate(over="ignore"):
        rounded = np.array(value, dtype)
    if dtype in HALVES:  # A 16-bit float is kept as its bits.
        return splat("i16", str(rounded.view(np.int16)), lanes)
    # LLVM reads a float, too, as the hexadecimal bits of a double.
    return splat(type_name(dtype), f"0x{struct.pack('>d', rounded).hex().upper()}", lanes)


def table_constant(table: Listed) -> str:
    """Spells a table's type and entries. A long one is a string, which LLVM reads much faster."""
    if table.size <= LONGEST_READABLE_TABLE:
        return f"[{table.size} x i64] [i64 {', i64 '.join(map(str, table.entries))}]"
    escaped = table.entries.astype("<i8").data.hex("\\")
    return f'[{8 * table.size} x i8] c"\\{escaped}", align 8'
