"""Measures how far an array is from the one that it should equal, and finds where it is worst."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tinyconv.ir.evaluate import Array

NEGLIGIBLE = 1e-10  # Against a reference of smaller magnitude than this, an error is absolute.


@dataclass(frozen=True)
class Element:
    """One element of a result, with the value that it has and the value that it should have."""

    index: tuple[int, ...]
    got: float
    want: float

    def __str__(self) -> str:
        return f"{list(self.index)} is {self.got:.8g}, not {self.want:.8g}"


def relative_error(got: Array, want: Array) -> float:
    """Returns the largest difference, over the largest finite magnitude in `want`.

    For integers and booleans it returns the share of the elements that differ.
    """
    if got.shape != want.shape:
        return math.inf
    if got.dtype.kind in "biu":  # boolean, signed or unsigned
        return np.count_nonzero(got != want) / max(got.size, 1)
    want = want.astype(np.float64)
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    return float(_differences(got, want).max(initial=0) / (scale if scale >= NEGLIGIBLE else 1))


def worst_element(got: Array, want: Array) -> Element | None:
    """Returns the element that differs most, or None if the arrays are empty or differ in shape."""
    if got.shape != want.shape or not got.size:
        return None
    index = tuple(map(int, np.unravel_index(_differences(got, want).argmax(), got.shape)))
    return Element(index, float(got[index]), float(want[index]))


def _differences(got: Array, want: Array) -> Array:
    """Returns absolute differences. A NaN or an infinity is either right or infinitely wrong."""
    got, want = got.astype(np.float64), want.astype(np.float64)
    with np.errstate(all="ignore"):
        gaps = np.abs(got - want)
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    return np.where(same, 0, np.where(np.isnan(gaps), np.inf, gaps))
