// What kernels that are built on `gemm` need to know about it.
#pragma once

#include "kernels.h"

namespace abele {

// `gemm` uses only this much of a thread's scratch memory, from its start.
constexpr long kGemmScratch = 11 << 15;

}  // namespace abele
