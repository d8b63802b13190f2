// The time loop of a recurrent layer. abele/ops/recurrent.py has the equations and the layouts.
#include "gemm.h"
#include "simd.h"

namespace abele {
namespace {

using namespace simd;

constexpr i64 kPrivateWeights = 1 << 17;  // The most that each thread keeps a copy of.
static_assert(kGemmScratch + 5 * kPrivateWeights / 4 <= kThreadScratch);

// One vector of hidden units of one sequence, in a tensor whose parts are `stride` apart.
template <class Element>
struct Parts {
  Element* data;
  i64 stride;
  int count;
  ABELE_INLINE Vec operator[](int part) const { return load(data + part * stride, count); }
  ABELE_INLINE void set(int part, Vec v) const { store(data + part * stride, v, count); }
};
using In = Parts<const float>;
using Out = Parts<float>;

// A thread's sequences and hidden units. Threads that share out the units each keep only their
// part of the weight in cache, but must meet at every step.
struct Share {
  i64 hidden, products, saved, carried;  // The last three count parts of `hidden` floats.
  bool by_units;
  Range rows, units;

  Share(const Team& team, const Recurrence& r)
      : hidden(r.hidden),
        products(r.cell == kLstm  ? 4
                 : r.cell == kGru ? 3
                                  : 1),
        saved(products == 1 ? 1 : 4),
        carried(r.cell == kLstm ? 2 : 1) {
    by_units = products * hidden * hidden > kPrivateWeights;
    rows = by_units ? Range{0, r.batch} : team.share(r.batch);
    units = by_units ? team.share(hidden, kLanes) : Range{0, hidden};
  }

  // Makes `shape` use a packed copy of this thread's part of the weight.
  const float* pack(const Team& team, Gemm& shape, const float* weight, float* shared) const {
    float* packed = by_units ? shared + products * hidden * units.begin
                             : team.scratch + kGemmScratch;
    gemm_pack(team.alone(), shape, weight, packed);
    shape.packed = true;
    return packed;
  }

