#include "tile_loops.h"

void abele::multiply(const Panel& panel) {
  tile_loops::choose_width<kPanelVectors, tile_loops::Plain<false>>(panel);
}
