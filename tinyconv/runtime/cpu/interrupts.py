"""Lets Ctrl-C end a long call.

Python handles a signal only on the main thread, and only once native code has returned. So a long
call runs on another thread while the main one waits. On Ctrl-C, that sets a flag which generated
code tests between kernels, between tasks and in long loops.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

POLL_SECONDS = 0.05


def run_interruptibly(
    work: Callable[[Callable[..., int]], None],
    entry: Callable[..., int],
    cancel: Callable[[], None],
) -> None:
    """Runs `work(entry)` on another thread, where `work` makes one call of the native `entry`.

    An exception such as KeyboardInterrupt cancels the call, and is raised once the native code has
    let go of the caller's arrays. Code that starts after `cancel` touches none of them.
    """
    if threading.current_thread() is not threading.main_thread():
        return work(entry)
    ended, errors = threading.Event(), []
    in_native_code = threading.Lock()

    def locked_entry(*pointers: object) -> int:
        with in_native_code:
            return entry(*pointers)

    def run() -> None:
        try:
            work(locked_entry)
        except BaseException as error:
            errors.append(error)
        ended.set()

    try:
        threading.Thread(target=run, daemon=True).start()
        # A signal that reaches another thread does not end a wait, so each wait is short.
        while not ended.wait(POLL_SECONDS):
            pass
    except BaseException:
        while True:
            try:
                cancel()
                with in_native_code:
                    break
            except BaseException:  # A second Ctrl-C must not end the wait.
                continue
        raise
    if errors:
        raise errors.pop()
