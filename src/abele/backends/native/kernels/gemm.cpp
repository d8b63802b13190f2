// Each thread takes a rectangle of the result and copies the operands that it needs for itself,
// unless many need the same b. An element's sum has the same order however the work is cut.
#include "gemm_product.h"

namespace abele {
namespace {

using namespace products;

constexpr i64 kMaxDepth = 512;  // A longer sum is made in several passes.
constexpr i64 kHot = 6 << 10;   // Floats of a result that stay in the L1 cache.
constexpr i64 kMaxWidth = 2048;
constexpr i64 kCopiedRows = 96;  // Of a, at once.

// ---- Panels -------------------------------------------------------------------------------------

// Panels lie one after another, each with its rows adjacent.
void pack_panels(const Gemm& g, const float* b, Range depth, Range columns, float* to) {
  if (const Factor from{b, g.b_packing}; from.packing) {
    const Range terms = from.terms(g, depth);
    return from.packing->panels(
        from.at(terms.begin * g.b_row + columns.begin * g.b_column),
        {terms.size(), columns.size(), g.b_row, g.b_column, kPanel, kPanel * depth.size()}, to);
  }
  b += depth.begin * g.b_row;
  const i64 whole = g.b_column == 1 ? columns.size() / kPanel * kPanel : 0;
  const i64 b_row = g.b_row, size = depth.size();
  // When b runs along its rows, it is read in the longest stretches that it has.
  for (i64 k = 0; whole && k < size; ++k) {
    const float* row = b + k * b_row + columns.begin;
    for (i64 j = 0; j < whole; j += kPanel) {
      prefetch(row + 8 * b_row + j, kPanel);
      ABELE_UNROLL for (i64 x = 0; x < kPanel; x += kLanes)
          store(to + j * size + k * kPanel + x, load(row + j + x));
    }
  }
  for (i64 j = whole; j < columns.size(); j += kPanel) {
    const i64 width = min(kPanel, columns.size() - j);
    pack(b + (columns.begin + j) * g.b_column, b_row, g.b_column, size, width, to + j * size,
         round_up(width, kLanes));
  }
}

// Rows of a that run across memory are gathered into bands of kLanes, which start in different
// sets of the cache.
i64 band_size(i64 depth) { return (depth + 1) * kLanes; }

void pack_bands(const Gemm& g, const float* a, i64 rows, i64 depth, float* to) {
  const i64 column = g.a_column;
  for (i64 k = 0; k < depth; ++k, a += column, to += kLanes) {
    prefetch(a + 12 * column, rows);
    along(rows, [&](i64 i, int n) { store(to + i * (depth + 1), load(a + i, n)); });
  }
}

// Copies some rows of a: into bands, or if they run along memory, `band_size / kLanes` apart.
void pack_rows(const Product& p, Range rows, Range depth, float* to) {
  const Gemm& g = p.g;
  const Factor a{p.a, g.a_packing};
  const Range terms = a.terms(g, depth);
  const i64 first = rows.begin * g.a_row + terms.begin * g.a_column, band = band_size(depth.size());
  if (!a.packing) return pack_bands(g, a.at(first), rows.size(), depth.size(), to);
  if (g.a_row == 1) {
    return a.packing->panels(a.at(first), {terms.size(), rows.size(), g.a_column, 1, kLanes, band}, to);
  }
  for (i64 i = 0; i < rows.size(); ++i) {
    a.packing->line(a.at(first + i * g.a_row), terms.size(), to + i * band / kLanes);
  }
}

// Rows that are far apart evict each other from the caches, and are hard to prefetch.
bool is_scattered(i64 rows, i64 stride) { return stride > 2 * kPanel && rows * stride > 1 << 13; }

bool copies_a(const Gemm& g) {
  return g.a_packing || (g.a_row == 1 && g.k > 32 && is_scattered(g.k, g.a_column));
}

bool copies_b(const Product& p, i64 rows) {
  const Gemm& g = p.g;
  if (g.packed) return false;
  if (g.b_packing || (g.b_column != 1 && g.n > 1)) return true;
  return rows > 18 && (is_scattered(g.k, g.b_row) || (g.b_row % kLanes && rows > 48));
}

// Some of the terms of some of the result.
struct Pass {
  Block area;
  Range depth;
  bool is_new_a;  // No earlier pass had these rows and terms.
  bool reuses;    // Each strip of rows is finished at once, and so goes to the top of `area`.

