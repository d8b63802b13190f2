// The rarer functions of float32, made of the common ones. Some are computed in float64, whose
// errors vanish on rounding, so that log2(8) is 3. elements.h includes this, and gives the scalars.
#pragma once

ABELE_INLINE vd doubled(vf x) { return convert<double, float>(x); }
ABELE_INLINE vf rounded(vd x) { return convert<float, double>(x); }

ABELE_OUTLINE vf log2(vf x) { return rounded(log(doubled(x)) * splat(1.4426950408889634)); }
ABELE_OUTLINE vf log10(vf x) { return rounded(log(doubled(x)) * splat(0.4342944819032518)); }

ABELE_OUTLINE vf exp2(vf x) {
  const vf limited = clamp(x, -160.0f, 130.0f), n = round(limited);
  return scale(exp((limited - n) * 0.693147181f), n);
}

ABELE_OUTLINE vf tan(vf x) { return x == 0 ? x : sin(x) / cos(x); }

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

ABELE_OUTLINE vf asin(vf x) { return atan2(x, sqrt((1.0f - x) * (1.0f + x))); }
ABELE_OUTLINE vf acos(vf x) { return atan2(sqrt((1.0f - x) * (1.0f + x)), x); }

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
