"""The container of `.tinyconv` files, whole and damaged."""

import gc
import hashlib
import io
import json
import os
import pickle
import struct
import subprocess
import sys
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import onnx
import pytest

import tinyconv as tc
from tests.helpers import graph_of
from tinyconv import archive as container
from tinyconv.archive import Archive, ArrayTable, write_archive
from tinyconv.errors import FormatError
from tinyconv.frontends.builder.graph import load_graph

MB = 1 << 20


def written(*items, content=None):
    arrays, file = ArrayTable(), io.BytesIO()
    for item in items:
        arrays.add_bytes(item) if isinstance(item, bytes) else arrays.add(item)
    write_archive(file, content or {}, arrays)
    return file.getvalue()


def signed(header, version=1):
    """Returns the start of a file, as docs/files.md describes it."""
    prefix = b"TINYCONV" + struct.pack("<QQ", version, len(header))
    return prefix + hashlib.sha256(prefix + header).digest() + header


@pytest.fixture
def holding(tmp_path):
    """Gives a function that puts bytes into a file, and returns its path."""
    path = tmp_path / "model.tinyconv"

    def write(data):
        path.unlink(missing_ok=True)  # Truncating a file makes some file systems wait for the disk.
        path.write_bytes(data)
        return path

    return write


@contextmanager
def memory_below(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def test_arrays_come_back_aligned_and_read_only(holding, rng):
    arrays = [
        rng.normal(size=(3, 5)).T,
        rng.normal(size=(700, 500))[::-1],
        rng.normal(size=7).astype(ml_dtypes.bfloat16),
        np.arange(3, dtype=">i4"),
        np.broadcast_to(np.float16(2), (3, 3)),
        np.array(True),
        np.zeros((0, 4), "int8"),
    ]
    archive = Archive(holding(written(*arrays, b"code", b"", content={"a": [1, None]})))
    archive.verify()
    for number, want in enumerate(arrays):
        got = archive.array(number)
        assert (got.dtype.name, got.shape) == (want.dtype.name, want.shape)
        assert np.array_equal(got, want) and got is archive.array(number)
        assert not got.flags.writeable and (got.ctypes.data % 64 == 0 or not got.size)
    assert (archive.bytes(7), archive.bytes(8), archive.content) == (b"code", b"", {"a": [1, None]})
    for read, number in ((archive.array, 7), (archive.bytes, 0), (archive.array, -1)):
        with pytest.raises(FormatError, match="it has no"):
            read(number)


def test_a_reader_can_be_written_from_the_manual(rng):
    x, y = rng.normal(size=(3, 5)), np.arange(5, dtype="int16")
    data = written(x, x.copy(), y)
    (length,) = struct.unpack("<Q", data[16:24])
    header = data[56 : 56 + length]
    first, same, last = json.loads(header)["arrays"]
    assert first == {"dtype": "float64", "shape": [3, 5], "sha256": hashlib.sha256(x).hexdigest()}
    assert (same, last["dtype"]) == (0, "int16")
    want = signed(header)
    for array in (x, y):
        want += bytes(-len(want) % 64) + array.tobytes()
    assert data == want


def test_equal_arrays_are_written_and_held_once(holding, rng):
    x = rng.normal(size=1000)
    data = written(x, x, x.copy(), x.reshape(10, 100))
    assert 2 * x.nbytes < len(data) < 2 * x.nbytes + 500
    archive = Archive(holding(data))
    first, second = archive.array(0), archive.array(1)
    assert first is not second and np.shares_memory(first, second)


def test_writing_and_verifying_need_little_memory(tmp_path):
    arrays, path = ArrayTable(), tmp_path / "large"
    arrays.add(np.zeros(8 * MB, "int16"))
    arrays.add(np.broadcast_to(np.float64(1), (2 * MB,)))
    with memory_below(6 * MB):
        with open(path, "wb") as file:
            write_archive(file, {}, arrays)
        Archive(path).verify()
    # Each of these makes a different check fail: the header's length, and either thread's array.
    for position in (18, 5 * MB, 20 * MB):
        with open(path, "r+b", buffering=0) as file:
            byte = os.pread(file.fileno(), 1, position)
            os.pwrite(file.fileno(), b"\xff", position)
            with memory_below(6 * MB), pytest.raises(FormatError, match="is damaged"):
                Archive(path).verify()
            os.pwrite(file.fileno(), byte, position)


def test_threads_share_an_archive(holding):
    archive = Archive(holding(written(*(np.full(50_000, n) for n in range(8)))))
    with ThreadPoolExecutor(4) as pool:
        totals = pool.map(lambda n: archive.array(n % 8).sum(), range(64))
    assert list(totals) == [50_000 * (n % 8) for n in range(64)]


def test_no_file_stays_open(holding):
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    Archive(holding(written(b"x"))).bytes(0)
    with pytest.raises(FormatError) as kept:
        Archive(holding(b"other"))
    assert len(os.listdir("/dev/fd")) <= before and kept.value


def test_a_file_that_changes_says_so_and_one_that_is_replaced_still_reads(holding):
    path = holding(written(np.ones(9)))
    replaced = Archive(path)
    overwritten = Archive(holding(written(np.ones(9))))
    for data in (written(np.zeros(9)), b""):
        path.write_bytes(data)
        for read in (overwritten.verify, lambda: overwritten.array(0)):
            with pytest.raises(FormatError, match="has changed since it was opened"):
                read()
    assert replaced.array(0).sum() == 9


def test_a_later_version_says_to_upgrade(holding, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(container, "VERSION", container.VERSION + 1)
        data = written(np.ones(2))
    with pytest.raises(tc.UnsupportedError, match="upgrade tinyconv"):
        Archive(holding(data))


def test_files_of_other_kinds_are_named(holding, tmp_path):
    zipped = io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as file:
        file.writestr("model/archive_format", "pt2")
    tensors = b'{"w":{"dtype":"F32","shape":[],"data_offsets":[0,4]}}'.ljust(264)
    model = onnx.helper.make_model(onnx.helper.make_graph([], "empty", [], []))
    kinds = {
        b"": "is empty",
        model.SerializeToString(): "ONNX model; use tc.from_onnx",
        pickle.dumps(tc.Graph()): "pickle; if you trust it",
        zipped.getvalue(): r"\.pt2 file .* tc.from_torch",
        struct.pack("<Q", len(tensors)) + tensors + bytes(4): "safetensors",
        b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n": "git lfs pull",
        b"<!DOCTYPE html>": "comes from Program.save",
    }
    for data, advice in kinds.items():
        with pytest.raises(FormatError, match=rf"model\.tinyconv.*{advice}"):
            load_graph(holding(data))
    with pytest.raises(FormatError, match="is a folder"):
        load_graph(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FormatError, match="a pipe"):
        load_graph(tmp_path / "pipe")
    with pytest.raises(FileNotFoundError, match="missing"):
        load_graph(tmp_path / "missing")


def test_every_cut_and_every_changed_byte_gets_a_named_error(holding, rng):
    path = holding(b"")
    graph_of(lambda x: tc.conv(x, rng.normal(size=(2, 3, 3)), [1, 2]), ("n", 3, 5)).save(path)
    data = path.read_bytes()

    def wrong_files():
        for position in range(len(data)):
            changed = bytearray(data)
            changed[position] ^= rng.integers(1, 256)
            yield from (data[:position], changed)
        for length in range(1, 200):
            yield from (data + bytes(length), rng.bytes(length), data[:8] + rng.bytes(length))

    count = 0
    for wrong in wrong_files():
        with pytest.raises(FormatError, match=r"tinyconv' is (cut short|damaged|not a|empty)"):
            load_graph(holding(wrong))
        count += 1
    assert count > 2000


def entry(**changes):
    return {"dtype": "int8", "shape": [0], "sha256": hashlib.sha256().hexdigest()} | changes


@pytest.mark.parametrize(
    "header",
    [
        b"",
        b"\xff",
        b"[]",
        b'{"content": {"a": NaN}, "arrays": []}',
        b'{"content": {"a": %s}, "arrays": []}' % (b"9" * 10_000),
        b"[" * 100_000,
        {"content": [], "arrays": []},
        {"content": {}},
        *(
            {"content": {}, "arrays": [wrong]}
            for wrong in (
                *(0, -1, None, "x", {}, entry(dtype="object"), entry(dtype=[]), entry(sha256=1)),
                *(entry(shape=[2**40]), entry(shape=[0, 2**62, 2**62]), entry(shape=[0] * 99)),
                *(entry(shape=[-1]), entry(shape=[0.0]), entry(shape=0), entry(shape=[[0]])),
            )
        ),
    ],
    ids=lambda header: str(header)[:70],
)
def test_a_wrong_header_with_the_right_checksum(header, holding):
    start = signed(header if isinstance(header, bytes) else json.dumps(header).encode())
    for data in (start, start + bytes(-len(start) % 64)):
        with memory_below(MB), pytest.raises(FormatError):
            Archive(holding(data))


def test_reading_imports_nothing_heavy():
    """The package's own `__init__` is left out, so that only these modules are judged."""
    script = """import sys, types
sys.modules["tinyconv"] = package = types.ModuleType("tinyconv")
package.__path__ = sys.argv[1:]
import tinyconv.archive, tinyconv.ir.encoding, tinyconv.frontends.structure
heavy = {"torch", "ml_dtypes", "llvmlite", "tinyconv.ir.ops", "tinyconv.frontends.builder"}
assert not heavy & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script, *tc.__path__], check=True)
