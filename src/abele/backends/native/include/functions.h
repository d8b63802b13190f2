// The rarer functions of float32, made of the common ones. Some are computed in float64, whose
// errors vanish on rounding, so that pow(2, 3) is 8. elements.h includes this, and gives the scalars.
#pragma once

ABELE_INLINE vd doubled(vf x) { return convert<double, float>(x); }
ABELE_INLINE vf rounded(vd x) { return convert<float, double>(x); }

// These two are exact for whole powers of their bases.
ABELE_INLINE vf log2(vf x) {
  vf n;
  const vf f = log_parts(x, n);
  return logarithm(x, fma(f, splat(1.44269504f), n));
}

ABELE_INLINE vf log10(vf x) {
  vf n;
  const vf f = log_parts(x, n);
  return logarithm(x, fma(n, splat(0.30078125f), fma(f, splat(0.434294482f), n * 2.48745664e-4f)));
}

ABELE_INLINE vf exp2(vf x) {
  const vf limited = clamp(x, -160.0f, 130.0f), n = round(limited);
  return scale(small_expm1((limited - n) * 0.693147181f) + 1.0f, n);
}

ABELE_OUTLINE vf tan(vf x) {
  if (min_lanes(!(abs(x) < kReducible))) return x == 0 ? x : sin(x) / cos(x);
  return x == 0 ? x : shifted_sine(x, 0) / shifted_sine(x, 1);
}

// exp(-x^2) times a minimax polynomial. The square is taken in two parts, of which one is exact.
ABELE_OUTLINE vf erfc(vf x) {
  const vf size = smaller(splat(10.1f), abs(x)), t = 2.0f / (2.0f + size), q = 0.5f * size * t;
  const vf tail = polynomial(q, -0.0585055953f, 0.185934539f, -0.146051853f, -0.025509847f,
                             -0.117887758f, 0.214594606f, 0.486266156f, -1.25675268f, 1.0f);
  const vf high = (vf)((vi)size & ~0xfff), low = (high - size) * (high + size);
  const vf y = tail * t * polynomial(low, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.0f, 1.0f);
  const vf upper = y * exp(-high * high);
  return x < 0 ? 2.0f - upper : upper;
}

// Where exp(x) would overflow before half of it does.
ABELE_INLINE vf half_of_exp(vf x) {
  const vf root = exp(0.5f * x);
  return 0.5f * root * root;
}

ABELE_OUTLINE vf sinh(vf x) {
  const vf size = abs(x), t = expm1(size);
  return copysign(size > 80.0f ? half_of_exp(size) : 0.5f * (t + t / (t + 1.0f)), x);
}

ABELE_OUTLINE vf cosh(vf x) {
  const vf size = abs(x), t = exp(size);
  return size > 80.0f ? half_of_exp(size) : 0.5f * (t + 1.0f / t);
}

ABELE_OUTLINE vf atanh(vf x) {
  const vf size = abs(x), y = 0.5f * log1p(2.0f * size / (1.0f - size));
  return size > 1.0f ? splat(__builtin_nanf("")) : copysign(y, x);
}

// log(1 + x + rest), where `rest` is about x, and not needed, once its square could overflow.
ABELE_INLINE vf log_of_about_twice(vf x, vf rest) {
  const vi large = x > 0x1p30f;
  return log1p(large ? x : x + rest) + (large ? splat(0.693147181f) : vf{});
}

ABELE_OUTLINE vf asinh(vf x) {
  return copysign(log_of_about_twice(abs(x), x * x / (1.0f + sqrt(fma(x, x, splat(1.0f))))), x);
}

ABELE_OUTLINE vf acosh(vf x) {
  return x < 1.0f ? splat(kNaN) : log_of_about_twice(x - 1.0f, sqrt((x - 1.0f) * (x + 1.0f)));
}

