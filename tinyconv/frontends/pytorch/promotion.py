"""Converts the operands of an ATen op to their common dtype, as torch does before it computes.

The builder's rules are simpler than torch's: there a constant takes the dtype of the floats beside
it, a value without axes counts as much as any other, and a number never wraps round.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch.fx import Node
from torch.fx.node import map_arg

from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions
from tinyconv.frontends.builder.graph import Graph, Value
from tinyconv.ir.dtypes import DTYPES, FLOATS, limits, promoted
from tinyconv.ir.ops.elementwise import COMPARISONS
from tinyconv.ir.sizes import is_dynamic

BINARY = (
    "add sub rsub mul div true_divide floor_divide remainder fmod pow minimum maximum min max "
    "bitwise_and bitwise_or bitwise_xor __and__ __or__ __xor__"
)
# The arguments of each op that take part.
OPERANDS = {
    **dict.fromkeys([*COMPARISONS, *BINARY.split()], slice(0, 2)),
    **dict.fromkeys(["clamp", "clip", "clamp_min", "clamp_max"], slice(0, 3)),
    "where": slice(1, 3),
}
# Of numbers out of range, torch lets these take only a small negative one beside uint8.
RANGE_CHECKED = ("clamp", "clip", "clamp_min", "clamp_max", "where")
JOINS = ("cat", "concat", "concatenate", "stack")


def _converted(graph: Graph, operand: Any, common: torch.dtype, name: str) -> Any:
    dtype = arguments.dtype(common)
    if isinstance(operand, Value | torch.Tensor):
        if operand.ndim == 0 and name not in COMPARISONS and dtype in FLOATS:
            own = str(operand.dtype).removeprefix("torch.")
            if own in FLOATS and promoted([dtype, arguments.dtype(own)]) != dtype:
                return operand  # Like a number, it keeps its digits.
        return (
            functions.as_dtype(operand, dtype) if isinstance(operand, Value) else operand.to(common)
        )
    is_exponent = name == "pow"
    if operand is None or dtype in FLOATS or dtype == "bool" or is_exponent:
        return operand
    if is_dynamic(operand):
        return graph.constant(operand, dtype)
    low, high = limits(dtype)
    if name in RANGE_CHECKED and not -high <= operand <= high:
        return operand
    return (operand - low) % (high - low + 1) + low


def _common_dtype(node: Node, name: str, operands: Any) -> torch.dtype:
    examples = map_arg(operands, lambda source: source.meta["val"])
    is_true_division = name in ("div", "true_divide") and not node.kwargs.get("rounding_mode")
    kinds = ELEMENTWISE_TYPE_PROMOTION_KIND
    kind = kinds.INT_TO_FLOAT if is_true_division else kinds.DEFAULT
    return elementwise_dtypes(*examples, type_promotion_kind=kind)[1]


def promote_operands(graph: Graph, node: Node, name: str, args: Sequence[Any]) -> Any:
    """Gives the arguments of the op `name`, with its operands in the dtype that it computes in."""
    is_reduction = name in ("min", "max") and not isinstance(node.meta["val"], torch.Tensor)
    if name in JOINS:
        common = node.meta["val"].dtype
    elif name in OPERANDS and not is_reduction:
        common = _common_dtype(node, name, node.args[OPERANDS[name]])
    else:
        return args
    if str(common).removeprefix("torch.") not in DTYPES:
        return args  # The builder computes int16 in int32.
    if name in JOINS:
        return [_converted(graph, part, common, name) for part in args[0]], *args[1:]
    args, places = list(args), OPERANDS[name]
    args[places] = [_converted(graph, operand, common, name) for operand in args[places]]
    return args
