// Runs a loop or a branch, which moves.py has spelled out as a list of moves.
// passes/flow.py does the same in Python.
#pragma once

// It waits for longer than a run of iterations does, so that short ones are never paused.
bool has_rung(Alarm& alarm) {
  const i64 time = now();
  if (!alarm.time) alarm.time = time + 2 * kSliceNanoseconds;
  return alarm.rang = time > alarm.time;
}

template <class T>
void add_part(char* total, const char* term, Range bytes) {
  T* const x = (T*)(total + bytes.begin);
  const T* const y = (const T*)(term + bytes.begin);
  const i64 size = bytes.size() / sizeof(T);
  for (i64 i = 0; i < size; i += W) {
    const int n = lanes_left(size - i);
    put(x + i, get(x + i, n) + get(y + i, n), n);
  }
}

void transfer(const Move& move, char* target, const char* source, i64 trip, Range part) {
  switch (move.action) {
    case kAddFloat: return add_part<float>(target, source, part);
    case kAddDouble: return add_part<double>(target, source, part);
    case kAddHalf: return add_part<Half>(target, source, part);
    case kAddBfloat: return add_part<BFloat>(target, source, part);
    case kClear: return void(__builtin_memset(target + part.begin, 0, part.size()));
    case kTake: source += trip * move.bytes; break;
    case kPut: target += trip * move.bytes; break;
  }
  __builtin_memcpy(target + part.begin, source + part.begin, part.size());
}

// Returns what a span does, or else kPaused, with the move to go on from in the program's `pause`.
i64 run_moves(const Program& program, const Team& team, i64 next, const Place& place, Alarm* alarm) {
  constexpr i64 kLeastShared = 1 << 15;
  const auto at = [&](i64 slot) { return address(program, {slot, 0}, place); };
  for (;;) {
    const Move& move = program.moves[next++];
    if (move.action == kEnd) return kNoFault;
    if (move.action == kRun) {
      const i64 fault = run_span(program, team, move.span, place);
      if (fault != kNoFault) return fault;
      continue;
    }
    team.barrier();
    i64* const trip = (i64*)at(move.trip);
    if (move.action == kJump || move.action == kJumpUnless) {
      if (move.action == kJump || !*at(move.source)) next = move.jump;
    } else if (move.action == kFirstTrip) {
      if (team.rank == 0) *trip = move.span.begin;
    } else if (move.action == kNextTrip) {
      if (team.rank == 0) {
        *trip += move.span.begin < move.span.end ? 1 : -1;
        if (alarm && has_rung(*alarm)) program.pause->move = move.jump;
      }
      team.barrier();
      if (*trip == move.span.end) continue;
      if (alarm && alarm->rang) return kPaused;
      next = move.jump;
    } else if (const Range part = team.share(move.bytes, kLeastShared); part.size()) {
      const bool indexed = move.action == kTake || move.action == kPut;
      transfer(move, at(move.target), at(move.source), indexed ? *trip : 0, part);
    }
  }
}
