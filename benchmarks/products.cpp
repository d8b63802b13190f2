// Runs one matrix product many times over, for products.py.
#include <omp.h>

#include "kernels.h"

using abele::i64;

extern "C" void repeat_gemm(const i64* sizes, const float* a, const float* b, float* c,
                            float* scratch, int threads, int repeats) {
  const i64 *s = sizes, m = s[0], n = s[1], k = s[2];
  const abele::Gemm shape{1, m, n, k, 0, s[3], s[4], 0, s[5], s[6], 0, n};
  abele::Barrier barrier;
#pragma omp parallel num_threads(threads)
  {
    const int rank = omp_get_thread_num();
    const abele::Team team{rank, omp_get_num_threads(), &barrier,
                           scratch + rank * abele::kThreadScratch};
    for (int i = 0; i < repeats; ++i) {
      abele::gemm(team, shape, a, b, nullptr, c);
      team.barrier();
    }
  }
}
