"""Makes fresh names for the values, buffers and symbols that front ends and passes create."""

from __future__ import annotations

import re
from collections.abc import Container

# The planners name a loop that they split off `h` with one of these, as in `h_tile`.
SPLIT_SUFFIXES = (
    "block",
    "level",
    "outer",
    "own",
    "part",
    "task",
    "thread",
    "tile",
    "turn",
    "vector",
    "warp",
)


def axis_name(hint: str) -> str:
    """Makes a user's name for an axis an identifier that no split of another axis can have."""
    if not re.fullmatch(r"[A-Za-z]\w*", hint, re.ASCII):
        return "k"
    return re.sub(rf"_+(?=({'|'.join(SPLIT_SUFFIXES)})\d*(_|$))", "", hint)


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
