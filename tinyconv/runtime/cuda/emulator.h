// Just enough of CUDA to run generated kernels on the host, one block at a time.
// Each thread is a fiber that runs from one barrier to the next.
#include <fcntl.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(threads, blocks)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static

// <math.h> would take longer to compile than most programs.
#define MATH(name) \
  static inline float name(float x) { return __builtin_##name##f(x); } \
  static inline double name(double x) { return __builtin_##name(x); }
MATH(fabs) MATH(sqrt) MATH(exp) MATH(expm1) MATH(log) MATH(log1p)
MATH(tanh) MATH(erf) MATH(sin) MATH(cos) MATH(floor)
static inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
static inline float pow(float x, float y) { return __builtin_powf(x, y); }
static inline double pow(double x, double y) { return __builtin_pow(x, y); }
static inline float __int_as_float(int bits) { float x; memcpy(&x, &bits, 4); return x; }

static struct { unsigned x; } blockIdx, threadIdx;

namespace emulator {

enum Exit { RACE = 10, DIVERGED = 11, OVERRUN = 12 };
struct Header { int status, launch; };  // at the start of the memory image
struct Span { long offset, bytes; };    // in the image
struct Launch {
  void (*kernel)(char **arguments);
  unsigned blocks, threads;
  int count;
  const Span *arguments;  // the last is written
};

const long STACK_BYTES = 64 << 10, GUARD_BYTES = 16 << 20;
enum State { WAITING = 1, FINISHED };
static jmp_buf scheduler, fibers[1024];
static unsigned fibers_made;
static void (*kernel)(char **);
static char **arguments;
static Header *header;

static void yield(State state) {
  if (!_setjmp(fibers[threadIdx.x])) _longjmp(scheduler, state);
}

static void fiber() {
  for (;;) {
    yield(FINISHED);
    kernel(arguments);
  }
}

static State resume(unsigned thread) {
  threadIdx.x = thread;
  switch (_setjmp(scheduler)) {
    case WAITING: return WAITING;
    case FINISHED: return FINISHED;
  }
  if (thread < fibers_made) _longjmp(fibers[thread], 1);
  ucontext_t context;  // only to get onto a new stack: switching with it takes a system call
  getcontext(&context);
  context.uc_stack.ss_sp = malloc(STACK_BYTES);
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fiber, 0);
  ++fibers_made;
  setcontext(&context);
  abort();
}

static void run_blocks(const Launch &launch, bool backwards) {
  while (fibers_made < launch.threads) resume(fibers_made);
  for (unsigned block = 0; block < launch.blocks; ++block) {
    blockIdx.x = backwards ? launch.blocks - 1 - block : block;
    for (unsigned waiting = launch.threads; waiting;) {
      waiting = 0;
      for (unsigned i = 0; i < launch.threads; ++i)
        waiting += resume(backwards ? launch.threads - 1 - i : i) == WAITING;
      if (waiting && waiting < launch.threads) _exit(DIVERGED);
    }
  }
}

// A copy of a buffer that ends, but for alignment, where untouchable pages begin.
struct Guarded {
  char *region, *data;
  long region_bytes, bytes, slack;

  void open(const char *source, long size) {
    const long page = sysconf(_SC_PAGESIZE), room = (size + page - 1) / page * page;
    bytes = size, slack = -size & 15, region_bytes = room + 2 * GUARD_BYTES;
    region = (char *)mmap(0, region_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(region + GUARD_BYTES, room, PROT_READ | PROT_WRITE);
    memset(region + GUARD_BYTES, 0xff, room);  // NaN
    data = (char *)memcpy(region + GUARD_BYTES + room - size - slack, source, size);
  }

  void close() {
    for (char *p = region + GUARD_BYTES; p < data + bytes + slack; ++p) {
      if (p == data) p += bytes - 1;
      else if (*p != char(0xff)) _exit(OVERRUN);
    }
    munmap(region, region_bytes);
  }
};

static void run_launch(const Launch &launch, char *image) {
  Guarded *buffers = (Guarded *)malloc(launch.count * sizeof(Guarded));
  arguments = (char **)malloc((launch.count + 1) * sizeof(char *));
  for (int i = 0; i < launch.count; ++i) {
    buffers[i].open(image + launch.arguments[i].offset, launch.arguments[i].bytes);
    arguments[i] = buffers[i].data;
  }
  arguments[launch.count] = (char *)&header->status;
  const Guarded &result = buffers[launch.count - 1];
  char *place = image + launch.arguments[launch.count - 1].offset;

  kernel = launch.kernel;
  run_blocks(launch, false);
  memcpy(place, result.data, result.bytes);
  // If threads depend on each other anywhere but across a barrier, their order will show.
  run_blocks(launch, true);
  if (memcmp(place, result.data, result.bytes) && !header->status) _exit(RACE);
  for (int i = 0; i < launch.count; ++i) buffers[i].close();
}

static int run(const char *path, const Launch *launches) {
  const int file = ::open(path, O_RDWR);
  const long size = lseek(file, 0, SEEK_END);
  char *image = (char *)mmap(0, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  for (header = (Header *)image; launches[header->launch].kernel; ++header->launch)
    run_launch(launches[header->launch], image);
  return 0;
}

}  // namespace emulator

static inline void __syncthreads() { emulator::yield(emulator::WAITING); }
