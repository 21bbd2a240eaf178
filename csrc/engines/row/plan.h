// Chooses the kernel and the thread layout for rows of a given width. The number of rows plays no
// part: the layout fixes the order of a reduction, and a row must give the same bits in any batch.
#pragma once

#include <cstdint>

namespace ditfuse {

// Packed: the row is held in registers, as 16-byte vectors.
inline constexpr int kMaxPackedWidth = 16384;
inline constexpr int kMaxSpecializedThreads = 896;

// Dense: the row is contiguous, but unaligned or too wide to pack, and is held as single elements.
inline constexpr int kDenseElements = 16;  // a thread
inline constexpr int kFewerDenseElements = 12;
inline constexpr int kMaxDenseThreads = 512;
inline constexpr int kNarrowGroupSize = 8;

// A dense row that is too wide for registers is held in shared memory, if the card has enough.
inline constexpr int kMaxSharedMemoryWidth = 1 << 16;
inline constexpr int kMaxSharedMemoryThreads = 384;

// Rounded: a packed row that is held in shared memory, in the activations' dtype.
inline constexpr int kMaxRoundedThreads = 512;

// Looping: any other row is read from memory again in each sweep.
inline constexpr int kLoopingElements = 8;  // a thread, in one iteration
inline constexpr int kMaxLoopingThreads = 256;

// An SM holds few blocks that are larger than this. With only two vectors a thread, those blocks
// would have too few bytes in flight.
inline constexpr int kSmallBlockThreads = 256;

// A block of 1024 threads leaves each 64 registers, which is too few for more than 16 values.
constexpr int max_threads_per_row(int vectors, int values) {
  return vectors == 2 ? kSmallBlockThreads : values <= 16 ? 1024 : 512;
}

struct RowPlan {
  int threads_per_row;
  int vectors_per_thread;  // 0 unless the row is packed
  // For a dense row: ElementTile's kGroupSize and kCount. They are 0 for the other kinds.
  int group_size = 0;
  int elements_per_thread = 0;
};

// `dense` says that every operand has contiguous columns, and `packable` that they can be
// vectorised.
RowPlan plan_row(int64_t width, int element_size, bool packable, bool dense);
RowPlan plan_looping(int64_t width);
// The threads for a rounded row whose two parts have these many vectors.
int plan_rounded_row(int64_t first, int64_t second, int vectors_per_thread);

}  // namespace ditfuse
