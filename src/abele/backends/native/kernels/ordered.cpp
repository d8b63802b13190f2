// Kernels that go through a row in order: running totals, sorting and searching.
#include <algorithm>
#include <type_traits>

#include "../include/wide.h"
#include "kernels.h"
#include "simd.h"

namespace abele {
namespace {

template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, unsigned, u64>;

// An unsigned number that is ordered as `x` is, with NaN last and the two zeros equal.
template <class T>
Bits<T> rank_of(T x) {
  constexpr Bits<T> kSign = Bits<T>(1) << (8 * sizeof(T) - 1);
  const auto bits = ABELE_BIT_CAST(Bits<T>, x);
  if constexpr (std::is_integral_v<T>) return bits ^ kSign;
  return x != x ? ~Bits<T>(0) : x == 0 ? kSign : bits & kSign ? ~bits : bits | kSign;
}

// With its own comparison, libc++ would call code that only its shared library has.
constexpr auto less = [](auto a, auto b) { return a < b; };

template <class Key>
void replace_top(Key* heap, i64 size, Key key) {
  i64 at = 0;
  for (i64 child = 1; child < size; at = child, child = 2 * at + 1) {
    child += child + 1 < size && heap[child] < heap[child + 1];
    if (heap[child] < key) break;
    heap[at] = heap[child];
  }
  heap[at] = key;
}

// Some lines that start `gap` apart, side by side, so that no step waits for the last.
template <int kLines, class T>
i64 scan_lines(const Scan s, i64 gap, const T* x, T* y) {
  std::conditional_t<std::is_integral_v<T>, u64, double> totals[kLines];
  ABELE_UNROLL for (auto& total : totals) total = s.multiply;
  const auto run = [&](auto combine) __attribute__((always_inline)) {
    for (i64 i = 0; i < s.length; ++i, x += s.inner, y += s.inner) {
      ABELE_UNROLL for (int j = 0; j < kLines; ++j) totals[j] = combine(totals[j], x[j * gap]);
      ABELE_UNROLL for (int j = 0; j < kLines; ++j) y[j * gap] = totals[j];
    }
  };
  s.multiply ? run([](auto a, T b) { return a * b; }) : run([](auto a, T b) { return a + b; });
  return kLines;
}

}  // namespace

template <class T>
void scan(const Team& team, const Scan& s, const T* x, T* y) {
  const Range lines = team.share(s.outer * s.inner);
  const i64 gap = s.inner > 1 ? 1 : s.length;
  for (i64 line = lines.begin; line < lines.end;) {
    const i64 at = line / s.inner * s.length * s.inner + line % s.inner, left = lines.end - line;
    const i64 even = s.inner > 1 ? std::min(left, s.inner - line % s.inner) : left;
    line += even >= 16 && gap == 1 ? scan_lines<16>(s, 1, x + at, y + at)
            : even >= 4            ? scan_lines<4>(s, gap, x + at, y + at)
                                   : scan_lines<1>(s, gap, x + at, y + at);
  }
}

void repeat_places(const Team& team, i64 count, const i64* ends, i64 size, i64* places) {
  const Range part = team.share(size);
  for (i64 i = 0, at = part.begin; i < count && at < part.end; ++i) {
    const i64 end = std::min(ends[i], part.end);
    for (; at + W <= end; at += W) put(places + at, splat(i), W);
    for (; at < end; ++at) places[at] = i;
  }
}

template <class T>
void sort_rows(const Team& team, const Sort& s, const T* x, i64* places, i64* shared) {
  // A rank above a place, so that no two are equal.
  using Key = std::conditional_t<sizeof(T) == 4, u64, unsigned __int128>;
  const Bits<T> flip = s.descending ? ~Bits<T>(0) : 0;
  const Range rows = team.share(s.rows);
  for (i64 row = rows.begin; row < rows.end; ++row) {
    Key* const keys = shared ? (Key*)shared + row * s.length : (Key*)team.scratch;
    const T* const values = x + row * s.length;
    const auto key = [&](i64 i) { return Key(rank_of(values[i]) ^ flip) << 8 * sizeof(T) | i; };
    const i64 held = s.kept * 8 <= s.length ? s.kept : s.length;
    for (i64 i = 0; i < held; ++i) keys[i] = key(i);
    if (held < s.length) {
      // A heap of the best so far. Most elements lose to the worst of those, which is its top.
      std::make_heap(keys, keys + held, less);
      T worst = values[Bits<T>(keys[0])];
      for (i64 i = held, end = s.length; i < end; ++i) {
        if ((flip ? values[i] < worst : values[i] > worst) || key(i) > keys[0]) continue;
        replace_top(keys, held, key(i));
        worst = values[Bits<T>(keys[0])];
      }
    }
    std::sort(keys, keys + held, less);
    for (i64 i = 0; i < s.kept; ++i) places[row * s.kept + i] = Bits<T>(keys[i]);
  }
}

template <class T>
void search_rows(const Team& team, const Search& s, const T* sorted, const T* x, i64* places) {
  const Range part = team.share(s.rows * s.count);
  for (i64 i = part.begin; i < part.end; ++i) {
    const T* row = s.rows > 1 ? sorted + i / s.count * s.length : sorted;
    i64 low = 0;
    for (i64 high = s.length; low < high;) {
      const i64 middle = (low + high) / 2;
      const bool before = s.right ? row[middle] > x[i] : row[middle] >= x[i];
      high = before ? middle : high, low = before ? low : middle + 1;
    }
    places[i] = low;
  }
}

#define ABELE_FOR(T)                                                         \
  template void scan(const Team&, const Scan&, const T*, T*);                \
  template void sort_rows(const Team&, const Sort&, const T*, i64*, i64*);   \
  template void search_rows(const Team&, const Search&, const T*, const T*, i64*);
ABELE_FOR(float) ABELE_FOR(double) ABELE_FOR(int) ABELE_FOR(i64)

}  // namespace abele
