"""Passes a copy through shared memory, if it reads along one axis and writes along another.

    for c, w: y[c, w] = x[w, c]    ->    for c_block, w_block in block(2, 98):
                                             for w, c in thread(32, 32): tile[33*w + c] = x[...]
                                             for c, w in thread(32, 32): y[...] = tile[33*w + c]

A tile is a set of bits of the loop counters: the lowest in the operand's order and the lowest in
the result's. So it suits any permutation, as of a pixel shuffle, and axes of any length.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from tinyconv.ir.dtypes import ITEM_SIZE
from tinyconv.ir.expr import Apply, Buffer, Expr, Load, loads, replaced
from tinyconv.ir.formula import extents
from tinyconv.ir.index import Var, ceil_div, linear, within
from tinyconv.ir.loops import Allocate, Body, For, Kernel, Store, specialize, stores
from tinyconv.ir.sizes import size_hint
from tinyconv.ir.target import LINE_BYTES
from tinyconv.passes.loop.strides import main_load, slowest_first
from tinyconv.passes.loop.tree import edit, innermost_nest

SECTOR_BITS, THREAD_BITS, TILE_BITS = 3, 8, 10
MOST_REPEATS = 4  # an operand that is read more often comes from the cache

Bit = tuple[Var, int]


def _bits(variables: Sequence[Var], access: Load) -> list[Bit]:
    """Those of the loop counters, from the one that moves an access least."""
    order = reversed(slowest_first(variables, access))
    return [(var, bit) for var in order for bit in range((size_hint(var.extent) - 1).bit_length())]


def _places(reads: Sequence[Bit], writes: Sequence[Bit], banks: int) -> dict[Bit, int]:
    """How far each bit moves in the tile. In either order, the first ones count the banks."""
    low = banks.bit_length() - 1
    places = {bit: 1 << place for place, bit in enumerate(reads[:low])}
    free = (place for bit, place in list(places.items()) if bit not in writes[:low])
    for bit in (bit for bit in writes if bit not in reads[:low]):
        places[bit] = ceil_div(sum(places.values()) + 1, banks) * banks + next(free, 0)
    return places


def _loops(order: Sequence[Bit], places: dict[Bit, int]) -> Iterator[tuple[For, Bit]]:
    """A loop for each run of bits that count on together, innermost first, with its first bit."""

    def run(place: int) -> object:
        var, bit = order[place]
        return var, place - bit, places[var, bit] / 2**bit, place < THREAD_BITS

    for _, same in groupby(range(len(order)), run):
        first, *rest = same
        var, bit = order[first]
        counter = Var(f"{var.name}_by{1 << bit}", 2 << len(rest))
        yield For(counter, (), "thread" if first < THREAD_BITS else "unrolled"), order[first]


def transpose_tiles(kernel: Kernel, stage: str) -> Kernel | None:
    """None if the nest of `variables` around `store` is coalesced without them."""
    nest, store = innermost_nest(kernel, stage)
    assert store
    variables = [loop.var for loop in nest]
    least = size_hint(math.prod(extents(variables))) / MOST_REPEATS
    along = _bits(variables, store.target)

    def crossings(value: Expr) -> set[bool]:
        large = (load for load in loads(value) if size_hint(load.buffer.size) >= least)
        return {set(_bits(variables, x)[:SECTOR_BITS]) != set(along[:SECTOR_BITS]) for x in large}

    part = store.value
    while isinstance(part, Apply) and len(crossings(part)) > 1:
        part = next(argument for argument in part.arguments if True in crossings(argument))
    if crossings(part) != {True} or len(along) < TILE_BITS:
        return None
    across = _bits(variables, main_load(part, store.target))
    lowest = dict.fromkeys(bit for pair in zip(along, across, strict=True) for bit in pair)
    bits = list(lowest)[:TILE_BITS]
    reads, writes = ([bit for bit in order if bit in bits] for order in (across, along))
    places = _places(reads, writes, LINE_BYTES // ITEM_SIZE[part.dtype])
    tile = Buffer("tile", (sum(places.values()) + 1,), part.dtype, "shared")
    sides = {var: 1 << sum(bit[0] == var for bit in bits) for var in variables}
    blocks = {v: Var(f"{v.name}_block", ceil_div(v.extent, sides[v])) for v in variables}

    def visit(order: Sequence[Bit], is_read: bool) -> Body:
        loops = list(_loops(order, places))
        cell = tile[linear((loop.var, places[bit]) for loop, bit in loops)]
        at = {var: sides[var] * block for var, block in blocks.items()}
        for loop, (var, bit) in loops:
            at[var] += loop.var * (1 << bit)
        own = (
            Store(cell, part) if is_read else Store(store.target, replaced(store.value, part, cell))
        )
        (own,) = stores(specialize((replace(own, guard=store.guard),), at))
        body: Body = (replace(own, guard=own.guard + within([*at.values()], extents(variables))),)
        for loop, _ in sorted(loops, key=lambda pair: pair[0].kind == "thread"):
            body = (replace(loop, body=body),)
        return body

    body = (Allocate(tile), *visit(reads, True), *visit(writes, False))
    for block in reversed(blocks.values()):
        body = (For(block, body, "block"),)
    return edit(kernel, (nest[0], body))
