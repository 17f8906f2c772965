"""Translates the Python numbers that a traced call takes from its data.

    n = item(sum(mask))       ->    as_value:  the scalar sum(mask), for `x * n`
    m = sym_min(n, 8)               as_size:   min(count, 8), where count measures that scalar
    assert_scalar(ge(n, 1))         slack_of:  count - 1, for a shape constraint

torch gives each such number an *unbacked symbol*, and may later replace that by what an assertion
says of it. So these are read from the graph's own arithmetic, and not from torch's expressions.
Nothing is added to the graph until a reader says which form it needs.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

from tinyconv.errors import UnsupportedError
from tinyconv.frontends.builder import functions, logic, shapes
from tinyconv.frontends.builder.graph import Graph, Value
from tinyconv.frontends.builder.sizes import measure
from tinyconv.ir.dtypes import FLOATS, DType, promoted
from tinyconv.ir.sizes import Size, can_prove, distance, holds, larger, smaller

DTYPES: dict[type, DType] = {bool: "bool", int: "int64", Size: "int64", float: "float64"}

# The tables go by the names of the functions in torch's graph. These take and give sizes.
ON_SIZES: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "pos": lambda size: size,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "abs": lambda size: distance(size, 0),
    "sym_min": smaller,
    "sym_max": larger,
    "sym_sum": lambda *terms: sum(terms),
    "sym_ite": lambda flag, one, other: other + flag * (one - other),
}
# These take sizes, and give one that is at least 0 exactly where they are true.
COMPARISONS: dict[str, Callable[[int, int], int]] = {
    "ge": lambda a, b: a - b,
    "gt": lambda a, b: a - b - 1,
    "le": lambda a, b: b - a,
    "lt": lambda a, b: b - a - 1,
    "eq": lambda a, b: -distance(a, b),
    "ne": lambda a, b: distance(a, b) - 1,
}
# These take such slacks and give one.
CONNECTIVES: dict[str, Callable[..., int]] = {
    "and_": smaller,
    "or_": larger,
    "sym_not": lambda slack: -slack - 1,
}
# These take scalar values of one dtype. The result is then cast to the number's own.
ON_VALUES: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "pow")},
    **{name: getattr(operator, name) for name in ("floordiv", "mod", "lshift", "rshift")},
    **{name: getattr(operator, name) for name in ("and_", "or_", "xor", *COMPARISONS)},
    **{name: getattr(logic, name) for name in ("floor", "ceil", "trunc")},
    **dict.fromkeys(["pos", "sym_int", "sym_float"], lambda x: x),
    "round": lambda x: logic.round(x),
    "truediv": operator.truediv,
    "sym_sqrt": functions.sqrt,
    "sym_min": functions.minimum,
    "sym_max": functions.maximum,
    "sym_sum": lambda *terms: reduce(operator.add, terms),
    "sym_not": logic.logical_not,
    "sym_ite": lambda flag, one, other: functions.where(flag != 0, one, other),
}
SIGNS = {"ge": ">=", "gt": ">", "le": "<=", "lt": "<", "eq": "==", "ne": "!=", "and_": "and"}
SIGNS |= {"or_": "or", "add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%"}


@dataclass(eq=False)
class Number:
    """Stands for a function of other numbers, of sizes and of Python's own, or for a scalar value.

    An integer that is not `signed` is one that torch knows, or asserts, not to be negative.
    """

    kind: type  # bool, int or float
    function: str = ""  # empty for a scalar value
    operands: tuple[Any, ...] = ()
    signed: bool = True
    value: Value | None = None  # once a reader has asked for it

    def __str__(self) -> str:
        if not self.function and self.value is not None:
            return f"{self.value.name}.item()"
        if self.function == "pos":
            return str(self.operands[0])
        if self.function == "pos":
            return str(self.operands[0])
        if self.function not in SIGNS:
            return f"{self.function.removeprefix('sym_')}({', '.join(map(str, self.operands))})"
        is_comparison = self.function in COMPARISONS
        parts = (
            f"({x})" if not is_comparison and isinstance(x, Number) and x.function in SIGNS else x
            for x in self.operands
        )
        return f" {SIGNS[self.function]} ".join(map(str, parts))


def number_in(x: Value, signed: bool = True) -> Number:
    """Returns the number that a tensor of one element holds."""
    kind = float if x.dtype in FLOATS else bool if x.dtype == "bool" else int
    scalar = functions.as_dtype(shapes.as_shape(x, ()), DTYPES[kind])
    return Number(kind, signed=signed, value=scalar)


def kind_of(number: Any) -> type:
    return number.kind if isinstance(number, Number) else type(number)


def needs_values(number: Any) -> bool:
    """Tells whether a number is more than integer arithmetic on sizes that are known already."""
    if not isinstance(number, Number):
        return False
    return not _is_on_sizes(number) or any(map(needs_values, number.operands))


def is_about_strides(number: Any) -> bool:
    """Tells whether a number depends on where a tensor lies in torch's memory."""
    if not isinstance(number, Number):
        return False
    is_stride = number.function in ("sym_stride", "sym_storage_offset")
    return is_stride or any(map(is_about_strides, number.operands))


def _is_on_sizes(number: Number) -> bool:
    """Tells whether the algebra of sizes has the number's own function, for such operands."""
    kinds = {number.kind, *map(kind_of, number.operands)}
    if number.function in ("floordiv", "mod"):  # A size's divisor is taken to be positive.
        divisor = number.operands[1]
        if divisor.signed if isinstance(divisor, Number) else not can_prove(divisor >= 0):
            return False
    if number.function in CONNECTIVES:
        return kinds == {bool}
    return float not in kinds and (number.function in ON_SIZES or number.function in COMPARISONS)


def as_value(graph: Graph, number: Any) -> Value:
    """Returns a number, a size or one of Python's own as a scalar of the graph."""
    if not isinstance(number, Number):
        return graph.constant(number, DTYPES[type(number)])
    if number.function and not (number.value is not None and number.value.is_visible):
        if number.function not in ON_VALUES:
            raise UnsupportedError(f"it takes {number.function} of a number from the data")
        dtype = promoted(DTYPES[kind_of(x)] for x in (number, *number.operands))
        operands = [functions.as_dtype(as_value(graph, x), dtype) for x in number.operands]
        try:
            result = ON_VALUES[number.function](*operands)
        except TypeError:
            raise UnsupportedError(f"it takes {number}, of a number from the data") from None
        number.value = functions.as_dtype(result, DTYPES[number.kind])
    assert number.value is not None
    return number.value


def as_size(graph: Graph, number: Any) -> int:
    """Returns an integer or a boolean as a size. Each value in it becomes a late size."""
    if not isinstance(number, Number):
        return number if isinstance(number, Size) else int(number)
    if number.kind is bool:
        return holds(slack_of(graph, number))
    if _is_on_sizes(number):
        return ON_SIZES[number.function](*(as_size(graph, x) for x in number.operands))
    return measure(as_value(graph, number), signed=number.signed)


def slack_of(graph: Graph, test: Any) -> int:
    """Returns a size that is at least 0 exactly where a boolean is true."""
    if not isinstance(test, Number):
        return 0 if test else -1
    if not _is_on_sizes(test) or test.function in ON_SIZES:
        return measure(as_value(graph, test), hint=1) - 1
    if test.function in CONNECTIVES:
        return CONNECTIVES[test.function](*(slack_of(graph, x) for x in test.operands))
    return COMPARISONS[test.function](*(as_size(graph, x) for x in test.operands))
