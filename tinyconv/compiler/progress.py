"""Shows a status line on the terminal while a long compilation runs."""

from __future__ import annotations

import sys
import threading
import time
from contextlib import suppress
from typing import cast

PATIENCE = 2.0  # seconds before the line appears
REFRESH = 0.1  # seconds between updates
CLEAR = "\r\x1b[K"  # returns to the start of the line and erases it

_current = threading.local()  # Its `progress` is the outermost context that the thread is in.


class Progress:
    """A context in which a thread shows `work`, which the compiler keeps up to date.

    It shows nothing unless it `is_enabled` and stderr is a terminal, and erases its line on exit.
    Within another such context, it leaves the line to that one.
    """

    def __init__(self, is_enabled: bool = True) -> None:
        self.work = ""
        self._is_enabled = is_enabled
        self._terminal = sys.stderr
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._show, daemon=True)

    def __enter__(self) -> Progress:
        if outer := getattr(_current, "progress", None):
            return cast(Progress, outer)
        _current.progress = self
        # stderr may be None, a logger's stand-in, or closed.
        with suppress(AttributeError, ValueError):
            if self._is_enabled and self._terminal.isatty():
                self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        if getattr(_current, "progress", None) is self:
            _current.progress = None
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
