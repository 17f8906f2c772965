"""What a notebook shows for a program: its signature, its memory and a table of its kernels."""

from __future__ import annotations

from tinyconv.ir.loops import Module
from tinyconv.tools.display.results import Line, Table, render, scaled, wrapped


def summary_html(signature: str, module: Module, arena_bytes: int) -> str:
    algorithms = {kernel.name: kernel.algorithm for kernel in module.kernels}
    rows = [[call.kernel, wrapped(call.layers), algorithms[call.kernel]] for call in module.calls]
    parts = [
        Line(signature),
        Line(f"{scaled(arena_bytes, 'B')} of working memory"),
        Table(("kernel", "layers", "algorithm"), rows, 3),
    ]
    return render("parts.html", parts=parts)
