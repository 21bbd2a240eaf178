// Chooses the kernel and the thread layout for rows of a given width. The row count plays no part,
// so a row's bits do not depend on its neighbours.
#pragma once

#include <cstdint>

namespace ditfuse {

inline constexpr int kPackBytes = 16;
inline constexpr int kMaxPackedWidth = 16384;  // the widest row that a block holds in registers
inline constexpr int kBlockRegisters = 65536;

// Rows that have no whole vectors are held as single elements, so many a lane.
inline constexpr int kDenseElements = 16;
inline constexpr int kFewerDenseElements = 12;
inline constexpr int kMaxDenseLanes = 512;
inline constexpr int kNarrowGroup = 8;
// Wider ones wait in shared memory, on a card that has enough.
inline constexpr int kMaxStashedWidth = 1 << 16;
inline constexpr int kMaxStashingLanes = 384;

// Any other row is walked along.
inline constexpr int kLoopingElements = 8;  // a lane, in one step
inline constexpr int kMaxLoopingLanes = 256;

// Few larger blocks fit on a multiprocessor; with two vectors a thread, those hold too few bytes.
inline constexpr int kRoomyLanes = 256;

// More than 16 values need more registers than a block of 1024 threads can give each.
constexpr int max_lanes(int packs, int values) {
  return packs == 2 ? kRoomyLanes : values <= 16 ? 1024 : 512;
}

struct RowPlan {
  int lanes;         // threads a row
  int packs;         // 16-byte vectors a thread; 0 for single elements
  int group = 0;     // lanes that take turns on single elements; 0 selects the looping kernel
  int elements = 0;  // that each of those holds at a time
};

// `dense` says that every operand's columns are neighbours, and `packable` that they are vectors.
RowPlan plan_row(int64_t width, int element_size, bool packable, bool dense);
RowPlan plan_loop(int64_t width);

}  // namespace ditfuse
