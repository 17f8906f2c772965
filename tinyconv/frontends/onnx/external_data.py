"""Finds and reads the tensors that an ONNX model stores in other files."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from tinyconv.frontends.onnx.protos import TensorProto


class Extent(NamedTuple):
    """Says where a tensor's bytes are."""

    location: str  # as the model writes it, which is relative to the model's folder
    file: Path
    offset: int
    length: int

    def read(self) -> bytes:
        with self.file.open("rb") as stream:
            stream.seek(self.offset)
            return stream.read(self.length)


def extent_of(tensor: TensorProto, model_path: str | os.PathLike[str]) -> Extent:
    """Finds an external tensor's bytes. It raises ValueError or OSError if they are not there."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    file = _data_file(location, model_path)
    if not file.is_file():
        raise ValueError(f"its data, {location!r}, is missing or is no regular file")
    size = file.stat().st_size
    offset = int(entries.get("offset", 0))
    length = int(entries.get("length", size - offset))
    if not 0 <= offset <= offset + length <= size:
        raise ValueError(f"{tensor.name!r} does not lie within the {size} bytes of {location!r}")
    return Extent(location, file, offset, length)


def _data_file(location: str, model_path: str | os.PathLike[str]) -> Path:
    """Resolves a location, and refuses one outside the model's folder.

    In a download cache, the model and its data are both links into one folder of blobs. So a link
    may also lead into the folder where the model really is.
    """
    folder = Path(model_path).parent
    written = Path(os.path.normpath(location))
    file = Path(os.path.realpath(folder / location))
    allowed_folders = Path(os.path.realpath(folder)), Path(os.path.realpath(model_path)).parent
    if (
        written.anchor
        or ".." in written.parts
        or not any(map(file.is_relative_to, allowed_folders))
    ):
        raise ValueError(f"its data, {location!r}, lies outside the model's folder")
    return file
