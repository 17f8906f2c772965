"""The disk cache of whole programs, of machine code and of the planner's choices.

An entry is one file, named by a hash of its key and of the compiler's own source, and holds a
checksum and then its bytes. Whatever goes wrong with the folder or an entry is only a miss.
"""

from __future__ import annotations

import hashlib
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache, wraps
from pathlib import Path
from typing import ParamSpec, TypeVar, cast

from tinyconv.errors import GraphError
from tinyconv.files import DRAFT, replace_files

DEFAULT_MEGABYTES = 256
# Entries are spread over subfolders, each with an equal share of the size limit. Trimming after a
# write then lists only one of them.
SHARDS = 64
CHECKSUM_BYTES = 32
BLOCK = 4096  # the fewest bytes that a file takes on disk
SUFFIX = ".entry"
SOURCES = (".py", ".json", ".cuh")  # the package's files that affect an entry
HELD_IN_MEMORY = 128  # results of each `remembered` function

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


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


@cache
def compiler_digest() -> str:
    """Returns a hash of tinyconv's source, so that any edit to it invalidates every entry."""
    sources = sorted(p for p in Path(__file__).parent.rglob("*") if p.suffix in SOURCES)
    return hashlib.sha256(b"\0".join(map(Path.read_bytes, sources))).hexdigest()


def key_of(*parts: object) -> str:
    """Returns the key for a result that depends on `parts`.

    Each part's `repr` must show all of its content, as that of the IR's classes does.
    """
    return hashlib.sha256(repr((compiler_digest(), sys.version, parts)).encode()).hexdigest()


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _read(path: Path, key: str) -> bytes | None:
    """Returns an entry's content, or None if it is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)  # This marks it as recently used.
    checksum, content = stored[:CHECKSUM_BYTES], stored[CHECKSUM_BYTES:]
    return content if checksum == _checksum(key, content) else None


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


def _path_of(key: str) -> Path:
    return folder() / f"shard{int(key, 16) % SHARDS:02}" / (key + SUFFIX)


def recall(key: str) -> bytes | None:
    """Returns the entry under a key from `key_of`, or None if there is none."""
    return _read(_path_of(key), key) if _most_bytes() else None


def keep(key: str, content: bytes) -> None:
    """Stores an entry, unless it is larger than a shard or cannot be written."""
    stored = _checksum(key, content) + content
    room = _most_bytes() // SHARDS
    if len(stored) <= room:
        with suppress(OSError):
            path = _path_of(key)
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            replace_files({path: stored})
            _trim(path.parent, room)


def fetch(key: str, make: Callable[[], bytes]) -> bytes:
    """Returns the entry under a key. If there is none, it stores and returns `make()`."""
    content = recall(key)
    if content is None:
        content = make()
        keep(key, content)
    return content


def remembered(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Memoises a pure function of IR, in memory and on disk. Its results must be picklable."""

    @lru_cache(HELD_IN_MEMORY)
    @wraps(function)
    def remember(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        key = key_of(function.__module__, function.__name__, args, kwargs)
        pickled = fetch(key, lambda: pickle.dumps(function(*args, **kwargs)))
        return cast(Result, pickle.loads(pickled))

    return cast(Callable[Arguments, Result], remember)
