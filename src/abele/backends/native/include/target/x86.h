// What the blocks for x86 share.
#pragma once

#include "vectors.h"

namespace abele {

ABELE_INLINE void relax() { __builtin_ia32_pause(); }
ABELE_INLINE void keep_in_register(vf& v) { asm("" : "+v"(v)); }

// The bits of the mode that make denormal numbers, which are very slow here, count as zero.
constexpr unsigned kFlushDenormals = 0x8040;
ABELE_INLINE unsigned float_mode() { return __builtin_ia32_stmxcsr(); }
// No load or store may cross it, and so no arithmetic between them does.
ABELE_INLINE void set_float_mode(unsigned mode) {
  asm volatile("ldmxcsr %0" : : "m"(mode) : "memory");
}

}  // namespace abele
