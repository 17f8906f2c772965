// Emulates the instructions that a warp executes as one (ldmatrix, mma.sync and shfl.sync) and
// asynchronous copies (cp.async), following the PTX ISA manual. It needs emulator.h before it.
namespace emulator {

// Exits unless an access of `bytes` is inside shared memory, and aligned to its size.
static inline void check_shared(const void *address, long bytes) {
  const long offset = (const char *)address - shared.data;
  if (offset < 0 || offset + bytes > shared.bytes) _exit(OVERRUN);
  if (offset % bytes) _exit(MISALIGNED);
}

// Each lane leaves its operands in one of these, and later collects its results. Those are kept
// apart, since the first lane to go on reaches its next instruction before the last has woken.
static unsigned rows[LANES][4], matrices[4][LANES];
static float mma_a[16][16], mma_b[16][8], mma_product[16][8];
static long offered[LANES], shuffled[LANES];

// Row r of matrix m is lane 8m + r's, and goes to lanes 4r to 4r + 3, a word each.
static inline void deal_rows() { memcpy(matrices, rows, sizeof rows); }
static inline void deal_values() { memcpy(shuffled, offered, sizeof offered); }

// Computes mma_product = mma_a * mma_b over K terms. The manual does not specify the order or the
// rounding of the sum. Products are exact.
template <int K> __attribute__((no_sanitize("alignment", "bounds"))) static void multiply() {
  typedef float Four __attribute__((vector_size(16), aligned(4)));
  for (int m = 0; m < 16; ++m) {
    Four left = {}, right = {};
#pragma GCC unroll 16
    for (int k = 0; k < K; ++k) {
      left += mma_a[m][k] * *(Four *)&mma_b[k][0];
      right += mma_a[m][k] * *(Four *)&mma_b[k][4];
    }
    *(Four *)&mma_product[m][0] = left;
    *(Four *)&mma_product[m][4] = right;
  }
}

enum Format { TF32, F16, BF16 };

// Returns element `i` of a 32-bit register, counting from the low bits.
template <Format FORMAT> static __forceinline__ float element(unsigned bits, int i) {
  if (FORMAT == F16) return cvt_f32_f16(bits >> 16 * i);
  return __uint_as_float(FORMAT == TF32 ? bits & TF32_BITS : bits >> 16 * i << 16);
}

// Adds this lane's part of a * b to `c`. Which lane holds which element is from the manual's
// "Matrix Fragments for mma.m16n8k8" and "for mma.m16n8k16 with floating point type".
template <Format FORMAT> __attribute__((noinline, no_sanitize("alignment", "bounds")))
static void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1, int line) {
  const int PACKED = FORMAT == TF32 ? 1 : 2, K = 8 * PACKED;
  const unsigned group = threadIdx.x % LANES / 4, in_group = threadIdx.x % 4;
#pragma GCC unroll 2
  for (int i = 0; i < PACKED; ++i) {
    const unsigned k = in_group * PACKED + i;
    mma_a[group][k] = element<FORMAT>(a[0], i);
    mma_a[group + 8][k] = element<FORMAT>(a[1], i);
    mma_a[group][k + K / 2] = element<FORMAT>(a[2], i);
    mma_a[group + 8][k + K / 2] = element<FORMAT>(a[3], i);
    mma_b[k][group] = element<FORMAT>(b0, i);
    mma_b[k + K / 2][group] = element<FORMAT>(b1, i);
  }
  join_warp({multiply<K>, line});
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) c[i] += mma_product[group + i / 2 * 8][in_group * 2 + i % 2];
}

// Issues a copy, of zeros unless `valid`. To expose a missing wait, it spoils its destination at
// once, and delivers only when it is waited for.
__attribute__((noinline, unused))
static void start_copy(void *to, const void *from, int bytes, bool valid) {
  check_shared(to, bytes);
  if (valid && (unsigned long)from % bytes) _exit(MISALIGNED);
  Copies &queue = copies[threadIdx.x];
  if (queue.count == queue.capacity) {
    queue.capacity += 64;
    queue.pending = (Copy *)realloc(queue.pending, queue.capacity * sizeof(Copy));
  }
  Copy &copy = queue.pending[queue.count++] = {(char *)to, bytes, queue.groups};
  if (valid) memcpy(copy.data, from, bytes);
  memset(to, junk, bytes);
}

// Delivers this thread's committed copies, but for those of its latest `groups_left` groups.
__attribute__((noinline, unused)) static void finish_copies(int groups_left) {
  Copies &queue = copies[threadIdx.x];
  const int first_left = queue.groups - groups_left;
  int finished = 0;
  for (; finished < queue.count && queue.pending[finished].group < first_left; ++finished) {
    const Copy &copy = queue.pending[finished];
    copy.check_undisturbed();
    memcpy(copy.to, copy.data, copy.bytes);
  }
  queue.count -= finished;
  if (finished) memmove(queue.pending, queue.pending + finished, queue.count * sizeof(Copy));
}

}  // namespace emulator

// Generated code calls the rest. All lanes of a warp must make such a call from the same `line`.

__attribute__((noinline, unused))
static void ldmatrix_x4(unsigned (&d)[4], const void *row, int line = __builtin_LINE()) {
  using namespace emulator;
  const unsigned lane = threadIdx.x % LANES;
  check_shared(row, 16);
  memcpy(rows[lane], row, 16);  // Later lanes have not run yet, so a missing barrier shows.
  join_warp({deal_rows, line});
  for (int m = 0; m < 4; ++m) d[m] = matrices[m][lane];
}

#define EMULATED_MMA(name, format) \
  static inline void name(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1, \
                          int line = __builtin_LINE()) { \
    emulator::mma<emulator::format>(c, a, b0, b1, line); \
  }
EMULATED_MMA(mma_m16n8k8_tf32, TF32)
EMULATED_MMA(mma_m16n8k16_f16, F16)
EMULATED_MMA(mma_m16n8k16_bf16, BF16)

template <class T> static T __shfl_sync(unsigned mask, T x, int lane, int line = __builtin_LINE()) {
  using namespace emulator;
  if (mask != 0xffffffff) _exit(WARP_DIVERGED);
  memcpy(&offered[threadIdx.x % LANES], &x, sizeof x);
  join_warp({deal_values, line});
  memcpy(&x, &shuffled[lane % LANES], sizeof x);
  return x;
}

template <int BYTES, bool THROUGH_L1>
static inline void cp_async(void *shared, const void *global, bool valid) {
  static_assert(BYTES == 16 || (THROUGH_L1 && (BYTES == 4 || BYTES == 8)), "PTX has no such copy");
  emulator::start_copy(shared, global, BYTES, valid);
}

static inline void cp_async_commit_group() { ++emulator::copies[threadIdx.x].groups; }
template <int N> static inline void cp_async_wait_group() { emulator::finish_copies(N); }
