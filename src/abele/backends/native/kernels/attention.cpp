// Attention in blocks of queries and keys, so that the scores never leave the cache.
#include "gemm.h"
#include "simd.h"

namespace abele {
namespace {

using namespace simd;

constexpr i64 kQueries = 144, kCausalQueries = 48, kKeys = 512;
static_assert(kGemmScratch + 2 * kQueries * kKeys <= kThreadScratch);

struct Matrix {
  const float* data;
  i64 row, column;
  Matrix transposed() const { return {data, column, row}; }
};

void scale_row(float* row, i64 count, float factor) {
  along(count, [&](i64 j, int n) { store(row + j, load(row + j, n) * factor, n); });
}

void zero_rows(HeadsOut to, i64 batch, i64 head, Range rows, i64 depth) {
  for (i64 i = rows.begin; i < rows.end; ++i) {
    along(depth, [&](i64 j, int n) { store(to.at(batch, head, i) + j, Vec{}, n); });
  }
}

// Some queries of one head.
struct Queries {
  const Team& team;
  const Attention& shape;
  HeadsIn q, k, mask;
  i64 batch, head;
  Range rows;

  i64 key_head() const { return head / (shape.heads / shape.key_heads); }
  i64 visible_keys() const { return shape.causal ? min(shape.keys, rows.end) : shape.keys; }
  i64 statistic(i64 i) const {
    return (batch * shape.heads + head) * shape.queries + rows.begin + i;
  }
  float* scores() const { return team.scratch + kGemmScratch; }

  Matrix own(HeadsIn of) const { return {of.at(batch, head, rows.begin), of.row, 1}; }
  Matrix keyed(HeadsIn of, Range keys) const {
    return {of.at(batch, key_head(), keys.begin), of.row, 1};
  }

  void product(i64 m, i64 n, i64 depth, Matrix a, Matrix b, float* c, i64 c_row,
               bool adds) const {
    const Packing* const pairs = shape.pairs;
    gemm(team.alone(),
         {1, m, n, pairs ? ceil_div(depth, 2) : depth, 0, a.row, a.column, 0, b.row, b.column, 0,
          c_row, false, adds, pairs, pairs, pairs && depth % 2},
         a.data, b.data, nullptr, c);
  }

  // Rows of `to` are a whole number of vectors apart.
  Matrix against(HeadsIn left, HeadsIn right, Range keys, float* to) const {
    const i64 stride = round_up(keys.size(), kLanes);
    product(rows.size(), keys.size(), shape.depth, own(left), keyed(right, keys).transposed(), to,
            stride, false);
    return {to, stride, 1};
  }

