"""torch's symbolic sizes as open ones, and what a module assumed of them while it was traced."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, cast

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv, Max, Min

from tinyconv.errors import UnsupportedError
from tinyconv.frontends.builder import functions
from tinyconv.frontends.builder.graph import Graph, Value
from tinyconv.frontends.dynamic_sizes import Quotient
from tinyconv.ir.ops.base import equal
from tinyconv.ir.sizes import Atom, Size, Symbol, distance, is_dynamic, larger, smaller

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

ON_INTEGERS: dict[str, Any] = {
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": smaller,
    "Max": larger,
    "Abs": lambda size: distance(size, 0),
}
ON_REALS: dict[str, Any] = {
    "Add": lambda *terms: reduce(operator.add, terms),
    "Mul": lambda *terms: reduce(operator.mul, terms),
    "FloatTrueDiv": operator.truediv,
    "IntTrueDiv": operator.truediv,
    "ToFloat": lambda x: x,
    "Identity": lambda x: x,
}
IN_SYMPY: dict[str, Any] = {"//": FloorDiv, "min": Min, "max": Max}
ROUNDING = {"FloorToInt": Quotient.floor, "CeilToInt": Quotient.ceil, "TruncToInt": Quotient.trunc}
ON_VALUES: dict[str, Any] = ON_REALS | {
    "FloatPow": functions.pow,
    "Pow": functions.pow,
    "OpaqueUnaryFn_sqrt": functions.sqrt,
}


def hint(size: Any) -> Any:
    """What a size was in the example."""
    return size.node.hint if isinstance(size, SYMBOLIC) else size


def simplified(expr: Any) -> Any:
    """The same integer, with what tinyconv's algebra can cancel or decide taken out."""
    symbols, names = Symbols(Graph(), {}), {str(symbol): symbol for symbol in expr.free_symbols}
    symbols.known = {symbol: Symbol(name).size for name, symbol in names.items()}

    def of_atom(atom: Atom) -> Any:
        if isinstance(atom, Symbol):
            return names[atom.name]
        return IN_SYMPY[atom.name](*map(of_size, atom.parts))

    def of_size(size: int) -> Any:
        if not isinstance(size, Size):
            return sympy.Integer(size)
        return sum(math.prod(map(of_atom, atoms)) * factor for atoms, factor in size.terms)

    try:
        return of_size(symbols.size(expr))
    except (UnsupportedError, KeyError):  # it depends on how floats round
        return expr


class Symbols:
    """Reads sympy's expressions, in terms of the sizes of a graph's inputs."""

    def __init__(self, graph: Graph, fixed: Mapping[str, int]) -> None:
        self.graph, self.fixed = graph, fixed
        self.known: dict[Any, int] = {}
        self.are_derived = False  # whether the module uses any size other than an input's

    def declare(self, shape: Sequence[Any], names: Sequence[Any] | None) -> list[int]:
        """The sizes of an input. One without a name gets torch's."""
        sizes = []
        for size, name in zip(shape, names or [None] * len(shape), strict=True):
            expr: Any = size.node._expr if isinstance(size, torch.SymInt) else None
            if expr is None or (not name and expr.free_symbols <= self.known.keys()):
                sizes.append(size if expr is None else self.size(expr))
                continue
            name = name if isinstance(name, str) else str(expr)
            sizes.append(own := self.fixed.get(name, Symbol(name).size))
            if is_dynamic(own) and size.node.hint:
                self.graph.typical.setdefault(name, int(size.node.hint))
            for form in dict.fromkeys([expr, size.node.expr]):
                self._identify(form, own)
        return sizes

    def _identify(self, expr: Any, size: int) -> None:
        """`expr` is a symbol, or a multiple of one plus a number."""
        for symbol in expr.free_symbols - self.known.keys():
            factor, rest = expr.coeff(symbol), expr.subs(symbol, 0)
            if factor.is_Integer and rest.is_Integer and factor * symbol + rest == expr:
                self.known[symbol] = (size - int(rest)) // int(factor)
        if expr.free_symbols <= self.known.keys():
            self.graph.require(equal(self.size(expr), size), f"torch has {size} as {expr}")

    def number(self, expr: Any) -> Quotient:
        if expr in self.known or expr.is_Number:
            return Quotient.of(self.known.get(expr, expr))
        kind, parts = type(expr).__name__, expr.args
        if kind in ON_INTEGERS and expr.is_integer:
            return Quotient(ON_INTEGERS[kind](*map(self.size, parts)))
        if kind in ROUNDING:
            return Quotient(ROUNDING[kind](self.number(*parts)))
        if kind in ("Pow", "PowByNatural") and parts[1].is_Integer and parts[1] > 0:
            kind, parts = "Mul", parts[:1] * int(parts[1])
        if kind not in ON_REALS:
            raise UnsupportedError(
                f"the size {expr} is not one that follows from the inputs' by + - * //"
            )
        result: Quotient = ON_REALS[kind](*map(self.number, parts))
        return result

    def size(self, expr: Any) -> int:
        return self.number(self._used(expr)).floor()

    def _used(self, expr: Any) -> Any:
        self.are_derived |= any(part.is_Function for part in sympy.preorder_traversal(expr))
        return expr

    def shape(self, example: torch.Tensor, is_used: bool = True) -> list[int]:
        sizes, before = cast(Any, example.shape), self.are_derived
        found = [self.size(n.node.expr) if isinstance(n, SYMBOLIC) else n for n in sizes]
        self.are_derived = self.are_derived if is_used else before
        return found

    def value(self, expr: Any) -> Value:
        """A float that an op takes as an operand."""
        if expr.is_integer or expr.is_Number or (kind := type(expr).__name__) not in ON_VALUES:
            return self.number(self._used(expr)).value(self.graph, "float64")
        result: Value = ON_VALUES[kind](*map(self.value, expr.args))
        return result

    def slack(self, test: Any) -> int:
        """What is not negative just where the test holds."""
        if (kind := type(test).__name__) in ("And", "Or"):
            parts = list(map(self.slack, test.args))
            return smaller(*parts) if kind == "And" else larger(*parts)
        if kind == "Not":
            return -self.slack(*test.args) - 1
        if not test.is_Relational:
            return 0 if test else -1
        lead = (self.number(self._used(test).lhs) - self.number(test.rhs)).numerator
        apart = distance(lead, 0)
        constraints = {">=": lead, ">": lead - 1, "<=": -lead, "<": -lead - 1, "!=": apart - 1}
        return constraints.get(test.rel_op, -apart)

    def assume(self, test: Any, why: str) -> None:
        is_equation = getattr(test, "rel_op", None) == "=="
        tests = [test.lhs >= test.rhs, test.lhs <= test.rhs] if is_equation else [test]
        self.graph.require([self.slack(part) >= 0 for part in tests], why)
