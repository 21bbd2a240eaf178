#include "row/plan.h"

#include <algorithm>

#include "common/lanes.h"

namespace ditfuse {

RowPlan plan_loop(int64_t width) {
  const int64_t lanes = round_lanes(ceil_div(width, kLoopingElements));
  return {static_cast<int>(std::min<int64_t>(lanes, kMaxLoopingLanes)), 0};
}

static RowPlan plan_dense(int64_t width) {
  if (width > kMaxStashedWidth) return plan_loop(width);
  if (width > kMaxDenseLanes * kDenseElements) {
    constexpr int kSteps = 4;  // along a stashed row
    const int64_t lanes = round_lanes(ceil_div(width, kSteps * kDenseElements));
    return {static_cast<int>(std::min<int64_t>(lanes, kMaxStashingLanes)), 0, kWarp,
            kDenseElements};
  }
  // Whole warps touch the fewest cache lines, but would leave most of a narrow row's slots idle.
  const int group = 2 * width > kWarp * kDenseElements ? kWarp : kNarrowGroup;
  const auto with = [&](int elements) {
    const int64_t groups = ceil_div(width, group * elements);
    return RowPlan{static_cast<int>(round_lanes(groups * group)), 0, group, elements};
  };
  // Idle slots cost instructions, as further lanes do.
  const RowPlan most = with(kDenseElements), fewer = with(kFewerDenseElements);
  return fewer.lanes == most.lanes ? fewer : most;
}

RowPlan plan_row(int64_t width, int element_size, bool packable, bool dense) {
  const int per_pack = kPackBytes / element_size;
  const int64_t row_packs = width / per_pack;
  if (!packable || width % per_pack != 0 || width > kMaxPackedWidth) {
    return dense ? plan_dense(width) : plan_loop(width);
  }
  const auto with = [&](int packs) {
    return RowPlan{static_cast<int>(round_lanes(ceil_div(row_packs, packs))), packs};
  };
  // Narrow rows need as many lanes as they can get, or a warp's accesses fall apart into sectors.
  if (row_packs <= kWarp) return with(2);
  // The tiling that leaves the fewest idle slots. The earlier wins a tie if its block is roomy.
  RowPlan best{kMaxPackedWidth, 1};
  for (const int packs : {3, 2, 4}) {
    const RowPlan plan = with(packs);
    if (plan.lanes > max_lanes(packs, packs * per_pack)) continue;
    const int saved = best.lanes * best.packs - plan.lanes * plan.packs;
    if (saved > 0 || (saved == 0 && best.lanes > kRoomyLanes && plan.lanes < best.lanes))
      best = plan;
  }
  return best;
}

}  // namespace ditfuse
