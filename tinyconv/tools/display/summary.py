"""What a notebook shows for a program: its signature, its memory and a table of its kernels."""

from __future__ import annotations

from tinyconv.ir.module import Module
from tinyconv.tools.display.formatting import scaled, wrap_names
from tinyconv.tools.display.results import Paragraph, Table, render


def summary_html(signature: str, module: Module, arena_bytes: int) -> str:
    algorithms = {kernel.name: kernel.algorithm for kernel in module.kernels}
    rows = [[c.kernel, wrap_names(c.layers), algorithms[c.kernel]] for c in module.calls]
    parts = [
        Paragraph(signature),
        Paragraph(f"{scaled(arena_bytes, 'B')} of working memory"),
        Table(("kernel", "layers", "algorithm"), rows, text_columns=3),
    ]
    return render("parts.html", parts=parts)
