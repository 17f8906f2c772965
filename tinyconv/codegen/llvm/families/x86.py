"""x86-64, from SSE2 to AVX-512, and the `cpuid` test by which exported code checks its host."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from typing import ClassVar, Literal, NamedTuple

from tinyconv.codegen.llvm.families.family import (
    Architecture,
    CpuFamily,
    DotIntrinsic,
    SpinHint,
    enabled_features,
)
from tinyconv.ir.dtypes import DotProduct
from tinyconv.ir.target import Cpu, Prices

# A Zen's cores may have no cache in common, and then a line from another costs as much as memory.
ZEN_PRICES = Prices(
    foreign_byte=0.4, written_byte=0.1, uneven=0.04, fork=6000, load_delay=0.12, far_copy=0.6
)
XEON_PRICES = Prices(
    memory_byte=0.14, foreign_byte=0.11, written_byte=0.06, cache_edge=0.2, read_again=1.3,
    new_lines=2.1, broken_run=0.76, not_overlapped=0.9, uneven=0.14, instruction=0.024, tile=80,
    task=120, copy=5.5, transpose=4.1, linear_map=2.0, epilogue=0.4, load_delay=0.19,
    sliding_load=3.0,
)  # fmt: skip

_SSE4 = "+sse2,+sse3,+ssse3,+sse4.1,+sse4.2,+popcnt"
_AVX2 = f"{_SSE4},+avx,+avx2,+fma,+bmi,+bmi2,+f16c,+lzcnt,+movbe"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"


def _at_every_width(prefix: str) -> dict[int, str]:
    return {bits: f"{prefix}.{bits}" for bits in (128, 256, 512)}


class X86(CpuFamily):
    name = "x86_64"
    aliases = ("amd64",)
    title = "x86-64"
    architectures: ClassVar[Mapping[str, Architecture]] = {
        "x86-64": Architecture("x86-64", "+sse2"),
        "x86-64-v2": Architecture("x86-64-v2", _SSE4),
        "x86-64-v3": Architecture("x86-64-v3", _AVX2),
        "x86-64-v4": Architecture("x86-64-v4", _AVX512),
        "x86-64-v4-vnni": Architecture("x86-64-v4", f"{_AVX512},+avx512vnni"),
    }
    dot_intrinsics: ClassVar[Mapping[str, DotIntrinsic]] = {
        "vpdpbusd": DotIntrinsic(_at_every_width("x86.avx512.vpdpbusd"), "i32"),
        "vpdpwssd": DotIntrinsic(_at_every_width("x86.avx512.vpdpwssd"), "i32"),
        "vdpbf16ps": DotIntrinsic(_at_every_width("x86.avx512bf16.dpbf16ps"), "bfloat"),
        "pmaddwd": DotIntrinsic(
            {128: "x86.sse2.pmadd.wd", 256: "x86.avx2.pmadd.wd", 512: "x86.avx512.pmaddw.d.512"},
            "i16",
        ),
    }
    spin_hint = SpinHint("x86.sse2.pause")
    baseline_attributes = 'noinline nounwind "target-cpu"="x86-64" "target-features"="+sse2"'

    def describe(self, triple: str, model: str, features: str) -> Cpu:
        enabled = set(enabled_features(features))
        has_avx, has_avx512 = "avx" in enabled, "avx512f" in enabled
        has_fma = "fma" in enabled or has_avx512
        # AMD's first cores of each vector width take two cycles over a vector on each port.
        is_half_rate = model == ("znver4" if has_avx512 else "znver1")
        vectors_per_cycle = 1.0 if is_half_rate else 2.0
        cpu = Cpu(
            triple,
            model,
            features,
            vector_bytes=32 if has_avx else 16,
            registers=16,
            multiply_adds=vectors_per_cycle if has_fma else 1.0,
            fused=has_fma,
            loads=vectors_per_cycle,
            broadcast=1.0 if has_avx else 2.0,  # SSE loads an element and then shuffles it.
            has_masks=has_avx,
        )
        if has_avx512:
            cpu = replace(
                cpu, vector_bytes=64, registers=32, latency=4, l2=1 << 20, folds_broadcasts=True
            )
        if has_avx and has_fma:
            cpu = replace(cpu, prices=ZEN_PRICES if _is_zen(cpu) else XEON_PRICES)
        return replace(cpu, dots=tuple(_dot_products(cpu, enabled)))

    def host_features(self, reported: dict[str, bool]) -> dict[str, bool]:
        # Kernels gain nothing by other features, and saved code runs on more machines without them.
        useful = {*CPUID_BITS, *IMPLIED_FEATURES}
        return {name: is_on and name in useful for name, is_on in reported.items()} | {"sse2": True}

    def for_export(self, cpu: Cpu, dots: Set[str]) -> Cpu:
        def is_needed(feature: str) -> bool:
            if feature == "avxvnni" and cpu.vector_bytes > 32:  # It has no 512-bit form.
                return False
            if feature in DOTS_OF_FEATURE:
                return not dots.isdisjoint(DOTS_OF_FEATURE[feature])
            return True

        dropped = [name for name in enabled_features(cpu.features) if not is_needed(name)]
        kept = [feature for feature in cpu.features.split(",") if feature[1:] not in dropped]
        return replace(cpu, features=",".join([*kept, *(f"-{name}" for name in dropped)]))

    def emit_support_test(self, cpu: Cpu, symbol: str) -> str:
        tests = _register_tests(enabled_features(cpu.features))
        lines = [
            f"define i32 @{symbol}() {self.baseline_attributes} {{",
            "  %registers = alloca [4 x i32]",
        ]
        for n, test in enumerate(tests):
            operand = f"u0x{test.operand:x}"
            compare = f"uge i32 %word{n}" if test.kind == "at least" else f"eq i32 %bits{n}"
            lines += [
                f"  call void @{test.query}(i32 u0x{test.leaf:x}, ptr %registers)",
                f"  %address{n} = getelementptr i32, ptr %registers, i64 {test.register}",
                f"  %word{n} = load i32, ptr %address{n}",
                f"  %bits{n} = and i32 %word{n}, {operand}",
                f"  %has{n} = icmp {compare}, {operand}",
                f"  br i1 %has{n}, label %passed{n}, label %failed",
                f"passed{n}:",
            ]
        lines += ["  ret i32 1", "failed:", "  ret i32 0", "}"]
        lines += map(_emit_query, dict.fromkeys(test.query for test in tests))
        return "\n".join(lines) + "\n"


def _is_zen(cpu: Cpu) -> bool:
    return cpu.model.startswith("znver")


def _dot_products(cpu: Cpu, enabled: Set[str]) -> Iterator[DotProduct]:
    """Yields the dot-product instructions that work on whole vectors, the fastest first."""
    lanes = cpu.lanes("int32")
    is_avx512 = cpu.vector_bytes == 64
    vnni_feature = "avx512vnni" if is_avx512 else "avxvnni"
    pmaddwd_feature = {16: "sse2", 32: "avx2", 64: "avx512bw"}[cpu.vector_bytes]
    if vnni_feature in enabled:
        yield DotProduct("vpdpbusd", "uint8", "int8", lanes)
        yield DotProduct("vpdpwssd", "int16", "int16", lanes)
    elif pmaddwd_feature in enabled:
        # `pmaddubsw` would take bytes, but it saturates.
        yield DotProduct("pmaddwd", "int16", "int16", lanes, slots=1.5, accumulates=False)
    if "avx512bf16" in enabled and is_avx512 and _is_zen(cpu):  # Intel's is slower than float32.
        yield DotProduct("vdpbf16ps", "bfloat16", "bfloat16", lanes)


# The rest of this file is the support test of exported code.

# Each query is a function of (leaf, registers), which stores the processor's answer in `registers`.
# They are machine code, since LLVM's assembler is not loaded when it cross-compiles.
QUERY_CODE = {
    # push rbx; mov eax, edi; xor ecx, ecx; cpuid; store all four; pop rbx; ret
    "cpuid": "53 89f8 31c9 0fa2 8906 895e04 894e08 89560c 5b c3",
    # The same for subleaf 1, with `mov ecx, 1`.
    "cpuid1": "53 89f8 b901000000 0fa2 8906 895e04 894e08 89560c 5b c3",
    # xor ecx, ecx; xgetbv; store eax; ret
    "xgetbv": "31c9 0f01d0 8906 c3",
}
EAX, EBX, ECX, EDX = range(4)


class _CpuidBit(NamedTuple):
    """Where `cpuid` reports a feature."""

    leaf: int
    register: int
    bit: int
    query: str = "cpuid"


CPUID_BITS = {
    "sse3": _CpuidBit(1, ECX, 0),
    "ssse3": _CpuidBit(1, ECX, 9),
    "fma": _CpuidBit(1, ECX, 12),
    "sse4.1": _CpuidBit(1, ECX, 19),
    "sse4.2": _CpuidBit(1, ECX, 20),
    "movbe": _CpuidBit(1, ECX, 22),
    "popcnt": _CpuidBit(1, ECX, 23),
    "avx": _CpuidBit(1, ECX, 28),
    "f16c": _CpuidBit(1, ECX, 29),
    "bmi": _CpuidBit(7, EBX, 3),
    "avx2": _CpuidBit(7, EBX, 5),
    "bmi2": _CpuidBit(7, EBX, 8),
    "avx512f": _CpuidBit(7, EBX, 16),
    "avx512dq": _CpuidBit(7, EBX, 17),
    "avx512cd": _CpuidBit(7, EBX, 28),
    "avx512bw": _CpuidBit(7, EBX, 30),
    "avx512vl": _CpuidBit(7, EBX, 31),
    "avx512vnni": _CpuidBit(7, ECX, 11),
    "avxvnni": _CpuidBit(7, EAX, 4, "cpuid1"),
    "avx512bf16": _CpuidBit(7, EAX, 5, "cpuid1"),
    "lzcnt": _CpuidBit(0x8000_0001, ECX, 5),
}
# Each of these is in every x86-64 processor, or comes with a feature above. So it needs no test.
IMPLIED_FEATURES = ("64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2", "crc32", "evex512")
# A program asks for one of these features only if it uses one of the instructions.
DOTS_OF_FEATURE = {
    "avx512vnni": ("vpdpbusd", "vpdpwssd"),
    "avxvnni": ("vpdpbusd", "vpdpwssd"),
    "avx512bf16": ("vdpbf16ps",),
}
# The sets of registers that the operating system must save for a feature, as `xgetbv` reports them.
SAVED_STATE = {"avx": 0b110, "avx512f": 0b1110_0110}
OSXSAVE = 1 << 27  # This is in ecx of leaf 1. Without it, `xgetbv` is an illegal instruction.


class _RegisterTest(NamedTuple):
    """A comparison of one register of a query's answer with a number."""

    query: str
    leaf: int
    register: int
    kind: Literal["at least", "has bits"]
    operand: int


