; A pool that has no threads of its own, and borrows the caller's OpenMP team as its workers.
;
; OpenMP's threads spin for milliseconds after each of torch's parallel ops, and never yield. A
; second set of threads would have to share their cores. Such a pool serves one calling thread, and
; has these words besides those of pool.ll:
;
;    2  GOMP_parallel_start       4  GOMP_parallel_end
;    5  the number of the team's threads that have arrived
;    6  summoned: set while the team is in the workers' loop
;    7  held: set while the team must stay between jobs, as it does for all of a program's call

; Makes such a pool of 512 + 64 * `workers` zeroed bytes.
define void @tinyconv_pool_for_team(ptr %pool, i64 %workers, ptr %start, ptr %end) {
  %start.at = call ptr @word(ptr %pool, i64 2)
  %end.at = call ptr @word(ptr %pool, i64 4)
  call void @initialize_pool(ptr %pool, i64 %workers)
  store ptr %start, ptr %start.at
  store ptr %end, ptr %end.at
  ret void
}

; What each thread of the team does, but for the caller. If fewer come, they steal the other shares.
define internal void @team_member(ptr %pool) {
  %arrived = call ptr @word(ptr %pool, i64 5)
  %earlier = atomicrmw add ptr %arrived, i64 1 monotonic
  %me = add i64 %earlier, 1
  %record = call ptr @enrol(ptr %pool, i64 %me)
  call ptr @worker(ptr %record)
  ret void
}

; Sends the team into the workers' loop, if the pool borrows one and has not yet done so.
define internal void @summon_team(ptr %pool) {
entry:
  %workers.at = call ptr @word(ptr %pool, i64 1)
  %start.at = call ptr @word(ptr %pool, i64 2)
  %summoned.at = call ptr @word(ptr %pool, i64 6)
  %start = load ptr, ptr %start.at
  %summoned = load i64, ptr %summoned.at
  %borrows = icmp ne ptr %start, null
  %away = icmp eq i64 %summoned, 0
  %due = and i1 %borrows, %away
  br i1 %due, label %summon, label %done
summon:
  store i64 1, ptr %summoned.at
  %workers = load i64, ptr %workers.at
  %size = trunc i64 %workers to i32
  call void %start(ptr @team_member, ptr %pool, i32 %size)
  br label %done
done:
  ret void
}

; Gives the team back to OpenMP, if it was summoned and is not held. No job may be open.
define internal void @dismiss_team(ptr %pool) {
entry:
  %stopping = call ptr @word(ptr %pool, i64 3)
  %end.at = call ptr @word(ptr %pool, i64 4)
  %arrived = call ptr @word(ptr %pool, i64 5)
  %summoned.at = call ptr @word(ptr %pool, i64 6)
  %held.at = call ptr @word(ptr %pool, i64 7)
  %summoned = load i64, ptr %summoned.at
  %held = load i64, ptr %held.at
  %due = icmp ugt i64 %summoned, %held
  br i1 %due, label %dismiss, label %done
dismiss:
  call void @stop_workers(ptr %pool)
  %end = load ptr, ptr %end.at
  call void %end()
  store i64 0, ptr %stopping
  store i64 0, ptr %arrived
  store i64 0, ptr %summoned.at
  br label %done
done:
  ret void
}

; Does what @tinyconv_call does, for a call whose pool borrows a team. That is summoned only once.
define i64 @tinyconv_call_with_team(ptr %call) {
  %record = load %call, ptr %call
  %pool = extractvalue %call %record, 2
  %held.at = call ptr @word(ptr %pool, i64 7)
  store i64 1, ptr %held.at
  %error = call i64 @tinyconv_call(ptr %call)
  store i64 0, ptr %held.at
  call void @dismiss_team(ptr %pool)
  ret i64 %error
}
