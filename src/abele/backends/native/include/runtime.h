// What a generated program and runtime.cpp share.
#pragma once

#include "team.h"

namespace abele {

using Function = void (*)(const Team& team, char* const* addresses);

extern const Function kFunctions[];
extern const char kDigest[];

// While one lives, its thread keeps denormal numbers, which are often very slow, or takes them as 0.
class Denormals {
#if defined(__x86_64__)
 public:
  explicit Denormals(bool kept) : wanted_(kept ? before_ & ~kFlush : before_ | kFlush) {
    if (wanted_ != before_) set(wanted_);
  }
  ~Denormals() {
    if (wanted_ != before_) set(before_);
  }

 private:
  // No load or store may cross it, and so no arithmetic between them does.
  static void set(unsigned mode) { asm volatile("ldmxcsr %0" : : "m"(mode) : "memory"); }
  static constexpr unsigned kFlush = 0x8040;
  const unsigned before_ = __builtin_ia32_stmxcsr(), wanted_;
#else
 public:
  explicit Denormals(bool) {}
#endif
};

inline bool is_tiny(double x) { return __builtin_fabs(x) < 0x1p-126; }

}  // namespace abele
