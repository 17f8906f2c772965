"""Assembles the native runtime, which the JIT, saved programs and exported libraries all use.

    call.ll    memory, a stream's queues, and the call itself
    heap.ll    the blocks that grow during a call
    pool.ll    the thread pool
    team.ll    a pool that borrows OpenMP's threads
    posix.ll   the few functions by which those reach the operating system

It is written in LLVM IR, so that nobody needs a C compiler.
"""

from __future__ import annotations

from functools import cache
from pathlib import Path

from tinyconv.codegen.llvm.families import family_of
from tinyconv.ir.expr import TAIL_PADDING
from tinyconv.ir.target import Cpu
from tinyconv.runtime.cpu.jit import cached_object_code

SOURCES = ("call.ll", "heap.ll", "pool.ll", "team.ll", "posix.ll")

HUGE_PAGES_ON_LINUX = """\
declare i32 @madvise(ptr, i64, i32)
define internal void @host.use_huge_pages(ptr %memory, i64 %bytes) {
  %address = ptrtoint ptr %memory to i64
  %page.address = and i64 %address, -4096
  %page = inttoptr i64 %page.address to ptr
  call i32 @madvise(ptr %page, i64 %bytes, i32 14)  ; MADV_HUGEPAGE
  ret void
}
"""
NO_HUGE_PAGES = "define internal void @host.use_huge_pages(ptr, i64) { ret void }\n"


def runtime_source(cpu: Cpu) -> str:
    """Returns the runtime's LLVM IR, for a processor's family and operating system."""
    hint = family_of(cpu.triple).spin_hint
    pause = f"call void @llvm.{hint.name}({hint.parameter} {hint.argument})"
    parts = [Path(__file__).with_name(name).read_text(encoding="utf-8") for name in SOURCES]
    parts += [
        f"declare void @llvm.{hint.name}({hint.parameter})",
        f"define internal void @host.pause() {{ {pause} ret void }}",
        f"define internal i64 @tail_padding() {{ ret i64 {TAIL_PADDING} }}",
        HUGE_PAGES_ON_LINUX if "linux" in cpu.triple else NO_HUGE_PAGES,
    ]
    return "\n".join(parts)


@cache
def runtime_code(cpu: Cpu) -> bytes:
    """Returns the runtime as an object file."""
    return cached_object_code(runtime_source(cpu), cpu)
