"""Tells the user of the command line what a slow step is doing."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tinyconv.compiler.progress import CLEAR

PROGRESS_SECONDS = 3.0


@contextmanager
def show_progress(activity: str) -> Iterator[None]:
    """Prints the activity on stderr every few seconds while the block runs, also into a log."""
    start, ended = time.monotonic(), threading.Event()

    def report() -> None:
        while not ended.wait(PROGRESS_SECONDS):
            line = f"{activity}... {time.monotonic() - start:.0f} s"
            if sys.stderr.isatty():  # The compiler's own status line may be showing.
                line = CLEAR + line
            print(line, file=sys.stderr, flush=True)

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
