"""The native hash of memory, against the same formula in NumPy."""

import ctypes
import mmap

import numpy as np
import pytest

from tinyconv.runtime.cpu import hashing
from tinyconv.runtime.cpu.hashing import STRETCH_BYTES, SpanHasher
from tinyconv.runtime.cpu.host import resolve_cpu
from tinyconv.runtime.cpu.jit import object_code

BLOCK_BYTES = 4 * STRETCH_BYTES
SIZES = [0, 1, 127, 128, 129, 1000, BLOCK_BYTES, BLOCK_BYTES + 127, 20 * BLOCK_BYTES + 777, 5]


def nh(stretch, shift):
    key = np.frombuffer(ctypes.string_at(hashing._KEY_ADDRESS + shift, len(stretch)), np.uint32)
    keyed = (np.frombuffer(stretch, np.uint32) + key).astype(np.uint64)
    return (keyed[::2] * keyed[1::2]).sum(dtype=np.uint64)


def reference(data):
    stride = len(data) // 128 * 32
    lanes = [data[lane * stride : (lane + 1) * stride] for lane in range(4)]
    starts = range(0, stride or 1, STRETCH_BYTES)
    blocks = [[lane[start : start + STRETCH_BYTES] for lane in lanes] for start in starts]
    if rest := data[4 * stride :]:
        for lane in range(4):
            blocks[-1][lane] += rest.ljust(128, b"\0")[lane * 32 : (lane + 1) * 32]
    sums = [nh(stretch, shift) for block in blocks for stretch in block for shift in (0, 32)]
    return np.array(sums).tobytes()


@pytest.mark.parametrize("threads", [1, 3])
def test_a_digest_is_the_formula_at_any_size_and_alignment(threads, rng):
    spans = [rng.integers(0, 256, size + 3, np.uint8)[3:] for size in SIZES]
    digest = SpanHasher(SIZES).digest([span.ctypes.data for span in spans], threads)
    assert digest == b"".join(reference(span.tobytes()) for span in spans)


def test_every_byte_counts(rng):
    span = rng.integers(0, 256, 700, np.uint8)
    hasher, digests = SpanHasher([span.size]), set()
    for position in range(span.size):
        span[position] ^= 0x80
        digests.add(bytes(hasher.digest([span.ctypes.data], 1)))
    assert len(digests) == span.size


def test_no_byte_outside_a_span_is_read():
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 3 * page), np.uint8)
    start, end = memory.ctypes.data + page, memory.ctypes.data + 2 * page
    for address in (start - page, end):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), page, 0) == 0
    SpanHasher([page, 1, 130, 0]).digest([start, end - 1, end - 130, 0], 1)
    assert SpanHasher([]).digest([], 1) == b""


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["x86-64", "x86-64-v4", "aarch64"])
def test_it_compiles_for_other_processors(arch):
    assert object_code(hashing.hashing_source(), resolve_cpu(arch, 1))
