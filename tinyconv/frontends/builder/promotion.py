"""torch's rules for the dtype of an operand that is no graph value."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from tinyconv.errors import Error
from tinyconv.frontends import arguments
from tinyconv.ir.dtypes import FLOATS, HALVES, DType, category, limits, promoted
from tinyconv.ir.sizes import is_dynamic


def is_number(operand: Any) -> bool:
    return (
        is_dynamic(operand) or isinstance(operand, int | float) or getattr(operand, "ndim", 1) == 0
    )


def dtype_beside(operand: Any, dtype: DType) -> DType:
    """Beside floats it is one of those. A number widens integers only if it is of another kind."""
    if dtype in FLOATS:
        return dtype
    own: DType = "int64"
    with suppress(ValueError, Error):  # whoever makes it a constant says what is wrong with it
        array = arguments.real_array(0 if is_dynamic(operand) else operand)
        if array.dtype.kind == "f":
            # NumPy and Python make float64 unasked. Any other float is the caller's choice.
            is_chosen = array.dtype != "float64" or arguments.is_tensor(operand)
            name = str(getattr(operand, "dtype", "")).removeprefix("torch.")
            return arguments.dtype(name) if is_chosen and name in FLOATS else "float32"
        own = arguments.dtype(array.dtype)
    return (
        dtype if is_number(operand) and category(own) <= category(dtype) else promoted([own, dtype])
    )


def exact_dtype(operand: Any, dtype: DType) -> DType:
    """One that also holds a number: 1e-8 beside float16, or 300 beside uint8."""
    if not is_number(operand) or dtype in FLOATS - HALVES or dtype == "bool":
        return dtype
    if dtype in HALVES:
        return "float32"
    low, high = limits(dtype)
    return dtype if not is_dynamic(operand) and low <= operand <= high else "int64"
