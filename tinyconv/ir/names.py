"""Makes fresh names for the values, buffers and symbols that front ends and passes create."""

from __future__ import annotations

from collections.abc import Container


class Namer:
    """Hands out unused names: calling it with "relu" gives relu, then relu_1, then relu_2.

    It skips the names in the containers `taken`, which it reads at each call and never changes.
    Two stems can lead to one name ("relu" and "relu_1"), unless the caller adds each name there.
    """

    def __init__(self, *taken: Container[str]) -> None:
        self.taken = taken
        self.next_numbers: dict[str, int] = {}

    def __call__(self, stem: str) -> str:
        while True:
            number = self.next_numbers.get(stem, 0)
            self.next_numbers[stem] = number + 1
            name = f"{stem}_{number}" if number else stem
            if not any(name in names for names in self.taken):
                return name
