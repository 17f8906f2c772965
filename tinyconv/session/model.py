"""Turns a session's ONNX model into a program, and keeps that in the cache by the model's content.

The cache has three entries for a model: its description, the program's file, and the prepacked
weights. With those, a session imports neither onnx nor the compiler.
"""

from __future__ import annotations

import hashlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tinyconv.archive import Archive
from tinyconv.background import on_two_threads
from tinyconv.cache import keep, key_of, recall, recall_file
from tinyconv.compiler.options import Options
from tinyconv.compiler.progress import Progress
from tinyconv.errors import FormatError, GraphError, UnsupportedError
from tinyconv.forks import IMPORTING
from tinyconv.frontends import onnx_importer
from tinyconv.program import Program
from tinyconv.program.loading import program_in
from tinyconv.runtime.cpu.host import host_cpu
from tinyconv.runtime.garbage import without_collections
from tinyconv.runtime.quotas import usable_cores

if TYPE_CHECKING:
    from tinyconv.frontends.builder.graph import Graph

IMPORT_OPTIONS = ("shapes", "inputs", "outputs", "values", "converters")
PIECE = 1 << 20  # A model is hashed in pieces of so many bytes.


class OnnxModel:
    """A model's description, and its program once there is one."""

    def __init__(self, source: Any, options: Options) -> None:
        self.program: Program | None = None
        self._options = options
        self._locks: dict[int, threading.Lock] = {}  # by process, since a fork copies a held lock
        self._graph: Callable[[], Graph] | None = None  # until there is a program
        self._key: str | None = None  # of the program; None if the model's files are changing

        digest = _digest(source)
        described = recall(key_of("description", digest))
        if described:
            self.description: dict[str, Any] = json.loads(described)
            self._key = self._program_key(source, digest)
            self.program = _recall_program(self._key)
        if self.program:
            return
        with _compiling() as progress:
            progress.work = "importing the model"
            if described and self._is_dynamic and not self.description["data_files"]:
                self._import_later(source, digest)
            else:
                self._import(source, digest)
            if not self._is_dynamic:
                self.compile_for(())

    @property
    def _is_dynamic(self) -> bool:
        sizes = (size for each in self.description["inputs"] for size in each["shape"])
        return not all(isinstance(size, int) for size in sizes)

    def _import(self, source: Any, digest: str) -> None:
        """Imports the model now, which refuses one that cannot run."""
        began, self._key = time.time(), None
        try:
            graph, self.description = onnx_importer().from_onnx_described(source)
        except (GraphError, UnsupportedError) as error:
            if any(f"{option}=" in str(error) for option in IMPORT_OPTIONS):
                error.args = (f"{error} (those options are tc.from_onnx's; a session has none)",)
            raise
        self._graph = lambda: graph
        # An entry must never hold a model under the key of what its files had before, or have now.
        if _digest(source) == digest:
            keep(key_of("description", digest), json.dumps(self.description).encode())
            key = self._program_key(source, digest)
            if all(path.stat().st_ctime <= began for path in self._data_files(source)):
                self._key = key

    def _import_later(self, source: Any, digest: str) -> None:
        """Keeps the bytes of a model that is known to import, since it may never be run."""
        content = Path(source).read_bytes() if _is_path(source) else bytes(source)
        if _digest(content) == digest:
            self._graph = lambda: onnx_importer().from_onnx_described(content)[0]
        else:
            self._import(content, _digest(content))

    def _data_files(self, source: Any) -> list[Path]:
        names = self.description["data_files"]
        if names and not _is_path(source):
            raise GraphError(f"{names[0]!r} holds some of the model's data; give the model's path")
        return [Path(source).parent / name for name in names]

    def _program_key(self, source: Any, digest: str) -> str:
        data = list(map(_digest, self._data_files(source)))
        threads = self._options.threads or usable_cores()
        return key_of("session", digest, data, self._options.target, threads, host_cpu())

    def compile_for(self, inputs: Sequence[Any]) -> Program:
        """Compiles the model, planned for the sizes of these inputs, unless a thread was sooner."""
        with self._locks.setdefault(os.getpid(), threading.Lock()), _compiling() as progress:
            if self.program is None:
                assert self._graph
                with IMPORTING:
                    from tinyconv.session import compiling

                program = compiling.compile_for_call(self._graph(), self._options, inputs)
                if self._key:
                    progress.work = "filling the cache"
                    compiling.keep_program(self._key, program)
                self.program, self._graph = program, None
        return self.program


@contextmanager
def _compiling() -> Iterator[Progress]:
    with Progress() as progress, without_collections():
        yield progress


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _digest(source: Any) -> str:
    """Returns a hash of the content of a file or of bytes."""
    if isinstance(source, bytes | bytearray | memoryview):
        content = memoryview(source).cast("B")
        return _hash_pieces(len(content), lambda start: content[start : start + PIECE])
    if not _is_path(source):
        raise GraphError(f"got {type(source).__name__}; give the path or the bytes of a model")
    try:
        with open(source, "rb") as file:
            return _hash_pieces(file.seek(0, os.SEEK_END), partial(os.pread, file.fileno(), PIECE))
    except OSError as error:
        raise GraphError(f"cannot read {os.fspath(source)!r}: {error}") from None


def _hash_pieces(size: int, piece_at: Callable[[int], Any]) -> str:
    """Returns the SHA-256 of the pieces' SHA-256s, which lets two threads share the work."""

    def hash_piece(start: int) -> bytes:
        return hashlib.sha256(piece_at(start)).digest()

    digests = on_two_threads([partial(hash_piece, start) for start in range(0, size, PIECE)])
    return hashlib.sha256(b"".join(digests)).hexdigest()


class _CachedArchive(Archive):
    """A program's file in the cache. If a tool finds its weights damaged, it is deleted."""

    def array(self, number: int) -> Any:
        try:
            return super().array(number)
        except FormatError:
            with suppress(OSError):
                os.unlink(self.path)
            raise


def _recall_program(key: str) -> Program | None:
    if path := recall_file(key):
        with suppress(OSError, FormatError), without_collections():
            return program_in(_CachedArchive(path))
    return None
