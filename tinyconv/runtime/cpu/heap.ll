; The heap of a call: blocks that grow while it runs, for the values whose sizes depend on the data.
; They belong to the workspace, so that later calls find them large enough and allocate nothing.

%block = type { ptr, i64, i64 }  ; its memory; its bytes; the most that this call has needed

; Returns the bytes of all of a workspace's memory.
define internal i64 @bytes_held(ptr %workspace) {
entry:
  %record = load %workspace, ptr %workspace
  %arena = extractvalue %workspace %record, 1
  %blocks = extractvalue %workspace %record, 3
  %count = extractvalue %workspace %record, 4
  br label %next
next:
  %number = phi i64 [0, %entry], [%number.next, %add]
  %sum = phi i64 [%arena, %entry], [%sum.next, %add]
  %more = icmp slt i64 %number, %count
  br i1 %more, label %add, label %done
add:
  %size.at = getelementptr %block, ptr %blocks, i64 %number, i32 1
  %size = load i64, ptr %size.at
  %sum.next = add i64 %sum, %size
  %number.next = add i64 %number, 1
  br label %next
done:
  ret i64 %sum
}

; Makes a block hold the bytes that are needed, and keeps the first `kept` of them.
; Returns true if memory has run out, and then the block is as it was.
define internal i1 @grow_block(ptr %workspace, i64 %number, i64 %needed, i64 %kept) {
entry:
  %blocks.at = getelementptr %workspace, ptr %workspace, i64 0, i32 3
  %blocks = load ptr, ptr %blocks.at
  %memory.at = getelementptr %block, ptr %blocks, i64 %number
  %size.at = getelementptr %block, ptr %blocks, i64 %number, i32 1
  %most.at = getelementptr %block, ptr %blocks, i64 %number, i32 2
  %memory = load ptr, ptr %memory.at
  %size = load i64, ptr %size.at
  %most = load i64, ptr %most.at
  %most.now = call i64 @llvm.smax.i64(i64 %most, i64 %needed)
  store i64 %most.now, ptr %most.at
  %absent = icmp eq ptr %memory, null
  %small = icmp slt i64 %size, %needed
  %unusable = or i1 %absent, %small
  br i1 %unusable, label %limit, label %done
limit:
  ; A system may grant memory that it does not have, and kill the process that uses it.
  %limit.at = getelementptr %workspace, ptr %workspace, i64 0, i32 6
  %limit.bytes = load i64, ptr %limit.at
  %held = call i64 @bytes_held(ptr %workspace)
  %total = add i64 %held, %needed
  %limited = icmp ne i64 %limit.bytes, 0
  %over = icmp sgt i64 %total, %limit.bytes
  %refused = and i1 %limited, %over
  br i1 %refused, label %fail, label %allocate
allocate:
  ; Spare room keeps a stack of rows, or counts that creep up, from copying or allocating each time.
  %quarter = ashr i64 %needed, 2
  %copied = call i64 @llvm.smin.i64(i64 %kept, i64 %size)
  %spare = call i64 @llvm.smax.i64(i64 %quarter, i64 %copied)
  %new.size = add i64 %needed, %spare
  %padding = call i64 @tail_padding()
  %padded = add i64 %new.size, %padding
  %new = call ptr @tinyconv_allocate(i64 %padded)
  %failed = icmp eq ptr %new, null
  br i1 %failed, label %fail, label %move
move:
  call void @llvm.memmove.p0.p0.i64(ptr %new, ptr %memory, i64 %copied, i1 false)
  call void @tinyconv_free(ptr %memory)
  store ptr %new, ptr %memory.at
  store i64 %new.size, ptr %size.at
  br label %done
done:
  ret i1 false
fail:
  ret i1 true
}

; Frees all of a workspace's blocks.
define internal void @free_blocks(ptr %workspace) {
entry:
  %blocks.at = getelementptr %workspace, ptr %workspace, i64 0, i32 3
  %count.at = getelementptr %workspace, ptr %workspace, i64 0, i32 4
  %blocks = load ptr, ptr %blocks.at
  %count = load i64, ptr %count.at
  br label %next
next:
  %number = phi i64 [0, %entry], [%number.next, %free]
  %more = icmp slt i64 %number, %count
  br i1 %more, label %free, label %done
free:
  %memory.at = getelementptr %block, ptr %blocks, i64 %number
  %memory = load ptr, ptr %memory.at
  call void @tinyconv_free(ptr %memory)
  %number.next = add i64 %number, 1
  br label %next
done:
  call void @tinyconv_free(ptr %blocks)
  store ptr null, ptr %blocks.at
  store i64 0, ptr %count.at
  ret void
}

; Gives a call its blocks, none of them null. Returns true if memory has run out.
; A block starts afresh if it exceeds four times the last call's need by 32 MiB.
define internal i1 @prepare_blocks(ptr %workspace, i64 %wanted) {
entry:
  %blocks.at = getelementptr %workspace, ptr %workspace, i64 0, i32 3
  %count.at = getelementptr %workspace, ptr %workspace, i64 0, i32 4
  %grow.at = getelementptr %workspace, ptr %workspace, i64 0, i32 5
  store ptr @grow_block, ptr %grow.at
  %count = load i64, ptr %count.at
  %few = icmp slt i64 %count, %wanted
  br i1 %few, label %allocate, label %next
allocate:
  call void @free_blocks(ptr %workspace)
  %end = getelementptr %block, ptr null, i64 %wanted
  %bytes = ptrtoint ptr %end to i64
  %records = call ptr @tinyconv_allocate(i64 %bytes)
  %failed = icmp eq ptr %records, null
  br i1 %failed, label %fail, label %adopt
adopt:
  store ptr %records, ptr %blocks.at
  store i64 %wanted, ptr %count.at
  br label %next
next:
  %number = phi i64 [0, %entry], [0, %adopt], [%number.next, %fill]
  %more = icmp slt i64 %number, %wanted
  br i1 %more, label %look, label %done
look:
  %blocks = load ptr, ptr %blocks.at
  %block.at = getelementptr %block, ptr %blocks, i64 %number
  %block = load %block, ptr %block.at
  %memory = extractvalue %block %block, 0
  %size = extractvalue %block %block, 1
  %most = extractvalue %block %block, 2
  %ample = mul i64 %most, 4
  %largest = add i64 %ample, u0x2000000
  %oversized = icmp sgt i64 %size, %largest
  br i1 %oversized, label %drop, label %fill
drop:
  call void @tinyconv_free(ptr %memory)
  store %block zeroinitializer, ptr %block.at
  br label %fill
fill:
  %most.at = getelementptr %block, ptr %block.at, i64 0, i32 2
  store i64 0, ptr %most.at
  %exhausted = call i1 @grow_block(ptr %workspace, i64 %number, i64 0, i64 0)
  %number.next = add i64 %number, 1
  br i1 %exhausted, label %fail, label %next
done:
  ret i1 false
fail:
  ret i1 true
}

declare i64 @llvm.smax.i64(i64, i64)
declare i64 @llvm.smin.i64(i64, i64)
