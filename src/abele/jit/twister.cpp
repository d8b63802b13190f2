// MT19937 (Matsumoto and Nishimura, 1998) in vectors, on the state of a torch.Generator.
#include "elements.h"

namespace abele {
namespace {

constexpr long kBlock = 624, kShift = 397, kBlocksAtOnce = 4;

// The start of what `get_state` gives. `left` is one more than the block's unused words.
struct State {
  unsigned long seed;
  int left, seeded;
  unsigned long next, words[kBlock];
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
#if defined(__clang__)
  vu result;
  for (int i = 0; i < W; ++i) result[i] = i < W / 2 ? a[2 * i + first] : b[2 * i + first - W];
  return result;
#else
  return __builtin_shuffle(a, b, lane_numbers() * 2 + first);
#endif
}

// Calls `use(i, words, n)` for the n <= W elements from i, which take `each` untempered words
// apiece. Returns false, having done nothing, for a state that drawing and seeding do not reach.
template <int each, class Use>
ABELE_INLINE bool draw(State& state, long count, Use use) {
  long next = kBlock + 1 - state.left;
  if (next < 1 || next > kBlock || (next < kBlock && next != long(state.next))) return false;
  alignas(64) unsigned x[(1 + kBlocksAtOnce) * kBlock + each * W] = {};
  for (long i = 0; i < kBlock; ++i) x[i] = state.words[i];
  for (long done = 0; done < count;) {
    const long blocks = smaller((next + each * (count - done) - 1) / kBlock, kBlocksAtOnce);
    const long last = blocks * kBlock;
    for (unsigned* p = x; p < x + last; p += W) {
      const vu y = (words_at(p) & 0x80000000u) | (words_at(p + 1) & 0x7fffffffu);
      *(Words*)(p + kBlock) = words_at(p + kShift) ^ y >> 1 ^ (-(y & 1) & 0x9908b0dfu);
    }
    const long n = smaller(count - done, (last + kBlock - next) / each);
    for (long i = 0; i < n; i += W) use(done + i, x + next + each * i, lanes_left(n - i));
    __builtin_memmove(x, x + last, kBlock * sizeof *x);
    done += n, next += each * n - last;
  }
  for (long i = 0; i < kBlock; ++i) state.words[i] = x[i];
  state.next = next, state.left = kBlock + 1 - next;
  return true;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Whether the low 53 bits of two words, the first being the higher, are under `limit`.
bool abele_bernoulli(State* state, bool* mask, long count, long limit) {
  const vi high_limit = splat(int(limit >> 32));
  const vu low_limit = vu{} + unsigned(limit);
  return draw<2>(*state, count, [=](long i, const unsigned* words, int n) {
    const vu a = words_at(words), b = words_at(words + W);
    const vi high = (vi)(tempered(alternate<0>(a, b)) & 0x1fffffu);
    put(mask + i, high + (tempered(alternate<1>(a, b)) < low_limit) < high_limit, n);
  });
}

bool abele_uniform(State* state, float* values, long count, float low, float high) {
  return draw<1>(*state, count, [=](long i, const unsigned* words, int n) {
    const vf unit = to_float((vi)(tempered(words_at(words)) & 0xffffffu)) * 0x1p-24f;
    const vf value = fma(unit, splat(high - low), splat(low));
    put(values + i, value == high ? splat(low) : value, n);
  });
}

bool abele_equal(const void* a, const void* b, long bytes) {
  return __builtin_memcmp(a, b, bytes) == 0;
}

}
#pragma GCC visibility pop

}  // namespace abele
