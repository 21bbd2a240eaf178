// The thread layout of the elementwise engine. A row is cut into segments, each for one block.
#pragma once

#include "common/threads.h"

namespace ditfuse {

inline constexpr int kMaxSegmentThreads = 256;
inline constexpr int kUnpackedElements = 12;  // a thread, where rows cannot be vectorised

struct ElementwisePlan {
  int64_t segments;     // in one row
  int threads_per_row;  // in one block, so for one segment
};

// The segments are of nearly equal size, so that a row's last block is not mostly idle.
inline ElementwisePlan plan_elementwise(int64_t width, int elements_per_thread) {
  const int64_t threads = ceil_div(width, elements_per_thread);
  const int64_t segments = ceil_div(threads, kMaxSegmentThreads);
  return {segments, static_cast<int>(round_threads(ceil_div(threads, segments)))};
}

}  // namespace ditfuse
