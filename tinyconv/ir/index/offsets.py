"""Linearises the indices of an element into its offset, and delinearises an offset again.

    unflatten(p, (6, 7))                is    (p // 7, p % 7)
    flatten((p // 7, p % 7), (7, 1))    is    p

The two cancel, so a reshape or a fused loop over a dense array costs no division.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tinyconv.ir.index.algebra import Division, Index, IndexLike, atom_index, index, linear


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """Returns the strides of a dense array whose last axis is contiguous."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def flatten(indices: Sequence[IndexLike], strides: Sequence[int]) -> Index:
    """Returns an element's offset, with quotients and remainders rejoined where they can be."""
    offset = linear(zip(indices, strides, strict=True))
    while len(divisions := _divisions(offset)) > 1:
        # A remainder, once written out, may cancel a quotient. Try all at once, then each alone.
        remainders = [division for division in divisions if division.remainder]
        for chosen in [remainders, *([remainder] for remainder in remainders)]:
            expanded = _expand_remainders(offset, chosen)
            if len(_divisions(expanded)) < len(divisions):
                offset = expanded
                break
        else:
            return offset
    return offset


def _divisions(offset: Index) -> list[Division]:
    return [atom for atom, _ in offset.terms if isinstance(atom, Division)]


def _expand_remainders(offset: Index, remainders: list[Division]) -> Index:
    """Returns `offset` with each of `remainders` written out: p % 7 becomes p - 7*(p // 7)."""
    parts = []
    for atom, factor in offset.terms:
        if isinstance(atom, Division) and atom in remainders:
            parts.append((atom.dividend - atom.dividend // atom.divisor * atom.divisor, factor))
        else:
            parts.append((atom_index(atom), factor))
    return linear(parts, offset.constant)


def unflatten(offset: IndexLike, shape: Sequence[int]) -> tuple[Index, ...]:
    """Returns the indices of the element at `offset` in a dense, row-major array.

    The outermost axis that varies does not wrap around, so an offset past the end stays past it.
    """
    rest = index(offset)
    indices = []
    for axis in reversed(range(len(shape))):
        is_outermost = math.prod(shape[:axis]) == 1
        if is_outermost:
            position = rest
            rest = Index(())
        else:
            rest, position = divmod(rest, shape[axis])
        indices.append(position)
    return tuple(reversed(indices))
