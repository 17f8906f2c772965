"""Translates torch's symbolic sizes, which are sympy expressions, into tinyconv's dynamic sizes.

    FloorDiv(s0 + 1, 2)    ->    (h + 1) // 2
    Eq(Mod(s0, 4), 0)      ->    the shape constraints h % 4 >= 0 and -(h % 4) >= 0

As everywhere, a size is annotated `int`, and may be a `Size`. The tables go by the name of an
expression's class, since most of those classes are private to torch.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import sympy
import torch

from tinyconv.errors import UnsupportedError
from tinyconv.frontends.builder import functions
from tinyconv.frontends.builder.graph import Graph, Value
from tinyconv.frontends.dynamic_sizes import Quotient
from tinyconv.ir.ops.requirements import equal
from tinyconv.ir.sizes import Size, SizeAtom, Symbol, distance, is_dynamic, larger, smaller
from tinyconv.torch_internals import (
    SYMBOLIC_TYPES,
    depends_on_data,
    expr_of,
    hint_of,
    original_expr_of,
    sympy_function,
)

# These take sizes and give a size.
ON_INTEGERS: dict[str, Any] = {
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": smaller,
    "Max": larger,
    "Abs": lambda size: distance(size, 0),
}
# These take quotients and give a quotient.
ON_REALS: dict[str, Any] = {
    "Add": lambda *terms: reduce(operator.add, terms),
    "Mul": lambda *terms: reduce(operator.mul, terms),
    "FloatTrueDiv": operator.truediv,
    "IntTrueDiv": operator.truediv,
    "ToFloat": lambda x: x,
    "Identity": lambda x: x,
}
# These take a quotient and give a size.
ROUNDING = {"FloorToInt": Quotient.floor, "CeilToInt": Quotient.ceil, "TruncToInt": Quotient.trunc}
# These take values of the graph, and so are computed when the program runs.
ON_VALUES: dict[str, Any] = ON_REALS | {
    "FloatPow": functions.pow,
    "Pow": functions.pow,
    "OpaqueUnaryFn_sqrt": functions.sqrt,
}
# For the way back, this has torch's function for each of tinyconv's operations on sizes.
IN_SYMPY: dict[str, Any] = {
    "//": sympy_function("FloorDiv"),
    "min": sympy_function("Min"),
    "max": sympy_function("Max"),
}


def simplified(expr: Any) -> Any:
    """Returns an equal integer expression, after a round trip through tinyconv's size algebra."""
    sympy_symbols = {str(symbol): symbol for symbol in expr.free_symbols}
    reader = Symbols(Graph(), {})
    reader.known = {symbol: Symbol(name).size for name, symbol in sympy_symbols.items()}

    def atom_to_sympy(atom: SizeAtom) -> Any:
        if isinstance(atom, Symbol):
            return sympy_symbols[atom.name]
        return IN_SYMPY[atom.name](*map(size_to_sympy, atom.parts))

    def size_to_sympy(size: int) -> Any:
        if not isinstance(size, Size):
            return sympy.Integer(size)
        return sum(math.prod(map(atom_to_sympy, atoms)) * factor for atoms, factor in size.terms)

    try:
        return size_to_sympy(reader.size(expr))
    except (UnsupportedError, KeyError):  # It depends on how floats round.
        return expr


