// Walks the tables of steps, with a team of threads that all run the same code.
// interface.h is written at each build from abele/ir/interface.py, and executable.py fills it in.
#include "runtime.h"

#include "elements.h"
#include "interface.h"

namespace abele::runtime {
namespace {

static_assert(kScratchFloats >= kThreadScratch && kPoolFloats == kThreadPool);
static_assert(kLargestShare < 1 << Barrier::kSizes);

struct Place {
  i64 iteration, micro_batch, replica;
};

// When a loop is to return to Python, so that a signal can end it.
struct Alarm {
  i64 time = 0;  // Set at the end of the first trip.
  bool rang = false;
};

// One call from Python: some steps or moves at one place, or whole iterations.
struct Job {
  const Program& program;
  Span span;
  Place place;
  i64 stop;  // Zero when the job is a span.
  const Overlap* overlap = nullptr;
  i64 phases = program.phase_count;  // With fewer, the caller finishes the iteration.
  Pause from{};  // Where the first iteration starts.
  Alarm alarm;
  i64* team_size = nullptr;
  i64 fault = kNoFault;
  u64 first_fault = -1;  // Among overlapping micro-batches.
  Barrier barrier;
};

char* address(const Program& program, Argument argument, const Place& place) {
  if (argument.slot == kArena) return program.arena + argument.offset;
  const Slot& slot = program.slots[argument.slot];
  return slot.address + argument.offset + place.iteration * slot.by_iteration +
         place.micro_batch * slot.by_micro_batch + place.replica * slot.by_replica;
}

void call(const Program& program, const Team& team, const Step& step, const Place& place) {
  char* all[step.argument_count + 1];
  char** const addresses = all + 1;
  for (i64 i = 0; i < step.argument_count; ++i) {
    addresses[i] = address(program, program.arguments[step.first_argument + i], place);
  }
  const Function& function = kFunctions[step.function];
  addresses[-1] = (char*)function.numbers;
  function.run(team, addresses);
}

void note_time(Timing& timing, i64 start, i64 calls) {
  __atomic_fetch_add(&timing.nanoseconds, now() - start, __ATOMIC_RELAXED);
  __atomic_fetch_add(&timing.calls, calls, __ATOMIC_RELAXED);
}

#include "bands.h"

// Returns the step that failed, if one did. Every thread gets the same answer.
i64 run_span(const Program& program, const Team& team, Span span, const Place& place) {
  for (i64 number = span.begin; number < span.end; ++number) {
    const Step& step = program.steps[number];
    if (const i64 chained = step.bands.steps; chained && number + chained <= span.end) {
      if (const i64 count = count_bands(step.bands, team.size)) {
        run_bands(program, team, number, count, place);
        number += chained - 1;
        continue;
      }
    }
    if (team.rank < step.meeting) team.first(step.meeting).barrier();
    const i64 start = program.timings ? now() : 0;
    if (step.flags & kCheck) {
      const char* flag = address(program, program.arguments[step.first_argument], place);
      if (!*(const int*)flag) return number;
    } else if (team.rank < step.threads) {
      call(program, team.first(step.threads), step, place);
    }
    if (!program.timings) continue;
    team.barrier();
    if (team.rank == 0) note_time(program.timings[number], start, 1);
  }
  return kNoFault;
}

#include "moves.h"
#include "sums.h"

i64 run_phases(Job& job, const Team& team, Span phases, i64 iteration) {
  const Program& program = job.program;
  Pause from = iteration == job.place.iteration ? job.from : Pause{};
  for (const Phase* phase = program.phases + phases.begin; phase < program.phases + phases.end; ++phase) {
    // Only the first phase can be undone, so a signal waits for the others.
    Alarm* const alarm = phase == program.phases ? &job.alarm : nullptr;
    for (i64 micro_batch = from.micro_batch; micro_batch < phase->micro_batches; ++micro_batch) {
      for (i64 i = from.span; i < phase->span_count; ++i) {
        const Span span = program.spans[phase->first_span + i];
        if (span.begin == kSum) {
          if (!add_up(*program.sums[span.end], team)) return kJobFailed;
          continue;
        }
        for (i64 replica = from.replica; replica < phase->replicas; ++replica, from = {}) {
          const Place place{iteration, micro_batch, replica};
          const i64 fault = span.begin == kMoves
              ? run_moves(program, team, from.move ? from.move : span.end, place, alarm)
              : run_span(program, team, span, place);
          if (fault == kPaused && team.rank == 0)
            *program.pause = {micro_batch, i, replica, program.pause->move};
          if (fault != kNoFault) return fault;
        }
      }
    }
  }
  return kNoFault;
}

#include "lanes.h"

// Runs as many iterations from `next` as can overlap, and moves `next` past them.
i64 run_overlapped(Job& job, const Team& team, i64& next) {
  const Program& program = job.program;
  const Overlap& overlap = *job.overlap;
  const i64 first = next, left = __atomic_load_n(&job.stop, __ATOMIC_RELAXED) - first;
  const i64 each = program.phases->micro_batches * program.phases->replicas;
  next += left < overlap.iterations ? left : overlap.iterations;
  Runner(program, overlap, team, first, (first - job.place.iteration) * each, job.first_fault)
      .run((next - first) * each);
  team.barrier();
  if (job.first_fault != u64(-1)) return overlap.first_step + job.first_fault % overlap.step_count;
  return run_phases(job, team, {1, job.phases}, first);
}

i64 run_iterations(Job& job, const Team& team) {
  const i64 deadline = now() + kSliceNanoseconds;
  // OpenMP may give fewer threads than the lanes were made for.
  const bool overlaps = job.overlap && job.overlap->threads == team.size;
  for (i64 next = job.place.iteration; next < __atomic_load_n(&job.stop, __ATOMIC_RELAXED);) {
    const i64 fault = overlaps ? run_overlapped(job, team, next)
                                : run_phases(job, team, {0, job.phases}, next++);
    if (fault != kNoFault) return fault;
    // A slow thread may read this an iteration early, when it still says to go on.
    if (team.rank == 0 && now() > deadline) __atomic_store_n(&job.stop, next, __ATOMIC_RELAXED);
    team.barrier();
    if (team.rank == 0 && job.phases == job.program.phase_count) *job.program.finished = next;
  }
  return kNoFault;
}

void work(Job& job, int rank, int size) {
  const Denormals mode(false);
  const Team team{rank, size, &job.barrier, job.program.scratch + rank * kScratchFloats,
                  job.program.pool};
  const bool iterates = job.span.begin == job.span.end;
  const i64 fault = iterates ? run_iterations(job, team)
      : job.span.begin == kMoves ? run_moves(job.program, team, job.span.end, job.place, &job.alarm)
                                 : run_span(job.program, team, job.span, job.place);
  if (rank == 0) job.fault = fault;
  if (rank == 0 && job.team_size) *job.team_size = size;
}

// `parallel_for` gives one piece of a range to each thread that it has, which may be fewer than were
// asked for. The range is so long that the pieces are all but equal, and so each says how many
// there are.
struct Pieces {
  static constexpr i64 kLength = i64(1) << 40;
  Job& job;
  i64 whole;

