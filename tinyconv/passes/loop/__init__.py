"""Transforms of the loop IR. They know loops and indices, and nothing about any op."""

from tinyconv.passes.loop.double_buffer import double_buffer
from tinyconv.passes.loop.nests import collapse, mark, reorder, split
from tinyconv.passes.loop.placement import (
    accumulate_locally,
    compute_at,
    compute_in_step,
    pad_rows,
    skew,
)

__all__ = [
    "accumulate_locally",
    "collapse",
    "compute_at",
    "compute_in_step",
    "double_buffer",
    "mark",
    "pad_rows",
    "reorder",
    "skew",
    "split",
]
