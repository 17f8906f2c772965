"""Exported code's test that the processor has the features which it was compiled for."""

from __future__ import annotations

from dataclasses import replace

from tinyconv.ir.target import Cpu

EAX, EBX, ECX, EDX = range(4)
EXTENDED = 0x8000_0001

# Where `cpuid` reports each: the leaf, the register and the bit.
X86_FEATURES = {
    **{f: (1, ECX, b) for f, b in {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19}.items()},
    **{f: (1, ECX, b) for f, b in {"sse4.2": 20, "movbe": 22, "popcnt": 23}.items()},
    **{f: (1, ECX, b) for f, b in {"avx": 28, "f16c": 29}.items()},
    **{f: (7, EBX, b) for f, b in {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16}.items()},
    **{f"avx512{f}": (7, EBX, b) for f, b in {"dq": 17, "cd": 28, "bw": 30, "vl": 31}.items()},
    "lzcnt": (EXTENDED, ECX, 5),
}
# Each of these is in every x86-64 processor, or comes with one of those.
X86_UNCHECKED = ("64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2", "crc32", "evex512")

# The registers that the system must save for each, as `xgetbv` reports them.
X86_STATE = {"avx": 0b110, "avx512f": 0b1110_0110}
SYSTEM_SAVES_STATE = 1 << 27  # in ecx of leaf 1; without it, `xgetbv` is illegal

# Machine code, since LLVM's assembler is not loaded when it compiles for another processor.
QUERIES = {
    # (leaf, registers): push rbx; mov eax, edi; xor ecx, ecx; cpuid; store all four; pop rbx; ret
    "cpuid": "53 89f8 31c9 0fa2 8906 895e04 894e08 89560c 5b c3",
    # (unused, registers): xor ecx, ecx; xgetbv; store eax; ret
    "xgetbv": "31c9 0f01d0 8906 c3",
}
# These functions, and whatever calls them, must run on the oldest processor too.
OLDEST_X86 = 'noinline nounwind "target-cpu"="x86-64" "target-features"="+sse2"'


def _enabled(cpu: Cpu) -> list[str]:
    return [feature[1:] for feature in cpu.features.split(",") if feature.startswith("+")]


def checkable(cpu: Cpu) -> Cpu:
    """The processor without the features that no test here covers. Kernels gain nothing by them."""
    if not cpu.triple.startswith("x86"):
        return replace(cpu, model="generic", features="+neon")
    others = [f for f in _enabled(cpu) if f not in (*X86_FEATURES, *X86_UNCHECKED)]
    kept = [f for f in cpu.features.split(",") if f[1:] not in others]
    return replace(cpu, features=",".join([*kept, *(f"-{feature}" for feature in others)]))


def oldest_attributes(cpu: Cpu) -> str:
    return OLDEST_X86 if cpu.triple.startswith("x86") else "nounwind"


def emit_supported(cpu: Cpu, symbol: str) -> str:
    """`int symbol(void)`, for a `checkable` processor. Every 64-bit Arm processor has NEON."""
    enabled, masks = _enabled(cpu), dict[tuple[int, int], int]()
    for leaf, register, bit in (X86_FEATURES[f] for f in enabled if f in X86_FEATURES):
        masks[leaf, register] = masks.get((leaf, register), 0) | 1 << bit
    # Each test is a query, its argument, a register, and a comparison of that with a number.
    tests = [("cpuid", 0, EAX, "least", 7)] if (7, EBX) in masks else []
    if state := max((X86_STATE.get(feature, 0) for feature in enabled), default=0):
        tests += [("cpuid", 1, ECX, "and", SYSTEM_SAVES_STATE), ("xgetbv", 0, EAX, "and", state)]
    tests += [("cpuid", *place, "and", mask) for place, mask in masks.items()]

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
