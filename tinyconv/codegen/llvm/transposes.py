"""Transposes a matrix that has one row in each vector register.

It takes log2(size) rounds, in which each new row is a shuffle of two old ones. The first rounds
interleave elements within groups of 16 bytes, as x86's `unpcklps` and `unpckhps` do:

    a0 a1 a2 a3        a0 c0 a1 c1        a0 b0 c0 d0
    b0 b1 b2 b3   ->   a2 c2 a3 c3   ->   a1 b1 c1 d1
    c0 c1 c2 c3        b0 d0 b1 d1        a2 b2 c2 d2
    d0 d1 d2 d3        b2 d2 b3 d3        a3 b3 c3 d3

That transposes each square of one group's size. In wider vectors, the later rounds then swap whole
blocks across the diagonal.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

SHUFFLE_BYTES = 16  # Every instruction set shuffles most cheaply within this many bytes.

Shuffler = Callable[[Sequence[tuple[str, int]], Sequence[int]], str]
"""Emits a shuffle. It takes pairs of an SSA name and its lane count, and then which lanes to pick
from those vectors, joined end to end. It returns the result's name."""


def transpose(rows: Sequence[str], width: int, item_size: int, shuffle: Shuffler) -> list[str]:
    """Returns the columns of a matrix, whose rows each have `width` elements of `item_size` bytes.

    Rows and columns are the SSA names of vectors. On the way the matrix is padded, with repeats, to
    a square whose size is a power of two.
    """
    height = len(rows)
    size = 1 << (max(height, width) - 1).bit_length()
    group = min(size, SHUFFLE_BYTES // item_size)

    def resized(vector: str, old_lanes: int, new_lanes: int) -> str:
        if old_lanes == new_lanes:
            return vector
        return shuffle([(vector, old_lanes)], [min(i, old_lanes - 1) for i in range(new_lanes)])

    def halved_in_group(position: int) -> int:
        """Returns the position that is half as far from the start of the same group."""
        offset = position % group
        return position - offset + offset // 2

    def interleaved(old: Sequence[str], row: int) -> str:
        """Alternates between two rows: their groups' lower halves, or for an odd row the upper."""
        first = halved_in_group(row)
        half_start = group // 2 if row % 2 else 0
        picks = []
        for lane in range(size):
            pick = halved_in_group(lane) + half_start
            picks.append(size + pick if lane % 2 else pick)
        return shuffle([(old[first], size), (old[first + group // 2], size)], picks)

    def swapped(old: Sequence[str], row: int, block: int) -> str:
        """Exchanges the bit `block` between each element's row number and its lane number."""
        picks = []
        for lane in range(size):
            pick = (lane & ~block) + (row & block)
            picks.append(size + pick if lane & block else pick)
        return shuffle([(old[row & ~block], size), (old[row | block], size)], picks)

    square = [resized(rows[min(row, height - 1)], width, size) for row in range(size)]
    for level in range(size.bit_length() - 1):
        block = 1 << level
        if block < group:
            square = [interleaved(square, row) for row in range(size)]
        else:
            square = [swapped(square, row, block) for row in range(size)]
    return [resized(column, size, height) for column in square[:width]]
