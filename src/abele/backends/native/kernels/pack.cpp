#include "tile.h"

namespace abele {
namespace {

using namespace simd;

template <bool Fill>
ABELE_INLINE void put(float* to, Vec v, First valid) {
  Fill ? store(to, v) : valid.store(to, v);
}

// Up to kLanes columns, whose rows are adjacent in `from`.
template <bool Fill>
void transpose_columns(const float* from, long from_column, long rows, long columns, float* to,
                       long to_row) {
  const First valid(columns);
  Vec v[kLanes];
  long i = 0;
  if (columns >= kLanes) {
    for (; i + kLanes <= rows; i += kLanes) {
      ABELE_UNROLL for (int j = 0; j < kLanes; ++j) v[j] = load(from + j * from_column + i);
      transpose(v);
      ABELE_UNROLL for (int r = 0; r < kLanes; ++r) store(to + (i + r) * to_row, v[r]);
    }
  }
  for (; i < rows; i += kLanes) {
    const First some(rows - i);
    ABELE_UNROLL for (int j = 0; j < kLanes; ++j) {
      v[j] = j < columns ? some.load(from + j * from_column + i) : Vec{};
    }
    transpose(v);
    ABELE_UNROLL for (int r = 0; r < kLanes; ++r) {
      if (i + r < rows) put<Fill>(to + (i + r) * to_row, v[r], valid);
    }
  }
}

template <bool Fill>
ABELE_INLINE void copy(const float* from, long from_row, long from_column, long rows, long columns,
                       float* to, long to_row) {
  if (from_column == 1) {
    const long whole = columns / kLanes * kLanes;
    const First rest(columns - whole);
    for (long i = 0; i < rows; ++i, from += from_row, to += to_row) {
      for (long j = 0; j < whole; j += kLanes) store(to + j, load(from + j));
      if (whole < columns) put<Fill>(to + whole, rest.load(from + whole), rest);
    }
  } else if (from_row == 1) {
    for (long j = 0; j < columns; j += kLanes) {
      transpose_columns<Fill>(from + j * from_column, from_column, rows, columns - j, to + j,
                              to_row);
    }
  } else {
    for (long i = 0; i < rows; ++i, from += from_row, to += to_row) {
      if (Fill) store(to + (columns - 1) / kLanes * kLanes, Vec{});
      for (long j = 0; j < columns; ++j) to[j] = from[j * from_column];
    }
  }
}

}  // namespace

void pack(const float* from, long from_row, long from_column, long rows, long columns, float* to,
          long to_row) {
  copy<true>(from, from_row, from_column, rows, columns, to, to_row);
}

void copy_matrix(const float* from, long from_row, long from_column, long rows, long columns,
                 float* to, long to_row) {
  copy<false>(from, from_row, from_column, rows, columns, to, to_row);
}

}  // namespace abele
