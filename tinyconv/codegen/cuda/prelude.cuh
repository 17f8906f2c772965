// Every generated source starts with these definitions: vectors, the scalar functions, and wrappers
// of PTX instructions. The emulator defines EMULATED, and brings its own versions of the wrappers.

// A vector is N elements that move in one access. Arithmetic on it is lane by lane. If N is a power
// of two, it is aligned to its size, up to the 16 bytes of the widest access.
template <class T, int N>
struct alignas(N & (N - 1) ? sizeof(T) : N * sizeof(T) < 16 ? N * sizeof(T) : 16) vec {
  T lane[N];
};

#define INLINE static __device__ __forceinline__
// This is the body of a function that returns a vector. `value` gives its lane `i`.
#define EACH_LANE(T, value) \
  vec<T, N> result; \
  _Pragma("unroll") for (int i = 0; i < N; ++i) result.lane[i] = value; \
  return result;

// These give the N elements from `first` on. `at` needs them aligned; `unaligned` loads each alone.
template <int N, class T> INLINE vec<T, N> &at(T &first) { return *(vec<T, N> *)&first; }
template <int N, class T> INLINE const vec<T, N> &at(const T &first) { return *(vec<T, N> *)&first; }
template <int N, class T> INLINE vec<T, N> unaligned(const T &first) { EACH_LANE(T, (&first)[i]) }
template <int N, class T> INLINE vec<T, N> splat(T x) { EACH_LANE(T, x) }
template <class U, class T, int N> INLINE vec<U, N> cast(vec<T, N> x) { EACH_LANE(U, x.lane[i]) }

// Unlike fmax and fmin, these pass on a NaN from either side.
template <class T> INLINE T maximum(T x, T y) { return x > y || x != x ? x : y; }
template <class T> INLINE T minimum(T x, T y) { return x < y || x != x ? x : y; }
template <class T> INLINE T if_positive(T x, T a, T b) { return x > 0 ? a : b; }

// For x < 0, ~x = -x - 1 is not negative, and floor(x / y) = ~(~x / y). A divisor of 0 counts as 1.
template <class T, class U> INLINE T floor_divide(T x, U y) {
  return x < 0 ? ~(~x / maximum<U>(y, 1)) : x / maximum<U>(y, 1);
}
template <class T, class U> INLINE T floor_remainder(T x, U y) { return x - floor_divide(x, y) * y; }

// These macros extend a function of scalars to vectors.
#define LANEWISE(name, value, ...) \
  template <class T, int N> INLINE vec<T, N> name(__VA_ARGS__) { EACH_LANE(T, value) }
#define UNARY(f) LANEWISE(f, f(x.lane[i]), vec<T, N> x)
#define BINARY(f) LANEWISE(f, f(x.lane[i], y.lane[i]), vec<T, N> x, vec<T, N> y)
#define OPERATOR(op) LANEWISE(operator op, x.lane[i] op y.lane[i], vec<T, N> x, vec<T, N> y)
OPERATOR(+) OPERATOR(-) OPERATOR(*) OPERATOR(/) BINARY(maximum) BINARY(minimum) BINARY(pow)
UNARY(fabs) UNARY(rint) UNARY(floor) UNARY(ceil) UNARY(trunc) BINARY(fmod)
LANEWISE(if_positive, if_positive(x.lane[i], a.lane[i], b.lane[i]),
         vec<T, N> x, vec<T, N> a, vec<T, N> b)
template <class T, int N> INLINE void operator+=(vec<T, N> &x, vec<T, N> y) { x = x + y; }

// These define a function of <math.h> on vectors. The emulator lacks the one on scalars too.
#ifdef EMULATED
#define BUILTIN(name, ...) { \
  return sizeof(T) == 4 ? __builtin_##name##f(__VA_ARGS__) : __builtin_##name(__VA_ARGS__); \
}
#define MATH_OF_1(f) template <class T> INLINE T f(T x) BUILTIN(f, x) UNARY(f)
#define MATH_OF_2(f) template <class T> INLINE T f(T x, T y) BUILTIN(f, x, y) BINARY(f)
#else
#define MATH_OF_1(f) UNARY(f)
#define MATH_OF_2(f) BINARY(f)
#endif

// NVRTC has no <math.h>, so infinity and NaN are given by their bits.
#define INF __int_as_float(0x7f800000)
#define NOT_A_NUMBER __int_as_float(0x7fffffff)

// In checked code, an index that leaves its array reports the kernel, and is replaced by zero.
INLINE long long checked(long long index, long long last, int *status, int kernel) {
  if (index >= 0 && index <= last) return index;
  *status = kernel;
  return 0;
}

#ifndef EMULATED
// All of a block's shared buffers lie in this one array, whose size the launch gives.
INLINE char *shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}
// PTX addresses shared memory by a 32-bit offset.
INLINE unsigned in_shared(const void *pointer) { return __cvta_generic_to_shared(pointer); }

// A kernel may start before the one before it has ended, and then waits here.
#if __CUDA_ARCH__ >= 900
INLINE void griddepcontrol_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
INLINE void griddepcontrol_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }
#else
INLINE void griddepcontrol_wait() {}
INLINE void griddepcontrol_launch_dependents() {}
#endif

// This starts a copy to shared memory. If the source is not valid, it reads nothing and writes zeros.
template <int BYTES, bool THROUGH_L1>
INLINE void cp_async(void *shared, const void *global, bool valid) {
#define CP_ASYNC(cache) \
  asm volatile("cp.async." cache ".shared.global.L2::128B [%0], [%1], %2, %3;" :: \
               "r"(in_shared(shared)), "l"(global), "n"(BYTES), "r"(valid ? BYTES : 0))
  if (THROUGH_L1) CP_ASYNC("ca");
  else CP_ASYNC("cg");
}
// The first closes a group of copies, and the second waits for all but the PENDING latest groups.
INLINE void cp_async_commit_group() { asm volatile("cp.async.commit_group;"); }
template <int PENDING> INLINE void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}
#endif
