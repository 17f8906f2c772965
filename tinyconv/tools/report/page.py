"""`Program.report`: runs the other tools, and fills `templates/report.html` with their results.

The page has no script and nothing to fetch. If the program cannot be timed or compared on this
machine, the page says so and keeps its other sections.
"""

from __future__ import annotations

import html
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from tinyconv.compiler.core import Compiled
from tinyconv.errors import LimitError, TargetError, UnsupportedError
from tinyconv.files import replace_files
from tinyconv.ir.arrays import to_tensor
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import Network
from tinyconv.ir.loops import Kernel
from tinyconv.ir.module import Module
from tinyconv.ir.target import Cpu
from tinyconv.ir.text.values import format_name
from tinyconv.tools.analysis.costs import summary_at
from tinyconv.tools.analysis.kernels import (
    KernelProfile,
    describe_kernels,
    plan_table,
    precision_note,
)
from tinyconv.tools.analysis.profiling import Profile, profile
from tinyconv.tools.checking.comparison import Comparison, compare
from tinyconv.tools.display import listings
from tinyconv.tools.display.formatting import format_names, scaled
from tinyconv.tools.display.results import Paragraph, Table, render
from tinyconv.tools.report.figures import PLOT_HEIGHT, PLOT_WIDTH
from tinyconv.tools.report.graphs import kernel_graph, layer_graph
from tinyconv.tools.report.memory import memory_plan
from tinyconv.tools.report.roofline import roofline
from tinyconv.tools.runs import Workload, workload

# Uncut and unoptimised, the LLVM IR would be twice the size of the rest of the page.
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


def write_report(
    program: Compiled, path: Path, inputs: Sequence[Array], name: str | None
) -> Report:
    """Writes the report on a program for some dense inputs, under the title `name`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    work = workload(program, inputs)
    hints = program.shape_function.typical | program.shape_function.late_hints
    sizes = {name: work.sizes.get(name, hint) for name, hint in hints.items()}
    module, graph = program.module.at(work.sizes), program.graph
    measured, kernels, timings = _profile_section(program, inputs, work)
    comparison, verdict = _correctness_section(program, inputs)
    scratch_bytes = 0
    if isinstance(program.target, Cpu):
        scratch_bytes = module.arena_bytes(program.target.threads) - module.value_bytes
    page = render(
        "report.html",
        name=name or program.graph.name or path.stem,
        comparison=comparison,
        verdict=verdict,
        program=program,
        summary=summary_at(graph, sizes),
        measured=measured,
        timings=timings + _quantization_losses(graph.network, inputs),
        plans=plan_table(kernels),
        before=layer_graph(graph, sizes),
        after=kernel_graph(graph, module, kernels),
        roofline=roofline(measured) if measured else None,
        memory=memory_plan(module),
        value_bytes=module.value_bytes,
        scratch_bytes=scratch_bytes,
        heap_bytes=module.heap_bytes,
        passes=[_pass_diff(program, stage) for stage in program.passes],
        code=[_kernel_code(program, module, kernel) for kernel in module.kernels],
        plot=(PLOT_WIDTH, PLOT_HEIGHT),
        scaled=scaled,
        names=format_names,
    )
    replace_files({path: page})
    return Report(path)


def _profile_section(
    program: Compiled, inputs: Sequence[Array], work: Workload
) -> tuple[Profile | None, Sequence[KernelProfile], list[Paragraph | Table]]:
    """Returns the profile if the program can be timed, its kernels, and the parts to show."""
    try:
        measured = profile(program, inputs, PROFILE_SECONDS)
    except TargetError as error:
        kernels = describe_kernels(program, work)
        parts: list[Paragraph | Table] = [Paragraph(f"Not timed: {error}.")]
        if note := precision_note(program, kernels):
            parts.append(Paragraph(note))
        return None, kernels, parts
    return measured, measured.kernels, list(measured.timings())


def _correctness_section(
    program: Compiled, inputs: Sequence[Array]
) -> tuple[Comparison | None, list[Paragraph | Table]]:
    """Returns the comparison if the program can be compared, and the parts to show."""
    if not find_spec("torch"):
        return None, [Paragraph("Not compared: that needs torch.")]
    try:
        comparison = compare(program, *inputs, blame=False)
    except (TargetError, UnsupportedError, LimitError) as error:
        return None, [Paragraph(f"Not compared: {error}.")]
    # The losses are shown with the profile, since they need no program that runs here.
    return comparison, list(replace(comparison, losses=()).parts())


def _quantization_losses(network: Network, inputs: Sequence[Array]) -> list[Paragraph | Table]:
    is_quantized = any(node.op.label == "quantize_linear" for node in network.all_nodes())
    if not is_quantized or not find_spec("torch"):
        return []
    from tinyconv.tools.checking.quantized import QuantizedReference  # loads torch

    return list(QuantizedReference(network, [to_tensor(x.copy()) for x in inputs]).parts())


class _PassDiff(NamedTuple):
    """What one pass changed."""

    name: str
    seconds: float
    # Neighbouring lines of one kind, under that kind, so that the page needs few HTML elements.
    runs: list[tuple[str, list[str]]]
    added: int
    removed: int


def _pass_diff(program: Compiled, stage: str) -> _PassDiff:
    lines = listings.diff(program, stage, None).splitlines()
    kinds = list(map(_kind_of_line, lines))
    return _PassDiff(
        name=format_name(stage),
        seconds=program.pass_seconds[stage],
        runs=[(kind, list(run)) for kind, run in groupby(lines, _kind_of_line)],
        added=kinds.count("added"),
        removed=kinds.count("removed"),
    )


def _kind_of_line(line: str) -> str:
    """Returns the style sheet's class for a line of a unified diff."""
    if line.startswith(("--- ", "+++ ", "@@")):
        return "hunk"
    return {"+": "added", "-": "removed"}.get(line[:1], "same")


class _KernelCode(NamedTuple):
    """One kernel's loops and generated code."""

    name: str
    layers: str
    listings: dict[str, str]  # by stage


def _kernel_code(program: Compiled, module: Module, kernel: Kernel) -> _KernelCode:
    texts = {}
    for stage in ("loops", *program.backend.stages):
        lines = listings.dump(program, stage, kernel.name).splitlines()
        excess = len(lines) - MOST_LLVM_LINES
        if stage == "llvm" and excess > 0:
            lines[MOST_LLVM_LINES:] = [
                f"; and {excess:,} more lines: dump('llvm', {kernel.name!r})"
            ]
        texts[stage] = "\n".join(lines)
    return _KernelCode(kernel.name, format_names(module.calls_of(kernel)[0].layers), texts)
