"""Writes files atomically, so that a failure or Ctrl-C leaves the earlier ones as they were.

Each is first written to a draft, a temporary file in the same folder. Once all drafts are complete,
they are renamed to their destinations.
"""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

FilePath = str | os.PathLike[str]
DRAFT = ".draft"


def _spare_name(destination: Path, cleanup: ExitStack) -> Path:
    """Returns an unused name beside a file. `cleanup` removes whatever then has that name."""
    spare = destination.with_name(f".{secrets.token_hex(8)}{DRAFT}")
    cleanup.callback(_remove, spare)
    return spare


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _open_draft(draft: Path, path: FilePath) -> BinaryIO:
    """Creates a draft with the permissions of the file that it will replace."""
    is_replacement = os.path.exists(path)
    if is_replacement:
        open(path, "ab").close()  # A rename would not notice that the file is read-only.
    try:
        file = open(draft, "xb")  # noqa: SIM115
    except OSError as error:  # The message should name the user's path, not the draft.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    if is_replacement:
        with suppress(OSError):  # Some file systems have no permissions.
            shutil.copymode(path, draft)
    return file


def _rename_all(drafts: Mapping[Path, Path], cleanup: ExitStack) -> None:
    """Renames each draft to the destination that is its key. If one fails, all are undone."""
    destinations = list(drafts)
    with ExitStack() as undo:
        # The last needs no backup, since nothing can fail after it.
        for destination in destinations[:-1]:
            if destination.exists():
                backup = _spare_name(destination, cleanup)
                try:
                    os.link(destination, backup)
                except OSError:  # Some file systems have no hard links.
                    shutil.copy2(destination, backup)
                undo.callback(os.replace, backup, destination)
            else:
                undo.callback(_remove, destination)
        for destination in destinations:
            os.replace(drafts[destination], destination)
        undo.pop_all()


@contextmanager
def replacing(*paths: FilePath) -> Iterator[list[BinaryIO]]:
    """Opens a binary file for each path. They replace what is there only if the block succeeds.

    A symbolic link is followed. A device or a pipe, such as /dev/stdout, is written directly.
    """
    with ExitStack() as cleanup:
        drafts: dict[Path, Path] = {}
        with ExitStack() as opened:
            files: list[BinaryIO] = []
            for path in paths:
                if os.path.exists(path) and not os.path.isfile(path):
                    files.append(opened.enter_context(open(path, "wb")))
                else:
                    destination = Path(os.path.realpath(path))
                    drafts[destination] = _spare_name(destination, cleanup)
                    files.append(opened.enter_context(_open_draft(drafts[destination], path)))
            yield files
        _rename_all(drafts, cleanup)


def replace_files(contents: Mapping[Path, str | bytes | bytearray]) -> None:
    """Writes all of the files, or none. Text is written as UTF-8."""
    with replacing(*contents) as files:
        for file, content in zip(files, contents.values(), strict=True):
            file.write(content.encode() if isinstance(content, str) else content)
