"""Chooses the dtype of a constant operand, such as the 2 in `x * 2`, by torch's rules.

The common dtype of two graph values is simpler, and comes from `promoted` in `ir/dtypes.py`.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from tinyconv.errors import Error
from tinyconv.frontends import arguments
from tinyconv.ir.arrays import is_tensor, real_array
from tinyconv.ir.dtypes import FLOATS, HALVES, UNSIGNED, DType, category, limits, promoted
from tinyconv.ir.evaluate import Array
from tinyconv.ir.sizes import is_dynamic


def is_number(operand: Any) -> bool:
    """Tells whether an operand is a scalar: a number, a dynamic size or an array with no axes."""
    if is_dynamic(operand) or isinstance(operand, int | float):
        return True
    return getattr(operand, "ndim", None) == 0


def _float_dtype(operand: Any, array: Array) -> DType:
    """Returns the dtype of a constant of floats, of which `array` is the NumPy form."""
    # NumPy and Python make float64 unasked. Any other float is the caller's choice.
    is_chosen = array.dtype != "float64" or is_tensor(operand)
    name = str(getattr(operand, "dtype", "")).removeprefix("torch.")
    return arguments.dtype(name) if is_chosen and name in FLOATS else "float32"


def dtype_beside(operand: Any, dtype: DType) -> DType:
    """Returns the common dtype of a constant operand and a value of `dtype`.

    A constant never widens a float. A scalar changes the dtype only if it is of a higher category,
    so int8 with 300 stays int8, but int8 with 0.5 is float32. Since "bool" is the lowest dtype,
    passing it gives the constant's own.
    """
    if dtype in FLOATS:
        return dtype
    operand_dtype: DType = "int64"
    with suppress(ValueError, Error):  # `BuildStep.constant` reports a bad operand later.
        array = real_array(0 if is_dynamic(operand) else operand)
        if array.dtype.kind == "f":
            return _float_dtype(operand, array)
        operand_dtype = arguments.dtype(array.dtype)
    if is_number(operand) and category(operand_dtype) <= category(dtype):
        return dtype
    if dtype == "uint64" or (operand_dtype == "uint64" and dtype not in UNSIGNED):
        return dtype  # Nothing holds both, so the constant's elements must fit.
    return promoted([operand_dtype, dtype])


def exact_dtype(operand: Any, dtype: DType) -> DType:
    """Returns `dtype`, or a wider one if a scalar operand may not fit in it.

    For example, 1e-8 needs float32 in the place of float16, and 300 needs int64 in the place of
    uint8.
    """
    if not is_number(operand) or dtype in FLOATS - HALVES or dtype == "bool":
        return dtype
    if dtype in HALVES:
        return "float32"
    low, high = limits(dtype)
    if dtype == "uint64" or (not is_dynamic(operand) and low <= operand <= high):
        return dtype
    return "int64"
