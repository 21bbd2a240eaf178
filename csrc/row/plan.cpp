#include "row/plan.h"

#include <algorithm>

#include "common/lanes.h"

namespace ditfuse {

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
  // Narrow rows need as many lanes as they can get, or a warp's accesses fall apart into sectors.
  if (row_packs <= kWarp) return with(2);
  // The tiling that leaves the fewest idle slots. The earlier wins a tie, unless its block is so
  // large that few fit on a multiprocessor.
  constexpr int kRoomyLanes = 256;
  RowPlan best{kMaxRowPacks + 1, 1};
  for (const int packs : {3, 2, 4}) {
    const RowPlan plan = with(packs);
    if (plan.lanes > max_lanes(packs)) continue;
    const int saved = best.lanes * best.packs - plan.lanes * plan.packs;
    if (saved > 0 || (saved == 0 && best.lanes > kRoomyLanes && plan.lanes < best.lanes))
      best = plan;
  }
  return best;
}

}  // namespace ditfuse
