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
ABELE_INLINE void transpose_part(const float* from, long from_column, long rows, long columns,
                                 float* to, long to_row) {
  const First valid(columns);
  for (long i = 0; i < rows; i += kLanes) {
    const First some(rows - i);
    const float* column = from + i;
    Vec v[kLanes];
    ABELE_UNROLL for (int j = 0; j < kLanes; ++j, advance(column, from_column)) {
      v[j] = j < columns ? some.load(column) : Vec{};
    }
    transpose(v);
    ABELE_UNROLL for (int r = 0; r < kLanes; ++r, to += to_row) {
      if (i + r < rows) put<Fill>(to, v[r], valid);
    }
  }
}

template <bool Fill>
ABELE_INLINE void transpose_columns(const float* from, long from_column, long rows, long columns,
                                    float* to, long to_row) {
  long i = 0;
  for (; columns >= kLanes && i + kLanes <= rows; i += kLanes) {
    transpose_part<true>(from + i, from_column, kLanes, kLanes, to + i * to_row, to_row);
  }
  transpose_part<Fill>(from + i, from_column, rows - i, columns, to + i * to_row, to_row);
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

void pack_taps(const float* from, long from_source, long from_result, long sources, long results,
               long taps, float* to) {
  const long stride = round_up(results, kLanes), to_tap = sources * stride;
  const auto transpose_one = [&](long c, long j) __attribute__((always_inline)) {
    transpose_part<true>(from + c * from_source + j * from_result, from_result, taps, results - j,
                         to + c * stride + j, to_tap);
  };
  // Both orders read `from` in the longest stretches that it has.
  if (from_source < from_result) {
    for (long j = 0; j < results; j += kLanes) {
      for (long c = 0; c < sources; ++c) transpose_one(c, j);
    }
  } else {
    for (long c = 0; c < sources; ++c) {
      prefetch(from + (c + 2) * from_source, results * taps);
      for (long j = 0; j < results; j += kLanes) transpose_one(c, j);
    }
  }
}

}  // namespace abele
