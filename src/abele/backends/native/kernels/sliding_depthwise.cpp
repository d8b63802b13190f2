#include "sliding_tiles.h"

namespace abele::sliding {

Functions depthwise_functions(Pass pass, i64 kernel, i64 stride) {
  if (kernel == 3) return choose<kOwn, 3>(pass, stride);
  return kernel == 5 ? choose<kOwn, 5>(pass, stride) : choose<kOwn, 7>(pass, stride);
}

}  // namespace abele::sliding
