"""Gives the reference's ops on uint16, uint32 and uint64, for which torch has very few.

An op runs on int64 in their place, and its result is converted back, which wraps it round. For
uint64 that keeps the bits but not the values, so an op that depends on their order needs more.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tinyconv.ir import ops
from tinyconv.ir.arrays import to_array, to_tensor
from tinyconv.ir.dtypes import wrapped

LACKING = (torch.uint16, torch.uint32, torch.uint64)
TOP_BIT = -(2**63)  # Flipping it gives the bits of a uint64 the same order as an int64.

# These elementwise ops give other bits for uint64 than for int64.
ON_UINT64: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["abs", "relu"], np.copy),
    **dict.fromkeys(["floor_divide", "trunc_divide"], np.floor_divide),
    **dict.fromkeys(["remainder", "fmod"], np.remainder),
    "sign": np.sign,
    "pow": np.power,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "bitwise_right_shift": np.right_shift,
}


def is_needed(operands: Sequence[Tensor]) -> bool:
    """Tells whether an operand has one of these dtypes."""
    return any(x.dtype in LACKING for x in operands)


def apply(
    op: ops.Op, operands: list[Tensor], on_signed: Callable[[ops.Op, list[Tensor]], Tensor]
) -> Tensor:
    """Computes an op by way of `on_signed`. The caller converts the result to the node's dtype."""
    if isinstance(op, ops.Cast):
        return operands[0].to(getattr(torch, op.dtype))
    signed = [x.long() if x.dtype in LACKING else x for x in operands]
    if all(x.dtype != torch.uint64 for x in operands):
        return on_signed(op, signed)
    match op:
        case ops.Elementwise(name) if name in ON_UINT64:
            with np.errstate(divide="ignore"):
                result: Tensor = to_tensor(np.array(ON_UINT64[name](*map(to_array, operands))))
            return result
        case ops.Reduce("amax"):
            return on_signed(op, [signed[0] ^ TOP_BIT]) ^ TOP_BIT
        case ops.Argsort() | ops.SearchSorted():
            return on_signed(op, [x ^ TOP_BIT for x in signed])
        case ops.Scatter(update="max" | "min"):
            return on_signed(op, [signed[0] ^ TOP_BIT, signed[1] ^ TOP_BIT, *signed[2:]]) ^ TOP_BIT
        case ops.MaxPool():
            # The pool works in float64, which holds the values' ranks.
            values = signed[0] ^ TOP_BIT
            ordered = values.flatten().sort().values
            ranks = torch.searchsorted(ordered, values.contiguous())
            return ordered[on_signed(op, [ranks]).long()] ^ TOP_BIT
        case ops.Pad(value=value):
            return on_signed(replace(op, value=wrapped(int(value), "int64")), signed)
    return on_signed(op, signed)