  // Calls visit(j, logits) for each vector of row i of the scores, with -inf for hidden keys.
  template <class Visit>
  ABELE_INLINE void by_logits(const float* row, i64 i, Range keys, Visit visit) const {
    const i64 query = rows.begin + i, count = keys.size();
    const int seen = shape.causal ? min(count, query + 1 - keys.begin) : count;
    const float* added = mask.data ? mask.at(batch, head, query) + keys.begin : nullptr;
    const float scale = shape.scale;
    for (int j = 0; j < count; j += kLanes) {
      Vec logits = load(row + j) * scale;
      if (added) logits += j + kLanes <= count ? load(added + j) : load(added + j, count - j);
      if (j + kLanes > seen) logits = lane_numbers() < seen - j ? logits : splat(-kInfinity);
      visit(j, logits);
    }
  }
};

// The largest logit of each query so far, and the sum of exp(logit - largest).
struct Softmax {
  float largest[kQueries + kLanes], total[kQueries + kLanes];
};

template <int Distance = kLanes / 2>
ABELE_INLINE float largest_lane(Vec v) {
  v = larger(v, exchange<Distance>(v));
  if constexpr (Distance > 1) return largest_lane<Distance / 2>(v);
  return v[0];
}

// Turns a block of scores into weights, and rescales what earlier blocks gave. A NaN among the
// logits need not be the largest, because it reaches the total.
void weigh(const Queries& block, Range keys, Softmax& softmax, HeadsOut out) {
  const i64 stride = round_up(keys.size(), kLanes), rows = block.rows.size();
  for (i64 i = 0; i < rows; ++i) {
    float* row = block.scores() + i * stride;
    Vec most = splat(keys.begin ? softmax.largest[i] : -__FLT_MAX__);
    block.by_logits(row, i, keys, [&](i64 j, Vec logits) {
      store(row + j, logits);
      most = larger(logits, most);
    });
    const float largest = largest_lane(most);
    if (keys.begin) {
      const float factor = exp(splat(softmax.largest[i] - largest))[0];
      softmax.total[i] *= factor;
      scale_row(out.at(block.batch, block.head, block.rows.begin + i), block.shape.depth, factor);
    }
    softmax.largest[i] = largest;
  }
  for (i64 i = 0; i < rows; ++i) {
    float* row = block.scores() + i * stride;
    const Vec largest = splat(softmax.largest[i]);
    Vec sum{};
    for (i64 j = 0; j < stride; j += kLanes) {
      const Vec weights = exp(load(row + j) - largest);
      store(row + j, weights);
      sum += weights;
    }
    softmax.total[i] += sum_lanes(sum);
  }
}

void attend(const Queries& block, HeadsIn v, HeadsOut out, float* logsumexp) {
  const i64 rows = block.rows.size(), depth = block.shape.depth, visible = block.visible_keys();
  float* result = out.at(block.batch, block.head, block.rows.begin);
  if (!visible) zero_rows(out, block.batch, block.head, block.rows, depth);
  Softmax softmax{};
  for (i64 first = 0; first < visible; first += kKeys) {
    const Range keys{first, min(first + kKeys, visible)};
    const Matrix weights = block.against(block.q, block.k, keys, block.scores());
    weigh(block, keys, softmax, out);
    block.product(rows, depth, keys.size(), weights, block.keyed(v, keys), result, out.row,
                  first > 0);
  }
  along(rows, [&](i64 i, int n) {
    const Vec total = load(softmax.total + i);
    const Vec logarithm = load(softmax.largest + i) + log(total);
    store(logsumexp + block.statistic(i), total == 0.0f ? Vec{} : logarithm, n);
    store(softmax.total + i, total == 0.0f ? Vec{} : 1.0f / total);
  });
  for (i64 i = 0; i < rows; ++i) scale_row(result + i * out.row, depth, softmax.total[i]);
}

struct Gradients {
  HeadsIn d_out, v, out;
  const float* logsumexp;
  HeadsOut dq, dk, dv;
};

// `adds` says that dk and dv already hold a part of their sums.
void differentiate(const Queries& block, const Gradients& g, bool adds) {
  const i64 rows = block.rows.size(), depth = block.shape.depth, visible = block.visible_keys();
  const i64 batch = block.batch, head = block.head, first_row = block.rows.begin;
  float expected[kQueries];  // Each query's gradient of the weights, averaged under the weights.
  for (i64 i = 0; i < rows; ++i) {
    const float *a = g.d_out.at(batch, head, first_row + i),
                *b = g.out.at(batch, head, first_row + i);
    Vec sum{};
    along(depth, [&](i64 j, int n) { sum += load(a + j, n) * load(b + j, n); });
    expected[i] = sum_lanes(sum);
  }
  if (!visible) zero_rows(g.dq, batch, head, block.rows, depth);
  if (!adds) {
    zero_rows(g.dk, batch, block.key_head(), {visible, block.shape.keys}, depth);
    zero_rows(g.dv, batch, block.key_head(), {visible, block.shape.keys}, depth);
  }
  float *scores = block.scores(), *slopes = scores + kQueries * kKeys;
  for (i64 first = 0; first < visible; first += kKeys) {
    const Range keys{first, min(first + kKeys, visible)};
    const Matrix weights = block.against(block.q, block.k, keys, scores);
    const Matrix d_scores = block.against(g.d_out, g.v, keys, slopes);
    for (i64 i = 0; i < rows; ++i) {
      float *row = scores + i * weights.row, *slope = slopes + i * weights.row;
      const float offset = g.logsumexp[block.statistic(i)], mean = expected[i];
      const float scale = block.shape.scale;
      block.by_logits(row, i, keys, [&](i64 j, Vec logits) {
        const Vec weight = exp(logits - offset);
        store(row + j, weight);
        store(slope + j, weight * (load(slope + j) - mean) * scale);
      });
    }
    block.product(keys.size(), depth, rows, weights.transposed(), block.own(g.d_out),
                  g.dv.at(batch, block.key_head(), first), g.dv.row, adds);
    block.product(keys.size(), depth, rows, d_scores.transposed(), block.own(block.q),
                  g.dk.at(batch, block.key_head(), first), g.dk.row, adds);
    block.product(rows, depth, keys.size(), d_scores, block.keyed(block.k, keys),
                  g.dq.at(batch, head, first_row), g.dq.row, first > 0);
  }
}

i64 block_rows(const Attention& shape) {
  return even_piece(shape.queries, shape.causal ? kCausalQueries : kQueries, 8);
}

}  // namespace

void attention_forward(const Team& team, const Attention& shape, HeadsIn q, HeadsIn k, HeadsIn v,
                       HeadsIn mask, HeadsOut out, float* logsumexp) {
  const i64 rows = block_rows(shape), blocks = ceil_div(shape.queries, rows);
  const Range items = team.share(shape.batch * shape.heads * blocks);
  for (i64 item = items.begin; item < items.end; ++item) {
    const i64 head = item / blocks, first = item % blocks * rows;
    attend({team,
            shape,
            q,
            k,
            mask,
            head / shape.heads,
            head % shape.heads,
            {first, min(first + rows, shape.queries)}},
           v, out, logsumexp);
  }
}

// One thread makes the whole of each key head's sums, so their order is fixed.
void attention_backward(const Team& team, const Attention& shape, HeadsIn d_out, HeadsIn q,
                        HeadsIn k, HeadsIn v, HeadsIn mask, HeadsIn out, const float* logsumexp,
                        HeadsOut dq, HeadsOut dk, HeadsOut dv) {
  const Gradients gradients{d_out, v, out, logsumexp, dq, dk, dv};
  const i64 rows = block_rows(shape), group = shape.heads / shape.key_heads;
  const Range items = team.share(shape.batch * shape.key_heads);
  for (i64 head = items.begin * group; head < items.end * group; ++head) {
    for (i64 first = 0; first < max(shape.queries, 1); first += rows) {
      differentiate({team,
                     shape,
                     q,
                     k,
                     mask,
                     head / shape.heads,
                     head % shape.heads,
                     {first, min(first + rows, shape.queries)}},
                    gradients, first > 0 || head % group > 0);
    }
  }
}

}  // namespace abele
