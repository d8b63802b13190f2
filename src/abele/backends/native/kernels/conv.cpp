// The forward pass and the input gradient. Both gather from a source image into a result image, as
// products whose rows are pixels and whose sums run over taps and channels.
#include "conv_geometry.h"

namespace abele {
namespace {

using namespace geometry;

constexpr i64 kPackedWeights = 1 << 16;  // Floats of the weight in use at once, in the L2 cache.
constexpr i64 kBoxPixels = 1024;
static_assert(kPackedWeights >= kMaxTaps * kPanel && kPackedWeights <= kThreadScratch);

struct Image {
  i64 height, width, channels;
};

// A panel of one group's result channels, and the source channels that one pass adds to it.
struct Slice {
  i64 group;
  Range results, sources;
  i64 stride() const { return round_up(results.size(), kLanes); }
  i64 size(i64 taps) const { return taps * sources.size() * stride(); }
};

class Gather {
 public:
  Gather(const Conv& conv, bool backward)
      : conv_(conv),
        channels_(conv),
        backward_(backward),
        source_{conv.height.input, conv.width.input, conv.in_channels},
        result_{conv.height.output, conv.width.output, conv.out_channels},
        sources_(channels_.inputs),
        results_(channels_.outputs),
        weight_source_(channels_.taps),
        weight_result_(channels_.inputs * channels_.taps) {
    if (backward) swap(source_, result_);
    if (backward && !channels_.lanewise) {
      swap(sources_, results_), swap(weight_source_, weight_result_);
    }
    panels_ = ceil_div(results_, kPanel);
    chunk_ = even_piece(sources_, kPackedWeights / (channels_.taps * kPanel));
    chunks_ = ceil_div(sources_, chunk_);
  }

  void run(const Team& team, const float* source, const float* weight, const float* bias,
           float* result, const Epilogue& epilogue, bool pooled = false) const {
    const i64 cuts = team.by_rows ? team.size : pixel_cuts(team.size), across = team.size / cuts;
    const bool packed = pooled || (conv_.packed && !backward_);
    const i64 size = channels_.groups * round_up(results_, kLanes) * sources_ * channels_.taps;
    if (!packed && team.should_pool(size, cuts, lines() * result_.width / cuts)) {
      return team.pooling([&](float* to) { pack_all(team, weight, to); },
                          [&](float* all) { run(team, source, all, bias, result, epilogue, true); });
    }
    const Range pixels = split_pixels(lines(), result_.width, cuts, team.rank / across);
    if (!pixels.size()) return;
    const Range mine = slices(across, team.rank % across);
    for (i64 index = mine.begin; index < mine.end; ++index) {
      const Slice slice = nth_slice(index);
      if (!packed) pack_slice(slice, weight, team.scratch);
      const float* taps = packed ? weight + packed_offset(slice) : team.scratch;
      const i64 column = slice.group * results_ + slice.results.begin;
      const float* from =
          source + (channels_.lanewise ? column : slice.group * sources_ + slice.sources.begin);
      Panel panel{0,
                  slice.results.size(),
                  0,
                  from,
                  {},
                  1,
                  taps,
                  slice.stride(),
                  result + column,
                  {},
                  slice.sources.begin > 0,
                  bias ? bias + column : nullptr};
      Lookahead ahead;
      if (index + 1 < mine.end) ahead.add(weights_of(nth_slice(index + 1), weight, packed));
      // Padding may leave out as many as half of the products.
      panel.ahead = ahead.over(pixels.size() * slice.size(channels_.taps) / 2);
      by_box(pixels, result_.height, result_.width, kBoxPixels, [&](const Box& box) {
        run_box(panel, slice.sources.size(), box);
        if (!epilogue.run || slice.sources.end < sources_) return;
        epilogue.run(epilogue.context, {0, box.first, box.size(), column, panel.columns,
                                        panel.c + box.first * result_.channels, result_.channels});
      });
    }
  }

  void pack_all(const Team& team, const float* weight, float* packed) const {
    const Range mine = team.share(channels_.groups * panels_ * chunks_);
    for (i64 index = mine.begin; index < mine.end; ++index) {
      const Slice slice = nth_slice(index);
      pack_slice(slice, weight, packed + packed_offset(slice));
    }
  }

 private:
  i64 lines() const { return conv_.batch * result_.height; }

  // How many ways to cut the pixels, when the rest of the team's size cuts the channels.
  i64 pixel_cuts(i64 parts) const {
    return cheapest_divisor(parts, [&](i64 cuts) {
      const i64 pixels = ceil_div(lines() * result_.width, cuts);
      const i64 panels = ceil_div(channels_.groups * panels_, parts / cuts);
      const i64 columns = min(panels * min(kPanel, results_), result_.channels);
      return (pixels + 32) * columns * sources_ * channels_.taps +
             (cuts < parts ? 32 * pixels * (sources_ + columns) : 0);
    });
  }

  // The numbers of the slices in one part of the panels.
  Range slices(i64 parts, i64 index) const {
    const Range panels = split(channels_.groups * panels_, parts, index);
    return {panels.begin * chunks_, panels.end * chunks_};
  }

  Slice nth_slice(i64 index) const {
    const i64 source = index % chunks_ * chunk_, result = index / chunks_ % panels_ * kPanel;
    return {index / chunks_ / panels_,
            {result, min(result + kPanel, results_)},
            {source, min(source + chunk_, sources_)}};
  }

