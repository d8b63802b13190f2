// What generated loops need beyond vec.h and wide.h: every element type in memory, and functions on scalars.
//
// In registers a 16-bit float is a float, a short integer is an int, and a vector of bool is a `vi`
// of -1 and 0.
#pragma once

#include "wide.h"

#define ABELE_OUTLINE inline __attribute__((noinline))

namespace abele {

enum class Half : unsigned short {};
enum class BFloat : unsigned short {};
using Byte = signed char;
using UnsignedByte = unsigned char;

ABELE_INLINE int lanes_left(i64 count) { return count < W ? count : W; }
ABELE_INLINE i64 between(i64 x, i64 low, i64 high) {
  return x < low ? low : x > high ? high : x;
}
ABELE_INLINE i64 floor_divide(i64 x, i64 divisor) { return x / divisor - (x % divisor < 0); }

// ---- Formats: how the bits in memory, widened to 32, become a register's value and back ---------

template <class T>
struct Format {
  using Bits = T;
  using Scalar = int;
  using Vector = vi;
  static ABELE_INLINE vi decode(vi bits) { return bits; }
  static ABELE_INLINE vi encode(vi x) {
    constexpr int kSpare = 32 - 8 * sizeof(T);
    return T(-1) < 0 ? (vi)((vu)x << kSpare) >> kSpare : (vi)((vu)x << kSpare >> kSpare);
  }
};

template <>
struct Format<bool> {
  using Bits = UnsignedByte;
  using Scalar = bool;
  using Vector = vi;
  static ABELE_INLINE vi decode(vi bits) { return bits != 0; }
  static ABELE_INLINE vi encode(vi x) { return x & 1; }
};

template <>
struct Format<float> {
  using Bits = int;
  using Scalar = float;
  using Vector = vf;
  static ABELE_INLINE vf decode(vi bits) { return (vf)bits; }
  static ABELE_INLINE vi encode(vf x) { return (vi)x; }
};

// The nearest bfloat16, with ties to even, unless `x` is a NaN with bits in its lower half. The two
// sums differ in their upper halves only at a tie, and there one of them is even.
ABELE_INLINE vf nearest_bfloat(vf x) {
  return (vf)(((vu)x + 0x8000) & ((((vu)x + 0x7fff) & 0x10000) | 0xfffe0000u));
}
ABELE_INLINE float nearest_bfloat(float x) { return nearest_bfloat(splat(x))[0]; }

template <>
struct Format<BFloat> {
  using Bits = unsigned short;
  using Scalar = float;
  using Vector = vf;
  static ABELE_INLINE vf decode(vi bits) { return (vf)((vu)bits << 16); }
  static ABELE_INLINE vf rounded(vf x) { return x == x ? nearest_bfloat(x) : splat(kNaN); }
  static ABELE_INLINE vi encode(vf x) { return (vi)((vu)rounded(x) >> 16); }
};

template <>
struct Format<Half> {
  using Bits = unsigned short;
  using Scalar = float;
  using Vector = vf;
  static constexpr int kRebias = (127 - 15) << 23;
  static ABELE_INLINE vf decode(vi bits) {
    const vi size = bits & 0x7fff;
    const vi normal = (size << 13) + (size >= 0x7c00 ? splat(2 * kRebias) : splat(kRebias));
    return copysign(size < 0x400 ? to_float(size) * 0x1p-24f : (vf)normal, (vf)((vu)bits << 16));
  }
  static ABELE_INLINE vi encode(vf x) {
    const vf size = abs(x);
    const vi bits = (vi)size, normal = (bits - kRebias + 0xfff + (bits >> 13 & 1)) >> 13;
    const vi finite = size < 0x1p-14f ? (vi)(size + 0.5f) - (vi)splat(0.5f) : normal;
    const vi coded = x != x ? splat(0x7e00) : size >= 65520.0f ? splat(0x7c00) : finite;
    return coded | ((vi)x >> 16 & 0x8000);
  }
};

// Each lane in twice the bits, or as it is if it has 16 already. A processor may have its own.
ABELE_DEFAULT vi as_ints(Shorts x) { return __builtin_convertvector(x, vi); }
template <class Vector>
ABELE_INLINE Shorts as_shorts(Vector x) { return __builtin_convertvector(x, Shorts); }

// Decoding and encoding for types of at most 16 bits, where the processor may have an instruction.
template <class T>
ABELE_INLINE typename Format<T>::Vector from_shorts(Shorts bits) {
  return Format<T>::decode(as_ints(bits));
}
template <class T>
ABELE_INLINE Shorts to_shorts(typename Format<T>::Vector x) {
  return as_shorts(Format<T>::encode(x));
}

ABELE_DEFAULT vf from_halves(Shorts x) { return Format<Half>::decode(as_ints(x)); }
ABELE_DEFAULT Shorts to_halves(vf x) {
  return __builtin_convertvector(Format<Half>::encode(x), Shorts);
}
template <>
ABELE_INLINE vf from_shorts<Half>(Shorts x) { return from_halves(x); }
template <>
ABELE_INLINE Shorts to_shorts<Half>(vf x) { return to_halves(x); }

// What `x` would be after a trip through memory as a T.
template <class T>
ABELE_INLINE auto narrow(typename Format<T>::Vector x) {
  return Format<T>::decode(Format<T>::encode(x));
}
template <>
ABELE_INLINE auto narrow<Half>(vf x) { return from_shorts<Half>(to_shorts<Half>(x)); }
template <>
ABELE_INLINE auto narrow<BFloat>(vf x) { return Format<BFloat>::rounded(x); }
template <class T>
ABELE_INLINE auto narrow(typename Format<T>::Scalar x) { return +narrow<T>(splat(x))[0]; }

// ---- Vectors in memory: `n` elements, `stride` apart --------------------------------------------

template <class Bits>
ABELE_OUTLINE vi load_each(const Bits* p, int n, i64 stride) {
  vi bits{};
  for (int i = 0; i < n; ++i) {
    Bits one;
    __builtin_memcpy(&one, p + i * stride, sizeof one);
    bits[i] = one;
  }
  return bits;
}

template <class Bits>
ABELE_OUTLINE void store_each(Bits* p, vi bits, int n, i64 stride) {
  for (int i = 0; i < n; ++i) {
    const Bits one = bits[i];
    __builtin_memcpy(p + i * stride, &one, sizeof one);
  }
}

template <class T>
ABELE_INLINE auto get(const T* p, int n, i64 stride) {
  using Bits = typename Format<T>::Bits;
  if constexpr (sizeof(T) == 4) {
    if (stride == -1 && n == W) return Format<T>::decode((vi)exchange<W - 1>(load((const float*)p - W + 1)));
  }
  if constexpr (kGathers && sizeof(T) == 4) {
    if (stride * W == int(stride * W))
      return Format<T>::decode((vi)gather(p, lane_numbers() * int(stride), n));
  }
  return Format<T>::decode(load_each((const Bits*)p, n, stride));
}

template <class T>
ABELE_INLINE void put(T* p, typename Format<T>::Vector x, int n, i64 stride) {
  store_each((typename Format<T>::Bits*)p, Format<T>::encode(x), n, stride);
}

// Elements of one or two bytes, of which only `n` are touched. A processor may have its own.
template <class Bits>
ABELE_INLINE typename Lanes<Bits>::Vector load_part(const Bits* p, int n) {
  typename Lanes<Bits>::Vector bits{};
  __builtin_memcpy(&bits, p, n * sizeof(Bits));
  return bits;
}

template <class Bits>
ABELE_INLINE void store_part(Bits* p, typename Lanes<Bits>::Vector bits, int n) {
  __builtin_memcpy(p, &bits, n * sizeof(Bits));
}

template <class Bits, class Vector = typename Lanes<Bits>::Vector>
ABELE_INLINE Vector load_small(const Bits* p, int n) {
  if (__builtin_expect(n == W, 1)) return *(const typename Lanes<Bits>::InMemory*)p;
  if constexpr (sizeof(Bits) == 1) return (Vector)load_part((const char*)p, n);
  else return (Vector)load_part((const short*)p, n);
}

template <class Bits>
ABELE_INLINE void store_small(Bits* p, typename Lanes<Bits>::Vector bits, int n) {
  if (__builtin_expect(n == W, 1)) return void(*(typename Lanes<Bits>::InMemory*)p = bits);
  if constexpr (sizeof(Bits) == 1) store_part((char*)p, (Chars)bits, n);
  else store_part((short*)p, (Shorts)bits, n);
}

template <class T>
ABELE_INLINE auto get(const T* p, int n) {
  using Bits = typename Format<T>::Bits;
  if constexpr (sizeof(T) == 4) {
    // A mask that is not known until run time stops some processors from prefetching.
    const vf x = __builtin_expect(n == W, 1) ? load((const float*)p) : load((const float*)p, n);
    return Format<T>::decode((vi)x);
  } else {
    // Compilers do well only with one doubling at a time.
    return from_shorts<T>(as_shorts(load_small((const Bits*)p, n)));
  }
}

template <class T>
ABELE_INLINE void put(T* p, typename Format<T>::Vector x, int n) {
  using Bits = typename Format<T>::Bits;
  if constexpr (sizeof(T) == 4) {
    __builtin_expect(n == W, 1) ? store((float*)p, (vf)x) : store((float*)p, (vf)x, n);
  } else {
    const Shorts shorts = to_shorts<T>(x);
    store_small((Bits*)p, __builtin_convertvector(shorts, typename Lanes<Bits>::Vector), n);
  }
}

// ---- Scalars in memory --------------------------------------------------------------------------

template <class T>
ABELE_INLINE T get(const T* p) { return *p; }
ABELE_INLINE float get(const Half* p) { return from_shorts<Half>(Shorts{short(*p)})[0]; }
ABELE_INLINE float get(const BFloat* p) { return Format<BFloat>::decode(splat(int(*p)))[0]; }

template <class T, class X>
ABELE_INLINE void put(T* p, X x) { *p = x; }
ABELE_INLINE void put(Half* p, float x) { *p = Half(0xffff & to_shorts<Half>(splat(x))[0]); }
ABELE_INLINE void put(BFloat* p, float x) { *p = BFloat(Format<BFloat>::encode(splat(x))[0]); }

// ---- Functions ----------------------------------------------------------------------------------

ABELE_INLINE vi reinterpret(vf x) { return (vi)x; }
ABELE_INLINE vf reinterpret(vi x) { return (vf)x; }
ABELE_INLINE int reinterpret(float x) { return ABELE_BIT_CAST(int, x); }
ABELE_INLINE float reinterpret(int x) { return ABELE_BIT_CAST(float, x); }
ABELE_INLINE vi abs(vi x) { return x < 0 ? -x : x; }
ABELE_INLINE int abs(int x) { return x < 0 ? -x : x; }
ABELE_INLINE i64 abs(i64 x) { return x < 0 ? -x : x; }
ABELE_INLINE float fma(float a, float b, float c) { return fma(splat(a), splat(b), splat(c))[0]; }
ABELE_INLINE double fma(double a, double b, double c) { return fma(all(a), all(b), all(c))[0]; }
ABELE_INLINE float copysign(float x, float y) { return __builtin_copysignf(x, y); }
ABELE_INLINE double copysign(double x, double y) { return __builtin_copysign(x, y); }

// Exact, so the scalar instruction agrees with the vector one.
#define ABELE_EXACT(name, builtin)                                          \
  ABELE_INLINE float name(float x) { return __builtin_##builtin##f(x); }    \
  ABELE_INLINE double name(double x) { return __builtin_##builtin(x); }
ABELE_EXACT(abs, fabs) ABELE_EXACT(sqrt, sqrt) ABELE_EXACT(round, rint)
ABELE_EXACT(floor, floor) ABELE_EXACT(ceil, ceil) ABELE_EXACT(trunc, trunc)

// A scalar gets the same bits as it would in a vector.
#define ABELE_BY_VECTOR(name)                                               \
  ABELE_OUTLINE float name(float x) { return name(splat(x))[0]; }           \
  ABELE_OUTLINE double name(double x) { return name(all(x))[0]; }
ABELE_BY_VECTOR(exp) ABELE_BY_VECTOR(expm1) ABELE_BY_VECTOR(log) ABELE_BY_VECTOR(log1p)
ABELE_BY_VECTOR(tanh) ABELE_BY_VECTOR(sigmoid)

constexpr float kReducible = 4096.0f;

// sin(x + quarters * pi / 2), from a remainder that is exact enough while x is under kReducible.
ABELE_INLINE vf shifted_sine(vf x, int quarters) {
  const vf n = round(x * 0.636619772f);
  vf r = fma(n, splat(-4.83751297e-4f), fma(n, splat(-1.5703125f), x));
  r = fma(n, splat(-2.56334407e-12f), fma(n, splat(-7.54953362e-8f), r));
  const vf z = r * r;
  const vf sine = fma(polynomial(z, 1.f / 362880, -1.f / 5040, 1.f / 120, -1.f / 6) * z, r, r);
  const vf cosine = polynomial(z, -1.f / 3628800, 1.f / 40320, -1.f / 720, 1.f / 24, -0.5f, 1.0f);
  const vi quadrant = to_int(n) + quarters;
  const vf size = (quadrant & 1) != 0 ? cosine : sine;
  return (quadrant & 2) != 0 ? -size : size;
}

#define ABELE_PERIODIC(name, quarters)                                                \
  ABELE_OUTLINE vf name(vf x) {                                                       \
    vf y = shifted_sine(x, quarters);                                                 \
    const vi large = !(abs(x) < kReducible);                                          \
    for (int i = min_lanes(large) ? 0 : W; i < W; ++i) {                              \
      if (large[i]) y[i] = __builtin_##name##f(x[i]);                                 \
    }                                                                                 \
    return y;                                                                         \
  }                                                                                   \
  ABELE_OUTLINE hd name(hd x) {                                                       \
    hd y = shifted_sine(x, quarters);                                                 \
    const hl large = (hl)!(abs(x) < 1e6);                                             \
    for (int i = min_lanes((vi)large) ? 0 : H; i < H; ++i) {                          \
      if (large[i]) y[i] = __builtin_##name(x[i]);                                    \
    }                                                                                 \
    return y;                                                                         \
  }                                                                                   \
  ABELE_WIDE(name) ABELE_BY_VECTOR(name)
ABELE_PERIODIC(sin, 0) ABELE_PERIODIC(cos, 1)

// The C library computes each lane.
#define ABELE_DOUBLES_BY_LANE(name)                                         \
  ABELE_OUTLINE hd name(hd x) {                                             \
    for (int i = 0; i < H; ++i) x[i] = name(+x[i]);                         \
    return x;                                                               \
  }                                                                         \
  ABELE_WIDE(name)

#include "functions.h"

// Only float32 has a vector form of its own.
#define ABELE_IN_FLOAT(name)                                                \
  ABELE_OUTLINE float name(float x) { return name(splat(x))[0]; }           \
  ABELE_INLINE double name(double x) { return __builtin_##name(x); }        \
  ABELE_DOUBLES_BY_LANE(name)
ABELE_IN_FLOAT(tan) ABELE_IN_FLOAT(asin) ABELE_IN_FLOAT(acos) ABELE_IN_FLOAT(atan)
ABELE_IN_FLOAT(sinh) ABELE_IN_FLOAT(cosh) ABELE_IN_FLOAT(atanh) ABELE_IN_FLOAT(exp2)
ABELE_IN_FLOAT(log2) ABELE_IN_FLOAT(log10) ABELE_IN_FLOAT(lgamma) ABELE_IN_FLOAT(erf)
ABELE_IN_FLOAT(erfc) ABELE_IN_FLOAT(asinh) ABELE_IN_FLOAT(acosh)

#define ABELE_PAIRS_OF(Vector, lanes, name)                                         \
  ABELE_OUTLINE Vector name(Vector x, Vector y) {                                   \
    for (int i = 0; i < lanes; ++i) x[i] = name(+x[i], +y[i]);                      \
    return x;                                                                       \
  }

// Division that rounds towards zero. It cannot trap, since unused lanes hold any divisor.
ABELE_INLINE i64 quotient(i64 x, i64 y) { return y == -1 ? -x : y ? x / y : 0; }
ABELE_INLINE int quotient(int x, int y) { return y == -1 ? -x : y ? x / y : 0; }
ABELE_PAIRS_OF(vi, W, quotient)

ABELE_INLINE i64 pow(i64 x, i64 n) {
  if (n < 0) return x == 1 || x == -1 ? (n & 1 ? x : 1) : 0;
  i64 result = 1;
  for (; n; n >>= 1, x *= x) result *= n & 1 ? x : 1;
  return result;
}
ABELE_INLINE int pow(int x, int n) { return pow(i64(x), i64(n)); }
ABELE_PAIRS_OF(vi, W, pow)

#define ABELE_PAIR_IN_FLOAT(name)                                                     \
  ABELE_OUTLINE float name(float x, float y) { return name(splat(x), splat(y))[0]; }  \
  ABELE_INLINE double name(double x, double y) { return __builtin_##name(x, y); }     \
  ABELE_PAIRS_OF(hd, H, name) ABELE_WIDE_PAIR(name, name(a, b))
ABELE_PAIR_IN_FLOAT(pow) ABELE_PAIR_IN_FLOAT(fmod) ABELE_PAIR_IN_FLOAT(atan2) ABELE_PAIR_IN_FLOAT(hypot)

}  // namespace abele