  Range columns() const { return {area.column, area.column + area.columns}; }
};

Region part_of_b(const Product& p, const Pass& pass) {
  const Gemm& g = p.g;
  const Range depth = pass.depth, columns = pass.columns();
  if (g.packed) {
    return {p.b + columns.begin * g.k + depth.begin * kPanel, ceil_div(columns.size(), kPanel),
            depth.size() * kPanel, g.k * kPanel};
  }
  const Factor b{p.b, g.b_packing};
  const Range terms = b.terms(g, depth);
  const i64 first = terms.begin * g.b_row + columns.begin * g.b_column;
  if (g.b_column == 1) return b.stretches(first, terms.size(), columns.size(), g.b_row);
  return b.stretches(first, g.b_row == 1 ? columns.size() : 0, terms.size(), g.b_column);
}

Region part_of_a(const Product& p, const Pass& pass, Range rows) {
  const Gemm& g = p.g;
  const Factor a{p.a, g.a_packing};
  const Range terms = a.terms(g, pass.depth);
  const i64 first = (pass.area.row + rows.begin) * g.a_row + terms.begin * g.a_column;
  const i64 count = min(rows.end, pass.area.rows) - rows.begin;
  if (g.a_row == 1) return a.stretches(first, terms.size(), count, g.a_column);
  return a.stretches(first, g.a_column == 1 ? count : 0, terms.size(), g.a_row);
}

// Whether a matrix of `size` floats is far enough away to repay fetching, which slows a thin
// product more.
bool is_far(const Gemm& g, i64 size) { return size >= (min(g.k, g.n) >= 64 ? 1 << 17 : 1 << 20); }

// What to fetch during the products of `strip`: its share of the next pass's b, and of matrices too
// large for the cache, what its epilogue touches and what the rows after it need.
void plan_fetches(const Product& p, const Pass& pass, Range strip, const Pass& next,
                  Lookahead& ahead) {
  const Gemm& g = p.g;
  const Block& area = pass.area;
  if (pass.depth.end == g.k && is_far(g, g.m * g.n)) {
    const i64 top = p.batch * g.m + area.row;
    ahead.add(p.epilogue, {top + strip.begin, top + strip.end}, pass.columns(), g.n, p.c);
  }
  if (is_far(g, g.m * g.k)) {
    const i64 step = copies_a(g) ? kCopiedRows : strip.size();
    const i64 first = copies_a(g) ? strip.begin / step * step : strip.begin;
    const i64 last = min(first + step, area.rows);
    const Pass& user = last < area.rows ? pass : next;
    const i64 from = last < area.rows ? last : 0;
    if (user.area.rows && (user.is_new_a || !copies_a(g))) {
      const Range part{strip.begin - first, min(strip.end, last) - first};
      ahead.add(part_of_a(p, user, {from, from + step}).portion(part, last - first));
    }
  }
  if (p.c && is_far(g, g.m * g.n)) {
    const i64 rows = min(strip.size(), area.rows - strip.end);
    ahead.add({area.data + strip.end * area.stride, rows, area.columns, area.stride});
  }
  // Few rows use b as fast as it could be fetched, so the processor's own guesses are enough.
  const bool streams = pass.area.rows <= 32 && !copies_b(p, pass.area.rows);
  if (next.area.rows && !streams) ahead.add(part_of_b(p, next).portion(strip, pass.area.rows));
}

// Runs `panel`, which describes a strip's rows of a, across the columns of `to`.
void run_strip(const Product& p, Panel& panel, const Block& to, Range depth, bool own_b) {
  const Gemm& g = p.g;
  panel.rows = to.rows, panel.depth = depth.size(), panel.c_rows = {to.stride};
  panel.accumulate = g.accumulate || depth.begin > 0;
  for (i64 j = 0; j < to.columns; j += kPanel) {
    const i64 column = to.column + j;
    panel.columns = min(kPanel, to.columns - j);
    panel.b_step = g.packed || own_b ? round_up(panel.columns, kLanes) : g.b_row;
    panel.b = own_b      ? p.packed_b() + j * depth.size()
              : g.packed ? p.b + column * g.k + depth.begin * panel.b_step
                         : p.b + depth.begin * g.b_row + column;
    panel.c = to.data + j;
    panel.bias = p.bias ? p.bias + column : nullptr;
    is_paired(g) ? g.b_packing->multiply(panel) : multiply(panel);
  }
  if (depth.end == g.k) p.finish(to);
}

void run_pass(const Product& p, const Pass& pass, const Pass& next) {
  const Gemm& g = p.g;
  const Block& area = pass.area;
  const i64 depth = pass.depth.size(), band = band_size(depth);
  const bool own_a = copies_a(g), own_b = copies_b(p, area.rows);
  if (own_b) pack_panels(g, p.b, pass.depth, pass.columns(), p.packed_b());
  const float* a = p.a + area.row * g.a_row + pass.depth.begin * g.a_column;
  const i64 height = area.columns * kRowGrain <= kHot ? kRowGrain : kRowGrain / 2;
  i64 copied = pass.is_new_a ? 0 : area.rows, offsets[kRowGrain + 4];
  Panel panel{};
  for (i64 i = 0, rows; i < area.rows; i += rows) {
    rows = area.rows - i <= height + 4 ? area.rows - i : height;
    for (; own_a && copied < i + rows; copied += kCopiedRows) {
      pack_rows(p, {area.row + copied, area.row + min(copied + kCopiedRows, area.rows)}, pass.depth,
                p.packed_a() + copied / kLanes * band);
    }
    if (own_a && g.a_row == 1) {
      for (i64 y = 0; y < rows; ++y) offsets[y] = (i + y) / kLanes * band + (i + y) % kLanes;
      panel.a = p.packed_a(), panel.a_rows.offsets = offsets, panel.a_step = kLanes;
    } else if (own_a) {
      panel.a_rows.stride = band / kLanes, panel.a_step = 1;
      panel.a = p.packed_a() + i * panel.a_rows.stride;
    } else {
      panel.a = a + i * g.a_row, panel.a_rows.stride = g.a_row, panel.a_step = g.a_column;
    }
    Lookahead ahead;
    plan_fetches(p, pass, {i, i + rows}, next, ahead);
    panel.ahead = ahead.over(rows * area.columns * depth);
    float* data = area.data + (pass.reuses ? 0 : i * area.stride);
    run_strip(p, panel, {p.batch, area.row + i, rows, area.column, area.columns, data, area.stride},
              pass.depth, own_b);
  }
}

// A few rows times a large matrix wait for memory, which is quickest when read along a few rows.
bool streams_b(const Gemm& g) {
  return !g.packed && g.b_column == 1 && g.m <= 4 && g.n > 2 * kPanel && g.k * g.n >= 1 << 19;
}

// One row, as `by_panels` would sum it, but along whole rows of b.
void by_streams(const Product& p, Range columns) {
  constexpr int kStreams = kRegisters / 2;
  const Gemm& g = p.g;
  const i64 width = even_piece(columns.size(), 2 * kMaxWidth, kLanes), b_row = g.b_row;
  for (i64 first = columns.begin; first < columns.end; first += width) {
    const Block to = p.block(0, 1, first, min(width, columns.end - first));
    const float* start = g.accumulate ? to.data : p.bias ? p.bias + first : nullptr;
    const auto add = [&](i64 k, i64 terms) __attribute__((always_inline)) {
      Vec factors[kStreams] = {};
      ABELE_UNROLL for (int i = 0; i < terms; ++i) factors[i] = splat(p.a[(k + i) * g.a_column]);
      along(to.columns, [&](i64 j, int n) __attribute__((always_inline)) {
        Vec sum = start ? load(start + j, n) : Vec{};
        const float* b = p.b + k * b_row + first + j;
        ABELE_UNROLL for (int i = 0; i < terms; ++i, advance(b, b_row)) {
          sum = fma(factors[i], load(b, n), sum);
        }
        store(to.data + j, sum, n);
      });
      start = to.data;
    };
    i64 k = 0;
    for (; k + kStreams <= g.k; k += kStreams) add(k, kStreams);
    for (; k < g.k; ++k) add(k, 1);
    p.finish(to);
  }
}

// The most terms in a pass. Rows of a that run across memory take more of the L2 cache's bandwidth,
// so with them a panel of b should stay in the L1 cache. A small weight's gradient uses its operands
// too little to hide the wait for them, and in short passes all but the first's are fetched early.
i64 deepest(const Product& p) {
  constexpr i64 kHotDepth = (8 << 10) / kPanel;
  const bool is_small = p.g.a_row == 1 && p.g.n >= kPanel && p.g.m * p.g.n <= kHeld / 2;
  if (is_small && p.g.m > 32 && p.g.k > 256) return 64;
  const bool across = p.g.a_row == 1 && p.g.a_column > 1;
  if (across && kHotDepth < kMaxDepth) return p.g.k <= 2 * kHotDepth ? p.g.k : kHotDepth;
  return !p.c && p.g.k <= 2 * kMaxDepth ? p.g.k : kMaxDepth;
}

void by_panels(const Product& p, Range rows, Range columns) {
  const bool streams = !is_paired(p.g) && streams_b(p.g);
  if (streams && p.g.m == 1 && !p.g.b_packing) return by_streams(p, columns);
  const i64 k = p.g.k, depth = even_piece(k, streams ? 16 : deepest(p), kLanes);
  // Without memory for the result, only so much of it can wait for the next terms.
  const bool waits = !p.c && depth < k;
  const i64 widest = streams ? kMaxWidth : 256;
  const i64 span = even_piece(columns.size(), waits ? widest : columns.size(), kPanel);
  const i64 width = even_piece(span, min(kMaxWidth, kPackedB / depth / kPanel * kPanel), kPanel);
  i64 height = rows.size();
  if (copies_a(p.g)) height = even_piece(height, kPackedA / band_size(depth) * kLanes, 48);
  if (waits) height = even_piece(height, kHeld / round_up(span, kLanes), 16);
  Pass pass{};  // Runs once the next is known.
  for (i64 j = columns.begin; j < columns.end; j += span) {
    for (i64 i = rows.begin; i < rows.end; i += height) {
      const Block all = p.block(i, min(height, rows.end - i), j, min(span, columns.end - j));
      for (i64 done = 0; done < max(k, 1); done += depth) {
        for (i64 x = 0; x < all.columns; x += width) {
          const i64 size = min(width, all.columns - x);
          const bool reuses = !p.c && !waits;
          const Pass next{reuses
                              ? p.block(i, all.rows, j + x, size)
                              : Block{p.batch, i, all.rows, j + x, size, all.data + x, all.stride},
                          {done, min(done + depth, k)},
                          x == 0,
                          reuses};
          if (pass.area.rows) run_pass(p, pass, next);
          pass = next;
        }
      }
    }
  }
  run_pass(p, pass, {});
}

// ---- Sharing the work ---------------------------------------------------------------------------

i64 column_grain(const Gemm& g) { return g.packed ? kPanel : kLanes; }

// How many ways to cut the rows, when one matrix is cut into `parts` rectangles. A thread pays for
// its products, and for fetching its rows of a and columns of b. Cutting rows also leaves a result
// where the loops around the product want it.
i64 row_cuts(const Gemm& g, i64 parts) {
  return cheapest_divisor(parts, [&](i64 cuts) {
    const i64 rows = split(g.m, cuts, 0, 2).size();
    const i64 columns = round_up(split(g.n, parts / cuts, 0, column_grain(g)).size(), kLanes);
    return g.k * (rows * columns + 32 * (rows + columns)) +
           (cuts < parts ? 32 * rows * columns : 0);
  });
}

i64 packed_matrix(const Gemm& g) { return g.k * round_up(g.n, kLanes); }

// Whether many threads would each copy the same columns of b.
bool pools_b(const Team& team, const Product& p) {
  Gemm g = p.g;
  if (g.batch > 1 || g.packed || prefers_dots(g)) return false;
  const i64 cuts = row_cuts(g, team.size), rows = g.m / cuts;
  if (streams_b(g) || !copies_b(p, rows)) return false;
  g.packed = true;
  return team.should_pool(packed_matrix(g), min(cuts, row_cuts(g, team.size)), rows);
}

// `gemm_pack` for one matrix, in pieces small enough for a large team to share evenly.
void pack_together(const Team& team, const Gemm& g, const float* b, float* packed) {
  constexpr i64 kDepth = 64;
  const i64 pieces = ceil_div(g.k, kDepth);
  const Range items = team.share(ceil_div(g.n, kPanel) * pieces);
  for (i64 item = items.begin; item < items.end; ++item) {
    const i64 j = item / pieces * kPanel, k = item % pieces * kDepth, width = min(kPanel, g.n - j);
    pack_panels(g, b, {k, min(k + kDepth, g.k)}, {j, j + width},
                packed + j * g.k + k * round_up(width, kLanes));
  }
}

}  // namespace

void gemm(const Team& team, const Gemm& g, const float* a, const float* b, const float* bias,
          float* c, const Epilogue& epilogue) {
  if (team.pool && team.size >= kLeastCopies &&
      pools_b(team, {g, 0, a, b, bias, c, epilogue, nullptr})) {
    Gemm shape = g;
    shape.packed = true;
    return team.pooling([&](float* to) { pack_together(team, g, b, to); },
                        [&](float* all) { gemm(team, shape, a, all, bias, c, epilogue); });
  }
  i64 parts = 1;
  if (team.size > 1 && g.batch < 8 * team.size) {
    while (g.batch * parts % team.size) ++parts;
  }
  const i64 cuts = parts == 1 || team.by_rows ? parts : row_cuts(g, parts);
  const i64 b_batch = g.packed && g.b_batch ? packed_matrix(g) : g.b_batch;
  const Range items = team.share(g.batch * parts);
  for (i64 item = items.begin; item < items.end; ++item) {
    i64 batch = item;
    Range rows{0, g.m}, columns{0, g.n};
    if (parts > 1) {
      batch = item / parts;
      rows = split(g.m, cuts, item % parts / (parts / cuts), team.by_rows ? 1 : 2);
      columns = split(g.n, parts / cuts, item % (parts / cuts), column_grain(g));
    }
    if (!rows.size() || !columns.size()) continue;
    const Product product{g,
                          batch,
                          Factor{a, g.a_packing}.at(batch * g.a_batch),
                          Factor{b, g.packed ? nullptr : g.b_packing}.at(batch * b_batch),
                          bias,
                          c ? c + batch * g.c_batch : nullptr,
                          epilogue,
                          team.scratch};
    prefers_dots(g) ? by_dots(product, rows, columns) : by_panels(product, rows, columns);
  }
}

void gemm_pack(const Team& team, const Gemm& g, const float* b, float* packed) {
  const Range columns = team.share(g.n, kPanel);
  for (i64 batch = 0; batch < (g.b_batch ? g.batch : 1); ++batch) {
    pack_panels(g, Factor{b, g.b_packing}.at(batch * g.b_batch), {0, g.k}, columns,
                packed + batch * packed_matrix(g) + columns.begin * g.k);
  }
}

}  // namespace abele
