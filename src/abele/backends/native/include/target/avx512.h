// x86-64 with AVX-512. Builtins compile much sooner than immintrin.h does.
#pragma once

#define ABELE_EACH_LANE(f) \
  f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)

namespace abele {
constexpr int W = 16, kRegisters = 32;
constexpr char kInstructionSet[] = "AVX-512";
constexpr bool kGathers = true;
}  // namespace abele

#include "x86.h"

namespace abele {

ABELE_INLINE unsigned short first_lanes(int n) { return (1u << n) - 1; }

ABELE_INLINE vf load_part(const float* p, int n) {
  return __builtin_ia32_loadups512_mask(p, vf{}, first_lanes(n));
}
ABELE_INLINE void store_part(float* p, vf x, int n) {
  __builtin_ia32_storeups512_mask(p, x, first_lanes(n));
}
ABELE_INLINE vf gather(const void* p, vi places, int n) {
  return __builtin_ia32_gathersiv16sf(vf{}, p, places, first_lanes(n), 4);
}

ABELE_INLINE vf from_halves(Shorts x) { return __builtin_ia32_vcvtph2ps512_mask(x, vf{}, -1, 4); }
ABELE_INLINE Shorts to_halves(vf x) { return __builtin_ia32_vcvtps2ph512_mask(x, 0, Shorts{}, -1); }

ABELE_INLINE vf fma(vf a, vf b, vf c) { return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4); }
ABELE_INLINE hd fma(hd a, hd b, hd c) { return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4); }
ABELE_INLINE vf scale(vf x, vf n) { return __builtin_ia32_scalefps512_mask(x, n, x, -1, 4); }
ABELE_INLINE hd scale(hd x, hd n) { return __builtin_ia32_scalefpd512_mask(x, n, x, -1, 4); }

#if defined(__AVX512BF16__)
ABELE_INLINE void add_pair_products(vf& sum, vf a, vf b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}
#endif

#if defined(__clang__)
using CharsAt = Chars*;
using ShortsAt = Shorts*;
#else
using CharsAt = char*;
using ShortsAt = short*;

// Each is one instruction, which GCC does not find by itself.
ABELE_INLINE vf sqrt(vf x) { return __builtin_ia32_sqrtps512_mask(x, x, -1, 4); }
ABELE_INLINE hd sqrt(hd x) { return __builtin_ia32_sqrtpd512_mask(x, x, -1, 4); }
ABELE_INLINE vf larger(vf a, vf b) { return __builtin_ia32_maxps512_mask(a, b, b, -1, 4); }
ABELE_INLINE hd larger(hd a, hd b) { return __builtin_ia32_maxpd512_mask(a, b, b, -1, 4); }
ABELE_INLINE vf smaller(vf a, vf b) { return __builtin_ia32_minps512_mask(a, b, b, -1, 4); }
ABELE_INLINE hd smaller(hd a, hd b) { return __builtin_ia32_minpd512_mask(a, b, b, -1, 4); }
ABELE_INLINE vi as_ints(Shorts x) { return __builtin_ia32_pmovsxwd512_mask(x, vi{}, -1); }
ABELE_INLINE Shorts as_shorts(vi x) { return __builtin_ia32_pmovdw512_mask(x, Shorts{}, -1); }
#endif

ABELE_INLINE Chars load_part(const char* p, int n) {
  return __builtin_ia32_loaddquqi128_mask((CharsAt)p, Chars{}, first_lanes(n));
}
ABELE_INLINE Shorts load_part(const short* p, int n) {
  return __builtin_ia32_loaddquhi256_mask((ShortsAt)p, Shorts{}, first_lanes(n));
}
ABELE_INLINE void store_part(char* p, Chars x, int n) {
  __builtin_ia32_storedquqi128_mask((CharsAt)p, x, first_lanes(n));
}
ABELE_INLINE void store_part(short* p, Shorts x, int n) {
  __builtin_ia32_storedquhi256_mask((ShortsAt)p, x, first_lanes(n));
}

}  // namespace abele
