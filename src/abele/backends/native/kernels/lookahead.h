// Fetches memory that will be needed soon, a little at a time, while products keep the core busy.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace abele {

// `count` stretches of `length` floats, `stride` apart. They need not exist.
struct Region {
  const float* start;
  i64 count, length, stride;

  // The part that is as far through this region as `part` is through [0, whole).
  Region portion(Range part, i64 whole) const {
    const bool by_count = count >= 16;
    const i64 size = by_count ? count : length;
    const i64 begin = part.begin * size / whole, end = part.end * size / whole;
    if (by_count) return {start + begin * stride, end - begin, length, stride};
    return {start + begin, count, end - begin, stride};
  }
};

class Lookahead {
 public:
  // The terms of a tile's sum between two steps.
  static constexpr i64 kInterval = 512 / simd::kRegisters;

  Lookahead() {}  // Leaves the queue uninitialised, which saves small products the time.

  void add(const Region& region) {
    if (region.count <= 0 || region.length <= 0) return;
    const bool dense = region.length == region.stride;
    const Region& added = queue_[size_++] =
        dense ? Region{region.start, 1, region.count * region.length, 0} : region;
    lines_ += added.count * simd::ceil_div(added.length, kLine);
  }

  // Adds what an epilogue will touch for some rows and columns of a dense result that has `width`.
  void add(const Epilogue& epilogue, Range rows, Range columns, i64 width,
           const float* except = nullptr) {
    for (const float* stream : epilogue.streams) {
      if (stream && stream != except)
        add({stream + rows.begin * width + columns.begin, rows.size(), columns.size(), width});
    }
  }

  // Spreads what was added over the time of `products` multiply-adds.
  Lookahead* over(i64 products) {
    if (!size_) return nullptr;
    const i64 steps = simd::max(products / (kInterval * kTileSize), 1);
    lines_ = simd::min(simd::ceil_div(lines_, steps), 2 * kInterval);
    return this;
  }

  bool is_done() const { return next_ == size_; }

  ABELE_INLINE void step() {
    for (i64 left = lines_ * kLine; left > 0 && !is_done();) {
      Region& region = queue_[next_];
      const i64 count = simd::min(left, region.length - done_);
      simd::prefetch(region.start + done_, count);
      left -= simd::round_up(count, kLine);
      if ((done_ += count) < region.length) return;
      done_ = 0, region.start += region.stride;
      if (!--region.count) ++next_;
    }
  }

 private:
  static constexpr i64 kLine = 16, kTileSize = simd::kRegisters * simd::kLanes * 3 / 4;
  Region queue_[Epilogue::kStreams + 3];
  i64 size_ = 0, next_ = 0, done_ = 0;
  i64 lines_ = 0;  // In all, and after `over`, in each step.
};

}  // namespace abele
