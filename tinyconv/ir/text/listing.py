"""The string type of dumps, which a terminal or a notebook shows with syntax colouring.

rich and Pygments are imported on first use, so that `import tinyconv` does not pay for them.
"""

from __future__ import annotations

from typing import Any


class Listing(str):
    """A string of code that knows its language. Everywhere else it is an ordinary `str`."""

    language = "text"  # the name of a Pygments lexer

    @staticmethod
    def of(text: str, language: str) -> Listing:
        listing = Listing(text)
        listing.language = language
        return listing

    def __rich__(self) -> Any:
        """Returns coloured text for rich to print in a terminal."""
        from rich.syntax import Syntax

        # Long lines are left to the terminal to wrap, so that copied text is whole.
        text = Syntax(self, self.language, theme="ansi_dark").highlight(self)
        text.rstrip()
        text.no_wrap = True
        text.overflow = "ignore"
        return text

    def _repr_html_(self) -> str:
        """Returns coloured HTML for a notebook to show."""
        from pygments import highlight
        from pygments.formatters import HtmlFormatter
        from pygments.lexers import get_lexer_by_name

        style = HtmlFormatter(noclasses=True, prestyles="color: black; overflow-x: auto")
        return str(highlight(self, get_lexer_by_name(self.language), style))
