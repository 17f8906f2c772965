"""Transforms of the loop IR. They know loops and indices, and nothing about any op."""

from tinyconv.passes.loop.nests import collapse, mark, reorder, split
from tinyconv.passes.loop.placement import accumulate_locally, compute_at, compute_in_step, skew

__all__ = [
    "accumulate_locally",
    "collapse",
    "compute_at",
    "compute_in_step",
    "mark",
    "reorder",
    "skew",
    "split",
]
