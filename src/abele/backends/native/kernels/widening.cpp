// Factors of 16 bits, or to be rounded to 16, that are multiplied as float32.
#include "packing.h"

namespace abele {
namespace {

template <class T, class From>
struct Widened {
  using Stored = From;
  static constexpr int kTerms = 1;
  static ABELE_INLINE vf along(const From* p, int n) {
    return sizeof(From) > sizeof(T) ? narrow<T>(get(p, n)) : get(p, n);
  }
  static ABELE_INLINE vf across(const From* p, i64, bool, int n) { return along(p, n); }
};

}  // namespace

const Packing kFromHalf = packing::with<Widened<Half, Half>>();
const Packing kFromBFloat = packing::with<Widened<BFloat, BFloat>>();
const Packing kThroughHalf = packing::with<Widened<Half, float>>();
const Packing kThroughBFloat = packing::with<Widened<BFloat, float>>();

}  // namespace abele
