"""Code that shows itself in colour. rich and Pygments load on first use."""

from __future__ import annotations

from typing import Any


class Listing(str):
    """Code as a string, which rich and notebooks show in colour. `language` names a lexer."""

    language = "text"

    @staticmethod
    def of(text: str, language: str) -> Listing:
        listing = Listing(text)
        listing.language = language
        return listing

    def __rich__(self) -> Any:
        from rich.syntax import Syntax

        # Long lines are left to the terminal to wrap, so that copied text is whole.
        text = Syntax(self, self.language, theme="ansi_dark").highlight(self)
        text.rstrip()
        text.no_wrap, text.overflow = True, "ignore"
        return text

    def _repr_html_(self) -> str:
        from pygments import highlight
        from pygments.formatters import HtmlFormatter
        from pygments.lexers import get_lexer_by_name

        style = HtmlFormatter(noclasses=True, prestyles="color: black; overflow-x: auto")
        return str(highlight(self, get_lexer_by_name(self.language), style))
