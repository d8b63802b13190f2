#include "tile_loops.h"

void abele::multiply(const Panel& panel) {
  tile_loops::choose_width<kPanelVectors, tile_loops::Plain<false>>(panel);
}

// Only programs with a depthwise convolution compile tile_lanewise.cpp, which then replaces this.
__attribute__((weak)) void abele::multiply_lanewise(const Panel&) { __builtin_trap(); }
