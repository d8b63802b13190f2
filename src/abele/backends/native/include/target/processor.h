// Chooses the block of primitives for the processor. No code outside this folder has an #if.
//
// A block defines ABELE_EACH_LANE, W, kRegisters, kInstructionSet and kGathers, and includes
// vectors.h. It may then replace any function that is marked ABELE_DEFAULT.
#pragma once

#include "compiler.h"

#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512VL__)
#include "avx512.h"
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include "avx2.h"
#elif defined(__aarch64__)
#include "neon.h"
#elif defined(__x86_64__)
#include "sse2.h"
#else
#include "portable.h"
#endif
