// Runs generated kernels on the host, one block at a time, and exits with a code at a fault.
//
// Each CUDA thread is a fiber, which yields at a barrier, at a warp instruction and at its end.
// Each warp runs from one barrier to the next before another does. Every launch runs twice, the
// second time with blocks, warps and lanes in reverse, and a result that differs reveals a race.
// Each buffer is copied between guard pages, which reveal an overrun.
#include <fcntl.h>
#include <setjmp.h>
#include <stdio.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

namespace emulator {

// `FAULTS` in emulator.py has a message for each.
enum Exit { RACE = 10, DIVERGED, OVERRUN, MISALIGNED, WARP_DIVERGED, DISTURBED };

// The start of the memory image: the kernels' status word, and the number of the running kernel.
struct Header { int status, kernel; };

const long STACK_BYTES = 64 << 10, GUARD_BYTES = 16 << 20;
const char POISON = char(0xff);  // NaN in every format

// What shared memory holds where nothing has arrived. It is a number in a launch's second run, or a
// race could give NaN in both, and pass for a result.
static char junk;

// A buffer between inaccessible pages. It ends as near to them as 16-byte alignment allows, and
// whatever else is accessible around it holds poison.
struct Guarded {
  char *region, *data;       // the whole mapping, and the buffer in it
  long region_bytes, bytes;
  long slack;                // the bytes between the buffer and the pages after it

  void open(long size) {
    const long page = sysconf(_SC_PAGESIZE), room = (size + page - 1) / page * page;
    bytes = size;
    slack = -size & 15;
    region_bytes = room + 2 * GUARD_BYTES;
    region = (char *)mmap(0, region_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(region + GUARD_BYTES, room, PROT_READ | PROT_WRITE);
    memset(region + GUARD_BYTES, POISON, room);
    data = region + GUARD_BYTES + room - size - slack;
  }

  // Frees the buffer, after checking that nothing wrote just outside it.
  void close() {
    for (char *p = region + GUARD_BYTES; p < data; ++p)
      if (*p != POISON) _exit(OVERRUN);
    for (char *p = data + bytes; p < data + bytes + slack; ++p)
      if (*p != POISON) _exit(OVERRUN);
    munmap(region, region_bytes);
  }
};

// An asynchronous copy that has been issued and not yet waited for.
struct Copy {
  char *to;
  int bytes, group;
  char data[16];

