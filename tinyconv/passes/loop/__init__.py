"""Transforms of the loop IR. They know loops and indices, and nothing about any op."""

from tinyconv.passes.loop.nests import collapse, mark, mark_all, reorder, split
from tinyconv.passes.loop.operands import hold, rfactor
from tinyconv.passes.loop.pipelining import pipeline
from tinyconv.passes.loop.placement import (
    cache_write,
    compute_at,
    compute_in_step,
    narrow,
    skew,
    sum_widely,
    swizzle,
)
from tinyconv.passes.loop.shares import define, share
from tinyconv.passes.loop.speculation import speculate

__all__ = [
    "cache_write",
    "collapse",
    "compute_at",
    "compute_in_step",
    "define",
    "hold",
    "mark",
    "mark_all",
    "narrow",
    "pipeline",
    "reorder",
    "rfactor",
    "share",
    "skew",
    "speculate",
    "split",
    "sum_widely",
    "swizzle",
]
