"""Writes indices, guards and expressions as text. reading.py reads that text back.

What a statement repeats gets a name:

    let i0 = (h + 2*kh) // 3
    y[h] += x[i0] * w[i0]
"""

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
from tinyconv.ir.index import Atom, Condition, Division, Index, Lookup, Var
from tinyconv.ir.sizes import as_plain_int, format_operand
from tinyconv.ir.tables import Listed
from tinyconv.ir.text.lines import INDENT
from tinyconv.ir.text.values import format_value, listed

# A repeated index or value gets a `let` only if it has at least this many characters.
SHORTEST_NAMED_INDEX = 12
SHORTEST_NAMED_VALUE = 28
# A chain of selects takes several lines only if it has at least this many cases.
FEWEST_CASE_LINES = 3
# A variable cannot go by one of these names, which would be read back as a number.
NUMBER_WORDS = ("inf", "nan")

Fragment = Expr | Index | Condition | Atom
"""Anything that can occur in a statement."""


def short_name(var: Var) -> str:
    """Returns a variable's name without the prefixes that say whose it is."""
    return var.name.rpartition(".")[2]


def _parts(part: Fragment) -> Sequence[Fragment]:
    """Returns the fragments that lie directly inside one."""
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
    """Writes a constant. A bare number is a float32 or an int32, and any other names its dtype."""
    value, dtype = const.value, const.dtype
    if dtype == "float32":
        with np.errstate(over="ignore"):
            return str(np.float32(value))
    is_whole = dtype not in FLOATS and np.isfinite(float(value))
    text = str(int(value) if is_whole else float(value))
    return text if dtype == "int32" and is_whole else f"{FORMATS[dtype].short}({text})"


@dataclass
class Speller:
    """Writes the text for one place in the IR, and knows the names that hold there."""

    sizes: frozenset[str] = frozenset()  # the names of the dynamic sizes
    variables: tuple[Var, ...] = ()  # the loops or axes around this place
    names: dict[Fragment, str] = field(default_factory=dict)  # what the `let`s have named

    def inside(self, *variables: Var) -> Speller:
        """Returns a speller for a block inside this place, which adds some loops or axes.

        Each of those hides any `let` that has its short name.
        """
        hidden = set(map(short_name, variables))
        names = {part: name for part, name in self.names.items() if name not in hidden}
        return replace(self, variables=(*self.variables, *variables), names=names)

    def _is_taken(self, name: str) -> bool:
        return name in self.sizes or name in NUMBER_WORDS

    def declared(self, var: Var) -> str:
        """Returns a variable's full name, with a prime if a size or a number has that name too."""
        return f"{var.name}'" if self._is_taken(var.name) else var.name

    def variable(self, var: Var) -> str:
        """Returns a variable's short name, or its full one if the short one could mean another."""
        short = short_name(var)
        has_rival = any(other != var and short_name(other) == short for other in self.variables)
        return self.declared(var) if has_rival or self._is_taken(short) else short

    def lets(self, *parts: Fragment) -> Iterator[str]:
        """Yields a `let` line for each long fragment that `parts` repeat, and then uses its name.

        The name of an index lasts to the end of the block, and that of a value for one statement.
        """
        self.names = {part: n for part, n in self.names.items() if not isinstance(part, Expr)}
        seen: Counter[Fragment] = Counter()

        def visit(part: Fragment) -> None:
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
        """Writes one term of an index, without its factor."""
        if isinstance(atom, Var):
            return self.variable(atom)
        if atom in self.names:
            return self.names[atom]
        if isinstance(atom, Division):
            text = self.index(atom.dividend)
            if not atom.dividend.terms:  # Without the mark, it would be read back as a size.
                text = f"index({text})"
            elif not (text.isidentifier() or atom.dividend.variable):
                text = f"({text})"
            return f"{text} {'%' if atom.remainder else '//'} {format_operand(atom.divisor)}"
        at, table = self.index(atom.position), atom.table
        if isinstance(table, Listed):
            return f"lookup({at}, {table.entries.tolist()})"
        steps = [format_value(table.steps)] if table.steps else []
        return f"clamp({listed([at, *table.bounds, *steps])})"

    def index(self, index: Index) -> str:
        """Writes an index as a sum, with its positive terms first."""
        text = ""
        for atom, factor in sorted(index.terms, key=lambda term: as_plain_int(term[1]) < 0):
            is_bare = not isinstance(atom, Division) or factor == 1 or atom in self.names
            name = self._atom(atom) if is_bare else f"({self._atom(atom)})"
            text += " - " if as_plain_int(factor) < 0 else " + "
            text += name if abs(factor) == 1 else f"{format_operand(abs(factor))}*{name}"
        if text.startswith(" - "):
            return f"{index.constant}{text}" if index.constant else "-" + text.removeprefix(" - ")
        if index.constant and text:
            text += f" + {index.constant}".replace(" + -", " - ", 1)
        return text.removeprefix(" + ") or str(index.constant)

    def guard(self, guard: Iterable[Condition]) -> str:
        """Writes each condition with its variables on the left and its constant on the right."""

        def test(slack: Index) -> str:
            terms = Index(slack.terms)
            if terms.terms and as_plain_int(terms.terms[0][1]) < 0:
                return f"{self.index(-terms)} < {slack.constant + 1}"
            return f"{self.index(terms)} >= {-slack.constant}"

        return " and ".join(test(condition.slack) for condition in guard)

    def access(self, access: Load | IndirectLoad) -> str:
        """Writes `x[i, j]`, or `x[i, j :+8]` for a vector of 8 lanes."""
        at = listed(self.expr(i) if isinstance(i, Expr) else self.index(i) for i in access.indices)
        width = f" :+{access.width}" if access.width > 1 else ""
        return f"{access.buffer.name}[{at}{width}]"

    def cases(self, expr: Expr) -> str:
        """Writes an expression, with a line for each case if it is a long chain of selects."""
        lines = []
        last = expr
        while isinstance(last, Select) and last not in self.names:
            lines.append(f"{self.expr(last.then, 1)} if {self.guard(last.guard)} else")
            last = last.otherwise
        if len(lines) + 1 < FEWEST_CASE_LINES:
            return self.expr(expr)
        return f"\n{INDENT}".join(["(", *lines, self.expr(last)]) + "\n)"

    def expr(self, expr: Expr, precedence: int = 0) -> str:
        """Writes an expression on one line. `precedence` is that of the surrounding operator."""
        if name := self.names.get(expr):
            return name
        match expr:
            case Const():
                return _number(expr)
            case Load():
                return self.access(expr)
            case IndirectLoad(checked=checked):
                return f"{'checked_gather' if checked else 'gather'}({self.access(expr)})"
            case Apply(function, (left, right)) if function in OPERATORS:
                symbol, level = OPERATORS[function]
                text = f"{self.expr(left, level)} {symbol} {self.expr(right, level + 1)}"
                return f"({text})" if level < precedence else text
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
