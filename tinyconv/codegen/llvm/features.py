"""Exported code's test that the processor has the features which it was compiled for."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace

from tinyconv.ir.target import Cpu

EAX, EBX, ECX, EDX = range(4)
EXTENDED = 0x8000_0001
SECOND_PART = 1 << 16  # marks a leaf that is asked for with 1 in ecx

# Where `cpuid` reports each: the leaf, the register and the bit.
X86_FEATURES = {
    **{f: (1, ECX, b) for f, b in {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19}.items()},
    **{f: (1, ECX, b) for f, b in {"sse4.2": 20, "movbe": 22, "popcnt": 23}.items()},
    **{f: (1, ECX, b) for f, b in {"avx": 28, "f16c": 29}.items()},
    **{f: (7, EBX, b) for f, b in {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16}.items()},
    **{f"avx512{f}": (7, EBX, b) for f, b in {"dq": 17, "cd": 28, "bw": 30, "vl": 31}.items()},
    "lzcnt": (EXTENDED, ECX, 5),
    "avx512vnni": (7, ECX, 11),
    "avxvnni": (SECOND_PART | 7, EAX, 4),
    "avx512bf16": (SECOND_PART | 7, EAX, 5),
}
# Code asks for one of these only if it uses one of the instructions.
FOR_DOTS = {
    "avx512vnni": ("vpdpbusd", "vpdpwssd"),
    "avxvnni": ("vpdpbusd", "vpdpwssd"),
    "avx512bf16": ("vdpbf16ps",),
    "dotprod": ("sdot",),
}
AT_HWCAP, HWCAP_ASIMDDP = 16, 1 << 20  # Linux's word of Arm features, and the bit for `sdot`
# Each of these is in every x86-64 processor, or comes with one of those.
X86_UNCHECKED = ("64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2", "crc32", "evex512")

# The registers that the system must save for each, as `xgetbv` reports them.
X86_STATE = {"avx": 0b110, "avx512f": 0b1110_0110}
SYSTEM_SAVES_STATE = 1 << 27  # in ecx of leaf 1; without it, `xgetbv` is illegal

# Machine code, since LLVM's assembler is not loaded when it compiles for another processor.
QUERIES = {
    # (leaf, registers): push rbx; mov eax, edi; xor ecx, ecx; cpuid; store all four; pop rbx; ret
    "cpuid": "53 89f8 31c9 0fa2 8906 895e04 894e08 89560c 5b c3",
    # The same with `mov ecx, 1`.
    "cpuid1": "53 89f8 b901000000 0fa2 8906 895e04 894e08 89560c 5b c3",
    # (unused, registers): xor ecx, ecx; xgetbv; store eax; ret
    "xgetbv": "31c9 0f01d0 8906 c3",
}
# These functions, and whatever calls them, must run on the oldest processor too.
OLDEST_X86 = 'noinline nounwind "target-cpu"="x86-64" "target-features"="+sse2"'


def _enabled(cpu: Cpu) -> list[str]:
    return [feature[1:] for feature in cpu.features.split(",") if feature.startswith("+")]


def checkable(cpu: Cpu, dots: Set[str]) -> Cpu:
    """The processor without the features that no test here covers. Kernels gain nothing by them."""
    if not cpu.triple.startswith("x86"):
        return replace(cpu, model="generic", features="+neon" + ",+dotprod" * bool(dots))
    others = [f for f in _enabled(cpu) if f not in (*X86_FEATURES, *X86_UNCHECKED)]
    others += [f for f in _enabled(cpu) if f in FOR_DOTS and dots.isdisjoint(FOR_DOTS[f])]
    others += ["avxvnni"] * (cpu.vector_bytes > 32)
    kept = [f for f in cpu.features.split(",") if f[1:] not in others]
    return replace(cpu, features=",".join([*kept, *(f"-{feature}" for feature in others)]))


def oldest_attributes(cpu: Cpu) -> str:
    return OLDEST_X86 if cpu.triple.startswith("x86") else "nounwind"


def emit_supported(cpu: Cpu, symbol: str) -> str:
    """`int symbol(void)`, for a `checkable` processor. Every 64-bit Arm processor has NEON."""
    enabled, masks = _enabled(cpu), dict[tuple[int, int], int]()
    if "dotprod" in enabled and "linux" in cpu.triple:  # every Arm Mac has it
        return (
            f"declare i64 @getauxval(i64)\ndefine i32 @{symbol}() nounwind {{\n"
            f"  %word = call i64 @getauxval(i64 {AT_HWCAP})\n"
            f"  %bit = and i64 %word, {HWCAP_ASIMDDP}\n  %has = icmp ne i64 %bit, 0\n"
            "  %result = zext i1 %has to i32\n  ret i32 %result\n}\n"
        )
    for leaf, register, bit in (X86_FEATURES[f] for f in enabled if f in X86_FEATURES):
        masks[leaf, register] = masks.get((leaf, register), 0) | 1 << bit
    # Each test is a query, its argument, a register, and a comparison of that with a number.
    tests = [("cpuid", 0, EAX, "least", 7)] if (7, EBX) in masks else []
    if state := max((X86_STATE.get(feature, 0) for feature in enabled), default=0):
        tests += [("cpuid", 1, ECX, "and", SYSTEM_SAVES_STATE), ("xgetbv", 0, EAX, "and", state)]
    for (leaf, register), mask in masks.items():
        query = "cpuid1" if leaf & SECOND_PART else "cpuid"
        tests.append((query, leaf & ~SECOND_PART, register, "and", mask))

    lines = [f"define i32 @{symbol}() {oldest_attributes(cpu)} {{", "  %got = alloca [4 x i32]"]
    for n, (query, argument, register, kind, number) in enumerate(tests):
        compare = f"icmp uge i32 %word{n}" if kind == "least" else f"icmp eq i32 %bits{n}"
        lines += [
            f"  call void @{query}(i32 u0x{argument:x}, ptr %got)",
            f"  %cell{n} = getelementptr i32, ptr %got, i64 {register}",
            f"  %word{n} = load i32, ptr %cell{n}",
            f"  %bits{n} = and i32 %word{n}, u0x{number:x}",
            f"  %has{n} = {compare}, u0x{number:x}",
            f"  br i1 %has{n}, label %passed{n}, label %failed",
            f"passed{n}:",
        ]
    lines += ["  ret i32 1", "failed:", "  ret i32 0", "}"]
    for query in dict.fromkeys(test[0] for test in tests):
        code = bytes.fromhex(QUERIES[query])
        data = f'[{len(code)} x i8] c"' + "".join(f"\\{byte:02x}" for byte in code) + '"'
        head = f"define internal void @{query}(i32 %leaf, ptr %got) naked optnone {OLDEST_X86}"
        lines.append(f"{head} prologue {data} {{ unreachable }}")
    return "\n".join(lines) + "\n"
