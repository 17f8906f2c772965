; A call of a program: it makes room in the arena and in a stream's queues, and takes every step.
; codegen/llvm/interface.py describes a call's record, its table of sizes and its status.

%call = type { ptr, ptr, ptr, ptr, ptr, ptr, ptr }  ; as CALL_FIELDS lists them
; A program has its step function; its steps; its queues; TableLayout.arena; and its heap's blocks.
%program = type { ptr, i64, i64, i64, i64 }
; A workspace has the arena; its bytes; and the calls in a row that needed far less. For heap.ll, it
; has the blocks' records; their count; @grow_block; and the most bytes that it may hold, or 0.
%workspace = type { ptr, i64, i64, ptr, i64, ptr, i64 }

declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare void @llvm.memmove.p0.p0.i64(ptr, ptr, i64, i1)

; Memory.

; Returns zeroed bytes that start on a cache line, or null. The word before them points to the block.
define ptr @tinyconv_allocate(i64 %bytes) {
entry:
  %padded = add i64 %bytes, 128
  %block = call ptr @host.allocate(i64 %padded)
  %failed = icmp eq ptr %block, null
  br i1 %failed, label %fail, label %align
align:
  %address = ptrtoint ptr %block to i64
  %past.line = and i64 %address, 63
  %gap = sub i64 64, %past.line
  %memory = getelementptr i8, ptr %block, i64 %gap
  %block.at = getelementptr ptr, ptr %memory, i64 -1
  store ptr %block, ptr %block.at
  %large = icmp uge i64 %bytes, u0x400000
  br i1 %large, label %advise, label %done
advise:
  call void @host.use_huge_pages(ptr %memory, i64 %bytes)
  br label %done
done:
  ret ptr %memory
fail:
  ret ptr null
}

; Frees what @tinyconv_allocate gave. Null is ignored.
define void @tinyconv_free(ptr %memory) {
entry:
  %absent = icmp eq ptr %memory, null
  br i1 %absent, label %done, label %free
free:
  %block.at = getelementptr ptr, ptr %memory, i64 -1
  %block = load ptr, ptr %block.at
  call void @host.free(ptr %block)
  br label %done
done:
  ret void
}

; Returns a workspace's arena, with at least the bytes that are needed, or null if memory has run out.
; An arena is oversized if it exceeds four times the need by 32 MiB. After 16 such calls it shrinks.
define ptr @tinyconv_reserve_arena(ptr %workspace, i64 %needed) {
entry:
  %size.at = getelementptr %workspace, ptr %workspace, i64 0, i32 1
  %streak.at = getelementptr %workspace, ptr %workspace, i64 0, i32 2
  %arena = load ptr, ptr %workspace
  %size = load i64, ptr %size.at
  %streak = load i64, ptr %streak.at
  %ample = mul i64 %needed, 4
  %most = add i64 %ample, u0x2000000
  %oversized = icmp sgt i64 %size, %most
  %longer = add i64 %streak, 1
  %new.streak = select i1 %oversized, i64 %longer, i64 0
  store i64 %new.streak, ptr %streak.at
  %wasteful = icmp sgt i64 %new.streak, 16
  %absent = icmp eq ptr %arena, null
  %small = icmp slt i64 %size, %needed
  %unusable = or i1 %absent, %small
  %replaced = or i1 %unusable, %wasteful
  br i1 %replaced, label %replace, label %keep
replace:
  ; The old arena goes first, so that the two never exist together.
  call void @tinyconv_free(ptr %arena)
  %new = call ptr @tinyconv_allocate(i64 %needed)
  store ptr %new, ptr %workspace
  store i64 %needed, ptr %size.at
  store i64 0, ptr %streak.at
  ret ptr %new
keep:
  ret ptr %arena
}

; A stream's queues.
;
; A push needs one contiguous window of each queue: the history that it reads, the new elements that
; it writes, and zeros after those. The window slides along a buffer of twice its size, so the
; history is copied back to the start only when the window reaches the end:
;
;     buffer:  | no longer needed | held | new | zeros |   free   |
;                                        ^ the address that kernels get
;
; A queue's record has that address; the buffer; its size; and the offset in the signal of its first
; byte. Placing a window does not advance the stream, so a push that fails can be tried again.

%queue = type { ptr, ptr, i64, i64 }

; Places one queue's window, given its `QueueSizes`. Returns false if memory has run out.
define internal i1 @place_window(ptr %queue, ptr %sizes) {
entry:
  %four = load [4 x i64], ptr %sizes
  %done = extractvalue [4 x i64] %four, 0
  %held = extractvalue [4 x i64] %four, 1
  %new = extractvalue [4 x i64] %four, 2
  %ahead = extractvalue [4 x i64] %four, 3
  %buffer.at = getelementptr %queue, ptr %queue, i64 0, i32 1
  %size.at = getelementptr %queue, ptr %queue, i64 0, i32 2
  %origin.at = getelementptr %queue, ptr %queue, i64 0, i32 3
  %buffer = load ptr, ptr %buffer.at
  %size = load i64, ptr %size.at
  %origin = load i64, ptr %origin.at
  %padding = call i64 @tail_padding()
  %first = sub i64 %done, %held
  %skipped = sub i64 %first, %origin
  %needed = add i64 %held, %ahead
  %end = add i64 %skipped, %needed
  %end.tail_padded = add i64 %end, %padding
  %starts = icmp eq i64 %done, 0
  %overflows = icmp sgt i64 %end.tail_padded, %size
  %slides = or i1 %starts, %overflows
  br i1 %slides, label %slide, label %ready
slide:
  ; The buffer is reused unless it is too small, or over nine times the size that is wanted.
  %twice = shl i64 %needed, 1
  %new.size = add i64 %twice, %padding
  %spare = sub i64 %size, %new.size
  %most.spare = shl i64 %new.size, 3
  %reusable = icmp ule i64 %spare, %most.spare
  br i1 %reusable, label %move, label %allocate
allocate:
  %allocated = call ptr @tinyconv_allocate(i64 %new.size)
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
  call void @tinyconv_free(ptr %unused)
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
}

