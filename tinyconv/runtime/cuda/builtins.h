// The first of the three headers that let a host compiler build generated CUDA C. This one has the
// keywords and functions that involve a single thread, and the types that describe a launch.
// emulator.h schedules the threads, and instructions.h has what a warp does together.
#include <stdlib.h>
#include <string.h>

#define EMULATED
#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

static struct { unsigned x; } blockIdx, threadIdx;

// <math.h> would take longer to compile than most programs. The generated source itself defines
// the functions that are in the table of scalar functions.
#define MATH(name) \
  static inline float name(float x) { return __builtin_##name##f(x); } \
  static inline double name(double x) { return __builtin_##name(x); }
MATH(fabs) MATH(floor) MATH(ceil) MATH(rint) MATH(trunc)
#define MATH2(name) \
  static inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
  static inline double name(double x, double y) { return __builtin_##name(x, y); }
MATH2(pow) MATH2(fmod)
static inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }

static inline float __uint_as_float(unsigned bits) { float x; memcpy(&x, &bits, 4); return x; }
static inline float __int_as_float(int bits) { return __uint_as_float(bits); }
static inline unsigned __float_as_uint(float x) { unsigned u; memcpy(&u, &x, 4); return u; }

// Launches run one after another here, so none has to wait.
static inline void griddepcontrol_wait() {}
static inline void griddepcontrol_launch_dependents() {}

namespace emulator {

// Where a buffer lies in the memory image.
struct Span { long offset, bytes; };

// Converts to whatever type of pointer the kernel declares.
struct Pointer {
  char *address;
  template <class T> operator T *() const { return (T *)address; }
};

// Calls a `__global__` function. `entry_point` in host_build.py writes one for each.
typedef void (*Kernel)(const Pointer *arguments);

struct Launch {
  Kernel kernel;
  unsigned blocks, threads;
  long shared_bytes;
  int count;  // of `arguments`
  const Span *arguments;
};

const unsigned LANES = 32, MOST_THREADS = 1024;
const unsigned TF32_BITS = 0xffffe000;  // the bits of a float that TF32 keeps
const unsigned NARROW_NAN = 0x7fff;     // the NaN that a conversion to 16 bits gives

// Shifts right by `dropped` bits, and rounds to the nearest number, with ties to even.
static inline unsigned shift_to_even(unsigned bits, int dropped) {
  return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

}  // namespace emulator

// Rounds a float to the bits of a float16, as PTX's cvt.rn.f16.f32 does.
static inline unsigned cvt_rn_f16_f32(float x) {
  const unsigned sign = __float_as_uint(x) >> 31 << 15;
  const float magnitude = fabs(x);
  if (x != x) return emulator::NARROW_NAN;
  if (magnitude >= 0x1p16f) return sign | 0x7c00;  // infinity
  // From 0.5 on, floats are as far apart as subnormal halves, so the addition does the rounding.
  if (magnitude < 0x1p-14f)
    return sign | (__float_as_uint(magnitude + 0.5f) - __float_as_uint(0.5f));
  // The exponent's bias goes from 127 to 15, and the mantissa loses 13 bits.
  return sign | emulator::shift_to_even(__float_as_uint(magnitude) - ((127 - 15) << 23), 13);
}

// Widens the bits of a float16 to a float, as PTX's cvt.f32.f16 does.
static __forceinline__ float cvt_f32_f16(unsigned short half) {
  const unsigned magnitude = half & 0x7fff;
  const bool is_finite = magnitude < 0x7c00, is_subnormal = magnitude < 0x400;
  const unsigned bias = is_finite ? 127 - 15 : 255 - 31;
  const unsigned bits =
      is_subnormal ? __float_as_uint(magnitude * 0x1p-24f) : (magnitude << 13) + (bias << 23);
  return __uint_as_float(bits | (half & 0x8000u) << 16);
}
