"""A hasher that has stopped reading still sees every write, and wherever it cannot, it reads."""

import ctypes
import mmap
import os
import threading

import numpy as np
import pytest

from tinyconv.runtime.cpu import written_pages
from tinyconv.runtime.cpu.hashing import SpanHasher
from tinyconv.runtime.cpu.written_pages import WatchingHasher

PAGE = mmap.PAGESIZE
SIZE = 40 * PAGE
MAP_FIXED = 0x10
libc = ctypes.CDLL(None)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    for name in ("LEAST_BYTES", "CALM_BYTES", "CALM_CALLS"):
        monkeypatch.setattr(written_pages, name, 2)


@pytest.fixture
def kernel_helps():
    if not (written_pages._protector(os.getpid()) and written_pages._private_memory()):
        pytest.skip("the system does not say which pages were written")


class Span:
    """Some random memory that starts and ends in the middle of a page, and a hasher of it."""

    def __init__(self, rng, memory=None):
        self.memory = memory or mmap.mmap(-1, SIZE, mmap.MAP_PRIVATE)
        whole = np.frombuffer(self.memory, np.uint8)
        whole[:] = rng.integers(1, 256, whole.size)
        self.bytes, self.page = whole[100:-100], whole.ctypes.data + 7 * PAGE
        self.hasher = WatchingHasher([self.bytes.size])

    def is_right(self, hasher=None):
        addresses = [self.bytes.ctypes.data]
        got = (hasher or self.hasher).digest(addresses, 1)
        return got == SpanHasher([self.bytes.size]).digest(addresses, 1)

    def settles(self, hasher=None):
        """Tells whether the hasher comes to read only the ends."""
        assert all(self.is_right(hasher) for _ in range(4))
        (last,) = (hasher or self.hasher)._last.values()
        return bool(last.watch and last.watch.holds(1))


def in_thread(span):
    thread = threading.Thread(target=span.bytes[9 * PAGE :][:1].fill, args=[0])
    thread.start()
    thread.join()


def by_the_kernel(span):
    reader, writer = os.pipe()
    os.write(writer, bytes(8))
    assert os.readv(reader, [span.bytes[5 * PAGE :][:8]]) == 8
    os.close(reader)
    os.close(writer)


def discarded(span, is_read=False):
    span.memory.madvise(mmap.MADV_DONTNEED, 7 * PAGE, PAGE)
    assert not is_read or span.memory[7 * PAGE] == 0


def mapped_anew(span):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE | MAP_FIXED
    libc.mmap(ctypes.c_void_p(span.page), PAGE, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)


def after_a_fork(span):
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    span.bytes[3 * PAGE] = 0


WRITES = {
    "first byte": lambda span: span.bytes[:1].fill(0),
    "last byte": lambda span: span.bytes[-1:].fill(0),
    "first whole page": lambda span: span.bytes[PAGE - 100 :][:1].fill(0),
    "last whole page": lambda span: span.bytes[: 100 - PAGE][-1:].fill(0),
    "all": lambda span: span.bytes.fill(0),
    "in a thread": in_thread,
    "by the kernel": by_the_kernel,
    "discarded": discarded,
    "discarded and read": lambda span: discarded(span, is_read=True),
    "mapped anew": mapped_anew,
    "after a fork": after_a_fork,
}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_seen(write, rng, kernel_helps):
    span = Span(rng)
    assert span.settles()
    WRITES[write](span)
    assert not span.bytes.all()
    assert span.is_right() and span.settles()


def test_huge_pages(rng, kernel_helps):
    memory = mmap.mmap(-1, 6 << 20, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    span = Span(rng, memory)
    assert span.settles()
    span.bytes[3 << 20] = 0
    assert span.is_right()


def test_one_watcher_does_not_hide_a_write_from_another(rng, kernel_helps):
    span = Span(rng)
    other = WatchingHasher([span.bytes.size])
    assert span.settles() and span.settles(other) and span.settles()
    span.bytes[4 * PAGE] = 0
    assert span.settles(other) and span.is_right()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_sees_its_own_writes(rng, kernel_helps):
    span = Span(rng)
    assert span.settles()
    if not (pid := os.fork()):
        try:
            span.bytes[4 * PAGE] = 0
            os._exit(0 if span.is_right() and span.settles() else 1)
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0 and span.is_right()


@pytest.mark.parametrize("flags", [mmap.MAP_SHARED, mmap.MAP_PRIVATE])
def test_memory_that_others_can_write_is_always_read(flags, rng, tmp_path):
    (path := tmp_path / "weights").write_bytes(bytes(SIZE))
    with path.open("r+b") as file:
        assert not Span(rng, mmap.mmap(file.fileno(), SIZE, flags)).settles()
    assert not Span(rng, mmap.mmap(-1, SIZE, mmap.MAP_SHARED)).settles()


@pytest.mark.parametrize("lack", ["call", "pins"])
def test_without_the_kernels_help_all_is_read(lack, rng, monkeypatch):
    if lack == "call":
        monkeypatch.setattr(written_pages, "_protector", lambda process: None)
    else:
        monkeypatch.setattr(written_pages, "_status", lambda field: field == "VmPin")
    span = Span(rng)
    assert not span.settles()
    span.bytes[4 * PAGE] = 0
    assert span.is_right()
