"""Defines the base of the ops that are small programs, since no formula says what they compute."""

from __future__ import annotations

from typing import ClassVar

from tinyconv.ir.frozen import frozen
from tinyconv.ir.loop_builder import LoopBuilder, Tensor
from tinyconv.ir.ops.base import Op


@frozen
class Routine(Op):
    """An op that writes its own loops, such as a sort. It is always a kernel to itself.

    A subclass defines `infer`, `write`, and with NumPy `evaluate`. Whatever its operands hold, its
    loops must end and stay inside their buffers.
    """

    # The result lies in memory as this operand does. None stands for the plain layout.
    layout_from: ClassVar[int | None] = None

    takes_integers = True
    has_formula = False
    needs_own_loops = True
    is_routine = True

    def write(self, code: LoopBuilder, y: Tensor, *operands: Tensor) -> None:
        """Writes the loops that set every element of `y`."""
        raise NotImplementedError
