// What a generated program and runtime.cpp share.
#pragma once

#include "team.h"

namespace abele {

struct Function {
  void (*run)(const Team& team, char* const* addresses);
  const double* numbers;  // Given as addresses[-1]. See sharing.py.
};

extern const Function kFunctions[];
extern const char kDigest[];

ABELE_DEFAULT unsigned float_mode() { return 0; }
ABELE_DEFAULT void set_float_mode(unsigned) {}

// While one lives, its thread keeps denormal numbers, or takes them as 0 if the processor's block
// says how.
class Denormals {
 public:
  explicit Denormals(bool kept)
      : wanted_(kept ? before_ & ~kFlushDenormals : before_ | kFlushDenormals) {
    if (wanted_ != before_) set_float_mode(wanted_);
  }
  ~Denormals() {
    if (wanted_ != before_) set_float_mode(before_);
  }

 private:
  const unsigned before_ = float_mode(), wanted_;
};

inline bool is_tiny(double x) { return __builtin_fabs(x) < 0x1p-126; }

}  // namespace abele
