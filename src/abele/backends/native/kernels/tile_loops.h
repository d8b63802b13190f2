// The loops behind `multiply` and its relatives, one for each shape of tile.
#pragma once

#include "tile.h"

namespace abele::tile_loops {

using namespace simd;

// A term of a sum. When Lanewise, each column has its own element of a.
template <bool Lanewise>
struct Plain {
  static constexpr bool kLanewise = Lanewise;
  static ABELE_INLINE void add(Vec& sum, Vec a, Vec b) { sum = fma(a, b, sum); }
};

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

template <int Height, int Vectors, bool Ragged, class Term>
ABELE_INLINE void add_products(const Panel& p, const float* const (&a)[Height],
                               Columns<Vectors, Ragged> columns, Vec (&sum)[Height][Vectors]) {
  const i64 a_step = p.a_step, b_step = p.b_step;
  for (const Run *run = p.runs, *end = run + p.run_count; run != end; ++run) {
    const float* b = p.b + run->b;
    i64 at = run->a;
    const auto add = [&](i64 left) __attribute__((always_inline)) {
      do {
        Vec row[Vectors];
        ABELE_UNROLL for (int j = 0; j < Vectors; ++j) row[j] = columns.read(b, j);
        ABELE_UNROLL for (int i = 0; i < Height; ++i) {
          ABELE_UNROLL for (int j = 0; j < Vectors; ++j) {
            Term::add(sum[i][j], Term::kLanewise ? columns.read(a[i] + at, j) : splat(a[i][at]),
                      row[j]);
          }
        }
        at += a_step, b += b_step;
        asm("" : "+r"(at));  // One index serves all the rows.
      } while (--left);
    };
    if (!Term::kLanewise && p.ahead && !p.ahead->is_done()) {
      for (i64 left = p.depth; left > 0; left -= Lookahead::kInterval) {
        p.ahead->step();
        add(min(left, Lookahead::kInterval));
      }
    } else {
      add(p.depth);
    }
  }
}

// Points `to` at the rows from `first`. If there is one too few before `end`, the last repeats.
template <int Height, class Element>
ABELE_INLINE void find_rows(Element* base, const Rows& rows, i64 first, i64 end,
                            Element* (&to)[Height]) {
  const i64 last = min(first + Height, end) - 1;
  if (const i64* offsets = rows.offsets) {
    ABELE_UNROLL for (int i = 0; i < Height; ++i)
        to[i] = base + offsets[i < Height - 1 ? first + i : last];
  } else {
    const i64 stride = rows.stride;
    to[0] = base + first * stride;
    ABELE_UNROLL for (int i = 1; i < Height - 1; ++i) to[i] = to[i - 1] + stride;
    to[Height - 1] = base + last * stride;
  }
}

// The tiles of Height rows from `first` to `end`.
template <int Height, int Vectors, bool Ragged, class Term>
__attribute__((noinline)) void tiles(const Panel& p, i64 first, i64 end) {
  const Columns<Vectors, Ragged> columns{First(p.columns - (Vectors - 1) * kLanes)};
  for (; first < end; first += Height) {
    const float* a[Height];
    float* c[Height];
    Vec sum[Height][Vectors];
    if (p.accumulate) {
      find_rows(p.c, p.c_rows, first, end, c);
      ABELE_UNROLL for (int i = 0; i < Height; ++i) {
        ABELE_UNROLL for (int j = 0; j < Vectors; ++j) sum[i][j] = columns.read(c[i], j);
      }
    } else {
      ABELE_UNROLL for (int j = 0; j < Vectors; ++j) {
        const Vec start = p.bias ? columns.read(p.bias, j) : Vec{};
        ABELE_UNROLL for (int i = 0; i < Height; ++i) sum[i][j] = start;
      }
    }
    find_rows(p.a, p.a_rows, first, end, a);
    if (p.depth) add_products<Height, Vectors, Ragged, Term>(p, a, columns, sum);
    find_rows(p.c, p.c_rows, first, end, c);
    ABELE_UNROLL for (int i = 0; i < Height; ++i) {
      ABELE_UNROLL for (int j = 0; j < Vectors; ++j) columns.write(c[i], j, sum[i][j]);
    }
  }
}

template <int Vectors, bool Ragged, class Term>
void all_tiles(const Panel& p) {
  // Lanewise tiles gain little from height, and fewer shapes compile sooner.
  constexpr int kHeight = Term::kLanewise ? 4 : tile_rows(Vectors);
  i64 left = p.rows % kHeight;
  if (left == kHeight - 1) left = 0;
  // Two rows have too few sums to keep the multipliers busy, so they borrow from a full tile.
  if (left && left <= 2 && p.rows > kHeight && kHeight == 6) left += kHeight;
  const i64 full = p.rows - left;
  if (full) tiles<kHeight, Vectors, Ragged, Term>(p, 0, full);
  if constexpr (kHeight > 4) {
    if (left == 5 || left == 6) return tiles<6, Vectors, Ragged, Term>(p, full, p.rows);
  }
  if (left > 2) {
    tiles<4, Vectors, Ragged, Term>(p, full, p.rows);
  } else if (left) {
    tiles<2, Vectors, Ragged, Term>(p, full, p.rows);
  }
}

template <int Vectors, class Term>
ABELE_INLINE void choose_width(const Panel& p) {
  if constexpr (Vectors > 1) {
    if (p.columns <= (Vectors - 1) * kLanes) return choose_width<Vectors - 1, Term>(p);
  }
  if (p.columns % kLanes) return all_tiles<Vectors, true, Term>(p);
  all_tiles<Vectors, false, Term>(p);
}

}  // namespace abele::tile_loops
