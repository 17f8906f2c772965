"""Gradients of recurrences."""

from __future__ import annotations

from tinyconv.errors import UnsupportedError
from tinyconv.ir import ops
from tinyconv.ir.graph import Node
from tinyconv.passes.gradients.sweep import Sweep


def through_steps(sweep: Sweep, node: Node, number: int, dy: Node) -> Node | None:
    x, start, *_ = sweep.operands(node)
    if node.op != ops.Recurrence("sum"):
        raise UnsupportedError("it is recurrent")
    if number:
        return sweep.pullback(
            ops.Expand(dy.type.shape), [(*start.type.shape[:2], 1, start.type.shape[2])], 0, dy
        )
    backwards = sweep.add(ops.Flip((1,)), sweep.reshape(dy, x.type.shape))
    sums = sweep.add(node.op, backwards, sweep.zeros(start.type))
    return sweep.add(ops.Flip((1,)), sweep.reshape(sums, x.type.shape))