  static void take(i64 begin, i64 end, void* data) {
    const Pieces& pieces = *(Pieces*)data;
    const i64 length = end - begin;
    work(pieces.job, (begin + length / 2) / length, (pieces.whole + length / 2) / length);
  }
};

i64 launch(Job job, i64 threads) {
  const auto member = [](void* data) {
    Job& job = *(Job*)data;
    work(job, job.program.thread_number(), job.program.thread_count());
  };
  if (threads <= 1) {
    work(job, 0, 1);
  } else if (job.program.parallel) {
    job.program.parallel(member, &job, threads, 0);
  } else {
    Pieces pieces{job, threads * Pieces::kLength};
    job.program.parallel_for(0, pieces.whole, Pieces::kLength, Pieces::take, &pieces);
  }
  return job.fault;
}

}  // namespace

ABELE_EXPORT const char* abele_digest() { return kDigest; }
ABELE_EXPORT const char* abele_instruction_set() { return kInstructionSet; }

ABELE_EXPORT i64 abele_team_size(const Program* program, i64 threads) {
  i64 size = 0;
  Job job{*program, {0, 0}, {0, 0, 0}, 0};
  job.team_size = &size;
  launch(job, threads);
  return size;
}

ABELE_EXPORT i64 abele_run_steps(const Program* program, i64 threads, i64 begin, i64 end,
                                 i64 iteration, i64 micro_batch, i64 replica) {
  return launch({*program, {begin, end}, {iteration, micro_batch, replica}, 0}, threads);
}

ABELE_EXPORT i64 abele_run_moves(const Program* program, i64 threads, i64 first, i64 iteration,
                                 i64 micro_batch, i64 replica) {
  return launch({*program, {kMoves, first}, {iteration, micro_batch, replica}, 0}, threads);
}

ABELE_EXPORT i64 abele_resume(const Program* program, i64 threads) {
  const i64 iteration = *program->finished;
  Job job{*program, {0, 0}, {iteration, 0, 0}, iteration + 1};
  job.from = *program->pause;
  return launch(job, threads);
}

ABELE_EXPORT i64 abele_run_iterations(const Program* program, i64 threads, i64 stop) {
  return launch({*program, {0, 0}, {*program->finished, 0, 0}, stop}, threads);
}

ABELE_EXPORT i64 abele_run_lanes(const Program* program, const Overlap* overlap, i64 first,
                                 i64 stop, i64 phases) {
  for (i64 i = 0; i < overlap->lane_count; ++i) sync_of(*overlap, i).progress = 0;
  return launch({*program, {0, 0}, {first, 0, 0}, stop, overlap, phases}, overlap->threads);
}

}  // namespace abele::runtime
