"""Results that show themselves as plain text, in a terminal through rich, and in a notebook.

A tool's result subclasses `Shown`, and lists its parts, each a `Paragraph` or a `Table`.
rich and Jinja load on first use, since most programs never show anything.
"""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import jinja2

UNWRAPPED = 10_000  # a width, in columns, at which no line wraps


@dataclass(frozen=True)
class Paragraph:
    text: str
    color: str | None = None  # a name that both rich and CSS know; such text is also bold


@dataclass(frozen=True)
class Table:
    """Rows of text under a heading for each column, and perhaps a last row of totals."""

    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1  # So many columns align left. The rest hold numbers, and align right.
    total: Sequence[str] = ()

    def __rich_console__(self, console: Any, options: Any) -> Iterator[Any]:
        from rich import box, table
        from rich.text import Text

        grid = table.Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for place, heading in enumerate(self.columns):
            is_text = place < self.text_columns
            side: Any = "left" if is_text else "right"
            grid.add_column(heading, justify=side, no_wrap=not is_text, overflow="fold")
        for row in self.rows:
            grid.add_row(*map(Text, row))  # A bare string would be read as markup.
        if self.total:
            grid.add_row(*map(Text, self.total), style="bold")
        width = console.measure(grid, options=options.update(width=UNWRAPPED)).maximum
        has_numbers = self.text_columns < len(self.columns)
        if has_numbers and width > options.max_width:  # rich would cut the numbers short
            yield from (Text(line, style) for line, style in self._stacked())
        else:
            yield grid

    def _stacked(self) -> Iterator[tuple[str, str]]:
        """Yields lines and their styles for a narrow terminal, two for each row.

        The first has the widest column of text, and the second has all the other columns.
        """
        rows = [self.columns, *self.rows]
        if self.total:
            rows.append(self.total)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        widest = widths.index(max(widths[: self.text_columns]))
        for row in rows:
            style = "bold" if row is self.columns or row is self.total else ""
            if row[widest]:
                yield row[widest].replace("\n", " "), style or "cyan"
            line = ""
            for place, (text, width) in enumerate(zip(row, widths, strict=True)):
                if place != widest:
                    align = str.ljust if place < self.text_columns else str.rjust
                    line += "  " + align(text, width)
            yield line, style


class Shown:
    """Gives `str`, rich and notebooks a view of any subclass that lists its `parts`."""

    def parts(self) -> Iterable[Paragraph | Table]:
        raise NotImplementedError

    def __rich_console__(self, console: object, options: object) -> Iterator[Any]:
        from rich.text import Text

        for part in self.parts():
            if isinstance(part, Paragraph):
                yield Text(part.text, f"bold {part.color}" if part.color else "")
            else:
                yield part

    def __str__(self) -> str:
        from rich.console import Console

        page = io.StringIO()
        Console(file=page, width=UNWRAPPED, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in page.getvalue().splitlines()).strip("\n")

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return render("parts.html", parts=self.parts())


def render(template: str, **values: Any) -> str:
    """Fills a file of `tools/templates`, and returns HTML in which every value is escaped."""
    return _templates().get_template(template).render(values)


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
