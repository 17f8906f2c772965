"""Converts between NumPy arrays and torch tensors, and between dtypes, bfloat16 included.

It never imports torch: a caller that has a tensor, or wants one, has done so.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from tinyconv.ir.dtypes import FLOATS, DType, teach_numpy

if TYPE_CHECKING:
    from tinyconv.ir.evaluate import Array


def is_exotic_float(array: Array) -> bool:
    """Tells whether the array's dtype is a float from ml_dtypes, which torch cannot read."""
    return array.dtype.kind == "V" and "float" in array.dtype.name


def is_tensor(value: object) -> bool:
    """Tells whether `value` is a torch tensor, without importing torch."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def real_array(value: Any) -> Array:
    """Converts an array, tensor, nested list or scalar of real numbers, or raises ValueError."""
    try:
        if is_tensor(value):
            # NumPy lacks bfloat16 and the 8-bit floats; float32 holds them all exactly.
            narrow = value.is_floating_point() and value.element_size() < 4
            value = (value.float() if narrow else value).numpy(force=True)
        array = np.asarray(value)
        array = array.astype(np.float32) if is_exotic_float(array) else array
    except (TypeError, RuntimeError) as error:
        raise ValueError(str(error)) from error
    if array.dtype.kind not in "biuf":
        kind = type(value).__name__ if array.dtype.kind == "O" else f"dtype {array.dtype}"
        raise ValueError(f"got {kind}; give an array or tensor of real numbers")
    return array


def to_tensor(array: Any) -> Any:
    """Returns a tensor that shares the array's memory."""
    torch = sys.modules["torch"]
    if isinstance(array, np.ndarray) and is_exotic_float(array):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    if isinstance(array, np.ndarray) and array.dtype == np.uint64:
        array = array.view(np.uint64)  # torch refuses its twin, which large Python integers give.
    return torch.as_tensor(array)


def to_array(tensor: Any) -> Array:
    """Returns an array that shares the memory of a tensor on the host."""
    torch = sys.modules["torch"]
    if tensor.dtype != torch.bfloat16:
        return np.asarray(tensor.numpy())
    teach_numpy("bfloat16")
    return np.asarray(tensor.view(torch.int16).numpy()).view("bfloat16")


def exactly(array: Array, dtype: DType) -> Array:
    """Returns a dense copy in `dtype`.

    Floats are rounded. For any other dtype, a value that would change raises ValueError.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        copy = np.array(array, dtype, order="C")
        if dtype not in FLOATS and array.dtype != dtype:
            changed = (copy != array) | (copy.astype(array.dtype) != array)
            if changed.any():
                raise ValueError(f"{dtype} cannot hold {array[changed].flat[0]}")
    return copy
