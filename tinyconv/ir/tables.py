"""Constant tables of integers that an index can look things up in: listed, or given by a rule."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tinyconv.ir.frozen import cached_property, frozen
from tinyconv.ir.sizes import is_dynamic


@frozen
class Ratio:
    """The quotient of two sizes, rounded to a dtype. It is a plain float once both are known."""

    numerator: int
    denominator: int
    dtype: Literal["float32", "float64"] = "float64"

    def __format__(self, _: str) -> str:
        return f"({self.numerator})/({self.denominator})"


def ratio(
    numerator: int, denominator: int, dtype: Literal["float32", "float64"] = "float64"
) -> float | Ratio:
    if not is_dynamic(numerator, denominator):
        return float(np.array(numerator / max(denominator, 1), dtype))
    if not is_dynamic(up := denominator // numerator) and up * numerator == denominator:
        return ratio(1, up, dtype)
    if not is_dynamic(down := numerator // denominator) and down * denominator == numerator:
        return float(down)
    return Ratio(numerator, denominator, dtype)


Steps = tuple[tuple[float | Ratio, float | Ratio, Literal["float32", "float64"]], ...]
"""Arithmetic on a number: each step multiplies, adds, and rounds to its dtype."""


def has_ratios(steps: Steps) -> bool:
    return any(isinstance(number, Ratio) for step in steps for number in step)


def follow(steps: Steps, numbers: Any) -> NDArray[np.float64]:
    result = np.asarray(numbers, np.float64)
    for factor, addend, dtype in steps:
        assert not isinstance(factor, Ratio) and not isinstance(addend, Ratio)
        result = np.asarray(result * factor + addend).astype(dtype).astype(np.float64)
    return result


@dataclass(frozen=True)
class Listed:
    """Known by a digest, so that comparing, hashing and keying the cache never read the entries."""

    entries: NDArray[np.int64] = field(compare=False, repr=False)
    digest: str

    is_dynamic = False

    @staticmethod
    def of(entries: Any) -> Listed:
        array = np.ascontiguousarray(entries, np.int64).ravel()
        return Listed(array, hashlib.sha256(array.data).hexdigest())

    @property
    def size(self) -> int:
        return len(self.entries)

    @cached_property
    def bounds(self) -> tuple[int, int]:
        return int(self.entries.min()), int(self.entries.max())

    def at(self, positions: Any) -> Any:
        return np.take(self.entries, positions, mode="clip")

    def __str__(self) -> str:
        return f"({', '.join([*map(str, self.entries[:6]), *['...'] * (self.size > 6)])})"


@frozen
class Ramp:
    """Entry i is the floor of what `steps` make of i, kept within `bounds`. It takes no memory."""

    steps: Steps
    bounds: tuple[int, int]

    @property
    def is_dynamic(self) -> bool:
        return is_dynamic(*self.bounds) or has_ratios(self.steps)

    def at(self, positions: Any) -> Any:
        return np.clip(np.floor(follow(self.steps, positions)), *self.bounds).astype(np.int64)

    def __str__(self) -> str:
        steps = ", ".join(f"*{factor:.9g}{addend:+.9g}" for factor, addend, _ in self.steps)
        bounds = "from {} to {}".format(*self.bounds)
        return f"ramp({steps}, {bounds})" if steps else f"clamp({bounds})"


Table = Listed | Ramp
