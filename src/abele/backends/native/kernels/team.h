// The threads that run a program together. Each of them calls every kernel with its own Team.
#pragma once

#include "../include/target/processor.h"
#include "../include/target/system.h"

namespace abele {

// A turn of a loop that spins.
ABELE_DEFAULT void relax() {}

// The floats of private memory that each thread lends to kernels. Only what is used is touched.
constexpr i64 kThreadScratch = 1 << 19;
// The floats that each thread adds to its team's pool.
constexpr i64 kThreadPool = 1 << 18;
// The fewest threads that pack an operand together.
constexpr i64 kLeastCopies = 4;

struct Range {
  i64 begin, end;
  i64 size() const { return end - begin; }
};

// Part `index` of [0, count) cut into `parts` nearly equal parts, at multiples of `grain`.
inline Range split(i64 count, i64 parts, i64 index, i64 grain = 1) {
  if (parts == 1) return {0, count};
  const i64 grains = (count + grain - 1) / grain;
  const i64 begin = (grains * index + parts - 1) / parts * grain;
  const i64 end = (grains * (index + 1) + parts - 1) / parts * grain;
  return {begin < count ? begin : count, end < count ? end : count};
}

// What a team's threads share. It starts at zero and serves one size of team.
struct Barrier {
  static constexpr int kWatched = 64, kSizes = 9;
  // The first count is the whole team's, and count i is that of its first 2^i threads.
  struct {
    alignas(128) u64 arrivals = 0;
  } counts[kSizes];
  alignas(128) int cores[kWatched] = {};  // Where each rank was last seen, counting from one.
};

struct Team {
  int rank, size;
  Barrier* shared;
  float* scratch;  // kThreadScratch floats, aligned to 64 bytes. No kernel keeps anything there.
  float* pool = nullptr;  // kThreadPool floats for each thread, which only `pooling` uses.
  int count = 0;          // Which of the barrier's is this team's.
  bool by_rows = false;   // Work must be cut only between rows, as evenly as can be.

  // This thread's part of [0, count). Rank 0 is the first to get any.
  Range share(i64 count, i64 grain = 1) const { return split(count, size, rank, grain); }

  // This thread as a team of one, for work that is too small to share.
  Team alone() const { return {0, 1, nullptr, scratch}; }

  // This thread as the one that has band `index` of `bands`. There is no barrier to wait at.
  Team band(i64 index, i64 bands) const {
    return {int(index), int(bands), nullptr, scratch, nullptr, 0, true};
  }

  // The first `threads`, a power of two, as a team that never waits for the rest.
  Team first(i64 threads) const {
    if (threads >= size) return *this;
    return {rank, int(threads), shared, scratch, pool, __builtin_ctzll(threads)};
  }

  // Whether to pack `floats` together, which `copies` threads would each pack for `rows` rows. With
  // few copies or many rows, little is saved, and a thread's own copy is nearer.
  bool should_pool(i64 floats, i64 copies, i64 rows) const {
    return pool && copies >= kLeastCopies && rows <= 512 && floats >= 1 << 14 &&
           floats <= size * kThreadPool;
  }

  // Each thread fills its part of the pool, and then uses any of it. The kernels before and after
  // may have other shares of the team, so the pool is taken and left at barriers.
  template <class Fill, class Use>
  void pooling(Fill fill, Use use) const {
    barrier(), fill(pool), barrier(), use(pool), barrier();
  }

  // Returns once every thread has arrived, with all that they wrote before visible.
  void barrier() const {
    if (size == 1) return;
    const int core = note_core();
    const u64 before = __atomic_fetch_add(arrivals(), 1, __ATOMIC_ACQ_REL);
    if ((before + 1) % size) wait(before / size + 1, core);
  }

 private:
  u64* arrivals() const { return &shared->counts[count].arrivals; }

  int note_core() const {
    const int core = current_core();
    int* seen = shared->cores + rank % Barrier::kWatched;
    if (__atomic_load_n(seen, __ATOMIC_RELAXED) != core)
      __atomic_store_n(seen, core, __ATOMIC_RELAXED);
    return core;
  }

  bool is_crowded(int core) const {
    int there = 0;
    for (int i = 0; i < size && i < Barrier::kWatched; ++i) {
      there += __atomic_load_n(shared->cores + i, __ATOMIC_RELAXED) == core;
    }
    return core && there > 1;
  }

  // Spins, then gives way, then sleeps. A thread that shares its core with another of the team
  // gives way at once, and sometimes sleeps, since waking is its chance to move to an idle core.
  __attribute__((noinline)) void wait(u64 round, int core) const {
    constexpr i64 kSpins = 2048, kYields = 8192;
    const bool crowded = is_crowded(core);
    if (crowded && round % 128 == 4) nap();
    for (i64 tries = crowded ? kSpins : 0;
         __atomic_load_n(arrivals(), __ATOMIC_ACQUIRE) < round * size; ++tries) {
      if (tries >= kSpins + kYields) {
        nap();
      } else if (tries >= kSpins) {
        give_way();
      } else {
        relax();
      }
    }
  }
};

}  // namespace abele
