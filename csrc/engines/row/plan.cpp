#include "engines/row/plan.h"

#include <algorithm>

#include "common/packable.h"
#include "common/threads.h"

namespace ditfuse {

RowPlan plan_looping(int64_t width) {
  const int64_t threads = round_threads(ceil_div(width, kLoopingElements));
  return {static_cast<int>(std::min<int64_t>(threads, kMaxLoopingThreads)), 0};
}

int plan_rounded_row(int64_t first, int64_t second, int vectors_per_thread) {
  // With more vectors for each thread, shared memory would limit an SM to too few threads.
  constexpr int kMaxVectors = 8;
  // The longer part is cut into equal steps, so that few vectors lie past its end.
  const int64_t threads_in_one_step = ceil_div(std::max(first, second), vectors_per_thread);
  // A single warp reduces without a barrier, which is worth a second step.
  if (threads_in_one_step > kWarpSize && threads_in_one_step <= 2 * kWarpSize) return kWarpSize;
  const int64_t steps = std::max(std::min<int64_t>(ceil_div(threads_in_one_step, kBlockThreads),
                                                   kMaxVectors / vectors_per_thread),
                                 ceil_div(threads_in_one_step, kMaxRoundedThreads));
  return static_cast<int>(round_threads(ceil_div(threads_in_one_step, steps)));
}

static RowPlan plan_dense(int64_t width) {
  if (width > kMaxSharedMemoryWidth) return plan_looping(width);
  if (width > kMaxDenseThreads * kDenseElements) {
    constexpr int kIterations = 4;  // of the loop along the row
    const int64_t threads = round_threads(ceil_div(width, kIterations * kDenseElements));
    return {static_cast<int>(std::min<int64_t>(threads, kMaxSharedMemoryThreads)), 0, kWarpSize,
            kDenseElements};
  }
  // Interleaving a whole warp touches the fewest cache lines, but on a narrow row most of its
  // elements would lie past the end.
  const int group_size = 2 * width > kWarpSize * kDenseElements ? kWarpSize : kNarrowGroupSize;
  const auto with = [&](int elements) {
    const int64_t groups = ceil_div(width, group_size * elements);
    return RowPlan{static_cast<int>(round_threads(groups * group_size)), 0, group_size, elements};
  };
  // Elements past the end still cost instructions, so take fewer unless that needs more threads.
  const RowPlan most = with(kDenseElements), fewer = with(kFewerDenseElements);
  return fewer.threads_per_row == most.threads_per_row ? fewer : most;
}

RowPlan plan_row(int64_t width, int element_size, bool packable, bool dense) {
  const int per_vector = kVectorBytes / element_size;
  const int64_t row_vectors = width / per_vector;
  if (!packable || width % per_vector != 0 || width > kMaxPackedWidth) {
    return dense ? plan_dense(width) : plan_looping(width);
  }
  const auto with = [&](int vectors) {
    return RowPlan{static_cast<int>(round_threads(ceil_div(row_vectors, vectors))), vectors};
  };
  // With few threads on a narrow row, each row's share of a warp's load is a few scattered sectors.
  // It gets three vectors a thread only if that halves the threads, and leaves them two sectors.
  if (row_vectors <= kWarpSize) {
    const int threads = with(3).threads_per_row;
    return with(threads >= 4 && threads < with(2).threads_per_row ? 3 : 2);
  }
  // Choose the layout that wastes the fewest vectors past the end of the row. A tie goes to the
  // earlier candidate, unless its block is large and the later one needs fewer threads.
  RowPlan best{kMaxPackedWidth, 1};
  for (const int vectors : {3, 2, 4}) {
    const RowPlan plan = with(vectors);
    if (plan.threads_per_row > max_threads_per_row(vectors, vectors * per_vector)) continue;
    const int saved = best.threads_per_row * best.vectors_per_thread -
                      plan.threads_per_row * plan.vectors_per_thread;
    if (saved > 0 || (saved == 0 && best.threads_per_row > kSmallBlockThreads &&
                      plan.threads_per_row < best.threads_per_row))
      best = plan;
  }
  return best;
}

}  // namespace ditfuse
