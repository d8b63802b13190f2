// What differs between operating systems: exports, the clock, and ways to wait.
#pragma once

#include "compiler.h"

#if defined(_WIN32)

#if !defined(__clang__) && defined(__AVX__)
#error "GCC for Windows misaligns AVX vectors on the stack. Unset CXX, or name Clang in it."
#endif

#define ABELE_EXPORT extern "C" __declspec(dllexport)

// From windows.h, which is slow to compile and takes names such as `min` for its macros.
extern "C" {
__declspec(dllimport) int QueryPerformanceCounter(abele::i64*);
__declspec(dllimport) int QueryPerformanceFrequency(abele::i64*);
__declspec(dllimport) int SwitchToThread();
__declspec(dllimport) void Sleep(unsigned);
}

namespace abele {

inline i64 now() {
  i64 ticks, rate;
  QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&rate);
  return ticks / rate * 1'000'000'000 + ticks % rate * 1'000'000'000 / rate;
}
inline void give_way() { SwitchToThread(); }
inline void nap() { Sleep(0); }  // Any more may last 16 ms.
inline int current_core() { return 0; }

}  // namespace abele

#else

#include <sched.h>
#include <time.h>

#define ABELE_EXPORT extern "C" __attribute__((visibility("default")))

namespace abele {

#if defined(__APPLE__)
constexpr clockid_t kClock = CLOCK_UPTIME_RAW;
#else
constexpr clockid_t kClock = CLOCK_MONOTONIC;
#endif

// In nanoseconds, by the clock of Python's `time.perf_counter`.
inline i64 now() {
  timespec time;
  clock_gettime(kClock, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

inline void give_way() { sched_yield(); }

inline void nap() {
  const timespec length{0, 20'000};
  nanosleep(&length, nullptr);
}

// Counting from one, or zero if the system does not say.
#if defined(__linux__)
inline int current_core() { return sched_getcpu() + 1; }
#else
inline int current_core() { return 0; }
#endif

}  // namespace abele

#endif
