"""Lets Ctrl-C end a long call. Python handles a signal only once native code has returned."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

from tinyconv.ir.loops import Module
from tinyconv.ir.sizes import size_hint
from tinyconv.passes.cpu.parallelize import count_accesses

LONG_CALL = 1 << 31  # loads and stores: some tenths of a second, beside which a thread is free
STREAMED_BYTE = 2  # what a byte to or from memory counts as


def work_of(module: Module) -> int:
    """In loads and stores, at the typical sizes."""
    streamed = sum(module.slots[name].buffer.bytes for c in module.calls for name in c.arguments)
    accesses = sum(count_accesses(k.body) * len(module.calls_of(k)) for k in module.kernels)
    return max(accesses, STREAMED_BYTE * size_hint(streamed))


def run_interruptibly(
    work: Callable[[Callable[..., None]], None],
    entry: Callable[..., None],
    cancel: Callable[[], None],
) -> None:
    """Runs `work` on another thread, and gives it the native `entry` to call.

    An exception such as KeyboardInterrupt cancels the call, and is raised once the native code has
    let go of the caller's arrays. Code that starts after `cancel` touches none of them.
    """
    if threading.current_thread() is not threading.main_thread():
        return work(entry)
    outcome: Future[None] = Future()
    in_native_code = threading.Lock()

    def enter(*pointers: object) -> None:
        with in_native_code:
            entry(*pointers)

    def run() -> None:
        try:
            work(enter)
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=run, daemon=True).start()
        while not outcome.done():
            wait([outcome], 0.05)  # a signal that reaches another thread does not end a wait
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
