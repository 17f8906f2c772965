// Defines integer arithmetic, comparisons, conversions to integers, and the test of a gather's index.
// The typedefs for the integer dtypes come before this file; see preamble.py.

// Signed overflow is undefined in C, so these work on unsigned numbers, which wrap round.
#define WRAPPING(name, op) \
  template <class T> INLINE T name(T x, T y) { \
    return T((unsigned long long)x op (unsigned long long)y); \
  } \
  BINARY(name)
WRAPPING(integer_add, +) WRAPPING(integer_sub, -) WRAPPING(integer_mul, *)
WRAPPING(integer_and, &) WRAPPING(integer_or, |) WRAPPING(integer_xor, ^)

// The first test keeps the highest uint64 from passing for -1.
template <class T> INLINE bool integer_is_minus_one(T x) { return x < T(1) && int64(x) == -1; }

// Division by 0 gives 0. Division by -1 is a negation, since it overflows for the lowest value.
template <class T> INLINE T integer_div(T x, T y) {
  return y == 0 ? T(0) : integer_is_minus_one(y) ? integer_sub(T(0), x) : T(x / y);
}
template <class T> INLINE T integer_fmod(T x, T y) {
  return y == 0 || integer_is_minus_one(y) ? T(0) : T(x % y);
}
// This squares and multiplies. A negative power rounds to 0, except for the bases 1 and -1.
template <class T> INLINE T integer_pow(T x, T y) {
  if (y < T(1) && y) return x != T(1) && !integer_is_minus_one(x) ? T(0) : y & 1 ? x : T(1);
  T result = 1;
  for (; y; y >>= 1, x = integer_mul(x, x)) result = y & 1 ? integer_mul(result, x) : result;
  return result;
}
BINARY(integer_div) BINARY(integer_fmod) BINARY(integer_pow)

// C defines a shift only by a count from 0 to the width less 1. Any other shifts all the bits out.
template <class T> INLINE T integer_shift_left(T x, T y) {
  return uint64(y) < 8 * sizeof(T) ? T(uint64(x) << y) : T(0);
}
template <class T> INLINE T integer_shift_right(T x, T y) {
  return uint64(y) < 8 * sizeof(T) ? T(x >> y) : T(x >> (8 * sizeof(T) - 1) >> 1);
}
BINARY(integer_shift_left) BINARY(integer_shift_right)

#define COMPARISON(name, op) \
  template <class T> INLINE bool name(T x, T y) { return x op y; } \
  template <class T, int N> INLINE vec<bool, N> name(vec<T, N> x, vec<T, N> y) { \
    EACH_LANE(bool, x.lane[i] op y.lane[i]) \
  }
COMPARISON(eq, ==) COMPARISON(ne, !=) COMPARISON(lt, <) COMPARISON(le, <=)
template <class T> INLINE T where(bool test, T a, T b) { return test ? a : b; }
LANEWISE(where, test.lane[i] ? a.lane[i] : b.lane[i], vec<bool, N> test, vec<T, N> a, vec<T, N> b)

// C leaves the conversion of a float that is out of range undefined. These saturate, and take NaN
// to 0. `end` is `highest` + 1, which a float holds exactly.
#define SATURATING(U, end, highest) \
  template <class T> INLINE U to_##U(T x) { \
    return x != x ? 0 : x >= end ? highest : U(maximum(x, T(-end))); \
  } \
  template <class T, int N> INLINE vec<U, N> to_##U(vec<T, N> x) { EACH_LANE(U, to_##U(x.lane[i])) }
SATURATING(int32_t, 2147483648.0f, 0x7fffffff)
SATURATING(int64, 9223372036854775808.0f, 0x7fffffffffffffffLL)
// The upper half of the range of uint64 is that of int64, moved up by the top bit.
template <class T> INLINE uint64 to_uint64(T x) {
  const T top = 9223372036854775808.0f;
  return x >= top ? uint64(to_int64(x - top)) | 1ULL << 63 : uint64(to_int64(x));
}
template <class T, int N> INLINE vec<uint64, N> to_uint64(vec<T, N> x) {
  EACH_LANE(uint64, to_uint64(x.lane[i]))
}

// These give the bits of a float.
#define BITS(name, F, I) \
  INLINE I name(F x) { union { F real; I bits; } both = {x}; return both.bits; } \
  template <int N> INLINE vec<I, N> name(vec<F, N> x) { EACH_LANE(I, name(x.lane[i])) }
BITS(bits32, float, int32_t) BITS(bits64, double, int64)

// This tests an index that comes from the data. One that is out of range is replaced by zero, and
// is reported unless `status` is null.
INLINE int64 inside(int64 index, int64 size, int *status, int code) {
  if (index >= 0 && index < size) return index;
  if (status) *status = code;
  return 0;
}
