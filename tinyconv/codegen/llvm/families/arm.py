"""64-bit Arm. Generated code uses NEON, which every such processor has, and `sdot` if it can."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import replace
from typing import ClassVar

from tinyconv.codegen.llvm.families.family import (
    Architecture,
    CpuFamily,
    DotIntrinsic,
    SpinHint,
    emit_always_supported,
    enabled_features,
)
from tinyconv.ir.dtypes import DotProduct
from tinyconv.ir.target import Cpu

AT_HWCAP = 16  # asks Linux's `getauxval` for a word of feature bits
HWCAP_ASIMDDP = 1 << 20  # the bit for `sdot`

SDOT_TEST = """\
declare i64 @getauxval(i64)
define i32 @{symbol}() nounwind {{
  %word = call i64 @getauxval(i64 {word})
  %bit = and i64 %word, {bit}
  %has = icmp ne i64 %bit, 0
  %result = zext i1 %has to i32
  ret i32 %result
}}
"""


class Arm(CpuFamily):
    name = "aarch64"
    aliases = ("arm64",)
    title = "Arm"
    architectures: ClassVar[Mapping[str, Architecture]] = {
        "aarch64": Architecture("generic", "+neon"),
        "aarch64-dotprod": Architecture("generic", "+neon,+dotprod"),
    }
    dot_intrinsics: ClassVar[Mapping[str, DotIntrinsic]] = {
        "sdot": DotIntrinsic({128: "aarch64.neon.sdot.v4i32.v16i8"}, "i8"),
    }
    spin_hint = SpinHint("aarch64.hint", "i32", "1")  # `yield`

    def describe(self, triple: str, model: str, features: str) -> Cpu:
        has_sdot = "dotprod" in enabled_features(features)
        return Cpu(
            triple,
            model,
            features,
            vector_bytes=16,
            registers=32,
            multiply_adds=2.0,
            latency=4,
            l1=64 << 10,
            dots=(DotProduct("sdot", "int8", "int8", lanes=4),) if has_sdot else (),
        )

    def host_features(self, reported: dict[str, bool]) -> dict[str, bool]:
        # A model's name implies SVE and SME, even where the operating system has turned them off.
        return {"sve": False, "sme": False} | reported | {"neon": True}

    def for_export(self, cpu: Cpu, dots: Set[str]) -> Cpu:
        return replace(cpu, model="generic", features="+neon,+dotprod" if dots else "+neon")

    def emit_support_test(self, cpu: Cpu, symbol: str) -> str:
        # Every Arm Mac has `sdot`, so only Linux has to ask.
        if "dotprod" in enabled_features(cpu.features) and "linux" in cpu.triple:
            return SDOT_TEST.format(symbol=symbol, word=AT_HWCAP, bit=HWCAP_ASIMDDP)
        return emit_always_supported(symbol)
