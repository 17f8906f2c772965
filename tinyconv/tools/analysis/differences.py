"""How far an array is from the one it should equal, and where it is furthest."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tinyconv.ir.evaluate import Array

NEGLIGIBLE = 1e-10


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    got: float
    want: float

    def __str__(self) -> str:
        return f"{list(self.index)} is {self.got:.8g}, not {self.want:.8g}"


def _differences(got: Array, want: Array) -> Array:
    """NaNs and infinities are right where they coincide, and infinitely wrong elsewhere."""
    got, want = got.astype(np.float64), want.astype(np.float64)
    with np.errstate(all="ignore"):
        gaps = np.abs(got - want)
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    return np.where(same, 0, np.where(np.isnan(gaps), np.inf, gaps))


def relative_error(got: Array, want: Array) -> float:
    """The largest difference over the largest finite magnitude. Of integers, the share wrong."""
    if got.shape != want.shape:
        return math.inf
    if got.dtype.kind in "biu":
        return np.count_nonzero(got != want) / max(got.size, 1)
    want = want.astype(np.float64)
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    return float(_differences(got, want).max(initial=0) / (scale if scale >= NEGLIGIBLE else 1))


def worst_element(got: Array, want: Array) -> Element | None:
    if got.shape != want.shape or not got.size:
        return None
    at = tuple(map(int, np.unravel_index(_differences(got, want).argmax(), got.shape)))
    return Element(at, float(got[at]), float(want[at]))
