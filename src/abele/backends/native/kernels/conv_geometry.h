// How a convolution is cut into rectangles of pixels that all use the same taps of the kernel.
// Padding is never stored and never multiplied.
#pragma once

#include "kernels.h"
#include "tile.h"

namespace abele::geometry {

using namespace simd;

// Along one axis, position `first + i * step` of the result, for i < count, meets the kernel's tap
// `tap + u * tap_step`, for u < taps, at position `source + i * source_step + u * source_tap` of
// the source.
struct Span {
  i64 first, step, count;
  i64 tap, tap_step, taps;
  i64 source, source_step, source_tap;

  Span part(Range positions, Range some_taps) const {
    return {first + positions.begin * step,
            step,
            positions.size(),
            tap + some_taps.begin * tap_step,
            tap_step,
            some_taps.size(),
            source + positions.begin * source_step + some_taps.begin * source_tap,
            source_step,
            source_tap};
  }
};

// The i < count for which 0 <= start + i * step < size.
inline Range inside(i64 start, i64 step, i64 count, i64 size) {
  const i64 begin = start >= 0 ? 0 : ceil_div(-start, step);
  const i64 end = start + (count - 1) * step < size ? count : ceil_div(max(size - start, 0), step);
  return begin < end ? Range{begin, end} : Range{0, 0};
}

// Cuts `all` by position, leaving out the taps that fall outside a source of `size`.
template <class Visit>
void by_position(const Span& all, i64 size, Visit visit) {
  const i64 reach = (all.taps - 1) * all.source_tap;
  for (i64 i = 0, end; i < all.count; i = end) {
    const i64 start = all.source + i * all.source_step;
    const Range taps = inside(start, all.source_tap, all.taps, size);
    end = i + 1;
    if (!all.taps) {
      end = all.count;
    } else if (taps.size() == all.taps) {
      end = i + inside(start + reach, all.source_step, all.count - i, size).end;
    }
    visit(all.part({i, end}, taps));
  }
}

// Cuts `all` by tap, leaving out the positions that fall outside a source of `size`.
template <class Visit>
void by_tap(const Span& all, i64 size, Visit visit) {
  for (i64 u = 0; u < all.taps; ++u) {
    const Range positions =
        inside(all.source + u * all.source_tap, all.source_step, all.count, size);
    if (positions.size()) visit(all.part(positions, {u, u + 1}));
  }
}

// Positions of the output, with the input as their source.
inline Span forward_span(const Axis& axis, Range positions) {
  return {positions.begin,
          1,
          positions.size(),
          0,
          1,
          axis.kernel,
          positions.begin * axis.stride - axis.padding,
          axis.stride,
          axis.dilation};
}

// Every stride-th position of the input from `first` to `end`, with the output as their source.
inline Span backward_span(const Axis& axis, i64 first, i64 end) {
  i64 tap = axis.kernel - 1, tap_step = 1;
  while (tap >= 0 && (first + axis.padding - tap * axis.dilation) % axis.stride) --tap;
  while (tap_step * axis.dilation % axis.stride) ++tap_step;
  return {first,
          axis.stride,
          ceil_div(end - first, axis.stride),
          tap,
          -tap_step,
          tap < 0 ? 0 : tap / tap_step + 1,
          (first + axis.padding - tap * axis.dilation) / axis.stride,
          1,
          tap_step * axis.dilation / axis.stride};
}

// Pixels that are consecutive in memory: whole images, whole rows of one, or a part of one row.
struct Box {
  Range images, rows, columns;
  i64 first;
  i64 size() const { return images.size() * rows.size() * columns.size(); }
};

// Cuts `pixels`, numbered through a batch of images, into boxes of at most `most`.
template <class Visit>
void by_box(Range pixels, i64 height, i64 width, i64 most, Visit visit) {
  const i64 area = height * width;
  for (i64 at = pixels.begin; at < pixels.end;) {
    const i64 left = pixels.end - at, image = at / area, row = at % area / width,
               column = at % width;
    Box box{{image, image + 1}, {row, row + 1}, {0, width}, at};
    if (column || min(left, most) < width) {
      box.columns = {column, column + even_piece(min(left, width - column), most)};
    } else if (row || min(left, most) < area) {
      box.rows.end = row + even_piece(min(left / width, height - row), most / width);
    } else {
      box.rows.end = height;
      box.images.end = image + even_piece(left / area, most / area);
    }
    visit(box);
    at += box.size();
  }
}

// Part `index` of the pixels of `lines` rows, in whole rows if that is even enough.
inline Range split_pixels(i64 lines, i64 width, i64 parts, i64 index) {
  return split(lines * width, parts, index, lines % parts == 0 || lines >= 16 * parts ? width : 1);
}

// to[i] = first + i * step for i < count. Up to kFillSlack more may be written.
constexpr i64 kFillSlack = kLanes / 2;
inline void fill(i64* to, i64 count, i64 first, i64 step) {
  typedef i64 Longs __attribute__((vector_size(sizeof(Vec)), aligned(8)));
  Longs values{};
  ABELE_UNROLL for (int i = 0; i < kFillSlack; ++i) values[i] = i;
  values = values * step + first;
  for (i64 i = 0; i < count; i += kFillSlack, values += kFillSlack * step) {
    *reinterpret_cast<Longs*>(to + i) = values;
  }
}

// The channels of a convolution as its kernels see them. A depthwise one is a single group whose
// lanes do not mix.
struct Channels {
  bool lanewise;
  i64 groups, inputs, outputs, taps;  // Inputs and outputs of each group.
  void (*run)(const Panel&);

  explicit Channels(const Conv& c)
      : lanewise(c.groups == c.in_channels && c.groups == c.out_channels),
        groups(lanewise ? 1 : c.groups),
        inputs(c.in_channels / c.groups),
        outputs(c.out_channels / groups),
        taps(c.height.kernel * c.width.kernel),
        run(c.multiply ? c.multiply : lanewise ? multiply_lanewise : multiply) {}
};

inline bool is_pointwise(const Axis& a) {
  return a.kernel == 1 && a.stride == 1 && a.input == a.output && !a.padding;
}

// Whether the convolution is a plain matrix product.
inline bool is_product(const Conv& c) {
  return c.groups == 1 && is_pointwise(c.height) && is_pointwise(c.width);
}

}  // namespace abele::geometry
