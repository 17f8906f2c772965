"""Runs work that releases the GIL, such as hashing a file, beside the calling thread.

`concurrent.futures` would do, but it takes longer to import than the work that is saved.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

Outcome = TypeVar("Outcome")


def in_background(work: Callable[[], Outcome]) -> Callable[[], Outcome]:
    """Starts `work` on a thread. The function returned waits, and gives its result or its error."""
    results: list[Outcome] = []
    errors: list[Exception] = []

    def run() -> None:
        try:
            results.append(work())
        except Exception as error:
            errors.append(error)

    def wait() -> Outcome:
        if thread.ident is not None:
            thread.join()
        if errors:
            raise errors.pop()
        return results.pop()

    thread = threading.Thread(target=run, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # The process may start no more threads.
        run()
    return wait


def on_two_threads(tasks: Sequence[Callable[[], Outcome]]) -> list[Outcome]:
    """Returns the results of some tasks, which this thread and another take in order."""
    untaken = iter(enumerate(tasks))

    def work() -> dict[int, Outcome]:
        return {number: task() for number, task in untaken}

    theirs = in_background(work)
    results = work() | theirs()
    return [results[number] for number in range(len(tasks))]
