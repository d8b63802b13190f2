// One matrix of a product, as each of the ways to compute it sees it.
#pragma once

#include "gemm.h"

namespace abele::products {

using namespace simd;

constexpr i64 kPackedB = 1 << 16;  // Floats of b in use at once, which stay in the L2 cache.
constexpr i64 kPackedA = 7 << 15;
constexpr i64 kHeld = 1 << 16;  // Floats of a result that has no memory of its own.
static_assert(kPackedB + kPackedA + kHeld <= kGemmScratch);
static_assert(kGemmScratch + 2 * kPackedB <= kThreadScratch);

// A factor, whose elements are floats unless it has a packing.
struct Factor {
  const float* start;
  const Packing* packing;

  bool is_paired() const { return packing && packing->multiply; }
  const float* at(i64 index) const {
    return (const float*)((const char*)start + index * (packing ? packing->bytes : 4));
  }
  // The terms that some of `g.k` stand for.
  Range terms(const Gemm& g, Range depth) const {
    return is_paired() ? Range{2 * depth.begin, min(2 * depth.end, 2 * g.k - g.odd)} : depth;
  }
  // Some of its rows, or columns if those are adjacent, in the units of floats.
  Region stretches(i64 first, i64 count, i64 length, i64 stride) const {
    const i64 shift = packing && packing->bytes == 2;
    return {at(first), count, length >> shift, stride >> shift};
  }
};

inline bool is_paired(const Gemm& g) { return g.b_packing && g.b_packing->multiply; }

// One matrix of the batch.
struct Product {
  const Gemm& g;
  i64 batch;
  const float *a, *b, *bias;
  float* c;
  const Epilogue& epilogue;
  float* scratch;

  float* packed_b() const { return scratch; }
  float* packed_a() const { return scratch + kPackedB; }
  float* held() const { return scratch + kPackedB + kPackedA; }

  Block block(i64 row, i64 rows, i64 column, i64 columns) const {
    if (c) return {batch, row, rows, column, columns, c + row * g.c_row + column, g.c_row};
    // An epilogue can take short rows as one, if they have no gaps between them.
    const i64 stride = columns < kPanel ? columns : round_up(columns, kLanes);
    return {batch, row, rows, column, columns, held(), stride};
  }
  void finish(const Block& block) const {
    if (epilogue.run) epilogue.run(epilogue.context, block);
  }
};

// Whether both operands run along k, and copying b would not pay.
bool prefers_dots(const Gemm& g);
void by_dots(const Product& p, Range rows, Range columns);

}  // namespace abele::products
