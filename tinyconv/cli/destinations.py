"""Refuses a command that would write over a file that it reads, or write one file twice."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from collections.abc import Hashable, Iterable
from pathlib import Path

import tinyconv as tc
from tinyconv.cli.options import load_pass
from tinyconv.files import FilePath
from tinyconv.frontends import onnx_importer


def _identity(path: FilePath) -> Hashable:
    """Returns a key that all links to a file, and all spellings of its path, have in common."""
    place = Path(os.path.realpath(path))
    if place.exists():
        return place.stat().st_dev, place.stat().st_ino
    # A file that does not exist yet is known by its folder and its name.
    return _identity(place.parent), os.path.normcase(place.name)


def _pass_file(text: str) -> str | None:
    """Returns the file that defines a --pass, if it has one."""
    source = text.rpartition(":")[0]
    if source.endswith(".py"):
        return source
    module = sys.modules.get(getattr(load_pass(text), "__module__", source))
    return getattr(module, "__file__", None)


def _sources(options: Namespace) -> list[FilePath]:
    """Lists the files that a command reads."""
    files = [options.model, *options.array_files, options.choices, *map(_pass_file, options.passes)]
    if options.model.suffix.lower() == ".onnx":
        files += onnx_importer().data_files(options.model)
    return list(filter(None, files))


def check_destinations(options: Namespace, paths: Iterable[FilePath]) -> None:
    """Raises unless the command can write these files without losing anything that it uses."""
    read = {_identity(source): source for source in _sources(options)}
    written: set[Hashable] = set()
    for path in paths:
        if os.path.exists(path) and not os.path.isfile(path):
            continue  # A device, such as /dev/null, holds nothing to lose.
        file = _identity(path)
        if file in read:
            raise tc.InputError(
                f"writing {os.fspath(path)!r} would overwrite {os.fspath(read[file])!r}, "
                "which the command reads; choose another output"
            )
        if file in written:
            raise tc.InputError(
                f"two outputs would go to {os.fspath(path)!r}; give each its own file"
            )
        written.add(file)
