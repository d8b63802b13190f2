// Convolutions whose groups are too narrow for products. They go through an image in the order of
// its memory, a tile of a row at a time, and fetch the next row as they do.
#include "kernels.h"
#include "sliding_tiles.h"
#include "tile.h"

namespace abele {
namespace sliding {

// The files that define these replace them.
__attribute__((weak)) Functions depthwise_functions(Pass, i64, i64) { __builtin_trap(); }
__attribute__((weak)) Functions mixing_functions(Mixing, Pass, i64) { __builtin_trap(); }

namespace {

constexpr i64 kHotWeights = 9 << 10;  // Floats of the weight in use at once.
constexpr i64 kHotResults = 1 << 10;  // An epilogue waits for this many, or for the end of a row.
constexpr i64 kFetched = 1 << 16;     // A smaller image is likely to be in the L2 cache.
constexpr i64 kMaxVectors = 256;      // In a slice.

// The vectors that cover the results' channels. Where channels run out, the last overlaps the one
// before, so that none needs a mask.
struct Vectors {
  i64 terms, outputs, taps;  // Sources and results of a group.
  Mixing mixing;
  i64 span, each, count;  // `each` cover a `span` of channels: one group, or else all.

  Vectors(const Conv& c, bool backward)
      : terms((backward ? c.out_channels : c.in_channels) / c.groups),
        outputs((backward ? c.in_channels : c.out_channels) / c.groups),
        taps(c.height.kernel * c.width.kernel),
        mixing(outputs == 1 ? kOwn : outputs < kLanes ? kExchanged : kBroadcast),
        span(mixing == kBroadcast ? outputs : outputs * c.groups),
        each(ceil_div(span, kLanes)),
        count(mixing == kBroadcast ? each * c.groups : each) {}

  i64 weights() const { return terms * taps * kLanes; }
  // The first channel that no earlier vector has, and the first that this one has.
  i64 first_new(i64 v) const { return v / each * span + v % each * kLanes; }
  i64 channel(i64 v) const { return v / each * span + min(v % each * kLanes, span - kLanes); }
  i64 source(i64 v) const { return mixing == kBroadcast ? v / each * terms : channel(v); }

  // Slices of them are run one after another. None starts with a vector that overlaps.
  i64 grain() const { return mixing == kBroadcast ? each : 1; }
  i64 slices() const {
    const i64 most = min(max(kHotWeights / weights(), 4), kMaxVectors / 2);
    return min(ceil_div(count, most), count / grain());
  }
  Range slice(i64 index) const { return split(count, slices(), index, grain()); }
};

class Slider {
 public:
  Slider(const Conv& c, bool backward, bool learns)
      : vectors_(c, backward),
        height_(c.height),
        width_(c.width),
        backward_(backward),
        pass_(learns ? kLearn : backward && c.width.stride > 1 ? kSpread : kGather),
        source_pixel_(backward ? c.out_channels : c.in_channels),
        result_pixel_(backward ? c.in_channels : c.out_channels),
        functions_(vectors_.mixing == kOwn
                       ? depthwise_functions(pass_, c.width.kernel, c.width.stride)
                       : mixing_functions(vectors_.mixing, pass_, c.width.stride)) {
    // From here on, `input` is the source's size and `output` the result's.
    if (backward) swap(height_.input, height_.output), swap(width_.input, width_.output);
    const i64 source = height_.input * width_.input * source_pixel_;
    fetches_ = c.batch * max(source, height_.output * width_.output * result_pixel_) >= kFetched;
  }

