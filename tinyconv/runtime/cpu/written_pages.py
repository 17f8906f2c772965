"""Asks Linux which pages have been written, so that a hash need not read the others again.

From 6.7 on, Linux lets a process write-protect its own pages through a userfaultfd. The first write
to one, by anybody, lifts that without a signal, and a scan of the page tables then shows it.

    span:  | ... | page | page | page | ... |
            hashed    scanned         hashed

The kernel sees only writes through this process's page tables. So memory that is shared or mapped
from a file is always hashed, and so is all memory in a process where a device may write to it.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import platform
import re
import struct
import sys
import threading
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from mmap import PAGESIZE
from pathlib import Path
from typing import NamedTuple

from tinyconv.runtime.cpu.hashing import SpanHasher

LEAST_RANGE_BYTES = 1 << 16  # Fewer are hashed as quickly as they are scanned.
LEAST_BYTES = 1 << 21  # in all, or else nothing is protected
# Pages are protected once hashing them has cost as much as that will: so many times their size for
# the faults of later writes, and so many bytes for reading the process's maps.
CALM_CALLS = 16
CALM_BYTES = 1 << 28
MOST_PLACES = 256  # that one hasher remembers. A further one takes the place of the oldest.

# These are from linux/userfaultfd.h and linux/fs.h.
USERFAULTFD = {"x86_64": 323, "aarch64": 282}
UFFD_USER_MODE_ONLY = 1
UFFD_API, UFFD_FEATURE_WP_UNPOPULATED, UFFD_FEATURE_WP_ASYNC = 0xAA, 1 << 13, 1 << 15
UFFDIO_API, UFFDIO_REGISTER, UFFDIO_WRITEPROTECT = 0xC018AA3F, 0xC020AA00, 0xC018AA06
UFFDIO_REGISTER_MODE_WP, UFFDIO_WRITEPROTECT_MODE_WP = 2, 1
PAGEMAP_SCAN = 0xC0606610
PAGE_IS_WPALLOWED, PAGE_IS_WRITTEN, PAGE_IS_PRESENT = 1, 2, 8

PageRange = tuple[int, int]  # the address of its first page, and that after its last

# This one keeps the GIL, which a busy thread would not give back for milliseconds each time.
_quick_ioctl = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_ulong, ctypes.c_void_p)(
    ("ioctl", ctypes.CDLL(None))
)


def _words(*words: int) -> bytearray:
    return bytearray(struct.pack(f"{len(words)}Q", *words))


def _status(field: str) -> int:
    """Returns a number from the process's status, or 0 if it has none."""
    found = re.search(rf"^{field}:\s*(\d+)".encode(), Path("/proc/self/status").read_bytes(), re.M)
    return int(found[1]) if found else 0


def _private_memory() -> list[PageRange]:
    """Returns the ranges of memory that nothing can write to but through this process's tables."""
    if _status("VmPin"):  # The kernel or a device writes to pinned pages directly.
        return []
    ranges: list[PageRange] = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        bounds, permissions, _, _, inode, *path = line.split()
        if path and re.match(rb"/dev/(?!shm/|zero)", path[0]):  # A driver need not count its pins.
            return []
        if inode == b"0" and permissions == b"rw-p":
            start, end = (int(bound, 16) for bound in bounds.split(b"-"))
            if ranges and ranges[-1][1] == start:
                start, _ = ranges.pop()
            ranges.append((start, end))
    return ranges


class _PageScan:
    """Asks whether all the pages of some ranges are still there, and still protected."""

    def __init__(self, pagemap: int, ranges: Sequence[PageRange]) -> None:
        self._ask = partial(_quick_ioctl, pagemap, PAGEMAP_SCAN)
        # Each answer is the first run of such pages and a zero. It must be the whole range.
        self._expected = array("Q", [word for bounds in ranges for word in (*bounds, 0)])
        self._answers = array("Q", [0] * len(self._expected))
        wanted = PAGE_IS_WPALLOWED | PAGE_IS_PRESENT | PAGE_IS_WRITTEN  # The last is inverted.
        self._questions: list[ctypes.Array[ctypes.c_uint64]] = []
        for number, (start, end) in enumerate(ranges):
            answer = self._answers.buffer_info()[0] + 24 * number
            question = _words(96, 0, start, end, 0, answer, 1, 0, PAGE_IS_WRITTEN, wanted, 0, 0)
            self._questions.append((ctypes.c_uint64 * 12).from_buffer(question))

    def is_clean(self) -> bool:
        return set(map(self._ask, self._questions)) == {1} and self._answers == self._expected


