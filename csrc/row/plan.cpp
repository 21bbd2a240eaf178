#include "row/plan.h"

#include <algorithm>

#include "common/lanes.h"

namespace ditfuse {

int tune[16];  // TUNE

RowPlan plan_row(int64_t width, int element_size, bool packable) {
  const int64_t per_pack = kPackBytes / element_size;
  const int64_t row_packs = width / per_pack;
  if (!packable || width % per_pack != 0 || row_packs > kMaxRowPacks) {
    const int64_t lanes = round_lanes(ceil_div(width, kStridedElements));
    return {static_cast<int>(std::min<int64_t>(lanes, kMaxStridedLanes)), 0};
  }
  const auto with = [&](int packs) {
    return RowPlan{static_cast<int>(round_lanes(ceil_div(row_packs, packs))), packs};
  };
  if (tune[0] && with(tune[0]).lanes <= max_lanes(tune[0])) return with(tune[0]);  // TUNE
  // Narrow rows need as many lanes as they can get, or a warp's accesses fall apart into sectors.
  if (row_packs <= kWarp) return with(2);
  // The tiling that leaves the fewest idle slots; the earlier wins a tie.
  RowPlan best{kMaxRowPacks + 1, 1};
  for (const int packs : {3, 4, 2}) {
    const RowPlan plan = with(packs);
    if (plan.lanes > max_lanes(packs)) continue;
    if (plan.lanes * plan.packs < best.lanes * best.packs) best = plan;
  }
  return best;
}

}  // namespace ditfuse
