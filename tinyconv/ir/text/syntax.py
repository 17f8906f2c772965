"""The first half of the parser: cuts text into statements, and parses expressions into trees.

    for i in range(8):    ->    a `Line` of tokens, whose `block` has the lines indented under it
    x[i] + 1              ->    a `Term` "+", whose parts are a "subscript" and a "number"

It knows nothing of the IR. `graphs.py` and `modules.py` walk along each `Line` to tell which
statement it is, and `reading.py` gives each `Term` its meaning.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from tinyconv.errors import Error, ParseError

T = TypeVar("T")

_QUOTED = r'"(?:\\.|[^"\\\n])*"'
# The name of the group that matches is the token's kind.
_TOKEN = re.compile(
    rf"""
      (?P<skipped> [ \t\r]+ | \#.* | \\[ \t\r]*\n )    # space, a comment, or a continuation
    | (?P<end>     \n )
    | (?P<number>  \d+ (?:\.\d*)? (?:[eE][-+]?\d+)? )
    | (?P<name>    [^\W\d][\w.]*'? )                   # conv.h, or h' for an axis beside a size h
    | (?P<value>   %(?:[\w./-]+|{_QUOTED}) )           # a value of the graph
    | (?P<quoted>  {_QUOTED} )                         # a name with any characters, as in JSON
    | (?P<string>  '[^'\n]*' )                         # an attribute's text, without escapes
    | (?P<sign>    // | :\+ | [+*<>]= | [-+*/%<>=:,()\[\]{{}}] )
    | (?P<stray>   . )
    """,
    re.VERBOSE,
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}

# Operators bind as in Python: the higher the number, the tighter.
_PRECEDENCE = {
    "if": 1,
    "and": 2,
    **dict.fromkeys(["<", "<=", ">", ">="], 3),
    **dict.fromkeys(["+", "-"], 4),
    **dict.fromkeys(["*", "/", "//", "%"], 5),
}
PRIMARY = 6  # tighter than any operator, so `line.term(PRIMARY)` reads just one operand


class Term(NamedTuple):
    """A token or a node of a syntax tree, with its position in the text.

    A token has no parts, and its kind is the name of a group of `_TOKEN`. The other kinds are:

        "+", "<", "and", ...       a + b              the parts are a and b
        "if"                       a if b else c      the parts are a, b and c
        "negative"                 -a
        "call", "subscript"        f(a, b), f[a, b]   the text is f
        "tuple", "list", "dict"    (a, b), [a, b], {k: a}
        "keyword"                  k=a, k: a          the text is k, and the only part is a
        "width"                    the 8 in x[i :+8]
    """

    kind: str
    text: str  # without quotes, or a value's %
    line: int
    column: int
    parts: Sequence[Term] = ()

    def error(self, problem: str) -> ParseError:
        """Returns an error that points at this term, for the caller to raise."""
        return ParseError(problem, self.line, self.column)


@contextmanager
def blaming(term: Term) -> Iterator[None]:
    """Turns an exception in its body into a `ParseError` that points at `term`.

    The parser leaves validation to the IR's own constructors and checks. Text can hand those
    arguments that no pass would, so Python's own exceptions count as mistakes in the text too.
    """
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
    """One statement's tokens, with a cursor that its methods move from left to right.

    The last token has the kind "end", and the cursor never passes it. A "word" below is the text of
    a name or a sign, so that a quoted name is never taken for a keyword.
    """

    tokens: list[Term]
    block: list[Line] = field(default_factory=list)  # the statements indented under it
    cursor: int = 0

    @property
    def first(self) -> Term:
        return self.tokens[0]

    @property
    def next(self) -> Term:
        return self.tokens[self.cursor]

    def sees(self, *words: str) -> bool:
        """Returns whether these words come next, and consumes nothing."""
        ahead = self.tokens[self.cursor : self.cursor + len(words)]
        return [token.text for token in ahead if token.kind in ("name", "sign")] == list(words)

    def skip(self, *words: str) -> bool:
        """Consumes these words if they come next, and returns whether they did."""
        if not self.sees(*words):
            return False
        self.cursor += len(words)
        return True

    def expect(self, word: str) -> None:
        """Consumes a word that must come next."""
        if not self.skip(word):
            raise self.unexpected(repr(word))

    def take(self, *kinds: str) -> Term:
        """Consumes and returns the next token, which must be of one of `kinds`."""
        token = self.next
        if token.kind not in kinds:
            raise self.unexpected("a " + " or a ".join(kinds).replace("value", "%name"))
        self.cursor += 1
        return token

    def finish(self, has_block: bool = False) -> None:
        """Checks that no token is left, and that nothing is indented below unless `has_block`."""
        if self.next.kind != "end":
            raise self.unexpected("the end of the line")
        if self.block and not has_block:
            raise self.block[0].first.error("nothing can be indented here")

    def unexpected(self, expected: str) -> ParseError:
        """Returns an error that says what should have come next, for the caller to raise."""
        actual = "the end of the line" if self.next.kind == "end" else repr(self.next.text)
        return self.next.error(f"expected {expected}, but found {actual}")

    def several(self, read: Callable[[], T], *closers: str) -> list[T]:
        """Reads a comma-separated list, with one call of `read` for each item.

        It stops where no comma follows an item, or before one of `closers`, which it leaves.
        """
        items = []
        while not any(map(self.sees, closers)):
            items.append(read())
            if not self.skip(","):
                break
        return items

    def term(self, precedence: int = 0) -> Term:
        """Parses an expression, up to an operator that binds no tighter than `precedence`."""
        left = self._primary()
        while (
            self.next.kind in ("name", "sign") and _PRECEDENCE.get(self.next.text, 0) > precedence
        ):
            operator = self.take("name", "sign")
            parts = [left, self.term(_PRECEDENCE[operator.text])]
            if operator.text == "if":
                self.expect("else")
                parts.append(self.term())
            left = operator._replace(kind=operator.text, parts=parts)
        return left

    def _primary(self) -> Term:
        """Parses one operand: a token, a negation, a call, a subscript or anything in brackets."""
        token = self.next
        if self.skip("-"):
            return token._replace(kind="negative", parts=[self._primary()])
        if self.skip("("):
            parts = self._enclosed("(")
            # As in Python, (a) only groups, and (a,) is a tuple.
            has_trailing_comma = self.tokens[self.cursor - 2].text == ","
            if len(parts) == 1 and not has_trailing_comma:
                return parts[0]
            return token._replace(kind="tuple", parts=parts)
        if self.skip("["):
            return token._replace(kind="list", parts=self._enclosed("["))
        if self.skip("{"):
            return token._replace(kind="dict", parts=self._enclosed("{"))
        if token.kind in ("sign", "end"):
            raise self.unexpected("an expression")
        self.cursor += 1
        if token.kind in ("name", "value"):
            if self.skip("("):
                return token._replace(kind="call", parts=self._enclosed("("))
            if self.skip("["):
                return token._replace(kind="subscript", parts=self._enclosed("["))
        return token

    def _enclosed(self, opener: str) -> list[Term]:
        """Parses the items after an opening bracket, and consumes the closing one."""
        parts = self.several(self._argument, _CLOSERS[opener], ":+")
        if opener == "[" and self.skip(":+"):
            parts.append(self.take("number")._replace(kind="width"))
        self.expect(_CLOSERS[opener])
        return parts

    def _argument(self) -> Term:
        """Parses one item in brackets: an expression, `name=expression` or `name: expression`."""
        if self.next.kind == "name" and self.tokens[self.cursor + 1].text in ("=", ":"):
            name = self.take("name")
            self.take("sign")
            return name._replace(kind="keyword", parts=[self.term()])
        return self.term()


def _unquoted(token: Term) -> Term:
    """Returns a value, a quoted name or a string without its % and its quotes."""
    if token.kind == "string":
        return token._replace(text=token.text[1:-1])
    text = token.text.removeprefix("%")
    if text.startswith('"'):
        with blaming(token):
            text = json.loads(text)
    return token._replace(text=text)


def _tokenize(text: str) -> Iterator[list[Term]]:
    """Yields each statement's tokens. One goes on while a bracket is open, or after a backslash."""
    line_number = 1
    line_start = 0
    tokens: list[Term] = []
    open_brackets: list[Term] = []
    for match in _TOKEN.finditer(text + "\n"):
        kind = match.lastgroup or ""
        word = match[0]
        token = Term(kind, word, line_number, match.start() - line_start + 1)
        if word.endswith("\n"):
            line_number += 1
            line_start = match.end()
        if kind == "stray":
            raise token.error(f"{word!r} has no meaning here")

        if word in _CLOSERS:
            open_brackets.append(token)
        elif word in _CLOSERS.values():
            if not open_brackets or _CLOSERS[open_brackets[-1].text] != word:
                raise token.error(f"{word!r} closes nothing")
            open_brackets.pop()

        if kind == "end":
            if tokens and not open_brackets:
                yield [*tokens, token]
                tokens = []
        elif kind in ("value", "quoted", "string"):
            tokens.append(_unquoted(token))
        elif kind != "skipped":
            tokens.append(token)
    if open_brackets:
        raise open_brackets[-1].error("this is never closed")
    if tokens:  # The text ends with a backslash.
        raise tokens[0].error("this is never closed")


def statements(text: str) -> list[Line]:
    """Returns the top-level statements, each with those that are indented under it as its block."""
    top_level: list[Line] = []
    open_blocks = [top_level]  # from the outermost to that of the previous statement
    for line in map(Line, _tokenize(text)):
        if not top_level:
            top_level.append(line)
            continue
        column = line.first.column
        previous = open_blocks[-1][-1]
        if column > previous.first.column:
            open_blocks.append(previous.block)
        else:
            while len(open_blocks) > 1 and column < open_blocks[-1][-1].first.column:
                open_blocks.pop()
            if column != open_blocks[-1][-1].first.column:
                raise line.first.error("no line above is indented like this one")
        open_blocks[-1].append(line)
    return top_level
