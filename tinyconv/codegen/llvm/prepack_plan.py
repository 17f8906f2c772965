"""Defines the plan by which the native function of `prepack.py` prepacks weights.

A plan is a list of jobs, each of which computes one array:

    for row:
        for tap:      run the job's program for taps, such as      load; load; mul
        for point:    run its program for points, such as          transform; store

A *tap* is one weight of a filter, and a *point* is one element of the transformed filter:
Winograd's F(2x2, 3x3) turns 9 taps into 16 points. A job with no transform has no taps and one
point. The rows and the columns together cover the result's other axes, such as its channels.

An instruction works on a few hundred columns at once, which repays decoding it. Its operands are
*registers*, arrays of float64 on the stack. No product is fused with a sum, so every processor
gives the same bits. An offset into an array is the sum of a part that depends on the column and
a part that depends on the *step*, which counts the rows with their taps or points.

A plan is an array of 64-bit words, in which records refer to each other by their positions. It
starts with the position and the number of its jobs. `runtime/cpu/weights.py` writes it.
"""

from __future__ import annotations

from typing import NamedTuple

LANES = 16
FRAME_WORDS = 6144  # of stack, for a task's registers and offsets; the native code does not check
COPIED_BYTES = 1 << 18  # by one step of a "copy"
SCRATCH = -1  # the number of the scratch memory as a source

# An operation's code is its place among these, followed by the further ones that a plan needs.
USUAL_OPERATIONS = (
    *("copy", "load float32", "load float64", "store float32", "round float32"),
    *("constant", "index", "transform", "mul", "min", "if_positive"),
)
# These scalar functions are operations too. Their arguments are neighbouring registers.
FUNCTIONS = {
    **dict.fromkeys(["rint", "sqrt", "abs"], 1),
    **dict.fromkeys(["add", "sub", "mul", "div", "min", "max", "lt"], 2),
    "if_positive": 3,
}


class Job(NamedTuple):
    """Computes one array. A task of the thread pool takes `width` columns of some rows."""

    in_scratch: int  # 1 if the result lies there, and 0 if it lies among the weights
    result: int  # in bytes from the start of that memory
    task_count: int
    row_count: int
    rows_per_task: int
    column_count: int
    width: int  # of a register; a multiple of `LANES`
    point_count: int
    point_program: int
    point_instructions: int
    tap_count: int = 0
    tap_program: int = 0
    tap_instructions: int = 0
    offsets: int = 0  # the list of the sums that give each offset's part for a column
    offset_count: int = 0
    is_dense: int = 0  # 1 if the columns are whole vectors, and lie side by side in the result


class Instruction(NamedTuple):
    """Computes a register, which is its first operand too.

    The registers of a tap are numbered from the tap's own number, so its result stays there. Those
    of a point are numbered from the last tap's on.
    """

    operation: int
    register: int
    offset: int = 0  # the number of an offset in the job's list
    step_part: int = 0  # the sum that gives that offset's part for a step
    source: int = 0
    # This is the last offset that a load may read, the bytes of a copy, the bits of a constant, or
    # the position of a transform's matrix, which is a float64[points][taps].
    argument: int = 0


class OffsetTerm(NamedTuple):
    """Is `factor * table[inner // divisor % modulus]`, in a sum for a step or a column.

    A sum is its constant, the number of its terms, and the terms.
    """

    factor: int
    inner: int  # another sum, which is never negative, or 0 for the step or the column itself
    divisor: int
    modulus: int
    table: int = 0  # 0 if there is none
