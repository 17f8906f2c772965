"""Tells whose code a stack frame runs, so that a watch on a trace can ignore torch's own doings."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from types import FrameType

import torch

_TORCH_FOLDER = f"{Path(torch.__file__).parent}{os.sep}"
_LAYERS_FOLDER = f"{_TORCH_FOLDER}nn{os.sep}"
_IMPORTER_FOLDER = f"{Path(__file__).parent}{os.sep}"
_PYTHON_FOLDER = f"{Path(os.__file__).parent}{os.sep}"
_GENERATED = ("<eval_with_key>", "<frozen")  # code that is made from text


def is_users_file(path: str) -> bool:
    """Tells whether it is a file of the user's own, or of a package of models."""
    is_pythons = path.startswith(_PYTHON_FOLDER) and "-packages" not in path
    return not (is_pythons or path.startswith((_TORCH_FOLDER, _IMPORTER_FOLDER, *_GENERATED)))


def is_in_torch(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_TORCH_FOLDER)


def is_in_library(frame: FrameType) -> bool:
    """Tells whether the code is Python's own, or `typing_extensions`, which torch warns through."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in sys.stdlib_module_names or package == "typing_extensions"


def is_in_importer(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_IMPORTER_FOLDER)


def is_in_users_code(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    # `python -c` runs code of this name, and so do functions that torch makes from text.
    return (
        frame.f_globals.get("__name__") == "__main__" if path == "<string>" else is_users_file(path)
    )


def users_line(frame: FrameType) -> str:
    """Returns the file and line of the nearest caller that is the user's."""
    while not is_in_users_code(frame) and frame.f_back:
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}"


def is_in_model(frame: FrameType) -> bool:
    """Tells whether the code is part of the model: the user's own, or that of a torch.nn layer."""
    return not is_in_torch(frame) or frame.f_code.co_filename.startswith(_LAYERS_FOLDER)
