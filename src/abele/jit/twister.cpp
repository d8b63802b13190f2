// MT19937 (Matsumoto and Nishimura, 1998) in vectors, on the state of a torch.Generator.
#include "elements.h"
#include "target/system.h"

namespace abele {
namespace {

constexpr i64 kBlock = 624, kShift = 397, kBlocksAtOnce = 4;

// The start of what `get_state` gives. `left` is one more than the block's unused words.
struct State {
  u64 seed;
  int left, seeded;
  u64 next, words[kBlock];
};

using Words = Lanes<unsigned>::InMemory;

ABELE_INLINE vu words_at(const unsigned* p) { return *(const Words*)p; }

ABELE_INLINE vu tempered(vu y) {
  y ^= y >> 11;
  y ^= y << 7 & 0x9d2c5680u;
  y ^= y << 15 & 0xefc60000u;
  return y ^ y >> 18;
}

// Lanes `first`, `first + 2` and so on, of a followed by b.
template <int first>
ABELE_INLINE vu alternate(vu a, vu b) {
  return ABELE_SHUFFLE(a, b, ABELE_EACH_LANE(first + 2 *));
}

// Calls `use(i, words, n)` for the n <= W elements from i, which take `each` untempered words
// apiece. Returns false, having done nothing, for a state that drawing and seeding do not reach.
template <int each, class Use>
ABELE_INLINE bool draw(State& state, i64 count, Use use) {
  i64 next = kBlock + 1 - state.left;
  if (next < 1 || next > kBlock || (next < kBlock && next != i64(state.next))) return false;
  alignas(64) unsigned x[(1 + kBlocksAtOnce) * kBlock + each * W] = {};
  for (i64 i = 0; i < kBlock; ++i) x[i] = state.words[i];
  for (i64 done = 0; done < count;) {
    const i64 blocks = smaller((next + each * (count - done) - 1) / kBlock, kBlocksAtOnce);
    const i64 last = blocks * kBlock;
    for (unsigned* p = x; p < x + last; p += W) {
      const vu y = (words_at(p) & 0x80000000u) | (words_at(p + 1) & 0x7fffffffu);
      *(Words*)(p + kBlock) = words_at(p + kShift) ^ y >> 1 ^ (-(y & 1) & 0x9908b0dfu);
    }
    const i64 n = smaller(count - done, (last + kBlock - next) / each);
    for (i64 i = 0; i < n; i += W) use(done + i, x + next + each * i, lanes_left(n - i));
    __builtin_memmove(x, x + last, kBlock * sizeof *x);
    done += n, next += each * n - last;
  }
  for (i64 i = 0; i < kBlock; ++i) state.words[i] = x[i];
  state.next = next, state.left = kBlock + 1 - next;
  return true;
}

}  // namespace

// Whether the low 53 bits of two words, the first being the higher, are under `limit`.
ABELE_EXPORT bool abele_bernoulli(State* state, bool* mask, i64 count, i64 limit) {
  const vi high_limit = splat(int(limit >> 32));
  const vu low_limit = vu{} + unsigned(limit);
  return draw<2>(*state, count, [=](i64 i, const unsigned* words, int n) {
    const vu a = words_at(words), b = words_at(words + W);
    const vi high = (vi)(tempered(alternate<0>(a, b)) & 0x1fffffu);
    put(mask + i, high + (tempered(alternate<1>(a, b)) < low_limit) < high_limit, n);
  });
}

ABELE_EXPORT bool abele_uniform(State* state, float* values, i64 count, float low, float high) {
  return draw<1>(*state, count, [=](i64 i, const unsigned* words, int n) {
    const vf unit = to_float((vi)(tempered(words_at(words)) & 0xffffffu)) * 0x1p-24f;
    const vf value = fma(unit, splat(high - low), splat(low));
    put(values + i, value == high ? splat(low) : value, n);
  });
}

ABELE_EXPORT bool abele_equal(const void* a, const void* b, i64 bytes) {
  return __builtin_memcmp(a, b, bytes) == 0;
}

}  // namespace abele
