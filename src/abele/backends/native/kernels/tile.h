// The inner loop of every product, and the copies that lay its operands out.
#pragma once

#include "lookahead.h"
#include "simd.h"

namespace abele {

// A tile of a result stays in registers: up to kPanel columns, and more rows if it is narrower.
constexpr int kPanelVectors = simd::kRegisters / 8;
constexpr i64 kPanel = kPanelVectors * simd::kLanes;
constexpr int tile_rows(int vectors) { return vectors == kPanelVectors ? 6 : 8; }
constexpr i64 kRowGrain = 24;  // Whole tiles of any width.

// Where a stretch of a sum starts in each operand.
struct Run {
  i64 a, b;
};
inline constexpr Run kOneRun{0, 0};

// Where the rows of a matrix start: at `offsets`, or if that is null, `stride` apart.
struct Rows {
  i64 stride;
  const i64* offsets = nullptr;
};

// For i < rows and j < columns <= kPanel, c[c_rows[i] + j] becomes the sum, in order, over the
// runs and k < depth of a[a_rows[i] + run.a + k * a_step] * b[run.b + k * b_step + j].
struct Panel {
  i64 rows, columns, depth;
  const float* a;
  Rows a_rows;
  i64 a_step;
  const float* b;
  i64 b_step;
  float* c;
  Rows c_rows;
  bool accumulate = false;      // The sum starts from c,
  const float* bias = nullptr;  // or else from bias[j], or else from zero.
  const Run* runs = &kOneRun;
  i64 run_count = 1;
  Lookahead* ahead = nullptr;
};

void multiply(const Panel& panel);

// The same, but with j added to the index into a, so that columns do not mix.
void multiply_lanewise(const Panel& panel);

// to[i * to_row + j] = from[i * from_row + j * from_column] for i < rows and j < columns. Each row
// of `to` is filled up to a whole number of vectors.
void pack(const float* from, i64 from_row, i64 from_column, i64 rows, i64 columns, float* to,
          i64 to_row);

// The same, touching nothing else in `to`.
void copy_matrix(const float* from, i64 from_row, i64 from_column, i64 rows, i64 columns,
                 float* to, i64 to_row);

// Packs a convolution's weight, whose taps are adjacent, as [taps, sources, whole vectors of
// results].
void pack_taps(const float* from, i64 from_source, i64 from_result, i64 sources, i64 results,
               i64 taps, float* to);

}  // namespace abele
