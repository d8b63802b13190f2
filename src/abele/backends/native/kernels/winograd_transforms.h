// Winograd's minimal filtering along one axis: `Tile` results of three taps from Tile + 2 products,
// as result(source(d) * weight(g)). The `_grad` functions are the transposes. See Lavin and Gray,
// "Fast Algorithms for Convolutional Neural Networks", 2015.
#pragma once

#include "simd.h"

namespace abele::minimal {

using namespace simd;

template <int Tile>
struct Filter;

// The polynomials are evaluated at 0, 1, -1 and infinity.
template <>
struct Filter<2> {
  static ABELE_INLINE void source(const Vec (&d)[4], Vec (&v)[4]) {
    v[0] = d[0] - d[2], v[1] = d[2] + d[1], v[2] = d[2] - d[1], v[3] = d[3] - d[1];
  }
  static ABELE_INLINE void weight(const Vec (&g)[3], Vec (&u)[4]) {
    const Vec even = g[0] + g[2];
    u[0] = g[0], u[1] = 0.5f * (even + g[1]), u[2] = 0.5f * (even - g[1]), u[3] = g[2];
  }
  static ABELE_INLINE void result(const Vec (&m)[4], Vec (&y)[2]) {
    y[0] = m[0] + m[1] + m[2], y[1] = m[1] - m[2] + m[3];
  }
  static ABELE_INLINE void result_grad(const Vec (&y)[2], Vec (&m)[4]) {
    m[0] = y[0], m[1] = y[0] + y[1], m[2] = y[0] - y[1], m[3] = y[1];
  }
  static ABELE_INLINE void weight_grad(const Vec (&u)[4], Vec (&g)[3]) {
    const Vec even = 0.5f * (u[1] + u[2]);
    g[0] = u[0] + even, g[1] = 0.5f * (u[1] - u[2]), g[2] = u[3] + even;
  }
};

// At 0, a, -a, b, -b and infinity. These points round better than 1 and 2 do.
template <>
struct Filter<4> {
  static constexpr float a = 0.625f, b = 1.5f, aa = a * a, bb = b * b;
  static constexpr float at_a = 1 / (2 * aa * (aa - bb)), at_b = 1 / (2 * bb * (bb - aa));

  static ABELE_INLINE void source(const Vec (&d)[6], Vec (&v)[6]) {
    const Vec even_a = d[4] - bb * d[2], odd_a = d[3] - bb * d[1];
    const Vec even_b = d[4] - aa * d[2], odd_b = d[3] - aa * d[1];
    v[0] = d[4] - (aa + bb) * d[2] + (aa * bb) * d[0];
    v[1] = even_a + a * odd_a, v[2] = even_a - a * odd_a;
    v[3] = even_b + b * odd_b, v[4] = even_b - b * odd_b;
    v[5] = d[5] - (aa + bb) * d[3] + (aa * bb) * d[1];
  }
  static ABELE_INLINE void weight(const Vec (&g)[3], Vec (&u)[6]) {
    const Vec even_a = g[0] + aa * g[2], even_b = g[0] + bb * g[2];
    u[0] = g[0] * (1 / (aa * bb));
    u[1] = at_a * (even_a + a * g[1]), u[2] = at_a * (even_a - a * g[1]);
    u[3] = at_b * (even_b + b * g[1]), u[4] = at_b * (even_b - b * g[1]);
    u[5] = g[2];
  }
  static ABELE_INLINE void result(const Vec (&m)[6], Vec (&y)[4]) {
    const Vec even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    y[0] = m[0] + even_a + even_b;
    y[1] = a * odd_a + b * odd_b;
    y[2] = aa * even_a + bb * even_b;
    y[3] = m[5] + (aa * a) * odd_a + (bb * b) * odd_b;
  }
  static ABELE_INLINE void result_grad(const Vec (&y)[4], Vec (&m)[6]) {
    const Vec even_a = y[0] + aa * y[2], odd_a = y[1] + aa * y[3];
    const Vec even_b = y[0] + bb * y[2], odd_b = y[1] + bb * y[3];
    m[0] = y[0], m[5] = y[3];
    m[1] = even_a + a * odd_a, m[2] = even_a - a * odd_a;
    m[3] = even_b + b * odd_b, m[4] = even_b - b * odd_b;
  }
  static ABELE_INLINE void weight_grad(const Vec (&u)[6], Vec (&g)[3]) {
    const Vec even_a = at_a * (u[1] + u[2]), even_b = at_b * (u[3] + u[4]);
    g[0] = u[0] * (1 / (aa * bb)) + even_a + even_b;
    g[1] = (a * at_a) * (u[1] - u[2]) + (b * at_b) * (u[3] - u[4]);
    g[2] = u[5] + aa * even_a + bb * even_b;
  }
};

// Applies `Transform` along both axes of the square read(i, j), which is read row by row, and calls
// write(i, j, value) column by column.
template <int From, int To, void (*Transform)(const Vec (&)[From], Vec (&)[To]), class Read,
          class Write>
ABELE_INLINE void square(Read read, Write write) {
  Vec half[To][From];
  ABELE_UNROLL for (int i = 0; i < From; ++i) {
    Vec in[From], out[To];
    ABELE_UNROLL for (int j = 0; j < From; ++j) in[j] = read(i, j);
    Transform(in, out);
    ABELE_UNROLL for (int j = 0; j < To; ++j) half[j][i] = out[j];
  }
  ABELE_UNROLL for (int j = 0; j < To; ++j) {
    Vec out[To];
    Transform(half[j], out);
    ABELE_UNROLL for (int i = 0; i < To; ++i) write(i, j, out[i]);
  }
}

}  // namespace abele::minimal
