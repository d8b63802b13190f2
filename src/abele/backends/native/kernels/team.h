// The threads that run a program together. Each of them calls every kernel with its own Team.
#pragma once

#include <sched.h>
#include <time.h>

namespace abele {

// The floats of private memory that each thread lends to kernels. Only what is used is touched.
constexpr long kThreadScratch = 1 << 19;

struct Range {
  long begin, end;
  long size() const { return end - begin; }
};

// Part `index` of [0, count) cut into `parts` nearly equal parts, at multiples of `grain`.
inline Range split(long count, long parts, long index, long grain = 1) {
  if (parts == 1) return {0, count};
  const long grains = (count + grain - 1) / grain;
  const long begin = (grains * index + parts - 1) / parts * grain;
  const long end = (grains * (index + 1) + parts - 1) / parts * grain;
  return {begin < count ? begin : count, end < count ? end : count};
}

// What a team's threads share. It starts at zero and serves one size of team.
struct alignas(128) Barrier {
  unsigned long arrivals = 0;
};

struct Team {
  int rank, size;
  Barrier* shared;
  float* scratch;  // kThreadScratch floats, aligned to 64 bytes. No kernel keeps anything there.

  // This thread's part of [0, count). Rank 0 is the first to get any.
  Range share(long count, long grain = 1) const { return split(count, size, rank, grain); }

  // This thread as a team of one, for work that is too small to share.
  Team alone() const { return {0, 1, nullptr, scratch}; }

  // Returns once every thread has arrived, with all that they wrote before visible.
  void barrier() const {
    if (size == 1) return;
    const unsigned long before = __atomic_fetch_add(&shared->arrivals, 1, __ATOMIC_ACQ_REL);
    const unsigned long everyone = (before / size + 1) * size;
    for (long tries = 0; __atomic_load_n(&shared->arrivals, __ATOMIC_ACQUIRE) < everyone; ++tries) {
      wait(tries);
    }
  }

 private:
  // A thread that is late by more than microseconds may need this core, so give way, then sleep.
  static void wait(long tries) {
    constexpr long kSpins = 512, kYields = 8192;
    if (tries < kSpins) {
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");
#endif
    } else if (tries < kSpins + kYields) {
      sched_yield();
    } else {
      const timespec nap{0, 50'000};
      nanosleep(&nap, nullptr);
    }
  }
};

}  // namespace abele
