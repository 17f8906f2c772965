"""Describes this machine, or the one that `arch` names."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from tinyconv.errors import TargetError
from tinyconv.ir.target import ARCHITECTURES, Cpu, describe_cpu

LINUX_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")


def _cache_sizes() -> dict[str, int]:
    """Data cache sizes by level, where Linux lists them."""
    sizes = {}
    for size in LINUX_CACHES.glob("index*/size"):
        if size.with_name("type").read_text().strip() != "Instruction":
            level = size.with_name("level").read_text().strip()
            sizes[f"l{level}"] = int(size.read_text().strip().removesuffix("K")) << 10
    return sizes


@cache
def host_cpu() -> Cpu:
    features = llvm.get_host_cpu_features().flatten()
    cpu = describe_cpu(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
    sizes = _cache_sizes()
    return replace(
        cpu, l1=sizes.get("l1", cpu.l1), l2=sizes.get("l2", cpu.l2), l3=sizes.get("l3", cpu.l3)
    )


def _instruction_set(cpu: Cpu) -> str:
    return cpu.triple.partition("-")[0].replace("arm64", "aarch64")


def resolve_cpu(arch: object, threads: int) -> Cpu:
    host = host_cpu()
    if arch is None:
        return replace(host, threads=threads)
    name = str(arch).lower().replace("_", "-").replace("arm64", "aarch64")
    if name not in ARCHITECTURES:
        raise TargetError(f"arch is {arch!r}; choose from {', '.join(map(repr, ARCHITECTURES))}")
    instruction_set, model, features = ARCHITECTURES[name]
    native = instruction_set == _instruction_set(host)
    triple = host.triple if native else f"{instruction_set}-unknown-linux-gnu"
    return replace(describe_cpu(triple, model, features), threads=threads)


def _lacking(cpu: Cpu) -> list[str]:
    host = host_cpu()
    if cpu.triple != host.triple:
        return [_instruction_set(cpu)]
    return sorted(f[1:] for f in set(cpu.features.split(",")) - set(host.features.split(",")))


def is_runnable(cpu: Cpu) -> bool:
    return not _lacking(cpu)


def check_runnable(cpu: Cpu) -> None:
    if lacking := _lacking(cpu):
        raise TargetError(
            f"the program needs {', '.join(lacking)}, which this processor lacks; "
            "compile without `arch` to run it here"
        )
