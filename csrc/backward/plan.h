// The thread layout for a backward pass, which holds about twice what a forward does.
#pragma once

#include <algorithm>

#include "common/lanes.h"
#include "row/plan.h"

namespace ditfuse {

inline constexpr int kMaxWalkLanes = 512;

inline RowPlan plan_walk(int64_t width, int element_size, bool packable) {
  const int64_t per_pack = kPackBytes / element_size;
  const int64_t row_packs = width / per_pack;
  if (!packable || width % per_pack != 0 || row_packs > 3 * kMaxWalkLanes) {
    return plan_loop(width);
  }
  const auto two = static_cast<int>(round_lanes(ceil_div(row_packs, 2)));
  const auto three = static_cast<int>(round_lanes(ceil_div(row_packs, 3)));
  // A row costs a thread about as much as two vectors do, so three win even with some lanes idle.
  const bool two_cost_less = 4 * two < 5 * three;
  if (row_packs <= kWarp || two_cost_less) return {two, 2};
  return {three, 3};
}

// Teams that share a block write fewer partial sums. A multiprocessor has registers for
// kMaxWalkLanes threads, best in two blocks.
constexpr int teams_per_block(int lanes) {
  const int teams = kMaxWalkLanes / lanes;
  return teams % 2 == 0 ? teams / 2 : teams;
}

// The most teams of several warps in one block. Each needs a barrier of its own.
inline constexpr int kMostWideTeams = [] {
  int most = 1;
  for (int lanes = 2 * kWarp; lanes <= kMaxWalkLanes; lanes += kWarp) {
    most = std::max(most, teams_per_block(lanes));
  }
  return most;
}();

}  // namespace ditfuse
