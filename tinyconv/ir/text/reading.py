"""Gives `Term`s their meaning as sizes, indices, expressions, types and attributes.

Nothing is simplified, so that the IR prints as it was written.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast, get_args

import numpy as np

from tinyconv.ir import ops, tiling
from tinyconv.ir.dtypes import FLOATS, FORMATS, DotProduct, DType, Narrow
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
from tinyconv.ir.loops import Plan
from tinyconv.ir.ops.base import check_fields
from tinyconv.ir.ops.elementwise import DEFINITIONS
from tinyconv.ir.scalar_functions import SCALAR_FUNCTIONS
from tinyconv.ir.sizes import LONGEST_AXIS, Function, Symbol, is_dynamic
from tinyconv.ir.tables import Listed, Ramp, Ratio
from tinyconv.ir.text.expressions import short_name
from tinyconv.ir.text.syntax import PRIMARY, Line, Term
from tinyconv.ir.types import Layout, Span, TensorType

DTYPES: dict[str, DType] = {FORMATS[dtype].short: dtype for dtype in get_args(DType)}
RECORDS = {
    k.__name__: k for k in (*get_args(tiling.AnyTiling), tiling.Tile, DotProduct, Plan, Ratio, Span)
}
WORDS = {"True": True, "False": False, "None": None, "inf": math.inf, "nan": math.nan}
SIGNS = {symbol: function for function, (symbol, _) in OPERATORS.items()}
ARITIES = {name: function.arity for name, function in SCALAR_FUNCTIONS.items()}
MOST_LANES, MOST_TERMS = 256, 1 << 16  # of a vector, and of a statement with its lets written out


def _op_classes(base: type[ops.Op] = ops.Op) -> Iterator[type[ops.Op]]:
    for kind in base.__subclasses__():
        yield from (kind, *_op_classes(kind))


def _literal(term: Term) -> float | None:
    if term.kind == "negative":
        return None if (inner := _literal(term.parts[0])) is None else -inner
    if term.kind == "number":
        return int(term.text) if term.text.isdecimal() else float(term.text)
    return WORDS[term.text] if term.kind == "name" and term.text in ("inf", "nan") else None


def alike(*operands: Expr) -> tuple[Expr, ...]:
    """A bare number takes the dtype of the values beside it."""
    typed = next((x.dtype for x in reversed(operands) if not isinstance(x, Const)), None)
    return tuple(
        Const(x.value, typed) if isinstance(x, Const) and typed in FLOATS and typed else x
        for x in operands
    )


@dataclass
class Scope:
    """The names that a place in the text can use."""

    sizes: dict[str, Symbol] = field(default_factory=dict)
    variables: tuple[Var, ...] = ()
    buffers: dict[str, Buffer] = field(default_factory=dict)
    lets: dict[str, tuple[Expr | Index, int]] = field(default_factory=dict)  # and each one's terms

    def inside(self, *variables: Var) -> Scope:
        own = dict(self.sizes), (*self.variables, *variables), dict(self.buffers), dict(self.lets)
        return Scope(*own)

    def declare(self, line: Line) -> bool:
        """Reads the line if it declares a size or is a `let`."""
        if line.sees("let") and line.tokens[1].kind == "name":
            line.skip("let")
            name = line.take("name")
            line.expect("=")
            term = line.term()
            value = self.expr(term) if self._is_value(term) else self.index(term)
            self.lets[name.text] = value, self.weigh(term)
        elif [token.text for token in line.tokens[1:4]] == ["=", "size", "("]:
            name = line.take("name", "quoted")
            line.expect("=")
            self.sizes[name.text] = check_fields(
                Symbol(name.text, **self.keywords(line.term().parts))
            )
        else:
            return False
        line.finish()
        return True

    def weigh(self, term: Term) -> int:
        own = self.lets[term.text][1] if term.kind == "name" and term.text in self.lets else 1
        parts = () if term.kind == "list" else term.parts
        if (total := own + sum(map(self.weigh, parts))) > MOST_TERMS:
            raise term.error(f"this has over {MOST_TERMS:,} terms")
        return total

    def _is_value(self, term: Term) -> bool:
        match term:
            case Term("call", "floor", _, _, [Term("*", _, _, _, [Term("call", _, _, _, [n]), _])]):
                return self._is_value(n) or bool(self.index(n).terms)
            case Term("call", "lookup" | "clamp" | "index"):
                return False
            case Term("name", text) if text in self.lets:
                return isinstance(self.lets[text][0], Expr)
        is_own = term.kind in ("subscript", "if", "/") or isinstance(_literal(term), float)
        is_own |= term.kind == "call" and term.text not in ("min", "max")
        return is_own or any(map(self._is_value, term.parts))

    def _named(self, term: Term) -> Index:
        name = term.text
        if term.kind == "name" and isinstance(known := self.lets.get(name, [None])[0], Index):
            return known
        if name in self.sizes:
            return index(self.sizes[name].size)
        found = [var for var in self.variables if var.name == name.removesuffix("'")]
        if len(found := found or [v for v in self.variables if short_name(v) == name]) != 1:
            known_names = ", ".join([*map(str, self.variables), *self.sizes]) or "none"
            raise term.error(
                f"{name!r} names no one loop, axis or size; here there are: {known_names}"
            )
        return index(found[0])

    def size(self, term: Term, least: int | None = None) -> int:
        if (found := self.index(term)).terms:
            raise term.error("this must not depend on a loop or an axis")
        if least is not None and not is_dynamic(found.constant) and found.constant < least:
            raise term.error(f"this must be at least {least}")
        return found.constant

    def index(self, term: Term) -> Index:
        match term.kind, term.text, term.parts:
            case "number", text, _ if text.isdecimal() and int(text) <= LONGEST_AXIS << 8:
                return index(int(text))
            case "name" | "quoted", _, _:
                return self._named(term)
            case "negative", _, [inner]:
                return -self.index(inner)
            case "+" | "-" as sign, _, [left, right]:
                return self.index(left) + self.index(right) * (1 if sign == "+" else -1)
            case "*", _, [left, right]:
                first = self.index(left)
                return (
                    first * self.size(right) if first.terms else self.index(right) * first.constant
                )
            case "//" | "%" as sign, _, [left, right]:
                dividend, divisor = self.index(left), self.size(right, 1)
                if dividend.terms or left[:2] == ("call", "index") or sign == "%":
                    return Index(((Division(dividend, divisor, sign == "%"), 1),))
                return index(_function("//", dividend.constant, divisor))
            case "call", "index", [inner]:
                return self.index(inner)
            case "call", "min" | "max" as name, [left, right]:
                return index(_function(name, self.size(left), self.size(right)))
            case "call", "floor", [
                Term("*", _, _, _, [Term("call", "float32" | "float64" as dtype, _, _, [n]), by])
            ]:
                return index(Function(dtype, (self.size(n), float(self.value(by)))).size)
            case "call", "lookup", [at, Term("list", _, _, _, [_, *_] as entries)]:
                return Index(
                    ((Lookup(Listed.of(list(map(self.size, entries))), self.index(at)), 1),)
                )
            case "call", "clamp", [at, low, high, *steps]:
                ramp = Ramp(
                    self.value(steps[0]) if steps else (), (self.size(low), self.size(high))
                )
                return Index(((Lookup(check_fields(ramp), self.index(at)), 1),))
        raise term.error("expected an index: a sum of loops, sizes and whole numbers")

    def guard(self, term: Term) -> Guard:
        if term.kind == "and":
            return self.guard(term.parts[0]) + self.guard(term.parts[1])
        if term.kind not in ("<", "<=", ">", ">="):
            raise term.error("expected a comparison of indices")
        low, high = map(self.index, term.parts if "<" in term.kind else reversed(term.parts))
        return (Condition(high - low - ("=" not in term.kind)),)

    def access(self, term: Term, checked: bool | None = None) -> Any:
        """A `Load`, or with `checked` a `IndirectLoad`."""
        if term.kind != "subscript" or term.text not in self.buffers:
            raise term.error(f"expected a cell of one of the buffers: {', '.join(self.buffers)}")
        parts, width = term.parts, 1
        if parts and parts[-1].kind == "width":
            parts, width = parts[:-1], self._lanes(parts[-1]._replace(kind="number"))
        if checked is None:
            return Load(self.buffers[term.text], tuple(map(self.index, parts)), width)
        at = (self.expr(part) if self._is_value(part) else self.index(part) for part in parts)
        return IndirectLoad(self.buffers[term.text], tuple(at), checked, width)

    def _lanes(self, term: Term, least: int = 1) -> int:
        if is_dynamic(count := self.size(term, least)) or count > MOST_LANES:
            raise term.error(f"a vector has a fixed number of lanes, at most {MOST_LANES}")
        return count

    def expr(self, term: Term) -> Expr:
        if (number := _literal(term)) is not None:
            return Const(number, "int32" if isinstance(number, int) else "float32")
        match term.kind, term.parts:
            case "name", _ if isinstance(known := self.lets.get(term.text, [None])[0], Expr):
                return known
            case "subscript", _:
                return cast(Load, self.access(term))
            case "negative", [inner]:
                return -self.expr(inner)
            case sign, operands if sign in SIGNS:
                return Apply(cast(Any, SIGNS[sign]), alike(*map(self.expr, operands)))
            case "if", [then, guard, otherwise]:
                return Select(self.guard(guard), *alike(self.expr(then), self.expr(otherwise)))
            case "call", _:
                return self._call(term)
        raise term.error("expected a value; an index becomes one with float32(...) or its like")

    def _call(self, term: Term) -> Expr:
        match name := cast(Any, term.text), term.parts:
            case _, [only] if name in DTYPES and (number := _literal(only)) is not None:
                return Const(number, DTYPES[name])
            case _, [only] if name in DTYPES.values():
                return Convert(self.expr(only) if self._is_value(only) else self.index(only), name)
            case "gather" | "checked_gather", [cell]:
                return cast(IndirectLoad, self.access(cell, name != "gather"))
            case "add_lanes" | "max_lanes", [source]:
                return ReduceLanes(name.removesuffix("_lanes"), self.expr(source))
            case _, [source] if re.fullmatch(r"splat\d+", name):
                return broadcast(
                    self.expr(source), self._lanes(Term("number", name[5:], *term[2:4]))
                )
            case "transpose", [source, rows]:
                return transposed(self.expr(source), self._lanes(rows))
            case "shuffle", [first, *others, Term("list", _, _, _, [_, *_] as picks)]:
                sources = tuple(map(self.expr, (first, *others)))
                return Shuffle(sources, tuple(self._lanes(pick, 0) for pick in picks))
            case "dot", [x, weight, Term("call", "DotProduct") as instruction]:
                return Dot(self.value(instruction), self.expr(x), self.expr(weight))
            case _, arguments if len(arguments) == ARITIES.get(name):
                operands, tests = list(map(self.expr, arguments)), int(name == "where")
                return Apply(name, (*operands[:tests], *alike(*operands[tests:])))
        raise term.error(f"there is no function {name!r} of {len(term.parts)} such arguments")

    def keywords(self, parts: Sequence[Term]) -> dict[str, Any]:
        for part in (part for part in parts if part.kind != "keyword"):
            raise part.error("expected NAME=VALUE")
        return {part.text: self.value(part.parts[0]) for part in parts}

    def value(self, term: Term) -> Any:
        """An attribute."""
        if (number := _literal(term)) is not None:
            return number
        match term.kind, term.text, term.parts:
            case ("string", text, _) | ("call", "str", [Term("quoted", text)]):
                return text
            case "name", word, _ if word in WORDS:
                return WORDS[word]
            case "tuple" | "list", _, parts:
                return tuple(map(self.value, parts))
            case "dict", _, parts:
                return tuple(self.keywords(parts).items())
            case "call", "range", parts:
                return range(*map(self.size, parts))
            case "call", "table", [shape, Term("list", _, _, _, entries)]:
                return np.array([self.size(n, 0) for n in entries], np.int64).reshape(
                    self.value(shape)
                )
            case "call", name, parts if name in RECORDS:
                return check_fields(RECORDS[name](**self.keywords(parts)))
            case "call", name, parts if name not in ("min", "max", "floor"):
                return self.op(term, parts)
        return self.size(term)

    def op(self, call: Term, parts: Sequence[Term]) -> ops.Op:
        """Of ops with one name, a built-in one, or else the one that was defined last."""
        if call.text in DEFINITIONS:
            return ops.Elementwise(call.text, tuple(map(self.value, parts)))
        given, kinds = self.keywords(parts), {ops.base.label_of(k): k for k in _op_classes()}
        kinds |= {ops.base.label_of(k): k for k in vars(ops).values() if isinstance(k, type)}
        kind = ops.Pullback if "operand" in given and "of" in given else kinds.get(call.text)
        if kind in (
            None,
            ops.Op,
            ops.Queue,
            ops.Compute,
            ops.InsertSlices,
            ops.Input,
            ops.Constant,
        ):
            raise call.error(f"there is no op {call.text!r}")
        return cast(Any, kind)(**given)  # type: ignore[no-any-return]

    def layout(self, line: Line, rank: int) -> Layout:
        if any(map(line.skip, ("NWC", "NHWC", "NDHWC"))):
            return Layout.channels_last(rank)
        if not line.skip("order", "("):
            return Layout.plain(rank)

        def entry() -> tuple[int, ...]:
            first = self.size(line.take("number"))
            return (self.size(line.take("number")), first) if line.skip("of") else (first,)

        start, entries = line.next, line.several(entry, ")")
        line.expect(")")
        order, blocks = (e[0] for e in entries if not e[1:]), [e for e in entries if e[1:]]
        layout = Layout(tuple(order))
        if (
            sorted(layout.order) != [*range(rank)]
            or blocks[1:]
            or any(a >= rank or n < 1 for a, n in blocks)
        ):
            raise start.error(f"an order names each of the {rank} axes once, and at most one block")
        if not blocks:
            return layout
        return replace(
            layout, block=(blocks[0][0], blocks[0][1]), inner=entries[::-1].index(blocks[0])
        )

    def type(self, line: Line) -> TensorType:
        term = line.term(PRIMARY)
        if term.kind != "subscript" or term.text not in DTYPES:
            raise term.error(
                f"expected a type such as f32[1, 3]; the dtypes are {', '.join(DTYPES)}"
            )
        shape, storage = tuple(self.size(part, 0) for part in term.parts), None
        if line.skip("as") and (storage := line.take("name").text) not in get_args(Narrow):
            raise term.error(f"{storage!r} is no narrow format")
        flags = line.skip("aligned"), line.skip("tail_padded")
        return TensorType(
            shape, DTYPES[term.text], self.layout(line, len(shape)), cast(Any, storage), *flags
        )


def _function(name: Any, first: int, second: int) -> int:
    if is_dynamic(first, second):
        return Function(name, (first, second)).size
    return first // second if name == "//" else (min if name == "min" else max)(first, second)
