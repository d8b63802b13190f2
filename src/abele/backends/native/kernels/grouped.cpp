// Products whose sizes are read from memory, as for a mixture of experts.
#include "kernels.h"

namespace abele {
namespace {

void clear(const Team& team, float* c, i64 size) {
  const Range part = team.share(size, 16);
  __builtin_memset(c + part.begin, 0, part.size() * sizeof(float));
}

}  // namespace

void gemm_grouped(const Team& team, const Gemm& g, bool inner, const int* ends, const float* a,
                  const float* b, float* c) {
  const i64 limit = inner ? g.k : g.m;
  i64 begin = 0;
  for (i64 group = 0; group < g.batch; ++group) {
    const i64 end = ends[group] < begin ? begin : ends[group] > limit ? limit : ends[group];
    Gemm one = g;
    one.batch = 1;
    (inner ? one.k : one.m) = end - begin;
    if (inner && end == begin) {
      clear(team, c + group * g.c_batch, g.c_batch);
    } else if (inner) {
      gemm(team, one, a + begin * g.a_column, b + begin * g.b_row, nullptr, c + group * g.c_batch);
    } else if (end > begin) {
      gemm(team, one, a + begin * g.a_row, b + group * g.b_batch, nullptr, c + begin * g.c_row);
    }
    begin = end;
  }
  if (!inner) clear(team, c + begin * g.c_row, (g.m - begin) * g.c_row);
}

}  // namespace abele
