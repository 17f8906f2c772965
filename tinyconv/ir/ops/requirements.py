"""Lets an op's shape rule state what it requires of its operands' sizes.

A rule calls `require(size >= 3, "...")`. With static sizes the comparison is a bool, and is checked
at once. With a dynamic size it is a `Constraint`, which only a call can check. `constraints_of`
runs a rule again to collect those, and they become the program's shape constraints.

A constraint is kept as its *slack*: a size that must not be negative, such as `size - 3`.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Protocol

from tinyconv.errors import GraphError
from tinyconv.ir.sizes import Constraint, is_dynamic
from tinyconv.ir.types import TensorType

# While `constraints_of` runs a shape rule, `require` adds each slack and its problem to this.
_collected: ContextVar[dict[int, str]] = ContextVar("collected")


def require(condition: object, problem: str) -> list[int]:
    """Raises GraphError(problem) if a condition, or any in a list, cannot hold.

    Returns the slacks of the conditions that depend on dynamic sizes.
    """
    parts = condition if isinstance(condition, list) else [condition]
    if not all(part.can_hold if isinstance(part, Constraint) else part for part in parts):
        raise GraphError(problem)
    slacks = [part.slack for part in parts if isinstance(part, Constraint)]
    _collected.get({}).update(dict.fromkeys(slacks, problem))
    return slacks


def equal(first: int, second: int) -> list[object]:
    """Returns the conditions for `require` under which two sizes are equal.

    `==` will not do, since on dynamic sizes it only compares how they are written.
    """
    return [first >= second, first <= second]


def all_equal(first: Iterable[int], second: Iterable[int]) -> list[object]:
    """Returns the conditions under which two shapes agree, on the leading axes that both have."""
    return [condition for pair in zip(first, second, strict=False) for condition in equal(*pair)]


def agreed(sizes: Iterable[int], problem: str) -> int:
    """Requires some sizes to be equal, and returns the one that is written most simply."""
    simplest, *others = sorted(set(sizes), key=lambda n: (is_dynamic(n), len(str(n)), str(n)))
    require([condition for other in others for condition in equal(simplest, other)], problem)
    return simplest


class HasShapeRule(Protocol):
    """An op, as far as this module needs to know it."""

    def infer(self, *types: TensorType) -> TensorType: ...


def constraints_of(op: HasShapeRule, *types: TensorType) -> dict[int, str]:
    """Maps each size that must not be negative, for `op` to take these operands, to the reason."""
    slacks: dict[int, str] = {}
    token = _collected.set(slacks)
    try:
        op.infer(*types)
    finally:
        _collected.reset(token)
    return slacks
