// What differs between GCC and Clang, and the types and attributes that all the C++ uses.
#pragma once

#if defined(__clang__) ? __clang_major__ < 13 : __GNUC__ < 10
#error "Abele needs GCC 10, Clang 13 or a later one. Name one in CXX."
#endif

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__)
#error "The compiler that CXX names forces fast-math, which would give wrong results."
#endif
static_assert(sizeof(0.1) == 8, "The compiler that CXX names rounds constants to float32.");

#define ABELE_INLINE inline __attribute__((always_inline))

// A function that gives way to a processor's own of the same name and parameters.
#define ABELE_DEFAULT template <class = void> ABELE_INLINE

// Lanes of a followed by b. The arguments after them number the source of each lane. To permute,
// the numbers are a vector, which need not be constant.
#if defined(__clang__)
#define ABELE_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#define ABELE_PERMUTE(a, lanes) __builtin_shufflevector(a, lanes)
#else
#define ABELE_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, vi{__VA_ARGS__})
#define ABELE_PERMUTE(a, lanes) __builtin_shuffle(a, lanes)
#endif

#if __has_builtin(__builtin_bit_cast)
#define ABELE_BIT_CAST(To, x) __builtin_bit_cast(To, x)
#else
#define ABELE_BIT_CAST(To, x) ({ To to_; __builtin_memcpy(&to_, &(x), sizeof to_); to_; })
#endif

namespace abele {

// Use these in place of `long`, which has 32 bits on Windows. They are the types of large literals.
using i64 = __INTPTR_TYPE__;
using u64 = __UINTPTR_TYPE__;
static_assert(sizeof(i64) == 8, "Abele needs a compiler for a 64-bit processor.");

}  // namespace abele
