; The thread pool, which runs a kernel's parallel loop as a job of numbered tasks.
;
; These are a pool's 8-byte words; each contended one has a cache line:
;
;    0  the address of @tinyconv_pool_run, by which kernels call it
;    1  the number of workers
;    2  null, unless the pool borrows its workers; team.ll has that word and words 4 to 7
;    3  stopping: set when the workers must exit
;    8  epoch: counts up when a job opens and when it closes, so it is odd while one is open
;    9  the job's function       10  its closure       11  its number of tasks
;   16  inside: the number of workers that have joined the job
;   24  asleep: the number of workers that wait on the monitor
;   32  the host's monitor
;   56  busy: set while a caller has the pool
;   64 + 8*w  worker w's record: the next task of its share; the pool's address; w; its thread or 0
;
; The caller is worker 0. Each worker starts on its own share of the tasks, so that it meets the
; same data from layer to layer, and then steals what is left of the others'. The caller waits only
; for workers that joined the job, so one that is asleep or descheduled delays nothing.

; Returns the address of the word with this number.
define internal ptr @word(ptr %base, i64 %number) alwaysinline {
  %address = getelementptr i64, ptr %base, i64 %number
  ret ptr %address
}

; Returns the address of a worker's record.
define internal ptr @worker_record(ptr %pool, i64 %worker) alwaysinline {
  %address = getelementptr [8 x i64], ptr %pool, i64 %worker, i64 64
  ret ptr %address
}

; Takes one turn of a spin loop. Every 128th lets another thread have the core.
define internal void @spin_once(i64 %turn) {
  %phase = and i64 %turn, 127
  %due = icmp eq i64 %phase, 127
  br i1 %due, label %yield, label %pause
yield:
  call void @host.yield()
  ret void
pause:
  call void @host.pause()
  ret void
}

; Runs tasks of the open job as worker %me until none is left: its own share, then each other's.
define internal void @run_tasks(ptr %pool, i64 %me) {
entry:
  %workers.at = call ptr @word(ptr %pool, i64 1)
  %function.at = call ptr @word(ptr %pool, i64 9)
  %closure.at = call ptr @word(ptr %pool, i64 10)
  %tasks.at = call ptr @word(ptr %pool, i64 11)
  %workers = load i64, ptr %workers.at
  %function = load ptr, ptr %function.at
  %closure = load ptr, ptr %closure.at
  %tasks = load i64, ptr %tasks.at
  br label %share
share:
  %owner = phi i64 [%me, %entry], [%neighbour, %exhausted]
  %cursor = call ptr @worker_record(ptr %pool, i64 %owner)
  %following = add i64 %owner, 1
  %scaled = mul i64 %tasks, %following
  %end = udiv i64 %scaled, %workers
  br label %peek
peek:
  %next = load atomic i64, ptr %cursor monotonic, align 8
  %any = icmp ult i64 %next, %end
  br i1 %any, label %claim, label %exhausted
claim:
  %task = atomicrmw add ptr %cursor, i64 1 monotonic
  %mine = icmp ult i64 %task, %end
  br i1 %mine, label %work, label %exhausted
work:
  call void %function(ptr %closure, i64 %task, i64 %me)
  br label %peek
exhausted:
  %neighbour = urem i64 %following, %workers
  %back.at.start = icmp eq i64 %neighbour, %me
  br i1 %back.at.start, label %done, label %share
done:
  ret void
}

