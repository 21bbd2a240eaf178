// Reductions across the CUDA threads that share a row.
#pragma once

#include <type_traits>

#include "common/reduce.h"
#include "common/threads.h"

namespace ditfuse {

// Reduces over `threads` consecutive lanes, a power of two. The whole warp must call it.
template <class Op>
DITFUSE_DEVICE float warp_reduce(Op op, float value, int threads) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  // Magnitudes are ordered as their bits are, NaN last, and integers reduce in one instruction.
  if (std::is_same_v<Op, Max> && threads == kWarpSize)
    return __uint_as_float(__reduce_max_sync(0xffffffffu, __float_as_uint(value)));
#endif
  DITFUSE_UNROLL
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const float other = __shfl_xor_sync(0xffffffffu, value, distance);
    if (distance < threads) value = op(value, other);
  }
  return value;
}

template <class Op>
DITFUSE_DEVICE float reduce_eight(Op op, const float4* values) {
  const auto four = [op](float4 v) { return op(op(v.x, v.y), op(v.z, v.w)); };
  return op(four(values[0]), four(values[1]));
}

// Reduces over the blockDim.x threads of a row, which are either part of a warp or the whole block.
// All the block's threads must make the same calls, and may make any number of them.
class RowReducer {
 public:
  using Total = float;  // in which a thread accumulates across its tiles

  template <class Op>
  DITFUSE_DEVICE float reduce(Op op, float value) {
    __shared__ float4 warp_results[2][kWarpSize / 4];
    const int threads = blockDim.x;
    if (threads <= kWarpSize) return warp_reduce(op, value, threads);
    value = warp_reduce(op, value, kWarpSize);
    // Calls alternate between two buffers, so each needs only one barrier: a buffer is written
    // again only after the next call's barrier, which every thread reaches after reading it.
    float4* const results = warp_results[calls_++ & 1];
    const int warps = threads / kWarpSize;
    const int lane = threadIdx.x % kWarpSize;
    const int slot = threadIdx.x / kWarpSize + lane;
    // The results are read eight at a time, so the last warp fills the slots after its own.
    if (lane == 0 || (threadIdx.x >= threads - kWarpSize && slot < kWarpSize)) {
      reinterpret_cast<float*>(results)[slot] = lane == 0 ? value : Op::kIdentity;
    }
    __syncthreads();
    float total = reduce_eight(op, results);
    DITFUSE_DO_NOT_UNROLL
    for (int quad = 2; quad * 4 < warps; quad += 2) {
      total = op(total, reduce_eight(op, results + quad));
    }
    return total;
  }

 private:
  int calls_ = 0;
};

// RowReducer's arithmetic for a block of two rows, each of two warps.
class PairedRowReducer {
 public:
  using Total = float;
  static constexpr int kRows = 2, kThreadsPerRow = 2 * kWarpSize;

  template <class Op>
  DITFUSE_DEVICE float reduce(Op op, float value) {
    __shared__ float2 warp_results[2][kRows];
    float2& results = warp_results[calls_++ & 1][threadIdx.y];
    value = warp_reduce(op, value, kWarpSize);
    if (threadIdx.x % kWarpSize == 0)
      reinterpret_cast<float*>(&results)[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    return op(results.x, results.y);
  }

 private:
  int calls_ = 0;
};

}  // namespace ditfuse
