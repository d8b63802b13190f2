// Products of bfloat16 numbers. A pair of them moves through `gemm` as if it were one float.
#include "gemm.h"
#include "tile_loops.h"

namespace abele {

constexpr unsigned kHigh = 0xffff0000;

ABELE_DEFAULT void add_pair_products(vf& sum, vf a, vf b) {
  sum += vf(vu(a) & kHigh) * vf(vu(b) & kHigh);
  sum += vf(vu(a) << 16) * vf(vu(b) << 16);
}

namespace {

using namespace simd;

struct PairTerm {
  static constexpr bool kLanewise = false;
  static ABELE_INLINE void add(Vec& sum, Vec a, Vec b) { add_pair_products(sum, a, b); }
};

void multiply_pairs(const Panel& panel) {
  tile_loops::choose_width<kPanelVectors, PairTerm>(panel);
}

// The high half is the nearest bfloat16, with ties to even.
ABELE_INLINE vu rounded(Vec x) {
  const vu bits = vu(x);
  return x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
}

// Only the first `partners` of `low` have one in `high`.
void pair_line(const float* low, const float* high, i64 count, i64 partners, float* to) {
  along(partners, [=](i64 i, int n) {
    store(to + i, Vec((rounded(load(high + i, n)) & kHigh) | rounded(load(low + i, n)) >> 16), n);
  });
  along(count - partners, [=](i64 i, int n) {
    store(to + partners + i, Vec(rounded(load(low + partners + i, n)) >> 16), n);
  });
}

}  // namespace

void round_in_pairs(const Team& team, const Pairing& p, const float* from, float* to) {
  const bool by_rows = p.column == 1;
  const i64 half = ceil_div(p.k, 2), lines = by_rows ? p.rows : half,
             length = by_rows ? half : p.rows;
  const Range mine = team.share(p.batch * lines);
  for (i64 index = mine.begin; index < mine.end; ++index) {
    const i64 line = index % lines;
    const float* low = from + index / lines * p.matrix + line * (by_rows ? p.row : p.column);
    const i64 partners = by_rows ? p.k - half : line + half < p.k ? length : 0;
    pair_line(low, low + half * p.column, length, partners, to + index * length);
  }
}

void gemm_of_pairs(const Team& team, const Gemm& shape, const float* a, const float* b,
                   const float* bias, float* c, const Epilogue& epilogue) {
  gemm_with(multiply_pairs, team, shape, a, b, bias, c, epilogue);
}

}  // namespace abele
