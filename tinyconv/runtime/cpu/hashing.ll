; Hashes blocks of memory on the thread pool. hashing.py defines the hash, and lists the blocks.
; It also repeats each paragraph that has a number sign, with each lane's number in its place.

; A job has the spans' addresses; the blocks; the first block of each task; the key; and the digests.
%job = type { ptr, ptr, ptr, ptr, ptr }
%block = type { i64, i64, i64, i64, i64 }  ; as `_HashBlock` lists them
%sums = type [4 x <8 x i64>]  ; for each lane, four partial sums of each of its two hashes

declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
declare i64 @llvm.vector.reduce.add.v4i64(<4 x i64>)

; Adds to the sums the products of `length` bytes, a multiple of 32, of each of four lanes.
define internal void @absorb(ptr %sums, ptr %memory, i64 %stride, i64 %length, ptr %key) {
entry:
  %empty = icmp eq i64 %length, 0

  %offset# = mul i64 %stride, #
  %lane# = getelementptr i8, ptr %memory, i64 %offset#
  %sums#.at = getelementptr %sums, ptr %sums, i64 0, i64 #
  %sums#.start = load <8 x i64>, ptr %sums#.at

  br i1 %empty, label %done, label %step
step:
  %read = phi i64 [0, %entry], [%read.next, %step]

  %sums# = phi <8 x i64> [%sums#.start, %entry], [%sums#.next, %step]

  ; A step takes 32 bytes of each lane. The second hash reads the key one step ahead of the first.
  %keys.at = getelementptr i8, ptr %key, i64 %read
  %keys = load <16 x i32>, ptr %keys.at, align 1

  %words#.at = getelementptr i8, ptr %lane#, i64 %read
  %ahead#.at = getelementptr i8, ptr %words#.at, i64 1024
  call void @llvm.prefetch.p0(ptr %ahead#.at, i32 0, i32 3, i32 1)
  %words# = load <8 x i32>, ptr %words#.at, align 1
  %twice# = shufflevector <8 x i32> %words#, <8 x i32> poison, <16 x i32> <
    i32 0, i32 1, i32 2, i32 3, i32 4, i32 5, i32 6, i32 7,
    i32 0, i32 1, i32 2, i32 3, i32 4, i32 5, i32 6, i32 7>
  %keyed# = add <16 x i32> %twice#, %keys
  %pairs# = bitcast <16 x i32> %keyed# to <8 x i64>
  %low# = and <8 x i64> %pairs#, splat (i64 u0xffffffff)
  %high# = lshr <8 x i64> %pairs#, splat (i64 32)
  %products# = mul <8 x i64> %low#, %high#
  %sums#.next = add <8 x i64> %sums#, %products#

  %read.next = add i64 %read, 32
  %more = icmp ult i64 %read.next, %length
  br i1 %more, label %step, label %finish
finish:

  store <8 x i64> %sums#.next, ptr %sums#.at

  br label %done
done:
  ret void
}

; Writes one block's digest, which is eight words.
define internal void @hash_block(ptr %job.at, i64 %number) {
entry:
  %sums = alloca %sums
  %padded = alloca <128 x i8>
  %job = load %job, ptr %job.at
  %addresses = extractvalue %job %job, 0
  %blocks = extractvalue %job %job, 1
  %key = extractvalue %job %job, 3
  %digests = extractvalue %job %job, 4
  %block.at = getelementptr %block, ptr %blocks, i64 %number
  %block = load %block, ptr %block.at
  %span = extractvalue %block %block, 0
  %offset = extractvalue %block %block, 1
  %stride = extractvalue %block %block, 2
  %length = extractvalue %block %block, 3
  %rest.bytes = extractvalue %block %block, 4
  %address.at = getelementptr ptr, ptr %addresses, i64 %span
  %address = load ptr, ptr %address.at
  %memory = getelementptr i8, ptr %address, i64 %offset
  store %sums zeroinitializer, ptr %sums
  call void @absorb(ptr %sums, ptr %memory, i64 %stride, i64 %length, ptr %key)
  %ragged = icmp ne i64 %rest.bytes, 0
  br i1 %ragged, label %rest, label %reduce
rest:
  ; The bytes that follow the last lane are padded with zeros, and make one more step.
  %whole.bytes = mul i64 %stride, 4
  %rest.at = getelementptr i8, ptr %address, i64 %whole.bytes
  %rest.key = getelementptr i8, ptr %key, i64 %length
  store <128 x i8> zeroinitializer, ptr %padded
  call void @llvm.memcpy.p0.p0.i64(ptr %padded, ptr %rest.at, i64 %rest.bytes, i1 false)
  call void @absorb(ptr %sums, ptr %padded, i64 32, i64 32, ptr %rest.key)
  br label %reduce
reduce:
  %word = phi i64 [0, %entry], [0, %rest], [%word.next, %reduce]
  %parts.at = getelementptr <4 x i64>, ptr %sums, i64 %word
  %parts = load <4 x i64>, ptr %parts.at
  %sum = call i64 @llvm.vector.reduce.add.v4i64(<4 x i64> %parts)
  %sum.at = getelementptr [8 x i64], ptr %digests, i64 %number, i64 %word
  store i64 %sum, ptr %sum.at, align 1
  %word.next = add i64 %word, 1
  %more = icmp ult i64 %word.next, 8
  br i1 %more, label %reduce, label %done
done:
  ret void
}

; Hashes the blocks of one of the pool's tasks.
define internal void @hash_task(ptr %job.at, i64 %task, i64 %worker) {
entry:
  %job = load %job, ptr %job.at
  %tasks = extractvalue %job %job, 2
  %bounds.at = getelementptr i64, ptr %tasks, i64 %task
  %bounds = load [2 x i64], ptr %bounds.at
  %first = extractvalue [2 x i64] %bounds, 0
  %end = extractvalue [2 x i64] %bounds, 1
  br label %next
next:
  %number = phi i64 [%first, %entry], [%number.next, %next]
  call void @hash_block(ptr %job.at, i64 %number)
  %number.next = add i64 %number, 1
  %more = icmp ult i64 %number.next, %end
  br i1 %more, label %next, label %done
done:
  ret void
}

; Writes the digests of a job that has this many tasks, and at least one.
define void @tinyconv_hash(ptr %pool, ptr %job, i64 %tasks) {
  %pool_run = load ptr, ptr %pool
  call void %pool_run(ptr %pool, ptr @hash_task, ptr %job, i64 %tasks)
  ret void
}
