"""Emits the functions that manage a stream's queues, which keep recent values between pushes.

    int64_t tinyconv_reserve(queue *queues, int64_t *table)    before each push; 0 if memory ran out
    void tinyconv_release(queue *queues)                       when the stream is dropped

A push needs one contiguous window of each queue: the history that it reads, the new elements that
it writes, and zeros after those. The window slides along a buffer of twice its size, so the history
is copied back to the start only when the window reaches the end:

    buffer:  | no longer needed | held | new | zeros |   free   |
                                       ^ the address that kernels get

The sizes come from the shape function's table, as `ir.loops.Queue` describes them. Reserving does
not advance the stream, so a push that fails can be tried again.
"""

from __future__ import annotations

from tinyconv.codegen.llvm.function import FunctionBuilder
from tinyconv.ir.expr import CACHE_LINE, TAIL_PADDING
from tinyconv.ir.module import Module

RESERVE = "tinyconv_reserve"
RELEASE = "tinyconv_release"
# A queue is a record of four words, which start as zeros:
#   0  the address of this push's first new byte     2  the buffer's size
#   1  the buffer                                    3  the offset in the signal of its first byte
QUEUE_BYTES = 32

DECLARATIONS = (
    "declare ptr @aligned_alloc(i64, i64)",
    "declare void @free(ptr)",
    "declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)",
    "declare void @llvm.memmove.p0.p0.i64(ptr, ptr, i64, i1)",
)

MAKE_ROOM = f"""\
; Places one queue's window for this push. Returns false if memory has run out.
define internal i1 @make_room(ptr %queue, i64 %done, i64 %held, i64 %new, i64 %ahead) #0 {{
entry:
  %buffer.at = getelementptr i64, ptr %queue, i64 1
  %size.at = getelementptr i64, ptr %queue, i64 2
  %origin.at = getelementptr i64, ptr %queue, i64 3
  %buffer = load ptr, ptr %buffer.at
  %size = load i64, ptr %size.at
  %origin = load i64, ptr %origin.at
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
  ; The buffer is reused unless it is too small, or over nine times the size that is wanted.
  %twice = shl i64 %needed, 1
  %tail_padded = add i64 %twice, {TAIL_PADDING + CACHE_LINE}
  %new.size = and i64 %tail_padded, -{CACHE_LINE}
  %spare = sub i64 %size, %new.size
  %most.spare = shl i64 %new.size, 3
  %reusable = icmp ule i64 %spare, %most.spare
  br i1 %reusable, label %move, label %allocate
allocate:
  %allocated = call ptr @aligned_alloc(i64 {CACHE_LINE}, i64 %new.size)
  %failed = icmp eq ptr %allocated, null
  br i1 %failed, label %fail, label %move
move:
  %target = phi ptr [%buffer, %slide], [%allocated, %allocate]
  %target.size = phi i64 [%size, %slide], [%new.size, %allocate]
  ; The history moves to the start. At the start of a signal it is zeros.
  %history = getelementptr i8, ptr %buffer, i64 %skipped
  %copied = select i1 %starts, i64 0, i64 %held
  %zeroed = sub i64 %held, %copied
  call void @llvm.memmove.p0.p0.i64(ptr %target, ptr %history, i64 %copied, i1 false)
  call void @llvm.memset.p0.i64(ptr %target, i8 0, i64 %zeroed, i1 false)
  %unused = select i1 %reusable, ptr null, ptr %buffer
  call void @free(ptr %unused)
  store ptr %target, ptr %buffer.at
  store i64 %target.size, ptr %size.at
  store i64 %first, ptr %origin.at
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
    """Returns the LLVM IR of the two functions and their helper. They need `DECLARATIONS`."""
    reserve = FunctionBuilder(RESERVE, "ptr %queues, ptr %table", "external", "i64")
    reserve.table = module.size_positions
    all_fit = "1"
    for number, queue in enumerate(module.queues):
        record = reserve.value(f"getelementptr i8, ptr %queues, i64 {number * QUEUE_BYTES}")
        sizes = ", ".join(f"i64 {reserve.size(size)}" for size in queue)
        fits = reserve.value(f"call i1 @make_room(ptr {record}, {sizes})")
        all_fit = reserve.value(f"select i1 {fits}, i64 {all_fit}, i64 0")
    reserve.do(f"ret i64 {all_fit}")

    release = FunctionBuilder(RELEASE, "ptr %queues", "external")
    for number in range(len(module.queues)):
        word_1 = release.value(f"getelementptr i8, ptr %queues, i64 {number * QUEUE_BYTES + 8}")
        buffer = release.value(f"load ptr, ptr {word_1}")
        release.do(f"call void @free(ptr {buffer})")
    release.do("ret void")
    return [MAKE_ROOM, reserve.text(), release.text()]
