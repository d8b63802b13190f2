// The compiler's vector types, for the W floats that the processor's block has declared.
#pragma once

namespace abele {

template <class T>
struct Lanes {
  typedef T Vector __attribute__((vector_size(W * sizeof(T))));
  typedef T InMemory __attribute__((vector_size(W * sizeof(T)), aligned(sizeof(T)), may_alias));
};

using vf = Lanes<float>::Vector;
using vi = Lanes<int>::Vector;
using vu = Lanes<unsigned>::Vector;
using Chars = Lanes<char>::Vector;
using Shorts = Lanes<short>::Vector;

// One register of elements of eight bytes.
constexpr int H = W / 2;

template <class T>
struct HalfLanes {
  typedef T Vector __attribute__((vector_size(H * sizeof(T))));
  typedef T InMemory __attribute__((vector_size(H * sizeof(T)), aligned(sizeof(T)), may_alias));
};

using hd = HalfLanes<double>::Vector;
using hl = HalfLanes<i64>::Vector;
using hu = HalfLanes<u64>::Vector;

// 0, 1, 2...
ABELE_INLINE vi lane_numbers() { return vi{ABELE_EACH_LANE(+)}; }

ABELE_INLINE vf load(const float* p) { return *(const Lanes<float>::InMemory*)p; }
ABELE_INLINE void store(float* p, vf x) { *(Lanes<float>::InMemory*)p = x; }

}  // namespace abele
