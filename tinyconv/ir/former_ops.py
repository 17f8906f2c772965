"""Rebuilds, out of today's ops, each op that a stored graph may hold and that no longer exists."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from tinyconv.ir import ops
from tinyconv.ir.former_recurrences import RecurrentStep, recurrence, step_gradient
from tinyconv.ir.graph import Node


class AddNode(Protocol):
    def __call__(self, op: ops.Op, *operands: Node) -> Node: ...


class FormerOp(NamedTuple):
    """Stands for a stored op until its operands' types are known.

    `rebuild` takes an `AddNode`, the operands and then the attributes by name. The last node that
    it adds takes the old one's place.
    """

    rebuild: Callable[..., Node]
    attributes: dict[str, Any]


def _order(add: AddNode, x: Node, descending: bool = False, count: int | None = None) -> Node:
    *rows, size = x.type.shape
    return add(ops.Argsort(len(rows), size if count is None else count, descending), x)


def _rank(add: AddNode, x: Node, places: Node, descending: bool) -> Node:
    """Gives the position of each element in a stable sort of the last axis."""
    return add(ops.Cast("int32"), _order(add, _order(add, x, descending)))


def _unrank(add: AddNode, ranks: Node, places: Node, count: int) -> Node:
    """Finds where each of the first `count` ranks is."""
    return add(ops.Cast("int32"), _order(add, ranks, count=count))


def _running_sum(add: AddNode, x: Node, start: Node, cell: str) -> Node:
    """Adds up (rows, steps, size) from a start of (1, rows, size), behind one more axis."""
    rows, _, size = x.type.shape
    first = add(ops.Reshape((rows, 1, size)), start)
    sums = add(ops.Elementwise("add"), add(ops.Cumsum(1), x), first)
    return add(ops.Reshape((1, *x.type.shape)), sums)


def former_op(kind: Any, attributes: dict[str, Any]) -> FormerOp | None:
    """Recognises an op that is gone, by its stored name and attributes."""
    match kind, attributes:
        case "Rank", _:
            return FormerOp(_rank, attributes)
        case "Unrank", _:
            return FormerOp(_unrank, attributes)
        case "Recurrence", {"cell": "sum"}:
            return FormerOp(_running_sum, attributes)
        case "Recurrence", _:
            return FormerOp(recurrence, attributes)
        case "Pullback", {"of": RecurrentStep()}:
            return FormerOp(step_gradient, attributes)
    return None
