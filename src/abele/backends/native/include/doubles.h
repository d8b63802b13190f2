// One register of float64 or int64 elements, and the mathematics on it.
//
// Functions are within three units in the last place, and treat NaN and infinity as libm does.
#pragma once

#include "vec.h"

namespace abele {

ABELE_INLINE hd all(double x) { return x - hd{}; }

ABELE_DEFAULT hd fma(hd a, hd b, hd c) { return a * b + c; }

ABELE_DEFAULT hd sqrt(hd x) {
  for (int i = 0; i < H; ++i) x[i] = __builtin_sqrt(x[i]);
  return x;
}

constexpr u64 kSignBit = u64(1) << 63;

ABELE_INLINE hl abs(hl x) { return x < 0 ? -x : x; }
ABELE_INLINE hd abs(hd x) { return (hd)((hu)x & ~kSignBit); }
ABELE_INLINE hd copysign(hd x, hd sign) { return (hd)((hu)abs(x) | ((hu)sign & kSignBit)); }

ABELE_DEFAULT hd round(hd x) {
  return abs(x) < 0x1p52 ? copysign((abs(x) + 0x1p52) - 0x1p52, x) : x;
}
ABELE_DEFAULT hd floor(hd x) { return round(x) > x ? round(x) - 1.0 : round(x); }
ABELE_DEFAULT hd ceil(hd x) { return -floor(-x); }
ABELE_DEFAULT hd trunc(hd x) { return copysign(floor(abs(x)), x); }

// Adding this rounds a small number to a whole one, which is then in the lowest bits.
constexpr double kWholeDouble = 0x1.8p52;

template <class... Rest>
ABELE_INLINE hd polynomial(hd x, double highest, Rest... rest) {
  hd sum = all(highest);
  ((sum = fma(sum, x, all(rest))), ...);
  return sum;
}

ABELE_INLINE hd power_of_two(hd n) { return (hd)((hu)(n + (kWholeDouble + 1023)) << 52); }

// x * 2^n, for a whole n of at most 2000 either way.
ABELE_DEFAULT hd scale(hd x, hd n) {
  const hd half = (n * 0.5 + kWholeDouble) - kWholeDouble;
  return x * power_of_two(half) * power_of_two(n - half);
}

ABELE_INLINE hd clamp(hd x, double low, double high) {
  return smaller(all(high), larger(all(low), x));
}

// log(2) in two parts, the first short enough that its products with small integers are exact.
constexpr double kLog2HighDouble = 0x1.62e42feep-1, kLog2LowDouble = 0x1.a39ef35793c76p-33;

// Returns f and sets n so that e^x = 2^n (1 + f).
ABELE_INLINE hd exp_parts(hd x, hd& n) {
  n = fma(x, all(1.4426950408889634), all(kWholeDouble)) - kWholeDouble;
  const hd r = fma(n, all(-kLog2LowDouble), fma(n, all(-kLog2HighDouble), x)), z = r * r;
  const hd even = polynomial(z, 1. / 479001600, 1. / 3628800, 1. / 40320, 1. / 720, 1. / 24, 0.5);
  const hd odd =
      polynomial(z, 1. / 6227020800, 1. / 39916800, 1. / 362880, 1. / 5040, 1. / 120, 1. / 6);
  return fma(fma(odd, r, even), z, r);
}

ABELE_INLINE hd exp(hd x) {
  hd n;
  const hd f = exp_parts(clamp(x, -746.0, 710.0), n);
  return scale(f + 1.0, n);
}

ABELE_INLINE hd expm1(hd x) {
  hd n;
  const hd f = exp_parts(clamp(x, -50.0, 710.0), n);
  const hd half_power = scale(all(0.5), n);  // 2^n itself may overflow when the result does not.
  return n == 0.0 ? copysign(f, x) : 2.0 * fma(half_power, f, half_power - 0.5);
}

ABELE_INLINE hd log(hd x) {
  constexpr u64 kOne = u64(1023) << 52, kRootOfHalf = 0x3fe6a09e667f3bcd;
  const hu bits = (hu)(x < 0x1p-1022 ? x * 0x1p54 : x);
  const hu biased = (bits + (kOne - kRootOfHalf)) >> 52;  // Leaves a factor within sqrt(2) of 1.
  const hd f = (hd)(bits - (biased << 52) + kOne) - 1.0;
  const hd n = (hd)(biased | (hu)all(0x1p52)) -
               (x < 0x1p-1022 ? all(0x1p52 + 1023 + 54) : all(0x1p52 + 1023));
  // log(1 + f) = 2 atanh(s) = f - s (f - odd terms).
  const hd s = f / (f + 2.0), z = s * s;
  const hd odd = polynomial(z, 2. / 21, 2. / 19, 2. / 17, 2. / 15, 2. / 13, 2. / 11, 2. / 9,
                            2. / 7, 2. / 5, 2. / 3);
  const hd series = fma(s, fma(z, odd, -f), n * kLog2LowDouble) + f;
  const hd positive = x < double(kInfinity) ? fma(n, all(kLog2HighDouble), series) : x;
  return x > 0.0 ? positive : x == 0.0 ? all(-kInfinity) : all(kNaN);
}

ABELE_INLINE hd log1p(hd x) {
  const hd sum = x + 1.0;
  const hd corrected = log(sum) * (x / (sum - 1.0));
  return sum == 1.0 ? x : x == double(kInfinity) ? x : corrected;
}

ABELE_INLINE hd sigmoid(hd x) { return 1.0 / (1.0 + exp(-x)); }

ABELE_INLINE hd tanh(hd x) {
  hd n;
  const hd f = exp_parts(smaller(all(40.0), 2.0 * abs(x)), n), power = scale(all(1.0), n);
  return copysign(fma(power, f, power - 1.0) / fma(power, f, power + 1.0), x);
}

// sin(x + quarters * pi / 2), from a remainder that is exact enough while x is under a million.
ABELE_INLINE hd shifted_sine(hd x, int quarters) {
  const hd shifted = fma(x, all(0.6366197723675814), all(kWholeDouble)), n = shifted - kWholeDouble;
  hd r = fma(n, all(-0x1.0b4611a6p-34), fma(n, all(-0x1.921fb544p0), x));
  r -= fma(n, all(0x1.3198a2ep-69), n * 0x1.b839a252049c1p-104);
  const hd z = r * r;
  const hd odd = polynomial(z, 1. / 355687428096000, -1. / 1307674368000, 1. / 6227020800,
                            -1. / 39916800, 1. / 362880, -1. / 5040, 1. / 120, -1. / 6);
  const hd cosine = polynomial(z, 1. / 20922789888000, -1. / 87178291200, 1. / 479001600,
                               -1. / 3628800, 1. / 40320, -1. / 720, 1. / 24, -0.5, 1.0);
  const hl quadrant = (hl)shifted + quarters;
  const hd size = (quadrant & 1) != 0 ? cosine : x == 0.0 ? x : fma(odd * z, r, r);
  return (quadrant & 2) != 0 ? -size : size;
}

}  // namespace abele
