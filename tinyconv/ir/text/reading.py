"""Turns parsed `Term`s into sizes, indices, guards and expressions, and resolves their names.

syntax.py makes the terms, and graphs.py and modules.py read whole statements with this module's
help. Nothing is simplified, so that the IR prints as it was written.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.expr import (
    OPERATORS,
    Apply,
    Buffer,
    Const,
    Convert,
    Dot,
    Expr,
    IndirectLoad,
    Load,
    ReduceLanes,
    Select,
    Shuffle,
    broadcast,
    transposed,
)
from tinyconv.ir.index import Condition, Division, Guard, Index, Lookup, Var, index
from tinyconv.ir.ops.field_checks import check_fields
from tinyconv.ir.scalar_functions import SCALAR_FUNCTIONS
from tinyconv.ir.sizes import LONGEST_AXIS, SizeFunction, Symbol, is_dynamic
from tinyconv.ir.tables import Listed, Ramp
from tinyconv.ir.text.attributes import DTYPES_BY_SHORT_NAME, AttributeReader, read_number
from tinyconv.ir.text.expressions import short_name
from tinyconv.ir.text.syntax import Line, Term

SIGNS = {symbol: function for function, (symbol, _) in OPERATORS.items()}
ARITIES = {name: function.arity for name, function in SCALAR_FUNCTIONS.items()}
# These limits keep a short text from making the compiler work without end.
MOST_LANES = 256
MOST_TERMS = 1 << 16  # of a statement, with its lets written out
LARGEST_INDEX = LONGEST_AXIS << 8


def alike(*operands: Expr) -> tuple[Expr, ...]:
    """Gives each constant among the operands the dtype of any floats beside it."""
    typed = next((x.dtype for x in reversed(operands) if not isinstance(x, Const)), None)
    if typed is None or typed not in FLOATS:
        return operands
    return tuple(Const(x.value, typed) if isinstance(x, Const) else x for x in operands)


class Binding(NamedTuple):
    """Holds what a `let` names."""

    value: Expr | Index
    terms: int  # how many it has, with the lets that it uses written out


@dataclass
class Namespace(AttributeReader):
    """Holds the names that one place in the text can use, and reads terms at that place."""

    sizes: dict[str, Symbol] = field(default_factory=dict)
    variables: tuple[Var, ...] = ()
    buffers: dict[str, Buffer] = field(default_factory=dict)
    lets: dict[str, Binding] = field(default_factory=dict)

    def inside(self, *variables: Var) -> Namespace:
        """Returns a copy for a block inside this place, which adds some loops or axes.

        Each of those hides any `let` that has its short name.
        """
        lets = dict(self.lets)
        for var in variables:
            lets.pop(short_name(var), None)
        return Namespace(dict(self.sizes), (*self.variables, *variables), dict(self.buffers), lets)

    def declare(self, line: Line) -> bool:
        """Reads the line if it is a `let` or declares a size, and tells whether it did."""
        if line.sees("let") and line.tokens[1].kind == "name":
            line.skip("let")
            name = line.take("name")
            line.expect("=")
            term = line.term()
            value = self.expr(term) if self._is_value(term) else self.index(term)
            self.lets[name.text] = Binding(value, self.weigh(term))
        elif [token.text for token in line.tokens[1:4]] == ["=", "size", "("]:
            name = line.take("name", "quoted")
            line.expect("=")
            symbol = Symbol(name.text, **self.keywords(line.term().parts))
            self.sizes[name.text] = check_fields(symbol)
        else:
            return False
        line.finish()
        return True

    def weigh(self, term: Term) -> int:
        """Counts a term's parts with its lets written out, and refuses a term that has too many."""
        is_let = term.kind == "name" and term.text in self.lets
        total = self.lets[term.text].terms if is_let else 1
        if term.kind != "list":
            total += sum(map(self.weigh, term.parts))
        if total > MOST_TERMS:
            raise term.error(f"this has over {MOST_TERMS:,} terms")
        return total

    def _bound(self, term: Term) -> Expr | Index | None:
        """Returns what a `let` has given the term's name, if one has."""
        if term.kind == "name" and term.text in self.lets:
            return self.lets[term.text].value
        return None

    def _is_value(self, term: Term) -> bool:
        """Tells an expression from an index, where the text allows either."""
        match term:
            case Term("call", "floor", _, _, [Term("*", _, _, _, [Term("call", _, _, _, [n]), _])]):
                # floor(float32(n) * by) is a size if n is one.
                return self._is_value(n) or bool(self.index(n).terms)
            case Term("call", "lookup" | "clamp" | "index"):
                return False
            case Term("name", text) if text in self.lets:
                return isinstance(self._bound(term), Expr)
            case Term("subscript" | "if" | "/"):
                return True
            case Term("call", function) if function not in ("min", "max"):
                return True
        return isinstance(read_number(term), float) or any(map(self._is_value, term.parts))

    def _named(self, term: Term) -> Index:
        """Looks up a name as a `let`, then as a size, then as a variable's full or short name."""
        name, bound = term.text, self._bound(term)
        if isinstance(bound, Index):
            return bound
        if name in self.sizes:
            return index(self.sizes[name].size)
        matches = [var for var in self.variables if var.name == name.removesuffix("'")]
        if not matches:
            matches = [var for var in self.variables if short_name(var) == name]
        if len(matches) != 1:
            known_names = ", ".join([*map(str, self.variables), *self.sizes]) or "none"
            raise term.error(
                f"{name!r} names no one loop, axis or size; here there are: {known_names}"
            )
        return index(matches[0])

    def size(self, term: Term, least: int | None = None) -> int:
        """Reads a whole number or a dynamic size."""
        value = self.index(term)
        if value.terms:
            raise term.error("this must not depend on a loop or an axis")
        if least is not None and not is_dynamic(value.constant) and value.constant < least:
            raise term.error(f"this must be at least {least}")
        return value.constant

    def index(self, term: Term) -> Index:
        """Reads an index: a sum of variables, divisions and lookups, with sizes as factors."""
        match term.kind, term.text, term.parts:
            case "number", text, _ if text.isdecimal() and int(text) <= LARGEST_INDEX:
                return index(int(text))
            case "name" | "quoted", _, _:
                return self._named(term)
            case "negative", _, [inner]:
                return -self.index(inner)
            case "+", _, [left, right]:
                return self.index(left) + self.index(right)
            case "-", _, [left, right]:
                return self.index(left) - self.index(right)
            case "*", _, [left, right]:
                first = self.index(left)
                if first.terms:
                    return first * self.size(right)
                return self.index(right) * first.constant
            case "//" | "%" as sign, _, [left, right]:
                dividend, divisor = self.index(left), self.size(right, 1)
                # A quotient of two sizes is a size, unless it is written `index(n) // 2`.
                is_marked = (left.kind, left.text) == ("call", "index")
                if dividend.terms or is_marked or sign == "%":
                    return Index(((Division(dividend, divisor, sign == "%"), 1),))
                return index(_function("//", dividend.constant, divisor))
            case "call", "index", [inner]:
                return self.index(inner)
            case "call", "min" | "max" as name, [left, right]:
                return index(_function(name, self.size(left), self.size(right)))
            case "call", "floor", [  # floor(float32(n) * by) is a size after resizing.
                Term("*", _, _, _, [Term("call", "float32" | "float64" as dtype, _, _, [n]), by])
            ]:
                return index(SizeFunction(dtype, (self.size(n), float(self.value(by)))).size)
            case "call", "lookup", [at, Term("list", _, _, _, [_, *_] as entries)]:
                table = Listed.of(list(map(self.size, entries)))
                return Index(((Lookup(table, self.index(at)), 1),))
            case "call", "clamp", [at, low, high, *steps]:
                affine_steps = self.value(steps[0]) if steps else ()
                ramp = Ramp(affine_steps, (self.size(low), self.size(high)))
                return Index(((Lookup(check_fields(ramp), self.index(at)), 1),))
        raise term.error("expected an index: a sum of loops, sizes and whole numbers")

    def guard(self, term: Term) -> Guard:
        """Reads comparisons of indices that are joined by `and`."""
        if term.kind == "and":
            return self.guard(term.parts[0]) + self.guard(term.parts[1])
        if term.kind not in ("<", "<=", ">", ">="):
            raise term.error("expected a comparison of indices")
        low, high = map(self.index, term.parts)
        if term.kind in (">", ">="):
            low, high = high, low
        least_gap = 0 if term.kind in ("<=", ">=") else 1
        return (Condition(high - low - least_gap),)

    def access(self, term: Term, checked: bool | None = None) -> Any:
        """Reads `x[i, j]` as a `Load`, or as an `IndirectLoad` if `checked` is given."""
        if term.kind != "subscript" or term.text not in self.buffers:
            raise term.error(
                f"expected an element of one of the buffers: {', '.join(self.buffers)}"
            )
        parts, width = term.parts, 1
        if parts and parts[-1].kind == "width":
            parts, width = parts[:-1], self._lanes(parts[-1]._replace(kind="number"))
        if checked is None:
            return Load(self.buffers[term.text], tuple(map(self.index, parts)), width)
        at = (self.expr(part) if self._is_value(part) else self.index(part) for part in parts)
        return IndirectLoad(self.buffers[term.text], tuple(at), checked, width)

    def _lanes(self, term: Term, least: int = 1) -> int:
        """Reads a number of lanes, or the number of one lane."""
        count = self.size(term, least)
        if is_dynamic(count) or count > MOST_LANES:
            raise term.error(f"a vector has a fixed number of lanes, at most {MOST_LANES}")
        return count

    def expr(self, term: Term) -> Expr:
        """Reads an expression. A bare number is an int32 or a float32."""
        if (number := read_number(term)) is not None:
            return Const(number, "int32" if isinstance(number, int) else "float32")
        match term.kind, term.parts:
            case "name", _ if isinstance(bound := self._bound(term), Expr):
                return bound
            case "subscript", _:
                return cast(Load, self.access(term))
            case "negative", [inner]:
                return -self.expr(inner)
            case sign, operands if sign in SIGNS:
                return Apply(SIGNS[sign], alike(*map(self.expr, operands)))
            case "if", [then, guard, otherwise]:
                return Select(self.guard(guard), *alike(self.expr(then), self.expr(otherwise)))
            case "call", _:
                return self._call(term)
        raise term.error("expected a value; an index becomes one with float32(...) or its like")

    def _call(self, term: Term) -> Expr:
        """Reads a typed constant, a cast, an operation on lanes or a scalar function."""
        name: Any = term.text
        match name, term.parts:
            case _, [only] if (
                name in DTYPES_BY_SHORT_NAME and (number := read_number(only)) is not None
            ):
                return Const(number, DTYPES_BY_SHORT_NAME[name])
            case _, [only] if name in DTYPES_BY_SHORT_NAME.values():
                return Convert(self.expr(only) if self._is_value(only) else self.index(only), name)
            case "gather" | "checked_gather", [element]:
                return cast(IndirectLoad, self.access(element, checked=name != "gather"))
            case "add_lanes" | "mul_lanes" | "max_lanes", [source]:
                return ReduceLanes(name.removesuffix("_lanes"), self.expr(source))
            case _, [source] if re.fullmatch(r"splat\d+", name):
                count = Term("number", name.removeprefix("splat"), term.line, term.column)
                return broadcast(self.expr(source), self._lanes(count))
            case "transpose", [source, rows]:
                return transposed(self.expr(source), self._lanes(rows))
            case "shuffle", [first, *others, Term("list", _, _, _, [_, *_] as picks)]:
                sources = tuple(map(self.expr, (first, *others)))
                return Shuffle(sources, tuple(self._lanes(pick, 0) for pick in picks))
            case "dot", [x, weight, Term("call", "DotProduct") as instruction]:
                return Dot(self.value(instruction), self.expr(x), self.expr(weight))
            case _, arguments if len(arguments) == ARITIES.get(name):
                operands = list(map(self.expr, arguments))
                if name == "where":  # Its condition has a dtype of its own.
                    return Apply(name, (operands[0], *alike(*operands[1:])))
                return Apply(name, alike(*operands))
        raise term.error(f"there is no function {name!r} of {len(term.parts)} such arguments")


def _function(name: Any, first: int, second: int) -> int:
    """Applies "//", "min" or "max" to two sizes. With a dynamic one, nothing is simplified."""
    if is_dynamic(first, second):
        return SizeFunction(name, (first, second)).size
    if name == "//":
        return first // second
    return min(first, second) if name == "min" else max(first, second)
