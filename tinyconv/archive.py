"""Writes and reads the container of a `.tinyconv` file: a JSON header, and numbered arrays.

    magic | version | header's length | header's SHA-256 | header | array 0 | array 1 | ...

The header holds the caller's content, and each array's dtype, shape and SHA-256. So opening a file
reads only the header, and an array is verified when it is read. docs/files.md has the details.
"""

from __future__ import annotations

import builtins
import hashlib
import json
import math
import os
import stat
import struct
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np

from tinyconv.background import on_two_threads
from tinyconv.errors import FormatError, UnsupportedError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tinyconv.files import FilePath

MAGIC = b"TINYCONV"
VERSION = 1
ALIGNMENT = 64

# Every version must begin like this, so that a later file can be told from a damaged one.
_PREFIX = struct.Struct("<8sQQ")  # the magic, the version and the header's length
_HEADER_START = _PREFIX.size + 32  # The header's SHA-256 lies between them.

_CHUNK = 1 << 20  # Data is hashed and copied in pieces of about this many bytes.
_TWO_THREADS_FROM = 8 << 20  # the file size from which a second thread pays for itself
_LARGEST_RANK = 64

# The size of an element of each dtype. A blob is a vector of "bytes".
_ITEM_SIZES = {
    "bytes": 1,
    "bool": 1,
    "bfloat16": 2,
    **{f"{kind}{bits}": bits // 8 for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": bits // 8 for bits in (16, 32, 64)},
    **{f"complex{bits}": bits // 8 for bits in (64, 128)},
}


def numpy_dtype(name: str) -> np.dtype[Any]:
    """Returns the dtype that a file knows by this name, or raises ValueError."""
    if name == "bytes" or name not in _ITEM_SIZES:
        raise ValueError(f"{name!r:.40} is no dtype")
    if name == "bfloat16":
        import_module("ml_dtypes")
    return np.dtype(name)


def dtype_name(dtype: np.dtype[Any]) -> str:
    """Returns the name by which a file knows a dtype, or raises UnsupportedError."""
    name = dtype.name
    if name == "bytes" or name not in _ITEM_SIZES:
        raise UnsupportedError(f"a file cannot hold values of the dtype {dtype}")
    return name


def parse_json(text: bytes) -> Any:
    """Parses strict JSON in UTF-8. It raises ValueError for anything else."""

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    try:
        return json.loads(text.decode(), parse_constant=refuse)
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None


def format_json(data: Any) -> bytes:
    """Returns data as compact, strict JSON."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).encode()


# Writing


class ArrayTable:
    """Collects the arrays and blobs of a file, and numbers them from 0."""

    def __init__(self) -> None:
        self.items: list[NDArray[Any] | bytes] = []
        self._numbers: dict[int, int] = {}  # by the identity of an item, which `items` keeps alive

    def add(self, array: NDArray[Any]) -> int:
        """Returns an array's number, which is the same for the same object."""
        dtype_name(array.dtype)
        return self._number(array)

    def add_bytes(self, blob: bytes) -> int:
        """Returns a blob's number, which is the same for the same object."""
        return self._number(blob)

    def _number(self, item: NDArray[Any] | bytes) -> int:
        number = self._numbers.setdefault(id(item), len(self.items))
        if number == len(self.items):
            self.items.append(item)
        return number


def _pieces(item: NDArray[Any] | bytes) -> Iterator[Any]:
    """Yields an item's bytes as a file holds them: in C order, and little-endian."""
    if not isinstance(item, np.ndarray):
        yield item
        return
    elements = item.reshape(-1) if item.flags.c_contiguous else item.flat
    step = _CHUNK // item.itemsize
    for start in range(0, item.size, step):
        piece = elements[start : start + step]
        if piece.dtype.byteorder == ">":
            piece = piece.byteswap()
        yield piece.view(np.uint8).data


def _sha256(pieces: Iterable[Any]) -> str:
    checksum = hashlib.sha256()
    for piece in pieces:
        checksum.update(piece)
    return checksum.hexdigest()


def write_archive(file: BinaryIO, content: dict[str, Any], arrays: ArrayTable) -> None:
    """Writes JSON data, and the arrays that it refers to. Equal arrays are written once."""
    entries: list[Any] = []
    first_numbers: dict[tuple[str, tuple[int, ...], str], int] = {}
    for number, item in enumerate(arrays.items):
        if isinstance(item, np.ndarray):
            dtype, shape = dtype_name(item.dtype), item.shape
        else:
            dtype, shape = "bytes", (len(item),)
        sha256 = _sha256(_pieces(item))
        first = first_numbers.setdefault((dtype, shape, sha256), number)
        entry = {"dtype": dtype, "shape": shape, "sha256": sha256}
        entries.append(entry if first == number else first)

    header = format_json({"content": content, "arrays": entries})
    prefix = _PREFIX.pack(MAGIC, VERSION, len(header))
    file.write(prefix + bytes.fromhex(_sha256([prefix, header])) + header)
    position = _HEADER_START + len(header)
    for number in first_numbers.values():
        position += file.write(bytes(-position % ALIGNMENT))
        for piece in _pieces(arrays.items[number]):
            position += file.write(piece)


# Reading


class _Block(NamedTuple):
    """Says where an array lies in the file, and what it must be."""

    dtype: str
    shape: tuple[int, ...]
    sha256: str
    padding: int  # the number of zeros before it
    start: int
    size: int


def _block(entry: Any, position: int) -> _Block:
    """Places the array that an entry of the header describes, at `position` or just after it."""
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "sha256": str(sha256)} if (
            dtype in _ITEM_SIZES
            and len(shape) <= _LARGEST_RANK
            and all(type(size) is int and size >= 0 for size in shape)
            and math.prod(filter(None, shape)) < 1 << 56  # NumPy limits even an empty array.
        ):
            padding = -position % ALIGNMENT
            size = math.prod(shape) * _ITEM_SIZES[dtype]
            return _Block(dtype, tuple(shape), sha256, padding, position + padding, size)
    raise ValueError("its header describes an array wrongly")


def _other_kind(start: bytes) -> str:
    """Guesses what a file is from its first bytes, and says what to do with it."""
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; fetch the file itself with `git lfs pull`"
    if start[8:10] == b'{"':
        return (
            "it looks like a safetensors file, which holds only weights; "
            "load them into their module, and pass that to tc.from_torch"
        )
    if start.startswith(b"PK\x03\x04"):
        return "it is a zip file; if it is a .pt2 file from torch.export, use tc.from_torch"
    if start[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        return "it looks like a pickle; if you trust it, use pickle.load"
    if start.startswith(b"\x08"):  # the tag of a model's first field
        return "it looks like an ONNX model; use tc.from_onnx or tc.InferenceSession"
    return "such a file comes from Program.save, Graph.save or `tinyconv compile`"


class Archive:
    """An open `.tinyconv` file, whose header has been verified.

    It reads by position, so threads and forked processes can share it. It does not map the file,
    since a process would then crash if someone overwrote that in place.
    """

    def __init__(self, path: FilePath) -> None:
        self.path = os.fspath(path)
        self._file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe would wait for a writer.
        close = weakref.finalize(self, os.close, self._file)
        close.atexit = False  # Another exit handler may still read.
        # What has been read, for as long as someone holds it.
        self._arrays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._memory: weakref.WeakValueDictionary[_Block, Any] = weakref.WeakValueDictionary()
        try:
            self._open()
        except BaseException:
            close()
            raise

    def _open(self) -> None:
        mode = os.fstat(self._file).st_mode
        if not stat.S_ISREG(mode):
            kind = "a folder" if stat.S_ISDIR(mode) else "a device or a pipe"
            raise FormatError(f"{self.path!r} is {kind}, not a .tinyconv file")
        self._state = self._present_state()
        self.size, _, start = self._state
        header = self._read_header(start)
        try:
            self.content, self._blocks, end = self._parse_header(header)
        except ValueError as error:
            raise self.invalid(str(error)) from None
        if self.size < end:
            raise self._failure(f"is cut short: it has {self.size:,} bytes of {end:,}")
        if self.size > end:
            raise self._failure(f"is damaged: it has {self.size:,} bytes, and should have {end:,}")

    def _present_state(self) -> tuple[int, int, builtins.bytes]:
        """Returns the file's size, time and first bytes, which show whether it has changed."""
        status = os.fstat(self._file)
        return status.st_size, status.st_mtime_ns, os.pread(self._file, _HEADER_START, 0)

    def _read_header(self, start: builtins.bytes) -> builtins.bytes:
        if not start:
            raise FormatError(f"{self.path!r} is empty, and so is not a .tinyconv file")
        if not MAGIC.startswith(start[: len(MAGIC)]):
            raise FormatError(f"{self.path!r} is not a .tinyconv file: {_other_kind(start)}")
        if len(start) < _HEADER_START:
            raise self._failure("is cut short, before its header")
        prefix = start[: _PREFIX.size]
        _, version, length = _PREFIX.unpack(prefix)
        if _HEADER_START + length > self.size:
            raise self._failure("is cut short or damaged: it ends inside its header")

        self.digest = start[_PREFIX.size :].hex()
        if length > _CHUNK:  # A damaged length must not decide how much memory is taken.
            self._check("its header", self.digest, [prefix], self._chunks(_HEADER_START, length))
        header = b"".join(self._chunks(_HEADER_START, length))
        self._check("its header", self.digest, [prefix, header])
        if version > VERSION:
            raise UnsupportedError(
                f"{self.path!r} has format {version}, and the newest known here is {VERSION}; "
                "upgrade tinyconv"
            )
        return header

    @staticmethod
    def _parse_header(header: builtins.bytes) -> tuple[dict[str, Any], list[_Block], int]:
        """Returns the content, the block of each array, and the length that the file must have."""
        match parse_json(header):
            case {"content": dict(content), "arrays": list(entries)}:
                pass
            case _:
                raise ValueError("its header lacks the content or the arrays")
        blocks: list[_Block] = []
        end = _HEADER_START + len(header)
        for entry in entries:
            if type(entry) is int and 0 <= entry < len(blocks):
                blocks.append(blocks[entry])
            else:
                blocks.append(_block(entry, end))
                end = blocks[-1].start + blocks[-1].size
        return content, blocks, end

    def invalid(self, problem: str) -> FormatError:
        """Returns the error for content that has the right checksum, and yet makes no sense."""
        return FormatError(f"{self.path!r} is not a valid .tinyconv file: {problem}")

    def _failure(self, problem: str) -> FormatError:
        """Returns the error for bytes that are wrong or missing."""
        if self._present_state() != self._state:
            return FormatError(f"{self.path!r} has changed since it was opened; load it again")
        return FormatError(f"{self.path!r} {problem}")

    def _chunks(self, start: int, size: int) -> Iterator[builtins.bytes]:
        end = start + size
        while start < end:
            chunk = os.pread(self._file, min(end - start, _CHUNK), start)
            if not chunk:
                raise self._failure("is cut short")
            start += len(chunk)
            yield chunk

    def _check(self, what: str, sha256: str, *parts: Iterable[Any]) -> None:
        if _sha256(piece for part in parts for piece in part) != sha256:
            raise self._failure(f"is damaged: {what} has the wrong checksum")

    def _check_block(self, block: _Block, pieces: Iterable[Any]) -> None:
        self._check(f"the data at byte {block.start:,}", block.sha256, pieces)

    def _numbered(self, number: int, *, is_blob: bool) -> _Block:
        is_known = type(number) is int and 0 <= number < len(self._blocks)
        if not is_known or (self._blocks[number].dtype == "bytes") != is_blob:
            raise self.invalid(f"it has no {'blob' if is_blob else 'array'} {number!r:.40}")
        return self._blocks[number]

    def bytes(self, number: int) -> builtins.bytes:
        """Reads and verifies a blob."""
        block = self._numbered(number, is_blob=True)
        blob = b"".join(self._chunks(block.start, block.size))
        self._check_block(block, [blob])
        return blob

    def array(self, number: int) -> NDArray[Any]:
        """Reads and verifies an array. It is read-only, and is read once while someone holds it."""
        block = self._numbered(number, is_blob=False)
        array: NDArray[Any] | None = self._arrays.get(number)
        if array is not None:
            return array
        memory = self._memory.get(block)
        if memory is None:
            memory = self._memory.setdefault(block, self._read_aligned(block))
        array = _aligned(memory).view(numpy_dtype(block.dtype)).reshape(block.shape)
        return self._arrays.setdefault(number, array)  # type: ignore[no-any-return]

    def _read_aligned(self, block: _Block) -> NDArray[np.uint8]:
        """Returns read-only memory whose `_aligned` part holds a block."""
        memory = np.empty(block.size + ALIGNMENT, np.uint8)
        data = _aligned(memory).data
        done = 0
        while done < block.size:
            count = os.preadv(self._file, [data[done:]], block.start + done)
            if not count:
                raise self._failure("is cut short")
            done += count
        self._check_block(block, [data])
        memory.flags.writeable = False
        return memory

    def verify(self) -> None:
        """Checks every byte after the header, and keeps none of them."""
        # The large blocks go first, so that two threads end together.
        blocks = sorted(set(self._blocks), key=lambda block: (-block.size, block.start))
        if self.size < _TWO_THREADS_FROM:
            for block in blocks:
                self._verify_block(block)
        else:
            on_two_threads([partial(self._verify_block, block) for block in blocks])

    def _verify_block(self, block: _Block) -> None:
        if any(b"".join(self._chunks(block.start - block.padding, block.padding))):
            raise self._failure(f"is damaged just before byte {block.start:,}")
        self._check_block(block, self._chunks(block.start, block.size))


def _aligned(memory: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Returns all but `ALIGNMENT` bytes of some memory, from its first aligned address on."""
    start = -memory.__array_interface__["data"][0] % ALIGNMENT
    return memory[start : start + len(memory) - ALIGNMENT]
