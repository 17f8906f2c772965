"""A matrix in registers is transposed by log2(size) rounds of two-vector shuffles."""

from __future__ import annotations

from collections.abc import Callable, Sequence

SHUFFLE_BYTES = 16  # every instruction set shuffles most cheaply within this many bytes

Shuffler = Callable[[Sequence[tuple[str, int]], Sequence[int]], str]


def transpose(rows: Sequence[str], width: int, item_size: int, shuffle: Shuffler) -> list[str]:
    """The columns. On the way, the matrix is a padded square."""
    height = len(rows)
    size = 1 << (max(height, width) - 1).bit_length()
    group = min(size, SHUFFLE_BYTES // item_size)

    def resized(vector: str, old: int, new: int) -> str:
        return (
            vector
            if old == new
            else shuffle([(vector, old)], [min(i, old - 1) for i in range(new)])
        )

    def zipped(r: int, old: Sequence[str]) -> str:
        first, half = r // group * group + r % group // 2, r % 2 * group // 2
        picks = [i // group * group + half + i % group // 2 + i % 2 * size for i in range(size)]
        return shuffle([(old[first], size), (old[first + group // 2], size)], picks)

    def swapped(r: int, old: Sequence[str], block: int) -> str:
        picks = [(i & ~block) + (r & block) + size * bool(i & block) for i in range(size)]
        return shuffle([(old[r & ~block], size), (old[r | block], size)], picks)

    square = [resized(rows[min(r, height - 1)], width, size) for r in range(size)]
    for block in (1 << level for level in range(size.bit_length() - 1)):
        square = [
            zipped(r, square) if block < group else swapped(r, square, block) for r in range(size)
        ]
    return [resized(column, size, height) for column in square[:width]]
