// Runs the micro-batches of a program's first phase at the same time, on shares of the team.
// overlap.py explains the scheme and its words, and lanes.py fills in the Overlap.
// This is a part of runtime.cpp, which includes it once it has defined what is used here.

// There are as many arenas as lanes, so one of these serves the lane and the arena of its number.
struct alignas(kSyncBytes) Sync {
  Barrier barrier;
  alignas(128) i64 progress;  // Grows with each unit that uses the arena, and with its steps.
};
static_assert(sizeof(Sync) == kSyncBytes);

Sync& sync_of(const Overlap& overlap, i64 number) { return ((Sync*)overlap.syncs)[number]; }

// One thread's way through the units of some iterations.
class Runner {
 public:
  // `earlier` counts the units since `progress` was cleared. `fault` is lowered to the first one.
  Runner(const Program& program, const Overlap& overlap, const Team& all, i64 iteration,
         i64 earlier, u64& fault)
      : program_(program), overlap_(overlap), phase_(program.phases[0]), team_(all),
        iteration_(iteration), earlier_(earlier), fault_(fault) {
    while (all.rank >= overlap.lanes[lane_].threads.end) ++lane_;
    const Span threads = overlap.lanes[lane_].threads;
    team_.rank = all.rank - threads.begin;
    team_.size = threads.end - threads.begin;
    team_.shared = &sync_of(overlap, lane_).barrier;
    team_.pool += threads.begin * kThreadPool;
  }

  // One forward, one backward, with as many units between them as there are later stages.
  void run(i64 units) {
    const Lane& lane = overlap_.lanes[lane_];
    const i64 lag = (overlap_.stages - 1 - lane_ % overlap_.stages) * overlap_.groups;
    for (i64 unit = lane_ / overlap_.stages; unit < units + lag; unit += overlap_.groups) {
      if (unit < units) take_turn(unit, lane.forward, 0);
      if (unit >= lag) take_turn(unit - lag, lane.backward, 1);
    }
  }

 private:
  void take_turn(i64 unit, Span piece, i64 pass) {
    if (piece.begin == piece.end) return;
    if (piece.begin) await(unit, piece.begin);
    else await(unit - overlap_.lane_count, overlap_.step_count);
    program_.arguments = overlap_.arguments + unit % overlap_.lane_count * overlap_.argument_count;
    const i64 batch = unit / phase_.replicas;
    const Place place{iteration_ + batch / phase_.micro_batches, batch % phase_.micro_batches,
                      unit % phase_.replicas};
    const bool timed = program_.timings && team_.rank == 0 && unit < kTimedUnits;
    const i64 start = timed ? now() : 0;
    for (i64 step = piece.begin; step < piece.end; ++step) {
      const Gate& gate = overlap_.gates[step];
      if (gate.previous) await(unit - 1, gate.previous);
      if (gate.own) await(unit - phase_.replicas, gate.own);
      const i64 number = overlap_.first_step + step;
      // What follows a failed check is safe to compute, and no update will use it.
      if (run_span(program_, team_, {number, number + 1}, place) != kNoFault) fail(unit, step);
      if (gate.awaited && step + 1 < piece.end) announce(unit, step + 1);
    }
    if (timed) overlap_.times[(unit * overlap_.stages + lane_ % overlap_.stages) * 2 + pass] = {start, now()};
    announce(unit, piece.end);
  }

  i64* progress(i64 unit) const { return &sync_of(overlap_, unit % overlap_.lane_count).progress; }
  i64 mark(i64 unit, i64 steps) const { return (earlier_ + unit) * overlap_.step_count + steps; }

  void announce(i64 unit, i64 steps) const {
    team_.barrier();
    if (team_.rank == 0) __atomic_store_n(progress(unit), mark(unit, steps), __ATOMIC_SEQ_CST);
  }

  // A lane that is late by more than microseconds may need this core, so give way, then sleep.
  void await(i64 unit, i64 steps) const {
    constexpr i64 kSpins = 1 << 14, kYields = 1 << 14;
    if (unit < 0) return;
    const i64* const reached = progress(unit);
    const i64 wanted = mark(unit, steps);
    for (i64 tries = 0; __atomic_load_n(reached, __ATOMIC_ACQUIRE) < wanted; ++tries) {
      if (tries >= kSpins + kYields) nap();
      else if (tries >= kSpins) give_way();
    }
  }

  void fail(i64 unit, i64 step) const {
    const u64 ours = mark(unit, step);
    u64 seen = __atomic_load_n(&fault_, __ATOMIC_RELAXED);
    while (ours < seen && !__atomic_compare_exchange_n(&fault_, &seen, ours, false,
                                                       __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
  }

  Program program_;
  const Overlap& overlap_;
  const Phase& phase_;
  Team team_;
  i64 lane_ = 0;
  const i64 iteration_, earlier_;
  u64& fault_;
};
