"""Lays out printed IR: indents blocks, and breaks long statements so that they still parse.

A line breaks at a space that is inside as few brackets as possible. With a width of 30:

    y[i] = max(a[i], 0.0) + b[i] * c[i]    ->    y[i] = max(a[i], 0.0) \\
                                                     + b[i] * c[i]
"""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Iterator
from typing import NamedTuple

INDENT = "    "
WIDTH = 120

# Quoted text is matched whole, so that the brackets and spaces inside it do not count.
_QUOTE_BRACKET_OR_SPACE = re.compile(r""""(?:\\.|[^"\\])*"|(?<!\w)'[^']*'|[][(){} ]""")

# A break is best before the operator that binds most loosely. The lowest penalty wins.
_PENALTY_BEFORE = {"else ": 0, "if ": 0, "for ": 0, "and ": 1, "+ ": 2, "- ": 2, "* ": 3, "/ ": 3}
_PENALTY_AFTER_SEPARATOR = 1  # after a comma or an equals sign
_PENALTY_ELSEWHERE = 4


class _BreakCost(NamedTuple):
    """How bad a break at one space is. Depth counts first, and the penalty settles ties."""

    depth: int  # the number of open brackets
    penalty: int


def indented(lines: Iterable[str]) -> Iterator[str]:
    """Indents each item by one level. An item may hold several lines."""
    return (INDENT + line.replace("\n", "\n" + INDENT) for line in lines)


def comment(text: str) -> str:
    """Returns `text` as lines of comment that fit the width."""
    return "\n".join(f"# {line}" for line in textwrap.wrap(text, WIDTH - 2, break_on_hyphens=False))


def joined(statements: Iterable[str], continuation: str = " \\") -> str:
    """Returns the statements as one text, with long lines broken.

    `continuation` ends a line that is broken outside all brackets.
    """
    lines = []
    for statement in statements:
        if len(statement) <= WIDTH:
            lines.append(statement)
            continue
        depth = 0
        for line in statement.split("\n"):
            breaks, depth = _possible_breaks(line, depth)
            lines.extend(_wrap(line, breaks, continuation))
    return "\n".join(lines)


def _margin(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def _possible_breaks(line: str, depth: int) -> tuple[dict[int, _BreakCost], int]:
    """Returns the cost of a break at each space, by column, and the depth at the end of the line.

    `depth` is the number of brackets that earlier lines of the statement left open.
    """
    breaks = {}
    for match in _QUOTE_BRACKET_OR_SPACE.finditer(line, len(_margin(line))):
        if match[0] in ("(", "[", "{"):
            depth += 1
        elif match[0] in (")", "]", "}"):
            depth -= 1
        elif match[0] == " ":
            breaks[match.start()] = _BreakCost(depth, _penalty(line, match.start()))
    return breaks, depth


def _penalty(line: str, space: int) -> int:
    for word, penalty in _PENALTY_BEFORE.items():
        if line.startswith(word, space + 1):
            return penalty
    return _PENALTY_AFTER_SEPARATOR if line[space - 1] in ",=" else _PENALTY_ELSEWHERE


def _wrap(line: str, breaks: dict[int, _BreakCost], continuation: str) -> Iterator[str]:
    """Yields the pieces of one line. Those after the first are indented one level more."""
    margin = _margin(line)
    start = 0
    indent = ""  # The first piece has its margin in it already.
    while len(indent) + len(line) - start > WIDTH:
        remaining = [column for column in breaks if column > start]
        if not remaining:
            break
        last_column = start + WIDTH - len(indent + continuation)
        # A word that is too long for any line overflows, up to the next space.
        fitting = [column for column in remaining if column <= last_column] or remaining[:1]

        # A break should leave the line about half full, or more.
        room = last_column - start if start else last_column - len(margin)
        candidates = [column for column in fitting if 2 * (column - start) >= room]
        if line.startswith(f"{margin}if "):
            # A guarded store goes under its guard, however short that is.
            after_guard = [c for c in fitting if line[c - 1] == ":" and breaks[c].depth == 0]
            candidates = after_guard or candidates

        # Of equally cheap breaks, the last one wins.
        cut = min(reversed(candidates or fitting[-1:]), key=breaks.__getitem__)
        ending = continuation if breaks[cut].depth == 0 else ""
        yield indent + line[start:cut] + ending
        start = cut + 1
        indent = margin + INDENT
    yield indent + line[start:]