  // Any other write to the destination could come before the copy's or after it.
  void check_undisturbed() const {
    for (int i = 0; i < bytes; ++i)
      if (to[i] != junk && to[i] != data[i]) _exit(DISTURBED);
  }
};

// One thread's pending copies, oldest first, and the number of groups that it has committed.
struct Copies { Copy *pending; int count, capacity, groups; };

// `execute` does the work for all lanes. `line` tells two uses of one instruction apart.
struct WarpInstruction { void (*execute)(); int line; };

static jmp_buf scheduler, fibers[MOST_THREADS];
static unsigned fibers_made;
static unsigned last_lane, lane_step;  // where the running warp's turn ends, and its direction
static WarpInstruction joined;         // the instruction at which that warp's lanes are waiting
static unsigned lanes_joined;          // how many of them are
static unsigned at_barrier;            // how many of the block's threads are waiting at a barrier
static Copies copies[MOST_THREADS];
static Guarded shared;
static Kernel kernel;
static Pointer *arguments;
static long *sizes;  // the running kernel's dynamic sizes
static Header *header;

// Suspends this thread, and resumes the warp's next lane, or the scheduler after the last one.
static void yield() {
  if (_setjmp(fibers[threadIdx.x])) return;
  if (threadIdx.x == last_lane) _longjmp(scheduler, 1);
  threadIdx.x += lane_step;
  _longjmp(fibers[threadIdx.x], 1);
}

// Returns once every lane has come, and the instruction has been executed for all of them.
static inline void join_warp(WarpInstruction instruction) {
  if (lanes_joined == 0) joined = instruction;
  ++lanes_joined;
  if (instruction.execute != joined.execute || instruction.line != joined.line)
    _exit(WARP_DIVERGED);
  yield();
}

// A fiber serves the same thread of every block and every launch.
static void fiber() {
  for (;;) {
    yield();
    kernel(arguments);
  }
}

// Starts one more fiber, and runs it up to its first yield.
static void make_fiber() {
  threadIdx.x = last_lane = fibers_made++;
  if (_setjmp(scheduler)) return;
  ucontext_t context;  // It only gets onto a new stack, since its switches take a system call.
  getcontext(&context);
  context.uc_stack.ss_sp = malloc(STACK_BYTES);
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fiber, 0);
  setcontext(&context);
}

// Runs each lane from `first` to `last_lane` up to its next yield.
static void run_lanes(unsigned first) {
  threadIdx.x = first;
  lanes_joined = 0;
  if (!_setjmp(scheduler)) _longjmp(fibers[first], 1);
}

// Runs the threads from `low` to `high` until each has ended or is at a barrier.
static void run_warp(unsigned low, unsigned high, bool backwards) {
  last_lane = backwards ? low : high;
  lane_step = backwards ? -1 : 1;
  for (;;) {
    run_lanes(backwards ? high : low);
    if (!lanes_joined) return;
    if (lanes_joined < LANES) _exit(WARP_DIVERGED);
    joined.execute();
  }
}

// Runs the block `blockIdx.x` to its end, from barrier to barrier.
static void run_block(unsigned threads, bool backwards) {
  const unsigned warps = (threads + LANES - 1) / LANES;
  memset(shared.data, junk, shared.bytes);
  do {
    at_barrier = 0;
    for (unsigned i = 0; i < warps; ++i) {
      const unsigned low = (backwards ? warps - 1 - i : i) * LANES;
      run_warp(low, (low + LANES < threads ? low + LANES : threads) - 1, backwards);
    }
  } while (at_barrier == threads);
  if (at_barrier) _exit(DIVERGED);
  // Copies that no thread waited for are checked and dropped.
  for (Copies *queue = copies; queue < copies + threads; ++queue) {
    for (int i = 0; i < queue->count; ++i) queue->pending[i].check_undisturbed();
    queue->count = queue->groups = 0;
  }
}

static void run_blocks(const Launch &launch, bool backwards) {
  junk = backwards ? 0x3c : POISON;
  while (fibers_made < launch.threads) make_fiber();
  for (unsigned block = 0; block < launch.blocks; ++block) {
    blockIdx.x = backwards ? launch.blocks - 1 - block : block;
    run_block(launch.threads, backwards);
  }
}

// Runs a launch in both orders on guarded copies of its buffers, and writes its results to `image`.
static void run_launch(const Launch &launch, char *image) {
  Guarded *buffers = (Guarded *)malloc(launch.count * sizeof(Guarded));
  arguments = (Pointer *)malloc((launch.count + 1) * sizeof(Pointer));
  for (int i = 0; i < launch.count; ++i) {
    buffers[i].open(launch.arguments[i].bytes);
    memcpy(buffers[i].data, image + launch.arguments[i].offset, buffers[i].bytes);
    arguments[i] = {buffers[i].data};
  }
  arguments[launch.count] = {(char *)&header->status};
  shared.open(launch.shared_bytes);
  auto place = [&](int i) { return image + launch.arguments[i].offset; };

  kernel = launch.kernel;
  run_blocks(launch, false);
  // The second run starts from the same contents, since a launch may update its result in place.
  for (int i = 0; i < launch.count; ++i) {
    char *results = (char *)malloc(buffers[i].bytes);
    memcpy(results, buffers[i].data, buffers[i].bytes);
    memcpy(buffers[i].data, place(i), buffers[i].bytes);
    memcpy(place(i), results, buffers[i].bytes);
    free(results);
  }
  // If threads depend on each other anywhere but across a barrier, their order will show.
  run_blocks(launch, true);
  for (int i = 0; i < launch.count; ++i)
    if (memcmp(place(i), buffers[i].data, buffers[i].bytes) && !header->status) _exit(RACE);
  for (int i = 0; i < launch.count; ++i) buffers[i].close();
  shared.close();
  free(buffers);
  free(arguments);
}

static long read_number() {
  long number = 0;
  scanf("%ld", &number);
  return number;
}

// Reads a count, and then that many numbers into new memory.
static long *read_numbers(long &count) {
  count = read_number();
  long *numbers = (long *)malloc(count * sizeof(long));
  for (long i = 0; i < count; ++i) numbers[i] = read_number();
  return numbers;
}

static void read_and_run_launch(const Kernel *kernels, char *image) {
  Launch launch;
  launch.kernel = kernels[header->kernel = read_number()];
  launch.blocks = read_number();
  launch.threads = read_number();
  launch.shared_bytes = read_number();
  long count;
  sizes = read_numbers(count);
  long *spans = read_numbers(count);
  launch.arguments = (const Span *)spans;
  launch.count = count / 2;
  run_launch(launch, image);
  free(sizes);
  free(spans);
}

// Carries out the commands on stdin, on the memory image in the file `path`. Each is a letter and
// some numbers, as `_EmulatorWalker` in emulator.py writes them.
static int run(const char *path, const Kernel *kernels) {
  const int file = ::open(path, O_RDWR);
  char *image = 0, command;
  long image_bytes = 0;
  while (scanf(" %c", &command) == 1) {
    if (command == 'm') {  // Map the file, which has grown.
      if (image) munmap(image, image_bytes);
      image_bytes = read_number();
      image = (char *)mmap(0, image_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
      header = (Header *)image;
    } else if (command == 'l') {
      read_and_run_launch(kernels, image);
    } else if (command == 'c') {
      const long to = read_number(), from = read_number();
      memmove(image + to, image + from, read_number());
    } else if (command == 'p') {
      const long to = read_number();
      memset(image + to, POISON, read_number());
    } else {  // The host is waiting for all that came before.
      write(STDOUT_FILENO, "\n", 1);
    }
  }
  return 0;
}

}  // namespace emulator

static inline void __syncthreads() {
  ++emulator::at_barrier;
  emulator::yield();
}

static inline char *shared_memory() { return emulator::shared.data; }
