// Any other 64-bit processor that stores the lowest byte first.
#pragma once

#define ABELE_EACH_LANE(f) f(0), f(1), f(2), f(3)

namespace abele {
constexpr int W = 4, kRegisters = 16;
constexpr char kInstructionSet[] = "portable vectors";
constexpr bool kGathers = false;
}  // namespace abele

#include "vectors.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "Abele needs a little-endian processor.");

namespace abele {
constexpr unsigned kFlushDenormals = 0;
}
