// The kernels that generated programs call. Data is float32 unless said, and strides count elements.
//
// Every thread of a team makes the same call, and does its part. A kernel need not start or end
// with a barrier: its inputs must be complete when any thread enters, and its results are complete
// after the caller's next barrier. Small work is faster as `if (team.rank == 0) f(team.alone())`.
// Results do not depend on the size of the team. No result may overlap an input. Any alignment
// works, and 64 bytes is fastest. library.py names the sources that each kernel needs, and sizes
// the `packed` and `shared` buffers.
#pragma once

#include "team.h"

namespace abele {

// A finished part of a result: element (row + i, column + j) is at data[i * stride + j].
template <class T>
struct BlockOf {
  i64 batch, row, rows, column, columns;
  T* data;
  i64 stride;
};
using Block = BlockOf<float>;

// Work on a result while it is still in cache. Each element is in exactly one block, which `run`
// gets on the thread that computed it, and may change in place. It must not wait at a barrier.
template <class T>
struct EpilogueOf {
  void (*run)(void* context, const BlockOf<T>& block) = nullptr;
  void* context = nullptr;
  // Optional hints, for fetching early: dense tensors like the result that `run` reads or writes.
  static constexpr int kStreams = 4;
  const T* streams[kStreams] = {};
};
using Epilogue = EpilogueOf<float>;

// ---- Matrix products ----------------------------------------------------------------------------

// A matrix [terms, columns], one of whose strides is 1, and how to lay it out: in panels of `width`
// columns, `gap` floats apart, whose rows are adjacent and filled up to whole vectors.
struct Panels {
  i64 terms, columns, row, column;
  i64 width, gap;
};

struct Panel;

// How a product converts a factor, whose elements have `bytes` each, as it copies blocks of it.
struct Packing {
  void (*line)(const void* from, i64 terms, float* to);
  void (*panels)(const void* from, const Panels& shape, float* to);
  i64 bytes;
  // If two successive terms go in each float, as bfloat16, the inner loop for those.
  void (*multiply)(const Panel&);
};

// Floats, from 16-bit numbers or from floats that are rounded to those. These serve only b.
extern const Packing kFromHalf, kFromBFloat, kThroughHalf, kThroughBFloat;
// Pairs, from bfloat16 or from floats. Sums are still in float32.
extern const Packing kPairs, kRoundedPairs;
void multiply_pairs(const Panel& panel);

// c[batch, m, n] = a[batch, m, k] b[batch, k, n]. The strides of a and b may be anything, zero too.
struct Gemm {
  i64 batch, m, n, k;
  i64 a_batch, a_row, a_column;
  i64 b_batch, b_row, b_column;
  i64 c_batch, c_row;      // The elements of a row of c are adjacent.
  bool packed = false;      // b is what gemm_pack wrote.
  bool accumulate = false;  // Add to what c holds. There is no bias then.
  // A factor with one of these has a stride of 1, and strides that count its own elements. If b is
  // made into pairs, k counts pairs, and a is made into them too or else consists of them.
  const Packing *a_packing = nullptr, *b_packing = nullptr;
  bool odd = false;  // The last pair has only one term.
};

// `bias` is n adjacent floats added to each row, or null. With an epilogue `c` may be null, and
// then the product exists only as the blocks that the epilogue sees.
void gemm(const Team& team, const Gemm& shape, const float* a, const float* b, const float* bias,
          float* c, const Epilogue& epilogue = {});

// `gemm` in float64, for a k of at least 1, and neither `packed` nor `accumulate`.
void gemm_double(const Team& team, const Gemm& shape, const double* a, const double* b,
                 const double* bias, double* c, const EpilogueOf<double>& epilogue = {});

// `batch` products, each of a stretch that stops at its element of `ends`. Those are stretches of the
// rows of a and c, with a matrix of b for each; or if `inner` of k, with a matrix of c for each.
// c is dense, and what no product writes is zero.
void gemm_grouped(const Team& team, const Gemm& shape, bool inner, const int* ends, const float* a,
                  const float* b, float* c);

// Lays out a b that many products will use, in batch * k * (n rounded up to 16) floats.
void gemm_pack(const Team& team, const Gemm& shape, const float* b, float* packed);

// ---- Convolution --------------------------------------------------------------------------------

struct Axis {
  i64 input, output, kernel, stride, padding, dilation;
};

// x is dense [batch, height.input, width.input, in_channels], and y is dense
// [batch, height.output, width.output, out_channels]. The weight is as in PyTorch: dense
// [out_channels, in_channels / groups, height.kernel, width.kernel], with at most kMaxTaps
// positions. One dimension is a height of {1, 1, 1, 1, 0, 1}. An epilogue sees the result as one
// matrix, with a row for each pixel of the batch and a column for each channel.
struct Conv {
  i64 batch, in_channels, out_channels, groups;
  Axis height, width;
  bool packed = false;  // For conv_forward: the weight is what conv_pack wrote.
  // Another inner loop, such as multiply_pairs, unless this is a plain matrix product or depthwise.
  void (*multiply)(const Panel&) = nullptr;
};

constexpr i64 kMaxTaps = 1024;

// `bias` is out_channels floats, or null. If this or the next is a plain matrix product, with one
// group and tap and no stride or padding, an epilogue may stand in for the result as in `gemm`.
void conv_forward(const Team& team, const Conv& shape, const float* x, const float* weight,
                  const float* bias, float* y, const Epilogue& epilogue = {});

// Lays out a weight that many forward passes will use.
void conv_pack(const Team& team, const Conv& shape, const float* weight, float* packed);

// With a `bias` of in_channels floats, this is also a transposed convolution from dy to dx.
void conv_input_grad(const Team& team, const Conv& shape, const float* dy, const float* weight,
                     const float* bias, float* dx, const Epilogue& epilogue = {});

// `shared` is scratch memory, the same for all threads. There may be a barrier inside. An epilogue
// sees dw as one matrix, with a row for each output channel, and `dw` may be null if there is one.
void conv_weight_grad(const Team& team, const Conv& shape, const float* x, const float* dy,
                      float* dw, float* shared, const Epilogue& epilogue = {});

// For a plain matrix product with a weight of at most 2^16 floats: its gradient from each of `parts`
// of the pixels, in `sums`, one after another.
void conv_weight_parts(const Team& team, const Conv& shape, i64 parts, const float* x,
                       const float* dy, float* sums);

// Winograd's algorithm, for a 3 x 3 kernel with one group, no stride or dilation, padding of at
// most 2, and at most 1024 channels in multiples of 16. It makes squares of `tile` x `tile` pixels,
// where `tile` is 2 or 4, with 4/9 or 1/4 of the products. Rounding errors grow to a few parts in a
// million of the largest result nearby, and a NaN or infinity spoils its whole square.
struct Winograd {
  Conv conv;
  i64 tile;
  bool backward;  // As conv_input_grad rather than conv_forward.
};

// Transforms a weight into (tile + 2)^2 * in_channels * out_channels floats.
void winograd_pack(const Team& team, const Winograd& shape, const float* weight, float* packed);

void winograd(const Team& team, const Winograd& shape, const float* source, const float* packed,
              const float* bias, float* result, const Epilogue& epilogue = {});

// The same from the weight itself, with a tile of 4. It is faster for a large one and small images.
void winograd_unpacked(const Team& team, const Winograd& shape, const float* source,
                       const float* weight, const float* bias, float* result,
                       const Epilogue& epilogue = {});

// As conv_weight_grad. The shape is not `backward`.
void winograd_weight_grad(const Team& team, const Winograd& shape, const float* x, const float* dy,
                          float* dw, float* shared, const Epilogue& epilogue = {});

// A convolution with narrow groups, of the shapes that `slides` in library.py allows.
struct Sliding {
  Conv conv;
  bool backward;  // As conv_input_grad rather than conv_forward.
};

void slide_pack(const Team& team, const Sliding& shape, const float* weight, float* packed);

void slide(const Team& team, const Sliding& shape, const float* source, const float* packed,
           const float* bias, float* result, const Epilogue& epilogue = {});

// The sums for the weight's gradient over each of `parts` of the rows of dy, like packed weights.
void slide_weight_parts(const Team& team, const Conv& shape, i64 parts, const float* x,
                        const float* dy, float* sums);

// Adds those up, and is otherwise as conv_weight_grad. `dw` is never null.
void slide_weight_grad(const Team& team, const Conv& shape, i64 parts, const float* sums, float* dw,
                       const Epilogue& epilogue = {});

// ---- Attention ----------------------------------------------------------------------------------

// A tensor [batch, head, row, column] whose columns are adjacent. Other strides may be zero in
// an input.
template <class Element>
struct Heads {
  Element* data;
  i64 batch, head, row;
  Element* at(i64 b, i64 h, i64 r) const { return data + b * batch + h * head + r * row; }
};
using HeadsIn = Heads<const float>;
using HeadsOut = Heads<float>;

// softmax(scale q k' + mask) v. Keys and values have `key_heads` heads, which divides `heads`.
// Under `causal`, query i sees keys 0 to i. A query that sees no key gives zeros.
struct Attention {
  i64 batch, heads, key_heads, queries, keys, depth;
  float scale;
  bool causal;
  const Packing* pairs = nullptr;  // kRoundedPairs, to round the factors of each product.
};

// `mask` is [batch, heads, queries, keys], or has null data. `logsumexp` is dense
// [batch, heads, queries].
void attention_forward(const Team& team, const Attention& shape, HeadsIn q, HeadsIn k, HeadsIn v,
                       HeadsIn mask, HeadsOut out, float* logsumexp);

void attention_backward(const Team& team, const Attention& shape, HeadsIn d_out, HeadsIn q,
                        HeadsIn k, HeadsIn v, HeadsIn mask, HeadsIn out, const float* logsumexp,
                        HeadsOut dq, HeadsOut dk, HeadsOut dv);

// ---- Transposition ------------------------------------------------------------------------------

// Of matrices [batch, rows, columns], whose rows are adjacent in x and whose columns are in y.
struct Transposition {
  i64 batch, rows, columns;
  i64 x_batch, x_column, y_batch, y_row;
};

void transpose_matrices(const Team& team, const Transposition& shape, const float* x, float* y);

// ---- Rows in order. T is float, double, int or i64, and tensors are dense -----------------------

struct Scan {
  i64 outer, length, inner;
  bool multiply;
};

// Running sums or products along `length`. Those of floats are kept in float64.
template <class T>
void scan(const Team& team, const Scan& shape, const T* x, T* y);

struct Sort {
  i64 rows, length, kept;
  bool descending;
};

// The places in each row of its first `kept` elements in order. NaN is the largest, and equal
// elements keep their order. `shared` is scratch memory, or null for rows of up to 4096.
template <class T>
void sort_rows(const Team& team, const Sort& shape, const T* x, i64* places, i64* shared);

struct Search {
  i64 rows, length, count;
  bool right;
};

// Where each of x[rows, count] would go in its row of sorted[rows, length]: before its equals, or
// to the `right` of them.
template <class T>
void search_rows(const Team& team, const Search& shape, const T* sorted, const T* x, i64* places);

// Fills places[size] with each i under `count` in turn, up to ends[i].
void repeat_places(const Team& team, i64 count, const i64* ends, i64 size, i64* places);

// ---- Triangular matrices, which are dense and small ---------------------------------------------

struct System {
  i64 batch, size, columns;
  bool unit;  // The diagonal is taken to be ones.
};

// x[batch, size, columns], such that the lower triangle of a times x is b.
template <class T>
void solve_lower(const Team& team, const System& shape, const T* a, const T* b, T* x);

// The lower factor of each matrix, from its lower triangle. `failures` is LAPACK's `info`.
template <class T>
void cholesky(const Team& team, i64 batch, i64 size, const T* a, T* l, int* failures);

// ---- Recurrent layers ---------------------------------------------------------------------------

enum Cell { kLstm, kGru, kTanh, kRelu };

struct Recurrence {
  i64 cell, steps, batch, hidden;
};

// The operators of abele/ops/recurrent.py, on dense tensors. `shared` is scratch memory, the same for
// all threads. There may be barriers inside.
void recurrent_forward(const Team& team, const Recurrence& shape, const float* inputs,
                       const float* initial, const float* weight, const float* bias, float* states,
                       float* gates, float* shared);

void recurrent_backward(const Team& team, const Recurrence& shape, const float* d_hidden,
                        const float* d_final, const float* states, const float* gates,
                        const float* weight, float* d_gates, float* d_initial, float* shared);

}  // namespace abele
