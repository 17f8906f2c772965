"""Gives each call of a program the key from which its random ops draw."""

from __future__ import annotations

import itertools
import os

TOOL_KEY = 0  # Tools always take this one. It is also the first key for a seed of 0.
# An odd number with well mixed bits, so that the keys of different seeds lie far apart.
SEED_STRIDE = 0xD1342543DE82EF95


class CallKeys:
    """An endless iterator over keys, which threads may share.

    With a seed they count up. Without one they come from the operating system, so that no state is
    left for a forked process to repeat.
    """

    def __init__(self, seed: int | None) -> None:
        self._counter = None if seed is None else itertools.count(seed * SEED_STRIDE)

    def __next__(self) -> int:
        return next(self._counter) % (1 << 64) if self._counter else int.from_bytes(os.urandom(8))
