"""Evaluates a formula with torch, so that an op of the user's own has a reference and autograd."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tinyconv.errors import UnsupportedError
from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.evaluate import Grid
from tinyconv.ir.expr import Apply, Const, Convert, Expr, Load, Select
from tinyconv.ir.formula import Formula, extents, total
from tinyconv.ir.index import Index

RENAMED: dict[str, Any] = {
    "max": torch.maximum,
    "min": torch.minimum,
    "rint": torch.round,
    "if_positive": lambda x, then, otherwise: torch.where(x > 0, then, otherwise),
} | {name: getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor")}


def formula_with_torch(formula: Formula, operands: Mapping[str, Tensor]) -> Tensor:
    """It holds every term at once."""
    floats = (x.dtype for x in operands.values() if x.is_floating_point())
    real, grid = next(floats, torch.float64), Grid(formula.axes + formula.over, {})

    def value(expr: Expr | Index) -> Tensor:
        match expr:
            case Index():
                return torch.tensor(np.array(grid.index(expr)))
            case Const(number, dtype):
                return torch.tensor(
                    number, dtype=real if dtype in FLOATS else getattr(torch, dtype)
                )
            case Load(buffer) if expr == total(buffer.dtype) and formula.combine:
                return result
            case Load(buffer, indices):
                sides = zip(indices, buffer.shape, strict=True)
                return operands[buffer.name][tuple(value(i).clamp(0, n - 1) for i, n in sides)]
            case Apply(function, arguments) if function in RENAMED or hasattr(torch, function):
                known: Any = RENAMED.get(function) or getattr(torch, function)
                return torch.as_tensor(known(*map(value, arguments)))
            case Select(guard, then, otherwise):
                return torch.where(torch.tensor(grid.holds(guard)), value(then), value(otherwise))
            case Convert(source, dtype):
                return value(source).to(real if dtype in FLOATS else getattr(torch, dtype))
        raise UnsupportedError(f"there is no torch reference for {type(expr).__name__} here")

    result, summed = value(formula.value), list(range(len(formula.axes), len(grid.axes)))
    result = result.expand(extents(grid.axes))
    if summed:
        result = (torch.amax if formula.combine == "max" else torch.sum)(result, summed, True)
    result = result if formula.finish is None else value(formula.finish)
    return result.expand((*formula.shape, *[1] * len(summed))).reshape(formula.shape)
