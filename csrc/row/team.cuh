// The CUDA threads that share a row: part of a warp, or a whole block.
#pragma once

#include "common/lanes.h"
#include "common/tile.cuh"

namespace ditfuse {

// Sums over `lanes` neighbouring threads, a power of two. The whole warp must call it.
DITFUSE_DEVICE float sum_in_warp(float value, int lanes) {
  DITFUSE_UNROLL
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const float other = __shfl_xor_sync(0xffffffffu, value, distance);
    if (distance < lanes) value += other;
  }
  return value;
}

// Sums over the blockDim.x threads of a row. A thread may call it twice: each call has its own
// shared memory, which saves a barrier between them.
class Reducer {
 public:
  using Total = float;

  DITFUSE_DEVICE float sum(float value) {
    __shared__ float4 warp_sums[2][kWarp / 4];
    const int lanes = blockDim.x;
    if (lanes <= kWarp) return sum_in_warp(value, lanes);
    value = sum_in_warp(value, kWarp);
    // Sums are read eight at a time, so the last warp pads them with zeros.
    float4* const sums = warp_sums[calls_++];
    const int warps = lanes / kWarp;
    const int lane = threadIdx.x % kWarp;
    const int slot = threadIdx.x / kWarp + lane;
    if (lane == 0 || (threadIdx.x >= lanes - kWarp && slot < kWarp)) {
      reinterpret_cast<float*>(sums)[slot] = lane == 0 ? value : 0.0f;
    }
    __syncthreads();
    const auto add = [](float4 four) { return (four.x + four.y) + (four.z + four.w); };
    float total = add(sums[0]) + add(sums[1]);
    DITFUSE_DO_NOT_UNROLL
    for (int quad = 2; quad * 4 < warps; quad += 2) total += add(sums[quad]) + add(sums[quad + 1]);
    return total;
  }

 private:
  int calls_ = 0;
};

// Holds the whole row in registers.
template <class TileType, class Sums = Reducer>
struct HoldingTeam : Sums {
  using Tile = TileType;
  static constexpr bool kHoldsRow = true;
  static constexpr bool kStashesRow = false;

  Tile tile;

  DITFUSE_DEVICE explicit HoldingTeam(int64_t width) : tile(0, width, threadIdx.x, blockDim.x) {
    tile.settle();
  }

  DITFUSE_DEVICE bool fits(int64_t) const { return true; }

  template <class F>
  DITFUSE_DEVICE void each_tile(int64_t, F&& f) const {
    f(tile);
  }
};

// Walks along a row of any width.
template <class TileType, class Sums = Reducer>
struct LoopingTeam : Sums {
  using Tile = TileType;
  using Total = double;  // keeps the error independent of the width
  static constexpr bool kHoldsRow = false;
  static constexpr bool kStashesRow = false;

  DITFUSE_DEVICE explicit LoopingTeam(int64_t) {}

  DITFUSE_DEVICE bool fits(int64_t width) const { return width <= blockDim.x * Tile::kSize; }

  template <class F>
  DITFUSE_DEVICE void each_tile(int64_t width, F&& f) const {
    for (int64_t begin = 0; begin < width; begin += blockDim.x * Tile::kSize) {
      f(Tile(begin, width, threadIdx.x, blockDim.x));
    }
  }
};

}  // namespace ditfuse
