// Runs a Combiner on CUDA, with one block for each item. The interface is described in engine.h.
#pragma once

#include <algorithm>
#include <string>

#include "common/launch.cuh"
#include "common/reduce.h"
#include "common/threads.h"

namespace ditfuse {

inline constexpr int kMaxCombinerThreads = 512;

// The sums are float64. There are so few that this costs little even where float64 is slow.
struct CombinerBlock {
  static std::string name() { return "block"; }

  template <class F>
  DITFUSE_DEVICE void each(uint32_t count, F&& f) const {
    for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) f(i);
  }

  // A kernel may call this only once.
  DITFUSE_DEVICE Pair<double> sum(Pair<double> value) const {
    __shared__ Pair<double> warp_sums[kMaxCombinerThreads / kWarpSize];
    value = warp_sum(value);
    if (blockDim.x == kWarpSize) return value;
    const unsigned lane = threadIdx.x % kWarpSize;
    if (lane == 0) warp_sums[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    return warp_sum(lane < blockDim.x / kWarpSize ? warp_sums[lane] : Pair<double>{0, 0});
  }

 private:
  static DITFUSE_DEVICE Pair<double> warp_sum(Pair<double> value) {
    DITFUSE_UNROLL
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      value.first += __shfl_xor_sync(0xffffffffu, value.first, distance);
      value.second += __shfl_xor_sync(0xffffffffu, value.second, distance);
    }
    return value;
  }
};

template <class Combiner>
__global__ void __launch_bounds__(kMaxCombinerThreads)
    combine_kernel(Overlap overlap, const __grid_constant__ Combiner combiner) {
  wait_for_previous_kernel(overlap);
  combiner(blockIdx.x, CombinerBlock{});
}

template <class Combiner>
void launch_combiner(const Combiner& combiner, const Stream& stream) {
  const int64_t warps = ceil_div(combiner.partials_per_item(), kWarpSize);
  const auto threads = std::min<int64_t>(warps * kWarpSize, kMaxCombinerThreads);
  launch(cuda_variant<Combiner, CombinerBlock>, combine_kernel<Combiner>, combiner.items(),
         dim3(static_cast<unsigned>(threads)), stream, combiner);
}

}  // namespace ditfuse
