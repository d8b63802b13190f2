// 64-bit Arm, which always has NEON.
#pragma once

#define ABELE_EACH_LANE(f) f(0), f(1), f(2), f(3)

namespace abele {
constexpr int W = 4, kRegisters = 32;
constexpr char kInstructionSet[] = "NEON";
constexpr bool kGathers = false;
}  // namespace abele

#include <arm_neon.h>

#include "vectors.h"

namespace abele {

ABELE_INLINE void relax() { asm volatile("isb"); }

// The bit of the mode that makes denormal numbers count as zero, as they do on x86.
constexpr unsigned kFlushDenormals = 1 << 24;
ABELE_INLINE unsigned float_mode() {
  u64 mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
// No load or store may cross it, and so no arithmetic between them does.
ABELE_INLINE void set_float_mode(unsigned mode) {
  asm volatile("msr fpcr, %0" : : "r"(u64(mode)) : "memory");
}

ABELE_INLINE vf from_halves(Shorts x) { return (vf)vcvt_f32_f16((float16x4_t)x); }
ABELE_INLINE Shorts to_halves(vf x) { return (Shorts)vcvt_f16_f32((float32x4_t)x); }

// GCC would widen lane by lane.
ABELE_INLINE vi as_ints(Shorts x) { return (vi)vmovl_s16((int16x4_t)x); }
ABELE_INLINE Shorts as_shorts(Lanes<signed char>::Vector x) {
  return (Shorts)vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32((int)x)));
}
ABELE_INLINE Shorts as_shorts(Lanes<unsigned char>::Vector x) {
  return (Shorts)vget_low_u16(vmovl_u8((uint8x8_t)vdup_n_s32((int)x)));
}

#define ABELE_NEON(Vector, Neon, type)                                                           \
  ABELE_INLINE Vector fma(Vector a, Vector b, Vector c) {                                        \
    return (Vector)vfmaq_##type((Neon)c, (Neon)a, (Neon)b);                                      \
  }                                                                                              \
  ABELE_INLINE Vector maximum(Vector a, Vector b) { return (Vector)vmaxq_##type((Neon)a, (Neon)b); } \
  ABELE_INLINE Vector minimum(Vector a, Vector b) { return (Vector)vminq_##type((Neon)a, (Neon)b); } \
  ABELE_INLINE Vector sqrt(Vector x) { return (Vector)vsqrtq_##type((Neon)x); }                  \
  ABELE_INLINE Vector round(Vector x) { return (Vector)vrndnq_##type((Neon)x); }                 \
  ABELE_INLINE Vector floor(Vector x) { return (Vector)vrndmq_##type((Neon)x); }                 \
  ABELE_INLINE Vector ceil(Vector x) { return (Vector)vrndpq_##type((Neon)x); }                  \
  ABELE_INLINE Vector trunc(Vector x) { return (Vector)vrndq_##type((Neon)x); }
ABELE_NEON(vf, float32x4_t, f32)
ABELE_NEON(hd, float64x2_t, f64)
#undef ABELE_NEON

ABELE_INLINE vf clamp(vf x, float low, float high) {
  return minimum(maximum(x, low - vf{}), high - vf{});
}

// A scalar gets the same sign of zero as it would in a vector.
ABELE_INLINE float maximum(float a, float b) { return maximum(vf{a}, vf{b})[0]; }
ABELE_INLINE float minimum(float a, float b) { return minimum(vf{a}, vf{b})[0]; }
ABELE_INLINE double maximum(double a, double b) { return maximum(hd{a}, hd{b})[0]; }
ABELE_INLINE double minimum(double a, double b) { return minimum(hd{a}, hd{b})[0]; }

}  // namespace abele
