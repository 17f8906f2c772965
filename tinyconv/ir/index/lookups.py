"""Builds indices that are not affine: a clamp, or an entry of a constant table.

A table that follows a simple pattern becomes arithmetic, which later passes can reason about:

    lookup([5, 5, 7, 7, 9, 9], i)    is    2*(i // 2) + 5
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tinyconv.ir.index.algebra import Index, IndexLike, index, table_entry
from tinyconv.ir.tables import IndexTable, Listed, Ramp


def clamp(position: IndexLike, low: int, high: int) -> Index:
    """Returns `min(max(position, low), high)`, as a lookup in a ramp with no steps."""
    return table_entry(Ramp((), (low, high)), index(position))


def evenly_spaced(entries: Any, position: IndexLike) -> Index | None:
    """Returns `entries[position]` as `position // repeats * step + first`, if the array is that."""
    first = int(entries[0])
    changes = np.flatnonzero(entries != first)
    if len(changes) == 0:
        return index(first)
    repeats = int(changes[0])
    step = int(entries[repeats]) - first
    if np.array_equal(entries, first + np.arange(len(entries)) // repeats * step):
        return index(position) // repeats * step + first
    return None


def lookup(table: Any, position: IndexLike) -> Index:
    """Returns `table[position]`, for an `IndexTable` or an array of integers, taken as flat."""
    if isinstance(table, IndexTable):
        return table_entry(table, index(position))
    entries = np.ravel(table)
    arithmetic = evenly_spaced(entries, position)
    if arithmetic is not None:
        return arithmetic
    return table_entry(Listed.of(entries), index(position))
