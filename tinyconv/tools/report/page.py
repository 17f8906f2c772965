"""`Program.report`: one page of HTML, with no script and nothing to fetch."""

from __future__ import annotations

import html
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tinyconv.compiler.core import Compiled
from tinyconv.errors import LimitError, TargetError, UnsupportedError
from tinyconv.files import replace_files
from tinyconv.ir.arrays import to_tensor
from tinyconv.ir.evaluate import Array
from tinyconv.ir.target import Cpu
from tinyconv.ir.text.printing import format_name
from tinyconv.tools.analysis.costs import summary
from tinyconv.tools.analysis.profiling import describe_kernels, plan_table, precision_note, profile
from tinyconv.tools.checking.comparison import Comparison, compare
from tinyconv.tools.display import listings
from tinyconv.tools.display.results import Line, names, render, scaled
from tinyconv.tools.report import figures

# Before it is optimised, LLVM IR is twice the rest of the page.
MOST_LLVM_LINES = 200
PROFILE_SECONDS = 0.5


@dataclass(frozen=True)
class Report:
    """The written page. It serves as a path, and a notebook shows it in a frame."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__

    def _repr_html_(self) -> str:
        page = html.escape(self.path.read_text(encoding="utf-8"))
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 40em"></iframe>'


def _pass(program: Compiled, stage: str) -> dict[str, Any]:
    """Its diff as runs of lines of one kind, which keeps the page's elements few."""
    runs: list[tuple[str, list[str]]] = []
    for line in listings.diff(program, stage, None).splitlines():
        is_header = line.startswith(("--- ", "+++ ", "@@"))
        kind = "hunk" if is_header else {"+": "added", "-": "removed"}.get(line[:1], "same")
        if not runs or runs[-1][0] != kind:
            runs.append((kind, []))
        runs[-1][1].append(line)
    counts = {k: sum(len(lines) for kind, lines in runs if kind == k) for k in ("added", "removed")}
    return {
        "name": format_name(stage),
        "seconds": program.pass_seconds[stage],
        "runs": runs,
    } | counts


def _code(program: Compiled, stage: str, kernel: str) -> str:
    lines = listings.dump(program, stage, kernel).splitlines()
    if stage == "llvm" and (more := len(lines) - MOST_LLVM_LINES) > 0:
        lines[MOST_LLVM_LINES:] = [f"; and {more:,} more lines: dump('llvm', {kernel!r})"]
    return "\n".join(lines)


def _correctness(program: Compiled, inputs: Sequence[Array]) -> tuple[Comparison | None, list[Any]]:
    if not find_spec("torch"):
        return None, [Line("Not compared: that needs torch.")]
    try:
        result = compare(program, *inputs, blame=False)
    except (TargetError, UnsupportedError, LimitError) as error:
        return None, [Line(f"Not compared: {error}.")]
    return result, list(replace(result, losses=()).parts())


def write_report(
    program: Compiled, path: Path, inputs: Sequence[Array], name: str | None
) -> Report:
    path.parent.mkdir(parents=True, exist_ok=True)
    sizes = program.shape_function.typical | program.sizes_of(inputs)
    module, graph = program.module.at([*sizes.values()]), program.graph.at(sizes)
    try:
        measured = profile(program, inputs, PROFILE_SECONDS)
        kernels, timings = list(measured.kernels), list(measured.timings())
    except TargetError as error:
        measured, kernels, timings = (
            None,
            describe_kernels(program, sizes),
            [Line(f"Not timed: {error}.")],
        )
        timings += [Line(note)] if (note := precision_note(program, kernels)) else []
    is_quantized = any(node.op.label == "quantize_linear" for node in graph.network.nodes)
    if is_quantized and find_spec("torch"):
        from tinyconv.tools.checking.quantized import QuantizedReference

        tensors = [to_tensor(x.copy()) for x in inputs]
        timings += QuantizedReference(graph.network, tensors).parts()
    code = [
        (
            kernel.name,
            names(module.calls_of(kernel)[0].layers),
            {s: _code(program, s, kernel.name) for s in ("loops", *program.backend.stages)},
        )
        for kernel in module.kernels
    ]
    comparison, verdict = _correctness(program, inputs)
    page = render(
        "report.html",
        name=name or program.graph.name or path.stem,
        comparison=comparison,
        verdict=verdict,
        program=program,
        summary=summary(program.graph, sizes),
        measured=measured,
        timings=timings,
        plans=plan_table(kernels),
        before=figures.layer_graph(graph),
        after=figures.kernel_graph(graph, module, kernels),
        roofline=measured and figures.roofline(measured),
        memory=figures.memory_plan(module),
        value_bytes=module.value_bytes,
        scratch_bytes=module.arena_bytes(program.target.threads) - module.value_bytes
        if isinstance(program.target, Cpu)
        else 0,
        passes=[_pass(program, stage) for stage in program.passes],
        code=code,
        plot=(figures.PLOT_WIDTH, figures.PLOT_HEIGHT),
        scaled=scaled,
        names=names,
    )
    replace_files({path: page})
    return Report(path)
