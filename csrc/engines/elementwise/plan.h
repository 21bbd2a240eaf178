// The thread layout of the elementwise engine. A row is cut into segments, each for one block.
#pragma once

#include <algorithm>

#include "common/threads.h"

namespace ditfuse {

inline constexpr int kMaxSegmentThreads = 256;
inline constexpr int kUnpackedElements = 12;  // a thread, where rows cannot be vectorised

struct ElementwisePlan {
  int64_t segments;     // in one row
  int threads_per_row;  // in one block, so for one segment
  int rows_per_block;
};

// The segments are of nearly equal size, so that a row's last block is not mostly idle.
inline ElementwisePlan plan_elementwise(int64_t width, int elements_per_thread) {
  const int64_t threads = ceil_div(width, elements_per_thread);
  const int64_t segments = ceil_div(threads, kMaxSegmentThreads);
  const int64_t busy = ceil_div(threads, segments), rounded = round_threads(busy);
  // Narrow rows share a block, because tiny blocks finish faster than the card can start them.
  // Threads past the row's end do not count towards its size.
  const int64_t rows = std::min(ceil_div(kBlockThreads, busy), kMaxSegmentThreads / rounded);
  return {segments, static_cast<int>(rounded), static_cast<int>(rows)};
}

}  // namespace ditfuse
