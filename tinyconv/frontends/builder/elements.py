"""Finds out what the elements of a small value are, from the nodes that made it.

    shape = concat([size_of_batch, [256], k])    has the elements    n, 256, k

Exporters pack shapes like this. Only `k` need be read from the data, and the rest stays symbolic.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from tinyconv.errors import GraphError
from tinyconv.frontends.builder.graph import BuildStep, Graph, Operand, Value
from tinyconv.ir import ops
from tinyconv.ir.dtypes import INTEGERS
from tinyconv.ir.graph import Node
from tinyconv.ir.sizes import can_prove, distance, is_dynamic

MOST_ELEMENTS = 64  # A larger value is data, and is not looked into.
DEEPEST = 12  # how many nodes are followed back


class UnknownElement(NamedTuple):
    """Names an element that only a call knows, by the earliest value that holds it."""

    name: str
    position: int  # in row-major order


def origin(x: Operand) -> Any:
    """Returns a number, a size or an `UnknownElement` for one element, and all else as it is.

    Two values with equal origins are equal in every call.
    """
    if not isinstance(x, Value):
        return x
    if x.node.type.size != 1:
        raise GraphError(f"got {x.node.type}; a size must be one number")
    x.graph._check_visible(x)
    return _trace(x.graph, x.node, 0, DEEPEST)


def known(x: Operand) -> Any:
    """Returns the number or the size that a value of one element holds, or else that value."""
    found = origin(x)
    return x if isinstance(found, UnknownElement) else found


def elements(x: Value) -> list[Any]:
    """Lists a value's elements: numbers and sizes where they are known, and else scalar values."""
    count = x.node.type.size
    if is_dynamic(count):
        raise GraphError(f"a list of sizes has shape {x.shape}; its own length must be fixed")
    items = [_trace(x.graph, x.node, position, DEEPEST) for position in range(count)]
    return [
        _picked(x, n) if isinstance(item, UnknownElement) else item for n, item in enumerate(items)
    ]


def _picked(x: Value, position: int) -> Value:
    with BuildStep(x.graph, "element", None).atomically() as step:
        if x.node.type.size > 1:
            at = map(int, np.unravel_index(position, x.shape))
            x = step.add(ops.Slice(tuple(range(n, n + 1) for n in at)), x, part="slice")
        return step.add(ops.Reshape(()), x) if x.ndim else x


def _is_small(node: Node) -> bool:
    return not node.type.is_dynamic and node.type.size <= MOST_ELEMENTS


def _trace(graph: Graph, node: Node, position: int, depth: int) -> Any:
    op, unknown = node.op, UnknownElement(node.name, position)
    if isinstance(op, ops.Constant):
        return op.array.flat[position].item()
    if isinstance(op, ops.Arange) and op.dtype in ("int32", "int64"):
        return op.start + op.step * position
    operands = [graph._nodes[name] for name in node.inputs]
    if not (depth and operands and all(map(_is_small, [node, *operands]))) or node.size_names:
        return unknown

    if op.moves_elements and not isinstance(op, ops.Pad):
        # The op runs on the operands' elements' numbers, and so tells which one it moves here.
        starts = list(accumulate((x.type.size for x in operands), initial=0))
        numbered = (
            start + np.arange(x.type.size).reshape(x.type.shape)
            for start, x in zip(starts, operands, strict=False)
        )
        number = int(op.evaluate(*numbered).flat[position])
        part = max(n for n, start in enumerate(starts) if start <= number)
        return _trace(graph, operands[part], number - starts[part], depth - 1)
    if not isinstance(op, ops.Elementwise | ops.Cast):
        return unknown

    items = []
    for x in operands:
        numbers = np.broadcast_to(np.arange(x.type.size).reshape(x.type.shape), node.type.shape)
        items.append(_trace(graph, x, int(numbers.flat[position]), depth - 1))
    found = _computed(node, operands, items)
    return unknown if found is None else found


def _computed(node: Node, operands: Sequence[Node], items: Sequence[Any]) -> Any:
    """Returns one element of a pointwise node, given those of its operands, or else None."""
    are_known = [not isinstance(item, UnknownElement) for item in items]
    if all(are_known) and not is_dynamic(*items):
        arrays = (np.array(item, x.type.dtype) for item, x in zip(items, operands, strict=True))
        return node.op.evaluate(*arrays).item()
    is_int64, source = node.type.dtype == "int64", operands[0].type.dtype
    match node.op.label, items:
        case "cast", [item] if is_int64 and source in INTEGERS and source != "uint64":
            return item
        case "where", [bool(test), first, second]:
            return first if test else second
        case "eq", [first, second] if all(are_known) and can_prove(distance(first, second) > 0):
            return False
        case "add", [first, second] if all(are_known) and is_int64:
            return first + second
        case "sub", [first, second] if all(are_known) and is_int64:
            return first - second
        case "mul", [first, second] if all(are_known) and is_int64:
            return first * second
    return None
