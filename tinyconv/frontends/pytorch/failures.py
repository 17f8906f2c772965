"""Reads the exception of a failed export, and says in a few lines what it means for the user."""

from __future__ import annotations

import linecache
import re
import sysconfig
import traceback
from itertools import takewhile
from pathlib import Path
from types import FrameType

import torch

from tinyconv.errors import Error, GraphError, UnsupportedError
from tinyconv.frontends.pytorch.frames import is_in_users_code, is_users_file

MOST_LINES = 4
LONGEST_LINE = 300
# From the first such line on, one of torch's messages tells how to debug torch.
TORCHS_ADVICE = re.compile(
    r"Hint:|For more|For extended|Caused by:|from user code|Developer debug|Set TORCH|consider "
    r"|The (error above|following call)"
)
OTHER_WAYS = (
    "Or export it with torch.onnx.export, with that function under torch.jit.script, for "
    'tc.from_onnx; or use torch.compile(model, backend="tinyconv").'
)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def is_brief(error: Exception) -> bool:
    """Tells whether the error may be shown whole, as the cause of ours."""
    return str(error).strip().count("\n") < MOST_LINES and not needs_data(error)


def needs_data(error: Exception) -> bool:
    """Tells whether torch has stopped for lack of a value that only the data could give."""
    return bool(re.search(r"data.?dependent", f"{type(error).__name__} {error}", re.IGNORECASE))


def is_at_branch(error: Exception) -> bool:
    """Tells whether the error comes from asking for the truth of a symbolic number."""
    return any(f.f_code.co_name == "__bool__" for f, _ in traceback.walk_tb(error.__traceback__))


def users_frames(error: Exception) -> list[tuple[FrameType, int]]:
    """Returns the frames of the model's own code in which it arose, each with its line."""
    frames = traceback.walk_tb(error.__traceback__)
    return [(frame, line) for frame, line in frames if is_in_users_code(frame)]


def _places(error: Exception) -> list[tuple[str, int]]:
    """Returns the innermost line of the model, after the user's own if that is in a package."""
    places = [(frame.f_code.co_filename, line) for frame, line in users_frames(error)]
    # Dynamo, which traces the functions of a `cond`, puts their lines in its message.
    _, _, traced = str(error).partition("from user code")
    for file, line in re.findall(r'File "(.*?)", line (\d+)', traced):
        if is_users_file(file):
            places.append((file, int(line)))
    own = [place for place in places if not place[0].startswith(sysconfig.get_path("purelib"))]
    return list(dict.fromkeys([*own[-1:], *places[-1:]]))


def _cause(error: Exception) -> str:
    lines = filter(None, map(str.strip, str(error).splitlines()))
    kept = list(takewhile(lambda line: not TORCHS_ADVICE.match(line), lines))[:MOST_LINES]
    text = " ".join(line[:LONGEST_LINE] for line in kept) or type(error).__name__
    return re.sub(r" ?\(unhinted: .*?\)\.  \(Size-like symbols: .*?\)", "", text)


def summary(error: Exception) -> str:
    """Returns an error's cause and its place in the model, in one line."""
    places = [f" ({Path(file).name}, line {line})" for file, line in _places(error)]
    return _cause(error) + "".join(places[-1:])


def export_failure(module: torch.nn.Module, error: Exception) -> Error:
    """Returns the error to raise in the place of torch's."""
    name = type(module).__name__
    if not needs_data(error):
        return GraphError(f"torch cannot export {name} with these inputs: {summary(error)}")
    lines = [f"torch cannot export {name}, since tracing it needs a value from the data:"]
    for file, line in _places(error):
        source = linecache.getline(file, line).strip()[:LONGEST_LINE]
        lines.append(f"  {Path(file).name}, line {line}: {source}".removesuffix(": "))
    lines += [
        f"torch says: {_cause(error)}",
        "Use torch.cond for an `if` on a tensor, torch.while_loop or whole tensors for a loop, "
        ".item() for int() or float(), and torch._check for what always holds of a size.",
        OTHER_WAYS,
    ]
    return UnsupportedError("\n".join(lines))


def too_many_forks(module: torch.nn.Module, where: str) -> Error:
    return UnsupportedError(
        f"{type(module).__name__} has too many ways through its tests on sizes from the data, "
        f"such as that in {where}.\nUse torch.cond or torch.while_loop there.\n{OTHER_WAYS}"
    )
