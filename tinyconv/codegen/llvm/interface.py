"""What generated code and the runtime agree on: symbols, records and error codes.

A program's module has no mutable globals, and defines three symbols:

    tinyconv_shape_function   fills a call's table of sizes; see shape_function.py
    tinyconv_step             takes one of the program's steps; see steps.py
    tinyconv_program          a constant record, by which `runtime/cpu/call.ll` runs the steps

Loading a saved program needs this module, so it imports nothing of the compiler.
"""

from __future__ import annotations

from typing import NamedTuple

PROGRAM = "tinyconv_program"
SHAPE_FUNCTION = "tinyconv_shape_function"
STEP = "tinyconv_step"

# A call is a record of these pointers, followed by one for each input and output:
#   program    the module's `tinyconv_program`
#   weights    the prepacked weights
#   pool       the thread pool
#   workspace  a record that owns the arena: the values between kernels, and then their scratch.
#              It owns the heap too, where an output of a late size stays, whatever its pointer is.
#   table      the sizes that the shape function has computed; the steps write the late ones
#   queues     a stream's records, one for each queue of past values
#   status     null, unless the code checks bounds or indices, or the call can be cancelled
CALL_FIELDS = ("program", "weights", "pool", "workspace", "table", "queues", "status")

# These records start as zeros, and `call.ll` and `heap.ll` describe them.
WORKSPACE_BYTES = 56
BLOCK_BYTES = 24
QUEUE_BYTES = 32
# A workspace has its blocks' records, the function that grows one, and any limit on its bytes.
BLOCKS_OFFSET, GROW_OFFSET, LIMIT_OFFSET = 24, 40, 48

# The status holds:
#   word 0        an error, which runtime/status.py reads: an index from the data was out of range,
#                 or the number, from 1, of a kernel that made an access out of bounds
#   word 1        a flag that cancels the call once another thread sets it
#   from byte 64  spare room, to which an access that is out of bounds is diverted
CANCELLED = 1
STATUS_BYTES = 4096

# The shape function and a call return 0, or one of these.
MISFIT = -1  # A size is negative, or a shape constraint fails.
TOO_LARGE = -2  # The arithmetic could overflow, or memory has run out.
FIRST_PROBLEM = -16  # From here down, a call's result numbers the entries of `Module.problems`.


class TableLayout(NamedTuple):
    """Says where things are in a call's table of sizes, an array of 64-bit integers.

        given | late | what kernels read | arena's bytes | all bytes | queues | shapes | workers

    The caller writes the given sizes. The steps write the late sizes, and the shapes that have any.
    The shape function writes the rest.
    """

    # The (argument, axis) that gives each dynamic size. A stream's last two are on no axis: its
    # position, and whether the signal ends.
    sources: tuple[tuple[int, int] | None, ...]
    arena: int  # the place of the arena's bytes
    shapes: tuple[tuple[int, int], ...]  # the start and the end of each input's and output's shape
    length: int
    blocks: tuple[int | None, ...]  # for each input and output, its block if it is on the heap
    is_shared: bool  # whether no step writes to it, so that calls with equal sizes can share one

    @property
    def workers(self) -> int:
        return self.length - 1

    @property
    def total(self) -> int:
        """The place of all the bytes that a call needs: arguments, weights, arena and queues."""
        return self.arena + 1
