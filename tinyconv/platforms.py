"""Where tinyconv can run. Importing this anywhere else raises, before something obscure does."""

import platform
import sys

from tinyconv.errors import TargetError

SYSTEMS = ("linux", "darwin")
PROCESSORS = ("x86_64", "amd64", "aarch64", "arm64")


class PlatformError(TargetError, ImportError):
    """Whoever treats tinyconv as optional catches it as an ImportError."""


def check_platform() -> None:
    system, processor = sys.platform, platform.machine()
    if system not in SYSTEMS or processor.lower() not in PROCESSORS or sys.maxsize < 2**32:
        on_windows = system in ("win32", "cygwin")
        raise PlatformError(
            "tinyconv runs on Linux and macOS, with 64-bit Python on x86-64 or Arm; this is "
            f"{'Windows' if on_windows else system} on {processor}"
            + ", where it needs WSL"
            * on_windows
        )


check_platform()