  template <class Visit>
  ABELE_INLINE void each(Visit visit) const {
    const Range all = units;
    for (i64 row = rows.begin, end = rows.end; row < end; ++row) {
      along(all.size(),
            [&](i64 j, int n) __attribute__((always_inline)) { visit(row, all.begin + j, n); });
    }
  }
};

// A step is made in stages, because the processor overlaps only short chains of work. This one
// turns the products of the previous hidden state into the gates that depend on no other.
template <class Activation>
ABELE_INLINE void activate(const Share& s, int part, const float* inputs, const float* bias,
                           float* gates, Activation activation) {
  const i64 hidden = s.hidden, input_row = s.products * hidden, gate_row = s.saved * hidden;
  s.each([=](i64 row, i64 j, int n) {
    const i64 unit = part * hidden + j;
    float* gate = gates + row * gate_row + unit;
    const Vec product = bias ? load(gate, n) + load(bias + unit, n) : load(gate, n);
    store(gate, activation(load(inputs + row * input_row + unit, n) + product), n);
  });
}

void activate_gates(int cell, const Share& s, const float* inputs, const float* bias,
                    float* gates) {
  for (int part = 0; part < (cell == kGru ? 2 : s.products); ++part) {
    if (cell == kRelu) {
      activate(s, part, inputs, bias, gates, [](Vec x) { return maximum(x, Vec{}); });
    } else if (cell == kTanh || part == 2) {
      activate(s, part, inputs, bias, gates, [](Vec x) { return tanh(x); });
    } else {
      activate(s, part, inputs, bias, gates, [](Vec x) { return sigmoid(x); });
    }
  }
}

ABELE_INLINE void step_forward(int cell, In input, In bias, In before, Out gate, Out after) {
  if (cell == kLstm) {
    const Vec c = gate[1] * before[1] + gate[0] * gate[2];
    after.set(0, gate[3] * tanh(c)), after.set(1, c);
  } else if (cell == kGru) {
    const Vec recalled = bias.data ? gate[2] + bias[2] : gate[2];
    const Vec n = tanh(input[2] + gate[0] * recalled);
    gate.set(2, recalled), gate.set(3, n);
    after.set(0, n + gate[1] * (before[0] - n));
  } else {
    after.set(0, gate[0]);
  }
}

// `carry` goes from the gradient of `after` to that of `before`, less what the products add.
ABELE_INLINE void step_back(int cell, In d_hidden, In gate, In before, In after, Out d_gate,
                            Out carry) {
  const Vec dh = d_hidden[0] + carry[0];
  if (cell == kLstm) {
    const Vec i = gate[0], f = gate[1], g = gate[2], o = gate[3], squashed = tanh(after[1]);
    const Vec dc = carry[1] + dh * o * (1.0f - squashed * squashed);
    d_gate.set(0, dc * g * i * (1.0f - i));
    d_gate.set(1, dc * before[1] * f * (1.0f - f));
    d_gate.set(2, dc * i * (1.0f - g * g));
    d_gate.set(3, dh * squashed * o * (1.0f - o));
    carry.set(1, dc * f);
  } else if (cell == kGru) {
    const Vec r = gate[0], z = gate[1], n = gate[3], dn = dh * (1.0f - z) * (1.0f - n * n);
    d_gate.set(0, dn * gate[2] * r * (1.0f - r));
    d_gate.set(1, dh * (before[0] - n) * z * (1.0f - z));
    d_gate.set(2, dn * r), d_gate.set(3, dn);
    carry.set(0, dh * z);
  } else {
    const Vec h = gate[0];
    d_gate.set(0, cell == kTanh ? dh * (1.0f - h * h) : h <= 0.0f ? Vec{} : dh);
  }
}

void copy_state(const Share& s, const float* from, i64 from_part, float* to, i64 to_part) {
  for (i64 part = 0; part < s.carried; ++part) {
    s.each([&](i64 row, i64 j, int n) {
      const i64 at = row * s.hidden + j;
      store(to + part * to_part + at, load(from + part * from_part + at, n), n);
    });
  }
}

}  // namespace

void recurrent_forward(const Team& team, const Recurrence& r, const float* inputs,
                       const float* initial, const float* weight, const float* bias, float* states,
                       float* gates, float* shared) {
  const Share s(team, r);
  const i64 h = r.hidden, state = r.batch * h, history = (r.steps + 1) * state,
             width = s.saved * h;
  Gemm shape{s.products, s.rows.size(), s.units.size(), h, 0, h, 1, h * h, 1, h, h, width};
  weight = s.pack(team, shape, weight + s.units.begin * h, shared);
  copy_state(s, initial, state, states, history);
  for (i64 t = 0; t < r.steps; ++t) {
    if (s.by_units) team.barrier();
    gemm(team.alone(), shape, states + s.rows.begin * h, weight, nullptr,
         gates + s.rows.begin * width + s.units.begin);
    activate_gates(r.cell, s, inputs, bias, gates);
    s.each([&](i64 row, i64 j, int n) {
      float* before = states + row * h + j;
      step_forward(r.cell, {inputs + row * s.products * h + j, h, n},
                   {bias ? bias + j : nullptr, h, n}, {before, history, n},
                   {gates + row * width + j, h, n}, {before + state, history, n});
    });
    inputs += s.products * state, gates += s.saved * state, states += state;
  }
}

void recurrent_backward(const Team& team, const Recurrence& r, const float* d_hidden,
                        const float* d_final, const float* states, const float* gates,
                        const float* weight, float* d_gates, float* d_initial, float* shared) {
  const Share s(team, r);
  const i64 h = r.hidden, state = r.batch * h, history = (r.steps + 1) * state,
             width = s.saved * h;
  Gemm shape{1, s.rows.size(), s.units.size(), s.products * h, 0, width, 1, 0, h, 1, 0, h};
  shape.accumulate = r.cell == kGru;
  weight = s.pack(team, shape, weight + s.units.begin, shared);
  copy_state(s, d_final, state, d_initial, state);
  for (i64 t = r.steps - 1; t >= 0; --t) {
    s.each([&](i64 row, i64 j, int n) {
      const i64 unit = t * state + row * h + j, gate = (t * r.batch + row) * width + j;
      step_back(r.cell, {d_hidden + unit, 0, n}, {gates + gate, h, n}, {states + unit, history, n},
                {states + unit + state, history, n}, {d_gates + gate, h, n},
                {d_initial + row * h + j, state, n});
    });
    if (s.by_units) team.barrier();
    gemm(team.alone(), shape, d_gates + (t * r.batch + s.rows.begin) * width, weight, nullptr,
         d_initial + s.rows.begin * h + s.units.begin);
  }
}

}  // namespace abele
