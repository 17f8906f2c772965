"""Reads the parts of a statement that graphs, kernels and `main` have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tinyconv.ir.expr import Buffer
from tinyconv.ir.sizes import Size, Symbol
from tinyconv.ir.text.reading import Namespace
from tinyconv.ir.text.syntax import PRIMARY, Line, Term

DEEPEST = 64  # levels of blocks


def is_word(name: str) -> bool:
    """Returns whether a name is an ASCII identifier. Only those may reach generated code."""
    return name.isidentifier() and name.isascii()


def block_of(line: Line) -> list[Line]:
    """Reads the colon that ends a line, and returns the statements that are indented under it."""
    line.expect(":")
    line.finish(has_block=True)
    if not line.block or _depth(line) > DEEPEST:
        raise line.next.error(f"expected an indented block, at most {DEEPEST} deep")
    return line.block


def _depth(line: Line) -> int:
    return max((1 + _depth(inner) for inner in line.block), default=0)


def read_message(line: Line, names: Namespace) -> str:
    """Reads a text, which may come in several parts so that its line can break."""
    return "".join(str(names.value(part)) for part in line.several(lambda: line.term(PRIMARY)))


def read_name(line: Line) -> str:
    """Reads a name, which may have dots. A final prime, which tells it from a size, goes."""
    token = line.take("name")
    name = token.text.removesuffix("'")
    if not all(map(is_word, name.split("."))):
        raise token.error("a name is made of ASCII letters, digits and underscores")
    return name


def read_buffer(name: str, line: Line, names: Namespace) -> Buffer:
    """Reads a type, and returns a buffer `name` of that type."""
    if not is_word(name):
        raise line.first.error(f"{name!r} cannot name a buffer")
    return names.type(line).physical(name)


def read_options(line: Line, names: Namespace, allowed: Sequence[str]) -> dict[str, Any]:
    """Reads `NAME=VALUE, ...`, up to a closing bracket or the end of the line."""

    def read_option() -> Term:
        name = line.take("name")
        line.expect("=")
        if name.text not in allowed:
            raise name.error(f"the options here are {', '.join(allowed)}")
        return name._replace(kind="keyword", parts=[line.term()])

    return names.keywords(line.several(read_option, ")"))


def as_symbol(size: Any) -> Symbol:
    if not (isinstance(size, Size) and size.symbol):
        raise ValueError(f"{size} is no declared size")
    return size.symbol
