"""Tells whose code a stack frame runs, so that a watch on a trace can ignore torch's own doings."""

from __future__ import annotations

import os
from pathlib import Path
from types import FrameType

import torch

_TORCH_FOLDER = f"{Path(torch.__file__).parent}{os.sep}"
_LAYERS_FOLDER = f"{_TORCH_FOLDER}nn{os.sep}"


def is_in_torch(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_TORCH_FOLDER)


def is_in_model(frame: FrameType) -> bool:
    """Tells whether the code is part of the model: the user's own, or that of a torch.nn layer."""
    return not is_in_torch(frame) or frame.f_code.co_filename.startswith(_LAYERS_FOLDER)
