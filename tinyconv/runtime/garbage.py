"""Pauses Python's garbage collector while the compiler works, and frees what that has memoised."""

import atexit
import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

MOST_NEW_BLOCKS = 300_000  # of Python's allocator, which is about 30 MB
EARLY_PAUSES = 3  # A session pauses to look in the cache, to import its model, and to compile.


class _Pauses:
    """Tracks the pauses of all threads. The collector resumes when the last one ends.

    A pause is a token and not a count, so that ending one that Ctrl-C kept from beginning is safe.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.active: set[object] = set()
        self.was_enabled = False  # whether the collector was on before the pauses
        self.resumes = 0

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
                # Most of what a process's first compilations make stays, as modules and caches.
                # This moves it to the oldest generation without a walk, unless that would thaw
                # what the application has frozen.
                if self.resumes < EARLY_PAUSES and not gc.get_freeze_count():
                    gc.freeze()
                    gc.unfreeze()
                self.resumes += 1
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


_fewest_blocks = [sys.maxsize]  # at the start of a compilation, since the memoised IR was dropped


def limit_memoised_ir() -> None:
    """Drops the IR of earlier programs if there may be much, so that the next takes its memory."""
    blocks = sys.getallocatedblocks()
    if blocks - _fewest_blocks[0] > MOST_NEW_BLOCKS:
        _drop_memoised_ir()
        _fewest_blocks[0] = sys.getallocatedblocks()
    else:
        _fewest_blocks[0] = min(_fewest_blocks[0], blocks)


# Python's exit would walk it all several times, which takes a third as long as the compiling did.
@atexit.register
def _drop_memoised_ir() -> None:
    """Empties the bounded caches of the compiler's functions, and those of its interned classes."""
    packages = "tinyconv.ir.", "tinyconv.passes.", "tinyconv.codegen."
    modules = [module for name, module in sys.modules.copy().items() if name.startswith(packages)]
    members = {id(x): x for module in modules for x in vars(module).copy().values()}.values()
    classes = [x for x in members if isinstance(x, type)]
    methods = [getattr(x, "__func__", x) for kind in classes for x in vars(kind).copy().values()]
    with without_collections():
        for function in *members, *methods:
            if hasattr(type(function), "cache_info") and function.cache_info().maxsize:
                function.cache_clear()
        for kind in classes:
            if hasattr(kind, "forget_unused"):
                kind.forget_unused()