; The loop of a worker's thread. It spins for 20,000 turns until the epoch changes, and then sleeps
; until it does. It then helps with the job if that is still open.
define internal ptr @worker(ptr %record) {
entry:
  %pool.at = call ptr @word(ptr %record, i64 1)
  %me.at = call ptr @word(ptr %record, i64 2)
  %pool = load ptr, ptr %pool.at
  %me = load i64, ptr %me.at
  %stopping = call ptr @word(ptr %pool, i64 3)
  %epoch = call ptr @word(ptr %pool, i64 8)
  %inside = call ptr @word(ptr %pool, i64 16)
  %asleep = call ptr @word(ptr %pool, i64 24)
  %monitor = call ptr @word(ptr %pool, i64 32)
  br label %idle
idle:
  %seen = phi i64 [0, %entry], [%joined, %leave]
  br label %spin
spin:
  %turn = phi i64 [0, %idle], [%turn.next, %wait]
  %now = load atomic i64, ptr %epoch monotonic, align 8
  %unchanged = icmp eq i64 %now, %seen
  br i1 %unchanged, label %wait, label %join
wait:
  call void @spin_once(i64 %turn)
  %turn.next = add i64 %turn, 1
  %keep.spinning = icmp ult i64 %turn, 20000
  br i1 %keep.spinning, label %spin, label %lock
lock:
  ; It counts itself as asleep before it looks again, so a caller cannot miss it.
  call void @host.lock(ptr %monitor)
  atomicrmw add ptr %asleep, i64 1 seq_cst
  br label %recheck
recheck:
  %later = load atomic i64, ptr %epoch seq_cst, align 8
  %still.unchanged = icmp eq i64 %later, %seen
  br i1 %still.unchanged, label %sleep, label %unlock
sleep:
  call void @host.wait(ptr %monitor)
  br label %recheck
unlock:
  atomicrmw sub ptr %asleep, i64 1 seq_cst
  call void @host.unlock(ptr %monitor)
  br label %join
join:
  ; Announce first and look second: a job seen open now cannot end until this worker leaves.
  atomicrmw add ptr %inside, i64 1 seq_cst
  %joined = load atomic i64, ptr %epoch seq_cst, align 8
  %open = trunc i64 %joined to i1
  br i1 %open, label %help, label %leave
help:
  call void @run_tasks(ptr %pool, i64 %me)
  br label %leave
leave:
  atomicrmw sub ptr %inside, i64 1 seq_cst
  %stop = load atomic i64, ptr %stopping seq_cst, align 8
  %stay = icmp eq i64 %stop, 0
  br i1 %stay, label %idle, label %exit
exit:
  ret ptr null
}

; Calls function(closure, task, worker) for every task, and returns when all have finished.
; If another call has the pool, this one runs its tasks itself.
define void @tinyconv_pool_run(ptr %pool, ptr %function, ptr %closure, i64 %tasks) {
entry:
  %workers.at = call ptr @word(ptr %pool, i64 1)
  %busy = call ptr @word(ptr %pool, i64 56)
  %epoch = call ptr @word(ptr %pool, i64 8)
  %function.at = call ptr @word(ptr %pool, i64 9)
  %closure.at = call ptr @word(ptr %pool, i64 10)
  %tasks.at = call ptr @word(ptr %pool, i64 11)
  %inside = call ptr @word(ptr %pool, i64 16)
  %asleep = call ptr @word(ptr %pool, i64 24)
  %monitor = call ptr @word(ptr %pool, i64 32)
  %workers = load i64, ptr %workers.at
  %was = atomicrmw xchg ptr %busy, i64 1 acquire
  %free = icmp eq i64 %was, 0
  br i1 %free, label %share.out, label %alone
alone:
  %task = phi i64 [0, %entry], [%task.next, %alone]
  call void %function(ptr %closure, i64 %task, i64 0)
  %task.next = add i64 %task, 1
  %more = icmp ult i64 %task.next, %tasks
  br i1 %more, label %alone, label %done
share.out:
  ; Worker w's share starts at task tasks * w / workers.
  %worker = phi i64 [0, %entry], [%worker.next, %share.out]
  %cursor = call ptr @worker_record(ptr %pool, i64 %worker)
  %scaled = mul i64 %tasks, %worker
  %first = udiv i64 %scaled, %workers
  store atomic i64 %first, ptr %cursor monotonic, align 8
  %worker.next = add i64 %worker, 1
  %all.shared = icmp eq i64 %worker.next, %workers
  br i1 %all.shared, label %open, label %share.out
open:
  call void @summon_team(ptr %pool)
  store ptr %function, ptr %function.at
  store ptr %closure, ptr %closure.at
  store i64 %tasks, ptr %tasks.at
  atomicrmw add ptr %epoch, i64 1 seq_cst
  %sleepers = load atomic i64, ptr %asleep seq_cst, align 8
  %awake = icmp eq i64 %sleepers, 0
  br i1 %awake, label %work, label %wake
wake:
  call void @host.wake_all(ptr %monitor)
  br label %work
work:
  call void @run_tasks(ptr %pool, i64 0)
  atomicrmw add ptr %epoch, i64 1 seq_cst
  br label %collect
collect:
  ; The job is closed, and only the workers that are inside it remain to be waited for.
  %turn = phi i64 [0, %work], [%turn.next, %wait]
  %helpers = load atomic i64, ptr %inside seq_cst, align 8
  %empty = icmp eq i64 %helpers, 0
  br i1 %empty, label %release, label %wait
wait:
  call void @spin_once(i64 %turn)
  %turn.next = add i64 %turn, 1
  br label %collect
release:
  call void @dismiss_team(ptr %pool)
  store atomic i64 0, ptr %busy release, align 8
  br label %done
done:
  ret void
}