// Taylor's series, for the distance from the nearest eighth of a turn.
ABELE_OUTLINE vf atan(vf x) {
  const vf size = abs(x), one = splat(1.0f);
  const vi steep = size > 2.41421356f, slanted = size > 0.41421356f;
  const vf r = (steep ? -one : slanted ? size - one : size) / (steep ? size : slanted ? size + one : one);
  const vf z = r * r, base = steep ? splat(1.57079633f) : slanted ? splat(0.785398163f) : vf{};
  const vf tail = polynomial(z, 1.f / 17, -1.f / 15, 1.f / 13, -1.f / 11, 1.f / 9, -1.f / 7, 1.f / 5, -1.f / 3);
  return copysign(base + fma(tail * z, r, r), x);
}

ABELE_OUTLINE vf atan2(vf y, vf x) {
  const vf rise = abs(y), run = abs(x);
  const vf angle = atan(rise != run ? rise / run : rise == 0 ? vf{} : splat(1.0f));
  return copysign((vi)x < 0 ? 3.14159265f - angle : angle, y);
}

// asin(size) up to a half, and acos(size) / 2 from there on, by a minimax polynomial.
ABELE_INLINE vf small_angle(vf size) {
  const vi steep = size > 0.5f;
  const vf z = steep ? 0.5f - 0.5f * size : size * size, r = steep ? sqrt(z) : size;
  const vf tail = polynomial(z, 0.0422194999f, 0.0241470901f, 0.0454771941f, 0.0749524108f, 0.166667539f);
  return fma(tail * z, r, r);
}

ABELE_INLINE vf asin(vf x) {
  const vf angle = small_angle(abs(x));
  return copysign(abs(x) > 0.5f ? 1.57079633f - 2.0f * angle : angle, x);
}

ABELE_INLINE vf acos(vf x) {
  const vf angle = small_angle(abs(x));
  return x > 0.5f ? 2.0f * angle : x < -0.5f ? 3.14159265f - 2.0f * angle : 1.57079633f - copysign(angle, x);
}

ABELE_OUTLINE vf hypot(vf x, vf y) {
  const vf infinity = splat(__builtin_inff());
  const vd a = doubled(x), b = doubled(y);
  return (abs(x) == infinity) | (abs(y) == infinity) ? infinity : rounded(sqrt(a * a + b * b));
}

ABELE_OUTLINE vf pow(vf x, vf y) {
  const vf one = splat(1.0f), base = abs(x);
  vf z = rounded(exp(doubled(y) * log(doubled(base))));
  z = (base == one) & (y == y) ? one : z;
  const vi whole = trunc(y) == y, odd = whole & (trunc(0.5f * y) != 0.5f * y);
  z = (x < 0) & (base < __builtin_inff()) & ~whole ? splat(__builtin_nanf("")) : z;
  return (y == 0) | (x == one) ? one : odd ? copysign(z, x) : z;
}

// Exact while the quotient is small. The C library has the other lanes.
ABELE_OUTLINE vf fmod(vf x, vf y) {
  const vd a = doubled(x), b = doubled(y), whole = trunc(a / b);
  vf left = copysign(rounded(a - whole * b), x);
  const vi hard = ~((abs(whole) < splat(0x1p26)) & (left == left)) & (y != 0);
  for (int i = min_lanes(hard) ? 0 : W; i < W; ++i) {
    if (hard[i]) left[i] = __builtin_fmodf(x[i], y[i]);
  }
  return left;
}

// Stirling's series, eight steps up. The C library has the lanes that are negative or huge.
ABELE_OUTLINE vf lgamma(vf x) {
  vd z = doubled(x), steps = splat(1.0);
  for (int i = 0; i < 8; ++i) steps = steps * z, z = z + splat(1.0);
  const vd r = splat(1.0) / z;
  vd series = splat(-691.0 / 360360);
  constexpr double kTerms[] = {1.0 / 1188, -1.0 / 1680, 1.0 / 1260, -1.0 / 360, 1.0 / 12};
  for (const double term : kTerms) series = fma(series, r * r, splat(term));
  const vd far = (z - splat(0.5)) * log(z) - z + splat(0.9189385332046728) + series * r;
  vf y = (x == 1.0f) | (x == 2.0f) ? vf{} : rounded(far - log(steps));
  const vi hard = ~((x >= 0) & (x < 1e30f));
  for (int i = min_lanes(hard) ? 0 : W; i < W; ++i) {
    if (hard[i]) y[i] = __builtin_lgammaf(x[i]);
  }
  return y;
}
