"""Gradients of recurrences.

A step is pointwise but for one product, `own = hidden @ weight + bias`. With every state known, the
pointwise part has all its slopes at once. What is left in sequence is linear, an "adjoint":

    cotangent[t] = dy[t] + direct[t + 1] * cotangent[t + 1]
                         + (through_own[t + 1] * cotangent[t + 1]) @ weight.T
"""

from __future__ import annotations

from tinyconv.errors import UnsupportedError
from tinyconv.ir import ops
from tinyconv.ir.graph import Node
from tinyconv.ir.ops.recurrence import RecurrentStep
from tinyconv.ir.types import span
from tinyconv.passes.gradients.sweep import Sweep


def _part(sweep: Sweep, x: Node, dim: int, first: int, count: int) -> Node:
    sizes = enumerate(x.type.shape)
    cells = (span(first, 1, count) if axis == dim else span(0, 1, n) for axis, n in sizes)
    return sweep.add(ops.Slice(tuple(cells)), x)


def _of_running_sum(sweep: Sweep, node: Node, number: int, dy: Node) -> Node:
    x, start = sweep.operands(node)
    if number:
        return sweep.add(ops.Reduce("sum", (2,)), dy)
    backwards = sweep.add(ops.Flip((1,)), sweep.reshape(dy, x.type.shape))
    sums = sweep.add(node.op, backwards, sweep.zeros(start.type))
    return sweep.add(ops.Flip((1,)), sweep.reshape(sums, x.type.shape))


def through_steps(sweep: Sweep, node: Node, number: int, dy: Node) -> Node | None:
    op = node.op
    assert isinstance(op, ops.Recurrence)
    if op.cell == "sum":
        return _of_running_sum(sweep, node, number, dy)
    if op.cell not in ("tanh", "relu", "lstm", "gru"):
        reasons = {"adjoint": "it is a recurrent layer's gradient, which has none of its own"}
        raise UnsupportedError(reasons.get(op.cell, "this GRU resets before its product"))
    x, start, weight, bias = sweep.operands(node)
    count, rows, steps, size = node.type.shape
    first = sweep.reshape(start, (count, rows, 1, size))
    before = _part(sweep, sweep.add(ops.Concat(2), first, node), 2, 0, steps)
    hidden = sweep.reshape(_part(sweep, before, 0, 0, 1), (rows, steps, size))
    own = sweep.plus(sweep.add(ops.Matmul(), hidden, weight), bias)
    step, operands = RecurrentStep(op.cell), (x, own, before)

    def slopes(state: int) -> list[Node]:
        """Of one new state, by each gate's `own` and by each old state."""
        one = sweep.add(ops.Expand((1, rows, steps, size)), sweep.number(1, x.type))
        seed = sweep.add(ops.Pad(((state, count - 1 - state), *[(0, 0)] * 3)), one)
        by_own, by_old = (
            sweep.pullback(step, operands, n, seed) or sweep.zeros(operands[n].type) for n in (1, 2)
        )
        return [by_own, _side_by_side(sweep, by_old)]

    # Each step takes the slopes of the one after it, and one more reaches the start.
    all_slopes = sweep.add(ops.Concat(2), *(part for n in range(count) for part in slopes(n)))
    given = (
        sweep.add(ops.Pad(((0, 0), (1, 0), (0, 0))), _side_by_side(sweep, dy)),
        sweep.add(ops.Pad(((0, 0), (0, 1), (0, 0))), all_slopes),
    )
    backwards = sweep.add(ops.Flip((1,)), sweep.add(ops.Concat(2), *given))
    turned = sweep.add(ops.Permute((1, 0)), weight)
    found = sweep.add(ops.Recurrence("adjoint"), backwards, sweep.zeros(start.type), turned)
    found = sweep.add(ops.Flip((2,)), found)
    if number == 1:
        return sweep.reshape(_part(sweep, found, 2, 0, 1), start.type.shape)
    pulled = sweep.pullback(step, operands, min(number, 1), _part(sweep, found, 2, 1, steps))
    if number == 2 and pulled:
        return sweep.pullback(ops.Matmul(), [hidden, weight], 1, pulled)
    return sweep.add(ops.Reduce("sum", (0, 1)), pulled) if number == 3 and pulled else pulled


def _side_by_side(sweep: Sweep, states: Node) -> Node:
    count, rows, steps, size = states.type.shape
    return sweep.reshape(sweep.add(ops.Permute((1, 2, 0, 3)), states), (rows, steps, count * size))
