// A block of squares is transformed, multiplied by the weight at each point of the transform, and
// transformed back, all within one thread's cache.
#include "kernels.h"
#include "tile.h"
#include "winograd_transforms.h"

namespace abele {
namespace {

using namespace minimal;

constexpr i64 kMaxBlock = 54;  // Squares.
constexpr i64 kStagger = 16;   // Keeps the points of a square in different sets of the cache.
constexpr i64 kMaxChannels = 1024;
constexpr i64 kMaxShared = 256;  // Squares in shared memory at once, as library.py has it.
// Up to so many squares, as library.py has it too, a weight's gradient is made in blocks.
constexpr i64 kFewSquares = 64, kBand = 2 * kRowGrain;
// Without a packed weight: the source channels of a step, and the squares and floats that wait.
constexpr i64 kChunk = 32, kWaitingSquares = 32, kWaitingSums = 150'000;

// A batch of images, with zeros around each.
struct Image {
  const float* data;
  i64 height, width, channels, top, left;
};

// Reads a square's points in the order in which they were stored, so it is seen transposed.
struct Walk {
  const float* next;
  i64 point;
  ABELE_INLINE Vec operator()(int, int) {
    const Vec v = load(next);
    advance(next, point);
    return v;
  }
};

template <int Tile>
class Squares {
  static constexpr int kSide = Tile + 2, kPoints = kSide * kSide;

 public:
  explicit Squares(const Winograd& shape)
      : batch_(shape.conv.batch),
        backward_(shape.backward),
        sources_(shape.conv.in_channels),
        results_(shape.conv.out_channels),
        y_(shape.conv.height),
        x_(shape.conv.width) {
    if (backward_) {
      swap(sources_, results_);
      for (Axis* axis : {&y_, &x_})
        swap(axis->input, axis->output), axis->padding = 2 - axis->padding;
    }
    down_ = ceil_div(y_.output, Tile), across_ = ceil_div(x_.output, Tile);
  }

  // Writes [panel, point, source channel, result channel].
  void pack(const Team& team, const float* weight, float* packed) const {
    const i64 chunks = sources_ / kLanes;
    const Range items = team.share(ceil_div(results_, kPanel) * chunks);
    for (i64 item = items.begin; item < items.end; ++item) {
      const i64 column = item / chunks * kPanel, source = item % chunks * kLanes;
      const i64 width = min(kPanel, results_ - column);
      transform_weights(team, weight, source, {column, column + width},
                        packed + column * kPoints * sources_ + source * width, sources_ * width);
    }
  }

  void run(const Team& team, const float* source, const float* packed, const float* bias,
           float* result, const Epilogue& epilogue) const {
    const i64 count = batch_ * down_ * across_;
    const i64 cuts = team.by_rows ? team.size : square_cuts(count, team.size);
    const Range mine = split(count, cuts, team.rank % cuts);
    const Range columns = split(results_, team.size / cuts, team.rank / cuts, kPanel);
    if (!columns.size()) return;
    const i64 block = even_piece(mine.size(), block_limit(), 6);
    float* inputs = team.scratch + kMaxChannels;
    float* products = inputs + kPoints * (block * sources_ + kStagger);
    for (i64 first = mine.begin; first < mine.end; first += block) {
      const Range squares{first, min(first + block, mine.end)};
      transform_sources(team, squares, source, {0, sources_}, inputs,
                        squares.size() * sources_ + kStagger);
      for (i64 column = columns.begin; column < columns.end; column += kPanel) {
        const Range panel{column, min(column + kPanel, columns.end)};
        multiply_points(squares.size(), panel.size(), inputs, packed + column * kPoints * sources_,
                        products);
        transform_results(squares, panel, products, bias, result, epilogue);
      }
    }
  }

