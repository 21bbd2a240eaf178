// The backward engine's reductions across a row group, and its running sums in shared memory.
#pragma once

#include "engines/backward/engine.h"
#include "engines/backward/plan.h"
#include "engines/row/row_group.cuh"

namespace ditfuse {

// Sums a Pair over the blockDim.x threads of a row. Unlike with RowReducer, groups that share a
// warp may be at different points of their loops, so shuffles name only the group's own lanes. With
// kSharesBlock, groups of several warps may share a block too, and each uses a barrier of its own.
template <bool kSharesBlock>
class PairReducer {
 public:
  using Total = float;

  DITFUSE_DEVICE bool is_leader() const { return threadIdx.x == 0; }

  DITFUSE_DEVICE void synchronize() const {
    if (blockDim.x > kWarpSize) return barrier();
    __syncwarp(lane_mask());
  }

  DITFUSE_DEVICE Pair<float> sum(Pair<float> pair) {
    __shared__ float2 warp_sums[2][kMaxBackwardThreads / kWarpSize];
    if (blockDim.x < kWarpSize) return shuffle<kWarpSize / 2>(pair, lane_mask(), blockDim.x);
    pair = shuffle<kWarpSize>(pair, 0xffffffffu, kWarpSize);
    if (blockDim.x == kWarpSize) return pair;
    // Calls alternate between two buffers, so that each needs only one barrier, as in RowReducer.
    float2* const sums =
        warp_sums[turn_ ^= 1] + (kSharesBlock ? threadIdx.y * (blockDim.x / kWarpSize) : 0);
    if (threadIdx.x % kWarpSize == 0) sums[threadIdx.x / kWarpSize] = {pair.first, pair.second};
    barrier();
    pair = {sums[0].x + sums[1].x, sums[0].y + sums[1].y};
#pragma unroll 2
    for (unsigned warp = 2; warp < blockDim.x / kWarpSize; ++warp) {
      pair = {pair.first + sums[warp].x, pair.second + sums[warp].y};
    }
    return pair;
  }

  // The same in far less code, for a group that is known to fit in a warp.
  DITFUSE_DEVICE Pair<float> sum_in_warp(Pair<float> pair) const {
    return shuffle<kWarpSize>(pair, lane_mask(), blockDim.x);
  }

 private:
  static DITFUSE_DEVICE void barrier() {
    if (!kSharesBlock || blockDim.y == 1) return __syncthreads();
#if __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
    // These cards have barriers to spare, and an id in a register saves the branches below.
    __barrier_sync_count(threadIdx.y + 1, blockDim.x);
#else
    group_barrier();
#endif
  }

  // Waits at barrier threadIdx.y + 1; barrier 0 is the whole block's. The id must be a constant,
  // because with an id in a register the kernel reserves all 16 barriers, and an SM of sm_120 has
  // only 24. threadIdx.y is tested one bit at a time, because a chain of comparisons would be
  // compiled into a jump table.
  template <int kGroup = 0, int kBit = 4>
  static DITFUSE_DEVICE void group_barrier() {
    static_assert(kMaxMultiWarpGroups <= 8, "three bits must number the groups");
    if constexpr (kBit == 0) {
      // All of a warp belongs to one group, so it can use bar.sync, the aligned form, which takes
      // fewer instructions.
      asm volatile("bar.sync %0, %1;" : : "n"(kGroup + 1), "r"(blockDim.x) : "memory");
    } else {
      if constexpr (kGroup + kBit < kMaxMultiWarpGroups) {
        if (threadIdx.y & kBit) return group_barrier<kGroup + kBit, kBit / 2>();
      }
      group_barrier<kGroup, kBit / 2>();
    }
  }

  static DITFUSE_DEVICE unsigned lane_mask() {
    return 0xffffffffu >> (kWarpSize - blockDim.x) << (threadIdx.y * blockDim.x % kWarpSize);
  }

  // Every step runs, and the unneeded ones are ignored, because after each branch the warp would
  // have to reconverge on the mask.
  template <int kMaxThreads>
  static DITFUSE_DEVICE Pair<float> shuffle(Pair<float> pair, unsigned mask, int threads) {
    DITFUSE_UNROLL
    for (int distance = 1; distance < kMaxThreads; distance *= 2) {
      const float first = __shfl_xor_sync(mask, pair.first, distance & (threads - 1));
      const float second = __shfl_xor_sync(mask, pair.second, distance & (threads - 1));
      if (distance < threads) pair = {pair.first + first, pair.second + second};
    }
    return pair;
  }

  int turn_ = 0;
};

// Keeps an item's running sums in shared memory, so that one kernel serves any set of wanted
// gradients with the same registers. A thread accumulates its own kSize columns, with no barriers.
// The interface is described at ScratchAccumulators.
template <int kSize>
class SharedAccumulators {
 public:
  static constexpr int kSharedBytesPerThread = kSize * sizeof(float);

  template <class Tile>
  DITFUSE_DEVICE void clear(const Tile&, const SlotSum& sum) const {
    float4* const own = first_quad(sum);
    DITFUSE_UNROLL
    for (int i = 0; i < kSize; i += 4) own[i / 4 * kWarpSize] = {};
  }

  template <class Tile, class F>
  DITFUSE_DEVICE void update(const Tile&, const SlotSum& sum, F&& f) const {
    float4* const own = first_quad(sum);
    DITFUSE_UNROLL
    for (int i = 0; i < kSize; i += 4) {
      const float4 old = own[i / 4 * kWarpSize];
      own[i / 4 * kWarpSize] = {f(i, old.x), f(i + 1, old.y), f(i + 2, old.z), f(i + 3, old.w)};
    }
  }

  DITFUSE_DEVICE void wait_for_block(const Pass& pass) const {
    if (pass.reduces_in_block) __syncthreads();
  }

  // With reduces_in_block, the slots are dealt out to the block's groups. The group that gets a
  // slot adds up every group's sums for it, and writes the block's partial row.
  template <bool kTakesTurns, class Write>
  DITFUSE_DEVICE void finish(const Pass& pass, const SlotSum& sum, uint32_t item,
                             Write&& write) const {
    if (pass.reduces_in_block) {
      if (sum.position % blockDim.y != threadIdx.y) return;
      merge(sum);
    }
    write(!pass.reduces_in_block ? item : kTakesTurns ? item / blockDim.y : blockIdx.x);
  }

 private:
  DITFUSE_DEVICE void merge(const SlotSum& sum) const {
    float4 totals[kSize / 4] = {};
    DITFUSE_DO_NOT_UNROLL
    for (unsigned group = 0; group < blockDim.y; ++group) {
      const float4* const other = first_quad(sum, group);
      DITFUSE_UNROLL
      for (int i = 0; i < kSize / 4; ++i) {
        const float4 a = totals[i], b = other[i * kWarpSize];
        totals[i] = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
      }
    }
    DITFUSE_UNROLL
    for (int i = 0; i < kSize / 4; ++i) first_quad(sum)[i * kWarpSize] = totals[i];
  }

  // A thread's float4s are kWarpSize apart. Consecutive lanes thus use consecutive float4s, which
  // avoids bank conflicts, and the constant offsets let the compiler see that a thread's accesses
  // do not alias.
  static DITFUSE_DEVICE float4* first_quad(const SlotSum& sum, unsigned group = threadIdx.y) {
    extern __shared__ float4 quads[];
    const unsigned thread = (sum.position * blockDim.y + group) * blockDim.x + threadIdx.x;
    return quads + thread / kWarpSize * (kWarpSize * kSize / 4) + thread % kWarpSize;
  }
};

}  // namespace ditfuse
