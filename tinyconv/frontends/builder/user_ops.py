"""`tc.apply`, which adds any op to a graph. It is how a user's subclass of `tc.Op` gets there."""

from __future__ import annotations

import copy

from tinyconv.errors import GraphError
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import building, promote
from tinyconv.ir import ops
from tinyconv.ir.bounds import check_node

__all__ = ["apply"]


def apply(op: ops.Op, *values: Operand, name: str | None = None) -> Value:
    """Adds `op` to the graph of its operands, and returns its result.

    Arrays among the operands become constants. The op's shape rule and formula are checked here, so
    that a mistake in them is reported before compiling.
    """
    if not isinstance(op, ops.Op):
        raise GraphError(f"apply: got {op!r}; give an instance of a subclass of tc.Op")
    roles = op.operand_names(len(values))
    if len(set(roles)) != len(values):
        raise GraphError(f"{op.label}: got {len(values)} operands for the roles {list(roles)}")
    with building(op.label, name, **dict(zip(roles, values, strict=True))) as (step, operands):
        op = copy.copy(op)  # The graph must not see later changes to the caller's object.
        if not op.takes_integers:
            operands = promote(step, operands)
        types = [operand.node.type for operand in operands]
        try:
            hash(op)
            check_node(op, types, op.checked_type(*types))
        except (TypeError, LookupError, NotImplementedError) as error:
            raise GraphError(
                f"{error!r}; an op needs hashable attributes and a formula for its operands"
            ) from error
        return step.add(op, *operands)
