"""Writes a whole program as one CUDA source, and lists the launches that run it.

Each outermost loop of a kernel becomes a function of its own, since blocks can wait for each other
only between launches. runtime/cuda compiles the source for a device or for the emulator.
"""

from __future__ import annotations

from dataclasses import dataclass

from tinyconv.codegen.cuda.grid import block_threads, grid_size, shared_bytes
from tinyconv.codegen.cuda.kernel import FunctionWriter
from tinyconv.codegen.cuda.preamble import preamble
from tinyconv.errors import CompilerError, LimitError
from tinyconv.ir.expr import Buffer
from tinyconv.ir.loops import For, Kernel
from tinyconv.ir.module import Module
from tinyconv.ir.sizes import can_prove, largest, size_hint
from tinyconv.ir.tables import Listed
from tinyconv.ir.target import MOST_BLOCKS


@dataclass(frozen=True)
class Launch:
    """Describes one launch. Grids and blocks use only their x axis, which alone can be long."""

    function: str
    blocks: int
    threads: int
    arguments: tuple[str, ...]  # slots of the module; any status word comes after them
    call: int  # the number of the call that it is part of
    shared_bytes: int = 0
    sizes: tuple[int, ...] = ()  # the dynamic sizes, which are its last parameters
    magnitude: int = 0  # bounds the integers that depend on dynamic sizes, and must fit an int


@dataclass(frozen=True)
class Source:
    """Holds a program's CUDA C, and the launches of each of its calls in order."""

    text: str
    launches: tuple[Launch, ...]


def _block_loops(kernel: Kernel) -> dict[str, For]:
    """Returns a kernel's outermost loops, by the names of their functions."""
    loops = {}
    for number, loop in enumerate(kernel.body):
        if not isinstance(loop, For) or loop.kind != "block":
            raise CompilerError(f"{kernel.name} has work outside a loop over blocks")
        if can_prove(grid_size(loop) > MOST_BLOCKS):
            raise LimitError(f"{kernel.name} needs more than {MOST_BLOCKS} blocks; split the input")
        name = f"{kernel.name}_{number}" if len(kernel.body) > 1 else kernel.name
        loops[name] = loop
    return loops


def _weights(module: Module, kernel: Kernel) -> set[Buffer]:
    """Returns the kernel's parameters that are weights in every call of it."""
    calls = module.calls_of(kernel)
    return {
        buffer
        for position, buffer in enumerate(kernel.parameters)
        if all(module.slots[call.arguments[position]].space == "weights" for call in calls)
    }


def _table_definition(name: str, table: Listed) -> str:
    entries = str(table.entries.tolist()).strip("[]")
    return f"static __device__ const long long {name}[] = {{{entries}}};"


def emit_source(module: Module, checked: bool = False) -> Source:
    """Writes a scheduled module as CUDA C.

    In `checked` code, a kernel that leaves a buffer writes its number to the status word. The first
    kernel's is 1.
    """
    loops = {kernel.name: _block_loops(kernel) for kernel in module.kernels}
    sizes = {kernel.name: tuple(s.size for s in kernel.sizes) for kernel in module.kernels}

    tables: dict[Listed, str] = {}
    functions = []
    magnitudes = {}
    for number, kernel in enumerate(module.kernels, 1):
        for name, loop in loops[kernel.name].items():
            writer = FunctionWriter(tables, number if checked else None, module.checks_indices)
            text = writer.function(name, kernel, _weights(module, kernel), loop)
            functions.append(f"// {size_hint(grid_size(loop))} blocks\n{text}")
            bounds = {0, *writer.magnitudes, *sizes[kernel.name], grid_size(loop)}
            # Sorting makes the expression the same in every process.
            magnitudes[name] = largest(sorted(bounds, key=str))

    launches = tuple(
        Launch(
            function=name,
            blocks=grid_size(loop),
            threads=block_threads(loop),
            arguments=call.arguments,
            call=number,
            shared_bytes=shared_bytes(loop),
            sizes=sizes[call.kernel],
            magnitude=magnitudes[name],
        )
        for number, call in enumerate(module.calls)
        for name, loop in loops[call.kernel].items()
    )
    definitions = [_table_definition(name, table) for table, name in tables.items()]
    text = "\n\n".join([*preamble(module), *definitions, *functions]) + "\n"
    return Source(text, launches)
