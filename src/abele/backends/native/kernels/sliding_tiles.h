// The inner loops of sliding.cpp. Each takes one vector of channels and a tile of pixels in a row,
// and uses each pixel of the source that it loads for all the taps of a row of the kernel.
#pragma once

#include "simd.h"
#include "team.h"

namespace abele::sliding {

using namespace simd;

// How a vector of results meets the channels of its groups, in one term for each of them.
enum Mixing {
  kOwn,        // A lane has only its own channel.
  kExchanged,  // A vector holds several groups. In term j, a lane has the channel of lane ^ j.
  kBroadcast,  // A vector is within one group. In term j, all lanes have the group's channel j.
};

enum Pass {
  kGather,  // Result r takes source r * stride + tap.
  kSpread,  // Result r takes source s if r = (s - kBefore) * stride + tap.
  kLearn,   // As kGather, but the results are given, and their products are added to the weights.
};

constexpr int kMaxKernel = 7;
constexpr int kLong = kRegisters > 16 ? 14 : 8, kShort = 8;  // The results of a tile.

constexpr int sources_before(int kernel, int stride) { return (kernel - 1) / stride; }
constexpr int source_count(Pass pass, int kernel, int stride, int results) {
  if (pass == kSpread) return sources_before(kernel, stride) + (results - 1) / stride + 1;
  return (results - 1) * stride + kernel;
}

// Weights are [term, tap, lane].
struct Tile {
  i64 rows, source_rows[kMaxKernel], weight_rows[kMaxKernel];
  i64 source_pixel, result_pixel, tap, term, terms;
  // Only these exist. Each starts within a kernel's width, and the results within a stride.
  Range sources, results;
};

using Function = void (*)(const Tile& tile, const float* source, float* weights, const float* bias,
                          float* result);

// A Whole tile has all its sources but those within a kernel's width of its ends.
template <Mixing mixing, Pass pass, int Kernel, int Stride, bool Whole>
void run_tile(const Tile& t, const float* source, float* weights, const float* bias,
              float* result) {
  constexpr int kResults = Whole ? kLong : kShort;
  constexpr int kSources = source_count(pass, Kernel, Stride, kResults);
  const i64 begin = t.sources.begin, end = t.sources.end, pixel = t.source_pixel, tap = t.tap;
  const auto by_result = [&](auto visit) __attribute__((always_inline)) {
    float* at = result;
    ABELE_UNROLL for (int r = 0; r < kResults; ++r, advance(at, t.result_pixel)) {
      if ((pass != kSpread || r || !t.results.begin) && (Whole || r < t.results.end)) visit(r, at);
    }
  };
  Vec results[kResults];
  const Vec start = bias ? load(bias) : Vec{};
  ABELE_UNROLL for (Vec& each : results) each = start;
  if (pass == kLearn) by_result([&](int r, float* at) { results[r] = load(at); });
  for (i64 row = 0; row < t.rows; ++row) {
    for (i64 j = 0; j < (mixing == kOwn ? 1 : t.terms); ++j) {
      const float* from = source + t.source_rows[row] + (mixing == kBroadcast ? j : 0);
      float* const at = weights + t.weight_rows[row] + j * t.term;
      const vi lanes = lane_numbers() ^ int(j);
      Vec taps[Kernel];
      ABELE_UNROLL for (int k = 0; k < Kernel; ++k) taps[k] = load(at + k * tap);
      _Pragma("GCC unroll 64") for (int s = 0; s < kSources; ++s, advance(from, pixel)) {
        if ((!Whole || s > kSources - Kernel) && s >= end) break;
        if (s < Kernel - 1 && s < begin) continue;
        Vec x = mixing == kBroadcast ? splat(*from) : load(from);
        if (mixing == kExchanged) x = ABELE_PERMUTE(x, lanes);
        keep_in_register(x);
        ABELE_UNROLL for (int k = 0; k < Kernel; ++k) {
          const int r = pass == kSpread ? (s - sources_before(Kernel, Stride)) * Stride + k
                        : (s - k) % Stride ? -1
                                           : (s - k) / Stride;
          if (r < 0 || r >= kResults) continue;
          if (pass != kLearn) {
            results[r] = fma(x, taps[k], results[r]);
          } else if (Whole || r < t.results.end) {  // An infinite x must not meet a result's zero.
            taps[k] = fma(x, results[r], taps[k]);
          }
        }
      }
      if (pass != kLearn) continue;
      ABELE_UNROLL for (int k = 0; k < Kernel; ++k) store(at + k * tap, taps[k]);
    }
  }
  if (pass != kLearn) by_result([&](int r, float* at) { store(at, results[r]); });
}

struct Functions {
  Function whole, part;
};

template <Mixing mixing, Pass pass, int Kernel, int Stride>
constexpr Functions kFunctions{run_tile<mixing, pass, Kernel, Stride, true>,
                               run_tile<mixing, pass, Kernel, Stride, false>};

// kSpread has a stride of 2, since without one it is kGather with the kernel reversed.
template <Mixing mixing, int Kernel>
Functions choose(Pass pass, i64 stride) {
  if (pass == kSpread) return kFunctions<mixing, kSpread, Kernel, 2>;
  if (pass == kGather) {
    return stride == 1 ? kFunctions<mixing, kGather, Kernel, 1>
                       : kFunctions<mixing, kGather, Kernel, 2>;
  }
  return stride == 1 ? kFunctions<mixing, kLearn, Kernel, 1>
                     : kFunctions<mixing, kLearn, Kernel, 2>;
}

// Each has a file of its own, which only programs that need it compile.
Functions depthwise_functions(Pass pass, i64 kernel, i64 stride);
Functions mixing_functions(Mixing mixing, Pass pass, i64 stride);

}  // namespace abele::sliding