class Symbols:
    """Reads sympy's expressions in terms of the sizes of a graph's inputs.

    `fixed` has numbers for the named sizes that have turned out to be static.
    """

    def __init__(self, graph: Graph, fixed: Mapping[str, int]) -> None:
        self.graph, self.fixed = graph, fixed
        self.known: dict[Any, int] = {}  # the size that each of sympy's symbols stands for
        # This says whether the graph relies on a size that torch has derived by rounding, min or
        # max. torch's formula for such a size may hold only near the example.
        self.uses_derived_size = False

    def declare(self, shape: Sequence[Any], names: Sequence[Any] | None) -> list[int]:
        """Returns the sizes of an input, and learns the symbols in its shape.

        `names` has the user's name for each axis, or None. An axis without one gets torch's.
        """
        names = names or [None] * len(shape)
        return [self._declare_size(size, name) for size, name in zip(shape, names, strict=True)]

    def redeclare(self, shape: Sequence[Any], sizes: Sequence[int]) -> None:
        """Learns the symbols that another trace of the module has for an input of these sizes."""
        for torch_size, size in zip(shape, sizes, strict=True):
            if isinstance(torch_size, torch.SymInt):
                self._equate(original_expr_of(torch_size), size)
                self._equate(expr_of(torch_size), size)
            else:
                self._equate(sympy.S(torch_size), size)

    def _declare_size(self, torch_size: Any, name: str | None) -> int:
        if not isinstance(torch_size, torch.SymInt):
            return int(torch_size)
        expr = original_expr_of(torch_size)
        if not name and expr.free_symbols <= self.known.keys():
            return self.size(expr)
        name = str(expr) if name is None else name
        size = self.fixed.get(name, Symbol(name).size)
        if is_dynamic(size) and hint_of(torch_size):
            self.graph.typical.setdefault(name, int(hint_of(torch_size)))
        # If torch has since found the size equal to something else, that becomes a constraint.
        for form in dict.fromkeys([expr, expr_of(torch_size)]):
            self._equate(form, size)
        return size

    def _equate(self, expr: Any, size: int) -> None:
        """Requires that `expr` equals `size`. If it is `a * new_symbol + b`, it solves for that."""
        for symbol in expr.free_symbols - self.known.keys():
            factor, offset = expr.coeff(symbol), expr.subs(symbol, 0)
            if factor.is_Integer and offset.is_Integer and factor * symbol + offset == expr:
                self.known[symbol] = (size - int(offset)) // int(factor)
        if expr.free_symbols <= self.known.keys():
            self.graph.require(equal(self.size(expr), size), f"torch has {size} as {expr}")

    def _note_use(self, expr: Any) -> None:
        if any(part.is_Function for part in sympy.preorder_traversal(expr)):
            self.uses_derived_size = True

    def _quotient(self, expr: Any) -> Quotient:
        """Returns any real expression as a quotient of sizes, or raises UnsupportedError."""
        if expr in self.known or expr.is_Number:
            return Quotient.of(self.known.get(expr, expr))
        kind, operands = type(expr).__name__, expr.args
        if kind in ON_INTEGERS and expr.is_integer:
            return Quotient(ON_INTEGERS[kind](*map(self.size, operands)))
        if kind in ROUNDING:
            return Quotient(ROUNDING[kind](self._quotient(*operands)))
        if kind in ("Pow", "PowByNatural"):
            base, exponent = operands
            if exponent.is_Integer and exponent > 0:
                kind, operands = "Mul", [base] * int(exponent)
        if kind not in ON_REALS:
            raise UnsupportedError(
                f"the size {expr} is not one that follows from the inputs' by + - * //"
            )
        result: Quotient = ON_REALS[kind](*map(self._quotient, operands))
        return result

    def size(self, expr: Any) -> int:
        """Returns an integer expression as a size."""
        self._note_use(expr)
        return self._quotient(expr).floor()

    def shape(self, example: torch.Tensor) -> list[int]:
        """Returns a traced tensor's shape."""
        sizes: Any = example.shape
        return [self.size(expr_of(n)) if isinstance(n, SYMBOLIC_TYPES) else n for n in sizes]

    def expected(self, torch_size: Any, actual: int) -> int:
        """Returns torch's size for an axis that has `actual` here, for a check that the two agree.

        A new symbol for a size from the data stands for `actual` from now on. If torch's size
        cannot be told, this returns `actual` too.
        """
        if not isinstance(torch_size, torch.SymInt):
            return int(torch_size)
        expr, is_late = expr_of(torch_size), depends_on_data(torch_size)
        if is_late and expr.is_Symbol:
            self.known.setdefault(expr, actual)
        try:
            return self._quotient(expr).floor()
        except UnsupportedError:
            if is_late:
                return actual
            raise

    def value(self, expr: Any) -> Value:
        """Returns an expression as a float64 scalar of the graph, for an op to take as operand."""
        kind = type(expr).__name__
        if expr.is_integer or expr.is_Number or kind not in ON_VALUES:
            self._note_use(expr)
            return self._quotient(expr).value(self.graph, "float64")
        result: Value = ON_VALUES[kind](*map(self.value, expr.args))
        return result

    def slack(self, test: Any) -> int:
        """Returns a size that is at least 0 exactly where the condition holds."""
        match type(test).__name__:
            case "And":
                return smaller(*map(self.slack, test.args))
            case "Or":
                return larger(*map(self.slack, test.args))
            case "Not":
                return -self.slack(*test.args) - 1
        if not test.is_Relational:  # It is plainly true or false.
            return 0 if test else -1
        self._note_use(test)
        # A denominator is positive, so the numerator has the sign.
        difference = (self._quotient(test.lhs) - self._quotient(test.rhs)).numerator
        gap = distance(difference, 0)
        slacks = {
            ">=": difference,
            ">": difference - 1,
            "<=": -difference,
            "<": -difference - 1,
            "!=": gap - 1,
            "==": -gap,
        }
        return slacks[test.rel_op]

    def require(self, test: Any, why: str) -> None:
        """Adds a condition to the graph's shape constraints. `why` explains a refused call."""
        tests = [test]
        if getattr(test, "rel_op", None) == "==":  # As two bounds, it can fix a size.
            tests = [test.lhs >= test.rhs, test.lhs <= test.rhs]
        self.graph.require([self.slack(part) >= 0 for part in tests], why)
