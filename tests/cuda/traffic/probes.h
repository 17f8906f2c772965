// Runs kernels for their addresses alone, and reports those to counters.h. No address depends on
// data, so threads run to their ends one after another, and warp instructions compute nothing.
#if defined(__clang__) && __clang_major__ < 16
#error "before version 16, clang copies a vector without reporting it"
#endif

extern "C" {
char *shared_memory();
char *open_image(long bytes);
void begin_thread(unsigned thread), end_block(), print_counts();
void enter_step(), leave_step(), __syncthreads(), count_mma();
void count_read(const void *address, long bytes), count_write(const void *address, long bytes);
}

static __forceinline__ void ldmatrix_x4(unsigned (&)[4], const void *row) { count_read(row, 16); }

template <int BYTES, bool THROUGH_L1>
static __forceinline__ void cp_async(void *shared, const void *global, bool valid) {
  count_write(shared, BYTES);
  if (valid) count_read(global, BYTES);
}

#define COUNTED_MMA(name) \
  static __forceinline__ void name(float (&)[4], const unsigned (&)[4], unsigned, unsigned) { \
    count_mma(); \
  }
COUNTED_MMA(mma_m16n8k8_tf32) COUNTED_MMA(mma_m16n8k16_f16) COUNTED_MMA(mma_m16n8k16_bf16)
template <class T> static __forceinline__ T __shfl_sync(unsigned, T x, int) { return x; }
template <int N> static __forceinline__ void cp_async_wait_group() {}
static __forceinline__ void cp_async_commit_group() {}

namespace emulator {

// Prints a line for each launch, from `samples` evenly spaced blocks.
static int count(const Launch *launch, long image_bytes, unsigned long samples) {
  char *image = open_image(image_bytes);
  for (; launch->kernel; ++launch) {
    Pointer *arguments = (Pointer *)malloc(launch->count * sizeof(Pointer));
    for (int i = 0; i < launch->count; ++i) arguments[i] = {image + launch->arguments[i].offset};
    const unsigned long blocks = samples < launch->blocks ? samples : launch->blocks;
    for (unsigned long i = 0; i < blocks; ++i) {
      blockIdx.x = i * launch->blocks / blocks;
      for (threadIdx.x = 0; threadIdx.x < launch->threads; ++threadIdx.x) {
        begin_thread(threadIdx.x);
        launch->kernel(arguments);
      }
      end_block();
    }
    print_counts();
  }
  return 0;
}

struct Step {
  __forceinline__ Step() { enter_step(); }
  __forceinline__ ~Step() { leave_step(); }
};

}  // namespace emulator

// Lanes share an instruction only in the same step of every loop, whichever steps they sat out.
#define for(...) for (__VA_ARGS__) if (emulator::Step emulated_step; false) {} else
