// The weight gradient, as products whose rows are input channels and taps, and whose sums run over
// pixels. A small weight has too few slices to share, so its pixels are also cut into parts, whose
// number depends on the shape alone.
#include "conv_geometry.h"
#include "gemm.h"

namespace abele {
namespace {

using namespace geometry;

constexpr i64 kShared = 1 << 19, kMaxParts = 16;  // As library.py has them.
constexpr i64 kBoxPixels = 512;
constexpr i64 kSums = kMaxTaps * kPanel;
static_assert(2 * kSums + kBoxPixels * kPanel <= kThreadScratch);

// A panel of one group's output channels, and some of its input channels.
struct Slice {
  i64 group;
  Range outputs, inputs;
  i64 stride() const { return round_up(outputs.size(), kLanes); }
  i64 size(i64 taps) const { return inputs.size() * taps * stride(); }
};

class WeightGrad {
 public:
  WeightGrad(const Team& team, const Conv& conv, float* dw, const Epilogue& epilogue)
      : team_(team),
        conv_(conv),
        channels_(conv),
        dw_(dw),
        epilogue_(epilogue),
        row_(channels_.inputs * channels_.taps),
        panels_(ceil_div(channels_.outputs, kPanel)),
        chunk_(min(64, kMaxTaps / channels_.taps)),
        chunks_(ceil_div(channels_.inputs, chunk_)) {}

  void run(const float* x, const float* dy, float* shared) const {
    const i64 slices = channels_.groups * panels_ * chunks_, size = conv_.out_channels * row_;
    const i64 lines = conv_.batch * conv_.height.output, width = conv_.width.output;
    i64 parts = 1;
    // Each part costs a pass over the weight, so it takes ever more pixels to earn further ones.
    while (parts * slices < kMaxParts && 2 * parts * size <= kShared &&
           256 * parts * parts * slices <= lines * width) {
      parts *= 2;
    }
    const Range items = team_.share(parts * slices);
    for (i64 item = items.begin; item < items.end; ++item) {
      const Slice slice = nth_slice(item % slices);
      const Range pixels = split_pixels(lines, width, parts, item / slices);
      const Block to = block(parts > 1 ? shared + item / slices * size : dw_,
                             slice.group * channels_.outputs + slice.outputs.begin,
                             slice.outputs.size(), slice.inputs.begin * channels_.taps,
                             slice.inputs.size() * channels_.taps);
      Lookahead ahead;
      if (parts == 1)
        ahead.add(epilogue_, {to.row, to.row + to.rows}, {to.column, to.column + to.columns}, row_);
      sum_slice(slice, pixels, x, dy, ahead.over(pixels.size() * to.rows * to.columns / 2));
      copy_matrix(sums(), 1, slice.stride(), to.rows, to.columns, to.data, to.stride);
      if (parts == 1) finish(to);
    }
    if (parts == 1) return;
    team_.barrier();
    add_parts(shared, parts, size);
  }

 private:
  float* sums() const { return team_.scratch; }  // [input channel, tap, output channel]
  float* held() const { return team_.scratch + kSums; }
  float* packed_dy() const { return team_.scratch + 2 * kSums; }

  Slice nth_slice(i64 index) const {
    const i64 input = index % chunks_ * chunk_, output = index / chunks_ % panels_ * kPanel;
    return {index / chunks_ / panels_,
            {output, min(output + kPanel, channels_.outputs)},
            {input, min(input + chunk_, channels_.inputs)}};
  }

  Block block(float* weight, i64 row, i64 rows, i64 column, i64 columns) const {
    if (!weight) return {0, row, rows, column, columns, held(), columns};
    return {0, row, rows, column, columns, weight + row * row_ + column, row_};
  }

  void finish(const Block& block) const {
    if (epilogue_.run) epilogue_.run(epilogue_.context, block);
  }

  // Leaves the total in the first part, if the gradient has no memory of its own.
  void add_parts(float* shared, i64 parts, i64 size) const {
    const Range rows = team_.share(conv_.out_channels);
    float* total = dw_ ? dw_ : shared;
    const i64 first = rows.begin * row_;
    along(rows.size() * row_, [&](i64 i, int n) {
      Vec sum{};
      for (i64 part = 0; part < parts; ++part) sum += load(shared + part * size + first + i, n);
      store(total + first + i, sum, n);
    });
    if (rows.size()) finish(block(total, rows.begin, rows.size(), 0, row_));
  }

  void sum_slice(const Slice& slice, Range pixels, const float* x, const float* dy,
                 Lookahead* ahead) const {
    const i64 column = slice.group * channels_.outputs + slice.outputs.begin;
    x += channels_.lanewise ? column : slice.group * channels_.inputs + slice.inputs.begin;
    __builtin_memset(sums(), 0, slice.size(channels_.taps) * sizeof(float));
    by_box(pixels, conv_.height.output, conv_.width.output, kBoxPixels, [&](const Box& box) {
      Panel panel{0,
                  slice.outputs.size(),
                  0,
                  x,
                  {},
                  0,
                  dy + box.first * conv_.out_channels + column,
                  conv_.out_channels,
                  sums(),
                  {},
                  true};
      Lookahead next_box;
      panel.ahead = ahead;
      if (const i64 after = box.first + box.size(); after < pixels.end) {
        const i64 count = min(box.size(), pixels.end - after);
        next_box.add({panel.b + box.size() * panel.b_step, count, panel.columns, panel.b_step});
        next_box.add(sources(x, slice, {after, after + count}));
        panel.ahead = next_box.over(box.size() * slice.size(channels_.taps));
      }
      if (!channels_.lanewise && conv_.out_channels > kPanel) {
        pack(panel.b, panel.b_step, 1, box.size(), panel.columns, packed_dy(), slice.stride());
        panel.b = packed_dy(), panel.b_step = slice.stride();
      }
      by_span(conv_.height, box.rows, [&](const Span& y) {
        by_span(conv_.width, box.columns,
                [&](const Span& across) { sum_rectangle(panel, slice, box, y, across); });
      });
    });
  }

