// The CUDA threads that walk over rows together, and their running sums in shared memory.
#pragma once

#include "backward/engine.h"
#include "backward/plan.h"
#include "row/team.cuh"

namespace ditfuse {

// Sums over the blockDim.x threads of a row. Teams that share a warp may each be at another row.
// With kSharesBlock so may wider ones, each with a barrier of its own.
template <bool kSharesBlock>
class PairReducer {
 public:
  using Total = float;

  DITFUSE_DEVICE bool leads() const { return threadIdx.x == 0; }

  DITFUSE_DEVICE void synchronize() const {
    if (blockDim.x > kWarp) return barrier();
    __syncwarp(own_lanes());
  }

  DITFUSE_DEVICE Pair<float> sum(Pair<float> pair) {
    __shared__ float2 warp_sums[2][kMaxWalkLanes / kWarp];
    if (blockDim.x < kWarp) return shuffle<kWarp / 2>(pair, own_lanes(), blockDim.x);
    pair = shuffle<kWarp>(pair, 0xffffffffu, kWarp);
    if (blockDim.x == kWarp) return pair;
    // The two buffers take turns, so the next call's barrier also guards this one's.
    float2* const sums =
        warp_sums[turn_ ^= 1] + (kSharesBlock ? threadIdx.y * (blockDim.x / kWarp) : 0);
    if (threadIdx.x % kWarp == 0) sums[threadIdx.x / kWarp] = {pair.first, pair.second};
    barrier();
    pair = {sums[0].x + sums[1].x, sums[0].y + sums[1].y};
#pragma unroll 2
    for (unsigned warp = 2; warp < blockDim.x / kWarp; ++warp) {
      pair = {pair.first + sums[warp].x, pair.second + sums[warp].y};
    }
    return pair;
  }

  // The same for a team that is known to lie within a warp, in far less code.
  DITFUSE_DEVICE Pair<float> sum_in_warp(Pair<float> pair) const {
    return shuffle<kWarp>(pair, own_lanes(), blockDim.x);
  }

 private:
  static DITFUSE_DEVICE void barrier() {
    if (!kSharesBlock || blockDim.y == 1) return __syncthreads();
    team_barrier();
  }

  // The ids are constants, because one in a register makes the kernel reserve all 16 barriers, and
  // a multiprocessor of sm_120 has only 24. Barrier 0 is the whole block's. The team's number is
  // tested a bit at a time, because comparisons would become a jump table.
  template <int kTeam = 0, int kBit = 4>
  static DITFUSE_DEVICE void team_barrier() {
    static_assert(kMostWideTeams <= 8, "three bits must number the teams");
    if constexpr (kBit == 0) {
      // A warp lies within one team, so it may take the aligned form, which is shorter.
      asm volatile("bar.sync %0, %1;" : : "n"(kTeam + 1), "r"(blockDim.x) : "memory");
    } else {
      if constexpr (kTeam + kBit < kMostWideTeams) {
        if (threadIdx.y & kBit) return team_barrier<kTeam + kBit, kBit / 2>();
      }
      team_barrier<kTeam, kBit / 2>();
    }
  }

  static DITFUSE_DEVICE unsigned own_lanes() {
    return 0xffffffffu >> (kWarp - blockDim.x) << (threadIdx.y * blockDim.x % kWarp);
  }

  // Without branches, each of which would make the warp check its mask again.
  template <int kMostLanes>
  static DITFUSE_DEVICE Pair<float> shuffle(Pair<float> pair, unsigned mask, int lanes) {
    DITFUSE_UNROLL
    for (int distance = 1; distance < kMostLanes; distance *= 2) {
      const float first = __shfl_xor_sync(mask, pair.first, distance & (lanes - 1));
      const float second = __shfl_xor_sync(mask, pair.second, distance & (lanes - 1));
      if (distance < lanes) pair = {pair.first + first, pair.second + second};
    }
    return pair;
  }

  int turn_ = 0;
};

// Costs no registers, however many sums a call asks for. Each thread sums in its own part.
template <int kSize>
class SharedStore {
 public:
  static constexpr int kSharedBytesPerThread = kSize * sizeof(float);

  template <class Tile>
  DITFUSE_DEVICE void clear(const Tile&, const Sum& sum) const {
    float4* const own = first_quad(sum);
    DITFUSE_UNROLL
    for (int i = 0; i < kSize; i += 4) own[i / 4 * kWarp] = {};
  }

  template <class Tile, class F>
  DITFUSE_DEVICE void update(const Tile&, const Sum& sum, F&& f) const {
    float4* const own = first_quad(sum);
    DITFUSE_UNROLL
    for (int i = 0; i < kSize; i += 4) {
      const float4 old = own[i / 4 * kWarp];
      own[i / 4 * kWarp] = {f(i, old.x), f(i + 1, old.y), f(i + 2, old.z), f(i + 3, old.w)};
    }
  }

  DITFUSE_DEVICE void await_others(const Pass& pass) const {
    if (pass.merges) __syncthreads();
  }

  // The block's teams take its sums in turn, and each adds the others' to its own.
  template <class Write>
  DITFUSE_DEVICE void finish(const Pass& pass, const Sum& sum, uint32_t item, Write&& write) const {
    if (pass.merges) {
      if (sum.slot % blockDim.y != threadIdx.y) return;
      merge(sum);
    }
    write(pass.merges ? blockIdx.x : item);
  }

 private:
  DITFUSE_DEVICE void merge(const Sum& sum) const {
    float4 totals[kSize / 4] = {};
    DITFUSE_DO_NOT_UNROLL
    for (unsigned team = 0; team < blockDim.y; ++team) {
      const float4* const other = first_quad(sum, team);
      DITFUSE_UNROLL
      for (int i = 0; i < kSize / 4; ++i) {
        const float4 a = totals[i], b = other[i * kWarp];
        totals[i] = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
      }
    }
    DITFUSE_UNROLL
    for (int i = 0; i < kSize / 4; ++i) first_quad(sum)[i * kWarp] = totals[i];
  }

  // A warp's quads lie side by side, at offsets that the compiler can tell apart.
  static DITFUSE_DEVICE float4* first_quad(const Sum& sum, unsigned team = threadIdx.y) {
    extern __shared__ float4 quads[];
    const unsigned thread = (sum.slot * blockDim.y + team) * blockDim.x + threadIdx.x;
    return quads + thread / kWarp * (kWarp * kSize / 4) + thread % kWarp;
  }
};

}  // namespace ditfuse