def _register_tests(features: list[str]) -> list[_RegisterTest]:
    """Returns the tests for all `features`, in an order in which each is safe to make."""
    masks: dict[tuple[str, int, int], int] = {}
    for place in (CPUID_BITS[feature] for feature in features if feature in CPUID_BITS):
        word = place.query, place.leaf, place.register
        masks[word] = masks.get(word, 0) | 1 << place.bit
    tests = []
    if ("cpuid", 7, EBX) in masks:  # Leaf 0 gives the highest leaf that there is.
        tests.append(_RegisterTest("cpuid", 0, EAX, "at least", 7))
    if state := max((SAVED_STATE.get(feature, 0) for feature in features), default=0):
        tests.append(_RegisterTest("cpuid", 1, ECX, "has bits", OSXSAVE))
        tests.append(_RegisterTest("xgetbv", 0, EAX, "has bits", state))
    return tests + [_RegisterTest(*word, "has bits", mask) for word, mask in masks.items()]


def _emit_query(query: str) -> str:
    """Returns an LLVM function that consists of a query's machine code, given as its prologue."""
    code = bytes.fromhex(QUERY_CODE[query])
    escaped = "".join(f"\\{byte:02x}" for byte in code)
    return (
        f"define internal void @{query}(i32 %leaf, ptr %registers) naked optnone "
        f'{X86.baseline_attributes} prologue [{len(code)} x i8] c"{escaped}" {{ unreachable }}'
    )
