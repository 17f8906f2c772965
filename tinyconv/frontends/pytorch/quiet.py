"""Keeps what torch prints, logs and warns of during an import off the terminal.

A failed export prints the whole graph so far, and logs pages of advice for torch's own users. What
went wrong is in the exception too. Other threads, and the model's own code, are heard as ever.
"""

from __future__ import annotations

import builtins
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from tinyconv.frontends.pytorch.frames import is_in_library, is_in_torch
from tinyconv.torch_internals import printing_partial_graphs_with


@contextmanager
def silencing_torch() -> Iterator[None]:
    """Does so for this thread. The logs that the user has asked for with TORCH_LOGS stay."""
    silencer = _Silencer()
    ignore_torchs: Any = "ignore", None, Warning, silencer, 0
    filters: Any = warnings.filters

    def remove_filter() -> None:
        with suppress(ValueError):
            filters.remove(ignore_torchs)

    with ExitStack() as cleanup:
        # `catch_warnings` would undo the changes that other threads make meanwhile.
        filters.insert(0, ignore_torchs)
        cleanup.callback(remove_filter)
        for handler in _handlers():
            handler.addFilter(silencer)
            cleanup.callback(handler.removeFilter, silencer)
        cleanup.enter_context(printing_partial_graphs_with(silencer.print))
        yield


def _handlers() -> set[logging.Handler]:
    """Returns every handler that one of torch's loggers can reach."""
    loggers = dict(logging.root.manager.loggerDict)
    torchs = [logger for name, logger in loggers.items() if _is_torchs_logger(name)]
    handlers = {handler for x in (logging.root, *torchs) for handler in getattr(x, "handlers", ())}
    return handlers | ({logging.lastResort} if logging.lastResort else set())


def _is_torchs_logger(name: str) -> bool:
    return name.partition(".")[0] == "torch"


class _Silencer:
    """Serves as a filter of logs, as a pattern in a filter of warnings, and as `print`."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def filter(self, record: logging.LogRecord) -> bool:
        is_unasked = record.levelno >= logging.WARNING and _is_torchs_logger(record.name)
        return not (is_unasked and threading.get_ident() == self._thread)

    def match(self, blamed_module: str) -> bool:
        """Tells whether the warning in hand is torch's. It may blame the user's module for it."""
        frame = sys._getframe(1)
        while is_in_library(frame) and frame.f_back:
            frame = frame.f_back
        return threading.get_ident() == self._thread and is_in_torch(frame)

    def print(self, *args: Any, **options: Any) -> None:
        if threading.get_ident() != self._thread:
            builtins.print(*args, **options)
