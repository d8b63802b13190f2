// The matrix product in float64. Only b is copied, and a is read where it is.
#include "../include/doubles.h"
#include "kernels.h"
#include "simd.h"

namespace abele {
namespace {

using simd::min;
using InMemory = HalfLanes<double>::InMemory;

// A tile, which is held in registers.
constexpr int kRows = 6, kVectors = simd::kRegisters / 8, kColumns = kVectors * H;
// A block. With one chunk of depth, b is copied once for all rows, so few rows at a time will do.
constexpr i64 kDepth = 128, kWidth = 128, kFewRows = 4 * kRows, kManyRows = 40 * kRows;
constexpr i64 kStride = kWidth + 8;  // Rows a power of two apart would evict each other.
static_assert(2 * (kDepth + kManyRows) * kStride <= kThreadScratch);

// Copies b[depth, width] as panels of kColumns columns, with zeros up to a whole vector.
void pack(const Gemm& s, const double* b, i64 depth, i64 width, double* to) {
  for (i64 j = 0; j < width; j += kColumns) {
    const i64 count = min(kColumns, width - j);
    for (i64 p = 0; p < depth; ++p, to += kColumns) {
      const double* from = b + p * s.b_row + j * s.b_column;
      for (i64 i = 0; i < count; i += H) {
        hd x{};
        if (count - i < H) {
          for (int lane = 0; lane < count - i; ++lane) x[lane] = from[(i + lane) * s.b_column];
        } else if (s.b_column == 1) {
          x = *(const InMemory*)(from + i);
        } else {
          ABELE_UNROLL for (int lane = 0; lane < H; ++lane) x[lane] = from[(i + lane) * s.b_column];
        }
        *(InMemory*)(to + i) = x;
      }
    }
  }
}

// Sets a tile of `c` to the product plus `start`. Rows after the last repeat it.
template <int Vectors>
void multiply(const Gemm& s, const double* a, i64 rows, i64 depth, const double* panel,
              const double* start, i64 start_row, double* c, int vectors) {
  if constexpr (Vectors > 1) {
    if (vectors < Vectors)
      return multiply<Vectors - 1>(s, a, rows, depth, panel, start, start_row, c, vectors);
  }
  hd sums[kRows][Vectors] = {};
  i64 offsets[kRows];
  ABELE_UNROLL for (int i = 0; i < kRows; ++i) offsets[i] = min(i, rows - 1) * s.a_row;
  const i64 step = s.a_column;
  for (i64 p = 0; p < depth; ++p, simd::advance(a, step), panel += kColumns) {
    hd row[Vectors];
    ABELE_UNROLL for (int j = 0; j < Vectors; ++j) row[j] = *(const InMemory*)(panel + j * H);
    ABELE_UNROLL for (int i = 0; i < kRows; ++i) {
      const hd factor = all(a[offsets[i]]);
      ABELE_UNROLL for (int j = 0; j < Vectors; ++j) sums[i][j] = fma(factor, row[j], sums[i][j]);
    }
  }
  ABELE_UNROLL for (int i = 0; i < kRows; ++i) {
    ABELE_UNROLL for (int j = 0; j < Vectors; ++j) {
      const hd before = *(const InMemory*)(start + i * start_row + j * H);
      *(InMemory*)(c + i * kStride + j * H) = before + sums[i][j];
    }
  }
}

// The part of one matrix of the batch that is in `rows` and in `columns`, at most kWidth of them.
void strip(const Team& team, const Gemm& s, i64 batch, Range rows, Range columns, const double* a,
           const double* b, const double* bias, double* c, const EpilogueOf<double>& epilogue) {
  double* const packed = (double*)team.scratch;
  double* const block = packed + kDepth * kWidth;
  const i64 width = columns.size(), height = s.k <= kDepth ? kFewRows : kManyRows;
  alignas(64) double first[kWidth] = {};
  for (i64 j = 0; bias && j < width; ++j) first[j] = bias[columns.begin + j];
  for (i64 top = rows.begin; top < rows.end; top += height) {
    const i64 count = min(height, rows.end - top);
    for (i64 p = 0; p < s.k; p += kDepth) {
      const i64 depth = min(kDepth, s.k - p);
      if (top == rows.begin || s.k > kDepth)
        pack(s, b + p * s.b_row + columns.begin * s.b_column, depth, width, packed);
      for (i64 j = 0; j < width; j += kColumns) {
        for (i64 i = 0; i < count; i += kRows) {
          double* tile = block + i * kStride + j;
          multiply<kVectors>(s, a + (top + i) * s.a_row + p * s.a_column, count - i, depth,
                             packed + j * depth, p ? tile : first + j, p ? kStride : 0, tile,
                             simd::ceil_div(width - j, H));
        }
      }
    }
    if (epilogue.run)
      epilogue.run(epilogue.context, {batch, top, count, columns.begin, width, block, kStride});
    for (i64 i = 0; c && i < count; ++i) {
      float* to = (float*)(c + (top + i) * s.c_row + columns.begin);
      const float* from = (const float*)(block + i * kStride);
      simd::along(2 * width, [&](i64 j, int n) { store(to + j, load(from + j), n); });
    }
  }
}

}  // namespace

void gemm_double(const Team& team, const Gemm& s, const double* a, const double* b,
                 const double* bias, double* c, const EpilogueOf<double>& epilogue) {
  Range batches{0, s.batch}, rows{0, s.m}, columns{0, s.n};
  if (s.batch % team.size == 0 || s.batch > 4 * team.size) batches = team.share(s.batch);
  else if (s.m > s.n || s.n < team.size * kColumns) rows = team.share(s.m, kRows);
  else columns = team.share(s.n, kColumns);
  for (i64 i = batches.begin; i < batches.end; ++i) {
    for (i64 j = columns.begin; j < columns.end; j += kWidth) {
      strip(team, s, i, rows, {j, min(j + kWidth, columns.end)}, a + i * s.a_batch,
            b + i * s.b_batch, bias, c ? c + i * s.c_batch : nullptr, epilogue);
    }
  }
}

}  // namespace abele
