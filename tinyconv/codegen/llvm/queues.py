"""The functions that look after a stream's queues, which start as zeroed records.

    int64_t tinyconv_reserve(queue *queues, int64_t *table)    before each call; 0 if memory ran out
    void tinyconv_release(queue *queues)

A queue's cells slide along a buffer of twice the size that a call needs, so the history is copied
only when they reach its end. Everything follows from the table, so a call can be tried again.
"""

from __future__ import annotations

from tinyconv.codegen.llvm.function import Function
from tinyconv.ir.expr import CACHE_LINE, TAIL_PADDING
from tinyconv.ir.loops import Module

RESERVE, RELEASE = "tinyconv_reserve", "tinyconv_release"
# The address of this call's first byte; the buffer; its size; and the place in the signal of that.
QUEUE_BYTES = 32

DECLARATIONS = (
    "declare ptr @aligned_alloc(i64, i64)",
    "declare void @free(ptr)",
    "declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)",
    "declare void @llvm.memmove.p0.p0.i64(ptr, ptr, i64, i1)",
)

MAKE_ROOM = f"""\
define internal i1 @make_room(ptr %queue, i64 %done, i64 %held, i64 %new, i64 %ahead) #0 {{
entry:
  %buffer.cell = getelementptr i64, ptr %queue, i64 1
  %size.cell = getelementptr i64, ptr %queue, i64 2
  %origin.cell = getelementptr i64, ptr %queue, i64 3
  %buffer = load ptr, ptr %buffer.cell
  %size = load i64, ptr %size.cell
  %origin = load i64, ptr %origin.cell
  %first = sub i64 %done, %held
  %skipped = sub i64 %first, %origin
  %needed = add i64 %held, %ahead
  %end = add i64 %skipped, %needed
  %end.tail_padded = add i64 %end, {TAIL_PADDING}
  %starts = icmp eq i64 %done, 0
  %overflows = icmp sgt i64 %end.tail_padded, %size
  %slides = or i1 %starts, %overflows
  br i1 %slides, label %slide, label %ready
slide:
  %twice = shl i64 %needed, 1
  %tail_padded = add i64 %twice, {TAIL_PADDING + CACHE_LINE}
  %wanted = and i64 %tail_padded, -{CACHE_LINE}
  %spare = sub i64 %size, %wanted
  %plenty = shl i64 %wanted, 3
  %suits = icmp ule i64 %spare, %plenty
  br i1 %suits, label %move, label %allocate
allocate:
  %allocated = call ptr @aligned_alloc(i64 {CACHE_LINE}, i64 %wanted)
  %failed = icmp eq ptr %allocated, null
  br i1 %failed, label %fail, label %move
move:
  %target = phi ptr [%buffer, %slide], [%allocated, %allocate]
  %target.size = phi i64 [%size, %slide], [%wanted, %allocate]
  %history = getelementptr i8, ptr %buffer, i64 %skipped
  %copied = select i1 %starts, i64 0, i64 %held
  %zeroed = sub i64 %held, %copied
  call void @llvm.memmove.p0.p0.i64(ptr %target, ptr %history, i64 %copied, i1 false)
  call void @llvm.memset.p0.i64(ptr %target, i8 0, i64 %zeroed, i1 false)
  %unused = select i1 %suits, ptr null, ptr %buffer
  call void @free(ptr %unused)
  store ptr %target, ptr %buffer.cell
  store i64 %target.size, ptr %size.cell
  store i64 %first, ptr %origin.cell
  br label %ready
ready:
  %base = phi ptr [%buffer, %entry], [%target, %move]
  %gone = phi i64 [%skipped, %entry], [0, %move]
  %offset = add i64 %gone, %held
  %fresh = getelementptr i8, ptr %base, i64 %offset
  store ptr %fresh, ptr %queue
  %tail = getelementptr i8, ptr %fresh, i64 %new
  %zeros = sub i64 %ahead, %new
  call void @llvm.memset.p0.i64(ptr %tail, i8 0, i64 %zeros, i1 false)
  ret i1 true
fail:
  ret i1 false
}}"""


def emit_queues(module: Module) -> list[str]:
    reserve = Function(RESERVE, "ptr %queues, ptr %table", "external", "i64")
    release, reserve.table, fits = (
        Function(RELEASE, "ptr %queues", "external"),
        module.measures,
        "1",
    )
    for number, queue in enumerate(module.queues):
        record = reserve.value(f"getelementptr i8, ptr %queues, i64 {number * QUEUE_BYTES}")
        sizes = ", ".join(f"i64 {reserve.size(size)}" for size in queue)
        made = reserve.value(f"call i1 @make_room(ptr {record}, {sizes})")
        fits = reserve.value(f"select i1 {made}, i64 {fits}, i64 0")
        cell = release.value(f"getelementptr i8, ptr %queues, i64 {number * QUEUE_BYTES + 8}")
        release.do(f"call void @free(ptr {release.value(f'load ptr, ptr {cell}')})")
    reserve.do(f"ret i64 {fits}")
    release.do("ret void")
    return [MAKE_ROOM, reserve.text(), release.text()]
