"""Prints a program's stages: whole, for one kernel, as a pass's diff, or into files."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tinyconv.compiler.core import Compiled
from tinyconv.errors import GraphError
from tinyconv.files import replace_files
from tinyconv.ir.binding import names_in
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.module import Call, Module
from tinyconv.ir.text.lines import WIDTH, joined
from tinyconv.ir.text.listing import Listing
from tinyconv.ir.text.printing import format_ir, format_sections
from tinyconv.ir.text.values import format_name
from tinyconv.passes.graph.queries import is_reduction
from tinyconv.tools import lookup
from tinyconv.tools.runs import kernel_sources


class Language(NamedTuple):
    lexer: str  # its name in Pygments
    suffix: str  # of a file


IR_LANGUAGE = Language("python", "txt")
BACKEND_LANGUAGES = {
    "llvm": Language("llvm", "ll"),
    "asm": Language("gas", "s"),
    "cuda": Language("cuda", "cu"),
}


def dump(program: Compiled, stage: str, kernel: str | None) -> Listing:
    """Returns a stage as text. `kernel`, a kernel's or a layer's name, leaves out the rest."""
    ir = _excerpt(program, stage, kernel)
    if stage not in program.backend.stages:
        return Listing.of(format_ir(ir), IR_LANGUAGE.lexer)
    assert isinstance(ir, Module)
    text = program.backend.dump(stage, ir)
    if stage != "asm":  # Only in assembly does the end of a line mean something.
        text = "\n".join(map(_wrap_code, text.split("\n")))
    return Listing.of(text, BACKEND_LANGUAGES[stage].lexer)


def diff(program: Compiled, stage: str, kernel: str | None) -> Listing:
    """Returns the unified diff between a stage and the one before it."""
    before = program.stage_before(stage)
    old = format_sections(_excerpt(program, before, kernel))
    new = format_sections(_excerpt(program, stage, kernel))
    lines: list[str] = []
    # Each kernel is a section, so that lines are never matched across two kernels.
    for section in old | new:
        lines += difflib.unified_diff(
            old.get(section, "").splitlines(),
            new.get(section, "").splitlines(),
            fromfile=f"{format_name(before)}: {section}",
            tofile=f"{format_name(stage)}: {section}",
            lineterm="",
        )
    return Listing.of("\n".join(lines), "diff")


def dump_all(program: Compiled, folder: Path, kernel: str | None) -> list[Path]:
    """Writes each stage into a numbered file, and returns the paths."""
    files = stage_files(program, folder)
    texts = {path: dump(program, stage, kernel) for stage, path in files.items()}
    folder.mkdir(parents=True, exist_ok=True)
    replace_files({path: text.rstrip("\n") + "\n" for path, text in texts.items()})
    return list(texts)


def stage_files(program: Compiled, folder: Path) -> dict[str, Path]:
    """Names the file that `dump_all` writes for each stage."""
    files = {}
    for number, stage in enumerate(program.stages):
        # The name of a user's pass could be anything, so it stays out of paths.
        title = "user_pass" if stage in program.user_passes + program.late_passes else stage
        suffix = BACKEND_LANGUAGES.get(stage, IR_LANGUAGE).suffix
        files[stage] = folder / f"{number:02}-{title}.{suffix}"
    return files


def _excerpt(program: Compiled, stage: str, name: str | None) -> Network | Module:
    """Returns what a stage holds for one kernel or layer, or all of it if `name` is None.

    An excerpt is only for printing, since it may lack the values that it reads.
    """
    ir = program.ir(stage)
    if name is None:
        return ir
    calls = _calls_of_kernel(program, name)
    if isinstance(ir, Network):
        layers = {layer for call in calls for layer in call.layers} or {name}
        return Network(tuple(_nodes_of(ir, layers)), ())
    calls = calls or [call for call in program.module.calls if name in call.layers]
    if not calls:
        raise GraphError(
            f"no kernel computes {name!r}: it is an input, a constant, control flow or unused"
        )
    used = {word for call in calls for word in (call.kernel, *call.arguments)}
    kernels = tuple(kernel for kernel in ir.kernels if kernel.name in used)
    slots = {value: slot for value, slot in ir.slots.items() if value in used}
    # The steps that set late sizes are left out, so those count as given.
    needed = {s.name for k in kernels for s in k.sizes} | names_in(tuple(slots.values()))
    sizes = (*ir.shape_constraints.sizes, *(s for s in ir.late_sizes if s.name in needed))
    constraints = replace(ir.shape_constraints, sizes=sizes)
    return replace(
        ir, kernels=kernels, steps=tuple(calls), slots=slots, shape_constraints=constraints
    )


def _nodes_of(network: Network, layers: set[str]) -> Iterator[Node]:
    """Yields the nodes of some layers, and takes them out of any other layer's regions."""
    for node in network.nodes:
        if layers.intersection(node.layers):
            yield node
        else:
            for region in node.regions:
                inside = _nodes_of(region.network, layers)
                yield from (each for each in inside if each not in region.network.inputs)


def _calls_of_kernel(program: Compiled, name: str) -> list[Call]:
    """Returns the calls of the named kernel, or none for a layer's name. Refuses any other."""
    all_calls, layers = program.module.calls, program.graph.kinds
    calls = [call for call in all_calls if call.kernel == name]
    if calls or name in layers:
        return calls
    sources = kernel_sources(program)
    calls = [
        call for call in all_calls if _short_name(call, sources[call.results[-1]].members) == name
    ]
    if not calls:
        lookup.refuse_name("kernel or layer", name, [*(call.kernel for call in all_calls), *layers])
    return calls


def _short_name(call: Call, members: Sequence[Node]) -> str:
    """Returns another name for a kernel, made of its main op and its number, such as "relu_3"."""
    main = next(filter(is_reduction, members), members[-1])
    number = call.kernel.rpartition("_")[2]
    return f"{main.op.label}_{number}"


def _wrap_code(line: str) -> str:
    """Breaks a long line of LLVM IR or CUDA C at spaces, unless it is a comment or a directive."""
    if line.lstrip().startswith(("//", "#", ";")):
        return line
    text = joined([line], "")
    if max(map(len, text.split("\n"))) > WIDTH:
        # Nested calls of templates have no space to break at, but can take one after a bracket.
        text = joined([line.replace(">(", ">( ")], "")
    return text