  // A large weight that few squares use is transformed a little at a time, and never stored whole.
  // It is the sums that wait in the cache, for the next source channels.
  void run_unpacked(const Team& team, const float* source, const float* weight, const float* bias,
                    float* result, const Epilogue& epilogue) const {
    const i64 count = batch_ * down_ * across_, panels = ceil_div(results_, kPanel);
    const i64 block = even_piece(count, kWaitingSquares), blocks = ceil_div(count, block);
    const i64 panel_size = kPoints * (block * kPanel + kStagger);
    const i64 most = max(kWaitingSums / panel_size, 1), weight_point = kChunk * kPanel + kStagger;
    float* const weights = team.scratch + 9 * kLanes * kPanel;
    float* const inputs = weights + kPoints * weight_point;
    float* const sums = inputs + kPoints * (block * kChunk + kStagger);
    const Range mine = team.share(blocks * panels);
    for (i64 item = mine.begin, some; item < mine.end; item += some) {
      some = even_piece(min(mine.end - item, panels - item % panels), most);
      const Range squares{item / panels * block, min((item / panels + 1) * block, count)};
      const Range columns{item % panels * kPanel, min((item % panels + some) * kPanel, results_)};
      const i64 rows = squares.size();
      for (i64 first = 0; first < sources_; first += kChunk) {
        const i64 depth = min(kChunk, sources_ - first), point = rows * depth + kStagger;
        transform_sources(team, squares, source, {first, first + depth}, inputs, point);
        for (i64 i = 0; i < some; ++i) {
          const i64 column = columns.begin + i * kPanel, width = min(kPanel, results_ - column);
          for (i64 k = 0; k < depth; k += kLanes) {
            transform_weights(team, weight, first + k, {column, column + width},
                              weights + k * width, weight_point);
          }
          Lookahead ahead;
          ahead.add(i + 1 < some ? chunk_of(weight, first, column + kPanel)
                                 : chunk_of(weight, first + kChunk, columns.begin));
          Panel panel{rows, width, depth, inputs, {depth}, 1, weights, width,
                      sums + i * panel_size, {width}, first > 0};
          panel.ahead = ahead.over(kPoints * rows * width * depth);
          at_each_point(panel, point, weight_point, rows * width + kStagger);
          if (first + depth < sources_) continue;
          transform_results(squares, {column, column + width}, panel.c, bias, result, epilogue);
        }
      }
    }
  }

  // The sums run over all squares, so the transforms are shared and each thread takes some points.
  void weight_grad(const Team& team, const float* x, const float* dy, float* dw, float* shared,
                   const Epilogue& epilogue) const {
    const i64 count = batch_ * down_ * across_, block = even_piece(count, kMaxShared);
    if (count && count <= kFewSquares) {
      return weight_grad_by_blocks(team, x, dy, dw, shared, epilogue);
    }
    const i64 x_point = block * sources_ + kStagger, dy_point = block * results_ + kStagger;
    const i64 sum_point = results_ * sources_ + kStagger;
    float *xs = shared, *dys = xs + kPoints * x_point, *sums = dys + kPoints * dy_point;
    for (i64 first = 0; first < max(count, 1); first += block) {
      const i64 size = min(block, count - first);
      const Range mine = team.share(size), squares{first + mine.begin, first + mine.end};
      transform_sources(team, squares, x, {0, sources_}, xs + mine.begin * sources_, x_point);
      transform_grads(team, squares, dy, {0, results_}, dys + mine.begin * results_, dy_point);
      team.barrier();
      gemm(team,
           {kPoints, results_, sources_, size, dy_point, 1, results_, x_point, sources_, 1,
            sum_point, sources_, false, first > 0},
           dys, xs, nullptr, sums);
      team.barrier();
    }
    const Range rows = team.share(results_);
    const i64 length = 9 * sources_;
    for (i64 i = rows.begin; i < rows.end; ++i) {
      float* row = dw ? dw + i * length : team.scratch + length;
      transform_sums(team, sums + i * sources_, sum_point, sources_, row);
      if (epilogue.run) epilogue.run(epilogue.context, {0, i, 1, 0, length, row, length});
    }
  }