  // Some rows of the result, numbered through the batch.
  void run(Range slice, Range lines, const float* source, float* weights, const float* bias,
           float* result, const Epilogue& epilogue) const {
    i64 from[kMaxVectors], to[kMaxVectors];
    for (i64 v = 0; v < slice.size(); ++v) {
      from[v] = vectors_.source(slice.begin + v), to[v] = vectors_.channel(slice.begin + v);
    }
    const i64 columns = to[slice.size() - 1] + kLanes - to[0], size = vectors_.weights();
    const i64 source_line = width_.input * source_pixel_;
    const i64 result_line = width_.output * result_pixel_;
    const i64 source_columns = min(columns * source_pixel_ / result_pixel_, source_pixel_);
    Tile tile;
    tile.source_pixel = source_pixel_, tile.result_pixel = result_pixel_;
    tile.tap = is_reversed() ? -kLanes : kLanes;
    tile.term = vectors_.taps * kLanes, tile.terms = vectors_.terms;
    for (i64 line = lines.begin; line < lines.end; ++line) {
      const i64 last_row = find_rows(tile, line);
      const i64 start = pass_ == kSpread ? -(width_.padding % 2) : 0;
      for (i64 x = start, finished = 0, count; x < width_.output; x += count) {
        const i64 first = first_source(x);
        const bool whole = x + kLong <= width_.output;
        count = whole ? kLong : min(kShort, width_.output - x);
        tile.sources = {-first, width_.input - first}, tile.results = {x < 0, count};
        const float* const sources = source + first * source_pixel_;
        const i64 place = line * result_line + x * result_pixel_;
        Ahead ahead;
        if (fetches_) {
          const i64 rows = backward_ ? 1 : height_.stride;
          const i64 pixels = backward_ ? ceil_div(count, width_.stride) : count * width_.stride;
          for (i64 row = 1; row <= rows; ++row) {
            ahead.add(sources + (last_row + row) * source_line + from[0], pixels, source_columns,
                      source_pixel_, slice.size());
          }
          const i64 next = place + result_line + to[0];
          ahead.add(result + next, count, columns, result_pixel_, slice.size());
          for (const float* stream : epilogue.streams) {
            if (stream && stream != result)
              ahead.add(stream + next, count, columns, result_pixel_, slice.size());
          }
        }
        const Function function = whole ? functions_.whole : functions_.part;
        for (i64 v = 0; v < slice.size(); ++v) {
          ahead.step();
          function(tile, sources + from[v], weights + (slice.begin + v) * size,
                   bias ? bias + to[v] : nullptr, result + place + to[v]);
        }
        const i64 ready = x + count - finished;
        if (!epilogue.run || (ready * columns < kHotResults && x + count < width_.output)) continue;
        const i64 pixel = line * width_.output + finished;
        epilogue.run(epilogue.context, {0, pixel, ready, to[0], columns,
                                        result + pixel * result_pixel_ + to[0], result_pixel_});
        finished += ready;
      }
    }
  }

 private:
  // Fetches some columns of some pixels in a number of steps.
  class Ahead {
   public:
    Ahead() {}
    void add(const float* start, i64 pixels, i64 columns, i64 pixel, i64 steps) {
      if (columns == pixel) {
        const i64 lines = (unsigned(pixels * columns) - 1) / unsigned(16 * steps) + 1;
        streams_[size_++] = {start, lines, 16, 16 * lines};
      } else {
        streams_[size_++] = {start, pixels, pixel, kLanes};
      }
    }
    ABELE_INLINE void step() {
      for (Stream* s = streams_; s < streams_ + size_; s->next += s->step, ++s) {
        const float* at = s->next;
        for (i64 left = s->lines; left > 0; left -= 2, at += 2 * s->stride) {
          prefetch(at, 1), prefetch(at + s->stride, 1);
        }
      }
    }

   private:
    struct Stream {
      const float* next;
      i64 lines, stride, step;
    } streams_[Epilogue::kStreams + 3];
    i64 size_ = 0;
  };

  bool is_reversed() const { return backward_ && pass_ == kGather; }

  i64 first_source(i64 x) const {
    if (pass_ == kSpread) return (x + width_.padding) / 2 - sources_before(width_.kernel, 2);
    if (backward_) return x + width_.padding - (width_.kernel - 1);
    return x * width_.stride - width_.padding;
  }

  // Returns the number of the last row of the source that `line` may use.
  i64 find_rows(Tile& tile, i64 line) const {
    const i64 top = line / height_.output * height_.input, y = line % height_.output;
    const i64 shift = height_.stride - 1;
    tile.rows = 0;
    for (i64 k = 0; k < height_.kernel; ++k) {
      const i64 spread = y + height_.padding - k;
      const i64 row = backward_ ? spread >> shift : (y << shift) - height_.padding + k;
      if (row < 0 || row >= height_.input || (backward_ && spread & shift)) continue;
      tile.source_rows[tile.rows] = (top + row) * width_.input * source_pixel_;
      const i64 tap = k * width_.kernel + (is_reversed() ? width_.kernel - 1 : 0);
      tile.weight_rows[tile.rows++] = tap * kLanes;
    }
    return top + (backward_ ? (y + height_.padding) >> shift
                            : (y << shift) - height_.padding + height_.kernel - 1);
  }

