"""Each file in `texts` is a command, the IR before it and, under a line, the IR after it."""

import shlex
from pathlib import Path

import pytest

from tinyconv.cli import main

FILES = sorted((Path(__file__).parent / "texts").glob("*.txt"))
LINE = "# ---- becomes\n"


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_before_and_after(path, tmp_path, capsys):
    before, after = path.read_text().split(LINE)
    (tmp_path / "before.txt").write_text(before)
    command = shlex.split(before.splitlines()[0].removeprefix("# tinyconv "))
    assert main([*command, str(tmp_path / "before.txt")]) == 0
    assert capsys.readouterr().out == after


@pytest.mark.parametrize(
    ("text", "passes", "reason"),
    [
        ("%x: f32[2] = input()\noutput y = %z", "", "line 2"),
        ("%x: f32[2] = input()\noutput y = %x", "peel", "for loops"),
        ("%x: f32[2] = input()\noutput y = %x", "polish", "polish"),
    ],
)
def test_a_mistake_is_one_line(text, passes, reason, tmp_path, capsys):
    (tmp_path / "ir.txt").write_text(text)
    assert main(["opt", str(tmp_path / "ir.txt"), "--passes", passes]) == 2
    assert reason in capsys.readouterr().err
