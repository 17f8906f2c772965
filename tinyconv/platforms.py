"""Refuses a machine that tinyconv cannot run on, before something more obscure goes wrong.

The package imports this module first, which checks the operating system. `runtime/cpu/host.py`
checks the processor against the table of CPU families when it is imported in turn.
"""

import platform
import sys
from collections.abc import Iterable
from typing import NoReturn

from tinyconv.errors import TargetError

SYSTEMS = ("linux", "darwin")


class PlatformError(TargetError, ImportError):
    """tinyconv cannot run here. Code that treats it as optional catches this as an ImportError."""


def _refuse(requirement: str) -> NoReturn:
    if sys.platform in ("win32", "cygwin"):
        machine = f"Windows on {platform.machine()}, where it needs WSL"
    else:
        machine = f"{sys.platform} on {platform.machine()}"
    raise PlatformError(f"tinyconv runs on Linux and macOS, {requirement}; this is {machine}")


def check_system() -> None:
    """Raises PlatformError unless this is 64-bit Python on Linux or macOS."""
    if sys.platform not in SYSTEMS or sys.maxsize < 2**32:
        _refuse("with 64-bit Python")


def check_processor(names: Iterable[str], titles: Iterable[str]) -> None:
    """Raises PlatformError, which lists `titles`, unless this processor has one of the `names`."""
    if platform.machine().lower() not in names:
        _refuse(f"on {' or '.join(titles)}")


check_system()
