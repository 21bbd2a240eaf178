// The thread layout for a backward pass. A thread holds about twice the values that it does in a
// forward, so it takes at most three vectors, and wider rows use the looping kernel.
#pragma once

#include <algorithm>

#include "common/packable.h"
#include "common/threads.h"
#include "engines/row/plan.h"

namespace ditfuse {

inline constexpr int kMaxBackwardThreads = 512;

inline RowPlan plan_backward(int64_t width, int element_size, bool packable) {
  const int64_t per_vector = kVectorBytes / element_size;
  const int64_t row_vectors = width / per_vector;
  if (!packable || width % per_vector != 0 || row_vectors > 3 * kMaxBackwardThreads) {
    return plan_looping(width);
  }
  const auto two = static_cast<int>(round_threads(ceil_div(row_vectors, 2)));
  const auto three = static_cast<int>(round_threads(ceil_div(row_vectors, 3)));
  // A thread's fixed cost for each row is about that of two vectors, so the layouts cost 2 + 2 and
  // 3 + 2 a thread. Three vectors can therefore win even if they leave more threads idle.
  const bool two_cost_less = 4 * two < 5 * three;
  // The kernels for three vectors are compiled for whole warps.
  if (three < kWarpSize || two_cost_less) return {two, 2};
  return {three, 3};
}

// More groups in a block means fewer partial sums to write. An SM has registers for
// kMaxBackwardThreads threads, which run best as two blocks.
constexpr int groups_per_block(int threads) {
  const int groups = kMaxBackwardThreads / threads;
  return groups % 2 == 0 ? groups / 2 : groups;
}

// The most row groups of more than one warp that can share a block. Each needs a barrier of its
// own.
inline constexpr int kMaxMultiWarpGroups = [] {
  int most = 1;
  for (int threads = 2 * kWarpSize; threads <= kMaxBackwardThreads; threads += kWarpSize) {
    most = std::max(most, groups_per_block(threads));
  }
  return most;
}();

}  // namespace ditfuse
