#include "backward/totals.h"
#include "common/cpu.h"
#include "common/tile_cpu.h"
#include "common/variant.h"

namespace ditfuse {

void add_up_cpu(const Totals& totals, int64_t items) {
  if (totals.count == 0) return;
  cpu_variant<Totals>.count_launch();
  for (int t = 0; t < totals.count; ++t) {
    const Total& total = totals.totals[t];
    const int64_t run = items / total.rows;
    const int64_t tiles = ceil_div(total.columns, kShortTile);
    parallel_for(total.rows * tiles, run * kShortTile, [&](int64_t number) {
      const auto row = static_cast<uint32_t>(number / tiles);
      const CpuTile<kShortTile> tile(number % tiles * kShortTile, total.columns);
      CpuTile<kShortTile>::Values sum = {};
      for (int64_t item = row * run; item < (row + 1) * run; ++item) {
        const auto partial = tile.fetch(total.partials.row(static_cast<uint32_t>(item)));
        tile.each([&](int i) { sum[i] += partial[i]; });
      }
      tile.store(total.gradient.row(row), sum);
    });
  }
}

}  // namespace ditfuse
