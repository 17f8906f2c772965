"""Results that show themselves as plain text, in a terminal through rich, and in a notebook.

rich, Pygments and Jinja load on first use, since most programs never show anything.
"""

from __future__ import annotations

import io
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from tinyconv.ir.text.listing import Listing as Listing
from tinyconv.ir.text.printing import format_name

if TYPE_CHECKING:
    import jinja2

UNWRAPPED = 10_000  # columns


@dataclass(frozen=True)
class Line:
    text: str
    color: str | None = None  # a name that both rich and CSS know; such a line is also bold


@dataclass(frozen=True)
class Table:
    """The first `words` columns hold words, and the others figures."""

    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    words: int = 1
    total: Sequence[str] = ()

    def __rich_console__(self, console: Any, options: Any) -> Iterator[Any]:
        from rich import box, table
        from rich.text import Text

        grid = table.Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for number, name in enumerate(self.columns):
            is_word = number < self.words
            side: Any = "left" if is_word else "right"
            grid.add_column(name, justify=side, no_wrap=not is_word, overflow="fold")
        for row in self.rows:
            grid.add_row(*map(Text, row))  # a bare string would be read as markup
        if self.total:
            grid.add_row(*map(Text, self.total), style="bold")
        needed = console.measure(grid, options=options.update(width=UNWRAPPED)).maximum
        fits = needed <= options.max_width or self.words == len(self.columns)
        yield from [grid] if fits else (Text(*line) for line in self._stacked())

    def _stacked(self) -> Iterator[tuple[str, str]]:
        """Lines and their styles for a narrow terminal: the widest words go above the figures."""
        rows = [self.columns, *self.rows, *([self.total] if self.total else [])]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        apart = widths.index(max(widths[: self.words]))
        for row in rows:
            style = "bold" if row is self.columns or row is self.total else ""
            if row[apart]:
                yield row[apart].replace("\n", " "), style or "cyan"
            sized = enumerate(zip(row, widths, strict=True))
            cells = (
                c.ljust(w) if n < self.words else c.rjust(w) for n, (c, w) in sized if n != apart
            )
            yield "  ".join(["", *cells]), style


class Shown:
    """A subclass lists its `parts`."""

    def parts(self) -> Iterable[Line | Table]:
        raise NotImplementedError

    def __rich_console__(self, console: object, options: object) -> Iterator[Any]:
        from rich.text import Text

        for part in self.parts():
            if isinstance(part, Line):
                yield Text(part.text, f"bold {part.color}" if part.color else "")
            else:
                yield part

    def __str__(self) -> str:
        from rich.console import Console

        page = io.StringIO()
        plain: dict[str, Any] = {"color_system": None, "force_jupyter": False}
        Console(file=page, width=UNWRAPPED, **plain).print(self)
        return "\n".join(line.rstrip() for line in page.getvalue().splitlines()).strip("\n")

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return render("parts.html", parts=self.parts())


@cache
def _templates() -> jinja2.Environment:
    import jinja2

    return jinja2.Environment(
        loader=jinja2.PackageLoader("tinyconv.tools"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def render(template: str, **values: Any) -> str:
    """HTML in which every value is escaped."""
    return _templates().get_template(template).render(values)


def names(items: Iterable[str]) -> str:
    return ", ".join(map(format_name, items))


def wrapped(items: Iterable[str]) -> str:
    """Like `names`, in short lines."""
    return textwrap.fill(names(items), 48, break_long_words=False, break_on_hyphens=False)


def sizes(shape: Iterable[int]) -> str:
    return "\N{MULTIPLICATION SIGN}".join(map(str, shape))


def scaled(amount: float, unit: str = "") -> str:
    """Three digits and a metric prefix, such as 1.81 G or 250 µs."""
    rounded = float(f"{amount:.3g}")
    prefixes = {1e12: "T", 1e9: "G", 1e6: "M", 1e3: "k", 1: "", 1e-3: "m", 1e-6: "µ", 1e-9: "n"}
    factor = next((factor for factor in prefixes if rounded >= factor), 1)
    return f"{rounded / factor:.3g} {prefixes[factor]}{unit}".rstrip()
