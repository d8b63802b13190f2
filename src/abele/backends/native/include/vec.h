// Vectors of the processor's own width, and the mathematics on them.
//
// They are the compiler's vector types, so + - * / & | ^ << >> < == ?: and v[lane] all work, and a
// comparison gives a `vi` of -1 and 0. target/ has what each processor does its own way.
// Functions are within a few units in the last place, and treat NaN and infinity as libm does.
#pragma once

#include "target/processor.h"

namespace abele {

constexpr float kInfinity = __builtin_inff();
constexpr float kNaN = __builtin_nanf("");

ABELE_INLINE vf splat(float x) { return x - vf{}; }
ABELE_INLINE vi splat(int x) { return x + vi{}; }
ABELE_INLINE vf to_float(vi x) { return __builtin_convertvector(x, vf); }
ABELE_INLINE vi to_int(vf x) { return __builtin_convertvector(x, vi); }

// ---- Memory. With a count `n` of 0 to W, only n elements are touched, and other lanes load as 0.

// These two serve where W is 4.
ABELE_DEFAULT vf load_part(const float* p, int n) {
  if (n == W) return load(p);
  return vf{n > 0 ? p[0] : 0, n > 1 ? p[1] : 0, n > 2 ? p[2] : 0, 0};
}

ABELE_DEFAULT void store_part(float* p, vf x, int n) {
  if (n == W) return store(p, x);
  if (n > 0) p[0] = x[0];
  if (n > 1) p[1] = x[1];
  if (n > 2) p[2] = x[2];
}

ABELE_INLINE vf load(const float* p, int n) {
  if (__builtin_constant_p(n) && n == W) return load(p);
  return load_part(p, n);
}

ABELE_INLINE void store(float* p, vf x, int n) {
  if (__builtin_constant_p(n) && n == W) return store(p, x);
  store_part(p, x, n);
}

// ---- Arithmetic ---------------------------------------------------------------------------------

// a * b + c, rounded once where the processor can.
ABELE_DEFAULT vf fma(vf a, vf b, vf c) { return a * b + c; }

ABELE_DEFAULT vf sqrt(vf x) {
  for (int i = 0; i < W; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

ABELE_INLINE vf abs(vf x) { return (vf)((vi)x & 0x7fffffff); }
ABELE_INLINE vf copysign(vf x, vf sign) { return (vf)((vu)abs(x) | ((vu)sign & 0x80000000u)); }

// The larger or smaller, for scalars too. If either is NaN, the result is b. A processor may have
// its own of these and the next two.
template <class T>
ABELE_INLINE T larger(T a, T b) { return a > b ? a : b; }
template <class T>
ABELE_INLINE T smaller(T a, T b) { return a < b ? a : b; }

// The same, but a NaN in either gives NaN.
template <class T>
ABELE_INLINE T maximum(T a, T b) { return b != b ? b : larger(b, a); }
template <class T>
ABELE_INLINE T minimum(T a, T b) { return b != b ? b : smaller(b, a); }

// To the nearest integer, with ties to even.
ABELE_DEFAULT vf round(vf x) {
  constexpr float kWhole = 0x1p23f;
  return abs(x) < kWhole ? copysign((abs(x) + kWhole) - kWhole, x) : x;
}
ABELE_DEFAULT vf floor(vf x) { return round(x) > x ? round(x) - 1.0f : round(x); }
ABELE_DEFAULT vf ceil(vf x) { return -floor(-x); }
ABELE_DEFAULT vf trunc(vf x) { return copysign(floor(abs(x)), x); }

// ---- Across lanes -------------------------------------------------------------------------------

// Lane i gets lane i ^ distance.
template <int distance, class V>
ABELE_INLINE V exchange(V x) {
  return ABELE_SHUFFLE(x, x, ABELE_EACH_LANE(distance ^));
}

#define ABELE_ACROSS(name, combined)                                   \
  template <class V, int distance = W / 2>                             \
  ABELE_INLINE auto name(V a) {                                        \
    const V b = exchange<distance>(a), both = combined;                \
    if constexpr (distance > 1) return name<V, distance / 2>(both);    \
    else return +both[0];                                              \
  }
ABELE_ACROSS(sum_lanes, a + b)
ABELE_ACROSS(product_lanes, a * b)
ABELE_ACROSS(max_lanes, maximum(a, b))
ABELE_ACROSS(min_lanes, minimum(a, b))
#undef ABELE_ACROSS

// ---- Elementary functions -----------------------------------------------------------------------

// Horner's rule, with the highest power's coefficient first.
template <class... Rest>
ABELE_INLINE vf polynomial(vf x, float highest, Rest... rest) {
  vf sum = splat(highest);
  ((sum = fma(sum, x, splat(rest))), ...);
  return sum;
}

// x * 2^n, for a whole n of at most 250 either way.
ABELE_DEFAULT vf scale(vf x, vf n) {
  const vi whole = to_int(n), half = whole >> 1;
  return x * (vf)((half + 127) << 23) * (vf)((whole - half + 127) << 23);
}

// A NaN stays a NaN.
ABELE_DEFAULT vf clamp(vf x, float low, float high) {
  return smaller(splat(high), larger(splat(low), x));
}

// log(2) in two parts, the first short enough that its products with small integers are exact.
constexpr float kLog2High = 0.693359375f, kLog2Low = -2.12194440e-4f;

// e^r - 1, for r within log(2) / 2 of zero.
ABELE_INLINE vf small_expm1(vf r) {
  // In pairs of terms, since the length of the chain limits speed more than the count does.
  const vf z = r * r;
  const vf high = fma(polynomial(r, 1.f / 5040, 1.f / 720), z, polynomial(r, 1.f / 120, 1.f / 24));
  return fma(high, z * z, fma(polynomial(r, 1.f / 6, 0.5f), z, r));
}

// Returns f and sets n so that e^x = 2^n (1 + f).
ABELE_INLINE vf exp_parts(vf x, vf& n) {
  constexpr float kWhole = 0x1.8p23f;
  n = fma(x, splat(1.44269504f), splat(kWhole)) - kWhole;
  return small_expm1(fma(n, splat(-kLog2Low), fma(n, splat(-kLog2High), x)));
}

ABELE_INLINE vf exp(vf x) {
  vf n;
  const vf f = exp_parts(clamp(x, -105.0f, 89.0f), n);
  return scale(f + 1.0f, n);
}

ABELE_INLINE vf expm1(vf x) {
  vf n;
  const vf f = exp_parts(clamp(x, -30.0f, 89.0f), n);
  const vf half_power = scale(splat(0.5f), n);  // 2^n itself may overflow when the result does not.
  return n == 0.0f ? f : 2.0f * fma(half_power, f, half_power - 0.5f);
}

// Returns f and sets n so that log(x) = n log(2) + f, if x is positive and finite.
ABELE_INLINE vf log_parts(vf x, vf& n) {
  const vi tiny = x < 0x1p-126f;
  const vi bits = (vi)(tiny ? x * 0x1p24f : x);
  const vi exponent = (vi)((vu)bits - 0x3f3504f3u) >> 23;  // Leaves a factor within sqrt(2) of 1.
  const vf f = (vf)((vu)bits - ((vu)exponent << 23)) - 1.0f;
  n = to_float(exponent - (tiny & 24));
  // log(1 + f) = 2 atanh(s) = f - s (f - odd terms).
  const vf s = f / (f + 2.0f), z = s * s;
  return fma(s, fma(z, polynomial(z, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3), -f), f);
}

// The logarithm of any x, to any base, given what it is if x is positive and finite.
ABELE_INLINE vf logarithm(vf x, vf finite) {
  const vf positive = x < kInfinity ? finite : x;
  return x > 0.0f ? positive : x == 0.0f ? splat(-kInfinity) : splat(kNaN);
}

ABELE_INLINE vf log(vf x) {
  vf n;
  const vf f = log_parts(x, n);
  return logarithm(x, fma(n, splat(kLog2High), fma(n, splat(kLog2Low), f)));
}

ABELE_INLINE vf log1p(vf x) {
  const vf sum = x + 1.0f;
  const vf corrected = log(sum) * (x / (sum - 1.0f));
  return sum == 1.0f ? x : x == kInfinity ? x : corrected;
}

// In fewer steps than `exp` takes, as e^-x = 2^n 2^f with a minimax polynomial. Far below zero, the
// error is a quarter of what rounding x would cause.
ABELE_INLINE vf sigmoid(vf x) {
  constexpr float kWhole = 0x1.8p23f;
  const vf limited = clamp(x, -89.0f, 20.0f), factor = splat(-1.44269504f);
  const vf n = fma(limited, factor, splat(kWhole)) - kWhole, f = fma(limited, factor, -n);
  const vf power = polynomial(f, 1.32647352e-3f, 9.67151754e-3f, 5.55073377e-2f, 2.40222420e-1f,
                              6.93146978e-1f, 1.0f);
  return 1.0f / (1.0f + scale(power, n));
}

ABELE_INLINE vf tanh(vf x) {
  vf n;
  const vf f = exp_parts(smaller(splat(20.0f), 2.0f * abs(x)), n), power = scale(splat(1.0f), n);
  const vf t = fma(power, f, power - 1.0f);
  return copysign(t / (t + 2.0f), x);
}

// A minimax rational function, up to where erf rounds to 1.
ABELE_INLINE vf erf(vf x) {
  const vf z = x * x;
  const vf p = polynomial(z, 2.050087487e-06f, 2.848832034e-04f, 3.765630245e-03f,
                          5.274876521e-02f, 1.904067516e-01f, 1.128379146e+00f);
  const vf q = polynomial(z, 3.809174206e-05f, 1.162539057e-03f, 1.496924325e-02f,
                          1.141092334e-01f, 5.020763310e-01f, 1.0f);
  return z > 14.5f ? copysign(splat(1.0f), x) : clamp(x * p / q, -1.0f, 1.0f);
}

}  // namespace abele
