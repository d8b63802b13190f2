// The loops behind `multiply` and `multiply_lanewise`, one for each shape of tile.
#pragma once

#include "tile.h"

namespace abele::tile_loops {

using namespace simd;

// The vectors of a row of a tile. When Ragged, the last one is not whole.
template <int Vectors, bool Ragged>
struct Columns {
  First last;
  ABELE_INLINE Vec read(const float* row, int j) const {
    return Ragged && j == Vectors - 1 ? last.load(row + j * kLanes) : load(row + j * kLanes);
  }
  ABELE_INLINE void write(float* row, int j, Vec v) const {
    Ragged&& j == Vectors - 1 ? last.store(row + j * kLanes, v) : store(row + j * kLanes, v);
  }
};

template <int Height, int Vectors, bool Ragged, bool Lanewise>
ABELE_INLINE void add_products(const Panel& p, const float* const (&a)[Height],
                               Columns<Vectors, Ragged> columns, Vec (&sum)[Height][Vectors]) {
  const long a_step = p.a_step, b_step = p.b_step;
  for (const Run *run = p.runs, *end = run + p.run_count; run != end; ++run) {
    const float* b = p.b + run->b;
    long at = run->a, left = p.depth;
    do {
      Vec row[Vectors];
      ABELE_UNROLL for (int j = 0; j < Vectors; ++j) row[j] = columns.read(b, j);
      ABELE_UNROLL for (int i = 0; i < Height; ++i) {
        ABELE_UNROLL for (int j = 0; j < Vectors; ++j) {
          sum[i][j] += (Lanewise ? columns.read(a[i] + at, j) : splat(a[i][at])) * row[j];
        }
      }
      at += a_step, b += b_step;
    } while (--left);
  }
}

// The tiles of Height rows from `first` to `end`. A last tile that is short repeats its last row.
template <int Height, int Vectors, bool Ragged, bool Lanewise>
void tiles(const Panel& p, long first, long end) {
  const Columns<Vectors, Ragged> columns{First(p.columns - (Vectors - 1) * kLanes)};
  for (; first < end; first += Height) {
    const float* a[Height];
    float* c[Height];
    ABELE_UNROLL for (int i = 0; i < Height; ++i) {
      const long row = i == Height - 1 ? min(first + i, end - 1) : first + i;
      a[i] = p.a + p.a_rows[row], c[i] = p.c + p.c_rows[row];
    }
    Vec sum[Height][Vectors];
    if (p.accumulate) {
      ABELE_UNROLL for (int i = 0; i < Height; ++i) {
        ABELE_UNROLL for (int j = 0; j < Vectors; ++j) sum[i][j] = columns.read(c[i], j);
      }
    } else {
      ABELE_UNROLL for (int j = 0; j < Vectors; ++j) {
        const Vec start = p.bias ? columns.read(p.bias, j) : Vec{};
        ABELE_UNROLL for (int i = 0; i < Height; ++i) sum[i][j] = start;
      }
    }
    if (p.depth) add_products<Height, Vectors, Ragged, Lanewise>(p, a, columns, sum);
    ABELE_UNROLL for (int i = 0; i < Height; ++i) {
      ABELE_UNROLL for (int j = 0; j < Vectors; ++j) columns.write(c[i], j, sum[i][j]);
    }
  }
}

template <int Vectors, bool Ragged, bool Lanewise>
void all_tiles(const Panel& p) {
  constexpr int kHeight = tile_rows(Vectors);
  long left = p.rows % kHeight;
  if (left == kHeight - 1) left = 0;
  // Two rows have too few sums to keep the multipliers busy, so they borrow from a full tile.
  if (left && left <= 2 && p.rows > kHeight && kHeight == 6) left += kHeight;
  const long full = p.rows - left;
  if (full) tiles<kHeight, Vectors, Ragged, Lanewise>(p, 0, full);
  if (left > 4 && left <= 6) {
    tiles<6, Vectors, Ragged, Lanewise>(p, full, p.rows);
  } else if (left > 2) {
    tiles<4, Vectors, Ragged, Lanewise>(p, full, p.rows);
  } else if (left) {
    tiles<2, Vectors, Ragged, Lanewise>(p, full, p.rows);
  }
}

template <int Vectors, bool Lanewise>
ABELE_INLINE void choose_width(const Panel& p) {
  if constexpr (Vectors > 1) {
    if (p.columns <= (Vectors - 1) * kLanes) return choose_width<Vectors - 1, Lanewise>(p);
  }
  if (p.columns % kLanes) return all_tiles<Vectors, true, Lanewise>(p);
  all_tiles<Vectors, false, Lanewise>(p);
}

}  // namespace abele::tile_loops
