#include "common/cpu.h"
#include "common/tile_cpu.h"
#include "common/variant.h"
#include "engines/backward/reduce_partials.h"

namespace ditfuse {

void run_cpu(const ReducePartials& reduce, int64_t partial_rows) {
  if (reduce.count == 0) return;
  cpu_variant<ReducePartials>.count_launch();
  for (int t = 0; t < reduce.count; ++t) {
    const ReducePartials::Output& output = reduce.outputs[t];
    const int64_t run = partial_rows / output.rows;
    const int64_t tiles = ceil_div(output.columns, kShortTile);
    parallel_for(output.rows * tiles, run * kShortTile, [&](int64_t number) {
      const auto row = static_cast<uint32_t>(number / tiles);
      const CpuTile<kShortTile> tile(number % tiles * kShortTile, output.columns);
      CpuTile<kShortTile>::Values sum = {};
      for (int64_t item = row * run; item < (row + 1) * run; ++item) {
        const auto partial = tile.load(output.partials.row(static_cast<uint32_t>(item)));
        tile.each([&](int i) { sum[i] += partial[i]; });
      }
      tile.store(output.gradient.row(row), sum);
    });
  }
}

}  // namespace ditfuse
