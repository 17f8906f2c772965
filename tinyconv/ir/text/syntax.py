"""Cuts text into statements with blocks under them, and parses their expressions into `Term`s."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from tinyconv.errors import Error, ParseError

T = TypeVar("T")
QUOTED = r'"(?:\\.|[^"\\\n])*"'
TOKENS = re.compile(
    rf"""(?P<skipped>[ \t\r]+|\#.*|\\[ \t\r]*\n)|(?P<end>\n)
    |(?P<number>\d+(?:\.\d*)?(?:[eE][-+]?\d+)?)|(?P<name>[^\W\d][\w.]*'?)
    |(?P<value>%(?:[\w./-]+|{QUOTED}))|(?P<quoted>{QUOTED})|(?P<string>'[^'\n]*')
    |(?P<sign>//|:\+|[+<>]=|[-+*/%<>=:,()\[\]{{}}])|(?P<stray>.)""",
    re.VERBOSE,
)
CLOSERS = {"(": ")", "[": "]", "{": "}"}
LEVELS = {"if": 1, "and": 2, "<": 3, "<=": 3, ">": 3, ">=": 3, "+": 4, "-": 4}
LEVELS |= {"*": 5, "/": 5, "//": 5, "%": 5}
PRIMARY = 6


class Term(NamedTuple):
    """A token, or an operator, "call", "subscript", "keyword", "tuple", "list" or "dict"."""

    kind: str
    text: str
    line: int
    column: int
    parts: Sequence[Term] = ()

    def error(self, problem: str) -> ParseError:
        return ParseError(problem, self.line, self.column)


@contextmanager
def blaming(term: Term) -> Iterator[None]:
    """The IR's own checks, and their trouble with what none of them expects, get a place."""
    try:
        yield
    except ParseError:
        raise
    except RecursionError:
        raise term.error("this is nested too deeply") from None
    except (
        Error,
        TypeError,
        ValueError,
        LookupError,
        ArithmeticError,
        AttributeError,
        AssertionError,
    ) as error:
        raise term.error(str(error) or "this is not valid") from None


@dataclass
class Line:
    """A statement, read from left to right. Its last token is an "end"."""

    tokens: list[Term]
    block: list[Line] = field(default_factory=list)
    place: int = 0

    @property
    def first(self) -> Term:
        return self.tokens[0]

    @property
    def next(self) -> Term:
        return self.tokens[self.place]

    def sees(self, *words: str) -> bool:
        ahead = self.tokens[self.place : self.place + len(words)]
        return [token.kind in ("name", "sign") and token.text for token in ahead] == [*words]

    def skip(self, *words: str) -> bool:
        self.place += len(words) * (found := self.sees(*words))
        return found

    def unexpected(self, wanted: str) -> ParseError:
        found = "the end of the line" if self.next.kind == "end" else repr(self.next.text)
        return self.next.error(f"expected {wanted}, but found {found}")

    def expect(self, word: str) -> None:
        if not self.skip(word):
            raise self.unexpected(repr(word))

    def take(self, *kinds: str) -> Term:
        if self.next.kind not in kinds:
            raise self.unexpected("a " + " or a ".join(kinds).replace("value", "%name"))
        self.place += 1
        return self.tokens[self.place - 1]

    def finish(self, has_block: bool = False) -> None:
        if self.next.kind != "end":
            raise self.unexpected("the end of the line")
        if self.block and not has_block:
            raise self.block[0].first.error("nothing can be indented here")

    def several(self, read: Callable[[], T], *closers: str) -> list[T]:
        """With commas between them, up to one of `closers` or else as many as there are."""
        found = list[T]()
        while not any(map(self.sees, closers)):
            found.append(read())
            if not self.skip(","):
                break
        return found

    def _argument(self) -> Term:
        if self.next.kind == "name" and self.tokens[self.place + 1].text in ("=", ":"):
            name, _ = self.take("name"), self.take("sign")
            return name._replace(kind="keyword", parts=[self.term()])
        return self.term()

    def _enclosed(self, opener: str) -> list[Term]:
        parts = self.several(self._argument, CLOSERS[opener], ":+")
        if opener == "[" and self.skip(":+"):
            parts.append(self.take("number")._replace(kind="width"))
        self.expect(CLOSERS[opener])
        return parts

    def _primary(self) -> Term:
        token = self.next
        if self.skip("-"):
            return token._replace(kind="negative", parts=[self._primary()])
        for opener, kind in (("(", "tuple"), ("[", "list"), ("{", "dict")):
            if self.skip(opener):
                parts = self._enclosed(opener)
                is_group = len(parts) == 1 and self.tokens[self.place - 2].text != ","
                return (
                    parts[0]
                    if opener == "(" and is_group
                    else token._replace(kind=kind, parts=parts)
                )
        if token.kind in ("sign", "end"):
            raise self.unexpected("an expression")
        self.place += 1
        for opener, kind in (("(", "call"), ("[", "subscript")):
            if token.kind in ("name", "value") and self.skip(opener):
                return token._replace(kind=kind, parts=self._enclosed(opener))
        return token

    def term(self, level: int = 0) -> Term:
        """An expression whose operators bind tighter than `level`."""
        left = self._primary()
        while self.next.kind in ("name", "sign") and LEVELS.get(self.next.text, 0) > level:
            operator = self.take("name", "sign")
            parts = [left, self.term(LEVELS[operator.text])]
            if operator.text == "if":
                self.expect("else")
                parts.append(self.term())
            left = operator._replace(kind=operator.text, parts=parts)
        return left


def _unquoted(token: Term) -> Term:
    text = token.text[token.kind == "value" :]
    if token.kind == "string":
        return token._replace(text=text[1:-1])
    with blaming(token):
        return token._replace(text=json.loads(text) if text.startswith('"') else text)


def _tokens(text: str) -> Iterator[list[Term]]:
    """Of each statement. A line goes on while a bracket is open, or after a backslash."""
    line, start, tokens, open_ = 1, 0, list[Term](), list[Term]()
    for match in TOKENS.finditer(text + "\n"):
        kind, word = match.lastgroup or "", match[0]
        token = Term(kind, word, line, match.start() - start + 1)
        if word.endswith("\n"):
            line, start = line + 1, match.end()
        if kind == "stray":
            raise token.error(f"{word!r} has no meaning here")
        if kind == "sign" and word in CLOSERS:
            open_.append(token)
        elif kind == "sign" and word in ")]}" and not (open_ and CLOSERS[open_.pop().text] == word):
            raise token.error(f"{word!r} closes nothing")
        if kind == "end" and tokens and not open_:
            yield [*tokens, token]
            tokens = []
        elif kind not in ("skipped", "end"):
            tokens.append(_unquoted(token) if kind in ("value", "quoted", "string") else token)
    if open_ or tokens:
        raise [*tokens[:1], *open_][-1].error("this is never closed")


def statements(text: str) -> list[Line]:
    """Those that are indented least."""
    blocks: list[list[Line]] = [[]]
    for line in map(Line, _tokens(text)):
        column = line.first.column
        if blocks[-1] and column > blocks[-1][-1].first.column:
            blocks.append(blocks[-1][-1].block)
        while blocks[1:] and blocks[-1] and column < blocks[-1][-1].first.column:
            blocks.pop()
        if blocks[-1] and column != blocks[-1][-1].first.column:
            raise line.first.error("no line above is indented like this one")
        blocks[-1].append(line)
    return blocks[0]
