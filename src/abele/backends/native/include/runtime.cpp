// Walks the tables of steps, with a team of threads that all run the same code.
// interface.h is written at each build from abele/ir/interface.py, and executable.py fills it in.
#include "runtime.h"

#include "interface.h"
#include "vec.h"

namespace abele::runtime {
namespace {

static_assert(kScratchFloats >= kThreadScratch);

struct Place {
  long iteration, micro_batch, replica;
};

// One call from Python: some steps at one place, or whole iterations.
struct Job {
  const Program& program;
  Span span;
  Place place;
  long stop;  // Zero when the job is a span.
  const Overlap* overlap = nullptr;
  long phases = program.phase_count;  // With fewer, the caller finishes the iteration.
  long fault = kNoFault;
  unsigned long first_fault = -1;  // Among overlapping micro-batches.
  Barrier barrier;
};

long now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000'000L + time.tv_nsec;
}

char* address(const Program& program, Argument argument, const Place& place) {
  if (argument.slot == kArena) return program.arena + argument.offset;
  const Slot& slot = program.slots[argument.slot];
  return slot.address + argument.offset + place.iteration * slot.by_iteration +
         place.micro_batch * slot.by_micro_batch + place.replica * slot.by_replica;
}

// Returns whether the step passed. Every thread gets the same answer.
bool run_step(const Program& program, const Team& team, const Step& step, const Place& place) {
  if (team.rank != 0 && !(step.flags & kShared)) return true;
  char* addresses[step.argument_count + 1];
  for (long i = 0; i < step.argument_count; ++i) {
    addresses[i] = address(program, program.arguments[step.first_argument + i], place);
  }
  if (step.flags & kCheck) return *(const int*)addresses[0] != 0;
  kFunctions[step.function](step.flags & kShared ? team : team.alone(), addresses);
  return true;
}

// Returns the step that failed, if one did.
long run_span(const Program& program, const Team& team, Span span, const Place& place) {
  for (long number = span.begin; number < span.end; ++number) {
    const Step& step = program.steps[number];
    if (step.flags & kBarrier) team.barrier();
    const long start = program.timings ? now() : 0;
    if (!run_step(program, team, step, place)) return number;
    if (program.timings) {
      team.barrier();
      if (team.rank != 0) continue;
      __atomic_fetch_add(&program.timings[number].nanoseconds, now() - start, __ATOMIC_RELAXED);
      __atomic_fetch_add(&program.timings[number].calls, 1, __ATOMIC_RELAXED);
    }
  }
  return kNoFault;
}

#include "sums.h"

long run_phases(const Program& program, const Team& team, Span phases, long iteration) {
  for (const Phase* phase = program.phases + phases.begin; phase < program.phases + phases.end; ++phase) {
    for (long micro_batch = 0; micro_batch < phase->micro_batches; ++micro_batch) {
      for (long i = 0; i < phase->span_count; ++i) {
        const Span span = program.spans[phase->first_span + i];
        if (span.begin == kSum) {
          if (!add_up(*program.sums[span.end], team)) return kJobFailed;
          continue;
        }
        for (long replica = 0; replica < phase->replicas; ++replica) {
          const long fault = run_span(program, team, span, {iteration, micro_batch, replica});
          if (fault != kNoFault) return fault;
        }
      }
    }
  }
  return kNoFault;
}

#include "lanes.h"

// Runs as many iterations from `next` as can overlap, and moves `next` past them.
long run_overlapped(Job& job, const Team& team, long& next) {
  const Program& program = job.program;
  const Overlap& overlap = *job.overlap;
  const long first = next, left = __atomic_load_n(&job.stop, __ATOMIC_RELAXED) - first;
  const long each = program.phases->micro_batches * program.phases->replicas;
  next += left < overlap.iterations ? left : overlap.iterations;
  Runner(program, overlap, team, first, (first - job.place.iteration) * each, job.first_fault)
      .run((next - first) * each);
  team.barrier();
  if (job.first_fault != -1UL) return overlap.first_step + job.first_fault % overlap.step_count;
  return run_phases(program, team, {1, job.phases}, first);
}

long run_iterations(Job& job, const Team& team) {
  const long deadline = now() + kSliceNanoseconds;
  // OpenMP may give fewer threads than the lanes were made for.
  const bool overlaps = job.overlap && job.overlap->threads == team.size;
  for (long next = job.place.iteration; next < __atomic_load_n(&job.stop, __ATOMIC_RELAXED);) {
    const long fault = overlaps ? run_overlapped(job, team, next)
                                : run_phases(job.program, team, {0, job.phases}, next++);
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
  const Team team{rank, size, &job.barrier, job.program.scratch + rank * kScratchFloats};
  const bool iterates = job.span.begin == job.span.end;
  const long fault =
      iterates ? run_iterations(job, team) : run_span(job.program, team, job.span, job.place);
  if (rank == 0) job.fault = fault;
}

long launch(Job job, long threads) {
  const auto member = [](void* data) {
    Job& job = *(Job*)data;
    work(job, job.program.thread_number(), job.program.thread_count());
  };
  if (threads > 1) job.program.parallel(member, &job, threads, 0);
  else work(job, 0, 1);
  return job.fault;
}

}  // namespace

extern "C" {

__attribute__((visibility("default"))) const char* abele_digest() { return kDigest; }

long abele_run_steps(const Program* program, long threads, long begin, long end, long iteration,
                     long micro_batch, long replica) {
  return launch({*program, {begin, end}, {iteration, micro_batch, replica}, 0}, threads);
}

long abele_run_iterations(const Program* program, long threads, long stop) {
  return launch({*program, {0, 0}, {*program->finished, 0, 0}, stop}, threads);
}

long abele_run_lanes(const Program* program, const Overlap* overlap, long first, long stop,
                     long phases) {
  for (long i = 0; i < overlap->lane_count; ++i) sync_of(*overlap, i).progress = 0;
  return launch({*program, {0, 0}, {first, 0, 0}, stop, overlap, phases}, overlap->threads);
}

}

}  // namespace abele::runtime