  // Roughly the part of x that some pixels of dy meet.
  Region sources(const float* x, const Slice& slice, Range pixels) const {
    const i64 inputs = conv_.height.input * conv_.width.input;
    const i64 outputs = conv_.height.output * conv_.width.output;
    return {x + pixels.begin * inputs / outputs * conv_.in_channels,
            pixels.size() * inputs / outputs, slice.inputs.size(), conv_.in_channels};
  }

  // With few input channels, it takes several taps to fill a tile.
  template <class Visit>
  void by_span(const Axis& axis, Range positions, Visit visit) const {
    const Span all = forward_span(axis, positions);
    channels_.inputs < 8 ? by_position(all, axis.input, visit) : by_tap(all, axis.input, visit);
  }

  void sum_rectangle(Panel panel, const Slice& slice, const Box& box, const Span& y,
                     const Span& x) const {
    const i64 pixel = conv_.in_channels, line = conv_.width.input * pixel;
    const i64 inputs = slice.inputs.size(), stride = slice.stride();
    i64 from[kMaxTaps + kFillSlack], to[kMaxTaps + kFillSlack];
    for (i64 u = 0; u < y.taps; ++u) {
      for (i64 v = 0; v < x.taps; ++v, panel.rows += inputs) {
        const i64 tap = (y.tap + u) * conv_.width.kernel + x.tap + v;
        fill(from + panel.rows, inputs, u * y.source_tap * line + v * x.source_tap * pixel, 1);
        fill(to + panel.rows, inputs, tap * stride, channels_.taps * stride);
      }
    }
    Run runs[kBoxPixels];
    panel.run_count = 0;
    for (i64 n = 0; n < box.images.size(); ++n) {
      for (i64 i = 0; i < y.count; ++i) {
        const i64 source = (box.images.begin + n) * conv_.height.input + y.source +
                            i * y.source_step;
        const i64 result = n * box.rows.size() + y.first - box.rows.begin + i;
        runs[panel.run_count++] = {
            source * line + x.source * pixel,
            (result * box.columns.size() + x.first - box.columns.begin) * panel.b_step};
      }
    }
    panel.depth = x.count, panel.a_step = x.source_step * pixel;
    panel.a_rows.offsets = from, panel.c_rows.offsets = to, panel.runs = runs;
    channels_.run(panel);
  }

  const Team& team_;
  const Conv& conv_;
  const Channels channels_;
  float* const dw_;
  const Epilogue& epilogue_;
  const i64 row_;  // The length of a row of the weight.
  const i64 panels_, chunk_, chunks_;
};

}  // namespace

void conv_weight_grad(const Team& team, const Conv& c, const float* x, const float* dy, float* dw,
                      float* shared, const Epilogue& epilogue) {
  const i64 inputs = c.in_channels, outputs = c.out_channels;
  const i64 pixels = c.batch * c.height.input * c.width.input;
  if (!is_product(c) || inputs * outputs < 1 << 14) {
    return WeightGrad(team, c, dw, epilogue).run(x, dy, shared);
  }
  gemm(team, {1, outputs, inputs, pixels, 0, 1, outputs, 0, inputs, 1, 0, inputs}, dy, x, nullptr,
       dw, epilogue);
}

void conv_weight_parts(const Team& team, const Conv& c, i64 parts, const float* x, const float* dy,
                       float* sums) {
  const i64 pixels = c.batch * c.height.input * c.width.input;
  const i64 inputs = c.in_channels, outputs = c.out_channels;
  // Tiles are fullest along a side that has several vectors, and few idle lanes.
  const auto cost = [](i64 rows, i64 columns) {
    return rows * (round_up(columns, kLanes) + kLanes);
  };
  const bool turned = cost(inputs, outputs) < cost(outputs, inputs);
  const i64 m = turned ? inputs : outputs, n = turned ? outputs : inputs;
  float* const spare = team.scratch + kGemmScratch;
  const Range mine = team.share(parts);
  for (i64 part = mine.begin; part < mine.end; ++part) {
    const Range some = split(pixels, parts, part);
    const float *a = (turned ? x : dy) + some.begin * m, *b = (turned ? dy : x) + some.begin * n;
    float* const to = sums + part * m * n;
    gemm(team.alone(), {1, m, n, some.size(), 0, 1, m, 0, n, 1, 0, n}, a, b, nullptr,
         turned ? spare : to);
    if (turned) copy_matrix(spare, 1, n, outputs, inputs, to, inputs);
  }
}

}  // namespace abele
