// A team that walks along a row too wide for registers, and keeps its values in shared memory
// for the later sweeps. Each thread has its own part of that.
#pragma once

#include "row/team.cuh"

namespace ditfuse {

template <int kCount>
struct StashedTile : ElementTile<kCount, kWarp> {
  using ElementTile<kCount, kWarp>::ElementTile;

  static std::string name() { return "dense/stashed"; }
};

template <int kCount>
class StashingTeam : public LoopingTeam<StashedTile<kCount>> {
 public:
  using LoopingTeam<StashedTile<kCount>>::LoopingTeam;
  using Values = Floats<kCount>;
  static constexpr bool kStashesRow = true;

  DITFUSE_DEVICE bool fits(int64_t) const { return false; }

  template <class F>
  DITFUSE_DEVICE void each_tile(int width, F&& f) const {
    for (begin_ = 0; begin_ < width; begin_ += blockDim.x * kCount) {
      f(StashedTile<kCount>(begin_, width, threadIdx.x, blockDim.x));
    }
    stashed_ = true;
  }

  DITFUSE_DEVICE void stash(const Values& v) const {
    DITFUSE_UNROLL
    for (int i = 0; i < kCount; i += 4) quad(i) = {v[i], v[i + 1], v[i + 2], v[i + 3]};
  }

  DITFUSE_DEVICE bool recall(Values& values) const {
    if (!stashed_) return false;
    DITFUSE_UNROLL
    for (int i = 0; i < kCount; i += 4) {
      const float4 four = quad(i);
      memcpy(&values[i], &four, sizeof four);
    }
    return true;
  }

 private:
  DITFUSE_DEVICE float4& quad(int i) const {
    extern __shared__ float4 quads[];
    const int lane = threadIdx.x % kWarp;
    return quads[(begin_ + (threadIdx.x - lane) * kCount + i * kWarp) / 4 + lane];
  }

  mutable int begin_ = 0;
  mutable bool stashed_ = false;
};

}  // namespace ditfuse
