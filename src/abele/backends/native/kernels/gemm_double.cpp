// The matrix product in float64. Only b is ever copied.
#include "../include/doubles.h"
#include "kernels.h"
#include "simd.h"

namespace abele {
namespace {

using simd::min;

// A tile, which is held in registers.
constexpr int kRows = 6, kVectors = simd::kRegisters / 8, kColumns = kVectors * H;
// A block. With one chunk of depth, b is copied once for all rows, so few rows at a time will do.
constexpr i64 kDepth = 128, kWidth = 128, kFewRows = 4 * kRows, kManyRows = 40 * kRows;
constexpr i64 kStride = kWidth + 8;  // Rows a power of two apart would evict each other.
static_assert(2 * (kDepth + kManyRows) * kStride <= kThreadScratch);

// The first `count` elements, or all if there are more.
ABELE_INLINE hd read(const double* p, i64 count) {
  return (hd)load((const float*)p, 2 * min(count, H));
}
ABELE_INLINE void write(double* p, hd x, i64 count) {
  store((float*)p, (vf)x, 2 * min(count, H));
}

// Copies b[depth, width] as panels of kColumns columns, with zeros up to a whole vector.
void pack(const Gemm& s, const double* b, i64 depth, i64 width, double* to) {
  const i64 b_row = s.b_row, b_column = s.b_column;
  for (i64 j = 0; j < width; j += kColumns) {
    const i64 count = min(kColumns, width - j), whole = count / H * H;
    for (i64 p = 0; p < depth; ++p, to += kColumns) {
      const double* from = b + p * b_row + j * b_column;
      if (b_column == 1) {
        for (i64 i = 0; i < whole; i += H) write(to + i, read(from + i, H), H);
        if (whole < count) write(to + whole, read(from + whole, count - whole), H);
      } else {
        if (whole < count) write(to + whole, hd{}, H);
        for (i64 i = 0; i < count; ++i) to[i] = from[i * b_column];
      }
    }
  }
}

// c[rows, columns] becomes a[rows, depth] times a panel of b, plus `start` if that is not null.
struct Tiles {
  i64 rows, columns, depth;
  const double *a, *panel, *start;
  i64 panel_row, start_row;
  double* c;
  i64 c_row;
  bool packed;  // If not, nothing past a row may be read, so its last vector overlaps another.
};

// In a tile, rows after the last repeat it.
template <int Vectors>
void multiply(const Gemm& s, const Tiles t) {
  if constexpr (Vectors > 1) {
    if (t.columns <= (Vectors - 1) * H) return multiply<Vectors - 1>(s, t);
  }
  const i64 step = s.a_column, a_row = s.a_row;
  const i64 last = t.packed ? (Vectors - 1) * H : t.columns - H;
  const auto place = [&](int j) { return j < Vectors - 1 ? j * H : last; };
  const auto count = [&](int j) { return j < Vectors - 1 ? H : t.columns - last; };
  for (i64 top = 0; top < t.rows; top += kRows) {
    hd sums[kRows][Vectors] = {};
    const double* a[kRows];
    ABELE_UNROLL for (int i = 0; i < kRows; ++i) a[i] = t.a + min(top + i, t.rows - 1) * a_row;
    const double* panel = t.panel;
    for (i64 at = 0, left = t.depth; left; --left, at += step, panel += t.panel_row) {
      hd row[Vectors];
      ABELE_UNROLL for (int j = 0; j < Vectors; ++j) row[j] = read(panel + place(j), H);
      ABELE_UNROLL for (int i = 0; i < kRows; ++i) {
        const hd factor = all(a[i][at]);
        ABELE_UNROLL for (int j = 0; j < Vectors; ++j) sums[i][j] = fma(factor, row[j], sums[i][j]);
      }
      asm("" : "+r"(at));  // One index serves all the rows.
    }
    ABELE_UNROLL for (int i = 0; i < kRows; ++i) {
      if (top + i >= t.rows) break;
      ABELE_UNROLL for (int j = 0; j < Vectors; ++j) {
        if (t.start) sums[i][j] += read(t.start + (top + i) * t.start_row + place(j), count(j));
      }
      ABELE_UNROLL for (int j = 0; j < Vectors; ++j) {
        write(t.c + (top + i) * t.c_row + place(j), sums[i][j], count(j));
      }
    }
  }
}

// The part of one matrix of the batch that is in `rows` and in `columns`, at most kWidth of them.
void strip(const Team& team, const Gemm& s, i64 batch, Range rows, Range columns, const double* a,
           const double* b, const double* bias, double* c, const EpilogueOf<double>& epilogue) {
  double* const packed = (double*)team.scratch;
  const i64 width = columns.size(), height = s.k <= kDepth ? kFewRows : kManyRows;
  // An epilogue can take short rows as one, if they have no gaps between them.
  const i64 stride = c ? s.c_row : width < kWidth / 2 ? width : kStride;
  // A few rows of a would not repay copying a narrow b.
  const bool ends_whole = (width - 1) % kColumns + 1 >= H;
  const bool copies = !(s.b_column == 1 && s.b_row <= kWidth / 2 && ends_whole && s.m <= kWidth);
  for (i64 top = rows.begin; top < rows.end; top += height) {
    const i64 count = min(height, rows.end - top);
    double* const block = c ? c + top * stride + columns.begin : packed + kDepth * kWidth;
    for (i64 p = 0; p < s.k; p += kDepth) {
      const i64 depth = min(kDepth, s.k - p);
      const double* part = b + p * s.b_row + columns.begin * s.b_column;
      if (copies && (top == rows.begin || s.k > kDepth)) pack(s, part, depth, width, packed);
      for (i64 j = 0; j < width; j += kColumns) {
        const double* start = p ? block + j : bias ? bias + columns.begin + j : nullptr;
        multiply<kVectors>(s, {count, min(kColumns, width - j), depth,
                               a + top * s.a_row + p * s.a_column,
                               copies ? packed + j * depth : part + j, start,
                               copies ? kColumns : s.b_row, p ? stride : 0, block + j, stride,
                               copies});
      }
    }
    if (epilogue.run)
      epilogue.run(epilogue.context, {batch, top, count, columns.begin, width, block, stride});
  }
}

}  // namespace

void gemm_double(const Team& team, const Gemm& s, const double* a, const double* b,
                 const double* bias, double* c, const EpilogueOf<double>& epilogue) {
  Range batches{0, s.batch}, rows{0, s.m}, columns{0, s.n};
  if (s.batch % team.size == 0 || s.batch > 4 * team.size) batches = team.share(s.batch);
  else if (s.m > s.n || s.n < team.size * kColumns) rows = team.share(s.m, kRows);
  else columns = team.share(s.n, kColumns);
  for (i64 i = batches.begin; i < batches.end; ++i) {
    for (i64 j = columns.begin; j < columns.end; j += kWidth) {
      strip(team, s, i, rows, {j, min(j + kWidth, columns.end)}, a + i * s.a_batch,
            b + i * s.b_batch, bias, c ? c + i * s.c_batch : nullptr, epilogue);
    }
  }
}

}  // namespace abele