; Frees a workspace's memory and the buffers of some queues. The workspace may be null.
define void @tinyconv_release(ptr %workspace, ptr %queues, i64 %count) {
entry:
  %absent = icmp eq ptr %workspace, null
  br i1 %absent, label %next, label %arena
arena:
  %memory = load ptr, ptr %workspace
  call void @tinyconv_free(ptr %memory)
  call void @free_blocks(ptr %workspace)
  br label %next
next:
  %number = phi i64 [0, %entry], [0, %arena], [%number.next, %queue]
  %more = icmp slt i64 %number, %count
  br i1 %more, label %queue, label %done
queue:
  %buffer.at = getelementptr %queue, ptr %queues, i64 %number, i32 1
  %buffer = load ptr, ptr %buffer.at
  call void @tinyconv_free(ptr %buffer)
  %number.next = add i64 %number, 1
  br label %next
done:
  ret void
}

; Calls.

; Makes room for a call, by its table. Returns the arena, or null if memory has run out.
define ptr @tinyconv_reserve(ptr %call) {
entry:
  %record = load %call, ptr %call
  %program.at = extractvalue %call %record, 0
  %workspace = extractvalue %call %record, 3
  %table = extractvalue %call %record, 4
  %queues = extractvalue %call %record, 5
  %program = load %program, ptr %program.at
  %count = extractvalue %program %program, 2
  %place = extractvalue %program %program, 3
  %bytes.at = getelementptr i64, ptr %table, i64 %place
  %all.sizes = getelementptr i64, ptr %bytes.at, i64 2
  br label %next
next:
  %number = phi i64 [0, %entry], [%number.next, %queue]
  %more = icmp slt i64 %number, %count
  br i1 %more, label %queue, label %heap
queue:
  %queue.at = getelementptr %queue, ptr %queues, i64 %number
  %sizes = getelementptr [4 x i64], ptr %all.sizes, i64 %number
  %placed = call i1 @place_window(ptr %queue.at, ptr %sizes)
  %number.next = add i64 %number, 1
  br i1 %placed, label %next, label %fail
heap:
  %blocks = extractvalue %program %program, 4
  %exhausted = call i1 @prepare_blocks(ptr %workspace, i64 %blocks)
  br i1 %exhausted, label %fail, label %arena
arena:
  %bytes = load i64, ptr %bytes.at
  %memory = call ptr @tinyconv_reserve_arena(ptr %workspace, i64 %bytes)
  ret ptr %memory
fail:
  ret ptr null
}

; Tells whether a call is cancelled, or a kernel has reported an error. The status may be null.
define internal i1 @must_stop(ptr %status) alwaysinline {
entry:
  %absent = icmp eq ptr %status, null
  br i1 %absent, label %never, label %look
look:
  %flag.at = getelementptr i64, ptr %status, i64 1
  %flag = load atomic i64, ptr %flag.at monotonic, align 8
  %error = load atomic i64, ptr %status monotonic, align 8
  %either = or i64 %flag, %error
  %stops = icmp ne i64 %either, 0
  ret i1 %stops
never:
  ret i1 false
}

; Runs a program until it ends or must stop. Returns 0, or a step's error, or TOO_LARGE.
define i64 @tinyconv_call(ptr %call) {
entry:
  %record = load %call, ptr %call
  %program.at = extractvalue %call %record, 0
  %status = extractvalue %call %record, 6
  %program = load %program, ptr %program.at
  %step = extractvalue %program %program, 0
  %count = extractvalue %program %program, 1
  %too.late = call i1 @must_stop(ptr %status)
  br i1 %too.late, label %done, label %reserve
reserve:
  %arena = call ptr @tinyconv_reserve(ptr %call)
  %failed = icmp eq ptr %arena, null
  br i1 %failed, label %fail, label %next
next:
  %number = phi i64 [0, %reserve], [%number.next, %take]
  %more = icmp slt i64 %number, %count
  br i1 %more, label %ask, label %done
ask:
  %stops = call i1 @must_stop(ptr %status)
  br i1 %stops, label %done, label %take
take:
  %number.next = call i64 %step(ptr %call, ptr %arena, i64 %number)
  %erred = icmp slt i64 %number.next, 0
  br i1 %erred, label %error, label %next
error:
  ret i64 %number.next
done:
  ret i64 0
fail:
  ret i64 -2
}
