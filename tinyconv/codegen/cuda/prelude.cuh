// N elements that move in one access. Arithmetic on them is lane by lane.
template <class T, int N> struct alignas(N * sizeof(T) % 16 ? sizeof(T) : 16) vec { T lane[N]; };

#define INLINE static __device__ __forceinline__
#define EACH_LANE(T, value) \
  vec<T, N> result; \
  _Pragma("unroll") for (int i = 0; i < N; ++i) result.lane[i] = value; \
  return result;

// The N elements from `first` on. `at` needs them aligned; `unaligned` loads them one by one.
template <int N, class T> INLINE vec<T, N> &at(T &first) { return *(vec<T, N> *)&first; }
template <int N, class T> INLINE vec<T, N> at(const T &first) { return *(const vec<T, N> *)&first; }
template <int N, class T> INLINE vec<T, N> unaligned(const T &first) { EACH_LANE(T, (&first)[i]) }
template <int N, class T> INLINE vec<T, N> splat(T x) { EACH_LANE(T, x) }
template <class U, class T, int N> INLINE vec<U, N> cast(vec<T, N> x) { EACH_LANE(U, x.lane[i]) }

// Unlike fmax and fmin, these pass on a NaN from either side.
template <class T> INLINE T maximum(T x, T y) { return x > y || x != x ? x : y; }
template <class T> INLINE T minimum(T x, T y) { return x < y || x != x ? x : y; }
template <class T> INLINE T if_positive(T x, T a, T b) { return x > 0 ? a : b; }

#define LANEWISE(name, value, ...) \
  template <class T, int N> INLINE vec<T, N> name(__VA_ARGS__) { EACH_LANE(T, value) }
#define UNARY(f) LANEWISE(f, f(x.lane[i]), vec<T, N> x)
#define BINARY(f) LANEWISE(f, f(x.lane[i], y.lane[i]), vec<T, N> x, vec<T, N> y)
#define OPERATOR(op) LANEWISE(operator op, x.lane[i] op y.lane[i], vec<T, N> x, vec<T, N> y)
OPERATOR(+) OPERATOR(-) OPERATOR(*) OPERATOR(/) BINARY(maximum) BINARY(minimum) BINARY(pow)
UNARY(fabs) UNARY(sqrt) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p)
UNARY(tanh) UNARY(erf) UNARY(sin) UNARY(cos)
LANEWISE(if_positive, if_positive(x.lane[i], a.lane[i], b.lane[i]), vec<T, N> x, vec<T, N> a, vec<T, N> b)
template <class T, int N> INLINE void operator+=(vec<T, N> &x, vec<T, N> y) { x = x + y; }

#define INF __int_as_float(0x7f800000)
#define NOT_A_NUMBER __int_as_float(0x7fffffff)

// In checked code, an index that leaves its array reports the kernel, and is replaced by zero.
INLINE long long checked(long long index, long long last, int *status, int kernel) {
  if (index >= 0 && index <= last) return index;
  *status = kernel;
  return 0;
}
