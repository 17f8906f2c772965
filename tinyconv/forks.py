"""Makes a fork wait for locks, which its child would otherwise find held for ever.

One of them guards the compiler's late imports. A child could never finish an import that another
thread of its parent had begun, so those on the way to compiling stand in `with IMPORTING:`.
"""

from __future__ import annotations

import os
import threading
from typing import Any

IMPORTING = threading.RLock()

# A fork takes these in order, and so must any thread that holds two.
_locks: list[Any] = [IMPORTING]
_first_process = os.getpid()


def is_forked() -> bool:
    """Tells whether this process comes from a fork of the one that imported the package."""
    return os.getpid() != _first_process


def wait_for_at_fork(lock: Any) -> None:
    """Makes every fork wait for a reentrant lock. Call it only while the package is imported."""
    _locks.append(lock)


def _acquire_all() -> None:
    for lock in _locks:
        lock.acquire()


def _release_all() -> None:
    for lock in _locks:
        lock.release()


os.register_at_fork(before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all)