 private:
  // With few squares, the sums would be the largest thing, so each block of them is made for all
  // points and transformed back at once. The images' transforms are in bands of channels.
  void weight_grad_by_blocks(const Team& team, const float* x, const float* dy, float* dw,
                             float* shared, const Epilogue& epilogue) const {
    const i64 count = batch_ * down_ * across_, length = 9 * sources_;
    const auto band = [&](i64 index, i64 size, i64 all) {
      return Range{index * size, min((index + 1) * size, all)};
    };
    const auto point_of = [&](Range channels) { return count * channels.size() + kStagger; };
    const i64 panels = ceil_div(sources_, kPanel), bands = ceil_div(results_, kBand);
    const i64 x_size = kPoints * point_of({0, kPanel}), dy_size = kPoints * point_of({0, kBand});
    float *const xs = shared, *const dys = xs + panels * x_size;
    for (Range mine = team.share(panels); mine.size(); ++mine.begin) {
      const Range some = band(mine.begin, kPanel, sources_);
      transform_sources(team, {0, count}, x, some, xs + mine.begin * x_size, point_of(some));
    }
    for (Range mine = team.share(bands); mine.size(); ++mine.begin) {
      const Range some = band(mine.begin, kBand, results_);
      transform_grads(team, {0, count}, dy, some, dys + mine.begin * dy_size, point_of(some));
    }
    team.barrier();
    float *const held = team.scratch + 9 * kPanel, *const sums = held + 9 * kPanel;
    const Range mine = team.share(panels * bands);
    for (i64 item = mine.begin; item < mine.end; ++item) {
      const Range inputs = band(item / bands, kPanel, sources_);
      const Range outputs = band(item % bands, kBand, results_);
      const i64 width = inputs.size();
      for (i64 top = outputs.begin; top < outputs.end; top += kRowGrain) {
        const Range rows{top, min(top + kRowGrain, outputs.end)};
        const i64 sum_point = rows.size() * width + kStagger;
        Lookahead ahead;
        ahead.add(epilogue, rows, {9 * inputs.begin, 9 * inputs.end}, length);
        if (rows.end == outputs.end) ahead.add({dys + (item + 1) % bands * dy_size, 1, dy_size, 0});
        Panel panel{rows.size(), width, count, dys + item % bands * dy_size + top - outputs.begin,
                    {1}, outputs.size(), xs + item / bands * x_size, width, sums, {width}};
        panel.ahead = ahead.over(kPoints * rows.size() * width * count);
        at_each_point(panel, point_of(outputs), point_of(inputs), sum_point);
        for (i64 i = rows.begin; i < rows.end; ++i) {
          float* const to = dw ? dw + i * length + 9 * inputs.begin : held;
          transform_sums(team, sums + (i - top) * width, sum_point, width, to);
          if (!epilogue.run) continue;
          epilogue.run(epilogue.context, {0, i, 1, 9 * inputs.begin, 9 * width, to, length});
        }
      }
    }
  }

  static void at_each_point(Panel panel, i64 a_point, i64 b_point, i64 c_point) {
    for (int point = 0; point < kPoints; ++point) {
      multiply(panel);
      panel.a += a_point, panel.b += b_point, panel.c += c_point;
    }
  }

  // The weight's strides.
  i64 weight_source() const { return backward_ ? 9 * results_ : 9; }
  i64 weight_result() const { return backward_ ? 9 : 9 * sources_; }

  Region chunk_of(const float* weight, i64 source, i64 column) const {
    const float* start = weight + source * weight_source() + column * weight_result();
    if (backward_) return {start, kChunk, 9 * kPanel, weight_source()};
    return {start, kPanel, 9 * kChunk, weight_result()};
  }

