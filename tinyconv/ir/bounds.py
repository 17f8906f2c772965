"""Proves that a formula reads only inside its operands, for ops that a user wrote or parsed.

Most indices show it by their ranges, or have a guard that says so. The rest are tried at every
point of the variables that they depend on.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import combinations, product

import numpy as np

from tinyconv.errors import GraphError
from tinyconv.ir import ops
from tinyconv.ir.evaluate import Grid
from tinyconv.ir.expr import Buffer, Expr, Load, Select, loads
from tinyconv.ir.formula import Formula, extents, total
from tinyconv.ir.index import Condition, Guard, Var, within
from tinyconv.ir.types import TensorType

MOST_POINTS = 1 << 26  # An index that needs more tries than this is refused.


class TooManyPoints(GraphError):
    """A read may be in bounds, but there is no proof of that, and too many points to try."""


def _reads(expr: Expr, guard: Guard = ()) -> Iterator[tuple[Load, Guard]]:
    """Yields each load with the conditions under which it runs, once for each path to it."""
    if isinstance(expr, Load):
        yield expr, guard
    elif isinstance(expr, Select):
        yield from _reads(expr.then, guard + expr.guard)
        if loads(expr.otherwise):
            for failed in expr.guard:
                negation = Condition.of(-failed.slack - 1)
                yield from _reads(expr.otherwise, (*guard, negation))
    else:
        for child in expr.children:
            yield from _reads(child, guard)


def _counterexample(needed: Condition, guard: Guard, most_points: int) -> dict[Var, int] | None:
    """Returns a point where the guard holds and `needed` does not, or None if there is none."""
    # It follows from the guard if its slack is at least the sum of a few of the guard's slacks.
    subsets = (chosen for count in (1, 2, 3) for chosen in combinations(guard, count))
    if any((needed.slack - sum(c.slack for c in chosen)).bounds[0] >= 0 for chosen in subsets):
        return None

    # Only the conditions that share variables with it matter, directly or through one another.
    linked = needed.slack.variables
    for _ in guard:
        for condition in guard:
            if condition.slack.variables & linked:
                linked |= condition.slack.variables
    guard = tuple(condition for condition in guard if condition.slack.variables <= linked)
    axes = tuple(sorted(linked, key=str))
    if not guard and all(isinstance(atom, Var) for atom, _ in needed.slack.terms):
        # An affine index is at its extremes in the corners.
        ends = ((0, axis.extent - 1) for axis in axes)
        corners = (dict(zip(axes, corner, strict=True)) for corner in product(*ends))
        return next((at for at in corners if needed.substitute(at).decided is False), None)
    if math.prod(extents(axes)) > most_points:
        raise TooManyPoints(
            f"nothing shows that {needed} holds; guard the read with that condition"
        )
    grid = Grid(axes, {})
    failing = np.argwhere(grid.holds(guard) & ~grid.holds((needed,)))
    return dict(zip(axes, map(int, failing[0]), strict=True)) if len(failing) else None


def _check_read(load: Load, guard: Guard, buffers: Sequence[Buffer], most_points: int) -> None:
    """Raises GraphError unless the load lies inside one of `buffers` wherever `guard` holds."""
    name, sizes = load.buffer.name, load.buffer.shape
    if load.buffer not in buffers or len(load.indices) != len(sizes) or load.width != 1:
        raise GraphError(f"its formula's read of {name} fits none of its operands")
    for needed in within(load.indices, sizes):
        if (point := _counterexample(needed, guard, most_points)) is not None:
            values = ", ".join(f"{axis} = {value}" for axis, value in point.items())
            where = f", at {values}" if values else ""
            raise GraphError(
                f"its formula reads {name}[{', '.join(map(str, load.indices))}] outside "
                f"the shape {sizes}{where}; guard it with `select`"
            )


def check_formula(
    formula: Formula,
    operands: Sequence[Buffer],
    shape: tuple[int, ...],
    most_points: int = MOST_POINTS,
) -> None:
    """Raises GraphError unless it defines every element of `shape` from elements that exist."""
    if formula.shape != shape:
        raise GraphError(f"its formula has the shape {formula.shape}, but its result {shape}")
    if 0 in extents(formula.axes + formula.over):
        return
    if formula.combine and not loads(formula.value):
        raise GraphError("the terms of its formula read no operand")
    parts = [(formula.value, formula.axes + formula.over, list(operands))]
    if formula.finish is not None:
        parts.append((formula.finish, formula.axes, [*operands, total(formula.value.dtype).buffer]))
    for expr, axes, buffers in parts:
        if stray := expr.variables.difference(axes):
            raise GraphError(f"its formula uses {min(map(str, stray))}, which is none of its axes")
        for load, guard in _reads(expr):
            _check_read(load, guard, buffers, most_points)


def check_node(
    op: ops.Op, operands: Sequence[TensorType], result: TensorType, most_points: int = MOST_POINTS
) -> None:
    """Checks the attributes, the type and the reads of a node that no builder function made.

    The reads of a `Compute`, and those with dynamic sizes, are left until the graph is compiled.
    """
    _check_positive_attributes(getattr(op, "of", op))  # A gradient has those of its forward op.
    inferred = op.checked_type(*operands)
    if (inferred.shape, inferred.dtype) != (result.shape, result.dtype):
        raise GraphError(f"it is typed {result}, but computes {inferred}")
    if isinstance(op, ops.InsertSlices):
        _check_slices(op, result)
    elif op.has_formula and not isinstance(op, ops.Compute) and result.size:
        names = op.operand_names(len(operands))
        buffers = tuple(x.logical(name) for x, name in zip(operands, names, strict=True))
        formula = op.formula_for(*operands)
        if not any(x.is_dynamic for x in (result, *operands)):
            check_formula(formula, buffers, result.shape, most_points)


def _check_positive_attributes(op: ops.Op) -> None:
    if not op.is_built_in:
        return
    for name in ("stride", "dilation", "kernel", "kernel_size", "groups"):
        if min(np.ravel(getattr(op, name, 1)), default=1) < 1:
            raise GraphError(f"the {name} must be positive")


def _check_slices(op: ops.InsertSlices, result: TensorType) -> None:
    must_fit = not op.crops and not result.is_dynamic
    for piece in op.pieces:
        # `within` gives no condition if the indices are known to lie inside.
        if len(piece.at) != len(op.to) or (must_fit and within(piece.at, op.to)):
            raise GraphError("a slice does not lie inside the result")
