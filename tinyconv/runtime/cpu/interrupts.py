"""Lets Ctrl-C end a long call.

Python handles a signal only on the main thread, and only once native code has returned. So a long
call runs on another thread while the main one waits. On Ctrl-C, that sets a flag which generated
code tests between kernels, between tasks and in long loops.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

from tinyconv.ir.module import Module
from tinyconv.ir.sizes import size_hint
from tinyconv.ir.work import count_accesses

# So many loads and stores take some tenths of a second, beside which a new thread costs nothing.
LONG_CALL = 1 << 31
ACCESSES_PER_STREAMED_BYTE = 2  # A byte to or from memory takes as long as this many.
POLL_SECONDS = 0.05


def work_of(module: Module) -> int:
    """Estimates a call's time at the size hints, in loads and stores that hit the cache."""
    streamed = sum(module.slots[name].buffer.bytes for c in module.calls for name in c.arguments)
    accesses = sum(count_accesses(k.body) * len(module.calls_of(k)) for k in module.kernels)
    return max(accesses, ACCESSES_PER_STREAMED_BYTE * size_hint(streamed))


def run_interruptibly(
    work: Callable[[Callable[..., None]], None],
    entry: Callable[..., None],
    cancel: Callable[[], None],
) -> None:
    """Runs `work(entry)` on another thread, where `work` makes one call of the native `entry`.

    An exception such as KeyboardInterrupt cancels the call, and is raised once the native code has
    let go of the caller's arrays. Code that starts after `cancel` touches none of them.
    """
    if threading.current_thread() is not threading.main_thread():
        return work(entry)
    outcome: Future[None] = Future()
    in_native_code = threading.Lock()

    def locked_entry(*pointers: object) -> None:
        with in_native_code:
            entry(*pointers)

    def run() -> None:
        try:
            work(locked_entry)
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=run, daemon=True).start()
        while not outcome.done():
            # A signal that reaches another thread does not end a wait, so each wait is short.
            wait([outcome], POLL_SECONDS)
    except BaseException:
        while True:
            try:
                cancel()
                with in_native_code:
                    break
            except BaseException:  # A second Ctrl-C must not end the wait.
                continue
        raise
    outcome.result()
