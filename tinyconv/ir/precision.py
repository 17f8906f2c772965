"""The narrow formats to which a matrix unit rounds its operands. Values stay float32."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinyconv.ir.dtypes import Narrow


def rounded(values: NDArray[Any], narrow: Narrow) -> NDArray[np.float32]:
    """To the nearest. As on the device, a tie goes away from zero in TF32, and else to even."""
    values = np.asarray(values, np.float32)
    if narrow == "float16":
        with np.errstate(over="ignore"):
            return values.astype(np.float16).astype(np.float32)
    bits = values.view(np.uint32)
    dropped, half = (13, 0x1000) if narrow == "tf32" else (16, 0x7FFF + (bits >> 16 & 1))
    nearest = np.asarray(np.add(bits, half, dtype=np.uint32) >> dropped << dropped)
    return np.where(np.isnan(values), np.float32("nan"), nearest.view(np.float32))


def encoded(values: NDArray[Any], narrow: Narrow) -> NDArray[Any]:
    """The bits of a buffer that is kept in that format."""
    values = rounded(values, narrow)
    if narrow == "bfloat16":
        return (values.view(np.uint32) >> 16).astype(np.uint16)
    return (
        values.astype(np.float16).view(np.uint16) if narrow == "float16" else values.view(np.uint32)
    )


def decoded(cells: NDArray[Any], narrow: Narrow) -> NDArray[Any]:
    """The values of such a buffer, whatever dtype its bits have."""
    if narrow == "bfloat16":
        return np.asarray(cells.astype(np.uint32) << 16).view(np.float32)
    return cells.view(np.float16 if narrow == "float16" else np.float32).astype(np.float32)
