// Small triangular systems, and Cholesky's factorization.
#include "../include/elements.h"
#include "kernels.h"

namespace abele {

template <class T>
void solve_lower(const Team& team, const System& s, const T* a, const T* b, T* x) {
  const i64 strips = (s.columns + W - 1) / W;
  const Range part = team.share(s.batch * strips);
  for (i64 item = part.begin; item < part.end; ++item) {
    const i64 matrix = item / strips, column = item % strips * W;
    const i64 first = matrix * s.size * s.columns + column;
    const int n = lanes_left(s.columns - column);
    for (i64 i = 0; i < s.size; ++i) {
      const T* const row = a + (matrix * s.size + i) * s.size;
      auto left = get(b + first + i * s.columns, n);
      for (i64 j = 0; j < i; ++j) left = left - splat(row[j]) * get(x + first + j * s.columns, n);
      put(x + first + i * s.columns, s.unit ? left : left / splat(row[i]), n);
    }
  }
}

// Returns 0, or the size of the first leading block that is not positive definite.
template <class T>
static int factorize(i64 size, const T* a, T* l) {
  __builtin_memset(l, 0, size * size * sizeof(T));
  for (i64 j = 0; j < size; ++j) {
    for (i64 i = j; i < size; ++i) {
      T left = a[i * size + j];
      for (i64 k = 0; k < j; ++k) left -= l[i * size + k] * l[j * size + k];
      if (i == j && !(left > 0)) return j + 1;
      l[i * size + j] = i == j ? sqrt(left) : left / l[j * size + j];
    }
  }
  return 0;
}

template <class T>
void cholesky(const Team& team, i64 batch, i64 size, const T* a, T* l, int* failures) {
  const Range part = team.share(batch);
  for (i64 i = part.begin; i < part.end; ++i) {
    failures[i] = factorize(size, a + i * size * size, l + i * size * size);
  }
}

#define ABELE_FOR(T)                                                               \
  template void solve_lower(const Team&, const System&, const T*, const T*, T*);   \
  template void cholesky(const Team&, i64, i64, const T*, T*, int*);
ABELE_FOR(float) ABELE_FOR(double)

}  // namespace abele
