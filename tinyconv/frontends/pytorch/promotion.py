"""Converts the operands of an ATen op to their common dtype, as torch does before it computes.

    add(x: int32, y: float16)    ->    add(cast(x, float16), y)
    add(x: uint8, 300)           ->    add(x, 44)

The builder's rules are simpler than torch's: there a constant takes the dtype of the floats beside
it, a value without axes counts as much as any other, and a number never wraps round.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions
from tinyconv.frontends.builder.graph import Graph, Value
from tinyconv.ir.dtypes import DTYPES, FLOATS, DType, limits, promoted, wrapped
from tinyconv.ir.ops.elementwise import COMPARISONS
from tinyconv.ir.scalar_functions import MATH_FUNCTIONS
from tinyconv.ir.sizes import is_dynamic
from tinyconv.torch_internals import elementwise_result_dtype

BINARY = (
    "add sub rsub mul div true_divide floor_divide remainder fmod pow atan2 minimum maximum "
    "min max fmin fmax hypot copysign bitwise_and bitwise_or bitwise_xor __and__ __or__ __xor__ "
    "bitwise_left_shift bitwise_right_shift __lshift__ __rshift__"
)
CLAMPS = ("clamp", "clip", "clamp_min", "clamp_max")
# This has the arguments of each op that are promoted together.
OPERANDS = {
    **dict.fromkeys([*COMPARISONS, *BINARY.split()], slice(0, 2)),
    **dict.fromkeys(CLAMPS, slice(0, 3)),
    "where": slice(1, 3),
}
# These promote the tensors of a list, which is their first argument.
JOINS = ("cat", "concat", "concatenate", "stack")
# These take a half beside parameters in float32, as they get them under autocast.
NORMS = re.compile("(batch|instance|group|layer)_norm")
# Of numbers out of range, torch lets these take only a small negative one beside uint8.
RANGE_CHECKED = (*CLAMPS, "where")


def promote_operands(graph: Graph, node: Node, name: str, args: Sequence[Any]) -> Any:
    """Returns the arguments of the op `name`, with its operands in their common dtype."""
    if NORMS.search(name) and _has_float32_parameters(node):
        return _promote(graph, args[0], torch.float32, name), *args[1:]
    common = _common_dtype(node, name)
    # The converter refuses a dtype that no value can have.
    if common is None or _dtype_name(common) not in DTYPES:
        return args
    if name in JOINS:
        return [_promote(graph, part, common, name) for part in args[0]], *args[1:]
    args = list(args)
    operands = OPERANDS[name]
    args[operands] = [_promote(graph, operand, common, name) for operand in args[operands]]
    return args


def _has_float32_parameters(norm: Node) -> bool:
    return any(
        x.meta["val"].dtype == torch.float32
        for x in norm.all_input_nodes[1:]
        if torch.is_tensor(x.meta["val"])
    )


def _dtype_name(dtype: torch.dtype | DType) -> str:
    return str(dtype).removeprefix("torch.")


def _common_dtype(node: Node, name: str) -> torch.dtype | None:
    """Returns the dtype in which torch computes the op, or None if the op promotes nothing."""
    result = node.meta["val"]
    if name in JOINS:
        dtype: torch.dtype = result.dtype
        return dtype
    reduces_an_axis = name in ("min", "max") and not isinstance(result, torch.Tensor)
    if name not in OPERANDS or reduces_an_axis:
        return None
    examples = map_arg(node.args[OPERANDS[name]], lambda operand: operand.meta["val"])
    is_true_division = name in ("div", "true_divide", *MATH_FUNCTIONS) and not node.kwargs.get(
        "rounding_mode"
    )
    return elementwise_result_dtype(examples, is_true_division)


def _promote(graph: Graph, operand: Any, common: torch.dtype, name: str) -> Any:
    """Returns one operand, which is a value, a tensor, a number or None, in the common dtype."""
    dtype = arguments.dtype(common)
    if not isinstance(operand, Value | torch.Tensor):
        return _promote_number(graph, operand, dtype, name)
    if name not in COMPARISONS and _is_more_precise_scalar(operand, dtype):
        return operand  # Like a number, it keeps its digits.
    if isinstance(operand, Value):
        return functions.as_dtype(operand, dtype)
    return operand.to(common)


def _is_more_precise_scalar(operand: Value | torch.Tensor, dtype: DType) -> bool:
    """Tells whether it is a float without axes, whose values the float `dtype` cannot all hold."""
    operand_dtype = _dtype_name(operand.dtype)
    if operand.ndim or dtype not in FLOATS or operand_dtype not in FLOATS:
        return False
    return promoted([dtype, arguments.dtype(operand_dtype)]) != dtype


def _promote_number(graph: Graph, number: Any, dtype: DType, name: str) -> Any:
    """Wraps a number round into the range of an integer dtype. An exponent stays as it is."""
    if number is None or dtype in FLOATS or dtype == "bool" or name == "pow":
        return number
    if is_dynamic(number):
        return graph.constant(number, dtype)
    _, high = limits(dtype)
    if name in RANGE_CHECKED and not -high <= number <= high:
        return number
    return wrapped(number, dtype)
