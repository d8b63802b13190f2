// What kernels that are built on `gemm` need to know about it.
#pragma once

#include "kernels.h"
#include "tile.h"

namespace abele {

// `gemm` uses only this much of a thread's scratch memory, from its start, unless it widens.
constexpr i64 kGemmScratch = 11 << 15;

}  // namespace abele
