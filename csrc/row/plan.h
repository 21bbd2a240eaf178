// Chooses the kernel and the thread layout for rows of a given width. The row count plays no part,
// so a row's bits do not depend on its neighbours.
#pragma once

#include <cstdint>

namespace ditfuse {

inline constexpr int kPackBytes = 16;
inline constexpr int kMaxRowPacks = 2048;    // the widest row that a block holds in registers
inline constexpr int kStridedElements = 16;  // a lane's columns in one pass of the looping kernel
inline constexpr int kMaxStridedLanes = 256;

// Bigger fragments need more registers than a block of 1024 threads can give each.
constexpr int max_lanes(int packs) { return packs == 2 ? 1024 : 512; }

struct RowPlan {
  int lanes;  // threads a row
  int packs;  // 16-byte vectors a thread; 0 selects the looping kernel
};

RowPlan plan_row(int64_t width, int element_size, bool packable);

}  // namespace ditfuse
