// Products of bfloat16 numbers. Two successive terms move through a kernel as if they were one float.
#include "packing.h"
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

struct Pairs {
  using Stored = BFloat;
  static constexpr int kTerms = 2;
  static ABELE_INLINE Vec along(const BFloat* p, int terms) {
    const Vec whole = load((const float*)p, terms / 2);
    if (terms % 2 == 0) return whole;
    return lane_numbers() == terms / 2 ? Vec(splat(int(p[terms - 1]))) : whole;
  }
  static ABELE_INLINE Vec across(const BFloat* p, i64 row, bool has_next, int n) {
    return Vec(vu(get(p, n)) >> 16 | (has_next ? vu(get(p + row, n)) : vu{}));
  }
};

#define ABELE_EVEN(lane) 2 * lane
#define ABELE_ODD(lane) 2 * lane + 1

struct RoundedPairs {
  using Stored = float;
  static constexpr int kTerms = 2;
  static ABELE_INLINE Vec pair(Vec first, Vec second) {
    return Vec(vu(narrow<BFloat>(first)) >> 16 | vu(narrow<BFloat>(second)));
  }
  static ABELE_INLINE Vec along(const float* p, int terms) {
    const Vec a = get(p, min(terms, kLanes)), b = get(p + kLanes, max(terms - kLanes, 0));
    return pair(ABELE_SHUFFLE(a, b, ABELE_EACH_LANE(ABELE_EVEN)),
                ABELE_SHUFFLE(a, b, ABELE_EACH_LANE(ABELE_ODD)));
  }
  static ABELE_INLINE Vec across(const float* p, i64 row, bool has_next, int n) {
    return pair(get(p, n), has_next ? get(p + row, n) : Vec{});
  }
};

}  // namespace

void multiply_pairs(const Panel& panel) {
  tile_loops::choose_width<kPanelVectors, PairTerm>(panel);
}

const Packing kPairs = packing::with<Pairs>(multiply_pairs);
const Packing kRoundedPairs = packing::with<RoundedPairs>(multiply_pairs);

}  // namespace abele
