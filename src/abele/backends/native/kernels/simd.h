// What kernels need beside vec.h: sizes, transposition and sums across lanes.
#pragma once

#include <initializer_list>

#include "../include/vec.h"

// A loop over an array of vectors must be unrolled early for the array to live in registers.
#define ABELE_UNROLL _Pragma("GCC unroll 16")

namespace abele {

// Stops the compiler from loading a value again for each instruction that uses it.
ABELE_DEFAULT void keep_in_register(vf&) {}

}  // namespace abele

namespace abele::simd {

using Vec = vf;
constexpr int kLanes = W;
using abele::kRegisters;

constexpr i64 min(i64 a, i64 b) { return a < b ? a : b; }
constexpr i64 max(i64 a, i64 b) { return a > b ? a : b; }
constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
constexpr i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

template <class T>
void swap(T& a, T& b) {
  const T first = a;
  a = b, b = first;
}

// The size of the equal pieces, each a multiple of `grain` and about `most` at most, that cover
// `count`.
constexpr i64 even_piece(i64 count, i64 most, i64 grain = 1) {
  if (count <= most) return max(count, 1);
  return round_up(ceil_div(count, ceil_div(count, max(most / grain, 1) * grain)), grain);
}

// The divisor of `count` with the least cost(divisor), and the largest if there are several.
template <class Cost>
i64 cheapest_divisor(i64 count, Cost cost) {
  i64 best = count, least = cost(count);
  for (i64 divisor = count / 2; divisor >= 1; --divisor) {
    if (count % divisor == 0 && cost(divisor) < least) best = divisor, least = cost(divisor);
  }
  return best;
}

// Steps a pointer in an unrolled loop, where the compiler would rather keep all its values at once.
template <class Element>
ABELE_INLINE void advance(Element*& pointer, i64 step) {
  pointer += step;
  asm("" : "+r"(pointer));
}

// Starts fetching `count` floats into the L2 cache. They need not exist.
ABELE_INLINE void prefetch(const float* p, i64 count) {
  for (i64 i = 0; i < count; i += 16) __builtin_prefetch(p + i, 0, 2);
}

// The first `count` lanes, or all if there are fewer.
class First {
 public:
  explicit First(i64 count) : count_(min(count, kLanes)) {}
  ABELE_INLINE Vec load(const float* p) const { return abele::load(p, count_); }
  ABELE_INLINE void store(float* p, Vec v) const { abele::store(p, v, count_); }

 private:
  int count_;
};

// Calls visit(j, lanes) for each vector of a row of `count`. Only the last is ever masked, because
// processors do not prefetch ahead of masked loads.
template <class Visit>
ABELE_INLINE void along(i64 count, Visit visit) {
  i64 j = 0;
  for (; j + kLanes <= count; j += kLanes) visit(j, kLanes);
  if (j < count) visit(j, count - j);
}

// Shuffles see a vector as quads of four floats, because processors shuffle those cheaply.
constexpr int kQuads = kLanes / 4;

// In each quad, the low or high halves of a and b, interleaved.
constexpr int zipped(int lane, int high) {
  return lane % 2 * kLanes + lane / 4 * 4 + high * 2 + lane % 4 / 2;
}
// The even or odd quads of a, then those of b.
constexpr int unzipped(int lane, int odd) { return (lane / 4 * 2 + odd) * 4 + lane % 4; }

#define ABELE_ZIPPED(lane) zipped(lane, High)
template <int High>
ABELE_INLINE Vec zip(Vec a, Vec b) { return ABELE_SHUFFLE(a, b, ABELE_EACH_LANE(ABELE_ZIPPED)); }
#define ABELE_UNZIPPED(lane) unzipped(lane, Odd)
template <int Odd>
ABELE_INLINE Vec unzip(Vec a, Vec b) { return ABELE_SHUFFLE(a, b, ABELE_EACH_LANE(ABELE_UNZIPPED)); }

ABELE_INLINE void transpose(Vec (&v)[kLanes]) {
  ABELE_UNROLL for (int i = 0; i < kLanes; i += 4) {
    const Vec a = zip<0>(v[i], v[i + 2]), b = zip<0>(v[i + 1], v[i + 3]);
    const Vec c = zip<1>(v[i], v[i + 2]), d = zip<1>(v[i + 1], v[i + 3]);
    v[i] = zip<0>(a, b), v[i + 1] = zip<1>(a, b), v[i + 2] = zip<0>(c, d), v[i + 3] = zip<1>(c, d);
  }
  ABELE_UNROLL for (int stage = 0; stage < kQuads / 2; ++stage) {
    Vec next[kLanes];
    ABELE_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      const int from = i / 4 * 8 + i % 4;
      next[i] = unzip<0>(v[from], v[from + 4]);
      next[i + kLanes / 2] = unzip<1>(v[from], v[from + 4]);
    }
    ABELE_UNROLL for (int i = 0; i < kLanes; ++i) v[i] = next[i];
  }
}

// Lane i of the result is the sum of all the lanes of v[i].
ABELE_INLINE Vec sum_each(const Vec* v) {
  Vec quads[kQuads];
  ABELE_UNROLL for (int i = 0; i < kQuads; ++i) {
    const Vec* four = v + 4 * i;
    const Vec a = zip<0>(four[0], four[2]) + zip<1>(four[0], four[2]);
    const Vec b = zip<0>(four[1], four[3]) + zip<1>(four[1], four[3]);
    quads[i] = zip<0>(a, b) + zip<1>(a, b);
  }
  ABELE_UNROLL for (int stage = 1; stage <= kQuads / 2; ++stage) {
    ABELE_UNROLL for (int i = 0; i < kQuads >> stage; ++i) {
      const Vec a = quads[2 * i], b = quads[2 * i + 1];
      quads[i] = unzip<0>(a, b) + unzip<1>(a, b);
    }
  }
  return quads[0];
}

}  // namespace abele::simd
