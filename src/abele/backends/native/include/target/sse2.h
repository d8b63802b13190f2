// x86-64 processors without AVX2. The compiler finds the instructions.
#pragma once

#define ABELE_EACH_LANE(f) f(0), f(1), f(2), f(3)

namespace abele {
constexpr int W = 4, kRegisters = 16;
constexpr char kInstructionSet[] = "SSE2";
constexpr bool kGathers = false;
}  // namespace abele

#include "x86.h"
