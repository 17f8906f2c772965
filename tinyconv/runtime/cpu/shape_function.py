"""Calls a program's compiled shape function, which turns a call's shapes into all its sizes.

Every call goes through it: on the CPU and on a GPU, of a program and of a stream.
`codegen/llvm/shape_function.py` emits it, and `TableLayout` describes the table that it fills.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from tinyconv.codegen.llvm.interface import MISFIT, SHAPE_FUNCTION, TOO_LARGE, TableLayout
from tinyconv.errors import InputError, LimitError
from tinyconv.runtime.cpu.jit import Library
from tinyconv.runtime.quotas import check_fits, usable_memory

if TYPE_CHECKING:
    from tinyconv.ir.types import Shape

REMEMBERED_SIZES = 256  # how many sets of sizes a program keeps the results for

# The function is too short to be worth releasing the GIL for.
_SIGNATURE = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)


class CallSizes(NamedTuple):
    """The sizes of everything in one call."""

    table: Any  # the filled table, as a C array
    address: int  # of the table
    shapes: list[Shape]  # of the inputs and the outputs; zeros for one that has a late size


class NativeShapeFunction:
    """Maps the shapes of a call's inputs to its `CallSizes`.

    `library` has the module's shape function. `cpu_threads` is how many threads run the program,
    each with scratch of its own, or None if it runs on a GPU. Only a call on the CPU has to fit in
    the host's memory.

    The methods raise LimitError, or an InputError that leaves it to the caller to say what misfits.
    """

    def __init__(self, layout: TableLayout, library: Library, cpu_threads: int | None) -> None:
        self._library = library  # This keeps the code loaded.
        self._fill_table = _SIGNATURE(library.address(SHAPE_FUNCTION))
        self._new_table = ctypes.c_int64 * layout.length
        self._sources = layout.sources
        self._shape_slices = [slice(*bounds) for bounds in layout.shapes]
        self._total = layout.total
        self._workers = cpu_threads or 0
        self._memory_limit = usable_memory() if cpu_threads else math.inf
        self.for_shapes = lru_cache(REMEMBERED_SIZES)(self._for_shapes)

    def _for_shapes(self, *shapes: Shape) -> CallSizes:
        return self._checked(shapes)

    def own_copy(self, sizes: CallSizes) -> CallSizes:
        """Returns the same sizes in a new table, to which one call may write its late sizes."""
        table = self._new_table.from_buffer_copy(sizes.table)
        return CallSizes(table, ctypes.addressof(table), sizes.shapes)

    def shape_in(self, sizes: CallSizes, argument: int) -> Shape:
        """Returns an argument's shape as the table has it now."""
        return tuple(sizes.table[self._shape_slices[argument]])

    def for_static_shapes(self) -> CallSizes:
        return self._run((), "the program")

    def for_push(self, shapes: Sequence[Shape], position: int, is_last: bool) -> CallSizes:
        """Returns the sizes for a chunk of a stream that has had `position` steps so far."""
        return self._checked(shapes, position, is_last)

    def _checked(self, shapes: Sequence[Shape], *last_sizes: int) -> CallSizes:
        """Reads the dynamic sizes from the shapes, and checks the shapes against those."""
        sources = self._sources[: len(self._sources) - len(last_sizes)]
        try:
            sizes = [shapes[at[0]][at[1]] if at else 0 for at in sources]
        except IndexError:
            raise InputError("the ranks do not fit the program") from None
        call = self._run((*sizes, *last_sizes), "the call")
        if call.shapes[: len(shapes)] != list(shapes):
            raise InputError("the shapes do not fit the program")
        return call

    def _run(self, sizes: Sequence[int], what: str) -> CallSizes:
        table = self._new_table(*sizes)
        error = self._fill_table(table, self._workers)
        if error == MISFIT:
            raise InputError("the sizes do not fit the program")
        if error == TOO_LARGE:
            raise LimitError(f"{what} needs more memory than any machine has; use a smaller input")
        # `check_fits` reads the limit from the system again, which is too slow for every call.
        if table[self._total] > self._memory_limit:
            check_fits(what, table[self._total])
        shapes = [tuple(table[axes]) for axes in self._shape_slices]
        return CallSizes(table, ctypes.addressof(table), shapes)
