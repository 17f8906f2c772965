; All that the runtime needs of its host, for Linux and macOS: memory, threads and a monitor.
; Another system needs only another file with these functions.
;
; runtime_code.py adds two that depend on the target: @host.pause, the processor's hint that a
; thread is spinning, and @host.use_huge_pages.

declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @sched_yield()

; Returns zeroed memory, or null.
define internal ptr @host.allocate(i64 %bytes) {
  %memory = call ptr @calloc(i64 %bytes, i64 1)
  ret ptr %memory
}

define internal void @host.free(ptr %memory) {
  call void @free(ptr %memory)
  ret void
}

; Runs function(argument) on a new thread, and returns its handle, or 0 if none can start.
define internal i64 @host.start_thread(ptr %function, ptr %argument) {
  %thread.at = alloca i64
  %error = call i32 @pthread_create(ptr %thread.at, ptr null, ptr %function, ptr %argument)
  %started = icmp eq i32 %error, 0
  %thread = load i64, ptr %thread.at
  %handle = select i1 %started, i64 %thread, i64 0
  ret i64 %handle
}

define internal void @host.join_thread(i64 %thread) {
  call i32 @pthread_join(i64 %thread, ptr null)
  ret void
}

; Lets another thread have the core.
define internal void @host.yield() {
  call i32 @sched_yield()
  ret void
}

; A monitor takes 192 bytes. Here they are a mutex and, from byte 128, a condition variable.
define internal void @host.create_monitor(ptr %monitor) {
  %condition = getelementptr i8, ptr %monitor, i64 128
  call i32 @pthread_mutex_init(ptr %monitor, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  ret void
}

define internal void @host.lock(ptr %monitor) {
  call i32 @pthread_mutex_lock(ptr %monitor)
  ret void
}

define internal void @host.unlock(ptr %monitor) {
  call i32 @pthread_mutex_unlock(ptr %monitor)
  ret void
}

; Sleeps, with a locked monitor unlocked, until @host.wake_all or for no reason.
define internal void @host.wait(ptr %monitor) {
  %condition = getelementptr i8, ptr %monitor, i64 128
  call i32 @pthread_cond_wait(ptr %condition, ptr %monitor)
  ret void
}

; Wakes every thread that waits on an unlocked monitor.
define internal void @host.wake_all(ptr %monitor) {
  %condition = getelementptr i8, ptr %monitor, i64 128
  call void @host.lock(ptr %monitor)
  call i32 @pthread_cond_broadcast(ptr %condition)
  call void @host.unlock(ptr %monitor)
  ret void
}
