"""Breaks long lines, at the spaces that are in the fewest brackets."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Iterator

INDENT, WIDTH = "    ", 120
_PIECES = re.compile(r""""(?:\\.|[^"\\])*"|(?<!\w)'[^']*'|[][(){} ]""")
_STARTS = {"else ": -1, "if ": -1, "for ": -1, "and ": 0, "+ ": 1, "- ": 1, "* ": 2, "/ ": 2}


def indented(lines: Iterable[str]) -> Iterator[str]:
    return (INDENT + line.replace("\n", "\n" + INDENT) for line in lines)


def _spaces(line: str, depth: int) -> tuple[dict[int, tuple[int, int]], int]:
    """For each space, its depth in brackets and how badly it breaks; and the depth at the end."""
    found = {}
    for piece in _PIECES.finditer(line, len(line) - len(line.lstrip())):
        depth += (piece[0] in "([{") - (piece[0] in ")]}")
        if piece[0] == " ":
            ranks = (rank for word, rank in _STARTS.items() if line.startswith(word, piece.end()))
            found[piece.start()] = depth, next(ranks, 0 if line[piece.start() - 1] in ",=" else 3)
    return found, depth


def wrapped(statement: str, joiner: str = " \\") -> Iterator[str]:
    """`joiner` ends a line that is broken outside all brackets."""
    if len(statement) <= WIDTH:
        yield statement
        return
    depth = 0
    for line in statement.split("\n"):
        (spaces, depth), margin = _spaces(line, depth), line[: len(line) - len(line.lstrip())]
        start, lead = 0, ""
        while len(lead) + len(line) - start > WIDTH:
            end, later = start + WIDTH - len(lead + joiner), [at for at in spaces if at > start]
            if not (fitting := [at for at in later if at <= end] or later[:1]):
                break
            late = [
                at for at in fitting if 2 * (at - start) >= end - start - len(margin) * (not start)
            ]
            if line.startswith(f"{margin}if "):  # a guarded store goes under its guard
                late = [at for at in fitting if line[at - 1] == ":" and not spaces[at][0]] or late
            cut = min(reversed(late or fitting[-1:]), key=spaces.__getitem__)
            yield lead + line[start:cut] + joiner * (not spaces[cut][0])
            start, lead = cut + 1, margin + INDENT
        yield lead + line[start:]


def joined(statements: Iterable[str], joiner: str = " \\") -> str:
    return "\n".join(line for statement in statements for line in wrapped(statement, joiner))


def comment(text: str) -> str:
    return "\n".join(f"# {line}" for line in textwrap.wrap(text, WIDTH - 2, break_on_hyphens=False))
