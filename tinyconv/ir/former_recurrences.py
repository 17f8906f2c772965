"""Rebuilds the recurrent layers of stored graphs as scans. Up to format 8 they were one op.

`Recurrence(cell)` took x of (rows, steps, gates * size), which held the input's share of the gates
in torch's order, a start of (states, rows, size), a weight of (size, gates * size) and a bias. It
gave the states after each step, as (states, rows, steps, size). Its gradient was made of the cell
"adjoint", and of the pullbacks of `RecurrentStep(cell)`, which was the pointwise part of a step.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tinyconv.ir import ops
from tinyconv.ir.expr import Buffer, Expr, apply, select
from tinyconv.ir.formula import Formula, tensor_axes
from tinyconv.ir.frozen import frozen
from tinyconv.ir.graph import Node, Region, Result, make_node
from tinyconv.ir.ops.elementwise import DEFINITIONS
from tinyconv.ir.ops.requirements import require
from tinyconv.ir.regions import Scan
from tinyconv.ir.types import Shape, TensorType, span

Add = Callable[..., Node]  # It takes an op and its operands.
sigmoid = DEFINITIONS["sigmoid"]


@frozen
class RecurrentStep(ops.Op):
    """Holds the attribute of a stored op, which only ever occurred inside a `Pullback`."""

    cell: str


def _pointwise_step(cell: str, *types: TensorType) -> ops.Compute:
    """Gives the next states, from the input's and the state's shares of the gates and the states.

    A GRU that resets before its product has done so already.
    """
    require(cell in ("tanh", "relu", "lstm", "gru", "gru_reset_first"), f"{cell!r} is no cell")
    x, own, before = map(TensorType.logical, types, ("x", "own", "before"))
    state, *rows, j = axes = tensor_axes(before.shape)

    def share(of: Buffer, number: int) -> Expr:
        return of[*rows, j + number * j.extent]

    def gate(number: int) -> Expr:
        return share(x, number) + share(own, number)

    if cell == "lstm":
        memory = sigmoid(gate(1)) * before[1, *rows, j] + sigmoid(gate(0)) * apply("tanh", gate(2))
        value = select([state < 1], sigmoid(gate(3)) * apply("tanh", memory), memory)
    elif cell.startswith("gru"):
        reset = sigmoid(gate(0)) * share(own, 2) if cell == "gru" else share(own, 2)
        candidate = apply("tanh", share(x, 2) + reset)
        value = candidate + sigmoid(gate(1)) * (before[0, *rows, j] - candidate)
    else:
        value = DEFINITIONS[cell](gate(0))
    return ops.Compute(cell, Formula(axes, value), (x, own, before))


def step_gradient(
    add: Add,
    *operands: Node,
    of: RecurrentStep,
    shapes: tuple[Shape, ...],
    operand: int,
    needs: tuple[int, ...],
) -> Node:
    step = _pointwise_step(of.cell, *(TensorType.plain(x, operands[0].type.dtype) for x in shapes))
    return add(ops.Pullback(step, shapes, operand, needs), *operands)


def _narrow(add: Add, x: Node, dim: int, first: int, count: int) -> Node:
    sizes = enumerate(x.type.shape)
    kept = (span(first, 1, count) if axis == dim else span(0, 1, n) for axis, n in sizes)
    return add(ops.Slice(tuple(kept)), x)


def _cell_step(cell: str, add: Add, states: Node, x: Node, weight: Node, bias: Node) -> Node:
    _, rows, size = states.type.shape
    plus = partial(add, ops.Elementwise("add"))
    hidden = add(ops.Reshape((rows, size)), _narrow(add, states, 0, 0, 1))

    def share(state: Node, first: int, count: int) -> Node:
        product = add(ops.Matmul(), state, _narrow(add, weight, 1, first, count))
        return plus(product, _narrow(add, bias, 0, first, count))

    if cell == "gru_reset_first":
        early = share(hidden, 0, 2 * size)
        gate = plus(_narrow(add, x, 1, 0, size), _narrow(add, early, 1, 0, size))
        reset = add(ops.Elementwise("mul"), add(ops.Elementwise("sigmoid"), gate), hidden)
        own = add(ops.Concat(1), early, share(reset, 2 * size, size))
    else:
        own = share(hidden, 0, weight.type.shape[1])
    return add(_pointwise_step(cell, x.type, own.type, states.type), x, own, states)


def _adjoint_step(add: Add, states: Node, x: Node, weight: Node) -> Node:
    """Takes one step of a gradient, whose states are cotangents.

    The row x starts with an addend for each state. Then comes a part for each state, with its
    slopes by the gates and by the states.
    """
    (count, rows, size), width = states.type.shape, weight.type.shape[0]
    gates, plus = width // size, partial(add, ops.Elementwise("add"))
    slopes = _narrow(add, x, 1, count * size, count * (width + count * size))
    slopes = add(ops.Reshape((rows, count, gates + count, size)), slopes)
    by_row = add(ops.Reshape((rows, count, 1, size)), add(ops.Permute((1, 0, 2)), states))
    sums = add(ops.Reduce("sum", (1,)), add(ops.Elementwise("mul"), slopes, by_row))
    of_gates = add(ops.Reshape((rows, 1, width)), _narrow(add, sums, 1, 0, gates))
    of_hidden = add(ops.Pad(((0, 0), (0, count - 1), (0, 0))), add(ops.Matmul(), of_gates, weight))
    addends = add(ops.Reshape((rows, count, size)), _narrow(add, x, 1, 0, count * size))
    following = plus(plus(addends, _narrow(add, sums, 1, gates, count)), of_hidden)
    return add(ops.Permute((1, 0, 2)), following)


def recurrence(add: Add, x: Node, start: Node, *weights: Node, cell: str) -> Node:
    sequence = add(ops.Permute((1, 0, 2)), x)
    steps, *row = sequence.type.shape
    body: list[Node] = []

    def add_to_body(op: ops.Op, *operands: Node) -> Node:
        body.append(make_node(f"{sequence.name}.step{len(body)}", op, operands, sequence.layer))
        return body[-1]

    shapes = start.type.shape, tuple(row), *(weight.type.shape for weight in weights)
    ports = [add_to_body(ops.Input(TensorType.plain(shape, x.type.dtype))) for shape in shapes]
    step: Add = _adjoint_step if cell == "adjoint" else partial(_cell_step, cell)
    states = step(add_to_body, *ports)
    scan = Scan(Region.of(body, [states.name] * 2), steps, 1, 1, (start.type.shape,))
    stack = scan.results[1]
    picked = add(Result(1, stack.shape, stack.dtype), add(scan, start, sequence, *weights))
    return add(ops.Permute((1, 2, 0, 3)), picked)
