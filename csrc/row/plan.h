// Chooses the kernel and the thread layout for rows of a given width. The row count plays no part,
// so a row's bits do not depend on its neighbours.
#pragma once

#include <cstdint>

namespace ditfuse {

inline constexpr int kPackBytes = 16;
inline constexpr int kMaxPackedWidth = 16384;  // the widest row that a block holds in registers
inline constexpr int kBlockRegisters = 65536;

// Rows that have no whole vectors are held as single elements.
inline constexpr int kDenseElements = 16;  // a lane
inline constexpr int kMaxDenseLanes = 512;
inline constexpr int kNarrowGroup = 8;

// Any other row is walked along.
inline constexpr int kLoopingElements = 8;  // a lane, in one step
inline constexpr int kMaxLoopingLanes = 256;

// More values need more registers than a block of 1024 threads can give each.
constexpr int max_lanes(int values) { return values <= 16 ? 1024 : 512; }

struct RowPlan {
  int lanes;      // threads a row
  int packs;      // 16-byte vectors a thread; 0 for single elements
  int group = 0;  // lanes that take turns on single elements; 0 selects the looping kernel
};

// `dense` says that every operand's columns are neighbours, and `packable` that they are vectors.
RowPlan plan_row(int64_t width, int element_size, bool packable, bool dense);
RowPlan plan_loop(int64_t width);

}  // namespace ditfuse
