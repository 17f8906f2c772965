"""The cores and the memory that this process may use, which a container can make fewer."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

from tinyconv.errors import LimitError

MEMBERSHIP, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _words(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).split()
    except OSError:
        return []


def _groups(controller: str) -> Iterator[Path]:
    """This process's control group and those around it, in either version of the interface."""
    for line in _words(MEMBERSHIP):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own, root = Path(path.lstrip("/")), GROUPS / controller if controllers else GROUPS
            yield from (root / group for group in (own, *own.parents))


def _numbers(group: Path, *files: str) -> list[int]:
    """Those in some files. "max" and -1, which stand for no limit, are left out."""
    return [int(word) for file in files for word in _words(group / file) if word.isdecimal()]


def usable_cores() -> int:
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for group in _groups("cpu"):
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                cores = min(cores, math.ceil(quota / period))
    return cores


def usable_memory() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _groups("memory"):
        limits += _numbers(group, "memory.max", "memory.limit_in_bytes")
    return min(limits)


def check_fits(what: str, size: int) -> None:
    if size > (memory := usable_memory()):
        raise LimitError(
            f"{what} needs {size / 2**30:.3g} GiB, and this process may use "
            f"{memory / 2**30:.3g}; use a smaller batch or image"
        )
