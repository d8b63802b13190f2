// The loops of a `Packing`, for any way to read a factor.
//
// A Reader has a type Stored, and puts kTerms terms of a sum in each float. Its `along(p, terms)`
// makes a vector of adjacent terms, and `across(p, row, has_next, columns)` one of adjacent columns,
// whose next terms, if they have any, are `row` further on.
#pragma once

#include "../include/elements.h"
#include "tile.h"

namespace abele::packing {

using namespace simd;

template <class Reader>
void line(const void* start, i64 terms, float* to) {
  constexpr int kTerms = Reader::kTerms, kStep = kTerms * kLanes;
  auto* from = (const typename Reader::Stored*)start;
  for (; terms >= kStep; terms -= kStep, from += kStep, to += kLanes) {
    store(to, Reader::along(from, kStep));
  }
  if (terms) store(to, Reader::along(from, terms), ceil_div(terms, kTerms));
}

// Up to kLanes columns and vectors, when the terms of a column are adjacent.
template <class Reader>
ABELE_INLINE void square(const typename Reader::Stored* from, i64 column, int terms, int columns,
                         float* to, i64 to_row) {
  Vec v[kLanes];
  ABELE_UNROLL for (int j = 0; j < kLanes; ++j, advance(from, column)) {
    v[j] = j < columns ? Reader::along(from, terms) : Vec{};
  }
  transpose(v);
  ABELE_UNROLL for (int i = 0; i < kLanes; ++i, advance(to, to_row)) {
    if (i * Reader::kTerms < terms) store(to, v[i]);
  }
}

// The same at an edge, in less code.
template <class Reader>
__attribute__((noinline)) void part_of_square(const typename Reader::Stored* from, i64 column,
                                              int terms, int columns, float* to, i64 to_row) {
  Vec v[kLanes];
  for (int j = 0; j < kLanes; ++j) {
    v[j] = j < columns ? Reader::along(from + j * column, terms) : Vec{};
  }
  transpose(v);
  for (int i = 0; i * Reader::kTerms < terms; ++i) store(to + i * to_row, v[i]);
}

template <class Reader>
void by_columns(const typename Reader::Stored* from, const Panels& p, float* to) {
  constexpr int kStep = Reader::kTerms * kLanes;
  const i64 column = p.column, terms = p.terms;
  for (i64 first = 0; first < p.columns; first += p.width, to += p.gap) {
    const i64 width = min(p.width, p.columns - first), stride = round_up(width, kLanes);
    for (i64 j = 0; j < width; j += kLanes) {
      const auto* source = from + (first + j) * column;
      float* target = to + j;
      for (i64 k = 0; k < terms; k += kStep, target += kLanes * stride) {
        if (k + kStep <= terms && j + kLanes <= width) {
          square<Reader>(source + k, column, kStep, kLanes, target, stride);
        } else {
          part_of_square<Reader>(source + k, column, min(kStep, terms - k), min(kLanes, width - j),
                                 target, stride);
        }
      }
    }
  }
}

template <class Reader>
ABELE_INLINE void one_row(const typename Reader::Stored* from, bool has_next, const Panels& p,
                          i64 row, float* to) {
  constexpr i64 kLine = 64 / sizeof *from;
  for (i64 j = 0; j < p.columns; j += kLine) {
    ABELE_UNROLL for (int i = 0; i < Reader::kTerms; ++i) {
      __builtin_prefetch(from + (8 * Reader::kTerms + i) * p.row + j, 0, 2);
    }
  }
  for (i64 first = 0; first < p.columns; first += p.width, to += p.gap) {
    const i64 width = min(p.width, p.columns - first);
    float* const target = to + row * round_up(width, kLanes);
    along(width, [&](i64 j, int n) __attribute__((always_inline)) {
      store(target + j, Reader::across(from + first + j, p.row, has_next, n));
    });
  }
}

template <class Reader>
void panels(const void* start, const Panels& shape, float* to) {
  const Panels p = shape;
  auto* from = (const typename Reader::Stored*)start;
  if (p.column != 1) return by_columns<Reader>(from, p, to);
  const i64 whole = p.terms / Reader::kTerms;
  for (i64 i = 0; i < whole; ++i, from += Reader::kTerms * p.row) {
    one_row<Reader>(from, true, p, i, to);
  }
  if (p.terms % Reader::kTerms) one_row<Reader>(from, false, p, whole, to);
}

template <class Reader>
constexpr Packing with(void (*multiply)(const Panel&) = nullptr) {
  return {line<Reader>, panels<Reader>, sizeof(typename Reader::Stored), multiply};
}

}  // namespace abele::packing
