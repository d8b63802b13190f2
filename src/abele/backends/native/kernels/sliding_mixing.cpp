#include "sliding_tiles.h"

namespace abele::sliding {

Functions mixing_functions(Mixing mixing, Pass pass, i64 stride) {
  if (mixing == kExchanged) return choose<kExchanged, 3>(pass, stride);
  return choose<kBroadcast, 3>(pass, stride);
}

}  // namespace abele::sliding
