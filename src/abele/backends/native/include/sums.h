// Sums the gradients of a job's processes in the memory that they share, between two segments.
// distributed/links.py does the same in Python, and each process may be using either.
#pragma once

// Returns whether the job has failed. A peer that is late, or has another tag, is Python's to judge.
long meet(const Sum& sum, long tag) {
  constexpr long kPatience = 2'000'000;
  long* own = sum.counters + sum.rank * sum.line;
  const long meetings = *own + 1, place = 1 + meetings % 2, deadline = now() + kPatience;
  own[place] = tag;
  __atomic_store_n(own, meetings, __ATOMIC_RELEASE);
  for (long peer = 0; peer < sum.size; ++peer) {
    const long* theirs = sum.counters + peer * sum.line;
    for (long tries = 1; __atomic_load_n(theirs, __ATOMIC_ACQUIRE) < meetings; ++tries) {
      if (tries % 4096) continue;
      if (now() > deadline) return sum.settle(tag);
      sched_yield();
    }
    if (theirs[place] != tag) return sum.settle(tag);
  }
  return 0;
}

bool meet_as_team(Sum& sum, const Team& team, long tag) {
  team.barrier();
  if (team.rank == 0) sum.failed = meet(sum, tag);
  team.barrier();
  return !sum.failed;
}

// Returns whether the total is ready.
bool add_up(Sum& sum, const Team& team) {
  if (!meet_as_team(sum, team, sum.tag)) return false;
  const long length = sum.length, size = sum.size;
  const Range part = team.share(sum.share.end - sum.share.begin, W);
  for (long i = part.begin; i < part.end; i += W) {
    const int n = part.end - i < W ? part.end - i : W;
    float* column = sum.rows + sum.share.begin + i;
    vf total = load(column, n);
    for (long peer = 1; peer < size; ++peer) total += load(column + peer * length, n);
    store(column + size * length, total, n);
  }
  return meet_as_team(sum, team, 0);
}
