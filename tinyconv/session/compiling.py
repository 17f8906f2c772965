"""The part of a session that needs the compiler, and so runs only if the cache has no program."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from tinyconv.archive import Archive
from tinyconv.cache import keep_file, recall_file
from tinyconv.compiler.compiling import compile_graph
from tinyconv.compiler.inputs import real_input
from tinyconv.compiler.options import Options
from tinyconv.compiler.shape_function import ShapeFunction, read_sizes
from tinyconv.errors import FormatError
from tinyconv.frontends.builder.graph import Graph
from tinyconv.ir.ops import Constant
from tinyconv.program import Program
from tinyconv.program.loading import keep_prepacked
from tinyconv.program.saving import write_programs


def compile_for_call(graph: Graph, options: Options, inputs: Sequence[Any]) -> Program:
    """Compiles a graph, with the dynamic sizes of any inputs as its size hints."""
    if inputs:
        shapes = [tuple(x.shape) for x in map(real_input, inputs, graph.inputs)]
        sizes = read_sizes(graph.inputs, shapes)
        # The plan outlasts the process, so neither a refused call nor an empty axis may decide it.
        hints = {name: size for name, size in sizes.items() if size}
        ShapeFunction(graph, hints).check(sizes)
        options = replace(options, typical=hints)
    compilation = compile_graph(graph, options)
    return Program(graph, compilation.options, compilation)


def keep_program(key: str, program: Program) -> None:
    """Puts a program's file in the cache, and its prepacked weights beside that."""
    nodes = program.graph.network.nodes
    size = sum(node.type.bytes for node in nodes if isinstance(node.op, Constant))
    keep_file(key, size, partial(write_programs, programs=[program]))
    if path := recall_file(key):
        with suppress(OSError, FormatError):
            keep_prepacked(Archive(path), program)
