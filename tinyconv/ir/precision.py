"""Rounds and packs NumPy arrays in the narrow formats that a GPU's matrix unit multiplies.

A graph's values stay float32. Only a buffer's storage, or an operand's digits, become narrow.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinyconv.ir.dtypes import FORMATS, Narrow


def rounded(values: NDArray[Any], narrow: Narrow) -> NDArray[np.float32]:
    """Rounds to the nearest value of a narrow format, and returns that as a float32.

    As on the device, a tie goes away from zero in TF32, and otherwise to even.
    """
    values = np.asarray(values, np.float32)
    if narrow == "float16":
        with np.errstate(over="ignore"):
            return values.astype(np.float16).astype(np.float32)
    bits = values.view(np.uint32)
    # Adding half a step and then clearing the low bits rounds the magnitude to the nearest.
    dropped = FORMATS["float32"].digits - FORMATS[narrow].digits
    half: Any = 1 << (dropped - 1)
    if narrow == "bfloat16":  # A tie rounds up only from an odd number.
        half = half - 1 + (bits >> dropped & 1)
    nearest = np.asarray(np.add(bits, half, dtype=np.uint32) >> dropped << dropped)
    return np.where(np.isnan(values), np.float32("nan"), nearest.view(np.float32))


def encoded(values: NDArray[Any], narrow: Narrow) -> NDArray[Any]:
    """Returns the bits of a buffer that stores these values in a narrow format."""
    values = rounded(values, narrow)
    if narrow == "bfloat16":
        return (values.view(np.uint32) >> 16).astype(np.uint16)
    if narrow == "float16":
        return values.astype(np.float16).view(np.uint16)
    return values.view(np.uint32)


def decoded(bits: NDArray[Any], narrow: Narrow) -> NDArray[Any]:
    """Returns the values of a buffer in a narrow format, whatever dtype its bits have."""
    if narrow == "bfloat16":
        return np.asarray(bits.astype(np.uint32) << 16).view(np.float32)
    return bits.view(np.float16 if narrow == "float16" else np.float32).astype(np.float32)
