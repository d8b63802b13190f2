// What kernels that are built on `gemm` need to know about it.
#pragma once

#include "kernels.h"
#include "tile.h"

namespace abele {

// `gemm` uses only this much of a thread's scratch memory, from its start, unless it widens.
constexpr i64 kGemmScratch = 11 << 15;

// `gemm`, with another inner loop in place of `multiply`.
void gemm_with(void (*inner)(const Panel&), const Team& team, const Gemm& shape, const float* a,
               const float* b, const float* bias, float* c, const Epilogue& epilogue,
               const Widening* widening = nullptr);

}  // namespace abele
