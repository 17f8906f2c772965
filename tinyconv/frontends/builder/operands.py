"""Turns the operands of a builder function into values of one graph, in the right dtypes.

Every builder function starts with `building`. promotion.py has the rules for dtypes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from tinyconv.errors import GraphError
from tinyconv.frontends.builder.broadcasting import stretched
from tinyconv.frontends.builder.graph import BuildStep, Graph, Operand, Value
from tinyconv.frontends.builder.promotion import dtype_beside, exact_dtype
from tinyconv.ir import ops
from tinyconv.ir.dtypes import FLOATS, INTEGERS, DType, promoted, wrapped
from tinyconv.ir.ops.elementwise import BITWISE, COMPARISONS, ON_INTEGERS

# On integers, the low bits of these ops' results depend only on the low bits of their operands.
MODULAR = BITWISE | {"add", "sub", "mul"}


def as_value(graph: Graph, x: Operand, dtype: Any = None) -> Value:
    """Makes a constant of an array, by default in its own dtype. A value stays as it is."""
    return x if isinstance(x, Value) else graph.constant(x, x.dtype if dtype is None else dtype)


def without_none(**operands: Operand) -> dict[str, Operand]:
    """Returns those of some optional operands that the caller gave."""
    return {role: operand for role, operand in operands.items() if operand is not None}


def check_has_spatial_axes(x: Value) -> None:
    """Raises unless x has a batch axis, a channel axis and at least one more."""
    if x.ndim < 3:
        raise GraphError(f"x has shape {x.shape}; it must be (batch, channels, *size)")


def check_graph(graph: Graph, *operands: Operand) -> None:
    """Raises if an operand is a value of another graph."""
    if any(isinstance(x, Value) and x.graph is not graph for x in operands):
        raise GraphError("its operands belong to different graphs; build them in one")


@contextmanager
def building(
    label: str, name: str | None, **operands: Operand
) -> Iterator[tuple[BuildStep, list[Value]]]:
    """Starts a `BuildStep` in the operands' graph, and yields it with the operands as values.

    `label` is the function's name, and `name` is the user's name for the result, if any. Each
    keyword is an operand's role, such as `weight`, which names the constant that an array becomes.
    If the block raises, the error gets the node's name and the graph is left as it was.
    """
    first = next((x for x in operands.values() if isinstance(x, Value)), None)
    if first is None:
        kinds = ", ".join(type(x).__name__ for x in operands.values()) or "nothing"
        raise GraphError(f"{label}: got {kinds}; an operand must be a value from Graph.input")
    with BuildStep(first.graph, label, name).atomically() as step:
        check_graph(first.graph, *operands.values())
        dtypes = [x.dtype for x in operands.values() if isinstance(x, Value)]
        values = [
            x if isinstance(x, Value) else step.constant(x, dtype_beside(x, promoted(dtypes)), role)
            for role, x in operands.items()
        ]
        yield step, values


def promote(step: BuildStep, values: Sequence[Value], *at_least: DType) -> list[Value]:
    """Casts the values to their common dtype, which also holds the dtypes `at_least`."""
    common = promoted([*at_least, *(value.dtype for value in values)])
    return [
        value if value.dtype == common else step.add(ops.Cast(common), value, part="cast")
        for value in values
    ]


def add_windowed(step: BuildStep, op: ops.Op, rank: int, x: Value, *others: Value) -> Value:
    """Adds a convolution or a pool over `rank` spatial axes.

    The op takes (batch, channels, *size). If x has no batch axis, it gets one just for the op.
    """
    if x.ndim not in (rank + 1, rank + 2) or 0 in x.shape[-rank - 1 :]:
        raise GraphError(
            f"x has shape {x.shape}; a {rank}-D window needs {rank + 2} axes, or {rank + 1} "
            "without a batch, and only the batch may be empty"
        )
    if x.ndim == rank + 2:
        return step.add(op, x, *others)
    batched = step.add(ops.Reshape((1, *x.shape)), x, part="batched")
    result = step.add(op, batched, *others)
    return step.add(ops.Reshape(result.shape[1:]), result, part="unbatched")


def arithmetic(function: str, x: Operand, other: Operand, name: str | None = None) -> Value:
    """Adds a binary elementwise op, with torch's promotion.

    A scalar keeps its value: the op runs in a dtype that holds it, and its result is cast back.
    """
    operands = {"x": x, "other": other}
    # Constants are made below, once the dtype is known. With no value at all, `building` raises.
    in_graph = {role: value for role, value in operands.items() if isinstance(value, Value)}
    with building(function, name, **(in_graph or operands)) as (step, values):
        dtype = promoted(value.dtype for value in values)
        for role in operands.keys() - in_graph:
            dtype = dtype_beside(operands[role], dtype)
        if dtype not in FLOATS and function not in ON_INTEGERS:
            dtype = "float32"
        if dtype == "bool":
            function = {"add": "bitwise_or", "mul": "bitwise_and"}.get(function, function)

        # torch rounds a scalar to the float dtype before it compares, so `half == 0.1` can hold.
        rounds_scalar = function in COMPARISONS and dtype in FLOATS
        values = []
        for role, operand in operands.items():
            if role not in in_graph:
                if function in MODULAR and dtype in INTEGERS and isinstance(operand, Integral):
                    operand = wrapped(int(operand), dtype)
                constant_dtype = dtype if rounds_scalar else exact_dtype(operand, dtype)
                operand = step.constant(operand, constant_dtype, role)
            values.append(operand)
        values = stretched(step, promote(step, values, dtype))

        op = ops.Elementwise(function)
        if function in COMPARISONS or values[0].dtype == dtype:
            return step.add(op, *values)
        wide = step.add(op, *values, part="wide")
        return step.add(ops.Cast(dtype, rounds=False), wide)
