// Vectors of float64 and int64 with as many lanes as a `vf`, so that one loop can mix them all.
//
// Each is two registers. Compilers take their own vectors of that size apart lane by lane to compare
// or choose, so it is a struct, with `select` in place of ?:. A comparison gives a `vi`.
#pragma once

#include "doubles.h"

namespace abele {

template <class T>
struct Wide {
  typename HalfLanes<T>::Vector low, high;
};

using vd = Wide<double>;
using vl = Wide<i64>;

ABELE_INLINE vd splat(double x) { return {all(x), all(x)}; }
ABELE_INLINE vl splat(i64 x) { return {x + hl{}, x + hl{}}; }

// ---- Conversions --------------------------------------------------------------------------------

template <class T>
struct InRegisters {
  using Vector = Wide<T>;
};
template <>
struct InRegisters<float> {
  using Vector = vf;
};
template <>
struct InRegisters<int> {
  using Vector = vi;
};

template <class To, class From>
ABELE_INLINE auto convert(const typename InRegisters<From>::Vector& x) {
  const auto source = ABELE_BIT_CAST(typename Lanes<From>::Vector, x);
  const auto result = __builtin_convertvector(source, typename Lanes<To>::Vector);
  return ABELE_BIT_CAST(typename InRegisters<To>::Vector, result);
}

ABELE_INLINE vi narrow_mask(hl low, hl high) {
  return ABELE_SHUFFLE((vi)low, (vi)high, ABELE_EACH_LANE(2 *));
}
ABELE_INLINE vl wide_mask(vi mask) {
#define ABELE_LOW(i) (i) / 2
#define ABELE_HIGH(i) (i) / 2 + H
  return {(hl)ABELE_SHUFFLE(mask, mask, ABELE_EACH_LANE(ABELE_LOW)),
          (hl)ABELE_SHUFFLE(mask, mask, ABELE_EACH_LANE(ABELE_HIGH))};
}

// ---- Arithmetic ---------------------------------------------------------------------------------

#define ABELE_WIDE_PAIR(name, combined)                           \
  template <class T>                                              \
  ABELE_INLINE Wide<T> name(Wide<T> x, Wide<T> y) {               \
    auto a = x.low, b = y.low;                                    \
    x.low = combined, a = x.high, b = y.high, x.high = combined;  \
    return x;                                                     \
  }
#define ABELE_WIDE_OPERATOR(sign) ABELE_WIDE_PAIR(operator sign, a sign b)
ABELE_WIDE_OPERATOR(+) ABELE_WIDE_OPERATOR(-) ABELE_WIDE_OPERATOR(*) ABELE_WIDE_OPERATOR(/)
ABELE_WIDE_OPERATOR(&) ABELE_WIDE_OPERATOR(|) ABELE_WIDE_OPERATOR(^)
ABELE_WIDE_OPERATOR(<<) ABELE_WIDE_OPERATOR(>>)
ABELE_WIDE_PAIR(maximum, maximum(a, b)) ABELE_WIDE_PAIR(minimum, minimum(a, b))
ABELE_WIDE_PAIR(copysign, copysign(a, b))

#define ABELE_WIDE_COMPARISON(sign)                                      \
  template <class T>                                                     \
  ABELE_INLINE vi operator sign(Wide<T> a, Wide<T> b) {                  \
    return narrow_mask((hl)(a.low sign b.low), (hl)(a.high sign b.high)); \
  }
ABELE_WIDE_COMPARISON(<) ABELE_WIDE_COMPARISON(<=) ABELE_WIDE_COMPARISON(==) ABELE_WIDE_COMPARISON(!=)

#define ABELE_WIDE_SINGLE(name, function) \
  template <class T>                      \
  ABELE_INLINE Wide<T> name(Wide<T> x) { return {function(x.low), function(x.high)}; }
#define ABELE_WIDE(name) ABELE_WIDE_SINGLE(name, name)
ABELE_WIDE_SINGLE(operator-, -) ABELE_WIDE_SINGLE(operator~, ~)
ABELE_WIDE(abs) ABELE_WIDE(sqrt) ABELE_WIDE(round) ABELE_WIDE(floor) ABELE_WIDE(ceil) ABELE_WIDE(trunc)
ABELE_WIDE(exp) ABELE_WIDE(expm1) ABELE_WIDE(log) ABELE_WIDE(log1p) ABELE_WIDE(tanh) ABELE_WIDE(sigmoid)

ABELE_INLINE vd fma(vd a, vd b, vd c) {
  return {fma(a.low, b.low, c.low), fma(a.high, b.high, c.high)};
}

template <class T>
ABELE_INLINE Wide<T> select(vi condition, Wide<T> a, Wide<T> b) {
  const vl mask = wide_mask(condition);
  return {mask.low < 0 ? a.low : b.low, mask.high < 0 ? a.high : b.high};
}

#define ABELE_WIDE_ACROSS(name, combined)                                  \
  template <class T, int distance = H>                                     \
  ABELE_INLINE T name(Wide<T> x) {                                         \
    const auto a = x.low, b = x.high, both = combined;                     \
    if constexpr (distance == 1) return both[0];                           \
    else return name<T, distance / 2>(Wide<T>{both, decltype(x.low)(exchange<distance>((vi)both))}); \
  }
ABELE_WIDE_ACROSS(sum_lanes, a + b)
ABELE_WIDE_ACROSS(product_lanes, a * b)
ABELE_WIDE_ACROSS(max_lanes, maximum(a, b))
ABELE_WIDE_ACROSS(min_lanes, minimum(a, b))

// ---- Memory: `n` elements, `stride` apart -------------------------------------------------------

// Each element is moved as two floats, whose partial loads and stores serve.
template <class T>
ABELE_INLINE Wide<T> load_wide(const T* p, int n) {
  using Half = typename HalfLanes<T>::Vector;
  const float* floats = (const float*)p;
  if (__builtin_expect(n == W, 1)) return {(Half)load(floats), (Half)load(floats + W)};
  if (n <= H) return {(Half)load(floats, 2 * n), Half{}};
  return {(Half)load(floats), (Half)load(floats + W, 2 * n - W)};
}

template <class T>
ABELE_INLINE void store_wide(T* p, Wide<T> x, int n) {
  float* floats = (float*)p;
  if (__builtin_expect(n == W, 1)) return store(floats, (vf)x.low), store(floats + W, (vf)x.high);
  if (n <= H) return store(floats, (vf)x.low, 2 * n);
  store(floats, (vf)x.low), store(floats + W, (vf)x.high, 2 * n - W);
}

#define ABELE_WIDE_MEMORY(T)                                                \
  ABELE_INLINE Wide<T> get(const T* p, int n) { return load_wide(p, n); }   \
  ABELE_INLINE void put(T* p, Wide<T> x, int n) { store_wide(p, x, n); }    \
  ABELE_INLINE Wide<T> get(const T* p, int n, i64 stride) {                 \
    T each[W] = {};                                                         \
    for (int i = 0; i < n; ++i) each[i] = p[i * stride];                    \
    return load_wide(each, W);                                              \
  }                                                                         \
  ABELE_INLINE void put(T* p, Wide<T> x, int n, i64 stride) {               \
    T each[W];                                                              \
    store_wide(each, x, W);                                                 \
    for (int i = 0; i < n; ++i) p[i * stride] = each[i];                    \
  }
ABELE_WIDE_MEMORY(double)
ABELE_WIDE_MEMORY(i64)

}  // namespace abele
