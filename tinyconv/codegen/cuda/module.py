"""A whole program as one CUDA source, and the launches that run it."""

from __future__ import annotations

from dataclasses import dataclass

from tinyconv.codegen.cuda.kernel import FunctionWriter, block_threads, grid_size, shared_bytes
from tinyconv.codegen.cuda.preamble import preamble
from tinyconv.errors import CompilerError, LimitError
from tinyconv.ir.expr import Buffer
from tinyconv.ir.loops import For, Kernel, Module
from tinyconv.ir.sizes import can_prove, largest, size_hint
from tinyconv.ir.tables import Listed
from tinyconv.ir.target import MOST_BLOCKS


@dataclass(frozen=True)
class Launch:
    """Grids and blocks have one axis, since only that one can be long."""

    function: str
    blocks: int
    threads: int
    arguments: tuple[str, ...]  # slots of the module; any status word comes after them
    call: int  # the number of the call that it is part of
    shared_bytes: int = 0
    sizes: tuple[int, ...] = ()  # the last parameters


@dataclass(frozen=True)
class Source:
    text: str
    launches: tuple[Launch, ...]
    magnitude: int = 0  # of the integers that depend on open sizes, which have 32 bits


def _block_loops(kernel: Kernel) -> dict[str, For]:
    """Each is a function of its own."""
    loops = {}
    for number, loop in enumerate(kernel.body):
        if not isinstance(loop, For) or loop.kind != "block":
            raise CompilerError(f"{kernel.name} has work outside a loop over blocks")
        if can_prove(grid_size(loop) > MOST_BLOCKS):
            raise LimitError(f"{kernel.name} needs more than {MOST_BLOCKS} blocks; split the input")
        loops[kernel.name + f"_{number}" * (len(kernel.body) > 1)] = loop
    return loops


def _constants(module: Module, kernel: Kernel) -> set[Buffer]:
    """The parameters that are weights in every call."""
    calls = [call for call in module.calls if call.kernel == kernel.name]
    return {
        buffer
        for position, buffer in enumerate(kernel.parameters)
        if all(module.slots[call.arguments[position]].space == "weights" for call in calls)
    }


def emit_source(module: Module, checked: bool = False) -> Source:
    """Checked code reports the number of a kernel that leaves a buffer, counting from 1."""
    tables: dict[Listed, str] = {}
    loops = {kernel.name: _block_loops(kernel) for kernel in module.kernels}
    functions, magnitudes = [], {0}
    sizes = {kernel.name: tuple(s.size for s in kernel.sizes) for kernel in module.kernels}
    for number, kernel in enumerate(module.kernels, 1):
        for name, loop in loops[kernel.name].items():
            writer = FunctionWriter(tables, number if checked else None, module.checks_indices)
            note = f"// {size_hint(grid_size(loop))} blocks"
            text = writer.function(name, kernel, _constants(module, kernel), loop)
            functions.append(f"{note}\n{text}")
            magnitudes.update(writer.magnitudes, sizes[kernel.name], [grid_size(loop)])
    launches = (
        Launch(
            name,
            grid_size(loop),
            block_threads(loop),
            call.arguments,
            number,
            shared_bytes(loop),
            sizes[call.kernel],
        )
        for number, call in enumerate(module.calls)
        for name, loop in loops[call.kernel].items()
    )
    declarations = (
        f"static __device__ const long long {name}[] = {{{str(table.entries.tolist())[1:-1]}}};"
        for table, name in tables.items()
    )
    text = "\n\n".join([*preamble(module), *declarations, *functions]) + "\n"
    return Source(text, tuple(launches), largest(sorted(magnitudes, key=str)))