; Makes a pool that has no threads yet, of 512 + 64 * `workers` zeroed bytes.
define internal void @initialize_pool(ptr %pool, i64 %workers) {
  %workers.at = call ptr @word(ptr %pool, i64 1)
  %monitor = call ptr @word(ptr %pool, i64 32)
  store ptr @tinyconv_pool_run, ptr %pool
  store i64 %workers, ptr %workers.at
  call void @host.create_monitor(ptr %monitor)
  ret void
}

; Fills in a worker's record, and returns its address.
define internal ptr @enrol(ptr %pool, i64 %worker) {
  %record = call ptr @worker_record(ptr %pool, i64 %worker)
  %pool.at = call ptr @word(ptr %record, i64 1)
  %number.at = call ptr @word(ptr %record, i64 2)
  store ptr %pool, ptr %pool.at
  store i64 %worker, ptr %number.at
  ret ptr %record
}

; Tells the workers to leave their loops. No job may be open.
define internal void @stop_workers(ptr %pool) {
  %stopping = call ptr @word(ptr %pool, i64 3)
  %epoch = call ptr @word(ptr %pool, i64 8)
  %monitor = call ptr @word(ptr %pool, i64 32)
  store atomic i64 1, ptr %stopping seq_cst, align 8
  ; Adding 2 wakes the workers without opening a job.
  atomicrmw add ptr %epoch, i64 2 seq_cst
  call void @host.wake_all(ptr %monitor)
  ret void
}

; Returns a new pool, or null if memory has run out. It starts `workers` - 1 threads. If one cannot
; start, the others take its share of each job.
define ptr @tinyconv_pool_create(i64 %workers) {
entry:
  %records = mul i64 %workers, 64
  %bytes = add i64 %records, 512
  %pool = call ptr @tinyconv_allocate(i64 %bytes)
  %failed = icmp eq ptr %pool, null
  br i1 %failed, label %done, label %fill
fill:
  call void @initialize_pool(ptr %pool, i64 %workers)
  br label %next
next:
  %worker = phi i64 [1, %fill], [%worker.next, %start]
  %more = icmp ult i64 %worker, %workers
  br i1 %more, label %start, label %done
start:
  %record = call ptr @enrol(ptr %pool, i64 %worker)
  %thread = call i64 @host.start_thread(ptr @worker, ptr %record)
  %thread.at = call ptr @word(ptr %record, i64 3)
  store i64 %thread, ptr %thread.at
  %worker.next = add i64 %worker, 1
  br label %next
done:
  ret ptr %pool
}

; Stops the workers, waits for them to end, and frees the pool. No job may be open.
define void @tinyconv_pool_destroy(ptr %pool) {
entry:
  %workers.at = call ptr @word(ptr %pool, i64 1)
  %workers = load i64, ptr %workers.at
  call void @stop_workers(ptr %pool)
  br label %next
next:
  %worker = phi i64 [1, %entry], [%worker.next, %look], [%worker.next, %join]
  %more = icmp ult i64 %worker, %workers
  br i1 %more, label %look, label %done
look:
  %record = call ptr @worker_record(ptr %pool, i64 %worker)
  %thread.at = call ptr @word(ptr %record, i64 3)
  %thread = load i64, ptr %thread.at
  %worker.next = add i64 %worker, 1
  %absent = icmp eq i64 %thread, 0
  br i1 %absent, label %next, label %join
join:
  call void @host.join_thread(i64 %thread)
  br label %next
done:
  call void @tinyconv_free(ptr %pool)
  ret void
}