  const Vectors vectors_;
  Axis height_, width_;
  const bool backward_;
  const Pass pass_;
  const i64 source_pixel_, result_pixel_;
  const Functions functions_;
  bool fetches_;
};

// Calls visit(place among a vector's weights, place in the weight from its first channel's row).
template <class Visit>
void by_exchanged(const Vectors& vectors, bool backward, Visit visit) {
  const i64 terms = vectors.terms, taps = vectors.taps;
  for (i64 j = 0; j < terms; ++j) {
    for (i64 lane = 0; lane < kLanes; ++lane) {
      const i64 output = backward ? lane ^ j : lane, input = (output ^ j) & (terms - 1);
      for (i64 tap = 0; tap < taps; ++tap) {
        visit((j * taps + tap) * kLanes + lane, (output * terms + input) * taps + tap);
      }
    }
  }
}

}  // namespace
}  // namespace sliding

using namespace sliding;

void slide_pack(const Team& team, const Sliding& shape, const float* weight, float* packed) {
  const Vectors vectors(shape.conv, shape.backward);
  const i64 taps = vectors.taps, terms = vectors.terms, row = terms * taps;
  const Range mine = team.share(vectors.count);
  for (i64 v = mine.begin; v < mine.end; ++v) {
    float* const to = packed + v * vectors.weights();
    const float* const from = weight + vectors.channel(v) * row;
    if (vectors.mixing == kExchanged) {
      by_exchanged(vectors, shape.backward, [&](i64 ours, i64 theirs) { to[ours] = from[theirs]; });
    } else if (vectors.mixing == kOwn || !shape.backward) {
      pack(from, 1, row, row, kLanes, to, kLanes);
    } else {
      for (i64 j = 0; j < terms; ++j) {
        const i64 pair = (vectors.source(v) + j) * vectors.span + vectors.channel(v) % vectors.span;
        pack(weight + pair * taps, 1, taps, taps, kLanes, to + j * taps * kLanes, kLanes);
      }
    }
  }
}

void slide(const Team& team, const Sliding& shape, const float* source, const float* packed,
           const float* bias, float* result, const Epilogue& epilogue) {
  const Conv& c = shape.conv;
  const Vectors vectors(c, shape.backward);
  const Slider slider(c, shape.backward, false);
  const i64 lines = c.batch * (shape.backward ? c.height.input : c.height.output);
  // A thread keeps to its own rows if they can be shared evenly enough.
  const bool by_lines = lines % team.size == 0 || lines >= 8 * team.size;
  const Range items = team.share(vectors.slices() * lines);
  for (i64 slice = 0; slice < vectors.slices(); ++slice) {
    const Range mine = by_lines ? team.share(lines)
                                : Range{max(items.begin - slice * lines, 0),
                                        min(items.end - slice * lines, lines)};
    slider.run(vectors.slice(slice), mine, source, const_cast<float*>(packed), bias, result,
               epilogue);
  }
}

void slide_weight_parts(const Team& team, const Conv& c, i64 parts, const float* x, const float* dy,
                        float* all) {
  const Vectors vectors(c, false);
  const Slider slider(c, false, true);
  const i64 each = vectors.weights(), size = vectors.count * each, slices = vectors.slices();
  const Range items = team.share(parts * slices);
  for (i64 item = items.begin; item < items.end; ++item) {
    const Range slice = vectors.slice(item % slices);
    float* const sums = all + item / slices * size;
    __builtin_memset(sums + slice.begin * each, 0, slice.size() * each * sizeof(float));
    slider.run(slice, split(c.batch * c.height.output, parts, item / slices), x, sums, nullptr,
               const_cast<float*>(dy), {});
  }
}

void slide_weight_grad(const Team& team, const Conv& c, i64 parts, const float* all, float* dw,
                       const Epilogue& epilogue) {
  const Vectors vectors(c, false);
  const i64 each = vectors.weights(), size = vectors.count * each, row = each / kLanes;
  const Range mine = team.share(vectors.count);
  float* const sums = team.scratch;
  for (i64 v = mine.begin; v < mine.end; ++v) {
    for (i64 part = 0; part < parts; ++part) {
      const float* from = all + part * size + v * each;
      for (i64 i = 0; i < each; i += kLanes) {
        store(sums + i, load(from + i) + (part ? load(sums + i) : Vec{}));
      }
    }
    const i64 first = vectors.first_new(v), repeated = first - vectors.channel(v);
    float* const to = dw + first * row;
    if (vectors.mixing == kExchanged) {
      by_exchanged(vectors, false, [&](i64 ours, i64 theirs) {
        if (theirs >= repeated * row) to[theirs - repeated * row] = sums[ours];
      });
    } else {
      copy_matrix(sums + repeated, 1, kLanes, kLanes - repeated, row, to, row);
    }
    if (!epilogue.run) continue;
    epilogue.run(epilogue.context, {0, first, kLanes - repeated, 0, row, to, row});
  }
}

}  // namespace abele