  // Writes [point, source channel, result channel] for kLanes channels from `source`. Uses the first
  // 9 * kLanes * kPanel floats of the thread's scratch.
  void transform_weights(const Team& team, const float* weight, i64 source, Range panel, float* to,
                         i64 point) const {
    const i64 size = kLanes * panel.size();
    pack_taps(weight + source * weight_source() + panel.begin * weight_result(), weight_source(),
              weight_result(), kLanes, panel.size(), 9, team.scratch);
    // The input gradient's kernel is turned about.
    const float* taps = team.scratch + (backward_ ? 8 * size : 0);
    const i64 tap = backward_ ? -size : size;
    for (i64 at = 0; at < size; at += kLanes) {
      float* next = to + at;
      square<3, kSide, Filter<Tile>::weight>(
          [&](int i, int j) { return load(taps + (3 * i + j) * tap + at); },
          [&](int, int, Vec v) { store(next, v), advance(next, point); });
    }
  }

  // A block's transforms should stay in the L2 cache, but a weight that does not needs many rows
  // to be worth fetching.
  i64 block_limit() const {
    const i64 each = kPoints * (sources_ + kPanel);
    const i64 fits = (kThreadScratch - kMaxChannels - 2 * kPoints * kStagger) / each;
    return min(min(kMaxBlock, fits), max(30, (1 << 17) / each));
  }

  // How many ways to cut the squares, when the rest of the team's size cuts the result's channels.
  // The first repeats the fetching of the weight, and the second the transforming of the source.
  i64 square_cuts(i64 count, i64 parts) const {
    return cheapest_divisor(parts, [&](i64 cuts) {
      const i64 squares = ceil_div(count, cuts),
                 columns = split(results_, parts / cuts, 0, kPanel).size();
      return squares * (columns + 48) + 12 * columns;
    });
  }

  struct Place {
    i64 image, row, column;
  };
  Place place(i64 square) const {
    return {square / across_ / down_, square / across_ % down_ * Tile, square % across_ * Tile};
  }

  // Writes [point, square, channel] for the Side x Side pixels at each square of an image. Uses the
  // first kMaxChannels floats of the thread's scratch.
  template <int Side, void (*Transform)(const Vec (&)[Side], Vec (&)[kSide])>
  void transform(const Team& team, Range squares, const Image& image, Range some, float* to,
                 i64 point) const {
    const i64 channels = some.size();
    __builtin_memset(team.scratch, 0, channels * sizeof(float));
    for (i64 index = squares.begin; index < squares.end; ++index, to += channels) {
      const Place at = place(index);
      const float* pixels[Side][Side];
      for (int i = 0; i < Side; ++i) {
        for (int j = 0; j < Side; ++j) {
          const i64 y = at.row + i - image.top, x = at.column + j - image.left;
          const bool exists = y >= 0 && y < image.height && x >= 0 && x < image.width;
          const i64 pixel = (at.image * image.height + y) * image.width + x;
          pixels[i][j] = exists ? image.data + pixel * image.channels + some.begin : team.scratch;
        }
      }
      for (i64 c = 0; c < channels; c += kLanes) {
        float* next = to + c;
        square<Side, kSide, Transform>(
            [&](int i, int j) { return load(pixels[i][j] + c); },
            [&](int, int, Vec v) { store(next, v), advance(next, point); });
      }
    }
  }

  void transform_sources(const Team& team, Range squares, const float* source, Range channels,
                         float* to, i64 point) const {
    const Image image{source, y_.input, x_.input, sources_, y_.padding, x_.padding};
    transform<kSide, Filter<Tile>::source>(team, squares, image, channels, to, point);
  }

  void transform_grads(const Team& team, Range squares, const float* dy, Range channels, float* to,
                       i64 point) const {
    const Image image{dy, y_.output, x_.output, results_, 0, 0};
    transform<Tile, Filter<Tile>::result_grad>(team, squares, image, channels, to, point);
  }

