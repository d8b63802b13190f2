// x86-64 with AVX2, FMA and F16C. Builtins compile much sooner than immintrin.h does.
#pragma once

#define ABELE_EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)

namespace abele {
constexpr int W = 8, kRegisters = 16;
constexpr char kInstructionSet[] = "AVX2";
constexpr bool kGathers = false;
}  // namespace abele

#include "x86.h"

namespace abele {

ABELE_INLINE vf load_part(const float* p, int n) {
  if (n == W) return load(p);
  return __builtin_ia32_maskloadps256((const vf*)p, lane_numbers() < n);
}
ABELE_INLINE void store_part(float* p, vf x, int n) {
  if (n == W) return store(p, x);
  __builtin_ia32_maskstoreps256((vf*)p, lane_numbers() < n, x);
}

ABELE_INLINE Shorts to_halves(vf x) { return __builtin_ia32_vcvtps2ph256(x, 0); }

#if __has_builtin(__builtin_elementwise_fma)
ABELE_INLINE vf fma(vf a, vf b, vf c) { return __builtin_elementwise_fma(a, b, c); }
ABELE_INLINE hd fma(hd a, hd b, hd c) { return __builtin_elementwise_fma(a, b, c); }
#else
ABELE_INLINE vf fma(vf a, vf b, vf c) { return __builtin_ia32_vfmaddps256(a, b, c); }
ABELE_INLINE hd fma(hd a, hd b, hd c) { return __builtin_ia32_vfmaddpd256(a, b, c); }
#endif

#if defined(__clang__)
typedef __fp16 Halves __attribute__((vector_size(16)));
ABELE_INLINE vf from_halves(Shorts x) { return __builtin_convertvector((Halves)x, vf); }
#else
// Each is one instruction, which GCC does not find by itself.
ABELE_INLINE vf from_halves(Shorts x) { return __builtin_ia32_vcvtph2ps256(x); }
ABELE_INLINE vi as_ints(Shorts x) { return __builtin_ia32_pmovsxwd256(x); }
ABELE_INLINE vf sqrt(vf x) { return __builtin_ia32_sqrtps256(x); }
ABELE_INLINE hd sqrt(hd x) { return __builtin_ia32_sqrtpd256(x); }
ABELE_INLINE vf larger(vf a, vf b) { return __builtin_ia32_maxps256(a, b); }
ABELE_INLINE hd larger(hd a, hd b) { return __builtin_ia32_maxpd256(a, b); }
ABELE_INLINE vf smaller(vf a, vf b) { return __builtin_ia32_minps256(a, b); }
ABELE_INLINE hd smaller(hd a, hd b) { return __builtin_ia32_minpd256(a, b); }
#endif

}  // namespace abele
