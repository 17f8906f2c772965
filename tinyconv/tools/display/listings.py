"""A program's stages as text: whole, for one kernel, as a pass's diff, or as files."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from tinyconv.compiler.core import Compiled
from tinyconv.errors import GraphError
from tinyconv.files import replace_files
from tinyconv.ir.graph import Network
from tinyconv.ir.loops import Call, Module
from tinyconv.ir.text.lines import WIDTH, joined
from tinyconv.ir.text.printing import format_ir, format_name, format_sections
from tinyconv.passes.graph.fusion import is_reduction
from tinyconv.tools.display.results import Listing

# For each stage of a back end, its lexer and its file suffix.
LANGUAGES = {"llvm": ("llvm", "ll"), "asm": ("gas", "s"), "cuda": ("cuda", "cu")}
IR_LANGUAGE = "python", "txt"


def refuse_name(what: str, name: object, known: Iterable[str]) -> NoReturn:
    nearest = difflib.get_close_matches(str(name), list(dict.fromkeys(known)), 6, 0)
    raise GraphError(
        f"no {what} is named {name!r}; the nearest are {', '.join(map(repr, nearest))}"
    )


def _numbered(program: Compiled, call: Call) -> str:
    members = program.last_graph.kernels[call.results[-1]]
    main = next(filter(is_reduction, members), members[-1])
    return f"{main.op.label}_{call.kernel.rpartition('_')[2]}"


def _narrowed(program: Compiled, stage: str, name: str | None) -> Network | Module:
    """What a stage holds for one kernel or layer. It is for reading: it may lack its operands."""
    ir, calls = program.ir(stage), program.module.calls
    if name is None:
        return ir
    chosen = [call for call in calls if call.kernel == name]
    if not chosen and name not in program.graph.kinds:  # by its main op and its number
        chosen = [call for call in calls if _numbered(program, call) == name]
    layers = {layer for call in chosen for layer in call.layers} or {name}
    if not chosen and name not in program.graph.kinds:
        kernels = (call.kernel for call in calls)
        refuse_name("kernel or layer", name, [*kernels, *program.graph.kinds])
    if isinstance(ir, Network):
        return Network(tuple(node for node in ir.nodes if layers.intersection(node.layers)), ())
    if not (chosen := chosen or [call for call in calls if name in call.layers]):
        raise GraphError(f"no kernel computes {name!r}: it is an input, a constant or unused")
    used = {word for call in chosen for word in (call.kernel, *call.arguments)}
    return replace(
        ir,
        kernels=tuple(kernel for kernel in ir.kernels if kernel.name in used),
        calls=tuple(chosen),
        slots={value: slot for value, slot in ir.slots.items() if value in used},
    )


def _broken(line: str) -> str:
    """Nested calls have no space, but take one after a bracket."""
    text = joined([line], "")
    return (
        text
        if max(map(len, text.split("\n"))) <= WIDTH
        else joined([line.replace(">(", ">( ")], "")
    )


def dump(program: Compiled, stage: str, kernel: str | None) -> Listing:
    ir = _narrowed(program, stage, kernel)
    if stage not in program.backend.stages:
        return Listing.of(format_ir(ir), IR_LANGUAGE[0])
    assert isinstance(ir, Module)
    lines = program.backend.dump(stage, ir).split("\n")
    if stage != "asm":  # in the other two, any space but a comment's may end a line
        lines = [x if x.lstrip().startswith(("//", "#", ";")) else _broken(x) for x in lines]
    return Listing.of("\n".join(lines), LANGUAGES[stage][0])


def _changes(program: Compiled, before: str, after: str, kernel: str | None) -> Iterator[str]:
    """Kernel by kernel, so that lines are never matched across two of them."""
    old, new = (format_sections(_narrowed(program, stage, kernel)) for stage in (before, after))
    for section in old | new:
        sides = [side.get(section, "").splitlines() for side in (old, new)]
        first, second = (f"{format_name(stage)}: {section}" for stage in (before, after))
        yield from difflib.unified_diff(sides[0], sides[1], first, second, lineterm="")


def diff(program: Compiled, stage: str, kernel: str | None) -> Listing:
    before = program.stage_before(stage)
    return Listing.of("\n".join(_changes(program, before, stage, kernel)), "diff")


def stage_files(program: Compiled, folder: Path) -> dict[str, Path]:
    """Names the file that `dump_all` writes for each stage."""
    files = {}
    for number, stage in enumerate(program.stages):
        # The name of a user's pass could be anything, so it stays out of paths.
        title = "user_pass" if stage in program.user_passes + program.late_passes else stage
        files[stage] = folder / f"{number:02}-{title}.{LANGUAGES.get(stage, IR_LANGUAGE)[1]}"
    return files


def dump_all(program: Compiled, folder: Path, kernel: str | None) -> list[Path]:
    files = stage_files(program, folder)
    texts = {path: dump(program, stage, kernel) for stage, path in files.items()}
    folder.mkdir(parents=True, exist_ok=True)
    replace_files({path: text.rstrip("\n") + "\n" for path, text in texts.items()})
    return list(texts)