  i64 weight_offset(const Slice& slice) const {
    return slice.group * sources_ * results_ * channels_.taps +
           slice.results.begin * weight_result_ + slice.sources.begin * weight_source_;
  }

  Region weights_of(const Slice& slice, const float* weight, bool packed) const {
    const i64 taps = channels_.taps, sources = slice.sources.size(),
               results = slice.results.size();
    if (packed) return {weight + packed_offset(slice), 1, slice.size(taps), 0};
    weight += weight_offset(slice);
    if (backward_) return {weight, sources, results * taps, weight_source_};
    return {weight, results, sources * taps, weight_result_};
  }

  i64 packed_offset(const Slice& slice) const {
    const i64 columns_before = slice.group * round_up(results_, kLanes) + slice.results.begin;
    return (columns_before * sources_ + slice.sources.begin * slice.stride()) * channels_.taps;
  }

  void pack_slice(const Slice& slice, const float* weight, float* to) const {
    const i64 taps = channels_.taps, count = slice.sources.size(), stride = slice.stride();
    weight += weight_offset(slice);
    if (taps == 1) {
      return pack(weight, weight_source_, weight_result_, count, slice.results.size(), to, stride);
    }
    pack_taps(weight, weight_source_, weight_result_, count, slice.results.size(), taps, to);
  }

  template <class Visit>
  void by_span(const Axis& axis, Range positions, Visit visit) const {
    for (i64 i = 0; i < (backward_ ? min(axis.stride, positions.size()) : 1); ++i) {
      by_position(backward_ ? backward_span(axis, positions.begin + i, positions.end)
                            : forward_span(axis, positions),
                  backward_ ? axis.output : axis.input, visit);
    }
  }

  void run_box(const Panel& panel, i64 depth, const Box& box) const {
    by_span(conv_.height, box.rows, [&](const Span& y) {
      by_span(conv_.width, box.columns,
              [&](const Span& x) { run_rectangle(panel, depth, box.images, y, x); });
    });
  }

  void run_rectangle(Panel panel, i64 depth, Range images, const Span& y, const Span& x) const {
    i64 from[kBoxPixels + kFillSlack], to[kBoxPixels + kFillSlack];
    for (i64 image = images.begin; image < images.end; ++image) {
      for (i64 i = 0; i < y.count; ++i, panel.rows += x.count) {
        const i64 source_line = image * source_.height + y.source + i * y.source_step;
        const i64 result_line = image * result_.height + y.first + i * y.step;
        fill(from + panel.rows, x.count,
             (source_line * source_.width + x.source) * source_.channels,
             x.source_step * source_.channels);
        fill(to + panel.rows, x.count, (result_line * result_.width + x.first) * result_.channels,
             x.step * result_.channels);
      }
    }
    // The taps of a row are one run if both operands step evenly through them.
    const i64 a_tap = x.source_tap * source_.channels, b_tap = depth * panel.b_step;
    const bool joined = depth == 1 || (a_tap == depth && x.tap_step == 1);
    Run runs[kMaxTaps];
    panel.run_count = 0;
    for (i64 u = 0; u < y.taps; ++u) {
      for (i64 v = 0; v < (joined ? 1 : x.taps); ++v) {
        const i64 tap = (y.tap + u * y.tap_step) * conv_.width.kernel + x.tap + v * x.tap_step;
        runs[panel.run_count++] = {u * y.source_tap * source_.width * source_.channels + v * a_tap,
                                   tap * b_tap};
      }
    }
    if (depth == 1) panel.a_step = a_tap, panel.b_step *= x.tap_step;
    panel.depth = joined ? depth * x.taps : depth;
    panel.a_rows.offsets = from, panel.c_rows.offsets = to, panel.runs = runs;
    channels_.run(panel);
  }

  const Conv& conv_;
  const Channels channels_;
  const bool backward_;
  Image source_, result_;
  i64 sources_, results_;              // Channels of each group.
  i64 weight_source_, weight_result_;  // The weight's strides along them.
  i64 panels_, chunk_, chunks_;
};

Gemm product(const Conv& c, i64 columns, i64 depth, i64 weight_row, i64 weight_column) {
  return {1,          c.batch * c.height.input * c.width.input,
          columns,    depth,
          0,          depth,
          1,          0,
          weight_row, weight_column,
          0,          columns};
}

}  // namespace

void conv_forward(const Team& team, const Conv& c, const float* x, const float* weight,
                  const float* bias, float* y, const Epilogue& epilogue) {
  if (!is_product(c)) return Gather(c, false).run(team, x, weight, bias, y, epilogue);
  Gemm shape = product(c, c.out_channels, c.in_channels, 1, c.in_channels);
  shape.packed = c.packed;  // With one tap, the two packed layouts are the same.
  gemm(team, shape, x, weight, bias, y, epilogue);
}

void conv_pack(const Team& team, const Conv& c, const float* weight, float* packed) {
  Gather(c, false).pack_all(team, weight, packed);
}

void conv_input_grad(const Team& team, const Conv& c, const float* dy, const float* weight,
                     const float* bias, float* dx, const Epilogue& epilogue) {
  if (!is_product(c)) return Gather(c, true).run(team, dy, weight, bias, dx, epilogue);
  gemm(team, product(c, c.in_channels, c.out_channels, c.in_channels, 1), dy, weight, bias, dx,
       epilogue);
}

}  // namespace abele
