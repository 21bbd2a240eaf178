// The thread layout for a backward pass, which holds about twice what a forward does.
#pragma once

#include <algorithm>

#include "common/lanes.h"
#include "row/plan.h"

namespace ditfuse {

inline constexpr int kMaxWalkLanes = 512;
inline constexpr int kWalkElements = 8;  // a lane's columns in one step of the looping kernel

// `most_held` is how many columns a thread of the program has registers for.
inline RowPlan plan_walk(int64_t width, int element_size, int most_held, bool packable) {
  const int64_t per_pack = kPackBytes / element_size;
  const int64_t row_packs = width / per_pack;
  const int most_packs = 3 * per_pack <= most_held ? 3 : 2;
  if (!packable || width % per_pack != 0 || row_packs > most_packs * kMaxWalkLanes) {
    const int64_t lanes = round_lanes(ceil_div(width, kWalkElements));
    return {static_cast<int>(std::min<int64_t>(lanes, kMaxStridedLanes)), 0};
  }
  const auto two = static_cast<int>(round_lanes(ceil_div(row_packs, 2)));
  const auto three = static_cast<int>(round_lanes(ceil_div(row_packs, 3)));
  const bool two_idles_less = 2 * two < 3 * three && two <= kMaxWalkLanes;
  if (most_packs == 2 || row_packs <= kWarp || two_idles_less) return {two, 2};
  return {three, 3};
}

}  // namespace ditfuse
