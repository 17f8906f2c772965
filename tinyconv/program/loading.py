"""`tc.load`, which starts a program from its file. `saving.py` writes that.

If the file has code from this release that suits this machine, none of the compiler is imported:
the code is linked, and its weights are prepacked or mapped from the cache. The graph stays in the
file until a tool asks for it.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tinyconv.archive import Archive
from tinyconv.background import in_background
from tinyconv.cache import compiler_digest, has_room, keep, key_of, recall_mapped
from tinyconv.compiler.core import ChunkProgram, Compiled, FromFile
from tinyconv.compiler.options import Options
from tinyconv.errors import FormatError, TargetError
from tinyconv.files import FilePath
from tinyconv.forks import IMPORTING
from tinyconv.frontends.structure import decode_structure
from tinyconv.ir.dtypes import teach_numpy
from tinyconv.ir.encoding import decode, reading
from tinyconv.ir.target import Cpu, Target
from tinyconv.program import Program
from tinyconv.runtime.cpu.artefact import Artefact, MachineCode
from tinyconv.runtime.cpu.backend import CpuBackend
from tinyconv.runtime.cpu.executable import Executable
from tinyconv.runtime.cpu.host import is_runnable, resolve_cpu
from tinyconv.runtime.quotas import usable_cores

if TYPE_CHECKING:
    from tinyconv.compiler.compiling import Compilation
    from tinyconv.frontends.builder.graph import Graph
    from tinyconv.ir.evaluate import Array
    from tinyconv.runtime.backend import Backend

# The packages whose records a program's file may hold.
RECORDS = ("tinyconv.ir", "tinyconv.codegen", "tinyconv.runtime", "tinyconv.frontends.signature")
WORTH_SHARING = 1 << 18  # bytes; fewer are prepacked sooner than they are found in the cache


def load(path: FilePath) -> Program:
    """Returns the program that `Program.save` or `tinyconv compile` has written.

    The file holds machine code, so load only one that you trust. If that code does not suit this
    processor or this release, the graph is compiled again, with a warning.
    """
    archive = Archive(path)
    if not has_code(archive):
        raise FormatError(
            f"{archive.path!r} holds a graph and no code; use tc.compile(tc.load_graph(path))"
        )
    archive.verify()
    program = program_in(archive)
    if program is None:
        is_ours = archive.content.get("release") == compiler_digest()
        origin = "for another processor" if is_ours else "from another release"
        warnings.warn(
            f"tinyconv: the code in {archive.path!r} is {origin}, so it is compiled again; "
            "save the program here to start at once",
            stacklevel=2,
        )
        program = Program(_read_graph(archive), _for_this_machine(_options_in(archive)))
        _ = program.backend
    with reading(archive):
        program.saved_archs = tuple(archive.content["archs"])
    return program


def has_code(archive: Archive) -> bool:
    """Tells a program's file from a graph's, in any release."""
    return "options" in archive.content


def program_in(archive: Archive) -> Program | None:
    """Returns a file's program, or None unless it has code that this process can use.

    Only the parts that are read are verified.
    """
    if archive.content.get("release") != compiler_digest():
        return None
    options = _options_in(archive)
    with reading(archive):
        variants = [(decode(each["target"], archive), each) for each in archive.content["code"]]
        suitable = [(target, each) for target, each in variants if _suits(target, options)]
        if not suitable:
            return None
        target, variant = max(suitable, key=lambda pair: _merit(pair[0]))
        options = replace(options, arch=variant["arch"])
        signature = decode(archive.content["signature"], archive, RECORDS)._replace(
            structure=decode_structure(archive.content["structure"], archive)
        )
        call = variant["call"]
        streams = [
            (each, each["requested"], each["axis"], int(each["queues"]), int(each["latency"]))
            for each in variant["streams"]
        ]

    read_graph = cache(partial(_read_graph, archive))
    load_backend = cache(partial(_backend, archive, call, target, options))
    recompile = partial(_recompile, read_graph, options, load_backend)
    whole = FromFile(signature, load_backend, read_graph, recompile)
    program = Program(whole, options)
    _ = program.backend
    for stored, requested, axis, queues, latency in streams:  # Each is loaded when it is asked for.
        load_backend = cache(partial(_backend, archive, stored, target, options))
        recompile = partial(_recompile_chunk, whole, options, requested[0], load_backend)
        compiled = Compiled(FromFile(signature, load_backend, read_graph, recompile), options)
        chunked = ChunkProgram(compiled, axis, queues, partial(int, latency))
        program.chunk_programs.update(dict.fromkeys(requested, chunked))
    return program


def _options_in(archive: Archive) -> Options:
    with reading(archive):
        return Options.from_stored(decode(archive.content["options"], archive))


def _suits(target: Target, options: Options) -> bool:
    """Tells whether code for a target is of use here. Without a GPU, one for any GPU is as good."""
    if isinstance(target, Cpu):
        return is_runnable(target)
    from tinyconv.runtime.cuda.backend import device_capability  # loads torch

    return options.emulate or device_capability() in (None, target.capability)


def _merit(target: Target) -> tuple[int, ...]:
    """Ranks the code for several processors, all of which suit this one."""
    if isinstance(target, Cpu):
        return target.vector_bytes, len(target.dots), target.features.count("+")
    return ()


def _for_this_machine(options: Options) -> Options:
    """Drops an `arch` whose code could not run here."""
    try:
        is_cpu = str(options.target).strip().lower() == "cpu"
        target = resolve_cpu(options.arch, 1) if is_cpu else options.resolve().target
        if _suits(target, options):
            return options
    except TargetError:  # A later release may have dropped the name.
        pass
    return replace(options, arch=None)


def _backend(archive: Archive, stored: Any, target: Target, options: Options) -> Backend:
    """Loads the code of a call or of a stream."""
    with reading(archive):
        code = decode(stored["code"], archive, RECORDS)
    if not isinstance(target, Cpu):
        from tinyconv.runtime.cuda.backend import CudaBackend

        outline, source, cubin = code
        return CudaBackend(outline, target, options.checked, options.emulate, source, cubin)
    # Code for several threads runs on any number. Code for one has no parallel loops.
    threads = usable_cores() if options.threads is None and target.threads > 1 else target.threads
    weights = _shared_weights(archive, stored["weights"], code, threads)
    with reading(archive):  # It names a missing package for a dtype.
        for dtype in code.dtypes:
            teach_numpy(dtype)
    return CpuBackend(target, options.checked, Executable(code, weights, threads))


def _shared_weights(
    archive: Archive, stored: Any, code: MachineCode, threads: int
) -> Callable[[], Array]:
    """Returns a function that gives the prepacked weights.

    Processes share them as one file of the cache, if it has room.
    """

    def prepack() -> Array:
        return Artefact(code, decode(stored, archive, RECORDS)).prepacked(threads)

    if not _is_shared(archive, code):
        return prepack
    key = _weights_key(archive, stored)
    recalled = in_background(partial(recall_mapped, key))  # It is verified while code is linked.

    def share() -> Array:
        if (mapped := recalled()) is None:
            private = prepack()
            keep(key, private.data)
            if (mapped := recall_mapped(key)) is None:
                return private
        return np.frombuffer(mapped, np.uint8)

    return share


def keep_prepacked(archive: Archive, program: Program) -> None:
    """Spares the first `program_in` the prepacking, given the one program that is in the file."""
    if isinstance(backend := program.backend, CpuBackend):
        executable, stored = backend.executable, archive.content["code"][0]["call"]["weights"]
        if _is_shared(archive, executable.code):
            keep(_weights_key(archive, stored), executable.weights.data)


def _is_shared(archive: Archive, code: MachineCode) -> bool:
    """Tells whether prepacked weights go in the cache. They must not push a session's file out."""
    return code.weight_bytes >= WORTH_SHARING and has_room(code.weight_bytes + archive.size)


def _weights_key(archive: Archive, stored: Any) -> str:
    """Returns the cache's key for the prepacked form of the weights that `stored` encodes."""
    return key_of("prepacked", archive.digest, stored)


# The rest needs the compiler.


def _read_graph(archive: Archive) -> Graph:
    with IMPORTING:
        from tinyconv.frontends.builder.graph import decode_graph

    return decode_graph(archive)


def _recompile(
    read_graph: Callable[[], Graph], options: Options, backend: Callable[[], Backend]
) -> Compilation:
    with IMPORTING:
        from tinyconv.compiler.compiling import compile_prepared, prepare

    return compile_prepared(prepare(read_graph(), options, (), {}, {}), backend())


def _recompile_chunk(
    whole: FromFile, options: Options, requested: str | None, backend: Callable[[], Backend]
) -> Compilation:
    with IMPORTING:
        from tinyconv.compiler.streams import chunk_program, time_axis

    program = Compiled(whole, options)
    return chunk_program(program, time_axis(program, requested), backend()).program.compilation
