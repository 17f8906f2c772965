"""`Program.save`, which writes a program's file. `loading.py` reads it, and docs/files.md has more.

The file holds the graph and the options, which every later release can compile again. Beside those
it holds the signature and the code, which only this release reads. The code's weights are the
graph's own arrays, so the file has each once.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, BinaryIO

from tinyconv.archive import ArrayTable, write_archive
from tinyconv.cache import compiler_digest
from tinyconv.compiler.core import Compiled
from tinyconv.compiler.options import Options
from tinyconv.compiler.streams import is_signal_model
from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.files import FilePath, replacing
from tinyconv.frontends.graph_files import encode_graph
from tinyconv.frontends.structure import encode_structure
from tinyconv.ir.encoding import encode
from tinyconv.ir.target import Cpu
from tinyconv.runtime.cpu.object_compiler import ObjectCompiler
from tinyconv.runtime.cpu.weights import stored_weights

if TYPE_CHECKING:
    from tinyconv.program import Program


def save(program: Program, path: FilePath, further_archs: Sequence[str]) -> None:
    """Writes a program, and the same for further processors, with the streams that it may need."""
    if program.late_passes:
        raise UnsupportedError("a program with passes after a built-in stage cannot be saved")
    graph = program.graph_after_user_passes
    programs = {program.target: program}
    for arch in further_archs:
        other = type(program)(graph, replace(program.options, arch=arch))
        if (target := other.options.resolve().target) not in programs:
            programs[target] = other

    axes = list(program.chunk_programs)
    for each in programs.values():
        for axis in axes:
            each.stream(axis)
        if is_signal_model(program):
            with suppress(GraphError, UnsupportedError):  # Then `load` cannot stream it either.
                each.stream()
    with replacing(path) as (file,):
        write_programs(file, list(programs.values()))


def write_programs(file: BinaryIO, programs: Sequence[Program]) -> None:
    """Writes the file of a graph that has been compiled for one processor or several."""
    first, arrays = programs[0], ArrayTable()
    content = {
        "graph": encode_graph(first.graph_after_user_passes, arrays),
        "options": encode(asdict(_plain(first.options)), arrays),
        "archs": [str(each.options.arch) for each in programs if each.options.arch is not None],
        "release": compiler_digest(),
        "signature": encode(first.signature._replace(structure=None), arrays),
        "structure": encode_structure(first.structure, arrays),
        "code": [_variant(program, arrays) for program in programs],
    }
    write_archive(file, content, arrays)


def _plain(options: Options) -> Options:
    """Turns whatever stood for a string or an integer, such as a NumPy scalar, into one."""
    return replace(
        options,
        target=str(options.target),
        arch=None if options.arch is None else str(options.arch),
        threads=None if options.threads is None else int(options.threads),
        layout=str(options.layout),
        typical=options.typical and {str(name): int(n) for name, n in options.typical.items()},
    )


def _variant(program: Program, arrays: ArrayTable) -> dict[str, Any]:
    """Encodes the code for one processor: that of a call, and that of each stream."""
    streams: dict[int, dict[str, Any]] = {}
    for requested, chunked in program.chunk_programs.items():
        if id(chunked) not in streams:
            streams[id(chunked)] = {
                "requested": [],
                "axis": chunked.axis,
                "queues": chunked.queues,
                "latency": chunked.latency(),
                **_code(chunked.program, arrays),
            }
        streams[id(chunked)]["requested"].append(requested)
    return {
        "arch": _plain(program.options).arch,
        "target": encode(program.target, arrays),
        "call": _code(program, arrays),
        "streams": list(streams.values()),
    }


def _code(program: Compiled, arrays: ArrayTable) -> dict[str, Any]:
    """Encodes what a back end needs. A CPU's weights are apart, since the cache may stand in."""
    target, (outline, code) = program.target, program.compilation.generated
    if isinstance(target, Cpu):
        code = code or ObjectCompiler(target, program.checked).finish(program.module)
        weights = stored_weights(outline, target)
        return {"code": encode(code, arrays), "weights": encode(weights, arrays)}
    from tinyconv.runtime.cuda import backend, nvrtc  # loads torch

    assert isinstance(program.backend, backend.CudaBackend)
    has_cubin = nvrtc.is_available() and not program.options.emulate
    return {"code": encode((outline, code, program.backend.cubin if has_cubin else None), arrays)}
