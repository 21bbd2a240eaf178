// Cuts rows into segments for ops with no reduction.
#pragma once

#include "common/lanes.h"

namespace ditfuse {

inline constexpr int kMaxSegmentLanes = 256;
inline constexpr int kMapElements = 12;  // a thread, where rows have no whole vectors

struct MapPlan {
  int64_t segments;  // a row
  int lanes;         // threads a segment
};

// Segments are of nearly equal size, so that a row's last one is not mostly idle.
inline MapPlan plan_map(int64_t width, int elements_per_thread) {
  const int64_t threads = ceil_div(width, elements_per_thread);
  const int64_t segments = ceil_div(threads, kMaxSegmentLanes);
  return {segments, static_cast<int>(round_lanes(ceil_div(threads, segments)))};
}

}  // namespace ditfuse
