// The backward engine's reductions across a row group, and its running sums in shared memory.
#pragma once

#include "engines/backward/engine.h"
#include "engines/backward/plan.h"
#include "engines/row/row_group.cuh"

namespace ditfuse {

// Sums a Pair over the blockDim.x threads of a row. Unlike with RowReducer, groups that share a
// warp may be at different points of their loops, so shuffles name only the group's own lanes. With
// kSharesBlock, groups of several warps may share a block too, and each uses a barrier of its own.
// kWholeWarps promises that no group is smaller than a warp.
template <bool kSharesBlock, bool kWholeWarps = false>
class PairReducer {
 public:
  using Total = float;

  DITFUSE_DEVICE PairReducer() {
    __shared__ alignas(2 * kBufferBytes) float buffers[2][kBufferBytes / sizeof(float)];
    const unsigned used = 2 * warps(), padded = (used + kStep - 1) / kStep * kStep;
    float* const own = buffers[0] + (kSharesBlock ? threadIdx.y * padded : 0);
    if (blockDim.x > kWarpSize && used + threadIdx.x < padded)
      own[used + threadIdx.x] = own[used + threadIdx.x + kBufferBytes / sizeof(float)] = 0.0f;
    sums_ = static_cast<uint32_t>(__cvta_generic_to_shared(own));
  }

  // The group's number in its block. The shuffle tells the compiler that a whole warp agrees on it,
  // and so on every branch of the loop over the rows, which then needs no code to reconverge.
  static DITFUSE_DEVICE unsigned number() {
    return kWholeWarps ? __shfl_sync(kAllLanes, threadIdx.y, 0) : threadIdx.y;
  }

  DITFUSE_DEVICE bool is_leader() const { return threadIdx.x == 0; }

  DITFUSE_DEVICE void synchronize() const {
    if (blockDim.x > kWarpSize) return barrier();
    __syncwarp(kWholeWarps ? kAllLanes : lane_mask());
  }

  DITFUSE_DEVICE Pair<float> sum(Pair<float> pair) {
    if (!kWholeWarps && blockDim.x < kWarpSize)
      return shuffle<kWarpSize / 2>(pair, lane_mask(), blockDim.x);
    // The even lanes add up the firsts and the odd lanes the seconds, which halves the shuffles.
    const bool odd = threadIdx.x % 2;
    float value = (odd ? pair.second : pair.first) +
                  __shfl_xor_sync(kAllLanes, odd ? pair.first : pair.second, 1);
    DITFUSE_UNROLL
    for (int distance = 2; distance < kWarpSize; distance *= 2)
      value += __shfl_xor_sync(kAllLanes, value, distance);
    if (blockDim.x == kWarpSize)
      return {__shfl_sync(kAllLanes, value, 0), __shfl_sync(kAllLanes, value, 1)};

    // Calls alternate between two buffers, so that each needs only one barrier, as in RowReducer.
    sums_ ^= kBufferBytes;
    auto* const sums = static_cast<float*>(__cvta_shared_to_generic(sums_));
    const unsigned lane = threadIdx.x % kWarpSize;
    if (lane < 2) sums[threadIdx.x / kWarpSize * 2 + lane] = value;
    barrier();
    pair = sum_four_warps(sums);
    DITFUSE_DO_NOT_UNROLL
    for (unsigned first = kStep; first < 2 * warps(); first += kStep) {
      const Pair<float> more = sum_four_warps(sums + first);
      pair = {pair.first + more.first, pair.second + more.second};
    }
    return pair;
  }

  // The same in far less code, for a group that is known to fit in a warp.
  DITFUSE_DEVICE Pair<float> sum_in_warp(Pair<float> pair) const {
    return shuffle<kWarpSize>(pair, lane_mask(), blockDim.x);
  }

 private:
  static constexpr unsigned kAllLanes = 0xffffffffu;
  // A buffer has a pair of sums for each warp. They are read kStep floats at a time, so a group's
  // part is padded with zeros, which at most doubles it.
  static constexpr unsigned kStep = 8;
  static constexpr unsigned kBufferBytes = 2 * kMaxBackwardThreads / kWarpSize * sizeof(float2);

  static DITFUSE_DEVICE unsigned warps() { return blockDim.x / kWarpSize; }

  static DITFUSE_DEVICE Pair<float> sum_four_warps(const float* sums) {
    const auto* const quads = reinterpret_cast<const float4*>(sums);
    const float4 a = quads[0], b = quads[1];
    return {(a.x + a.z) + (b.x + b.z), (a.y + a.w) + (b.y + b.w)};
  }

  static DITFUSE_DEVICE void barrier() {
    if (!kSharesBlock || blockDim.y == 1) return __syncthreads();
#if __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
    // These cards have barriers to spare, and an id in a register saves the branches below.
    asm volatile("bar.sync %0, %1;" : : "r"(threadIdx.y + 1), "r"(blockDim.x) : "memory");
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
    return kAllLanes >> (kWarpSize - blockDim.x) << (threadIdx.y * blockDim.x % kWarpSize);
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

  uint32_t sums_;  // the shared address of the group's part of the buffer that was used last
};

// See plan_backward.
template <class Tile>
inline constexpr bool kHasWholeWarps = Tile::kVectors == 3;

// The group of a persistent pass over packed rows. A program that has the registers can load two
// inputs one row ahead, if the group takes only one item: it calls `take` and then `load_ahead` for
// every row.
template <class Tile>
class BackwardRowGroup : public RegisterRowGroup<Tile, PairReducer<true, kHasWholeWarps<Tile>>> {
 public:
  using RegisterRowGroup<Tile, PairReducer<true, kHasWholeWarps<Tile>>>::RegisterRowGroup;
  using Inputs = Pair<typename Tile::Loaded>;

  DITFUSE_DEVICE Inputs take(uint32_t row, const PitchedRows& first, const PitchedRows& second) {
    if (!has_loaded_) load(row, first, second);
    return inputs_;
  }

  // Returns the row that it loads. After the last row that is the same one again, because a branch
  // around the loads would make the compiler copy their registers several times a row.
  template <class WithNext>
  DITFUSE_DEVICE uint32_t load_ahead(uint32_t row, const WithNext& with_next,
                                     const PitchedRows& first, const PitchedRows& second) {
    with_next([&](uint32_t next) { row = next; });
    load(row, first, second);
    return row;
  }

 private:
  DITFUSE_DEVICE void load(uint32_t row, const PitchedRows& first, const PitchedRows& second) {
    inputs_ = {this->tile.load(first.row(row)), this->tile.load(second.row(row))};
    has_loaded_ = true;
  }

  Inputs inputs_;
  bool has_loaded_ = false;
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
