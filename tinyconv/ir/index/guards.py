"""Guards: conjunctions of conditions on indices, which selects, branches and stores test.

x[p - 1], for p < 8 and an x of 8 elements, is in bounds under the guard (p >= 1,)
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache

from tinyconv.ir.index.algebra import Condition, IndexLike, index
from tinyconv.ir.sizes import can_prove, constant_of

Guard = tuple[Condition, ...]
"""Conditions that must all hold. The empty guard is true."""


def conjoin(conditions: Iterable[Condition]) -> Guard | None:
    """Returns the conjunction of `conditions`, or None if one of them is always false.

    Those that are always true are dropped. Of those that differ only by a number, the strictest
    stays: i < 5 and i < 3 is i < 3.
    """
    return _conjoin(tuple(conditions))


@lru_cache(maxsize=1 << 11)
def _conjoin(conditions: Guard) -> Guard | None:
    strictest: dict[object, Condition] = {}
    for condition in conditions:
        if condition.decided is False:
            return None
        if condition.decided is None:
            dynamic_part = condition.slack.constant - _fixed_slack(condition)
            key = condition.slack.terms, dynamic_part
            strictest[key] = min(strictest.get(key, condition), condition, key=_fixed_slack)
    return tuple(strictest.values())


def _fixed_slack(condition: Condition) -> int:
    """Returns the plain number in the slack: 3 for h - i + 3."""
    return constant_of(condition.slack.constant)


def within(indices: Sequence[IndexLike], shape: Sequence[int]) -> Guard:
    """Returns the guard that `indices` lie inside `shape`, less the conditions that always hold."""
    guard: Guard = ()
    for position, size in zip(indices, shape, strict=True):
        guard += _within_axis(position, size)
    return guard


@lru_cache(maxsize=1 << 11)
def _within_axis(position: IndexLike, size: int) -> Guard:
    position = index(position)
    low, high = position.bounds
    if can_prove(low >= 0) and can_prove(high < size):
        return ()  # This is the usual case, and is quicker than building the conditions.
    return tuple(test for test in (position >= 0, position < size) if test.decided is not True)
