"""Describes this machine, or the one that `arch` names."""

from __future__ import annotations

import ctypes
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from tinyconv.errors import TargetError
from tinyconv.ir.target import ARCHITECTURES, Cpu, describe_cpu

LINUX_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
MAC_CACHES = {"l1": b"hw.l1dcachesize", "l2": b"hw.l2cachesize", "l3": b"hw.l3cachesize"}


def _sysctl(name: bytes) -> int:
    """0 if macOS does not know it."""
    value, size = ctypes.c_int64(), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(value), ctypes.byref(size), None, 0)
    return value.value


def _cache_sizes() -> dict[str, int]:
    """Data cache sizes by level, as far as the system lists them."""
    if sys.platform == "darwin":
        return {level: size for level, name in MAC_CACHES.items() if (size := _sysctl(name))}
    sizes = {}
    for size in LINUX_CACHES.glob("index*/size"):
        if size.with_name("type").read_text().strip() != "Instruction":
            level = size.with_name("level").read_text().strip()
            sizes[f"l{level}"] = int(size.read_text().strip().removesuffix("K")) << 10
    return sizes


def _host_features(triple: str) -> str:
    try:
        features = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM lists none on an Arm Mac
        features = {}
    if _instruction_set(triple) == "aarch64":
        # A model's name implies these even where the system hides them.
        features = {"sve": False, "sme": False} | features | {"neon": True}
    else:
        features |= {"sse2": True}
    return ",".join(f"{'-+'[is_on]}{name}" for name, is_on in sorted(features.items()))


@cache
def host_cpu() -> Cpu:
    triple = llvm.get_process_triple()
    cpu = describe_cpu(triple, llvm.get_host_cpu_name(), _host_features(triple))
    sizes = _cache_sizes()
    return replace(
        cpu, l1=sizes.get("l1", cpu.l1), l2=sizes.get("l2", cpu.l2), l3=sizes.get("l3", cpu.l3)
    )


def _instruction_set(triple: str) -> str:
    return triple.partition("-")[0].replace("arm64", "aarch64")


def resolve_cpu(arch: object, threads: int) -> Cpu:
    host = host_cpu()
    if arch is None:
        return replace(host, threads=threads)
    name = str(arch).lower().replace("_", "-").replace("arm64", "aarch64")
    name, for_linux = name.removesuffix("-linux"), name.endswith("-linux")
    if name not in ARCHITECTURES:
        raise TargetError(f"arch is {arch!r}; choose from {', '.join(map(repr, ARCHITECTURES))}")
    instruction_set, model, features = ARCHITECTURES[name]
    native = instruction_set == _instruction_set(host.triple)
    native &= "linux" in host.triple or not for_linux
    triple = host.triple if native else f"{instruction_set}-unknown-linux-gnu"
    return replace(describe_cpu(triple, model, features), threads=threads)


def _lacking(cpu: Cpu) -> list[str]:
    host = host_cpu()
    if cpu.triple != host.triple:
        is_foreign = _instruction_set(cpu.triple) != _instruction_set(host.triple)
        return [_instruction_set(cpu.triple) if is_foreign else "Linux"]
    return sorted(f[1:] for f in set(cpu.features.split(",")) - set(host.features.split(",")))


def is_runnable(cpu: Cpu) -> bool:
    return not _lacking(cpu)


def check_runnable(cpu: Cpu) -> None:
    if lacking := _lacking(cpu):
        raise TargetError(
            f"the program needs {', '.join(lacking)}, which this processor lacks; "
            "compile without `arch` to run it here"
        )
