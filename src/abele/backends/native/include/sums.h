// Sums the gradients of a job's processes in the memory that they share, between two segments.
// distributed/links.py does the same in Python, and each process may be using either.
#pragma once

// Returns whether the job has failed. A peer that is late, or has another tag, is Python's to judge.
i64 meet(const Sum& sum, i64 tag) {
  constexpr i64 kPatience = 2'000'000;
  i64* own = sum.counters + sum.rank * sum.line;
  const i64 meetings = *own + 1, place = 1 + meetings % 2, deadline = now() + kPatience;
  own[place] = tag;
  __atomic_store_n(own, meetings, __ATOMIC_RELEASE);
  for (i64 peer = 0; peer < sum.size; ++peer) {
    const i64* theirs = sum.counters + peer * sum.line;
    for (i64 tries = 1; __atomic_load_n(theirs, __ATOMIC_ACQUIRE) < meetings; ++tries) {
      if (tries % 4096) continue;
      if (now() > deadline) return sum.settle(tag);
      give_way();
    }
    if (theirs[place] != tag) return sum.settle(tag);
  }
  return 0;
}

bool meet_as_team(Sum& sum, const Team& team, i64 tag) {
  team.barrier();
  if (team.rank == 0) sum.failed = meet(sum, tag);
  team.barrier();
  return !sum.failed;
}

// Returns whether the total is ready.
bool add_up(Sum& sum, const Team& team) {
  if (!meet_as_team(sum, team, sum.tag)) return false;
  const i64 length = sum.length, size = sum.size;
  const Range part = team.share(sum.share.end - sum.share.begin, W);
  for (i64 i = part.begin; i < part.end; i += W) {
    const int n = part.end - i < W ? part.end - i : W;
    float* column = sum.rows + sum.share.begin + i;
    vf total = load(column, n);
    for (i64 peer = 1; peer < size; ++peer) total += load(column + peer * length, n);
    store(column + size * length, total, n);
  }
  return meet_as_team(sum, team, 0);
}
