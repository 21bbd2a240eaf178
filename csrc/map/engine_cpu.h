// Ops with no reduction, on the CPU.
#pragma once

#include "common/cpu.h"
#include "common/tile_cpu.h"
#include "common/variant.h"

namespace ditfuse {

// `rows_per_item` is for programs that do several rows of work in one call.
template <class Program>
void run_map(const Program& program, int64_t rows_per_item = 1) {
  cpu_variant<Program>.count_launch();
  const int64_t tiles = ceil_div(program.width, kShortTile);
  const int64_t elements = std::min<int64_t>(program.width, kShortTile) * rows_per_item;
  parallel_for(program.rows * tiles, elements, [&](int64_t item) {
    const CpuTile<kShortTile> tile(item % tiles * kShortTile, program.width);
    program(tile, program.prepare(tile, static_cast<uint32_t>(item / tiles)));
  });
}

}  // namespace ditfuse
