"""Hashes memory as fast as the thread pool can read it, to tell later whether it has changed.

The hash is NH, from UMAC (Black et al., 1999). For 32-bit words `m` and a random key `k`, it is

    the sum over i of (m[2i] + k[2i] mod 2**32) * (m[2i+1] + k[2i+1] mod 2**32), mod 2**64.

A span of memory is read as four lanes side by side, since a thread gets more from memory when it
reads several places. A block takes up to 8 KiB of each, and a task of the pool several blocks:

    span:  | lane 0     | lane 1     | lane 2     | lane 3     | rest |
    block:  0   1   2    0   1   2    0   1   2    0   1   2    2

Each of those stretches is hashed twice, the second time with the key shifted, and a digest keeps
every sum. So any two different contents, however alike, have the same digest with a probability of
at most 2**-64. The chance is over the key, which each process draws afresh.
"""

from __future__ import annotations

import ctypes
import os
import struct
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from ctypes import CFUNCTYPE, c_int64, c_void_p
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from tinyconv.runtime.cpu.host import host_cpu
from tinyconv.runtime.cpu.jit import cached_object_code, link
from tinyconv.runtime.cpu.native import load_runtime
from tinyconv.runtime.cpu.runtime_code import runtime_code

LANES = 4
STEP_BYTES = 32  # of each lane
STRETCH_BYTES = 8192  # The key is as long, and must stay in the first level of the cache.
DIGEST_BYTES = LANES * 2 * 8  # of a block
TASK_BYTES = 1 << 18
BLOCK_OVERHEAD = 2048  # A block takes as long as this many more bytes.

# It has a step for the rest, one for the shift, and room to start on a cache line.
_KEY = array("B", os.urandom(STRETCH_BYTES + 2 * STEP_BYTES + 64))
_KEY_ADDRESS = (_KEY.buffer_info()[0] + 63) & -64
_pack_job = struct.Struct("5P").pack


class _HashBlock(NamedTuple):
    """Says which bytes one digest covers."""

    span: int
    offset: int  # in each lane
    stride: int  # from one lane to the next
    length: int  # in each lane
    rest: int  # the bytes after the last lane, if this block takes them


def _blocks(span: int, size: int) -> Iterator[_HashBlock]:
    """Yields the blocks of the span with this number, which has `size` bytes."""
    steps, rest = divmod(size, LANES * STEP_BYTES)
    stride, offset = steps * STEP_BYTES, 0
    while stride - offset > STRETCH_BYTES:
        yield _HashBlock(span, offset, stride, STRETCH_BYTES, 0)
        offset += STRETCH_BYTES
    yield _HashBlock(span, offset, stride, stride - offset, rest)


def _task_bounds(blocks: Sequence[_HashBlock]) -> list[int]:
    """Divides blocks into equal tasks. Returns where each starts, and where the last ends."""
    bounds, work = [], TASK_BYTES
    for number, block in enumerate(blocks):
        if work >= TASK_BYTES:
            bounds.append(number)
            work = 0
        work += LANES * block.length + BLOCK_OVERHEAD
    return [*bounds, len(blocks)]


def hashing_source() -> str:
    """Returns hashing.ll, with the paragraphs that are about one lane repeated for each."""
    text = Path(__file__).with_name("hashing.ll").read_text(encoding="utf-8")
    paragraphs = []
    for paragraph in text.split("\n\n"):
        copies = LANES if "#" in paragraph else 1
        paragraphs += [paragraph.replace("#", str(lane)) for lane in range(copies)]
    return "\n\n".join(paragraphs)


@cache
def _native_hash() -> Callable[..., None]:
    """Returns `tinyconv_hash`, which it compiles and links on the first call."""
    library = link([cached_object_code(hashing_source(), host_cpu())], "tinyconv_hash")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # Its code stays for good.
    signature = CFUNCTYPE(None, c_void_p, c_void_p, c_int64)
    return signature(library.address("tinyconv_hash"))


class SpanHasher:
    """Hashes spans of memory that have these numbers of bytes, wherever a call says they lie."""

    def __init__(self, sizes: Sequence[int]) -> None:
        blocks = [block for span, size in enumerate(sizes) for block in _blocks(span, size)]
        self._blocks = array("q", chain.from_iterable(blocks))
        self._tasks = array("q", _task_bounds(blocks))
        self._tables = self._blocks.buffer_info()[0], self._tasks.buffer_info()[0], _KEY_ADDRESS
        self._pack_addresses = struct.Struct(f"{len(sizes)}P").pack
        self._hash = _native_hash()
        self._runtime = load_runtime(runtime_code(host_cpu()))

    def digest(self, addresses: Iterable[int], threads: int) -> bytearray:
        """Returns the digest of the spans at these addresses, whatever `threads` is."""
        digest = bytearray(self._tasks[-1] * DIGEST_BYTES)
        if digest:
            starts = array("B", self._pack_addresses(*addresses))
            result = ctypes.addressof(ctypes.c_char.from_buffer(digest))
            job = _pack_job(starts.buffer_info()[0], *self._tables, result)
            self._hash(self._runtime.team_pool(threads), job, len(self._tasks) - 1)
        return digest