class _PageProtector:
    """Protects pages for a whole process.

    To protect a page again hides its earlier writes from anybody else who watches it. So that
    starts a new epoch, and a scan counts only within the one in which its pages were last read.
    """

    def __init__(self, faults: int, pagemap: int) -> None:
        self._faults, self._pagemap = faults, pagemap
        self._lock = threading.Lock()
        self._epoch = 0

    def protect(self, ranges: Sequence[PageRange]) -> tuple[_PageScan, int]:
        """Returns a scan for the ranges, and the epoch from which on it sees every write."""
        scan = _PageScan(self._pagemap, ranges)
        with self._lock:
            if not scan.is_clean():
                self._epoch += 1
                for start, end in ranges:
                    registration = _words(start, end - start, UFFDIO_REGISTER_MODE_WP, 0)
                    fcntl.ioctl(self._faults, UFFDIO_REGISTER, registration)
                    protection = _words(start, end - start, UFFDIO_WRITEPROTECT_MODE_WP)
                    fcntl.ioctl(self._faults, UFFDIO_WRITEPROTECT, protection)
            return scan, self._epoch

    def is_unwritten(self, scan: _PageScan, epoch: int) -> bool:
        with self._lock:
            return epoch == self._epoch and scan.is_clean()


@lru_cache(1)
def _protector(process: int) -> _PageProtector | None:
    """Returns None if the system offers no such thing. A forked child needs one of its own."""
    number = USERFAULTFD.get(platform.machine())
    if sys.platform != "linux" or not number:
        return None
    with suppress(OSError):
        if _status("Seccomp"):  # A filter may answer an unusual call by ending the process.
            return None
        faults = ctypes.CDLL(None).syscall(number, os.O_CLOEXEC | UFFD_USER_MODE_ONLY)
        if faults >= 0:
            features = UFFD_FEATURE_WP_ASYNC | UFFD_FEATURE_WP_UNPOPULATED
            try:
                fcntl.ioctl(faults, UFFDIO_API, _words(UFFD_API, features, 0))
                return _PageProtector(faults, os.open("/proc/self/pagemap", os.O_RDONLY))
            except OSError:
                os.close(faults)
    return None


os.register_at_fork(after_in_child=_protector.cache_clear)  # A child may get an ancestor's number.


class _PageWatch(NamedTuple):
    """Tells whether some spans have changed, and reads only what lies outside their whole pages."""

    protector: _PageProtector
    scan: _PageScan
    epoch: int
    rest: SpanHasher
    rest_addresses: Sequence[int]
    rest_digest: bytearray

    def holds(self, threads: int) -> bool:
        return (
            self.protector is _protector(os.getpid())
            and self.protector.is_unwritten(self.scan, self.epoch)
            and self.rest.digest(self.rest_addresses, threads) == self.rest_digest
        )


def _watch(addresses: Sequence[int], sizes: Sequence[int], threads: int) -> _PageWatch | None:
    """Starts to watch the spans, unless too little of them can be."""
    if not (protector := _protector(os.getpid())):
        return None
    private, ranges, rest = _private_memory(), [], []
    for address, size in zip(addresses, sizes, strict=True):
        start, end = address + -address % PAGESIZE, (address + size) // PAGESIZE * PAGESIZE
        is_large = end - start >= LEAST_RANGE_BYTES
        if is_large and any(low <= start and end <= high for low, high in private):
            ranges.append((start, end))
            rest += [(address, start - address), (end, address + size - end)]
        else:
            rest.append((address, size))
    if sum(end - start for start, end in ranges) < LEAST_BYTES:
        return None
    scan, epoch = protector.protect(ranges)
    rest_addresses, rest_sizes = zip(*rest, strict=True)
    hasher = SpanHasher(rest_sizes)
    digest = hasher.digest(rest_addresses, threads)
    return _PageWatch(protector, scan, epoch, hasher, rest_addresses, digest)


@dataclass
class _LastDigest:
    """Holds what was last found at some addresses."""

    digest: bytearray
    calm_calls: int = 0  # how often it has been found again by hashing
    watch: _PageWatch | None = None


class WatchingHasher:
    """Gives the digests of a `SpanHasher`, but stops reading spans that stay the same."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes, self._hasher = sizes, SpanHasher(sizes)
        self._is_large = sum(sizes) >= LEAST_BYTES
        self._patience = max(CALM_CALLS, CALM_BYTES // max(sum(sizes), 1))
        self._last: dict[tuple[int, ...], _LastDigest] = {}
        self._lock = threading.Lock()

    def digest(self, addresses: Iterable[int], threads: int) -> bytearray:
        """Returns the digest of the spans at these addresses. The caller must not change it."""
        if not self._is_large:
            return self._hasher.digest(addresses, threads)
        last = self._last.get(addresses := tuple(addresses))
        if last and last.watch and last.watch.holds(threads):
            return last.digest

        watch = None
        if last and last.calm_calls + 1 == self._patience:
            with suppress(OSError):
                watch = _watch(addresses, self._sizes, threads)
        found = _LastDigest(self._hasher.digest(addresses, threads))
        if watch and watch.holds(threads):  # So the digest is of the very bytes that it watches.
            found.watch = watch
        elif last and last.digest == found.digest:
            found.calm_calls = last.calm_calls + 1
        with self._lock:
            self._last[addresses] = found
            if len(self._last) > MOST_PLACES:
                del self._last[next(iter(self._last))]
        return found.digest
