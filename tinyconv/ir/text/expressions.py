"""Indices and expressions as text. What a statement repeats gets a `let`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np

from tinyconv.ir.dtypes import FLOATS, FORMATS
from tinyconv.ir.expr import (
    OPERATORS,
    Apply,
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
)
from tinyconv.ir.index import Atom, Condition, Division, Index, Lookup, Var, signed
from tinyconv.ir.sizes import Size
from tinyconv.ir.tables import Listed
from tinyconv.ir.text.lines import INDENT
from tinyconv.ir.text.values import format_value, listed

SHORTEST_NAMED_INDEX, SHORTEST_NAMED_VALUE = 12, 28  # characters
FEWEST_CASE_LINES = 3

Part = Expr | Index | Condition | Atom


def short_name(var: Var) -> str:
    return var.name.rpartition(".")[2]


def _parts(part: Part) -> Sequence[Part]:
    match part:
        case Index(terms):
            return [atom for atom, _ in terms]
        case Condition(inner) | Division(inner) | Lookup(_, inner) | Convert(inner):
            return [inner]
        case Load(_, indices) | IndirectLoad(_, indices):
            return indices
        case Select(guard, then, otherwise):
            return then, *guard, otherwise
    return part.children if isinstance(part, Expr) else ()


def _number(const: Const) -> str:
    """A bare number is a float32 or an int32."""
    value, dtype = const.value, const.dtype
    if dtype == "float32":
        with np.errstate(over="ignore"):
            return str(np.float32(value))
    is_whole = dtype not in FLOATS and np.isfinite(float(value))
    text = str(int(value) if is_whole else float(value))
    return text if dtype == "int32" and is_whole else f"{FORMATS[dtype].short}({text})"


def _factor(size: int) -> str:
    return f"({size})" if isinstance(size, Size) and not size.symbol else str(size)


@dataclass
class Speller:
    """For one place in the IR. A loop goes by its last name unless that could mean another."""

    sizes: frozenset[str] = frozenset()
    variables: tuple[Var, ...] = ()
    names: dict[Part, str] = field(default_factory=dict)

    def inside(self, *variables: Var) -> Speller:
        return replace(self, variables=(*self.variables, *variables), names=dict(self.names))

    def declared(self, var: Var) -> str:
        return var.name + "'" * (var.name in self.sizes)

    def variable(self, var: Var) -> str:
        short = short_name(var)
        rivals = (other for other in self.variables if other != var and short_name(other) == short)
        return self.declared(var) if short in self.sizes or any(rivals) else short

    def lets(self, *parts: Part) -> Iterator[str]:
        """Names of indices last to the end of the block, and those of values for one statement."""
        self.names = {part: n for part, n in self.names.items() if not isinstance(part, Expr)}
        seen = Counter[Part]()

        def visit(part: Part) -> None:
            if part not in seen and part not in self.names:
                for inner in _parts(part):
                    visit(inner)
            seen[part] += 1

        for part in parts:
            visit(part)
        for part, times in seen.items():
            if times < 2 or part in self.names or not isinstance(part, Expr | Division | Lookup):
                continue
            is_value = isinstance(part, Expr)
            text = self.expr(part) if isinstance(part, Expr) else self._atom(part)
            if len(text) >= (SHORTEST_NAMED_VALUE if is_value else SHORTEST_NAMED_INDEX):
                taken = {*self.names.values(), *self.sizes, *map(short_name, self.variables)}
                names = (f"{'v' if is_value else 'i'}{number}" for number in count())
                self.names[part] = next(name for name in names if name not in taken)
                yield f"let {self.names[part]} = {text}"

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Var) or atom in self.names:
            return self.variable(atom) if isinstance(atom, Var) else self.names[atom]
        if isinstance(atom, Division):
            text = self.index(atom.dividend)
            text = text if text.isidentifier() or atom.dividend.variable else f"({text})"
            text = text if atom.dividend.terms else f"index({self.index(atom.dividend)})"
            return f"{text} {'%' if atom.remainder else '//'} {_factor(atom.divisor)}"
        at, table = self.index(atom.position), atom.table
        if isinstance(table, Listed):
            return f"lookup({at}, {table.entries.tolist()})"
        steps = [format_value(table.steps)] * bool(table.steps)
        return f"clamp({listed([at, *table.bounds, *steps])})"

    def index(self, index: Index) -> str:
        text = ""
        for atom, factor in sorted(index.terms, key=lambda term: signed(term[1]) < 0):
            is_bare = not isinstance(atom, Division) or factor == 1 or atom in self.names
            name = self._atom(atom) if is_bare else f"({self._atom(atom)})"
            text += " - " if signed(factor) < 0 else " + "
            text += name if abs(factor) == 1 else f"{_factor(abs(factor))}*{name}"
        if text.startswith(" - "):
            return f"{index.constant}{text}" if index.constant else f"-{text[3:]}"
        if index.constant and text:
            text += f" + {index.constant}".replace(" + -", " - ", 1)
        return text[3:] or str(index.constant)

    def guard(self, guard: Iterable[Condition]) -> str:
        def test(slack: Index) -> str:
            terms = Index(slack.terms)
            if terms.terms and signed(terms.terms[0][1]) < 0:
                return f"{self.index(-terms)} < {slack.constant + 1}"
            return f"{self.index(terms)} >= {-slack.constant}"

        return " and ".join(test(condition.slack) for condition in guard)

    def access(self, access: Load | IndirectLoad) -> str:
        at = listed(self.expr(i) if isinstance(i, Expr) else self.index(i) for i in access.indices)
        return f"{access.buffer.name}[{at}{f' :+{access.width}' * (access.width > 1)}]"

    def cases(self, expr: Expr) -> str:
        """A chain of selects has a line for each."""
        lines, last = [], expr
        while isinstance(last, Select) and last not in self.names:
            lines.append(f"{self.expr(last.then, 1)} if {self.guard(last.guard)} else")
            last = last.otherwise
        if len(lines) + 1 < FEWEST_CASE_LINES:
            return self.expr(expr)
        return f"\n{INDENT}".join(["(", *lines, self.expr(last)]) + "\n)"

    def expr(self, expr: Expr, precedence: int = 0) -> str:
        """`precedence` is that of the surrounding operator."""
        if name := self.names.get(expr):
            return name
        match expr:
            case Const():
                return _number(expr)
            case Load():
                return self.access(expr)
            case IndirectLoad(checked=checked):
                return f"{'checked_' * checked}gather({self.access(expr)})"
            case Apply(function, (left, right)) if function in OPERATORS:
                symbol, own = OPERATORS[function]
                text = f"{self.expr(left, own)} {symbol} {self.expr(right, own + 1)}"
                return f"({text})" if own < precedence else text
            case Apply(function, arguments):
                return f"{function}({listed(map(self.expr, arguments))})"
            case Select(guard, then, otherwise):
                text = f"{self.expr(then, 1)} if {self.guard(guard)} else {self.expr(otherwise)}"
                return f"({text})" if precedence else text
            case Convert(source, dtype):
                text = self.expr(source) if isinstance(source, Expr) else self.index(source)
                return f"{dtype}({text})"
            case Shuffle((source,), picks) if expr == broadcast(source, len(picks) // source.lanes):
                return f"splat{len(picks) // source.lanes}({self.expr(source)})"
            case Shuffle((source,)) if expr.transposed_rows:
                return f"transpose({self.expr(source)}, {expr.transposed_rows})"
            case Shuffle(sources, picks):
                return f"shuffle({listed(map(self.expr, sources))}, {list(picks)})"
            case Dot(instruction, x, weight):
                return f"dot({self.expr(x)}, {self.expr(weight)}, {format_value(instruction)})"
            case ReduceLanes(combine, source):
                return f"{combine}_lanes({self.expr(source)})"
        raise TypeError(expr)
