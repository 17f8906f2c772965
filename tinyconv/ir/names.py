"""Makes up names."""

from __future__ import annotations

from collections.abc import Container
from itertools import count


class Namer:
    """Hands out names that are new to `taken`: relu, relu_1, relu_2."""

    def __init__(self, *taken: Container[str]) -> None:
        self.taken = taken
        self.counters: dict[str, count[int]] = {}

    def __call__(self, hint: str) -> str:
        numbers = self.counters.setdefault(hint, count())
        names = (f"{hint}_{number}" if number else hint for number in numbers)
        return next(name for name in names if not any(name in group for group in self.taken))
