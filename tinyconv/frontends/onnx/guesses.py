"""Chooses a branch for each If that picks between ranks by a test of dynamic sizes.

The first guess is the branch that the size hints give. It is reversed if the nodes after it turn
out not to take that rank, as when a model squeezes an axis that is 1 only at its real input size.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from tinyconv.errors import GraphError
from tinyconv.frontends.builder.channels import DynamicChannelsError

T = TypeVar("T")


class Guesses:
    """Remembers which Ifs have been guessed, by their names, and which guesses were wrong."""

    def __init__(self) -> None:
        self._made: list[str] = []
        self._reversed: set[str] = set()

    def branch(self, name: str, at_hints: bool) -> bool:
        """Returns the condition that an If is taken to have."""
        self._made.append(name)
        return at_hints != (name in self._reversed)

    def retrying(self, attempt: Callable[[], T], fits: Callable[[T], bool] = lambda _: True) -> T:
        """Repeats an attempt while it is invalid, each time with its latest guess reversed.

        A result that does not fit is retried too. If nothing helps, the first guesses stand.
        """
        count, before = len(self._made), set(self._reversed)
        while True:
            del self._made[count:]
            try:
                result = attempt()
                if fits(result) or len(self._made) == count:
                    return result
            except GraphError as error:
                if len(self._made) == count or isinstance(error, DynamicChannelsError):
                    raise
            untried = [name for name in self._made[count:] if name not in self._reversed]
            if not untried:
                break
            self._reversed.add(untried[-1])
        self._reversed = before
        try:
            return attempt()
        except GraphError:
            del self._made[count:]  # An attempt around this one need not try these again.
            raise
