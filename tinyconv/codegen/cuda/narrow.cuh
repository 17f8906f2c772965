// Defines the narrow formats (tf32, float16, bfloat16), and the tensor cores' work on them.
// A wrapper is named after its PTX instruction: cvt_rn_f16_f32 is cvt.rn.f16.f32.

// tf32 drops the low 13 bits of a float32. Adding half of the last kept bit, 0x1000, rounds to
// nearest with ties away from zero. The instruction of this name takes as many steps, and makes an
// infinity of a NaN that has only low bits set.
INLINE unsigned cvt_rna_tf32_f32(float x) {
  return (x == x ? __float_as_uint(x) + 0x1000 : 0x7fffffff) & 0xffffe000;
}

// Two values are rounded into one word, for which there are instructions from sm_80 on.
#if __CUDA_ARCH__ >= 800
#define CONVERT_PAIR(type) \
  INLINE unsigned cvt_rn_##type##x2_f32(float upper, float lower) { \
    unsigned bits; \
    asm("cvt.rn." #type "x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(upper), "f"(lower)); \
    return bits; \
  }
#else
#define CONVERT_PAIR(type) \
  INLINE unsigned cvt_rn_##type##x2_f32(float upper, float lower) { \
    return cvt_rn_##type##_f32(upper) << 16 | cvt_rn_##type##_f32(lower); \
  }
// bfloat16 is the upper half of a float32. Adding just under half of its last bit, and one more if
// that bit is set, rounds to nearest with ties to even. 0x7fff is a NaN.
INLINE unsigned cvt_rn_bf16_f32(float x) {
  const unsigned bits = __float_as_uint(x);
  return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
}
#ifndef EMULATED
INLINE unsigned cvt_rn_f16_f32(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#endif
#endif
CONVERT_PAIR(f16) CONVERT_PAIR(bf16)

#ifndef EMULATED
INLINE float cvt_f32_f16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
// A warp loads four matrices of 8 rows of 16 bytes. Each lane gives the address of one row.
INLINE void ldmatrix_x4(unsigned (&d)[4], const void *row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3]) : "r"(in_shared(row)) : "memory");
}
// A warp adds the product of 16 rows `a` and 8 columns `b` to 16 by 8 sums `c`.
#define MMA(shape, type) \
  INLINE void mma_##shape##_##type(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { \
    asm("mma.sync.aligned." #shape ".row.col.f32." #type "." #type ".f32 " \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1)); \
  }
MMA(m16n8k8, tf32) MMA(m16n8k16, f16) MMA(m16n8k16, bf16)
#endif

// Each format packs neighbouring values into a word, and unpacks the one in a word's low bits.
struct tf32 {
  unsigned bits;
  INLINE unsigned pack(const float *x) { return cvt_rna_tf32_f32(x[0]); }
  INLINE float unpack(unsigned word) { return __uint_as_float(word); }
};
struct float16 {
  unsigned short bits;
  INLINE unsigned pack(const float *x) { return cvt_rn_f16x2_f32(x[1], x[0]); }
  INLINE float unpack(unsigned word) { return cvt_f32_f16(word); }
};
struct bfloat16 {
  unsigned short bits;
  INLINE unsigned pack(const float *x) { return cvt_rn_bf16x2_f32(x[1], x[0]); }
  INLINE float unpack(unsigned word) { return __uint_as_float(word << 16); }
};

// `widen` reads a narrow element or vector as float32, and `put` rounds and writes one. Vectors move
// as whole words, which the compiler would otherwise take apart.
template <class T, int N> using words = vec<unsigned, N * sizeof(T) / 4>;
template <class T> INLINE float widen(T element) { return T::unpack(element.bits); }
template <class T, int N> INLINE vec<float, N> widen(const vec<T, N> &elements) {
  // Unless N is a power of two, the vector is not aligned to a word.
  if (N & (N - 1)) { EACH_LANE(float, widen(elements.lane[i])) }
  const words<T, N> all = *(const words<T, N> *)&elements;
  EACH_LANE(float, T::unpack(all.lane[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8))
}
template <class T> INLINE void put(T &element, float x) {
  const float pair[2] = {x};
  element.bits = T::pack(pair);
}
template <class T, int N> INLINE void put(vec<T, N> &elements, vec<float, N> x) {
  words<T, N> all;
  _Pragma("unroll") for (int i = 0; i < N * sizeof(T) / 4; ++i)
    all.lane[i] = T::pack(x.lane + i * 4 / sizeof(T));
  *(words<T, N> *)&elements = all;
}
template <class T> INLINE T narrowed(float x) { T element; put(element, x); return element; }
template <class T, int N> INLINE vec<T, N> narrowed(vec<float, N> x) {
  EACH_LANE(T, narrowed<T>(x.lane[i]))
}
// round_FORMAT gives the nearest value of that format, as a float32.
#define ROUNDING(format) \
  INLINE float round_##format(float x) { format element; put(element, x); return widen(element); } \
  UNARY(round_##format)
ROUNDING(tf32) ROUNDING(float16) ROUNDING(bfloat16)

// These are one lane's part of a fragment. A warp's `operand` is 16 rows of 32 bytes. Its `sums`
// are 16 by 16, in two halves of eight columns, so `multiply` takes two instructions.
template <class T> struct operand { unsigned word[4]; };
struct sums { vec<float, 2> pair[2][2]; };
INLINE void round_tf32(operand<tf32> &x) {
  _Pragma("unroll") for (unsigned &word : x.word) word = cvt_rna_tf32_f32(__uint_as_float(word));
}
#define MULTIPLY(format, mma) \
  INLINE void multiply(sums &c, const operand<format> &a, const operand<format> &b) { \
    mma(*(float (*)[4])c.pair[0], a.word, b.word[0], b.word[1]); \
    mma(*(float (*)[4])c.pair[1], a.word, b.word[2], b.word[3]); \
  }
MULTIPLY(tf32, mma_m16n8k8_tf32)
MULTIPLY(float16, mma_m16n8k16_f16)
MULTIPLY(bfloat16, mma_m16n8k16_bf16)
