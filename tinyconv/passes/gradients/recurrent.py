"""Differentiates recurrences: backpropagation through time.

A step is pointwise but for one product, `hidden @ weight + bias`. With every state known, the
partial derivatives, or *slopes*, of the pointwise part are computed for all steps at once. What is
left in sequence is a linear recurrence, the "adjoint":

    cotangent[t] = dy[t] + direct[t + 1] * cotangent[t + 1]
                         + (through_product[t + 1] * cotangent[t + 1]) @ weight.T
"""

from __future__ import annotations

from tinyconv.errors import UnsupportedError
from tinyconv.ir import ops
from tinyconv.ir.graph import Node
from tinyconv.ir.ops.recurrence import RecurrentStep
from tinyconv.ir.types import span
from tinyconv.passes.gradients.sweep import Sweep


def _narrow(sweep: Sweep, x: Node, dim: int, first: int, count: int) -> Node:
    """Keeps `count` elements of the axis `dim`, from `first` on."""
    sizes = enumerate(x.type.shape)
    kept = (span(first, 1, count) if axis == dim else span(0, 1, n) for axis, n in sizes)
    return sweep.add(ops.Slice(tuple(kept)), x)


def _of_running_sum(sweep: Sweep, node: Node, number: int, dy: Node) -> Node:
    """Differentiates a running sum, whose gradient is a running sum from the other end."""
    x, start = sweep.operands(node)
    if number == 1:  # The start is part of every sum.
        return sweep.add(ops.Reduce("sum", (2,)), dy)
    backwards = sweep.add(ops.Flip((1,)), sweep.reshape(dy, x.type.shape))
    sums = sweep.add(node.op, backwards, sweep.zeros(start.type))
    return sweep.add(ops.Flip((1,)), sweep.reshape(sums, x.type.shape))


def through_steps(sweep: Sweep, node: Node, number: int, dy: Node) -> Node | None:
    """Returns the cotangent of a recurrence's operand `number`, given its result's, `dy`."""
    op = node.op
    assert isinstance(op, ops.Recurrence)
    if op.cell == "sum":
        return _of_running_sum(sweep, node, number, dy)
    if op.cell == "adjoint":
        raise UnsupportedError("it is a recurrent layer's gradient, which has none of its own")
    if op.cell == "gru_reset_first":
        raise UnsupportedError("this GRU resets before its product")

    # The forward pass gave all states, so the operands of every step can be computed at once.
    x, start, weight, bias = sweep.operands(node)
    count, rows, steps, size = node.type.shape
    first = sweep.reshape(start, (count, rows, 1, size))
    before = _narrow(sweep, sweep.add(ops.Concat(2), first, node), 2, 0, steps)
    hidden = sweep.reshape(_narrow(sweep, before, 0, 0, 1), (rows, steps, size))
    product = sweep.plus(sweep.add(ops.Matmul(), hidden, weight), bias)
    step = RecurrentStep(op.cell)
    operands = (x, product, before)

    def slopes(state: int) -> list[Node]:
        """Returns the slopes of one new state, by the product and by the old states."""
        one = sweep.add(ops.Expand((1, rows, steps, size)), sweep.number(1, x.type))
        seed = sweep.add(ops.Pad(((state, count - 1 - state), *[(0, 0)] * 3)), one)
        by_product, by_old = (
            sweep.pullback(step, operands, n, seed) or sweep.zeros(operands[n].type) for n in (1, 2)
        )
        return [by_product, _side_by_side(sweep, by_old)]

    # The adjoint runs backwards in time. Each of its steps takes `dy` and the slopes of the step
    # after it, and one more step reaches the start.
    all_slopes = sweep.add(ops.Concat(2), *(part for n in range(count) for part in slopes(n)))
    addends = sweep.add(ops.Pad(((0, 0), (1, 0), (0, 0))), _side_by_side(sweep, dy))
    next_slopes = sweep.add(ops.Pad(((0, 0), (0, 1), (0, 0))), all_slopes)
    backwards = sweep.add(ops.Flip((1,)), sweep.add(ops.Concat(2), addends, next_slopes))
    transposed = sweep.add(ops.Permute((1, 0)), weight)
    adjoint = sweep.add(ops.Recurrence("adjoint"), backwards, sweep.zeros(start.type), transposed)
    of_states = sweep.add(ops.Flip((2,)), adjoint)

    role = op.roles[number]
    if role == "start":
        return sweep.reshape(_narrow(sweep, of_states, 2, 0, 1), start.type.shape)
    of_steps = _narrow(sweep, of_states, 2, 1, steps)
    if role == "x":
        return sweep.pullback(step, operands, 0, of_steps)
    of_product = sweep.pullback(step, operands, 1, of_steps)
    if of_product is None:
        return None
    if role == "weight":
        return sweep.pullback(ops.Matmul(), [hidden, weight], 1, of_product)
    return sweep.add(ops.Reduce("sum", (0, 1)), of_product)


def _side_by_side(sweep: Sweep, states: Node) -> Node:
    """Rearranges (states, rows, steps, size) as (rows, steps, states * size)."""
    count, rows, steps, size = states.type.shape
    return sweep.reshape(sweep.add(ops.Permute((1, 2, 0, 3)), states), (rows, steps, count * size))
