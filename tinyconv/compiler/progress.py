"""A line on the terminal while a long compilation runs."""

from __future__ import annotations

import sys
import threading
import time
from contextlib import suppress

PATIENCE, REFRESH = 2.0, 0.1  # seconds
CLEAR = "\r\x1b[K"


class Progress:
    """Shows `work`, which its owner keeps up to date, and takes the line away at the end."""

    def __init__(self) -> None:
        self.work, self._terminal, self._ended = "", sys.stderr, threading.Event()
        self._thread = threading.Thread(target=self._show, daemon=True)

    def __enter__(self) -> Progress:
        with suppress(AttributeError, ValueError):  # it may be None, a logger's stand-in, or closed
            if self._terminal.isatty():
                self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if self._thread.is_alive():
            self._thread.join()

    def _show(self) -> None:
        start = time.monotonic()
        if self._ended.wait(PATIENCE):
            return
        while not self._ended.is_set():
            line = f"tinyconv: compiling for {time.monotonic() - start:.0f} s, {self.work}"
            print(CLEAR + line, end="", file=self._terminal, flush=True)
            self._ended.wait(REFRESH)
        print(CLEAR, end="", file=self._terminal, flush=True)
