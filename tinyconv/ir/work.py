"""Measures loops: how much work they do when they run, and how much code they come to."""

from __future__ import annotations

from collections.abc import Callable

from tinyconv.errors import LimitError
from tinyconv.ir.expr import (
    Shuffle,
)
from tinyconv.ir.loops import Allocate, Body, For, If, Kernel, Statement, Store, When, While, walk
from tinyconv.ir.sizes import is_dynamic, size_hint

MOST_REGISTER_BYTES = 1 << 18  # of one kernel
MOST_UNROLLED_STATEMENTS = 1 << 16


def estimate_work(body: Body, weigh: Callable[[Statement], int]) -> int:
    """Adds up `weigh` over the statements that `body` executes at the size hints.

    An `If` counts as its costlier side, and a seldom taken `When` as one simple statement.
    """
    total = 0
    for statement in body:
        match statement:
            case For():
                total += size_hint(statement.extent) * estimate_work(statement.body, weigh)
            case While(_, inner, typical):
                total += (typical or 1) * estimate_work(inner, weigh)
            case When(_, inner, often=True):
                total += estimate_work(inner, weigh)
            case If(_, then, otherwise):
                total += max(estimate_work(then, weigh), estimate_work(otherwise, weigh))
            case _:
                total += weigh(statement)
    return total


def count_accesses(body: Body) -> int:
    """Estimates how many loads and stores `body` executes."""

    def weigh(statement: Statement) -> int:
        if not isinstance(statement, Store):
            return 0
        if isinstance(statement.value, Shuffle) and statement.value.transposed_rows:
            return 3 * statement.value.lanes // 2  # about what its rounds of shuffles take
        return 1 + len(statement.reads)

    return estimate_work(body, weigh)


def count_unrolled(body: Body) -> int:
    """Counts the statements that `body` comes to once its unrolled loops are written out."""
    total = 0
    for statement in body:
        match statement:
            case For() if statement.kind == "unrolled":
                total += statement.extent * count_unrolled(statement.body)
            case For() | When() | While():
                total += count_unrolled(statement.body)
            case If(_, then, otherwise):
                total += count_unrolled(then + otherwise)
            case _:
                total += 1
    return total


def check_kernel_size(kernel: Kernel) -> None:
    """Refuses a handwritten kernel that would overflow the stack, or take hours to compile."""
    buffers = [s.buffer for s in walk(kernel.body) if isinstance(s, Allocate)]
    register_bytes = sum(buffer.bytes for buffer in buffers if buffer.scope == "register")
    if (
        is_dynamic(register_bytes)
        or register_bytes > MOST_REGISTER_BYTES
        or count_unrolled(kernel.body) > MOST_UNROLLED_STATEMENTS
    ):
        raise LimitError(
            f"{kernel.name} has over {MOST_REGISTER_BYTES:,} bytes in registers, or unrolls "
            f"to over {MOST_UNROLLED_STATEMENTS:,} statements"
        )
