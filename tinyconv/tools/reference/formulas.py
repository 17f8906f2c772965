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
from tinyconv.tools.reference.layers import product

# Every other scalar function has the name of a function of torch's.
RENAMED: dict[str, Any] = {
    "max": torch.maximum,
    "min": torch.minimum,
    "rint": torch.round,
    "if_positive": lambda x, then, otherwise: torch.where(x > 0, then, otherwise),
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
}


def formula_with_torch(formula: Formula, operands: Mapping[str, Tensor]) -> Tensor:
    """Returns the tensor that a formula defines, given its operands by name.

    Each expression is evaluated at every point of the output and reduction axes at once, so this
    needs memory for all the terms of a sum. Floats take the dtype of the first float operand.
    """
    float_dtypes = (x.dtype for x in operands.values() if x.is_floating_point())
    float_dtype = next(float_dtypes, torch.float64)
    grid = Grid(formula.axes + formula.over, {})

    def torch_dtype(dtype: str) -> Any:
        return float_dtype if dtype in FLOATS else getattr(torch, dtype)

    def value(expr: Expr | Index) -> Tensor:
        match expr:
            case Index():
                return torch.tensor(np.array(grid.index(expr)))
            case Const(number, dtype):
                return torch.tensor(number, dtype=torch_dtype(dtype))
            case Load(buffer) if expr == total(buffer.dtype) and formula.combine:
                return result  # This is how `formula.finish` reads the finished reduction.
            case Load(buffer, indices):
                # Both sides of a select are evaluated, so a guarded load may be out of range.
                sides = zip(indices, buffer.shape, strict=True)
                return operands[buffer.name][tuple(value(i).clamp(0, n - 1) for i, n in sides)]
            case Apply(function, arguments) if function in RENAMED or hasattr(torch, function):
                torch_function: Any = RENAMED.get(function) or getattr(torch, function)
                return torch.as_tensor(torch_function(*map(value, arguments)))
            case Select(guard, then, otherwise):
                return torch.where(torch.tensor(grid.holds(guard)), value(then), value(otherwise))
            case Convert(source, dtype):
                return value(source).to(torch_dtype(dtype))
        raise UnsupportedError(f"there is no torch reference for {type(expr).__name__} here")

    result = value(formula.value).expand(extents(grid.axes))
    reduced_dims = list(range(len(formula.axes), len(grid.axes)))
    if reduced_dims:
        combine: Any = {"max": torch.amax, "mul": product}.get(formula.combine or "", torch.sum)
        result = combine(result, reduced_dims, keepdim=True)
    if formula.finish is not None:
        result = value(formula.finish)
    return result.expand((*formula.shape, *[1] * len(reduced_dims))).reshape(formula.shape)
