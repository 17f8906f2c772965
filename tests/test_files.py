"""A file that the library writes is replaced whole, or stays as it was."""

import os
import resource
import stat
from contextlib import contextmanager

import pytest

import tinyconv as tc
from tests.helpers import graph_of
from tinyconv.files import replace_files, replacing


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@contextmanager
def full_disk():
    """No file can grow past 20 bytes. Python ignores the signal that comes with the error."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


WRITERS = {
    "export": lambda program, folder: program.export(folder),
    "stream": lambda program, folder: program.stream().export(folder),
    "dumps": lambda program, folder: program.dump_all(folder),
    "report": lambda program, folder: program.report(folder / "report.html"),
    "choices": lambda program, folder: tc.Choices("a target").save(folder / "choices.json"),
}


@pytest.fixture(scope="module")
def program():
    return tc.compile(graph_of(tc.relu, (1, 2, "t")), threads=1)


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_full_disk_keeps_the_earlier_files(write, program, tmp_path, monkeypatch):
    monkeypatch.setattr("tinyconv.tools.report.page.PROFILE_SECONDS", 0.01)
    write(program, tmp_path)
    before = contents(tmp_path)
    with pytest.raises(OSError, match="too large"), full_disk():
        write(program, tmp_path)
    assert before and contents(tmp_path) == before


def test_ctrl_c_while_writing_changes_nothing(tmp_path):
    (old := tmp_path / "old").write_text("before")
    with pytest.raises(KeyboardInterrupt), replacing(old, tmp_path / "new") as files:
        files[0].write(b"after")
        raise KeyboardInterrupt
    assert contents(tmp_path) == {"old": b"before"}


def test_a_failed_rename_undoes_the_others(tmp_path):
    old, new, last = (tmp_path / name for name in ("old", "new", "last"))
    old.write_text("before")
    with pytest.raises(IsADirectoryError), replacing(old, new, last):
        last.mkdir()
    last.rmdir()
    assert contents(tmp_path) == {"old": b"before"}


def test_links_permissions_and_pipes_stay(tmp_path):
    file, link, pipe = (tmp_path / name for name in ("file", "link", "pipe"))
    file.write_text("before")
    file.chmod(0o640)
    link.symlink_to(file)
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        replace_files({link: "after", pipe: b"piped"})
        assert reader.read() == b"piped"
    assert link.is_symlink() and pipe.is_fifo() and file.read_text() == "after"
    assert stat.S_IMODE(file.stat().st_mode) == 0o640


def test_an_error_names_the_file_and_not_its_draft(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent/file'"):
        replace_files({tmp_path / "absent" / "file": "text"})
