// Prefetches into L1 and L2.
#pragma once

#include <type_traits>

#include "common/operand.h"
#include "common/stream.h"
#include "common/threads.h"

namespace ditfuse {

// Brings a 32-byte sector into L1. A prefetch instruction only reaches L2, so this instead starts
// an asynchronous copy of one word of the sector to shared memory, where nothing reads it. The
// launch must provide `words` words of dynamic shared memory a thread, and the thread must call
// finish_l1_prefetches before it exits.
DITFUSE_DEVICE void prefetch_sector_l1([[maybe_unused]] const char* address,
                                       [[maybe_unused]] int word, [[maybe_unused]] int words) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  extern __shared__ uint32_t unread[];
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  const uint32_t* const own = unread + thread / kWarpSize * kWarpSize * words + thread % kWarpSize;
  const auto to = static_cast<uint32_t>(__cvta_generic_to_shared(own + word * kWarpSize));
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(address));
#endif
}

DITFUSE_DEVICE void finish_l1_prefetches() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;");
#endif
}

DITFUSE_DEVICE void prefetch_line_l2(const char* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Prefetches the aligned part of a row with one bulk instruction. Does nothing before sm_90.
DITFUSE_DEVICE void prefetch_columns_l2([[maybe_unused]] const Span& span,
                                        [[maybe_unused]] int columns) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  const int skipped = static_cast<int>(-reinterpret_cast<uintptr_t>(span.data) % 16);
  const int extent = (columns - 1) * static_cast<int>(span.stride) + float_size(span.dtype);
  const int bytes = (extent - skipped) & -16;
  if (bytes <= 0) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(span.data + skipped), "r"(bytes));
#endif
}

// A prefetch costs its block a little time, so it pays only on inputs that fill the prefetch window
// this many times. A program that gains sooner says so in min_prefetch_windows().
inline constexpr double kMinPrefetchWindows = 8;

template <class Program, class = void>
inline constexpr bool kHasPrefetchMinimum = false;
template <class Program>
inline constexpr bool
    kHasPrefetchMinimum<Program, std::void_t<decltype(&Program::min_prefetch_windows)>> = true;

// How many rows ahead to prefetch, when each row reads `row_bytes`. Returns kMaxRows, which turns
// prefetching off, where it would cost more than it saves: for narrow rows, for rows too large for
// the prefetch window, and for small tensors.
inline uint32_t plan_prefetch_distance(int64_t rows, int64_t row_bytes, const Stream& stream,
                                       double min_windows = kMinPrefetchWindows) {
  constexpr int64_t kMinRowBytes = 1024, kMinRowsInWindow = 8;
  const bool pays = row_bytes >= kMinRowBytes &&
                    row_bytes * kMinRowsInWindow <= stream.prefetch_bytes &&
                    rows * row_bytes >= min_windows * stream.prefetch_bytes;
  return static_cast<uint32_t>(pays ? stream.prefetch_bytes / row_bytes : kMaxRows);
}

// Threads issue no loads while they reduce, and the rows that fit in registers are too few to keep
// DRAM busy meanwhile. So the threads of row r also prefetch row r + distance, which a later block
// will read, into L2. The program lists the candidates in each_prefetched_input(f), and
// passes f the columns too of one that is narrower than the row.
struct RowPrefetch {
  uint32_t distance;
  uint32_t inputs;  // bit i is set if the i-th candidate is prefetched

  template <class Program>
  static RowPrefetch of(const Program& program, int64_t rows, int64_t width, const Stream& stream) {
    int64_t row_bytes = 0;
    uint32_t inputs = 0, bit = 1;
    program.each_prefetched_input([&](const Operand& input, int64_t columns = 0) {
      if (input.has_own_dense_rows()) {
        row_bytes += (columns ? columns : width) * input.column_stride;
        inputs |= bit;
      }
      bit *= 2;
    });
    double min_windows = kMinPrefetchWindows;
    if constexpr (kHasPrefetchMinimum<Program>) min_windows = program.min_prefetch_windows();
    return {plan_prefetch_distance(rows, row_bytes, stream, min_windows), inputs};
  }

  template <class Program>
  DITFUSE_DEVICE void issue(const Program& program, uint32_t row, uint32_t rows, int width) const {
    if (row + distance >= rows || threadIdx.x != 0) return;
    uint32_t bit = 1;
    program.each_prefetched_input([&](const Operand& input, int columns = 0) {
      if (inputs & bit) prefetch_columns_l2(input.row(row + distance), columns ? columns : width);
      bit *= 2;
    });
  }
};

}  // namespace ditfuse