  // Turns one result channel's sums [point, source channel] into its row of the weight's gradient.
  void transform_sums(const Team& team, const float* sums, i64 point, i64 channels,
                      float* row) const {
    for (i64 c = 0; c < channels; c += kLanes) {
      square<kSide, 3, Filter<Tile>::weight_grad>(Walk{sums + c, point}, [&](int j, int i, Vec v) {
        store(team.scratch + (3 * i + j) * channels + c, v);
      });
    }
    copy_matrix(team.scratch, 1, channels, channels, 9, row, 9);
  }

  // Writes [point, square, result channel].
  void multiply_points(i64 squares, i64 width, const float* inputs, const float* weight,
                       float* products) const {
    const i64 size = sources_ * width;
    for (int point = 0; point < kPoints; ++point, weight += size) {
      Lookahead ahead;
      ahead.add({weight + size, 1, size, 0});
      Panel panel{
          squares, width,  sources_, inputs + point * (squares * sources_ + kStagger), {sources_},
          1,       weight, width,    products + point * (squares * width + kStagger),  {width}};
      panel.ahead = ahead.over(squares * size);
      multiply(panel);
    }
  }

  void transform_results(Range squares, Range panel, const float* products, const float* bias,
                         float* result, const Epilogue& epilogue) const {
    const i64 point = squares.size() * panel.size() + kStagger, pixel = results_,
               line = x_.output * pixel;
    i64 unfinished = place(squares.begin).column;  // The first column that no epilogue has seen.
    for (i64 index = squares.begin; index < squares.end; ++index, products += panel.size()) {
      const Place at = place(index);
      const i64 rows = min(Tile, y_.output - at.row), columns = min(Tile, x_.output - at.column);
      const i64 top = (at.image * y_.output + at.row) * x_.output;
      for (i64 c = panel.begin; c < panel.end; c += kLanes) {
        const Vec start = bias ? load(bias + c) : Vec{};
        float* to = result + (top + at.column) * pixel + c;
        square<kSide, Tile, Filter<Tile>::result>(Walk{products + c - panel.begin, point},
                                                  [&](int j, int i, Vec v) {
                                                    if (i < rows && j < columns)
                                                      store(to + i * line + j * pixel, v + start);
                                                  });
      }
      const i64 end = at.column + columns;
      if (!epilogue.run || (end < x_.output && index + 1 < squares.end)) continue;
      for (i64 i = 0; i < rows; ++i) {
        const i64 first = top + i * x_.output + unfinished;
        epilogue.run(epilogue.context, {0, first, end - unfinished, panel.begin, panel.size(),
                                        result + first * pixel + panel.begin, pixel});
      }
      unfinished = 0;
    }
  }

  const i64 batch_;
  const bool backward_;
  i64 sources_, results_;
  Axis y_, x_;
  i64 down_, across_;
};

}  // namespace

void winograd_pack(const Team& team, const Winograd& shape, const float* weight, float* packed) {
  if (shape.tile == 2) return Squares<2>(shape).pack(team, weight, packed);
  Squares<4>(shape).pack(team, weight, packed);
}

void winograd(const Team& team, const Winograd& shape, const float* source, const float* packed,
              const float* bias, float* result, const Epilogue& epilogue) {
  if (shape.tile == 2) return Squares<2>(shape).run(team, source, packed, bias, result, epilogue);
  Squares<4>(shape).run(team, source, packed, bias, result, epilogue);
}

void winograd_unpacked(const Team& team, const Winograd& shape, const float* source,
                       const float* weight, const float* bias, float* result,
                       const Epilogue& epilogue) {
  Squares<4>(shape).run_unpacked(team, source, weight, bias, result, epilogue);
}

void winograd_weight_grad(const Team& team, const Winograd& shape, const float* x, const float* dy,
                          float* dw, float* shared, const Epilogue& epilogue) {
  if (shape.tile == 2) return Squares<2>(shape).weight_grad(team, x, dy, dw, shared, epilogue);
  Squares<4>(shape).weight_grad(team, x, dy, dw, shared, epilogue);
}

}  // namespace abele
