#include "tile_loops.h"

void abele::multiply_lanewise(const Panel& panel) {
  tile_loops::choose_width<kPanelVectors, tile_loops::Plain<true>>(panel);
}
