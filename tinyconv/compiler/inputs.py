"""Converts what a caller passes into the arrays that a back end takes, and results back again.

An input takes two steps. `real_input` views it as an array, which is enough to check its shape.
Only then does `dense_input` copy it, and only if its dtype or its strides are wrong.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tinyconv.errors import InputError
from tinyconv.frontends.signature import Port
from tinyconv.ir.arrays import exactly, is_tensor, real_array, to_tensor
from tinyconv.ir.dtypes import FLOATS, ITEM_SIZE, DType, limits

if TYPE_CHECKING:
    from tinyconv.ir.evaluate import Array
    from tinyconv.ir.types import Shape


def real_input(argument: Any, port: Port) -> Array:
    """Returns an argument as a NumPy array of real numbers, or raises InputError."""
    try:
        return real_array(argument)
    except ValueError as error:
        raise InputError(f"input {port.name!r}: {error}") from None


def input_on_device(argument: Any, port: Port) -> Any:
    """Does as `real_input`, but leaves a CUDA tensor on its device if it can be converted there."""
    is_real_cuda = is_tensor(argument) and argument.is_cuda and not argument.is_complex()
    # A cast to an integer type must be exact, and only the host checks that.
    if is_real_cuda and (port.dtype in FLOATS or str(argument.dtype) == f"torch.{port.dtype}"):
        return argument
    return real_input(argument, port)


def dense_input(array: Any, port: Port) -> Any:
    """Returns an array contiguous, aligned and of the port's dtype. A tensor passes unchanged."""
    if not isinstance(array, np.ndarray):
        return array
    if array.dtype == port.dtype and array.flags.c_contiguous and array.flags.aligned:
        return array
    try:
        return exactly(array, port.dtype)
    except ValueError as error:
        raise InputError(f"input {port.name!r}: {error}") from None


def like_inputs(results: list[Any], inputs: Sequence[Any]) -> list[Any]:
    """Returns the results as tensors if any input is a tensor, and otherwise as they are."""
    if any(map(is_tensor, inputs)):
        return list(map(to_tensor, results))
    return results


def random_input(rng: np.random.Generator, dtype: DType, shape: Shape) -> Array:
    """Draws an array that a model is likely to accept as an input of that dtype."""
    if dtype in FLOATS:
        return rng.normal(size=shape)
    # Bytes are mostly pixels. Wider integers are masks or indices, for which 0 and 1 are safe.
    least, most = limits(dtype) if ITEM_SIZE[dtype] == 1 else (0, 1)
    return rng.integers(least, most, shape, endpoint=True)
