"""Finds how many cores and how much memory this process may use, within a container's limits."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

from tinyconv.errors import LimitError

MEMBERSHIP = Path("/proc/self/cgroup")  # lists this process's control groups
GROUPS = Path("/sys/fs/cgroup")  # has a folder for each group


def _words(path: Path) -> list[str]:
    """Returns the words in a file, or none if it cannot be read."""
    try:
        return os.fsdecode(path.read_bytes()).split()
    except OSError:
        return []


def _groups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's control group and its ancestors, for a controller."""
    for line in _words(MEMBERSHIP):
        # A line is "id:controllers:path". Version 2 of cgroups names no controller.
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            root = GROUPS / controller if controllers else GROUPS
            innermost = Path(path.lstrip("/"))
            yield from (root / group for group in (innermost, *innermost.parents))


def _numbers(group: Path, *files: str) -> list[int]:
    """Returns the numbers in a group's files, without "max" and -1, which mean no limit."""
    return [int(word) for file in files for word in _words(group / file) if word.isdecimal()]


def usable_cores() -> int:
    """Returns the cores in the affinity mask, or the CPU quota rounded up if that is less."""
    has_affinity = hasattr(os, "sched_getaffinity")  # macOS has none.
    cores = len(os.sched_getaffinity(0)) if has_affinity else (os.cpu_count() or 1)
    for group in _groups("cpu"):
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                cores = min(cores, math.ceil(quota / period))
    return cores


def usable_memory() -> int:
    """Returns the bytes of physical memory, or the container's limit if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _groups("memory"):
        limits += _numbers(group, "memory.max", "memory.limit_in_bytes")
    return min(limits)


def check_fits(what: str, size: int) -> None:
    """Raises LimitError if `size` bytes exceed the usable memory. `what` starts the message."""
    memory = usable_memory()
    if size > memory:
        raise LimitError(
            f"{what} needs {size / 2**30:.3g} GiB, and this process may use "
            f"{memory / 2**30:.3g}; use a smaller batch or image"
        )
