"""Reads from a loop over blocks what its launch needs: blocks, threads and shared memory."""

from __future__ import annotations

import math

from tinyconv.ir.index import Var
from tinyconv.ir.loops import Allocate, Body, For, walk
from tinyconv.ir.sizes import ceil_div
from tinyconv.ir.target import BANKS_BYTES, WARP


def nest_of_one_kind(loop: For) -> tuple[list[Var], Body]:
    """Returns the counters of `loop` and the loops of its kind right inside it, and their body."""
    match loop.body:
        case (For(kind=loop.kind) as inner,):
            variables, body = nest_of_one_kind(inner)
            return [loop.var, *variables], body
    return [loop.var], loop.body


def grid_size(loop: For) -> int:
    """Counts the blocks, warps or threads that a nest of such loops takes."""
    variables, _ = nest_of_one_kind(loop)
    return math.prod(var.extent for var in variables)


def thread_count(loop: For) -> int:
    """Counts the threads that run a nest of thread loops or of warp loops."""
    return grid_size(loop) * (WARP if loop.kind == "warp" else 1)


def thread_loops(blocks: For) -> list[For]:
    """Lists the loops over threads and over warps inside a loop over blocks."""
    return [s for s in walk(blocks.body) if isinstance(s, For) and s.kind in ("warp", "thread")]


def block_threads(blocks: For) -> int:
    """Counts the threads of each block, which are as many as its widest nest takes."""
    return max(map(thread_count, thread_loops(blocks)))


def shared_bytes(blocks: For) -> int:
    """Measures each block's shared memory, rounded up to a whole row of banks."""
    allocations = (s for s in walk(blocks.body) if isinstance(s, Allocate))
    ends = ((s.offset or 0) + s.buffer.bytes for s in allocations if s.buffer.scope == "shared")
    return ceil_div(max(ends, default=0), BANKS_BYTES) * BANKS_BYTES
