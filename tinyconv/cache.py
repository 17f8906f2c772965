"""The disk cache of whole programs, of machine code, of weights and of the planner's choices.

An entry is one file, named by a hash of its key and of the compiler's own source, and holds its
bytes and then a checksum. Whatever goes wrong with the folder or an entry is only a miss.
"""

from __future__ import annotations

import hashlib
import mmap
import os
import pickle
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, lru_cache, wraps
from pathlib import Path
from typing import Any, BinaryIO, ParamSpec, TypeVar, cast

from tinyconv.errors import GraphError
from tinyconv.files import DRAFT, replacing

DEFAULT_MEGABYTES = 4096
# Small entries are many, so they are spread over shards: subfolders with equal shares of their
# bytes. Trimming after a write then lists only one. Large entries share the rest in one subfolder.
SHARDS = 64
MOST_SHARDED_BYTES = 256 << 20
TRIMS_FOR_EACH_FILLING = 64  # So a shard overflows by about a 64th.
CHECKSUM_BYTES = 4
BLOCK = 4096  # the fewest bytes that a file takes on disk
SUFFIX = ".entry"
SOURCES = (".py", ".json", ".cuh", ".ll")  # the package's files that affect an entry
HELD_IN_MEMORY = 128  # results of each `remembered` function

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


def folder() -> Path:
    """Returns the cache's folder, which need not exist yet."""
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or usual, "tinyconv")
    return Path(os.path.expanduser(os.environ.get("TINYCONV_CACHE_DIR") or default))


def _most_bytes() -> int:
    """Returns the cache's size limit. 0 turns it off."""
    text = os.environ.get("TINYCONV_CACHE_MB", "").strip() or str(DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise GraphError(f"TINYCONV_CACHE_MB is {text!r}; give a whole number, or 0 for no cache")
    return int(text) << 20


def _source_files(package: str) -> Iterator[str]:
    for entry in sorted(os.scandir(package), key=lambda entry: entry.name):
        if entry.name.endswith(SOURCES):
            yield entry.path
        elif entry.is_dir() and entry.name != "__pycache__":
            yield from _source_files(entry.path)


@cache
def compiler_digest() -> str:
    """Returns a hash of tinyconv's source, so that any edit to it invalidates every entry."""
    digest = hashlib.sha256()
    for path in _source_files(os.path.dirname(__file__)):
        with open(path, "rb", buffering=0) as source:
            digest.update(source.readall() + b"\0")
    return digest.hexdigest()


def key_of(*parts: object) -> str:
    """Returns the key for a result that depends on `parts`.

    Each part's `repr` must show all of its content, as that of the IR's classes does.
    """
    return hashlib.sha256(repr((compiler_digest(), sys.version, parts)).encode()).hexdigest()


def _checksum(key: str, content: Any) -> bytes:
    """Returns a CRC, which finds damage in a model's weights twice as fast as SHA-256 would."""
    return zlib.crc32(content, zlib.crc32(key.encode())).to_bytes(CHECKSUM_BYTES)


def _content(key: str, stored: Any) -> memoryview | None:
    """Returns an entry's bytes without their checksum, or None if they are damaged."""
    content = memoryview(stored)[:-CHECKSUM_BYTES]
    return content if stored[-CHECKSUM_BYTES:] == _checksum(key, content) else None


def _trim(shard: Path, room: int) -> None:
    """Deletes the least recently used entries of a shard, until the rest fit in `room` bytes."""
    entries = []
    for entry in os.scandir(shard):
        if entry.name.endswith((SUFFIX, DRAFT)):  # A killed process can leave a draft.
            with suppress(OSError):  # Another process may be trimming too.
                status = entry.stat()
                entries.append((status.st_mtime, status.st_size, entry.path))
    for _, size, path in sorted(entries, reverse=True):
        room -= max(size, BLOCK)
        if room < 0:
            with suppress(OSError):
                os.unlink(path)


def _place(key: str, is_large: bool) -> tuple[Path, int]:
    """Returns an entry's path, and the bytes that the entries in that subfolder may take."""
    most = _most_bytes()
    sharded = min(most // 2, MOST_SHARDED_BYTES)
    if is_large:
        return Path(folder(), "large", key + SUFFIX), most - sharded
    return Path(folder(), f"shard{int(key, 16) % SHARDS:02}", key + SUFFIX), sharded // SHARDS


def _find(key: str, is_large: bool) -> Path | None:
    """Returns the path of an entry if it exists, and marks it as recently used."""
    path, room = _place(key, is_large)
    if not (room and os.path.exists(path)):
        return None
    with suppress(OSError):
        os.utime(path)
    return path


def _write(key: str, is_large: bool, size: int, write: Callable[[BinaryIO], object]) -> None:
    """Stores an entry of about `size` bytes, unless it is too large or cannot be written."""
    path, room = _place(key, is_large)
    if size < room:
        with suppress(OSError):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with replacing(path) as (file,):
                write(file)
            # Listing a full shard takes as long as many writes. The key picks those that do it.
            if is_large or int(key[:8], 16) % room < TRIMS_FOR_EACH_FILLING * max(size, BLOCK):
                _trim(path.parent, room)


def recall(key: str) -> bytes | None:
    """Returns the entry under a key from `key_of`, or None if there is none."""
    if path := _find(key, False) or _find(key, True):
        with suppress(OSError):
            content = _content(key, path.read_bytes())
            return None if content is None else bytes(content)
    return None


def recall_mapped(key: str) -> memoryview | None:
    """Does as `recall`, but gives read-only memory that processes share. It starts on a page.

    An entry is only ever replaced by renaming, so the memory never changes.
    """
    if path := _find(key, True) or _find(key, False):
        with suppress(OSError, ValueError), open(path, "rb") as file:  # An empty file has no map.
            return _content(key, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return None


def keep(key: str, content: bytes | memoryview) -> None:
    """Stores an entry, unless it is too large for the cache or cannot be written."""

    def write(file: BinaryIO) -> None:
        file.write(content)
        file.write(_checksum(key, content))

    size = len(content) + CHECKSUM_BYTES
    _, shard_room = _place(key, False)
    _write(key, size >= shard_room, size, write)


def has_room(size: int) -> bool:
    """Tells whether two large entries with so many bytes in all can be kept together."""
    return size + 2 * BLOCK <= _place("", True)[1]


def recall_file(key: str) -> Path | None:
    """Returns the path of what `keep_file` stored, or None."""
    return _find(key, True)


def keep_file(key: str, size: int, write: Callable[[BinaryIO], object]) -> None:
    """Stores a file of about `size` bytes as `write` makes it. It needs checksums of its own."""
    _write(key, True, size, write)


def fetch(key: str, make: Callable[[], bytes]) -> bytes:
    """Returns the entry under a key. If there is none, it stores and returns `make()`."""
    content = recall(key)
    if content is None:
        content = make()
        keep(key, content)
    return content


def remembered(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Memoises a pure function of IR, in memory and on disk. Its results must be picklable."""

    @lru_cache(HELD_IN_MEMORY)
    @wraps(function)
    def remember(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        key = key_of(function.__module__, function.__name__, args, kwargs)
        pickled = fetch(key, lambda: pickle.dumps(function(*args, **kwargs)))
        return cast(Returned, pickle.loads(pickled))

    return cast(Callable[Arguments, Returned], remember)
