"""Spells types, literals, conversions and the names of loops in CUDA C.

The functions that this text calls, such as `widen` and `narrowed`, are in the .cuh files.
"""

from __future__ import annotations

import math
import re

import numpy as np

from tinyconv.ir.dtypes import FLOATS, FORMATS, HALVES, DType, nearest_integer, saturating_dtype
from tinyconv.ir.expr import Buffer
from tinyconv.ir.index import Var
from tinyconv.ir.scalar_functions import SCALAR_FUNCTIONS

LARGEST_INT = 2**31 - 1
RENAMED_FUNCTIONS = {"max": "maximum", "min": "minimum", "abs": "fabs"}  # Others keep their names.

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
    char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr
    constinit continue decltype default delete do double dynamic_cast else enum explicit export
    extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq
    nullptr operator or or_eq private protected public register reinterpret_cast requires return
    short signed sizeof static static_assert static_cast struct switch template this thread_local
    throw true try typedef typeid typename typeof union unsigned using virtual void volatile wchar_t
    while xor xor_eq
"""
# Kernels use these from the .cuh files. Their types and scalar functions come from the IR's tables.
_HELPERS = """
    at cast checked cp_async cp_async_commit_group cp_async_wait_group floor_divide floor_remainder
    griddepcontrol_launch_dependents griddepcontrol_wait inside ldmatrix_x4 multiply narrowed
    operand put shared_memory splat sums unaligned vec widen
"""
# The emulator's host compiler and C library may define these as macros.
_HOST_MACROS = "errno i386 linux stderr stdin stdout unix"

_RESERVED_WORDS = frozenset(
    [
        *_KEYWORDS.split(),
        *_HELPERS.split(),
        *_HOST_MACROS.split(),
        *SCALAR_FUNCTIONS,
        *RENAMED_FUNCTIONS.values(),
        *(format.cuda for format in FORMATS.values()),
    ]
)
_RESERVED_PATTERN = re.compile(
    r"""
      _.* | .*[A-Z].*               # most macros, and CUDA's own names, such as threadIdx
    | status | size\d+ | table\d+   # a kernel's last parameters, and its constant tables
    | (integer|to)_.*               # the functions of integers.cuh
    | (sa|si|sigev|st)_.*           # fields of POSIX structures, of which some are macros
    """,
    re.VERBOSE,
)


def counter_name(var: Var) -> str:
    """Returns the C identifier for a loop's counter: `o_tile` for the loop "sum.o_tile".

    A schedule can call a loop anything. A name that C would refuse, or that would hide something
    that a kernel uses, gets a prefix: "sum.int" becomes `loop_int`. The caller must still keep the
    result apart from the kernel's buffers and its other loops.
    """
    name = var.name.rpartition(".")[2]
    if name in _RESERVED_WORDS or _RESERVED_PATTERN.fullmatch(name):
        return f"loop_{name}"
    return name


def type_name(dtype: DType) -> str:
    return FORMATS[dtype].cuda


def element_type(buffer: Buffer) -> str:
    """Returns the C type of a buffer's elements in memory, which may be narrower than its dtype."""
    return buffer.storage or type_name(buffer.dtype)


def literal(value: float, dtype: DType) -> str:
    """Spells a constant so that its C type is that of `dtype`."""
    if dtype not in FLOATS:
        number = nearest_integer(0 if math.isnan(value) else value, dtype)
        # C negates a positive literal, and the lowest integer has none. Its complement does.
        digits = f"~{~number}" if number < -LARGEST_INT else str(number)
        suffix = "ULL" if dtype == "uint64" else ""
        return f"{type_name(dtype)}({digits}{suffix})"
    if dtype in HALVES:
        return f"narrowed<{dtype}>({literal(value, 'float32')})"
    with np.errstate(over="ignore"):
        rounded = np.array(value, dtype)[()]
    if math.isfinite(rounded):
        digits = str(rounded)  # NumPy gives the fewest digits that read back as this number.
        return f"{digits}f" if dtype == "float32" else digits
    macro = {math.inf: "INF", -math.inf: "-INF"}.get(float(rounded), "NOT_A_NUMBER")
    return macro if dtype == "float32" else f"double({macro})"


def converted(text: str, old: DType, new: DType, lanes: int) -> str:
    """Wraps the C expression `text` in a conversion, as `ops.Cast` defines it.

    The 16-bit floats convert by way of float32, and a float saturates on its way to an integer.
    """
    if old in HALVES:
        return converted(f"widen({text})", "float32", new, lanes)
    if new in HALVES:
        return f"narrowed<{new}>({converted(text, old, 'float32', lanes)})"
    if old in FLOATS and new not in FLOATS and new != "bool":
        text = f"to_{type_name(saturating_dtype(new))}({text})"
    return f"cast<{type_name(new)}>({text})" if lanes > 1 else f"{type_name(new)}({text})"
