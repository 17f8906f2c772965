"""Passes a copy through shared memory, if it reads along one axis and writes along another.

    for c, w: y[c, w] = x[w, c]    ->    for c_block, w_block in block(2, 98):
                                             for w, c in thread(32, 32): tile[33*w + c] = x[...]
                                             for c, w in thread(32, 32): y[...] = tile[33*w + c]

Both the reads and the writes of global memory are then coalesced. This is a template of the GPU's
pass `tile`.

To suit any permutation, as of a pixel shuffle, and axes of any length, it treats each bit of each
loop counter as an axis of length 2. An access sorts those bits by how far they move it. A tile is
spanned by the first bits in the read's order and the first in the write's. Above, those are the
five low bits of `c` and the five low bits of `w`. The other bits count the blocks.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from tinyconv.ir.dtypes import ITEM_SIZE
from tinyconv.ir.expr import Apply, Buffer, Expr, Load, loads, replaced
from tinyconv.ir.formula import extents
from tinyconv.ir.index import Index, Var, linear, within
from tinyconv.ir.loops import Allocate, Body, For, Kernel, Store, specialize, stores
from tinyconv.ir.sizes import ceil_div, size_hint
from tinyconv.ir.target import BANKS_BYTES
from tinyconv.passes.loop.strides import main_load, slowest_first
from tinyconv.passes.loop.tree import edit, innermost_nest, nest

SECTOR_BITS = 3  # A sector of global memory holds 8 floats.
THREAD_BITS = 8  # A block has 256 threads,
TILE_BITS = 10  # and its tile has 1024 elements.
MOST_REPEATS = 4  # An operand whose elements are read more often comes from the cache.


class _CounterBit(NamedTuple):
    """Names the bit of a loop counter that is worth 2**`position`."""

    var: Var
    position: int


class _TileLoop(NamedTuple):
    """Holds a loop that counts through consecutive bits of one counter, and the lowest of them."""

    loop: For
    lowest: _CounterBit


def transpose_tiles(kernel: Kernel, stage: str) -> Kernel | None:
    """Schedules a stage's nest in shared tiles. Returns None if it has no need, or is too small."""
    loops, store = innermost_nest(kernel, stage)
    assert store
    axes = [loop.var for loop in loops]
    write_order = _bits_in_memory_order(axes, store.target)
    if len(write_order) < TILE_BITS:
        return None
    part = _transposed_part(store.value, axes, write_order)
    if part is None:
        return None
    read_order = _bits_in_memory_order(axes, main_load(part, store.target))

    # The tile takes its bits from the two orders in turn.
    in_turn = (bit for pair in zip(write_order, read_order, strict=True) for bit in pair)
    tile_bits = list(dict.fromkeys(in_turn))[:TILE_BITS]
    read_bits = [bit for bit in read_order if bit in tile_bits]
    write_bits = [bit for bit in write_order if bit in tile_bits]
    strides = _tile_strides(read_bits, write_bits, BANKS_BYTES // ITEM_SIZE[part.dtype])
    tile = Buffer("tile", (sum(strides.values()) + 1,), part.dtype, "shared")

    blocks: list[For] = []
    origin: dict[Var, Index] = {}  # of a block's tile
    for axis in axes:
        side = 2 ** sum(bit.var == axis for bit in tile_bits)
        block = Var(f"{axis.name}_block", ceil_div(axis.extent, side))
        blocks.append(For(block, (), "block"))
        origin[axis] = side * block

    def element_of(tile_loops: Sequence[_TileLoop]) -> Load:
        return tile[linear((loop.var, strides[lowest]) for loop, lowest in tile_loops)]

    read_loops, write_loops = _tile_loops(read_bits, strides), _tile_loops(write_bits, strides)
    fill = Store(element_of(read_loops), part, guard=store.guard)
    value = replaced(store.value, part, element_of(write_loops))
    drain = Store(store.target, value, guard=store.guard)
    body = (
        Allocate(tile),
        *_over_tile(fill, read_loops, origin),
        *_over_tile(drain, write_loops, origin),
    )
    return edit(kernel, (loops[0], nest(blocks, body)))


def _bits_in_memory_order(axes: Sequence[Var], access: Load) -> list[_CounterBit]:
    """Lists the bits of the counters `axes`, starting with the one that moves `access` least."""
    bits = []
    for axis in reversed(slowest_first(axes, access)):
        width = (size_hint(axis.extent) - 1).bit_length()
        bits += [_CounterBit(axis, position) for position in range(width)]
    return bits


def _transposed_part(
    value: Expr, axes: Sequence[Var], write_order: Sequence[_CounterBit]
) -> Expr | None:
    """Finds a subexpression whose large operands all lie in another order than the result.

    Two orders differ if other bits count the elements of a sector. In `x[w, c] + z[c, w]`, written
    to `y[c, w]`, only `x[w, c]` should go through the tile.
    """
    least_size = size_hint(math.prod(extents(axes))) / MOST_REPEATS
    written_sector = set(write_order[:SECTOR_BITS])

    def are_transposed(expr: Expr) -> list[bool]:
        large = [load for load in loads(expr) if size_hint(load.buffer.size) >= least_size]
        return [set(_bits_in_memory_order(axes, x)[:SECTOR_BITS]) != written_sector for x in large]

    while any(operands := are_transposed(value)):
        if all(operands):
            return value
        if not isinstance(value, Apply):
            break
        value = next(argument for argument in value.arguments if any(are_transposed(argument)))
    return None


def _tile_strides(
    read_bits: Sequence[_CounterBit], write_bits: Sequence[_CounterBit], banks: int
) -> dict[_CounterBit, int]:
    """Lays out the tile without bank conflicts, and returns each bit's stride in elements.

    The threads of a warp differ in the first few bits of either order. Modulo `banks`, the strides
    of those bits must be 1, 2, 4 and so on, in any order. That generalises padding a row to 33.
    """
    bank_bits = banks.bit_length() - 1
    strides = {bit: 2**place for place, bit in enumerate(read_bits[:bank_bits])}
    # The write's first bits take over the banks of those that only the read has among its first.
    spare = [stride for bit, stride in strides.items() if bit not in write_bits[:bank_bits]]
    for bit in write_bits:
        if bit not in strides:
            size_so_far = sum(strides.values()) + 1
            padding = spare.pop(0) if spare else 0
            strides[bit] = ceil_div(size_so_far, banks) * banks + padding
    return strides


def _tile_loops(bits: Sequence[_CounterBit], strides: Mapping[_CounterBit, int]) -> list[_TileLoop]:
    """Makes loops over `bits`, lowest first. The first count threads, and the rest unroll."""

    def loop_key(place: int) -> object:
        """Gives one key to a run of a counter's bits whose strides double, in loops of a kind."""
        bit = bits[place]
        return bit.var, place - bit.position, strides[bit] / 2**bit.position, place < THREAD_BITS

    loops = []
    for _, group in groupby(range(len(bits)), loop_key):
        places = list(group)
        lowest = bits[places[0]]
        counter = Var(f"{lowest.var.name}_by{2**lowest.position}", 2 ** len(places))
        loop = For(counter, (), "thread" if places[0] < THREAD_BITS else "unrolled")
        loops.append(_TileLoop(loop, lowest))
    return loops


def _over_tile(store: Store, tile_loops: Sequence[_TileLoop], origin: Mapping[Var, Index]) -> Body:
    """Runs `store` for each element of the tile at `origin` that lies inside the old loops."""
    position = dict(origin)
    for loop, lowest in tile_loops:
        position[lowest.var] += loop.var * 2**lowest.position
    (store,) = stores(specialize((store,), position))
    inside = within(list(position.values()), extents(list(position)))
    outermost_first = [loop for loop, _ in reversed(tile_loops)]
    threads = [loop for loop in outermost_first if loop.kind == "thread"]
    unrolled = [loop for loop in outermost_first if loop.kind == "unrolled"]
    return nest(threads + unrolled, (replace(store, guard=store.guard + inside),))
