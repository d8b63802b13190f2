// Calls the kernels from Python. Every function takes the same arguments, which conftest.py fills.
#include <pthread.h>

#include "kernels.h"

using namespace abele;

namespace {

struct Call {
  const i64* sizes;
  float* const* tensors;
  float *scratch, *pool;
  i64 threads;
};

template <class Body>
void run(const Call& call, Body body) {
  struct Member {
    Body* body;
    Team team;
    pthread_t thread;
  } members[call.threads];
  const auto work = [](void* member) -> void* {
    (*((Member*)member)->body)(((Member*)member)->team);
    return nullptr;
  };
  Barrier barrier;
  for (int rank = 0; rank < call.threads; ++rank) {
    float* const scratch = call.scratch + rank * kThreadScratch;
    members[rank] = {&body, {rank, int(call.threads), &barrier, scratch, call.pool}};
    pthread_create(&members[rank].thread, nullptr, work, members + rank);
  }
  for (Member& member : members) pthread_join(member.thread, nullptr);
}

// An epilogue that adds each block to a dense matrix, so that a block seen twice shows.
struct Collector {
  float* total;
  i64 rows, columns;

  Epilogue epilogue() { return total ? Epilogue{add, this} : Epilogue{}; }

  static void add(void* context, const Block& block) {
    const Collector& self = *static_cast<Collector*>(context);
    for (i64 i = 0; i < block.rows; ++i) {
      float* to = self.total + (block.batch * self.rows + block.row + i) * self.columns +
                  block.column;
      for (i64 j = 0; j < block.columns; ++j) to[j] += block.data[i * block.stride + j];
    }
  }
};

Gemm gemm_shape(const i64* s) {
  return {s[0], s[1], s[2], s[3],  s[4],  s[5],    s[6],
          s[7], s[8], s[9], s[10], s[11], !!s[12], !!s[13]};
}

Conv conv_shape(const i64* s) {
  return {s[0],
          s[1],
          s[2],
          s[3],
          {s[4], s[5], s[6], s[7], s[8], s[9]},
          {s[10], s[11], s[12], s[13], s[14], s[15]},
          !!s[16]};
}

Attention attention_shape(const i64* s) {
  return {s[0], s[1], s[2], s[3], s[4], s[5], s[6] / 1024.0f, !!s[7]};
}

template <class Element = const float>
Heads<Element> heads(const Call& call, int index) {
  const i64* strides = call.sizes + 8 + 3 * index;
  return {call.tensors[index], strides[0], strides[1], strides[2]};
}

Recurrence recurrence(const i64* s) { return {int(s[0]), s[1], s[2], s[3]}; }

}  // namespace

#define KERNEL(name, ...)                                          \
  extern "C" void call_##name(const Call& call) {                  \
    const i64* s = call.sizes;                                     \
    float* const* t = call.tensors;                                \
    run(call, [&](const Team& team) { name(team, __VA_ARGS__); }); \
  }

KERNEL(gemm, gemm_shape(s), t[0], t[1], t[2], t[3], Collector{t[4], s[1], s[2]}.epilogue())
KERNEL(gemm_pack, gemm_shape(s), t[0], t[1])
KERNEL(conv_forward, conv_shape(s), t[0], t[1], t[2], t[3], Collector{t[4], 0, s[2]}.epilogue())
KERNEL(conv_pack, conv_shape(s), t[0], t[1])
KERNEL(conv_input_grad, conv_shape(s), t[0], t[1], t[2], t[3], Collector{t[4], 0, s[1]}.epilogue())
KERNEL(conv_weight_grad, conv_shape(s), t[0], t[1], t[2], t[3],
       Collector{t[4], 0, s[1] / s[3] * s[6] * s[12]}.epilogue())
KERNEL(slide_pack, {conv_shape(s), !!s[17]}, t[0], t[1])
KERNEL(slide, {conv_shape(s), !!s[17]}, t[0], t[1], t[2], t[3],
       Collector{t[4], 0, s[17] ? s[1] : s[2]}.epilogue())
KERNEL(conv_weight_parts, conv_shape(s), s[17], t[0], t[1], t[2])
KERNEL(slide_weight_parts, conv_shape(s), s[17], t[0], t[1], t[2])
KERNEL(slide_weight_grad, conv_shape(s), s[17], t[0], t[1],
       Collector{t[2], 0, s[1] / s[3] * s[6] * s[12]}.epilogue())
KERNEL(winograd_pack, {conv_shape(s), s[17], !!s[18]}, t[0], t[1])
KERNEL(winograd, {conv_shape(s), s[17], !!s[18]}, t[0], t[1], t[2], t[3],
       Collector{t[4], 0, s[s[18] ? 1 : 2]}.epilogue())
KERNEL(winograd_unpacked, {conv_shape(s), s[17], !!s[18]}, t[0], t[1], t[2], t[3],
       Collector{t[4], 0, s[s[18] ? 1 : 2]}.epilogue())
KERNEL(winograd_weight_grad, {conv_shape(s), s[17], false}, t[0], t[1], t[2], t[3],
       Collector{t[4], 0, 9 * s[1]}.epilogue())
KERNEL(attention_forward, attention_shape(s), heads(call, 0), heads(call, 1), heads(call, 2),
       heads(call, 3), heads<float>(call, 4), t[5])
KERNEL(attention_backward, attention_shape(s), heads(call, 0), heads(call, 1), heads(call, 2),
       heads(call, 3), heads(call, 4), heads(call, 5), t[9], heads<float>(call, 6),
       heads<float>(call, 7), heads<float>(call, 8))
KERNEL(recurrent_forward, recurrence(s), t[0], t[1], t[2], t[3], t[4], t[5], t[6])
KERNEL(recurrent_backward, recurrence(s), t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7])
