"""Gives the reference's version of the elementwise ops and casts, in torch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tinyconv.ir import ops
from tinyconv.ir.dtypes import FLOATS, HALVES


def _dividing(function: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    """Applies a kind of division. An integer divisor of 0 gives 0, where torch would raise."""
    if x.is_floating_point():
        return function(x, y)
    is_zero = y == 0
    return function(x, y + is_zero) * ~is_zero


def _root(x: Tensor, order: float) -> Tensor:
    """Returns `x ** (1 / order)`, with a gradient of 0 at 0 in the place of infinity."""
    return x.where(x != 0, 1).pow(1 / order).where(x != 0, 0)


def _quantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    limits = torch.iinfo(zero.dtype)
    return ((x / scale).round() + zero).nan_to_num(limits.min).clamp(limits.min, limits.max)


def cast(op: ops.Cast, x: Tensor) -> Tensor:
    """Casts x. A float keeps the reference's precision, unless the op asks to round it."""
    dtype = getattr(torch, op.dtype)
    if op.dtype in FLOATS:
        return x.to(dtype) if op.dtype in HALVES and op.rounds else x
    if x.is_floating_point() and op.dtype != "bool":
        # torch leaves NaN and overflow undefined. In tinyconv NaN gives 0, and the rest saturates
        # in int32 or int64 and then wraps into a narrower dtype.
        fits_int32 = torch.iinfo(dtype).max < 2**31
        wide = torch.iinfo(torch.int32 if fits_int32 else torch.int64)
        x = x.double().nan_to_num()
        if op.dtype == "uint64":  # Its upper half is the range of int64, moved up by the top bit.
            is_high = x >= 2.0**63
            rest = cast(ops.Cast("int64"), x - is_high.double() * 2.0**63)
            return (rest | is_high.long() << 63).to(dtype)
        fits = x < wide.max + 1.0
        x = x.clamp(float(wide.min)).where(fits, 0).long().where(fits, wide.max)
    return x.to(dtype)


# Every other elementwise op has the name of a function of torch's.
ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "copy": torch.clone,
    "hardsigmoid": lambda x: functional.relu6(x + 3) / 6,  # torch's own has no second gradient
    "detach": torch.detach,
    "centered": lambda x, center, scale: (x - center) * scale,
    "root": _root,
    "power": torch.pow,
    "where": lambda condition, x, other: torch.where(condition > 0, x, other),
    "trunc_divide": partial(_dividing, partial(torch.div, rounding_mode="trunc")),
    "floor_divide": partial(_dividing, torch.floor_divide),
    "remainder": partial(_dividing, torch.remainder),
    "fmod": partial(_dividing, torch.fmod),
    "quantize_linear": _quantize,
    "dequantize_linear": lambda x, scale, zero: (x.long() - zero) * scale,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


def elementwise_function(name: str) -> Callable[..., Tensor] | None:
    """Finds the counterpart in torch of an elementwise op, if there is one."""
    return ELEMENTWISE.get(name) or getattr(torch, name, None) or getattr(functional, name, None)
