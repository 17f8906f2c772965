"""Describes this machine's CPU, or the one that the option `arch` names, as an `ir.target.Cpu`."""

from __future__ import annotations

import ctypes
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from tinyconv.codegen.llvm.families import ARCHITECTURES, FAMILIES, describe_cpu, family_of
from tinyconv.codegen.llvm.families.family import enabled_features
from tinyconv.errors import TargetError
from tinyconv.ir.target import Cpu
from tinyconv.platforms import check_processor

LINUX_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
MAC_CACHES = {"l1": b"hw.l1dcachesize", "l2": b"hw.l2cachesize", "l3": b"hw.l3cachesize"}

check_processor(
    names=[name for family in FAMILIES for name in (family.name, *family.aliases)],
    titles=[family.title for family in FAMILIES],
)


def _sysctl(name: bytes) -> int:
    """Returns the number that macOS has under this name, or 0 if it has none."""
    value, size = ctypes.c_int64(), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(value), ctypes.byref(size), None, 0)
    return value.value


def _cache_sizes() -> dict[str, int]:
    """Returns the bytes of the data caches "l1", "l2" and "l3", as far as the system lists them."""
    if sys.platform == "darwin":
        return {level: size for level, name in MAC_CACHES.items() if (size := _sysctl(name))}
    sizes = {}
    for size_file in LINUX_CACHES.glob("index*/size"):
        if size_file.with_name("type").read_text().strip() != "Instruction":
            level = size_file.with_name("level").read_text().strip()
            sizes[f"l{level}"] = int(size_file.read_text().strip().removesuffix("K")) << 10
    return sizes


def _host_features(triple: str) -> str:
    """Returns this machine's features as a list for LLVM: "+avx2,-avx512f"."""
    try:
        reported = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM lists none on an Arm Mac.
        reported = {}
    features = sorted(family_of(triple).host_features(reported).items())
    return ",".join(f"+{name}" if is_on else f"-{name}" for name, is_on in features)


@cache
def host_cpu() -> Cpu:
    """Returns this machine's CPU, with its real cache sizes and one thread."""
    triple = llvm.get_process_triple()
    cpu = describe_cpu(triple, llvm.get_host_cpu_name(), _host_features(triple))
    sizes = _cache_sizes()
    return replace(
        cpu, l1=sizes.get("l1", cpu.l1), l2=sizes.get("l2", cpu.l2), l3=sizes.get("l3", cpu.l3)
    )


def _usual_spelling(arch: object) -> str:
    """Returns `arch` as the table spells it: "aarch64" for "ARM64", and "x86-64" for "x86_64"."""
    name = str(arch).lower()
    for family in FAMILIES:
        for alias in family.aliases:
            name = name.replace(alias, family.name)
    return name.replace("_", "-")


def resolve_cpu(arch: object, threads: int) -> Cpu:
    """Returns the CPU that `arch` names, or this machine's for None.

    Code for this machine's family is for its operating system too, unless `arch` ends in "-linux".
    Code for another family is always for Linux.
    """
    host = host_cpu()
    if arch is None:
        return replace(host, threads=threads)
    spelling = _usual_spelling(arch)
    name = spelling.removesuffix("-linux")
    if name not in ARCHITECTURES:
        raise TargetError(f"arch is {arch!r}; choose from {', '.join(map(repr, ARCHITECTURES))}")
    family = ARCHITECTURES[name]
    needs_other_system = spelling.endswith("-linux") and "linux" not in host.triple
    if family is family_of(host.triple) and not needs_other_system:
        triple = host.triple
    else:
        triple = f"{family.name}-unknown-linux-gnu"
    return replace(family.describe(triple, *family.architectures[name]), threads=threads)


def _lacking(cpu: Cpu) -> list[str]:
    """Returns the names of what code for `cpu` needs and this machine does not have."""
    host = host_cpu()
    if cpu.triple != host.triple:
        family = family_of(cpu.triple)
        return ["Linux" if family is family_of(host.triple) else family.name]
    return sorted({*enabled_features(cpu.features)} - {*enabled_features(host.features)})


def is_runnable(cpu: Cpu) -> bool:
    """Tells whether this machine can run code for `cpu`."""
    return not _lacking(cpu)


def check_runnable(cpu: Cpu) -> None:
    """Raises TargetError unless this machine can run code for `cpu`."""
    if lacking := _lacking(cpu):
        raise TargetError(
            f"the program needs {', '.join(lacking)}, which this processor lacks; "
            "compile without `arch` to run it here"
        )
