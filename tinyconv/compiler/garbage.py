"""Pauses Python's collection of cycles."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_paused: list[bool] = []


def _resume_collections() -> None:
    if _paused:
        _paused.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume_collections)


@contextmanager
def without_collections() -> Iterator[None]:
    """The passes make many objects and few cycles, and one full collection walks all of torch."""
    if gc.isenabled():
        _paused.append(True)
        gc.disable()
    try:
        yield
    finally:
        _resume_collections()
