"""Writes an access to a buffer as a C expression, for either side of an assignment.

    an argument is a flat pointer               x[m, k]          ->   x[64 * m + k]
    a local array keeps some of its axes        sum[thread, o]   ->   sum[o]
    a vector is a view from its first element   x[m, k :+4]      ->   at<4>(x[64 * m + k])

In checked code, each subscript that is not provably in range goes through `checked`.
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.codegen.cuda.indices import IndexWriter
from tinyconv.ir.expr import Load
from tinyconv.ir.index import Index, Var, flatten
from tinyconv.ir.sizes import can_prove
from tinyconv.ir.tables import Listed
from tinyconv.ir.target import ACCESS_BYTES, BANKS_BYTES


def _highest_subscripts(load: Load) -> list[int]:
    """Returns, for each axis, the highest index at which the whole access is inside its buffer."""
    highest = [size - 1 for size in load.buffer.shape]
    if highest:
        highest[-1] -= load.width - 1
    return highest


class AccessWriter(IndexWriter):
    """Writes the accesses to buffers of one function."""

    def __init__(self, tables: dict[Listed, str], kernel_number: int | None) -> None:
        """With a `kernel_number`, the code is checked, and a stray access reports that number."""
        super().__init__(tables)
        self.kernel_number = kernel_number
        self.axes: dict[str, list[int]] = {}  # for each local array, the axes that it has in C
        self.unrolled: set[Var] = set()  # the counters of unrolled loops

    def access(self, load: Load) -> str:
        """Writes an element or a vector as it is stored. An unaligned vector can only be read."""
        first = self._first_element(load)
        if load.width == 1:
            return first
        view = "at" if load.is_aligned else "unaligned"
        return f"{view}<{load.width}>({first})"

    def _first_element(self, load: Load) -> str:
        buffer = load.buffer
        if buffer.scope == "argument":
            return buffer.name + self._subscript(load.offset, buffer.size - load.width)
        if buffer.scope == "shared" and buffer.shape:
            return self._shared_element(load)
        highest = _highest_subscripts(load)
        return buffer.name + "".join(
            self._subscript(load.indices[axis], highest[axis]) for axis in self.axes[buffer.name]
        )

    def _subscript(self, index: Index, highest: int) -> str:
        """Writes `[index]`. Checked code tests that it is from 0 to `highest`."""
        low, high = index.bounds
        if self.kernel_number is None or (can_prove(low >= 0) and can_prove(high <= highest)):
            return f"[{self.index(index)}]"
        return f"[checked({self.index(index)}, {self.size(highest)}, status, {self.kernel_number})]"

    def _shared_element(self, load: Load) -> str:
        """Writes an element of shared memory, as a base plus what unrolled loops add to its row.

        With `j` unrolled, `a[t + 8*j, k]` is `(&a[t][k])[128 * j]` for rows of 16. The compiler
        then sees one address and constant offsets from it.
        """
        axes = self.axes[load.buffer.name]
        rank = max(axes, default=0) + 1
        if rank < len(load.indices):  # The later axes have size 1, and no subscripts.
            shorter = replace(load.buffer, shape=load.buffer.shape[:rank])
            load = Load(shorter, load.indices[:rank], load.width)
        buffer = load.buffer
        *rows, column = load.indices
        if self.kernel_number is None:
            varying = frozenset(load.variables - self.unrolled)
            constant_parts = [row.separate(varying)[0] for row in rows]
        else:  # Checked code must test whole indices.
            constant_parts = [Index(()) for _ in rows]
        base = [*(row - part for row, part in zip(rows, constant_parts, strict=True)), column]
        highest = _highest_subscripts(load)
        subscripts = [self._subscript(base[axis], highest[axis]) for axis in axes]
        if buffer.swizzled:
            subscripts[-1] = self._swizzled_subscript(load)
        element = buffer.name + "".join(subscripts)
        offset = flatten(constant_parts, buffer.strides[:-1])
        return element if offset == Index(()) else f"(&{element})[{self.index(offset)}]"

    def _swizzled_subscript(self, load: Load) -> str:
        """Writes the last subscript for a buffer whose rows each have their pieces permuted.

        A piece is the 16 bytes of the widest access. Its number is XORed with a key, which counts
        the rows with its bits reversed. A column of single pieces, of pairs or of fours then meets
        each bank of shared memory once.
        """
        *_, row, column = load.indices
        per_piece = ACCESS_BYTES // load.buffer.item_size
        row_bytes = load.buffer.shape[-1] * load.buffer.item_size
        key_count = min(row_bytes, BANKS_BYTES) // ACCESS_BYTES
        # Short rows that lie side by side across the banks share a key.
        row_group = row // max(1, BANKS_BYTES // row_bytes)
        key = Index(())
        for bit in range(key_count.bit_length() - 1):
            key += row_group // 2**bit % 2 * (key_count >> (bit + 1))
        piece_start = self.index(column // per_piece * per_piece)
        permuted = f"({piece_start}) ^ ({self.index(key * per_piece)})"
        within_piece = column % per_piece
        if within_piece == Index(()):
            return f"[{permuted}]"
        return f"[({permuted}) + {self.index(within_piece)}]"
