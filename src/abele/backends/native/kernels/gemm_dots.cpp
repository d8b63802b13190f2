// A matrix product as dot products, which read both operands where they are.
#include "gemm_product.h"

namespace abele::products {
namespace {

constexpr int kDotRows = kRegisters / 8, kDotColumns = 4;

constexpr i64 kWidened = 6 << 10;  // Floats of b that stay in the L1 cache once they are widened.

typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));

// Each row's kDotColumns sums.
ABELE_INLINE void dot_tile(const float* const (&a)[kDotRows], const float* const (&b)[kDotColumns],
                           i64 depth, Quad (&results)[kDotRows]) {
  Vec sum[kDotRows * kDotColumns];
  ABELE_UNROLL for (Vec& each : sum) each = Vec{};
  const auto add = [&](auto read) __attribute__((always_inline)) {
    Vec row[kDotRows];
    ABELE_UNROLL for (int i = 0; i < kDotRows; ++i) row[i] = read(a[i]), keep_in_register(row[i]);
    ABELE_UNROLL for (int j = 0; j < kDotColumns; ++j) {
      Vec column = read(b[j]);
      keep_in_register(column);
      ABELE_UNROLL for (int i = 0; i < kDotRows; ++i) {
        sum[i * kDotColumns + j] = fma(row[i], column, sum[i * kDotColumns + j]);
      }
    }
  };
  i64 k = 0;
  for (; k + kLanes <= depth; k += kLanes) add([&](const float* p) { return load(p + k); });
  if (k < depth) add([&](const float* p) { return load(p + k, depth - k); });
  ABELE_UNROLL for (int i = 0; i < kDotRows; i += kQuads) {
    const Vec v = sum_each(sum + i * kDotColumns);
    ABELE_UNROLL for (int q = 0; q < kQuads; ++q) {
      results[i + q] = Quad{v[4 * q], v[4 * q + 1], v[4 * q + 2], v[4 * q + 3]};
    }
  }
}

// One row waits for memory, which is quickest when it is read in many places at once.
void dot_row(const Product& p, const Block& to, const float* b, i64 b_column) {
  const float* const a = p.a;
  along(to.columns, [&](i64 j, int columns) {
    Vec sums[kLanes] = {};
    along(p.g.k, [&](i64 k, int terms) __attribute__((always_inline)) {
      const Vec row = load(a + k, terms);
      const float* column = b + j * b_column + k;
      ABELE_UNROLL for (int x = 0; x < kLanes; ++x) {
        sums[x] = fma(row, load(column, terms), sums[x]);
        advance(column, x + 1 < columns ? b_column : 0);
      }
    });
    const float* start = p.g.accumulate ? to.data : p.bias ? p.bias + to.column : nullptr;
    store(to.data + j, sum_each(sums) + (start ? load(start + j, columns) : Vec{}), columns);
  });
}

__attribute__((noinline)) void dot_block(const Product& p, const Block to, const float* first,
                                         i64 b_column) {
  if (p.g.m == 1 && p.g.n >= kLanes && !p.g.b_packing) return dot_row(p, to, first, b_column);
  const i64 a_row = p.g.a_row, depth = p.g.k;
  const bool accumulate = p.g.accumulate;
  for (i64 j = 0; j < to.columns; j += kDotColumns) {
    const i64 columns = min(kDotColumns, to.columns - j);
    const float* b[kDotColumns];
    Quad bias{};
    ABELE_UNROLL for (int x = 0; x < kDotColumns; ++x) {
      const i64 column = to.column + j + min(x, columns - 1);
      b[x] = first + (column - to.column) * b_column;
      if (p.bias) bias[x] = p.bias[column];
    }
    for (i64 i = 0; i < to.rows; i += kDotRows) {
      const i64 rows = to.rows - i;
      const float* a[kDotRows] = {p.a + (to.row + i) * a_row};
      ABELE_UNROLL for (int y = 1; y < kDotRows; ++y) a[y] = a[y - 1] + (y < rows ? a_row : 0);
      Quad sums[kDotRows];
      dot_tile(a, b, depth, sums);
      ABELE_UNROLL for (int y = 0; y < kDotRows; ++y) {
        if (y >= rows) break;
        float* c = to.data + (i + y) * to.stride + j;
        if (columns == kDotColumns) {
          *reinterpret_cast<Quad*>(c) = sums[y] + (accumulate ? *reinterpret_cast<Quad*>(c) : bias);
          continue;
        }
        ABELE_UNROLL for (int x = 0; x < kDotColumns - 1; ++x) {
          if (x < columns) c[x] = sums[y][x] + (accumulate ? c[x] : bias[x]);
        }
      }
    }
  }
}

void widen_for_dots(const Product& p, const Block& all) {
  const i64 width = max(kWidened / p.g.k / kDotColumns, 1) * kDotColumns;
  for (i64 j = 0; j < all.columns; j += width) {
    Block part = all;
    part.column += j, part.data += j, part.columns = min(width, all.columns - j);
    float* const to = p.scratch + kGemmScratch;
    const i64 stride = round_up(p.g.k, kLanes);
    const Factor b{p.b, p.g.b_packing};
    for (i64 x = 0; x < part.columns; ++x) {
      b.packing->line(b.at((part.column + x) * p.g.b_column), p.g.k, to + x * stride);
    }
    dot_block(p, part, to, stride);
  }
}

}  // namespace

bool prefers_dots(const Gemm& g) {
  if (g.packed || g.a_column != 1 || g.b_row != 1) return false;
  if (is_paired(g) || (g.b_packing && g.k * kDotColumns > kPackedB)) return false;
  if (g.n <= kLanes / 2) return g.k >= 2 * kLanes;
  return g.m <= 2 * kLanes && g.k >= max(kLanes, g.m * kLanes / 2);
}

// A block's rows of a stay in the L1 cache, and its columns of b in the L2 cache.
void by_dots(const Product& p, Range rows, Range columns) {
  const i64 k = p.g.k;
  const i64 height = k <= 200 || p.g.b_packing ? 32
                      : k <= 400  ? 16
                      : k <= 1024 ? 8
                                  : 32,
             width = k <= 400 ? 256 : 64;
  for (i64 j = columns.begin; j < columns.end; j += width) {
    for (i64 i = rows.begin; i < rows.end; i += height) {
      const Block block = p.block(i, min(height, rows.end - i), j, min(width, columns.end - j));
      p.g.b_packing ? widen_for_dots(p, block)
                    : dot_block(p, block, p.b + j * p.g.b_column, p.g.b_column);
      p.finish(block);
    }
  }
}

}  // namespace abele::products
