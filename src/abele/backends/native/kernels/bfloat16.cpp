// Products of bfloat16 numbers. A pair of them moves through `gemm` as if it were one float.
#include "gemm.h"
#include "tile_loops.h"

namespace abele {
namespace {

using namespace simd;

constexpr unsigned kHigh = 0xffff0000;

struct PairTerm {
  static constexpr bool kLanewise = false;
  static ABELE_INLINE void add(Vec& sum, Vec a, Vec b) {
#if defined(__AVX512BF16__)
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
    sum += Vec(vu(a) & kHigh) * Vec(vu(b) & kHigh);
    sum += Vec(vu(a) << 16) * Vec(vu(b) << 16);
#endif
  }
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
void pair_line(const float* low, const float* high, long count, long partners, float* to) {
  along(partners, [=](long i, int n) {
    store(to + i, Vec((rounded(load(high + i, n)) & kHigh) | rounded(load(low + i, n)) >> 16), n);
  });
  along(count - partners, [=](long i, int n) {
    store(to + partners + i, Vec(rounded(load(low + partners + i, n)) >> 16), n);
  });
}

}  // namespace

void round_in_pairs(const Team& team, const Pairing& p, const float* from, float* to) {
  const bool by_rows = p.column == 1;
  const long half = ceil_div(p.k, 2), lines = by_rows ? p.rows : half,
             length = by_rows ? half : p.rows;
  const Range mine = team.share(p.batch * lines);
  for (long index = mine.begin; index < mine.end; ++index) {
    const long line = index % lines;
    const float* low = from + index / lines * p.matrix + line * (by_rows ? p.row : p.column);
    const long partners = by_rows ? p.k - half : line + half < p.k ? length : 0;
    pair_line(low, low + half * p.column, length, partners, to + index * length);
  }
}

void gemm_of_pairs(const Team& team, const Gemm& shape, const float* a, const float* b,
                   const float* bias, float* c, const Epilogue& epilogue) {
  gemm_with(multiply_pairs, team, shape, a, b, bias, c, epilogue);
}

}  // namespace abele
