// How many CUDA threads work on one row, and how many rows share a block.
#pragma once

#include "common/divisor.h"

namespace ditfuse {

inline constexpr int kWarpSize = 32;
inline constexpr int kBlockThreads = 128;  // the size of a block that holds several narrow rows

// Rounds a thread count up to one that can do a reduction: a power of two up to a warp, for
// shuffles, or whole warps, for barriers.
inline int64_t round_threads(int64_t needed) {
  if (needed > kWarpSize) return ceil_div(needed, kWarpSize) * kWarpSize;
  int64_t threads = 1;
  while (threads < needed) threads *= 2;
  return threads;
}

inline int rows_per_block(int threads) { return threads > kWarpSize ? 1 : kBlockThreads / threads; }

}  // namespace ditfuse
