#include "tile.h"

namespace abele {
namespace {

using namespace simd;

template <bool Fill>
ABELE_INLINE void put(float* to, Vec v, First valid) {
  Fill ? store(to, v) : valid.store(to, v);
}

// Row i of a matrix whose rows are adjacent in memory, for i < rows <= kLanes, goes to v[i].
ABELE_INLINE void load_transposed(const float* from, i64 from_column, int rows, i64 columns,
                                  Vec (&v)[kLanes]) {
  ABELE_UNROLL for (int j = 0; j < kLanes; ++j, advance(from, from_column)) {
    v[j] = j < columns ? load(from, rows) : Vec{};
  }
  transpose(v);
}

// Up to kLanes columns, whose rows are adjacent in `from`.
template <bool Fill>
ABELE_INLINE void transpose_part(const float* from, i64 from_column, i64 rows, i64 columns,
                                 float* to, i64 to_row) {
  const First valid(columns);
  for (i64 i = 0; i < rows; i += kLanes) {
    Vec v[kLanes];
    load_transposed(from + i, from_column, min(rows - i, kLanes), columns, v);
    ABELE_UNROLL for (int r = 0; r < kLanes; ++r, to += to_row) {
      if (i + r < rows) put<Fill>(to, v[r], valid);
    }
  }
}

// The same, when row c * taps + t goes to row t * sources + c.
void deal_taps(const float* from, i64 from_column, i64 sources, i64 columns, i64 taps,
               float* to, i64 to_row) {
  const i64 to_tap = sources * to_row;
  i64 tap = 0;
  along(sources * taps, [&](i64 i, int rows) __attribute__((always_inline)) {
    Vec v[kLanes];
    load_transposed(from + i, from_column, rows, columns, v);
    ABELE_UNROLL for (int r = 0; r < kLanes; ++r) {
      if (r < rows) store(to + tap * to_tap, v[r]);
      if (++tap == taps) tap = 0, to += to_row;
    }
  });
}

template <bool Fill>
ABELE_INLINE void transpose_columns(const float* from, i64 from_column, i64 rows, i64 columns,
                                    float* to, i64 to_row) {
  i64 i = 0;
  for (; columns >= kLanes && i + kLanes <= rows; i += kLanes) {
    transpose_part<true>(from + i, from_column, kLanes, kLanes, to + i * to_row, to_row);
  }
  transpose_part<Fill>(from + i, from_column, rows - i, columns, to + i * to_row, to_row);
}

template <bool Fill>
ABELE_INLINE void copy(const float* from, i64 from_row, i64 from_column, i64 rows, i64 columns,
                       float* to, i64 to_row) {
  if (from_column == 1) {
    const i64 whole = columns / kLanes * kLanes;
    const First rest(columns - whole);
    for (i64 i = 0; i < rows; ++i, from += from_row, to += to_row) {
      for (i64 j = 0; j < whole; j += kLanes) store(to + j, load(from + j));
      if (whole < columns) put<Fill>(to + whole, rest.load(from + whole), rest);
    }
  } else if (from_row == 1) {
    for (i64 j = 0; j < columns; j += kLanes) {
      transpose_columns<Fill>(from + j * from_column, from_column, rows, columns - j, to + j,
                              to_row);
    }
  } else {
    for (i64 i = 0; i < rows; ++i, from += from_row, to += to_row) {
      if (Fill) store(to + (columns - 1) / kLanes * kLanes, Vec{});
      for (i64 j = 0; j < columns; ++j) to[j] = from[j * from_column];
    }
  }
}

}  // namespace

void pack(const float* from, i64 from_row, i64 from_column, i64 rows, i64 columns, float* to,
          i64 to_row) {
  copy<true>(from, from_row, from_column, rows, columns, to, to_row);
}

void copy_matrix(const float* from, i64 from_row, i64 from_column, i64 rows, i64 columns,
                 float* to, i64 to_row) {
  copy<false>(from, from_row, from_column, rows, columns, to, to_row);
}

void transpose_matrices(const Team& team, const Transposition& s, const float* x, float* y) {
  constexpr i64 kRows = 32, kColumns = 1024;
  const i64 down = ceil_div(s.rows, kRows), across = ceil_div(s.columns, kColumns);
  for (Range mine = team.share(s.batch * down * across); mine.size(); ++mine.begin) {
    const i64 batch = mine.begin / across / down;
    const i64 i = mine.begin / across % down * kRows, j = mine.begin % across * kColumns;
    copy_matrix(x + batch * s.x_batch + j * s.x_column + i, 1, s.x_column, min(kRows, s.rows - i),
                min(kColumns, s.columns - j), y + batch * s.y_batch + i * s.y_row + j, s.y_row);
  }
}

void pack_taps(const float* from, i64 from_source, i64 from_result, i64 sources, i64 results,
               i64 taps, float* to) {
  const i64 stride = round_up(results, kLanes);
  if (from_source == taps) {
    for (i64 j = 0; j < results; j += kLanes) {
      deal_taps(from + j * from_result, from_result, sources, results - j, taps, to + j, stride);
    }
    return;
  }
  for (i64 c = 0; c < sources; ++c, from += from_source, to += stride) {
    prefetch(from + 2 * from_source, results * taps);
    for (i64 j = 0; j < results; j += kLanes) {
      transpose_part<true>(from + j * from_result, from_result, taps, results - j, to + j,
                           sources * stride);
    }
  }
}

}  // namespace abele
