"""Turns the operands of a builder function into values of one graph, in the right dtypes.

Every builder function starts with `building`. promotion.py has the rules for dtypes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tinyconv.errors import GraphError
from tinyconv.frontends.builder.graph import BuildStep, Graph, Operand, Value
from tinyconv.frontends.builder.promotion import dtype_beside, exact_dtype
from tinyconv.ir import ops
from tinyconv.ir.dtypes import FLOATS, DType, promoted
from tinyconv.ir.ops.elementwise import COMPARISONS, ON_INTEGERS


def as_value(graph: Graph, x: Operand, dtype: Any = None) -> Value:
    """Makes a constant of an array, by default in its own dtype. A value stays as it is."""
    return x if isinstance(x, Value) else graph.constant(x, x.dtype if dtype is None else dtype)


def check_graph(graph: Graph, *operands: Operand) -> None:
    """Raises if an operand is a value of another graph."""
    if any(isinstance(x, Value) and x.graph is not graph for x in operands):
        raise GraphError("its operands belong to different graphs; build them in one")


@contextmanager
def building(
    label: str, name: str | None, **operands: Operand
) -> Iterator[tuple[BuildStep, list[Value]]]:
    """Starts a node in the graph of its operands, and yields its step and those as values.

    If the block raises, the error gets the node's name and the graph is left as it was.
    """
    first = next((x for x in operands.values() if isinstance(x, Value)), None)
    if first is None:
        kinds = ", ".join(type(x).__name__ for x in operands.values()) or "nothing"
        raise GraphError(f"{label}: got {kinds}; an operand must be a value from Graph.input")
    with BuildStep(first.graph, label, name).atomically() as step:
        check_graph(first.graph, *operands.values())
        dtype = promoted(x.dtype for x in operands.values() if isinstance(x, Value))
        values = [
            x if isinstance(x, Value) else step.constant(x, dtype_beside(x, dtype), role)
            for role, x in operands.items()
        ]
        yield step, values


def promote(step: BuildStep, values: Sequence[Value], *least: DType) -> list[Value]:
    """Casts the values to their common dtype, which also holds the dtypes `least`."""
    widest = promoted([*least, *(value.dtype for value in values)])
    return [v if v.dtype == widest else step.add(ops.Cast(widest), v, part="cast") for v in values]


def arithmetic(function: str, x: Operand, other: Operand, name: str | None = None) -> Value:
    """Adds a binary elementwise op, with torch's promotion.

    A number keeps its value: the op runs in a dtype that holds it, and its result is cast back.
    """
    operands = {"x": x, "other": other}
    given = {role: value for role, value in operands.items() if isinstance(value, Value)}
    with building(function, name, **given or operands) as (step, values):
        dtype = promoted(value.dtype for value in values)
        for constant in (operands[role] for role in operands.keys() - given):
            dtype = dtype_beside(constant, dtype)
        if dtype not in FLOATS and function not in ON_INTEGERS:
            dtype = "float32"
        if dtype == "bool":
            function = {"add": "bitwise_or", "mul": "bitwise_and"}.get(function, function)
        is_rounded = function in COMPARISONS and dtype in FLOATS  # as torch compares
        values = [
            x
            if role in given
            else step.constant(x, dtype if is_rounded else exact_dtype(x, dtype), role)
            for role, x in operands.items()
        ]
        values, op = promote(step, values, dtype), ops.Elementwise(function)
        if function in COMPARISONS or values[0].dtype == dtype:
            return step.add(op, *values)
        return step.add(ops.Cast(dtype, rounds=False), step.add(op, *values, part="wide"))
