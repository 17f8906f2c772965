"""Constant tables of integers, which a `Lookup` in an index reads.

They express the accesses that affine arithmetic cannot:

    Listed    the entries are stored         indexing by a constant array
    Ramp      the entries follow a rule      the source pixel of a resize, or a clamp

Both have inclusive `bounds` on their entries, `is_dynamic`, and `at` to evaluate them in NumPy.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tinyconv.ir.frozen import cached_property, frozen
from tinyconv.ir.sizes import is_dynamic

_SHOWN_ENTRIES = 6  # of a listed table, in a message


@frozen
class Ratio:
    """The quotient of two sizes as a float of `dtype`, such as the scale of a dynamic resize.

    Build one with `ratio`, which gives a plain float where it can.
    """

    numerator: int
    denominator: int
    dtype: Literal["float32", "float64"] = "float64"

    def __format__(self, _: str) -> str:
        # It stands in for a float, so it accepts a float's format and ignores it.
        return f"({self.numerator})/({self.denominator})"


def ratio(
    numerator: int, denominator: int, dtype: Literal["float32", "float64"] = "float64"
) -> float | Ratio:
    """Returns `numerator / denominator` rounded to `dtype`. An empty axis divides as 1 does.

    It is a plain float if both are fixed, or one is a fixed multiple of the other, as in h / (2*h).
    """
    denominator = denominator or 1
    if numerator == 0:
        return 0.0
    if not is_dynamic(numerator, denominator):
        return float(np.array(numerator / max(denominator, 1), dtype))
    reciprocal = denominator // numerator
    if not is_dynamic(reciprocal) and reciprocal * numerator == denominator:
        return ratio(1, reciprocal, dtype)
    quotient = numerator // denominator
    if not is_dynamic(quotient) and quotient * denominator == numerator:
        return float(quotient)
    return Ratio(numerator, denominator, dtype)


AffineSteps = tuple[tuple[float | Ratio, float | Ratio, Literal["float32", "float64"]], ...]
"""A map of coordinates. Each step `(factor, addend, dtype)` takes x to `dtype(x*factor + addend)`.

The steps are not merged, so that they round as the imported framework does, and pick its pixel.
"""


def has_ratios(steps: AffineSteps) -> bool:
    """Returns whether any step depends on a dynamic size."""
    return any(isinstance(number, Ratio) for step in steps for number in step)


def apply_steps(steps: AffineSteps, coordinates: Any) -> NDArray[np.float64]:
    """Returns the coordinates after each step in turn. The steps must have no `Ratio` left."""
    result = np.asarray(coordinates, np.float64)
    for factor, addend, dtype in steps:
        assert not isinstance(factor, Ratio) and not isinstance(addend, Ratio)
        result = np.asarray(result * factor + addend).astype(dtype).astype(np.float64)
    return result


@dataclass(frozen=True)
class Listed:
    """A table whose entries are stored. Build one with `Listed.of`.

    Its digest identifies it, so comparing, hashing and keying the cache never read the entries.
    """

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
        """Returns the entries at `positions`. A position outside the table reads the nearer end."""
        return np.take(self.entries, positions, mode="clip")

    def __str__(self) -> str:
        shown = [str(entry) for entry in self.entries[:_SHOWN_ENTRIES]]
        if self.size > _SHOWN_ENTRIES:
            shown.append("...")
        return f"({', '.join(shown)})"


@frozen
class Ramp:
    """A table whose entry i is `floor(apply_steps(steps, i))`, clamped to `bounds`.

    Generated code computes the entries, so a ramp takes no memory and serves any dynamic size.
    """

    steps: AffineSteps
    bounds: tuple[int, int]

    @property
    def is_dynamic(self) -> bool:
        return is_dynamic(*self.bounds) or has_ratios(self.steps)

    def at(self, positions: Any) -> Any:
        """Returns the entries at `positions`. The ramp must not be dynamic."""
        return np.clip(np.floor(apply_steps(self.steps, positions)), *self.bounds).astype(np.int64)

    def __str__(self) -> str:
        low, high = self.bounds
        if not self.steps:
            return f"clamp(from {low} to {high})"
        steps = ", ".join(f"*{factor:.9g}{addend:+.9g}" for factor, addend, _ in self.steps)
        return f"ramp({steps}, from {low} to {high})"


IndexTable = Listed | Ramp
