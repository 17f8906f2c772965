"""Pauses Python's garbage collector, during a compilation or the capture of a CUDA graph."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Pauses:
    """Tracks the pauses of all threads. The collector resumes when the last one ends.

    A pause is a token and not a count, so that ending one that Ctrl-C kept from beginning is safe.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.active: set[object] = set()
        self.was_enabled = False  # whether the collector was on before the pauses
        self.is_first = True  # whether it has yet to resume from one

    def begin(self, pause: object) -> None:
        with self.lock:
            self.active.add(pause)
            self.was_enabled |= gc.isenabled()
            gc.disable()

    def end(self, pause: object) -> None:
        with self.lock:
            self.active.discard(pause)
            if self.was_enabled and not self.active:
                self.was_enabled = False
                # Most of what a process's first compilation makes stays, as modules and caches.
                # This moves it to the oldest generation without a walk, unless that would thaw
                # what the application has frozen.
                if self.is_first and not gc.get_freeze_count():
                    gc.freeze()
                    gc.unfreeze()
                self.is_first = False
                gc.enable()

    def end_all_after_fork(self) -> None:
        """Starts afresh in a child process, which lacks the threads that would end the pauses."""
        self.lock = threading.RLock()
        self.active = set()
        self.end(None)


_pauses = _Pauses()
os.register_at_fork(after_in_child=_pauses.end_all_after_fork)


@contextmanager
def without_collections() -> Iterator[None]:
    """Keeps the collector from running by itself, in any thread.

    The passes make many objects and few cycles, and one full collection walks all of torch.
    During the capture of a CUDA graph, a destructor that calls the driver would spoil it.
    """
    pause = object()
    try:
        _pauses.begin(pause)
        yield
    finally:
        _pauses.end(pause)
