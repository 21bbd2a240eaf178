// The elementwise engine on the CPU. The Program interface is described in engine.cuh.
#pragma once

#include "common/cpu.h"
#include "common/tile_cpu.h"
#include "common/variant.h"

namespace ditfuse {

// `rows_per_item` is how many rows of output the program writes in one call. It only helps to
// decide how many threads the job deserves.
template <class Program>
void run_elementwise(const Program& program, int64_t rows_per_item = 1) {
  cpu_variant<Program>.count_launch();
  const int64_t tiles = ceil_div(program.width, kShortTile);
  const int64_t elements = std::min<int64_t>(program.width, kShortTile) * rows_per_item;
  parallel_for(program.rows * tiles, elements, [&](int64_t item) {
    const CpuTile<kShortTile> tile(item % tiles * kShortTile, program.width);
    program(tile, program.prepare(tile, static_cast<uint32_t>(item / tiles)));
  });
}

}  // namespace ditfuse
