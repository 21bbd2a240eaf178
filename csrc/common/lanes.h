// How threads are grouped around a row. A row's threads are its lanes.
#pragma once

#include "common/operand.h"

namespace ditfuse {

inline constexpr int kWarp = 32;
inline constexpr int kSharedBlock = 128;  // threads in a block that holds several narrow rows

// The fewest lanes, at least `needed`, that shuffles and barriers can serve: a power of two within
// a warp, or whole warps.
inline int64_t round_lanes(int64_t needed) {
  if (needed > kWarp) return ceil_div(needed, kWarp) * kWarp;
  int64_t lanes = 1;
  while (lanes < needed) lanes *= 2;
  return lanes;
}

inline int rows_per_block(int lanes) { return lanes > kWarp ? 1 : kSharedBlock / lanes; }

}  // namespace ditfuse
